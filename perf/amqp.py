#!/usr/bin/env python3
"""Measures AMQP on Geminga beside RabbitMQ, with RabbitMQ's PerfTest as the load.

  perf/amqp.py                 the rows `rate`, `lone` and `exclusive`, in about 8 minutes
  perf/amqp.py --quick         the same for Geminga alone, in under a minute
  perf/amqp.py --row memory    takes as long as RabbitMQ needs to store the backlog

The rows:
  rate        one quorum queue and one classic queue, produced and consumed with 1 KiB messages
  lone        the same with one confirm in flight
  exclusive   declaring, binding and deleting an exclusive queue
  memory      10,000 idle classic queues, and then a backlog of 10 million messages of 100 bytes

The command exits with 1 if a target is missed or a measurement fails.
"""

import argparse
import os
import sys
import time
from collections.abc import Iterator
from functools import partial

import amqp_targets
import install
import loads
import perf_test
import schedule
import standalone
from amqp_targets import KINDS, SYSTEMS, label
from install import Absent
from loads import JavaLoad
from rounds import Round, Setup, labelled
from standalone import Findings, await_quiet, shown
from systems import Server, System

ROWS = ["rate", "lone", "exclusive", "memory"]
IN_FLIGHT, IDLE_QUEUES = 2000, 10_000
# Both brokers give memory back once they have been idle for a moment.
REST_S = 5
PERF_TEST_FLAGS = {
    "rate": ["--confirm", str(IN_FLIGHT), "--qos", str(IN_FLIGHT), "--multi-ack-every", "100"],
    "lone": ["--confirm", "1"],
}
BENCHMARK = standalone.Benchmark("amqp", amqp_targets.judged, amqp_targets.report)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, allowed = parser.add_argument, sorted(os.sched_getaffinity(0))
    add("--quick", action="store_true", help="one short round, without RabbitMQ")
    add("--row", action="append", choices=ROWS, help="run only these")
    add("--seconds", type=standalone.WHOLE_NUMBER, help="of each run: 6, or 2 with --quick")
    add("--rounds", type=standalone.WHOLE_NUMBER, help="3, or 1 with --quick")
    add("--backlog", type=standalone.WHOLE_NUMBER, default=10_000_000, help="in messages")
    add("--broker-cpus", type=standalone.CPU_LIST, default=allowed[:1], metavar="LIST")
    add("--load-cpus", type=standalone.CPU_LIST, default=allowed[1:] or allowed, metavar="LIST")
    BENCHMARK.add_flags(parser)
    parser.set_defaults(baseline=None)
    return parser


def speeds(java: JavaLoad, server: Server, rows: list[str]) -> Iterator[Round]:
    for row in (row for row in rows if row in PERF_TEST_FLAGS):
        # Geminga stores both kinds in the same way.
        for kind in KINDS if server.system.is_peer else KINDS[:1]:
            await_quiet([server])
            found = perf_test.measure(server, f"{row}-{kind}", kind, *PERF_TEST_FLAGS[row])
            yield labelled(label(server.system, row, kind), found)
    if "exclusive" in rows:
        await_quiet([server])
        cycles = partial(
            java.do, "exclusive", url=server.recipe.url, seconds=java.setup.seconds / 2
        )
        cycles()
        yield labelled(label(server.system, "exclusive"), cycles())


def memory(java: JavaLoad, system: System, backlog: int) -> Iterator[Round]:
    """Each figure is the resident memory of a new broker, once it has become quiet."""
    flags = ["--consumers", "0", "--size", "100", "--confirm", str(IN_FLIGHT)]
    for row in ("idle", "backlog"):
        with schedule.prepared(system, java.setup) as server:
            server.start()
            if row == "idle":
                java.do("idle", url=server.recipe.url, queues=IDLE_QUEUES)
            else:
                perf_test.run(server, row, "classic", *flags, "--pmessages", str(backlog))
            await_quiet([server])
            time.sleep(REST_S)
            yield labelled(label(system, row), {"mib": server.resident_mib()})


def measure(options: argparse.Namespace, setup: Setup, findings: Findings) -> None:
    rows = options.row or ROWS[:-1]
    systems = [one for one in SYSTEMS if not (options.quick and one.is_peer)]
    rounds = 0 if rows == ["memory"] else options.rounds or (1 if options.quick else 3)
    with findings.step("starting"), loads.java_load(setup) as java:
        for number in range(rounds):
            findings.rounds.append({})
            for system in systems[::-1] if number % 2 else systems:
                with findings.step(system.label), schedule.prepared(system, setup) as server:
                    server.start()
                    for figures in speeds(java, server, rows):
                        findings.rounds[-1] |= shown(figures)
        if "memory" in rows:
            findings.rounds.append({})
            for system in systems:
                with findings.step(f"memory: {system.label}"):
                    for figures in memory(java, system, options.backlog):
                        findings.rounds[-1] |= shown(figures)


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    try:
        standalone.check(options, "taskset")
        install.load()
        install.perf_test()
        if not options.quick:
            install.peer("rabbitmq")
    except (Absent, ValueError) as error:
        parser.error(str(error))
    if options.binary is None:
        standalone.build()
    return BENCHMARK.run(
        options,
        partial(measure, options),
        seconds=options.seconds or (2 if options.quick else 6),
        # Each run has a new PerfTest, which must compile its code first.
        warm_up_s=3 if options.quick else 12,
        max_minutes=None,
    )


if __name__ == "__main__":
    sys.exit(main())
