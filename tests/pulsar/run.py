#!/usr/bin/env python3
"""Runs the Pulsar client suites against Geminga, or against real Pulsar.

    tests/pulsar/run.py                           every suite, against target/debug/geminga
    tests/pulsar/run.py --broker pulsar go        one suite, against real Pulsar
    tests/pulsar/run.py --broker replicated       against three Geminga brokers; tests that count brokers fail
    tests/pulsar/run.py python -- -k seek         what follows -- goes to the suite's command
    tests/pulsar/run.py --serve                   only start the broker, and print its variables

What it installs goes under target/pulsar. A suite finds the broker through PULSAR_URL,
PULSAR_ADMIN_URL and BROKER_KIND, and restarts it with a POST to BROKER_RESTART_URL. With Geminga
it also gets GEMINGA, GEMINGA_URL and GEMINGA_ADMIN_URL, and the SECURE_ variables of
tests/suites/secured.py.
"""

import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "suites"))

from brokers import PEER, Pulsar
from runner import ROOT, Command, Family, install_jars, install_pytest, run

TARGET = ROOT / "target" / "pulsar"


def prepare(suite: str, kind: str) -> tuple[Command, Path]:
    """Installs what a suite's own tool would not, and returns its command and directory."""
    # Tests with Geminga in their names are left out against Pulsar.
    only_common = kind == "pulsar"
    match suite:
        case "python":
            own = sorted((HERE / suite).glob("test_geminga_*.py")) if only_common else []
            ignored = [f"--ignore={path}" for path in own]
            return [
                install_pytest(TARGET, HERE / suite),
                "-q",
                "tests/pulsar/python",
                *ignored,
            ], ROOT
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


def peer(directory: Path) -> Pulsar:
    return Pulsar(directory, install_jars(TARGET / "peer", PEER / "pom.xml"))


if __name__ == "__main__":
    run(Family(__doc__, "pulsar", peer, ["python", "java", "go", "rust"], prepare))
