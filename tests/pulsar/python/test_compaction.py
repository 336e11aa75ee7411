"""Compaction, retention and TTL."""

import pulsar
import pytest
from harness import (
    assert_quiet,
    backlog,
    create_subscription,
    data,
    differs,
    eventually,
    get,
    numbered,
    ok,
    position,
    publish,
    read,
    receive,
    refusal,
    rest_path,
    subscribe,
)
from pulsar import CompressionType, MessageId

PAIRS = [("a", b"old"), ("b", b"kept"), ("c", b"doomed"), ("a", b"new"), ("c", b"")]


def compact(topic):
    path = f"{rest_path(topic)}/compaction"
    ok("PUT", path)
    eventually(lambda: get(path), {"status": "SUCCESS", "lastError": ""})


def write(client, topic, pairs, **options):
    create_subscription(topic, "holder")
    producer = client.create_producer(topic, batching_max_publish_delay_ms=600_000, **options)
    for key, value in pairs:
        producer.send_async(value, lambda *_: None, partition_key=key)
    producer.flush()
    producer.close()


def available(client, topic, **options):
    reader, messages = client.create_reader(topic, MessageId.earliest, **options), []
    while reader.has_message_available():
        messages += receive(reader, 1)
    assert_quiet(reader)
    return messages


def test_a_compacted_reader_gets_the_latest_of_each_key_under_its_own_id(client, topic):
    write(client, topic, PAIRS)
    assert get(f"{rest_path(topic)}/compaction") == {"status": "NOT_RUN", "lastError": ""}
    compact(topic)
    everything, latest = available(client, topic), available(client, topic, is_read_compacted=True)
    assert data(everything) == [value for _, value in PAIRS]
    assert data(latest) == [b"kept", b"new"]
    ids = [position(message.message_id()) for message in everything]
    assert [position(message.message_id()) for message in latest] == [ids[1], ids[3]]

    publish(client, topic, [b"newer", b"newest"], partition_key="b")
    assert data(available(client, topic, is_read_compacted=True))[2:] == [b"newer", b"newest"]
    compact(topic)
    assert data(available(client, topic, is_read_compacted=True)) == [b"new", b"newest"]


def test_nothing_is_available_once_every_key_is_deleted(client, topic):
    write(client, topic, [("a", b"doomed"), ("a", b"")])
    compact(topic)
    assert available(client, topic, is_read_compacted=True) == []


@pytest.mark.parametrize("codec", ["NONE", "LZ4", "ZLib", "ZSTD", "SNAPPY"])
def test_a_batch_keeps_its_survivors_in_their_places(client, topic, codec):
    pairs = [(key, value * 200) for key, value in [*PAIRS, ("d", b"last")]]
    write(
        client,
        topic,
        pairs,
        batching_enabled=True,
        compression_type=getattr(CompressionType, codec),
    )
    compact(topic)
    latest = available(client, topic, is_read_compacted=True)
    # Pulsar marks the empty places in a way that only its Java client reads.
    assert len(latest) == differs(geminga=3, pulsar=6)
    found = [(one.message_id().batch_index(), one.data()) for one in latest if one.data()]
    assert found == [(index, pairs[index][1]) for index in (1, 3, 5)]


def test_a_compacted_consumer_resumes_after_its_acks(client, topic):
    write(client, topic, PAIRS)
    compact(topic)
    consumer = subscribe(client, topic, is_read_compacted=True)
    consumer.acknowledge_cumulative(receive(consumer, 1)[0])
    consumer.close()
    assert read(subscribe(client, topic, is_read_compacted=True), 1) == [b"new"]


def test_acking_the_survivors_of_a_batch_empties_the_backlog(client, topic):
    write(client, topic, PAIRS, batching_enabled=True)
    compact(topic)
    consumer = subscribe(client, topic, is_read_compacted=True)
    for message in receive(consumer, differs(geminga=2, pulsar=5)):
        consumer.acknowledge(message)
    eventually(lambda: backlog(topic), 0)


def test_a_shared_consumer_cannot_read_compacted(client, topic):
    with pytest.raises(pulsar.InvalidConfiguration):
        subscribe(client, topic, pulsar.ConsumerType.Shared, is_read_compacted=True)


@pytest.mark.parametrize(
    ("name", "value"),
    [("retention", {"retentionTimeInMinutes": 10, "retentionSizeInMB": -1}), ("messageTTL", 60)],
)
def test_a_policy_reads_back_and_can_be_removed(namespace, name, value):
    path = f"/namespaces/{namespace}/{name}"
    ok("POST", path, value)
    assert get(path) == value
    ok("DELETE", path)
    assert get(path) is None


def test_a_retention_with_one_zero_is_refused(namespace):
    half = {"retentionTimeInMinutes": 0, "retentionSizeInMB": 20}
    assert refusal("POST", f"/namespaces/{namespace}/retention", half) == 412


def test_a_ttl_empties_a_backlog(client, topic):
    create_subscription(topic)
    publish(client, topic, numbered(3))
    ok("POST", f"{rest_path(topic)}/messageTTL?messageTTL=1")
    eventually(lambda: get(f"{rest_path(topic)}/messageTTL"), 1)
    # Pulsar looks every five minutes.
    eventually(lambda: backlog(topic), differs(geminga=0, pulsar=3))
