"""Follows the pages on moving from another broker, with that broker and the Geminga named by GEMINGA.

The tests need tests/cluster/requirements.txt, Java, Maven and micromamba. Everything listens on loopback. Data is
removed at the end, and logs stay in pytest's temporary directory.
"""

import os
import signal
from pathlib import Path

import pytest

pytest.register_assert_rewrite("moves")

from moves import Terminal

from replica_clusters import ReplicatedCluster, write_secret


def pytest_configure():
    # As with Ctrl-C, the fixtures then stop what they have started.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@pytest.fixture
def unfounded(tmp_path):
    binary = Path(os.environ["GEMINGA"]).resolve(strict=True)
    flags = ["--memory=256M", "--segment-size=8M"]
    with ReplicatedCluster(tmp_path / "geminga", binary, flags) as cluster:
        yield cluster
        for node in cluster.created:
            assert "panicked at" not in node.log.read_text(errors="replace"), node.log


@pytest.fixture
def geminga(unfounded):
    unfounded.found(3)
    return unfounded


@pytest.fixture
def create_secured(unfounded, tmp_path):
    """Creates a broker that needs a login. Its `token` is a super-user's."""
    key = write_secret(tmp_path / "secret.key")

    def create():
        node = unfounded.create(f"--auth-secret-key={key}", "--super-users=admin")
        node.token = node.run("tokens", "create", f"--secret-key={key}", "--subject=admin").strip()
        return node

    return create


@pytest.fixture
def secured_geminga(unfounded, create_secured):
    for _ in range(3):
        create_secured()
    unfounded.found(3)
    return unfounded


@pytest.fixture
def terminal(tmp_path, unfounded):
    return Terminal(tmp_path / "terminal", unfounded.binary)
