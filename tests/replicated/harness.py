"""What the tests share: stock clients for brokers on any host, faults, and whole topics."""

import json
import os
from contextlib import contextmanager

import confluent_kafka as ck
import pulsar
import pytest

from clusters import DEADLINE_S, CommandError, wait_for

SHARDS = 6
MIB = 1 << 20


def eventually(what, read, expected):
    wait_for(f"{what} to be {expected!r:.200}", read, lambda actual: actual == expected)


def numbered(name, count):
    return [f"{name}:{number}" for number in range(count)]


def filler(size_bytes):
    """Lines of 1 KiB, no two alike."""
    return [os.urandom(512).hex() for _ in range(size_bytes // 1024)]


def spread_topic(node, topic, lines=()):
    """Creates a topic with a partition for each shard, and deals the lines out over them."""
    node.run("topics", "create", topic, f"--partitions={SHARDS}")
    kafka_send(node, topic, lines, SHARDS)
    return topic


def shards_of(node, topic):
    """The shard of each partition of such a topic."""
    found = node.admin(f"persistent/public/default/{topic}/partitioned-stats")["partitions"]
    return {int(name.rpartition("-")[2]): stats["shard"] for name, stats in found.items()}


def stored(node, topic):
    """Every payload that a topic has now, sorted."""
    count = json.loads(node.run("topics", "describe", topic, "--json"))["msgRetained"]
    words = ["consume", topic, "--from=earliest", f"--count={count}"]
    return sorted(node.run(*words).splitlines()) if count else []


def assert_takes_nothing(node, topic):
    """The broker gives no receipt, for longer than an election takes."""
    with pytest.raises(CommandError):
        node.run("produce", topic, "--timeout=2s", lines=["without a majority"])


def isolate(cluster, node):
    """Cuts a broker off from the other brokers. Clients still reach it."""
    cluster.network.separate([node.host], [other.host for other in cluster.others(node)])


def files_with(node, content):
    """The files of a broker that contain some bytes."""
    files = sorted(path for path in node.data.rglob("*") if path.is_file())
    return [path for path in files if content in path.read_bytes()]


@contextmanager
def pulsar_client(*nodes):
    client = pulsar.Client(
        f"pulsar://{','.join(f'{node.host}:{node.pulsar_port}' for node in nodes)}",
        operation_timeout_seconds=DEADLINE_S,
        logger=pulsar.ConsoleLogger(pulsar.LoggerLevel.Warn),
    )
    try:
        yield client
    finally:
        # Unlike `close`, this does not wait for a broker that a failed test has left silent.
        client.shutdown()


def kafka_settings(*nodes, **settings):
    """librdkafka's settings, from keywords with underscores for its dots."""
    settings["bootstrap_servers"] = ",".join(f"{node.host}:{node.kafka_port}" for node in nodes)
    return {name.replace("_", "."): value for name, value in settings.items()}


def kafka_send(node, topic, lines, partitions=1):
    """Deals the lines out over the partitions, and returns their records once all are stored."""
    producer, reports = ck.Producer(kafka_settings(node, enable_idempotence=True)), []
    for number, line in enumerate(lines):
        producer.produce(
            topic, line, partition=number % partitions, on_delivery=lambda *got: reports.append(got)
        )
    producer.flush(DEADLINE_S)
    assert [error for error, _ in reports] == [None] * len(lines)
    return [record for _, record in reports]
