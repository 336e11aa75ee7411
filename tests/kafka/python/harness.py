"""What the tests share: the three stock clients behind one interface, and waits with deadlines."""

import functools
import json
import os
import subprocess
import time
import urllib.request
import uuid
from contextlib import ExitStack, closing
from typing import NamedTuple

import confluent_kafka as ck
import kafka
import pytest
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewTopic,
    OffsetSpec,
)

try:
    BOOTSTRAP = os.environ["KAFKA_BOOTSTRAP"]
    RESTART_URL = os.environ["BROKER_RESTART_URL"]
except KeyError as missing:
    raise RuntimeError(f"{missing} is not set; use tests/kafka/run.py") from None

DEADLINE_S = 20
CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]
# What is closed when the current test ends.
OPENED = ExitStack()

Error = ck.KafkaError


class Record(NamedTuple):
    value: bytes | None
    key: bytes | None = None
    headers: tuple[tuple[str, bytes | None], ...] = ()
    time: int | None = None
    offset: int | None = None


def unique():
    return f"py-{uuid.uuid4().hex[:12]}"


def now_ms():
    return time.time_ns() // 1_000_000


def numbered(count, start=0):
    return [f"m{n}".encode() for n in range(start, start + count)]


def plain(count, start=0):
    return [Record(value) for value in numbered(count, start)]


def values(records):
    return [record.value for record in records]


def offsets(records):
    return [record.offset for record in records]


def placed(records):
    """The records as a reader of a new topic gets them."""
    return [record._replace(offset=offset) for offset, record in enumerate(records)]


def eventually(read, expected=True):
    """Waits until `read()` returns the expected value."""
    deadline = time.monotonic() + DEADLINE_S
    while (actual := read()) != expected and time.monotonic() < deadline:
        time.sleep(0.01)
    assert actual == expected


def gather(poll, count):
    """Calls `poll()` until the lists that it returns have had `count` items in all."""
    items, deadline = [], time.monotonic() + DEADLINE_S
    while len(items) < count:
        assert time.monotonic() < deadline, f"received {len(items)} of {count}"
        items += poll()
    return items


def restart_broker():
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.open(RESTART_URL, b"", timeout=280).close()


def configured(settings):
    """librdkafka's settings, from keywords with underscores for its dots."""
    dotted = {
        name if name.endswith("_cb") else name.replace("_", "."): value
        for name, value in settings.items()
    }
    return {"bootstrap.servers": BOOTSTRAP} | dotted


@functools.cache
def admin():
    return AdminClient(configured({}))


def result(futures):
    """The outcome of an admin call about one thing."""
    (future,) = futures.values()
    return future.result(DEADLINE_S)


def refusal(futures):
    """The code with which an admin call about one thing fails."""
    with pytest.raises(ck.KafkaException) as caught:
        result(futures)
    return caught.value.args[0].code()


def partitions_of(topic):
    """The partitions that have a leader."""
    found = admin().list_topics(timeout=DEADLINE_S).topics.get(topic)
    return sorted(n for n, p in found.partitions.items() if p.leader >= 0) if found else []


def create_topic(partitions=1, name=None, **config):
    name = name or unique()
    config = {key.replace("_", "."): value for key, value in config.items()}
    result(admin().create_topics([NewTopic(name, partitions, config=config)]))
    eventually(lambda: partitions_of(name), list(range(partitions)))
    # Kafka names a leader a moment before that serves.
    for partition in range(partitions):
        eventually(functools.partial(serves, name, partition))
    return name


def serves(topic, partition):
    try:
        return offset_at(topic, OffsetSpec.latest(), partition) >= 0
    except ck.KafkaException:
        return False


def config_of(topic):
    entries = result(admin().describe_configs([ConfigResource("topic", topic)]))
    return {name: entry.value for name, entry in entries.items()}


def configure_group(group, **settings):
    """Changes a group's settings, and waits until they apply."""
    wanted = {name.replace("_", "."): str(value) for name, value in settings.items()}
    changes = [
        ConfigEntry(name, value, incremental_operation=AlterConfigOpType.SET)
        for name, value in wanted.items()
    ]
    resource = ConfigResource("group", group, incremental_configs=changes)
    result(admin().incremental_alter_configs([resource]))

    def described():
        entries = result(admin().describe_configs([ConfigResource("group", group)]))
        return {name: entries[name].value for name in wanted}

    eventually(described, wanted)


def offset_at(topic, spec, partition=0):
    return result(admin().list_offsets({ck.TopicPartition(topic, partition): spec})).offset


def bounds(topic):
    return offset_at(topic, OffsetSpec.earliest()), offset_at(topic, OffsetSpec.latest())


def delete_records(topic, before):
    return admin().delete_records([ck.TopicPartition(topic, 0, before)])


def set_commit(group, topic, offset):
    request = ck.ConsumerGroupTopicPartitions(group, [ck.TopicPartition(topic, 0, offset)])
    return admin().alter_consumer_group_offsets([request])


def commit(group, topic, offset):
    errors = []

    # Kafka loads its coordinator at the first use, and tells clients to come back.
    def is_answered():
        errors.append(result(set_commit(group, topic, offset)).topic_partitions[0].error)
        return errors[-1] is None or errors[-1].code() != Error.COORDINATOR_LOAD_IN_PROGRESS

    eventually(is_answered)
    assert errors[-1] is None


