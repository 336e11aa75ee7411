#!/usr/bin/env python3
"""Measures Geminga beside other brokers and this machine's limits, and writes a report.

  perf/run.py --quick                    Geminga alone, in two minutes
  perf/run.py                            everything, in two and a half to four hours
  perf/run.py --system geminga --system kafka --workload mine.toml
  perf/run.py --compare OLD NEW          two reports, side by side

It exits with 1 if a target is missed. docs/performance.md has the method.
"""

import argparse
import os
import resource
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import broker
import experiments
import machine
import report
import systems
import targets
import workload
from install import HOME, ROOT, Absent
from loads import LoadError
from results import Results
from rounds import Setup
from schedule import Schedule, say

PARTS = ["workloads", "experiments", *report.ROUNDS]


def cpus(text: str) -> list[int]:
    bounds = [list(map(int, part.split("-", 1))) for part in text.split(",")]
    found = [cpu for pair in bounds for cpu in range(pair[0], min(pair[-1], 1 << 16) + 1)]
    if not found or not set(found) <= os.sched_getaffinity(0):
        raise argparse.ArgumentTypeError(f"{text} is not among this process's CPUs")
    return found


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    allowed = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--quick", action="store_true", help="one short round of the workloads, without peers")
    add("--part", action="append", choices=PARTS, help="run only these")
    add("--system", action="append", metavar="TEXT", help="only the systems whose names start so")
    add("--workload", action="append", type=Path, metavar="FILE", help="instead of perf/workloads")
    add("--only", action="append", metavar="TEXT", help="only the rows whose names have this")
    add(
        "--variant",
        action="append",
        metavar="FLAGS",
        help="also Geminga with these flags, as in --variant='--spin 50us'",
    )
    add("--rounds", type=positive, help="3, or 1 with --quick")
    add("--seconds", type=positive, help="of each run: 3, or 2 with --quick")
    add("--broker-cpus", type=cpus, default=allowed[:1], metavar="LIST", help="such as 0-3,8")
    add("--load-cpus", type=cpus, default=allowed[-1:], metavar="LIST")
    add(
        "--dir",
        type=Path,
        default=ROOT,
        help="a directory on the disk to measure, with 40 GiB free",
    )
    add("--out", type=Path, metavar="DIR", help="for the report; one that is there is continued")
    add("--binary", type=Path, help="the Geminga to measure; by default it is built")
    add("--iggy", nargs=2, type=Path, metavar=("SERVER", "BENCH"), help="also Apache Iggy 0.8")
    add("--compare", nargs=2, type=Path, metavar=("OLD", "NEW"))
    return parser


def choose_systems(options: argparse.Namespace) -> list[systems.System]:
    chosen = [systems.GEMINGA, systems.TWO_SHARDS] if options.quick else systems.ALL
    if options.system:
        chosen = []
        for text in options.system:
            exact = [one for one in systems.ALL if one.label.lower() == text.lower()]
            found = exact or [
                one for one in systems.ALL if one.label.lower().startswith(text.lower())
            ]
            if not found:
                raise ValueError(
                    f"{text} starts none of: {'; '.join(one.label for one in systems.ALL)}"
                )
            named = (replace(one, only="") for one in found)
            chosen += [one for one in named if one not in chosen]
    return chosen + [
        replace(systems.GEMINGA, label=f"Geminga, {flags}", flags=tuple(shlex.split(flags)))
        for flags in options.variant or []
    ]


