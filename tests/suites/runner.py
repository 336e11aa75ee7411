"""Runs one protocol's client suites against Geminga, or against the peer whose protocol it is."""

import argparse
import fcntl
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from brokers import TESTS, Broker, BrokerError, Geminga, restart_server
from replica_clusters import ReplicatedGeminga
from secured import Secured

ROOT = TESTS.parent
SUITE_TIMEOUT_S = 30 * 60

Command = Sequence[str | Path]


@dataclass
class Family:
    usage: str | None
    peer_name: str
    # Given an empty directory.
    peer: Callable[[Path], Broker]
    suites: list[str]
    # Given a suite and the broker's kind, it installs what that needs, and returns its command and directory.
    prepare: Callable[[str, str], tuple[Command, Path]]


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def install(directory: Path, manifest: Path, *commands: Command) -> None:
    """Fills a directory by running commands, unless it was filled from the same manifest."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    stamp = directory / "installed-from"
    with directory.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if stamp.exists() and stamp.read_bytes() == manifest.read_bytes():
            return
        say(f"== installing {manifest.relative_to(ROOT)}")
        if directory.exists():
            shutil.rmtree(directory)
        for command in commands:
            subprocess.run(command, check=True, stdout=sys.stderr)
        shutil.copyfile(manifest, stamp)


def install_jars(jars: Path, pom: Path) -> Path:
    goal = "dependency:copy-dependencies"
    install(jars, pom, ["mvn", "-q", "-B", "-f", pom, goal, f"-DoutputDirectory={jars}"])
    return jars


def install_pytest(target: Path, suite: Path) -> Path:
    venv, requirements = target / "venv", suite / "requirements.txt"
    pip = venv / "bin" / "pip"
    install(
        venv,
        requirements,
        [sys.executable, "-m", "venv", venv],
        [pip, "install", "--quiet", "--disable-pip-version-check", "-r", requirements],
    )
    return venv / "bin" / "pytest"


def passes(command: Command, directory: Path, variables: dict[str, str]) -> bool:
    """Runs a suite in a process group of its own, and leaves none of that group behind."""
    with subprocess.Popen(
        command,
        cwd=directory,
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        process_group=0,
    ) as process:
        try:
            return process.wait(SUITE_TIMEOUT_S) == 0
        except subprocess.TimeoutExpired:
            say(f"== still running after {SUITE_TIMEOUT_S} s")
            return False
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run_suites(
    family: Family, broker: Broker, variables: dict[str, str], suites: list[str], extra: list[str]
) -> list[str]:
    """Returns the suites that failed."""
    failed = []
    for suite in suites:
        command, directory = family.prepare(suite, broker.kind)
        say(f"== {suite} against {broker.kind}")
        started = time.monotonic()
        passed = passes([*command, *extra], directory, variables)
        say(f"== {suite} {'passed' if passed else 'FAILED'} in {time.monotonic() - started:.0f} s")
        if not passed:
            failed.append(suite)
        broker.check_alive()
    return failed


def serve(broker: Broker, variables: dict[str, str]) -> None:
    for name, value in variables.items():
        print(f"export {name}={shlex.quote(value)}", flush=True)
    say(f"== serving until process {os.getpid()} gets SIGINT or SIGTERM; the log is {broker.log}")
    with suppress(KeyboardInterrupt):
        while True:
            broker.check_alive()
            time.sleep(0.5)


def parse(family: Family, arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    parser = argparse.ArgumentParser(
        description=family.usage, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--broker", choices=["geminga", "replicated", family.peer_name], default="geminga"
    )
    parser.add_argument("--binary", type=Path, default=ROOT / "target" / "debug" / "geminga")
    parser.add_argument("--serve", action="store_true", help="start the broker and run no suite")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(family.suites))
    options = parser.parse_intermixed_args(arguments[:split])
    if unknown := [suite for suite in options.suites if suite not in family.suites]:
        parser.error(f"no suite is called {unknown[0]}; choose from {', '.join(family.suites)}")
    if options.broker != family.peer_name and not options.binary.is_file():
        parser.error(f"{options.binary} does not exist; run cargo build, or give --binary")
    return options, arguments[split + 1 :]


def main(family: Family) -> int:
    options, extra = parse(family, sys.argv[1:])
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix=f"{options.broker}-suites-") as directory:
        geminga = ReplicatedGeminga if options.broker == "replicated" else Geminga
        broker = (
            family.peer(Path(directory))
            if options.broker == family.peer_name
            else geminga(Path(directory), options.binary.resolve())
        )
        try:
            broker.start()
            with restart_server(broker) as restart_url, ExitStack() as stack:
                variables = broker.variables() | {"BROKER_RESTART_URL": restart_url}
                if isinstance(broker, Geminga):
                    secured = Secured(Path(directory) / "secured", broker.binary)
                    stack.callback(secured.stop, signal.SIGKILL)
                    secured.start()
                    secured.set_up()
                    variables |= secured.variables()
                if options.serve:
                    serve(broker, variables)
                    return 0
                failed = run_suites(
                    family, broker, variables, options.suites or family.suites, extra
                )
            problem = f"failed against {broker.kind}: {', '.join(failed)}" if failed else None
        except BrokerError as error:
            problem = str(error)
        finally:
            # Its data is about to be deleted, so a clean stop would only take longer.
            broker.stop(signal.SIGKILL)
        if problem:
            say(f"== the end of the broker's log\n{broker.log_tail()}\n== {problem}")
        return 1 if problem else 0


def run(family: Family) -> None:
    try:
        sys.exit(main(family))
    except (OSError, subprocess.CalledProcessError) as failure:
        sys.exit(f"run.py: {failure}")
    except KeyboardInterrupt:
        sys.exit(130)
