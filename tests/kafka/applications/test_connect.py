"""Kafka Connect in distributed mode, with Kafka's own file connector as an exactly-once source."""

import json
from contextlib import closing

import programs

import services
from brokers import HOST, free_ports
from workloads import Lines

JSON = "org.apache.kafka.connect.json.JsonConverter"
STORES = ["config", "offset", "status"]


def ask(port, method, path, body=None):
    """The worker's answer, or None while the worker is starting or rebalancing."""
    text = None if body is None else json.dumps(body).encode()
    try:
        with closing(services.connect(port)) as connection:
            headers = {"Content-Type": "application/json"}
            return json.loads(services.ask(connection, method, path, text, headers))
    except OSError:
        return None


def test_connect_copies_each_line_of_a_file_once(brokers, home, new_trial):
    (port,) = free_ports(1)
    settings = [
        f"bootstrap.servers={brokers.bootstrap}",
        f"listeners=http://{HOST}:{port}",
        "group.id=connect",
        "exactly.once.source.support=enabled",
        f"key.converter={JSON}",
        f"value.converter={JSON}",
        *(f"{store}.storage.topic=connect-{store}" for store in STORES),
    ]
    # By default these topics ask for three replicas, which a single Kafka refuses too.
    if len(brokers.nodes) == 1:
        settings += [f"{store}.storage.replication.factor=1" for store in STORES]
    (home / "worker.properties").write_text("\n".join(settings))
    worker = programs.java("connect", "org.apache.kafka.connect.cli.ConnectDistributed")
    trial = new_trial(Lines(home / "lines"), lambda: [*worker, "worker.properties"])
    connector = {
        "connector.class": "FileStreamSource",
        "exactly.once.support": "required",
        "file": str(home / "lines"),
        "topic": "output",
    }

    # The connector is created once. Later workers find it and its offsets in Connect's topics.
    trial.application.start()
    trial.wait_until(
        "the connector", lambda: ask(port, "PUT", "/connectors/lines/config", connector)
    )
    trial.await_progress()
    trial.run_faults()
    trial.audit()

    def get(part):
        path = f"/connectors/lines/{part}"
        return trial.wait_until(path, lambda: ask(port, "GET", path), is_feeding=False)

    (task,) = get("status")["tasks"]
    assert task["state"] == "RUNNING"
    (stored,) = get("offsets")["offsets"]
    assert stored["offset"] == {"position": (home / "lines").stat().st_size}