def commits(group, client=None):
    """A group's offsets, by topic and partition."""
    request = [ck.ConsumerGroupTopicPartitions(group)]
    found = result((client or admin()).list_consumer_group_offsets(request)).topic_partitions
    return {(p.topic, p.partition): p.offset for p in found}


def describe_group(group):
    return result(admin().describe_consumer_groups([group]))


def group_names(client=None):
    listed = (client or admin()).list_consumer_groups().result(DEADLINE_S)
    assert listed.errors == []
    return [group.group_id for group in listed.valid]


def producer(**settings):
    return ck.Producer(configured(settings))


def deliver(client, topic, records, partition=0):
    """Sends through librdkafka, and returns the delivery reports."""
    reports = []
    for record in records:
        client.produce(
            topic,
            record.value,
            record.key,
            partition,
            on_delivery=lambda _, message: reports.append(message),
            headers=list(record.headers),
            timestamp=record.time or 0,
        )
    assert client.flush(DEADLINE_S) == 0
    return reports


def errors(reports):
    return [report.error() and report.error().code() for report in reports]


def consumer(group=None, **settings):
    """It starts from the earliest offset, and a short long poll lets it close sooner."""
    usual = {
        "group_id": group or unique(),
        "auto_offset_reset": "earliest",
        "fetch_wait_max_ms": 50,
    }
    return OPENED.enter_context(closing(ck.Consumer(configured(usual | settings))))


def assigned(topic, offset=0, **settings):
    client = consumer(enable_auto_commit=False, **settings)
    client.assign([ck.TopicPartition(topic, 0, offset)])
    return client


def member(group, topic, **settings):
    """It commits only when told to, and hears of a rebalance soon."""
    usual = {"enable_auto_commit": False, "heartbeat_interval_ms": 100}
    client = consumer(group, **usual | settings)
    client.subscribe([topic])
    return client


def poll(client):
    message = client.poll(0.01)
    if message is None:
        return []
    assert message.error() is None
    headers, (_, stamp) = tuple(message.headers() or ()), message.timestamp()
    return [Record(message.value(), message.key(), headers, stamp, message.offset())]


def take(client, count):
    return gather(lambda: poll(client), count)


def next_error(client):
    message = client.poll(DEADLINE_S)
    assert message is not None and message.error() is not None
    return message.error()


def python_client(kind, *topics, **settings):
    client = kind(*topics, **{"bootstrap_servers": BOOTSTRAP} | settings)
    return OPENED.enter_context(closing(client))


def python_take(client, count):
    """With polls that are much shorter, kafka-python never finishes joining a group."""

    def batch():
        return [
            Record(r.value, r.key, tuple(r.headers), r.timestamp, r.offset)
            for records in client.poll(500).values()
            for r in records
        ]

    return gather(batch, count)


def kcat(*words, lines=(), bootstrap=BOOTSTRAP):
    stdin = b"".join(line + b"\n" for line in lines)
    command = ["kcat", "-b", bootstrap, "-q", "-X", "fetch.wait.max.ms=50", *map(str, words)]
    return subprocess.check_output(command, input=stdin, timeout=DEADLINE_S).splitlines()


class Confluent:
    @staticmethod
    def write(topic, records, codec="none", acks="all", partition=0):
        client = producer(compression_type=codec, acks=acks)
        # Or else it may not ask about the topic until its next scan, a second later.
        client.list_topics(topic, DEADLINE_S)
        reports = deliver(client, topic, records, partition)
        assert errors(reports) == [None] * len(records)
        return [report.offset() for report in reports]

    @staticmethod
    def read(topic, count, offset=0):
        return take(assigned(topic, offset, check_crcs=True), count)


class Python:
    @staticmethod
    def write(topic, records, codec="none", acks="all"):
        settings = {} if acks == "all" else {"acks": acks, "enable_idempotence": False}
        codec = None if codec == "none" else codec
        client = python_client(kafka.KafkaProducer, compression_type=codec, **settings)
        sends = [client.send(topic, r.value, r.key, list(r.headers), 0, r.time) for r in records]
        return [send.get(DEADLINE_S).offset for send in sends]

    @staticmethod
    def read(topic, count, offset=0):
        client, partition = python_client(kafka.KafkaConsumer), kafka.TopicPartition(topic, 0)
        client.assign([partition])
        client.seek(partition, offset)
        return python_take(client, count)


class Kcat:
    """It writes only values, and reads only text."""

    @staticmethod
    def write(topic, records, codec="none", acks="all"):
        kcat("-P", "-t", topic, "-p", 0, "-z", codec, "-X", f"acks={acks}", lines=values(records))

    @staticmethod
    def read(topic, count, offset=0):
        lines = kcat("-C", "-t", topic, "-p", 0, "-o", offset, "-c", count, "-J")
        return [
            Record(m["payload"].encode(), m["key"] and m["key"].encode(), (), m["ts"], m["offset"])
            for m in map(json.loads, lines)
        ]


LIBRARIES = [Confluent, Python]
CLIENTS = [*LIBRARIES, Kcat]
write, read = Confluent.write, Confluent.read
