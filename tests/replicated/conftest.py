"""Runs the broker named by GEMINGA, as root, in a private network that ends with the tests.

The tests need tests/cluster/requirements.txt, iproute2, and for tiering SeaweedFS's weed. Data is removed at the
end. Logs stay in pytest's temporary directory, and a failure shows what they gained.
"""

import os
import signal
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from harness import SHARDS

import load as loads
from networks import Network
from replica_clusters import ReplicatedCluster

LOG_LINES = 40
HOME = pytest.StashKey[Path]()
LOG_SIZES = pytest.StashKey[dict[Path, int]]()


def pytest_configure():
    # As with Ctrl-C, the fixtures then stop what they have started.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def logs(config):
    home = config.stash.get(HOME, None)
    return sorted(home.glob("*/*/geminga.log")) if home else []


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


@pytest.fixture(scope="session", autouse=True)
def network():
    with closing(Network()) as made:
        yield made


@pytest.fixture(scope="session")
def new_cluster(tmp_path_factory, pytestconfig, network):
    """Gives a cluster that has no broker yet. At the end, none may have died or panicked."""
    binary = Path(os.environ["GEMINGA"]).resolve(strict=True)
    pytestconfig.stash[HOME] = tmp_path_factory.getbasetemp()

    @contextmanager
    def make(name, *flags, shards=SHARDS, is_on_loopback=False, store_port=None):
        # Segments are small, so that logs are sealed, checkpointed and reclaimed meanwhile.
        flags = ["--memory=256M", "--segment-size=1M", *flags]
        flags += [f"--shards={shards}"] if shards else []
        options = {"network": None if is_on_loopback else network, "store_port": store_port}
        with ReplicatedCluster(tmp_path_factory.mktemp(name), binary, flags, **options) as cluster:
            yield cluster
            for node in cluster.created:
                if node.pid is not None:
                    node.check_alive()
                assert "panicked at" not in node.log.read_text(errors="replace"), node.log

    return make


@pytest.fixture
def unfounded(new_cluster, request, network):
    """One test's own cluster, for the test to found."""
    with new_cluster(request.node.originalname[:40]) as cluster:
        yield cluster
    network.heal()


@pytest.fixture
def fresh(unfounded):
    """One test's own three brokers."""
    unfounded.found(3)
    return unfounded


@pytest.fixture(scope="module")
def shared(new_cluster, request):
    with new_cluster(request.module.__name__) as cluster:
        cluster.found(3)
        yield cluster


@pytest.fixture
def cluster(shared, network):
    """A module's three brokers. Whatever a test leaves broken is mended, so that the next starts afresh."""
    yield shared
    network.heal()
    for node in shared.nodes:
        if node.pid is not None:
            node.check_alive()
            node.send_signal(signal.SIGCONT)
    shared.start()


@pytest.fixture(scope="module")
def running_load(shared):
    with loads.running(list(shared.nodes)) as running:
        yield running


@pytest.fixture
def load(cluster, running_load):
    """Stock Kafka and Pulsar clients, which keep running from one test of a module to the next."""
    running_load.await_acks()
    return running_load
