"""Every pair of native, Pulsar and Kafka writer and reader, and groups as Geminga shows them."""

import json
import os
from contextlib import closing

import pulsar
import pytest
from harness import (
    CODECS,
    DEADLINE_S,
    OPENED,
    Record,
    commit,
    commits,
    eventually,
    now_ms,
    numbered,
    placed,
    plain,
    read,
    unique,
    write,
)
from product import described, geminga

LABELS = (("größe", b"1"), ("tag", b"paid"))


def pulsar_client():
    logger = pulsar.ConsoleLogger(pulsar.LoggerLevel.Error)
    return OPENED.enter_context(closing(pulsar.Client(os.environ["PULSAR_URL"], logger=logger)))


def headers(properties):
    return tuple(sorted((name, value.encode()) for name, value in dict(properties).items()))


def write_native(topic, records):
    """The command cannot set an event time, so the time is that of the send."""
    labels = " ".join(f"--property {name}={value.decode()}" for name, value in LABELS)
    geminga(f"produce {topic} --key k {labels}", [record.value for record in records])


def write_pulsar(topic, records):
    producer = pulsar_client().create_producer(
        topic,
        batching_enabled=True,
        batching_max_publish_delay_ms=600_000,
        compression_type=pulsar.CompressionType.LZ4,
    )
    for record in records:
        labels = {name: value.decode() for name, value in record.headers}
        producer.send_async(
            record.value, None, labels, record.key.decode(), event_timestamp=record.time
        )
    producer.flush()


def write_kafka(topic, records):
    write(topic, records, "zstd")


def read_native(topic, count):
    lines = geminga(f"consume {topic} --from 0 --count {count} --json")
    return [
        Record(
            m["payload"].encode(),
            m["key"].encode(),
            headers(m["properties"]),
            m.get("event_time_ms") or m["publish_time_ms"],
            m["offset"],
        )
        for m in map(json.loads, lines)
    ]


def read_pulsar(topic, count):
    reader = pulsar_client().create_reader(topic, pulsar.MessageId.earliest)
    return [
        Record(
            m.data(),
            m.partition_key().encode(),
            headers(m.properties()),
            m.event_timestamp() or m.publish_timestamp(),
            m.message_id().entry_id() + max(m.message_id().batch_index(), 0),
        )
        for m in (reader.read_next(DEADLINE_S * 1000) for _ in range(count))
    ]


def read_kafka(topic, count):
    return [record._replace(headers=tuple(sorted(record.headers))) for record in read(topic, count)]


@pytest.mark.parametrize("writer", [write_native, write_pulsar, write_kafka])
def test_every_reader_agrees_with_every_writer(writer):
    topic, before = unique(), now_ms()
    sent = [Record(value, b"k", LABELS, before - 9 + n) for n, value in enumerate(numbered(6))]
    writer(topic, sent[:4])
    writer(topic, sent[4:])
    native, *others = [reader(topic, 6) for reader in (read_native, read_pulsar, read_kafka)]
    assert others == [native, native]
    if writer is write_native:
        assert all(before <= record.time <= now_ms() for record in native)
        sent = [record._replace(time=got.time) for record, got in zip(sent, native, strict=True)]
    assert native == placed(sent)


def test_a_header_that_is_not_text_becomes_a_property_in_base64():
    topic = unique()
    write(topic, [Record(b"v", b"k", (("raw", b"\xff\x00"), ("none", None)))])
    expected = (("none", b""), ("raw.base64", b"/wA="))
    assert [reader(topic, 1)[0].headers for reader in (read_native, read_pulsar)] == [expected] * 2


@pytest.mark.parametrize("codec", CODECS)
def test_what_kafka_wrote_is_a_work_queue_for_pulsar(topic, codec):
    client = pulsar_client()

    def worker():
        earliest = pulsar.InitialPosition.Earliest
        return client.subscribe(
            topic, "work", pulsar.ConsumerType.Shared, initial_position=earliest
        )

    write(topic, plain(6), codec)
    first = worker()
    messages = [first.receive(DEADLINE_S * 1000) for _ in range(6)]
    for message in messages[::2]:
        first.acknowledge(message)
    first.close()
    second = worker()
    assert [second.receive(DEADLINE_S * 1000).data() for _ in range(3)] == numbered(6)[1::2]


def test_a_group_is_a_subscription_with_its_lag_and_can_be_moved(topic, group):
    write(topic, plain(5))
    commit(group, topic, 2)
    assert group.encode() in b"".join(geminga(f"subscriptions list {topic}"))
    assert described(f"subscriptions describe {topic} {group}")["msgBacklog"] == 3
    geminga(f"subscriptions seek {topic} {group} --to 4")
    eventually(lambda: commits(group), {(topic, 0): 4})
