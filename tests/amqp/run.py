#!/usr/bin/env python3
"""Runs the AMQP 0-9-1 client suites against Geminga, or against real RabbitMQ.

    tests/amqp/run.py                           every suite, against target/debug/geminga
    tests/amqp/run.py --broker rabbitmq         the same scenarios, against real RabbitMQ
    tests/amqp/run.py --broker replicated       against three Geminga brokers
    tests/amqp/run.py python -- -k confirms     what follows -- goes to the suite's command
    tests/amqp/run.py --serve                   only start the broker, and print its variables

What it installs goes under target/amqp, or node/node_modules. RabbitMQ needs micromamba on the PATH.
A suite finds the broker through AMQP_URL, AMQP_MANAGEMENT_URL and BROKER_KIND, and has it killed and started again with
a POST to BROKER_RESTART_URL. With Geminga it also gets GEMINGA, GEMINGA_URL, GEMINGA_ADMIN_URL, PULSAR_URL,
KAFKA_BOOTSTRAP, and the SECURE_ variables of tests/suites/secured.py.
"""

import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "suites"))

from brokers import RabbitMq
from peers import rabbitmq_programs
from runner import ROOT, Command, Family, install, install_pytest, run

TARGET = ROOT / "target" / "amqp"


def prepare(suite: str, kind: str) -> tuple[Command, Path]:
    # Tests with Geminga in their names are left out against RabbitMQ.
    only_common = kind == "rabbitmq"
    match suite:
        case "python" | "celery":
            own = ["--ignore-glob=*/test_geminga_*"] * only_common
            pytest = install_pytest(TARGET / suite, HERE / suite)
            return [pytest, "-q", f"tests/amqp/{suite}", *own], ROOT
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


def peer(directory: Path) -> RabbitMq:
    return RabbitMq(directory, rabbitmq_programs())


if __name__ == "__main__":
    run(Family(__doc__, "rabbitmq", peer, ["python", "celery", "node", "go", "java"], prepare))
