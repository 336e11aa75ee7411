"""What the tests share: stock clients, and whole topics read through any broker."""

import json
import os
from contextlib import contextmanager

import confluent_kafka as ck
import pulsar

from brokers import HOST
from clusters import DEADLINE_S, wait_for

SHARDS = 6
MIB = 1 << 20


def eventually(what, read, expected):
    wait_for(f"{what} to be {expected!r:.200}", read, lambda actual: actual == expected)


def numbered(name, count, start=0):
    return [f"{name}:{number}" for number in range(start, start + count)]


def filler(size_bytes):
    """Lines of 1 KiB, no two alike."""
    return [os.urandom(512).hex() for _ in range(size_bytes // 1024)]


def stats(node, topic):
    """Of a topic named as tenant/namespace/topic, with or without partitions."""
    is_partitioned = node.admin(f"persistent/{topic}/partitions")["partitions"] > 0
    return node.admin(f"persistent/{topic}/{'partitioned-' * is_partitioned}stats")


def stored(node, topic):
    """Every payload that a topic has now, in each partition's order."""
    count = stats(node, topic)["msgRetained"]
    words = ["consume", topic, "--from=earliest", f"--count={count}"]
    return node.run(*words).splitlines() if count else []


def bench(node, *flags):
    return json.loads(node.run("bench", "--json", "--consumers=0", *flags))


@contextmanager
def pulsar_client(*nodes, scheme="pulsar"):
    ports = [node.pulsar_port if scheme == "pulsar" else node.http_port for node in nodes]
    client = pulsar.Client(
        f"{scheme}://{','.join(f'{HOST}:{port}' for port in ports)}",
        operation_timeout_seconds=DEADLINE_S,
        logger=pulsar.ConsoleLogger(pulsar.LoggerLevel.Warn),
    )
    try:
        yield client
    finally:
        # Unlike `close`, this does not wait for a broker that a failed test has left silent.
        client.shutdown()


def kafka_settings(*nodes, namespace=None, **settings):
    """librdkafka's settings, from keywords with underscores for its dots."""
    settings["bootstrap_servers"] = ",".join(f"{HOST}:{node.kafka_port}" for node in nodes)
    if namespace:
        settings |= {"security_protocol": "SASL_PLAINTEXT", "sasl_mechanism": "PLAIN"}
        settings |= {"sasl_username": namespace, "sasl_password": "-"}
    return {name.replace("_", "."): value for name, value in settings.items()}


def kafka_send(node, topic, lines, partitions=1, **settings):
    """Deals the lines out over the partitions, and returns their records once all are stored."""
    producer = ck.Producer(kafka_settings(node, enable_idempotence=True, **settings))
    reports = []
    for number, line in enumerate(lines):
        producer.produce(
            topic, line, partition=number % partitions, on_delivery=lambda *got: reports.append(got)
        )
    producer.flush(DEADLINE_S)
    assert [error for error, _ in reports] == [None] * len(lines)
    return [record for _, record in reports]
