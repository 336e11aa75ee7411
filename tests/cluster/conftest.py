"""Runs the broker named by GEMINGA, and the etcd and weed on the PATH.

Data is removed at the end. Logs stay in pytest's temporary directory, and a failure shows what they gained.
"""

import os
import signal
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from harness import SHARDS

import services
from clusters import Cluster, Node

LOG_LINES = 40
HOME = pytest.StashKey[Path]()
LOG_SIZES = pytest.StashKey[dict[Path, int]]()


def pytest_configure():
    # As with Ctrl-C, the fixtures then stop what they have started.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def logs(config):
    home = config.stash.get(HOME, None)
    return sorted([*home.glob("*/geminga.log"), *home.glob("*/*/geminga.log")]) if home else []


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    item.stash[LOG_SIZES] = {log: log.stat().st_size for log in logs(item.config)}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    for log in logs(item.config) if report.failed else []:
        gained = log.read_bytes()[item.stash[LOG_SIZES].get(log, 0) :].decode(errors="replace")
        if gained:
            report.sections.append((str(log), "\n".join(gained.splitlines()[-LOG_LINES:])))
    return report


def assert_unharmed(node):
    """It has not ended by itself, and none of its threads has panicked."""
    if node.pid is not None:
        node.check_alive()
    assert "panicked at" not in node.log.read_text(errors="replace"), node.log


@pytest.fixture(scope="session")
def home(tmp_path_factory, pytestconfig):
    pytestconfig.stash[HOME] = tmp_path_factory.getbasetemp()
    return pytestconfig.stash[HOME]


@pytest.fixture(scope="session")
def binary():
    return Path(os.environ["GEMINGA"]).resolve(strict=True)


@pytest.fixture(scope="session")
def backing(home):
    with services.running(home) as both:
        yield both


@pytest.fixture(scope="session")
def store(backing):
    return backing[1]


@pytest.fixture(scope="session")
def new_cluster(home, binary, backing):
    @contextmanager
    def running(name, brokers, *flags, **options):
        flags = [f"--shards={SHARDS}", "--memory=256M", *flags]
        with Cluster(home / name, binary, *backing, name, flags, **options) as cluster:
            cluster.grow(brokers)
            yield cluster
            for node in cluster.nodes:
                assert_unharmed(node)

    return running


@pytest.fixture(scope="module")
def new_broker(home, binary):
    """Starts a broker that is no part of a cluster."""
    with ExitStack() as stack:

        def start(name, *flags, store_port=None):
            flags = [f"--cluster-name={name}", "--segment-size=1M", "--memory=256M", *flags]
            node = Node(home / name, binary, flags, store_port)
            stack.callback(services.discard, node)
            services.start(node)
            stack.callback(assert_unharmed, node)
            return node

        yield start
