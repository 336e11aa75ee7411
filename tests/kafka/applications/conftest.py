"""Runs real Kafka applications through kills, against the broker named by GEMINGA or against Kafka.

    GEMINGA=target/debug/geminga pytest tests/kafka/applications
    pytest tests/kafka/applications --broker kafka -k flink

The tests need tests/kafka/python/requirements.txt, Java, Maven and Go. Each test has brokers of its own, whose
data is removed at the end. Logs stay in pytest's temporary directory, and a failure shows their last lines.
"""

import os
import shutil
import signal
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

pytest.register_assert_rewrite("trials", "workloads")

import deployments
from trials import Application, Trial

LOG_LINES = 40


def pytest_addoption(parser):
    parser.addoption(
        "--broker",
        action="append",
        choices=["single", "replicated", "kafka"],
        help="what to run against; by default single and replicated",
    )


def pytest_configure():
    # As with Ctrl-C, the fixtures then stop what they have started.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def pytest_generate_tests(metafunc):
    kinds = metafunc.config.getoption("broker") or ["single", "replicated"]
    metafunc.parametrize("brokers", kinds, indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (home := item.funcargs.get("tmp_path")):
        for log in sorted([*home.glob("*/*.log"), *home.glob("broker/*/*.log")]):
            lines = log.read_text(errors="replace").splitlines()
            report.sections.append((str(log), "\n".join(lines[-LOG_LINES:])))
    return report


@pytest.fixture
def brokers(request, tmp_path):
    (directory := tmp_path / "broker").mkdir()
    if request.param == "kafka":
        running = deployments.kafka(directory)
    else:
        binary = Path(os.environ["GEMINGA"]).resolve(strict=True)
        running = getattr(deployments, request.param)(directory, binary)
    with running as deployment:
        yield deployment
        deployment.check_alive()
        for node in deployment.nodes:
            assert "panicked at" not in node.log.read_text(errors="replace"), node.log


@pytest.fixture
def home(tmp_path):
    """The application's working directory. Only its log is kept."""
    (directory := tmp_path / "application").mkdir()
    yield directory
    for path in directory.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        elif path.suffix != ".log":
            path.unlink()


@pytest.fixture
def new_trial(brokers, home):
    """Given a workload and a function that returns the application's command, it creates the topics."""
    with ExitStack() as stack:

        def make(workload, command):
            trial = Trial(brokers, Application(home, command), workload)
            return stack.enter_context(closing(trial))

        yield make
