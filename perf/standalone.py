"""What the benchmarks with a command of their own share: flags, checks, a time limit and the report.

The options that these functions take also have `quick`, `baseline`, `broker_cpus` and `load_cpus`.
"""

import argparse
import contextlib
import json
import os
import resource
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import machine
import verdicts
from install import HOME, ROOT, Absent
from loads import LoadError
from meter import Meter
from rounds import Round, Setup, table
from run import STOPPING_SIGNALS, cpus, explained, interrupt, positive
from schedule import say
from systems import Server
from verdicts import Verdict

CLEANING_UP_S = 20
FAILURES = (Absent, LoadError, OSError, RuntimeError, subprocess.SubprocessError)
CPU_LIST = explained(cpus, "a list of CPUs, such as 0-3,8")
WHOLE_NUMBER = explained(positive, "a whole number")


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


def shown(figures: Round) -> Round:
    say("  " + "; ".join(f"{name} = {value:,.3f}" for name, value in figures.items()))
    return figures


def await_quiet(servers: list[Server]) -> None:
    """The brokers share CPUs and a disk, so a run waits until all have finished their work."""
    Meter(servers[0].setup, [pid for server in servers for pid in server.pids()]).await_quiet()


def check(options: argparse.Namespace, *tools: str) -> None:
    """Raises ValueError for the first thing that would stop the run."""
    foreign = {*options.broker_cpus, *options.load_cpus} - os.sched_getaffinity(0)
    for is_wrong, problem in [
        (foreign, f"CPU {min(foreign, default=0)} is not among this process's CPUs"),
        (not options.dir.is_dir(), f"{options.dir} is not a directory"),
        *(
            (not shutil.which(path.resolve()), f"{path} is not a program")
            for path in filter(None, [options.binary, options.baseline])
        ),
        *((not shutil.which(tool), f"install {tool} first") for tool in tools),
    ]:
        if is_wrong:
            raise ValueError(problem)


def build() -> None:
    subprocess.run(["cargo", "build", "--release", "--locked"], cwd=ROOT, check=True)


@dataclass(frozen=True)
class Benchmark:
    # The report's files are named after this.
    name: str
    judged: Callable[[list[Round]], list[Verdict]]
    report: Callable[[list[Round]], str]

    def add_flags(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add(
            "--dir",
            type=Path,
            default=ROOT,
            help="a directory on the disk to measure, with 40 GiB free",
        )
        add("--out", type=Path, metavar="DIR", help=f"for {self.name}.md and {self.name}.json")
        add("--binary", type=Path, help="the Geminga to measure; by default it is built")

    def publish(self, findings: Findings, out: Path) -> None:
        parts = [self.report(findings.rounds)]
        parts += [f"Failed: {failure}" for failure in findings.failures]
        parts += [table(["Where", "What"], [list(fact) for fact in findings.machine.items()])]
        targets = [asdict(one) for one in self.judged(findings.rounds)]
        page = out / f"{self.name}.md"
        page.write_text(text := "\n\n".join(parts) + "\n")
        page.with_suffix(".json").write_text(json.dumps(asdict(findings) | {"targets": targets}))
        print(f"{text}\nThese tables are in {page}, with the JSON beside them.")

    def run(
        self,
        options: argparse.Namespace,
        measure: Callable[[Setup, Findings], None],
        *,
        seconds: float,
        warm_up_s: float,
        max_minutes: int | None,
    ) -> int:
        """Measures in a temporary directory, reports even if cut short, and returns the exit status."""
        out = options.out or HOME / time.strftime(f"{self.name}-%Y%m%d-%H%M%S")
        out.mkdir(parents=True, exist_ok=True)
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        disk = options.dir.resolve()
        with tempfile.TemporaryDirectory(prefix="geminga-perf-", dir=disk) as scratch:
            setup = Setup(
                str((options.binary or ROOT / "target/release/geminga").resolve()),
                Path(scratch),
                options.broker_cpus,
                options.load_cpus,
                seconds=seconds,
                warm_up_s=warm_up_s,
                is_quick=options.quick,
            )
            # A quick run here is shorter, but has the same sizes.
            findings = Findings(machine.describe(replace(setup, is_quick=False)))
            for number in STOPPING_SIGNALS:
                signal.signal(number, interrupt)
            signal.alarm(max_minutes * 60 - CLEANING_UP_S if max_minutes else 0)
            try:
                measure(setup, findings)
            except KeyboardInterrupt as stop:
                is_late = stop.args == (signal.SIGALRM,)
                findings.failures.append(
                    f"the {max_minutes} minutes were over" if is_late else "interrupted"
                )
            finally:
                signal.alarm(0)
                self.publish(findings, out)
        is_met = verdicts.none_missed(self.judged(findings.rounds))
        return 0 if is_met and not findings.failures else 1
