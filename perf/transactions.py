#!/usr/bin/env python3
"""Measures Kafka's transactions on Geminga beside Kafka, with Kafka's Java producer as the load.

  perf/transactions.py --baseline OLD-GEMINGA    every target, in at most 8 minutes
  perf/transactions.py                           the same without the row `plain`
  perf/transactions.py --quick                   Geminga alone, in under a minute
  perf/transactions.py --row plain --baseline OLD-GEMINGA --rounds 30

The rows:
  commits    commits a second from 1 and from 16 producers, beside Kafka with sync on and off
  interval   batched 1 KiB messages with a commit every 100 ms, against plain idempotent producing
  plain      traffic without transactions, against --baseline

The command exits with 1 if a target is missed or a measurement fails. --seconds and --rounds lift
the limit of 8 minutes. On few CPUs, Kafka may still be compiling after the default warm-up. The
tables show its compiler's share of its CPU time, and a larger --seconds lengthens the warm-up too.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import install
import instructions
import loads
import schedule
import standalone
import transaction_loads
import transaction_targets
from install import Absent
from loads import JavaLoad
from rounds import Round, Setup, alternating, labelled
from standalone import Findings, await_quiet, shown
from systems import GEMINGA, Server, System
from transaction_loads import PRODUCER_COUNTS
from transaction_targets import (
    KAFKA_CLIENT,
    NATIVE_CLIENT,
    STREAMED,
    SYSTEMS,
    build_label,
    commits_label,
    stream_label,
)

MAX_MINUTES = 8
# How many rounds or pairs each row has.
ROUNDS = {"commits": 3, "interval": 6, "plain": 8}
# Each warm-up lasts as long as so many runs. Geminga's warm-up is for the Java load, whose CPU is
# less busy than Kafka's, and so has more time to compile.
KAFKA_COMMITS_WARM_UP_RUNS, WARM_UP_RUNS = 18, 4
BENCHMARK = standalone.Benchmark(
    "transactions", transaction_targets.judged, transaction_targets.report
)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, allowed = parser.add_argument, sorted(os.sched_getaffinity(0))
    add("--quick", action="store_true", help="one short round, without Kafka")
    add("--with-kafka", action="store_true", help="run Kafka even with --quick")
    add("--row", action="append", choices=list(ROUNDS), help="run only these")
    add("--seconds", type=standalone.WHOLE_NUMBER, help="of each run: 2, or 1 with --quick")
    add("--rounds", type=standalone.WHOLE_NUMBER, help="how many rounds or pairs each row has")
    add("--broker-cpus", type=standalone.CPU_LIST, default=allowed[:1], metavar="LIST")
    add("--load-cpus", type=standalone.CPU_LIST, default=allowed[1:] or allowed, metavar="LIST")
    BENCHMARK.add_flags(parser)
    add("--baseline", type=Path, metavar="BINARY", help="an earlier build, for the row `plain`")
    return parser


def choose_rounds(options: argparse.Namespace) -> dict[str, int]:
    """The rows to run, each with its number of rounds or pairs."""
    rows = options.row or [row for row in ROUNDS if row != "plain" or options.baseline]
    return {row: options.rounds or (1 if options.quick else ROUNDS[row]) for row in rows}


def choose_systems(options: argparse.Namespace) -> list[System]:
    """The systems that stay up for the rows `commits` and `interval`."""
    rows = choose_rounds(options)
    systems = SYSTEMS if "commits" in rows else STREAMED if "interval" in rows else []
    return [one for one in systems if options.with_kafka or not (options.quick and one.is_peer)]


@contextmanager
def running(systems: list[System], setup: Setup) -> Iterator[list[Server]]:
    """The brokers stay up together, so that each Kafka keeps its compiled code between its turns."""
    with ExitStack() as stack:
        servers = []
        for index, system in enumerate(systems):
            (directory := setup.directory / f"broker-{index}").mkdir()
            own = replace(setup, directory=directory)
            servers.append(stack.enter_context(schedule.prepared(system, own)))
            servers[-1].start()
        yield servers


def warm_up_s(setup: Setup, runs: int = WARM_UP_RUNS) -> float:
    return setup.seconds * (1 if setup.is_quick else runs)


def commits_rounds(java: JavaLoad, servers: list[Server], count: int) -> Iterator[Round]:
    setup = java.setup
    for server in servers:
        schedule.say(f"  warming up {server.system.label}")
        runs = KAFKA_COMMITS_WARM_UP_RUNS if server.system.is_peer else WARM_UP_RUNS
        transaction_loads.commits(java, server, max(PRODUCER_COUNTS), warm_up_s(setup, runs))
    for number in range(count):
        # Each round starts with another system.
        first = number % len(servers)
        for producers in PRODUCER_COUNTS:
            figures: Round = {}
            for server in servers[first:] + servers[:first]:
                await_quiet(servers)
                found = transaction_loads.commits(java, server, producers, setup.seconds)
                figures |= shown(labelled(commits_label(server.system, producers), found))
            yield figures


def in_pairs(runs: Iterator[Round]) -> Iterator[Round]:
    for first in runs:
        yield shown(first) | shown(next(runs))


def interval_runs(
    java: JavaLoad, server: Server, servers: list[Server], pairs: int
) -> Iterator[Round]:
    for is_plain in (False, True):
        transaction_loads.stream(java, server, warm_up_s(java.setup) / 2, is_plain=is_plain)
    for is_plain in alternating(pairs):
        await_quiet(servers)
        found = transaction_loads.stream(java, server, java.setup.seconds, is_plain=is_plain)
        yield labelled(stream_label(server.system, is_plain), found)


def plain_runs(java: JavaLoad, baseline: str, pairs: int) -> Iterator[Round]:
    """Each run has a new broker, since one start of a build differs from the next."""
    setup = java.setup
    with schedule.running_build(setup, setup.binary) as server:
        transaction_loads.stream(java, server, warm_up_s(setup), is_plain=True)
    for is_baseline in alternating(pairs):
        with schedule.running_build(setup, baseline if is_baseline else setup.binary) as server:
            found = transaction_loads.stream(java, server, setup.seconds, is_plain=True)
            figures = labelled(build_label(KAFKA_CLIENT, is_baseline), found)
            await_quiet([server])
            found = transaction_loads.native(server, setup.seconds)
        yield figures | labelled(build_label(NATIVE_CLIENT, is_baseline), found)


def measure(options: argparse.Namespace, setup: Setup, findings: Findings) -> None:
    counts = choose_rounds(options)
    if not instructions.is_available():
        findings.machine["Instructions"] = "perf stat cannot count them here"

    def keep(title: str, rounds: Iterator[Round]) -> None:
        with findings.step(title):
            findings.rounds += rounds

    with findings.step("starting"), loads.java_load(setup) as java:
        with running(choose_systems(options), setup) as servers:
            if "commits" in counts:
                keep("commits", commits_rounds(java, servers, counts["commits"]))
            for server in servers:
                if "interval" in counts and server.system in STREAMED:
                    runs = interval_runs(java, server, servers, counts["interval"])
                    keep(f"interval: {server.system.label}", in_pairs(runs))
        if "plain" in counts:
            runs = plain_runs(java, str(options.baseline.resolve()), counts["plain"])
            keep("plain", in_pairs(runs))


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    try:
        if "plain" in choose_rounds(options) and not options.baseline:
            raise ValueError("the row plain needs --baseline")
        standalone.check(options, "taskset")
        # Builds and downloads take any time, so they come before the run's clock starts.
        install.load()
        if any(system != GEMINGA for system in choose_systems(options)):
            install.peer("kafka")
    except (Absent, ValueError) as error:
        parser.error(str(error))
    if options.binary is None:
        standalone.build()
    return BENCHMARK.run(
        options,
        partial(measure, options),
        seconds=options.seconds or (1 if options.quick else 2),
        warm_up_s=0.5,
        max_minutes=None if options.seconds or options.rounds else MAX_MINUTES,
    )


if __name__ == "__main__":
    sys.exit(main())
