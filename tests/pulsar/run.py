#!/usr/bin/env python3
"""Runs the Pulsar client suites against Geminga, or against real Pulsar.

    tests/pulsar/run.py                           every suite, against target/debug/geminga
    tests/pulsar/run.py --broker pulsar go        one suite, against real Pulsar
    tests/pulsar/run.py python -- -k seek         what follows -- goes to the suite's command
    tests/pulsar/run.py --serve                   only start the broker, and print its variables

What it installs goes under target/pulsar. A suite finds the broker through PULSAR_URL,
PULSAR_ADMIN_URL and BROKER_KIND, and restarts it with a POST to BROKER_RESTART_URL. With Geminga
it also gets GEMINGA, GEMINGA_URL and GEMINGA_ADMIN_URL, and the SECURE_ variables of secured.py.
"""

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
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from brokers import PEER, Broker, BrokerError, Geminga, Pulsar, restart_server
from secured import Secured

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
TARGET = ROOT / "target" / "pulsar"
SUITES = ["python", "java", "go", "rust"]
SUITE_TIMEOUT_S = 30 * 60

Command = Sequence[str | Path]


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def install(directory: Path, manifest: Path, *commands: Command) -> None:
    """Fills a directory by running commands, unless it was filled from the same manifest."""
    TARGET.mkdir(parents=True, exist_ok=True)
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


def install_pulsar() -> Path:
    jars, pom = TARGET / "peer", PEER / "pom.xml"
    goal = "dependency:copy-dependencies"
    install(jars, pom, ["mvn", "-q", "-B", "-f", pom, goal, f"-DoutputDirectory={jars}"])
    return jars


def install_pytest() -> Path:
    venv, requirements = TARGET / "venv", HERE / "python" / "requirements.txt"
    pip = venv / "bin" / "pip"
    install(
        venv,
        requirements,
        [sys.executable, "-m", "venv", venv],
        [pip, "install", "--quiet", "--disable-pip-version-check", "-r", requirements],
    )
    return venv / "bin" / "pytest"


def prepare(suite: str, kind: str) -> tuple[Command, Path]:
    """Installs what a suite's own tool would not, and returns its command and directory."""
    # Tests with Geminga in their names are left out against Pulsar.
    only_common = kind == "pulsar"
    match suite:
        case "python":
            own = sorted((HERE / suite).glob("test_geminga_*.py")) if only_common else []
            ignored = [f"--ignore={path}" for path in own]
            return [install_pytest(), "-q", "tests/pulsar/python", *ignored], ROOT
        case "java":
            common = ["-Dsurefire.excludes=**/Geminga*"] * only_common
            return [
                "mvn",
                "-q",
                "-B",
                "test",
                f"-Dbuild.directory={TARGET / suite}",
                *common,
            ], HERE / suite
        case "go":
            return ["go", "test", "-count=1", f"-tags={kind}", "./..."], HERE / suite
        case _:
            common = ["--features=pulsar-only"] * only_common
            return [
                "cargo",
                "test",
                "--locked",
                "--target-dir",
                TARGET / suite,
                *common,
            ], HERE / suite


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
    broker: Broker, variables: dict[str, str], suites: list[str], extra: list[str]
) -> list[str]:
    """Returns the suites that failed."""
    failed = []
    for suite in suites:
        command, directory = prepare(suite, broker.kind)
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


def parse(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--broker", choices=["geminga", "pulsar"], default="geminga")
    parser.add_argument("--binary", type=Path, default=ROOT / "target" / "debug" / "geminga")
    parser.add_argument("--serve", action="store_true", help="start the broker and run no suite")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    options = parser.parse_intermixed_args(arguments[:split])
    if unknown := [suite for suite in options.suites if suite not in SUITES]:
        parser.error(f"no suite is called {unknown[0]}; choose from {', '.join(SUITES)}")
    if options.broker == "geminga" and not options.binary.is_file():
        parser.error(f"{options.binary} does not exist; run cargo build, or give --binary")
    return options, arguments[split + 1 :]


def main() -> int:
    options, extra = parse(sys.argv[1:])
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix=f"{options.broker}-suites-") as directory:
        broker = (
            Pulsar(Path(directory), install_pulsar())
            if options.broker == "pulsar"
            else Geminga(Path(directory), options.binary.resolve())
        )
        try:
            broker.start()
            with restart_server(broker) as restart_url, ExitStack() as stack:
                variables = broker.variables() | {"BROKER_RESTART_URL": restart_url}
                if isinstance(broker, Geminga):
                    taken = {broker.pulsar_port, broker.http_port, broker.own_port}
                    secured = Secured(Path(directory) / "secured", broker.binary, taken)
                    stack.callback(secured.stop, signal.SIGKILL)
                    secured.start()
                    secured.set_up()
                    variables |= secured.variables()
                if options.serve:
                    serve(broker, variables)
                    return 0
                failed = run_suites(broker, variables, options.suites or SUITES, extra)
            problem = f"failed against {broker.kind}: {', '.join(failed)}" if failed else None
        except BrokerError as error:
            problem = str(error)
        finally:
            # Its data is about to be deleted, so a clean stop would only take longer.
            broker.stop(signal.SIGKILL)
        if problem:
            say(f"== the end of the broker's log\n{broker.log_tail()}\n== {problem}")
        return 1 if problem else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, subprocess.CalledProcessError) as failure:
        sys.exit(f"run.py: {failure}")
    except KeyboardInterrupt:
        sys.exit(130)
