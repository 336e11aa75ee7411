#!/usr/bin/env python3
"""Measures three replicated Geminga brokers beside three of Kafka, of NATS and of RabbitMQ.

  perf/replicated.py                             every target, in at most 12 minutes
  perf/replicated.py --quick                     Geminga alone, in about a minute
  perf/replicated.py --system geminga --system 'kafka, sync off' --row batched
  perf/replicated.py --row failover --row restart
  perf/replicated.py --baseline OLD-GEMINGA      also a single broker, against an earlier build

The rows:
  batched    the rate of 1 KiB messages, the CPU time for each, and the bytes that a replica writes
  lone       the ack's p50 with one send in flight
  failover   the time from a leader's kill -9 to the next receipt
  topics     the same with 100,000 used topics, which --quick leaves out
  follower   the ack's p99 while a follower is stopped, against what it was before
  idle       the CPU use of a broker with 48 shards
  restart    the longest stall of a partition in a rolling restart
  single     one broker against --baseline

The peers run the first two rows. Each peer has a round in which the machine's limits and Geminga are
measured again, since a disk's speed drifts. All servers share one disk, and each has one CPU. The
command exits with 1 if a target is missed or a measurement fails. --seconds and --baseline lift
the limit of 12 minutes. On few CPUs, Kafka is still compiling after the default warm-up, and a larger
--seconds lengthens that too.
"""

import argparse
import contextlib
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import install
import replicated_faults
import replicated_loads
import replicated_targets
import standalone
from install import Absent
from replicated_targets import PEERS
from rounds import Round, Setup
from standalone import Findings, shown
from systems import GEMINGA, System

MAX_MINUTES = 12
# The rows that only Geminga runs, each on a cluster of its own.
OWN_ROWS: dict[str, Callable[[Setup], list[Round]]] = {
    "failover": replicated_faults.failover,
    "follower": replicated_faults.stopped_follower,
    "restart": replicated_faults.rolling_restart,
    "idle": lambda setup: [replicated_loads.idle(setup)],
    "topics": replicated_faults.failover_with_topics,
}
ROWS = [*replicated_loads.WORKLOADS, *OWN_ROWS, "single"]
BENCHMARK = standalone.Benchmark("replicated", replicated_targets.judged, replicated_targets.report)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, allowed = parser.add_argument, sorted(os.sched_getaffinity(0))
    add("--quick", action="store_true", help="one short round, without peers unless they are named")
    add("--system", action="append", metavar="TEXT", help="only the systems whose names start so")
    add("--row", action="append", choices=ROWS, help="run only these")
    add("--seconds", type=standalone.WHOLE_NUMBER, help="of each run: 5, or 2 with --quick")
    add(
        "--broker-cpus",
        type=standalone.CPU_LIST,
        default=allowed[:3],
        metavar="LIST",
        help="the three servers take these in turn",
    )
    add(
        "--load-cpus", type=standalone.CPU_LIST, default=allowed[3:] or allowed[-1:], metavar="LIST"
    )
    BENCHMARK.add_flags(parser)
    add("--baseline", type=Path, metavar="BINARY", help="an earlier build, for the row `single`")
    return parser


def choose_systems(options: argparse.Namespace) -> list[System]:
    every = [GEMINGA, *PEERS]
    starts = tuple(text.lower() for text in options.system or ["geminga" if options.quick else ""])
    for start in starts:
        if not any(one.label.lower().startswith(start) for one in every):
            raise ValueError(f"{start} starts none of: {'; '.join(one.label for one in every)}")
    return [one for one in every if one.label.lower().startswith(starts)]


def choose_rows(options: argparse.Namespace) -> list[str]:
    left_out = ["topics"] * options.quick + ["single"] * (not options.baseline)
    rows = [row for row in ROWS if (row in options.row if options.row else row not in left_out)]
    has_geminga = GEMINGA in choose_systems(options)
    return [row for row in rows if has_geminga or row in replicated_loads.WORKLOADS]


def check(options: argparse.Namespace) -> None:
    """Raises ValueError for the first thing that would stop the run."""
    rows = choose_rows(options)
    if not rows:
        raise ValueError("the peers run only the rows batched and lone")
    if "single" in rows and not options.baseline:
        raise ValueError("the row single needs --baseline")
    standalone.check(options, "fio", "sockperf", "taskset")


def measure_steady(options: argparse.Namespace, setup: Setup, findings: Findings) -> None:
    systems = choose_systems(options)
    rows = [row for row in choose_rows(options) if row in replicated_loads.WORKLOADS]
    own = [one for one in systems if not one.is_peer]
    turns = [[*own, peer] for peer in systems if peer.is_peer] or [own] * (
        1 if options.quick else 3
    )
    for turn in turns if rows else []:
        figures: Round = {}
        findings.rounds.append(figures)
        with findings.step("the machine's limits"):
            figures |= shown(replicated_loads.machine_limits(setup, rows))
        for system in turn:
            with findings.step(system.label):
                figures |= shown(replicated_loads.steady(system, setup, rows))


def measure(options: argparse.Namespace, setup: Setup, findings: Findings) -> None:
    measure_steady(options, setup, findings)
    for row in choose_rows(options):
        if row in OWN_ROWS:
            with findings.step(row):
                findings.rounds += map(shown, OWN_ROWS[row](setup))
        elif row == "single":
            with findings.step(row):
                baseline = str(options.baseline.resolve())
                findings.rounds.append(shown(replicated_loads.single_broker(setup, baseline)))


def prepare(options: argparse.Namespace) -> None:
    """Builds and downloads take any time, so they come before the run's clock starts."""
    for system in choose_systems(options):
        if system.is_peer:
            # The step that needs the peer reports the failure.
            with contextlib.suppress(Absent):
                install.load()
                install.peer(system.product)
        elif options.binary is None:
            standalone.build()


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    try:
        check(options)
    except ValueError as error:
        parser.error(str(error))
    prepare(options)
    return BENCHMARK.run(
        options,
        partial(measure, options),
        seconds=options.seconds or (2 if options.quick else 5),
        warm_up_s=0.5 if options.quick else 1,
        max_minutes=None if options.seconds or options.baseline else MAX_MINUTES,
    )


if __name__ == "__main__":
    sys.exit(main())
