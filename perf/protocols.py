"""What Pulsar's protocol costs Geminga beside the native one, and what delayed messages cost."""

import statistics
from collections.abc import Callable
from dataclasses import replace

import broker
import loads
from meter import Meter
from processes import started
from results import Run
from rounds import Round, Setup, spread, table, word
from schedule import JIT_WARM_UP, driven, measure
from systems import GEMINGA, GEMINGA_PULSAR

DELAYS = 1_000_000


def delays(setup: Setup) -> Round:
    with (
        broker.serving(setup) as served,
        started(loads.java(setup, "Delays", served.pulsar_url, str(DELAYS))) as load,
    ):
        assert load.stdout is not None
        marks = [(float(line), served.resident_mib()) for line in load.stdout]
        if load.wait() != 0:
            raise loads.LoadError("the load of delayed messages failed")
        (alone_us, before_mib), (behind_us, _) = marks
        added_mib = served.resident_mib("VmHWM") - before_mib
        return {"alone_us": alone_us, "behind_us": behind_us, "delays_mib": added_mib}


def measure_round(setup: Setup) -> Round:
    figures = delays(setup)
    for system in (GEMINGA, GEMINGA_PULSAR):
        with driven(system, setup) as (server, load):
            for count in (0, 1):
                work = replace(JIT_WARM_UP[0], subscriptions=count)
                run = measure(
                    Run(system.label, work.label, 0), work, load, Meter(setup, server.pids())
                )
                figures[f"{system.client}{count}"] = run.cpu_us
    return figures


def report(rounds: list[Round]) -> tuple[str, bool]:
    """A table, and whether all is met."""

    def row(work: str, figure: Callable[[Round], float], unit: str, most: float) -> list[str]:
        values = list(map(figure, rounds))
        is_met = statistics.median(values) <= most
        return [work, spread(values, unit), f"at most {most}", word(is_met)]

    rows = [
        row(
            "CPU to take 1 KiB, Pulsar's over native",
            lambda r: r["pulsar0"] / r["native0"],
            " times",
            1.3,
        ),
        row("To take, deliver and ack it", lambda r: r["pulsar1"] / r["native1"], " times", 1.3),
        row("A million delays, peak memory added", lambda r: r["delays_mib"], " MiB", 64),
        row(
            "End to end behind them, over with none",
            lambda r: r["behind_us"] / r["alone_us"],
            " times",
            1.3,
        ),
    ]
    return table(["Work", "Measured", "Target", "Met"], rows), all(one[-1] == "yes" for one in rows)
