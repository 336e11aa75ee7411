#!/usr/bin/env python3
"""Measures how fast one partition's backlog is geo-replicated over a round trip of 80 ms.

  sudo perf/geo.py

Each round runs with Linux's default TCP buffers and with buffers of 64 MiB, and measures one plain
TCP connection over the same link as the limit. The command exits with 1 if the target is missed.
"""

import argparse
import os
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import broker
import long_link
import standalone
import verdicts
from broker import Broker
from long_link import FAR, NEAR
from rounds import Round, Setup, labelled, spread, table
from standalone import Findings, shown
from verdicts import Verdict, ratios_of, values_of

ROUND_TRIP_S = 0.08
MESSAGE_BYTES = 1024
BLOCK = (b"x" * MESSAGE_BYTES + b"\n") * 1000
DEFAULT, LARGE = "Default TCP buffers", "Buffers of 64 MiB"
TIMEOUT_S = 120


def replicated_mb_per_s(setup: Setup, blocks: int) -> float:
    """The rate over the last two thirds of a backlog, once TCP has sped up."""
    west, east = (replace(setup, directory=setup.directory / name) for name in ("west", "east"))
    east = replace(east, broker_cpus=setup.load_cpus)
    with (
        broker.serving(west, "--cluster-name=west") as source,
        broker.serving(east, "--cluster-name=east") as target,
    ):

        def run(at: Broker, words: str, text: bytes = b"") -> None:
            command = [setup.binary, *words.split(), *at.urls[2:]]
            subprocess.run(command, input=text, check=True, capture_output=True)

        def time_of(count: int) -> float:
            deadline = time.monotonic() + TIMEOUT_S
            while target.admin("persistent/public/default/t/stats")["endOffset"] < count:
                if time.monotonic() > deadline:
                    raise RuntimeError("the messages did not arrive")
                time.sleep(0.02)
            return time.monotonic()

        run(source, "produce t", BLOCK * blocks)
        run(target, "topics create t")
        for at, name, other in [(target, "west", source), (source, "east", target)]:
            run(at, f"clusters create {name} --url={other.urls[1].replace(NEAR, FAR)}")
            run(at, "tenants update public --allowed-clusters=west,east")
            run(at, "namespaces update public/default --replication-clusters=west,east")
        count = blocks * 1000
        begun = time_of(count // 3)
        return (count - count // 3) * MESSAGE_BYTES / (time_of(count) - begun) / 1e6


def measure(options: argparse.Namespace, setup: Setup, findings: Findings) -> None:
    for _ in range(options.rounds):
        findings.rounds.append(figures := Round())
        for title, blocks in [(DEFAULT, 400), (LARGE, 1500)]:
            with findings.step(title), long_link.opened(ROUND_TRIP_S):
                if title == LARGE:
                    long_link.allow_tcp_buffers(64 << 20)
                count = blocks // 10 if setup.is_quick else blocks
                own = {
                    "tcp": long_link.plain_tcp_mb_per_s(setup.seconds),
                    "replicated": replicated_mb_per_s(replace(setup, host=NEAR), count),
                }
                figures |= labelled(title, shown(own))


def judged(rounds: list[Round]) -> list[Verdict]:
    rates = values_of(rounds, f"{LARGE}: replicated")
    return [verdicts.judge("One partition", "100 MB/s", rates, " MB/s", 100, is_floor=True)]


def report(rounds: list[Round]) -> str:
    rows = [
        [title, *(spread(values_of(rounds, name)) for name in names), spread(ratios)]
        for title in (DEFAULT, LARGE)
        if (ratios := ratios_of(rounds, *(names := [f"{title}: replicated", f"{title}: tcp"])))
    ]
    head = ["Link", "Replicated MB/s", "Plain TCP MB/s", "Ratio"]
    return f"{table(head, rows)}\n\n{verdicts.report(judged(rounds))}"


def main() -> int:
    benchmark, allowed = (
        standalone.Benchmark("geo", judged, report),
        sorted(os.sched_getaffinity(0)),
    )
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--quick", action="store_true", help="a tenth of the backlog")
    add("--rounds", type=standalone.WHOLE_NUMBER, default=3)
    add("--source-cpus", dest="broker_cpus", type=standalone.CPU_LIST, default=allowed[:1])
    add("--target-cpus", dest="load_cpus", type=standalone.CPU_LIST, default=allowed[-1:])
    benchmark.add_flags(parser)
    parser.set_defaults(baseline=None)
    options = parser.parse_args()
    try:
        standalone.check(options, "taskset", "ip")
    except ValueError as error:
        parser.error(str(error))
    if options.binary is None:
        standalone.build()
    work = partial(measure, options)
    return benchmark.run(options, work, seconds=3, warm_up_s=0, max_minutes=None)


if __name__ == "__main__":
    sys.exit(main())
