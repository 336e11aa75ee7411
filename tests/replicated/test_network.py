"""The private network cuts what it is told to cut. Otherwise the tests of partitions would prove nothing."""

import subprocess
import sys
from contextlib import ExitStack

import pytest

PORT = 24000
LISTEN = f"import socket, sys; s = socket.create_server(('', {PORT})); print(flush=True); sys.stdin.read()"
CONNECT = f"import socket, sys; socket.create_connection((sys.argv[1], {PORT}), float(sys.argv[2]))"


@pytest.fixture(scope="module")
def hosts(network):
    with ExitStack() as stack:
        made = [network.add_host() for _ in range(3)]
        for host in made:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            listener = subprocess.Popen([*host.prefix, sys.executable, "-c", LISTEN], **pipes)
            assert stack.enter_context(listener).stdout.readline()
        yield made
        network.heal()


def connect(source, target, timeout_s):
    command = [*source.prefix, sys.executable, "-c", CONNECT, target.address, str(timeout_s)]
    return subprocess.run(command, check=False, capture_output=True, text=True)


def reaches(source, target):
    return connect(source, target, 30).returncode == 0


def hears_nothing(source, target):
    return "timed out" in connect(source, target, 0.3).stderr


def test_a_partition_is_silent_and_cuts_only_its_own_pair(network, hosts):
    a, b, c = hosts
    network.separate([a.address], [b.address])
    assert hears_nothing(a, b) and hears_nothing(b, a)
    assert reaches(a, c) and reaches(c, b)
    network.heal()
    assert reaches(a, b)


def test_a_blocked_port_leaves_the_connections_in_the_other_direction(network, hosts):
    a, b, _ = hosts
    network.drop(a.address, b.address, PORT)
    assert hears_nothing(a, b) and reaches(b, a)
    network.heal()
    assert reaches(a, b)
