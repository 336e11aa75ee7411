"""Brokers admit only peers that have the secret, and keep messages and tokens from being read in passing."""

import base64
import re
import signal
import socket
import threading
from collections import defaultdict
from contextlib import contextmanager, suppress

import pytest
from harness import eventually, files_with, filler, numbered, spread_topic, stored

from brokers import BrokerError
from clusters import wait_for
from replica_clusters import write_secret

ETH_P_IP, SO_RCVBUFFORCE = 0x0800, 33


def test_a_broker_with_another_secret_is_refused_until_it_has_the_right_one(fresh):
    stranger = fresh.create()
    stranger.secret, stranger.peers = write_secret(stranger.directory / "other"), list(fresh.nodes)
    stranger.launch()
    wait_for("the refusal", stranger.output, lambda text: re.search(r"(?i)secret", text))
    assert not stranger.serves()
    assert all(len(fresh.status(node).answer["brokers"]) == 3 for node in fresh.nodes)

    stranger.stop(signal.SIGKILL)
    stranger.secret = fresh.secret
    fresh.join(stranger)
    assert fresh.status().brokers[stranger]["replicas"]


def test_a_short_secret_is_refused(unfounded):
    unfounded.secret.write_text("x" * 31)
    node = unfounded.create()
    node.peers = [node]
    with pytest.raises(BrokerError, match="died with status 2"):
        node.start()
    node.stop(signal.SIGKILL)
    assert "32" in node.output() and "secret" in node.output()


@contextmanager
def captured():
    """Yields the bytes that reach the tests' own router, by the addresses of their source and target."""
    flows, stopping = defaultdict(bytearray), threading.Event()

    def read():
        while not stopping.is_set():
            with suppress(TimeoutError):
                packet = tap.recv(1 << 17)
                flows[socket.inet_ntoa(packet[12:16]), socket.inet_ntoa(packet[16:20])] += packet

    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(ETH_P_IP)) as tap:
        tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 64 << 20)
        tap.settimeout(0.1)
        (thread := threading.Thread(target=read)).start()
        try:
            yield flows
        finally:
            stopping.set()
            thread.join()


def test_no_message_name_or_secret_crosses_between_brokers_in_the_clear(unfounded):
    cluster, topic, lines = unfounded, "a-confidential-name", filler(1 << 20)
    with captured() as flows:
        cluster.found(3)
        spread_topic(cluster.nodes[0], topic, lines)
        # A rebuild sends files, which may take another path than new messages do.
        cluster.nodes[2].kill_and_wipe()
        cluster.start()
        assert stored(cluster.nodes[0], topic) == sorted(lines)
    hosts = {node.host for node in cluster.nodes}
    between = b"".join(data for ends, data in flows.items() if {*ends} <= hosts)
    to_clients = b"".join(data for ends, data in flows.items() if not {*ends} <= hosts)
    samples = [topic.encode(), *(line[:32].encode() for line in lines[::16])]
    # The capture would show them: the clients, which use no TLS here, were sent the same bytes.
    assert sum(sample in to_clients for sample in samples) > len(samples) / 2
    assert len(between) > 2 << 20
    assert [one for one in [*samples, cluster.secret.read_bytes()[:32]] if one in between] == []


def test_a_geo_replication_token_works_after_a_restart_and_is_in_no_file(new_cluster, tmp_path):
    key, topic = tmp_path / "key", "geo/n/t"
    with (
        new_cluster("near", "--cluster-name=near") as near,
        new_cluster("far", "--cluster-name=far", shards=None) as elsewhere,
    ):
        near.found(3)
        first = near.nodes[0]
        first.run("tokens", "create-secret-key", f"--output={key}")
        far = elsewhere.create(f"--auth-secret-key={key}", "--super-users=admin")
        far.token = first.run("tokens", "create", f"--secret-key={key}", "--subject=admin").strip()
        far.start()
        url = f"--url=geminga://{far.host}:{far.own_port}"
        first.run("clusters", "create", "far", url, f"--token={far.token}")
        far.run("clusters", "create", "near", f"--url=geminga://{first.host}:{first.own_port}")
        for node in (first, far):
            node.run("tenants", "create", "geo", "--allowed-clusters=near,far")
            node.run("namespaces", "create", "geo/n", "--replication-clusters=near,far")

        signature = far.token.rpartition(".")[2].encode()
        for node in near.nodes:
            node.stop(signal.SIGKILL)
            for form in (signature, base64.b64encode(far.token.encode())[:-4]):
                assert files_with(node, form) == []
            assert signature not in node.log.read_bytes()
        # The search would find the token, since it finds the address that is stored beside it.
        assert files_with(first, f"geminga://{far.host}".encode())

        near.start()
        first.run("produce", topic, lines=(lines := numbered("near", 10)))
        eventually("the copies", lambda: stored(far, topic), lines)
