"""Measures storage at scale. It needs 25 GiB of free disk, and 11,000 open files."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import limits
from broker import Broker, first_ack_s, running, serving
from install import ROOT, call
from meter import disk_counts
from processes import forget_cache, pinned
from rounds import Round, Setup, spread, table, word

LOAD = ROOT / "target/release/examples/storage_load"
MIB = 1 << 20
BUDGET = ["--memory", "512M"]


def load(setup: Setup, broker: Broker, name: str, count: int) -> float:
    """Returns the seconds that it took."""
    command = pinned(setup.load_cpus, [str(LOAD), broker.urls[1], name, str(count)])
    return float(subprocess.check_output(command))


def admin(setup: Setup, broker: Broker, words: str) -> str:
    return subprocess.check_output([setup.binary, *words.split(), *broker.urls], text=True)


def topics(setup: Setup, count: int) -> Round:
    with running(setup) as broker:
        empty_mib = broker.resident_mib()
        figures = {"s": load(setup, broker, "topics", count)}
        time.sleep(3)
        figures["idle"] = broker.idle_percent(setup.seconds)
        figures["mib"] = broker.resident_mib() - empty_mib
        figures["descriptors"] = len(os.listdir(f"/proc/{broker.pid}/fd"))
        figures["files"] = sum(map(Path.is_file, setup.data.rglob("*")))
    forget_cache(setup.data)
    begun = time.monotonic()
    with serving(setup) as broker:
        figures["restart"] = first_ack_s(setup, broker, begun)
        last = json.loads(
            admin(setup, broker, f"subscriptions describe topic-{count - 1} s --json")
        )
        if last["msgBacklog"] != 1:
            raise RuntimeError("a topic has lost its message")
    return figures


def backlog(setup: Setup, mebibytes: int, partitions: int) -> Round:
    with running(setup, *BUDGET) as broker:
        admin(setup, broker, f"topics create backlog --partitions {partitions}")
        admin(setup, broker, "subscriptions create backlog s")
        load(setup, broker, "fill", mebibytes)
    forget_cache(setup.data)
    begun = time.monotonic()
    with serving(setup, *BUDGET) as broker:
        figures = {"restart": first_ack_s(setup, broker, begun)}
        figures["s"] = load(setup, broker, "drain", mebibytes)
        return figures | {"mib": broker.resident_mib("VmHWM")}


def holes(setup: Setup) -> Round:
    """The load fails if a confirmed ack is undone."""
    with running(setup) as broker:
        load(setup, broker, "make-holes", 1_000_000)
    begun = time.monotonic()
    with serving(setup) as broker:
        figures = {"restart": first_ack_s(setup, broker, begun)}
        load(setup, broker, "check-holes", 1_000_000)
        return figures


def connections(setup: Setup, count: int) -> Round:
    with serving(setup) as broker:
        empty_mib = broker.resident_mib()
        seconds = load(setup, broker, "connections", count)
        return {"s": seconds, "mib": broker.resident_mib("VmHWM") - empty_mib}


def churn(setup: Setup, mebibytes: int) -> Round:
    with serving(setup, "--retention-time", "0") as broker:
        admin(setup, broker, "topics create busy --partitions 16")
        admin(setup, broker, "subscriptions create busy s")
        admin(setup, broker, "subscriptions create thin s")
        before = disk_counts(setup.directory)["disk_written"]
        load(setup, broker, "churn", mebibytes)
        # Twice the grace, and time for the last pack.
        time.sleep(45)
        written_bytes = disk_counts(setup.directory)["disk_written"] - before
        taken_bytes = int(subprocess.check_output(["du", "-sB1", setup.data]).split()[0])
        counted_bytes = json.loads(admin(setup, broker, "du --json"))["totalBytes"]
        load(setup, broker, "drain-thin", mebibytes)
        return {
            "amplification": written_bytes / (mebibytes * (MIB + 1024)),
            "mib": taken_bytes / MIB,
            "live_mib": mebibytes / 1024,
            "du_error": abs(counted_bytes - taken_bytes),
        }


def measure_round(setup: Setup) -> Round:
    build = ["cargo", "build", "--release", "--locked", "--example", "storage_load"]
    call(*build, "--manifest-path", ROOT / "Cargo.toml")

    def fio() -> Round:
        return {"rate": limits.read_rate(setup)}

    steps: dict[str, Callable[[], Round]] = {
        "few_topics": lambda: topics(setup, 10_000),
        "topics": lambda: topics(setup, 100_000),
        "few_connections": lambda: connections(setup, 1000),
        "connections": lambda: connections(setup, 10_000),
        "holes": lambda: holes(setup),
        "few_backlog": lambda: backlog(setup, 1024, 16),
        "backlog": lambda: backlog(setup, 10_240, 16),
        "fio": fio,
        "lone": lambda: backlog(setup, 10_240, 1),
        "churn": lambda: churn(setup, 20_480),
    }
    figures: Round = {}
    for name, step in steps.items():
        found = step()
        print(f"  {name}: {json.dumps(found)}", file=sys.stderr, flush=True)
        figures |= {f"{name}_{key}": value for key, value in found.items()}
    return figures


def report(rounds: list[Round]) -> tuple[str, bool]:
    """A table, and whether all is met."""
    rows: list[list[str]] = []

    def row(
        work: str, figure: Callable[[Round], float], unit: str, digits: int, bound: float
    ) -> None:
        values, is_floor = list(map(figure, rounds)), unit.startswith("% of")
        median = statistics.median(values)
        is_met = median >= bound if is_floor else median <= bound
        target = f"at {'least' if is_floor else 'most'} {bound:g}"
        rows.append([work, spread(values, unit, digits), target, word(is_met)])

    def ratio(name: str) -> Callable[[Round], float]:
        return lambda r: r[name] / r[f"few_{name}"]

    def of_fio(name: str) -> Callable[[Round], float]:
        return lambda r: 100 * 10_240 * MIB / r[name] / r["fio_rate"]

    row("100,000 topics, to create", lambda r: r["topics_s"], " s", 1, 60)
    row("Resident, for each", lambda r: r["topics_mib"] * 1024 / 100_000, " KiB", 1, 4)
    row("Files, in all", lambda r: r["topics_files"], "", 0, 100)
    row("Descriptors, in all", lambda r: r["topics_descriptors"], "", 0, 100)
    row("Idle CPU", lambda r: r["topics_idle"], "%", 2, 2)
    row("Restart with them", lambda r: r["topics_restart"], " s", 2, 5)
    row("Restart with 10 GiB", lambda r: r["backlog_restart"], " s", 2, 2)
    row("Restart with 1,000,000 ack holes, none undone", lambda r: r["holes_restart"], " s", 2, 2)
    row("Draining 10 GiB cold, 16 partitions", of_fio("backlog_s"), "% of fio", 0, 60)
    row("The same, one partition", of_fio("lone_s"), "% of fio", 0, 60)
    row("Peak resident in those", lambda r: max(r["backlog_mib"], r["lone_mib"]), " MiB", 0, 512)
    row("Written for each byte produced", lambda r: r["churn_amplification"], "", 3, 1.15)
    allowed_mib = 2 * rounds[0]["churn_live_mib"] + 1024
    row(
        "On disk after 20 GiB, with 20 MiB pinned", lambda r: r["churn_mib"], " MiB", 0, allowed_mib
    )
    row("`geminga du` less the system's `du`", lambda r: r["churn_du_error"], " B", 0, 0)
    for name in ["topics", "backlog", "connections"]:
        row(f"Ten times the {name}, time", ratio(f"{name}_s"), " times", 1, 10)
        row(f"Ten times the {name}, memory", ratio(f"{name}_mib"), " times", 1, 10)
    limit = f"fio's direct reads: {spread([r['fio_rate'] / 1e6 for r in rounds], ' MB/s')}."
    text = f"{table(['Work', 'Measured', 'Target', 'Met'], rows)}\n\n{limit}"
    return text, all(one[-1] == "yes" for one in rows)
