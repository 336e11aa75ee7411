#!/usr/bin/env python3
"""Runs the Kafka client suites against Geminga, or against real Kafka.

    tests/kafka/run.py                           every suite, against target/debug/geminga
    tests/kafka/run.py --broker kafka            the same scenarios, against real Kafka
    tests/kafka/run.py --broker replicated       against three Geminga brokers; tests that count brokers fail
    tests/kafka/run.py python -- -k groups       what follows -- goes to the suite's command
    tests/kafka/run.py --serve                   only start the broker, and print its variables

What it installs goes under target/kafka, or node/node_modules, and kcat and npm must be on the PATH.
A suite finds the broker through KAFKA_BOOTSTRAP and BROKER_KIND, and has it killed and started again with a POST to
BROKER_RESTART_URL. With Geminga it also gets GEMINGA, GEMINGA_URL, GEMINGA_ADMIN_URL, PULSAR_URL,
and the SECURE_ variables of tests/suites/secured.py.
"""

import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "suites"))

from brokers import Kafka
from peers import kafka_jars
from runner import ROOT, Command, Family, install, install_pytest, run

TARGET = ROOT / "target" / "kafka"


def prepare(suite: str, kind: str) -> tuple[Command, Path]:
    # Tests with Geminga in their names are left out against Kafka.
    only_common = kind == "kafka"
    match suite:
        case "python":
            own = ["--ignore-glob=*/test_geminga_*"] * only_common
            return [install_pytest(TARGET, HERE / suite), "-q", "tests/kafka/python", *own], ROOT
        case "java":
            own = ["-Dsurefire.excludes=**/Geminga*"] * only_common
            output = f"-Dbuild.directory={TARGET / suite}"
            return ["mvn", "-q", "-B", "test", output, *own], HERE / suite
        case "node":
            modules, lock = HERE / suite / "node_modules", HERE / suite / "package-lock.json"
            install(modules, lock, ["npm", "ci", "--silent", "--prefix", HERE / suite])
            return ["node", "--test"], HERE / suite
        case _:
            return ["go", "test", "-count=1", f"-tags={kind}", "./..."], HERE / suite


def peer(directory: Path) -> Kafka:
    return Kafka(directory, kafka_jars())


if __name__ == "__main__":
    run(Family(__doc__, "kafka", peer, ["python", "java", "go", "node"], prepare))
