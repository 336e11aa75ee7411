"""The brokers of a cluster share their users."""

import os
import subprocess
from pathlib import Path

import pika
import pytest
from clients import first_answer

from brokers import HOST
from replica_clusters import ReplicatedCluster, write_secret


def test_a_user_is_created_at_one_broker_and_revoked_at_all(tmp_path):
    binary, key = Path(os.environ["GEMINGA"]).resolve(), write_secret(tmp_path / "key")
    (password := tmp_path / "password").write_text("initial")
    flags = [f"--auth-secret-key={key}", "--super-users=admin,app", "--memory=256M"]
    flags += [f"--initial-admin-password-file={password}"]
    make_token = [binary, "tokens", "create", f"--secret-key={key}", "--subject=admin"]
    token = subprocess.check_output(make_token, text=True).strip()
    with ReplicatedCluster(tmp_path / "cluster", binary, flags) as cluster:
        for _ in range(3):
            node = cluster.create()
            node.token, node.bootstrap = token, f"{HOST}:{node.kafka_port}"
        cluster.found(3)
        first = cluster.nodes[0]
        first.run("users", "create", "app", "--password-file=-", lines=["secret"])
        first.run("backup", str(tmp_path / "backup"))
        stored = b"".join(path.read_bytes() for path in (tmp_path / "backup").rglob("catalog"))
        assert b"users/app" in stored

        login = pika.PlainCredentials("app", "secret")
        connections = [
            pika.BlockingConnection(pika.ConnectionParameters(HOST, node.amqp_port, "/", login))
            for node in cluster.nodes
        ]
        first.run("users", "delete", "app")
        for node, connection in zip(cluster.nodes, connections, strict=True):
            assert first_answer(node, "PLAIN", b"\0admin\0initial")[0] == 0
            assert "password is wrong" in first_answer(node, "PLAIN", b"\0app\0secret")[1]
            with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match="withdrawn"):
                connection.sleep(60)