def measure(
    options: argparse.Namespace, schedule: Schedule, workloads: list[workload.Workload]
) -> None:
    setup, results, chosen = schedule.setup, schedule.results, choose_systems(options)
    is_narrowed = options.quick or options.workload or options.only or options.variant
    parts = options.part or PARTS[: 1 if is_narrowed else 2 if options.system else None]

    def step(part: str, name: str, work: Callable[[], Any]) -> None:
        found = results.parts.setdefault(part, {})
        if name not in found or "absent" in found[name]:
            say(f"{time.strftime('%H:%M')} {part}: {name}")
            try:
                found[name] = work()
            except (Absent, LoadError, RuntimeError) as error:
                say(f"  not run: {error}")
                if part != "experiments":
                    raise SystemExit(1) from error
                found[name] = {"absent": str(error).partition("\n")[0]}
            results.save(schedule.out)

    if "workloads" in parts:
        schedule.run(chosen, workloads)
        if workload.STANDARD in results.workloads and not options.only:
            schedule.run_at_half_peak(chosen)
    for number in range(1, schedule.rounds + 1):
        if "workloads" in parts and not (options.workload or options.only):
            step("idle", f"round {number}", partial(broker.idle, setup))
        for name, part in report.ROUNDS.items():
            if name in parts:
                step(name, f"round {number}", partial(part.measure_round, setup))
    for system in filter(chosen.__contains__, experiments.MODES if "experiments" in parts else []):
        step("experiments", system.label, partial(experiments.ask, system, setup))


def is_all_met(results: Results) -> bool:
    others = [(part, results.parts.get(name)) for name, part in report.ROUNDS.items()]
    return (
        all(one.is_met is not False for one in targets.verdicts(results))
        and all(part.report(list(found.values()))[1] for part, found in others if found)
        and not any(
            run.error and not results.systems[run.system]["is_peer"] for run in results.runs
        )
    )


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    out = options.out or HOME / time.strftime("report-%Y%m%d-%H%M%S")
    try:
        if options.compare:
            print(report.compare(*map(Results.load, options.compare)))
            return 0
        choose_systems(options)
        every = workload.read_all(options.workload or workload.BUILT_IN)
        earlier = Results.load(out) if (out / "report.json").exists() else None
    except ValueError as error:
        parser.error(str(error))
    workloads = [one for one in every if any(text in one.label for text in options.only or [""])]
    for is_wrong, problem in [
        (
            not workloads,
            f"no row has that name; there are: {'; '.join(one.label for one in every)}",
        ),
        (
            set(options.broker_cpus) & set(options.load_cpus),
            "the broker and the load need CPUs of their own",
        ),
        (not options.dir.is_dir(), f"{options.dir} is not a directory"),
        *(
            (not shutil.which(path.resolve()), f"{path} is not a program")
            for path in filter(None, [options.binary, *(options.iggy or [])])
        ),
        *(
            (not shutil.which(tool), f"install {tool} first")
            for tool in ("fio", "sockperf", "taskset", "chrt")
        ),
    ]:
        if is_wrong:
            parser.error(problem)
    if options.binary is None:
        subprocess.run(["cargo", "build", "--release", "--locked"], cwd=ROOT, check=True)
    binary = (options.binary or ROOT / "target/release/geminga").resolve()

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, interrupt)
    out.mkdir(parents=True, exist_ok=True)
    seconds, warm_up_s = (options.seconds or 2, 0.5) if options.quick else (options.seconds or 3, 2)
    with tempfile.TemporaryDirectory(
        prefix="geminga-perf-", dir=options.dir.resolve()
    ) as directory:
        setup = Setup(
            str(binary),
            Path(directory),
            options.broker_cpus,
            options.load_cpus,
            seconds,
            warm_up_s,
            options.quick,
            options.iggy and (options.iggy[0].resolve(), options.iggy[1].resolve()),
        )
        results = earlier or Results(machine.describe(setup))
        if changed := [
            key
            for key, fact in machine.describe(setup).items()
            if key != "Date" and results.machine.get(key) != fact
        ]:
            parser.error(
                f"the report in {out} differs in {', '.join(changed)}; choose another --out"
            )
        try:
            measure(
                options,
                Schedule(setup, results, out, options.rounds or (1 if options.quick else 3)),
                workloads,
            )
            status = 0 if is_all_met(results) else 1
        except KeyboardInterrupt:
            say(f"\ninterrupted; the same command with --out {out} goes on from here")
            status = 130
    report.write(results, out)
    if known := [one for one in targets.verdicts(results) if one.measured != "not run"]:
        print(targets.report(known), end="\n\n")
    print(f"The report is {out / 'report.md'}")
    return status


def interrupt(*_: object) -> None:
    """Only once, so that a second Ctrl-C does not cut the cleaning up short."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


if __name__ == "__main__":
    sys.exit(main())
