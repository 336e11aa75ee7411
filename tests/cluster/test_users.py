"""The brokers of a stateless cluster share their users, and a backup has them too."""

import subprocess

from harness import kafka_send

import services
from clusters import Node


def send_as_app(node):
    login = {"security_protocol": "SASL_PLAINTEXT", "sasl_mechanism": "SCRAM-SHA-512"}
    login |= {"sasl_username": "app", "sasl_password": "secret"}
    (record,) = kafka_send(node, "orders", ["one"], **login)
    return record.offset()


def test_a_user_logs_in_at_every_broker_and_after_a_restore(new_cluster, binary, tmp_path):
    key = tmp_path / "key"
    subprocess.run([binary, "tokens", "create-secret-key", f"--output={key}"], check=True)
    make_token = [binary, "tokens", "create", f"--secret-key={key}", "--subject=admin"]
    token = subprocess.check_output(make_token, text=True).strip()
    flags = [f"--auth-secret-key={key}", "--super-users=admin"]
    with new_cluster("users", 2, *flags, token=token) as cluster:
        first, second = cluster.nodes
        first.run("users", "create", "app", "--password-file=-", lines=["secret"])
        first.run("namespaces", "grant", "public/default", "--role=app", "--actions=produce")
        first.run("topics", "create", "orders")
        assert [send_as_app(node) for node in (second, first)] == [0, 1]
        second.run("backup", str(tmp_path / "backup"))

        alone = Node(tmp_path / "alone", binary, ["--cluster-name=users", "--memory=256M", *flags])
        first.run("restore", str(tmp_path / "backup"), f"--data-dir={alone.data}")
    try:
        services.start(alone)
        assert send_as_app(alone) == 2
    finally:
        services.discard(alone)
