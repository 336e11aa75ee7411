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
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import install
import machine
import replicated_faults
import replicated_loads
import replicated_targets
import verdicts
from install import HOME, ROOT, Absent
from loads import LoadError
from replicated_targets import PEERS
from rounds import Round, Setup, table
from run import STOPPING_SIGNALS, cpus, explained, interrupt, positive
from schedule import say
from systems import GEMINGA, System

MAX_MINUTES, CLEANING_UP_S = 12, 20
# The rows that only Geminga runs, each on a cluster of its own.
OWN_ROWS: dict[str, Callable[[Setup], list[Round]]] = {
    "failover": replicated_faults.failover,
    "follower": replicated_faults.stopped_follower,
    "restart": replicated_faults.rolling_restart,
    "idle": lambda setup: [replicated_loads.idle(setup)],
    "topics": replicated_faults.failover_with_topics,
}
ROWS = [*replicated_loads.WORKLOADS, *OWN_ROWS, "single"]
FAILURES = (Absent, LoadError, OSError, RuntimeError, subprocess.SubprocessError)


@dataclass
class Findings:
    machine: dict[str, str]
    rounds: list[Round] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def step(self, title: str) -> Iterator[None]:
        """A step that fails is reported, and the run goes on."""
        say(f"{time.strftime('%H:%M:%S')} {title}")
        try:
            yield
        except FAILURES as error:
            say(f"  failed: {error}")
            first_line = str(error).partition("\n")[0]
            self.failures.append(f"{title}: {first_line}")

    def publish(self, out: Path) -> None:
        parts = [replicated_targets.report(self.rounds)]
        parts += [f"Failed: {failure}" for failure in self.failures]
        parts += [table(["Where", "What"], [list(fact) for fact in self.machine.items()])]
        targets = [asdict(one) for one in replicated_targets.judged(self.rounds)]
        (out / "replicated.md").write_text(text := "\n\n".join(parts) + "\n")
        (out / "replicated.json").write_text(json.dumps(asdict(self) | {"targets": targets}))
        print(f"{text}\nThese tables are in {out / 'replicated.md'}, with the JSON beside them.")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, allowed = parser.add_argument, sorted(os.sched_getaffinity(0))
    cpu_list = explained(cpus, "a list of CPUs, such as 0-3,8")
    add("--quick", action="store_true", help="one short round, without peers unless they are named")
    add("--system", action="append", metavar="TEXT", help="only the systems whose names start so")
    add("--row", action="append", choices=ROWS, help="run only these")
    add(
        "--seconds",
        type=explained(positive, "a whole number"),
        help="of each run: 5, or 2 with --quick",
    )
    add(
        "--broker-cpus",
        type=cpu_list,
        default=allowed[:3],
        metavar="LIST",
        help="the three servers take these in turn",
    )
    add("--load-cpus", type=cpu_list, default=allowed[3:] or allowed[-1:], metavar="LIST")
    add(
        "--dir",
        type=Path,
        default=ROOT,
        help="a directory on the disk to measure, with 40 GiB free",
    )
    add("--out", type=Path, metavar="DIR", help="for replicated.md and replicated.json")
    add("--binary", type=Path, help="the Geminga to measure; by default it is built")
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
    foreign = {*options.broker_cpus, *options.load_cpus} - os.sched_getaffinity(0)
    for is_wrong, problem in [
        (not rows, "the peers run only the rows batched and lone"),
        ("single" in rows and not options.baseline, "the row single needs --baseline"),
        (foreign, f"CPU {min(foreign, default=0)} is not among this process's CPUs"),
        (not options.dir.is_dir(), f"{options.dir} is not a directory"),
        *(
            (not shutil.which(path.resolve()), f"{path} is not a program")
            for path in filter(None, [options.binary, options.baseline])
        ),
        *(
            (not shutil.which(tool), f"install {tool} first")
            for tool in ("fio", "sockperf", "taskset")
        ),
    ]:
        if is_wrong:
            raise ValueError(problem)


def shown(figures: Round) -> Round:
    say("  " + "; ".join(f"{name} = {value:,.3f}" for name, value in figures.items()))
    return figures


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
            subprocess.run(["cargo", "build", "--release", "--locked"], cwd=ROOT, check=True)


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    try:
        check(options)
    except ValueError as error:
        parser.error(str(error))
    out = options.out or HOME / time.strftime("replicated-%Y%m%d-%H%M%S")
    out.mkdir(parents=True, exist_ok=True)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    prepare(options)
    with tempfile.TemporaryDirectory(prefix="geminga-perf-", dir=options.dir.resolve()) as scratch:
        setup = Setup(
            str((options.binary or ROOT / "target/release/geminga").resolve()),
            Path(scratch),
            options.broker_cpus,
            options.load_cpus,
            seconds=options.seconds or (2 if options.quick else 5),
            warm_up_s=0.5 if options.quick else 1,
            is_quick=options.quick,
        )
        # A quick run here is shorter, but has the same sizes.
        findings = Findings(machine.describe(replace(setup, is_quick=False)))
        for number in STOPPING_SIGNALS:
            signal.signal(number, interrupt)
        signal.alarm(0 if options.seconds or options.baseline else MAX_MINUTES * 60 - CLEANING_UP_S)
        try:
            measure(options, setup, findings)
        except KeyboardInterrupt as stop:
            is_late = stop.args == (signal.SIGALRM,)
            findings.failures.append(
                f"the {MAX_MINUTES} minutes were over" if is_late else "interrupted"
            )
        finally:
            signal.alarm(0)
            findings.publish(out)
    is_met = verdicts.none_missed(replicated_targets.judged(findings.rounds))
    return 0 if is_met and not findings.failures else 1


if __name__ == "__main__":
    sys.exit(main())
