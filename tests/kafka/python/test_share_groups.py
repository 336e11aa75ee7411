"""librdkafka's consumer for share groups (KIP-932)."""

from contextlib import closing

import confluent_kafka as ck
import pytest
from harness import (
    CODECS,
    OPENED,
    Error,
    Record,
    configure_group,
    configured,
    gather,
    now_ms,
    placed,
    plain,
    unique,
)


@pytest.fixture
def group():
    name = unique()
    configure_group(name, share_auto_offset_reset="earliest", share_heartbeat_interval_ms=500)
    return name


def join(group, topic, mode="explicit"):
    settings = {"group_id": group, "share_acknowledgement_mode": mode, "fetch_wait_max_ms": 50}
    client = OPENED.enter_context(closing(ck.ShareConsumer(configured(settings))))
    client.subscribe([topic])
    return client


def acquire(client):
    """Returns the messages of the first poll that has any."""
    messages = gather(lambda: list(client.poll(0.05)), 1)
    assert {message.error() for message in messages} == {None}
    return messages


def deliveries(messages):
    return [(message.offset(), message.delivery_count()) for message in messages]


def commit_acks(client):
    """Returns the error code of the only partition, or None."""
    (failure,) = client.commit_sync().values()
    return failure and failure.args[0].code()


def test_only_a_released_record_returns_and_five_times_at_most(group, topic, wire):
    wire.append(topic, plain(3))
    client = join(group, topic)
    accepted, released, rejected = acquire(client)
    client.acknowledge(accepted, ck.AcknowledgeType.ACCEPT)
    client.acknowledge(rejected, ck.AcknowledgeType.REJECT)
    for count in range(2, 6):
        client.acknowledge(released, ck.AcknowledgeType.RELEASE)
        assert commit_acks(client) is None
        (released,) = acquire(client)
        assert deliveries([released]) == [(1, count)]
    client.acknowledge(released, ck.AcknowledgeType.RELEASE)
    assert commit_acks(client) is None
    wire.append(topic, plain(1))
    assert deliveries(acquire(client)) == [(3, 1)]


def test_consumers_of_one_partition_divide_it_and_one_that_closes_releases(group, topic, wire):
    first, second = join(group, topic), join(group, topic, "implicit")
    wire.append(topic, plain(1))
    assert deliveries(acquire(first)) == [(0, 1)]
    wire.append(topic, plain(1))
    assert deliveries(acquire(second)) == [(1, 1)]
    assert commit_acks(second) is None
    first.close()
    assert deliveries(acquire(second)) == [(0, 2)]


def test_an_expired_lock_passes_the_record_on_and_the_late_ack_is_refused(group, topic, wire):
    configure_group(group, share_record_lock_duration_ms=2000)
    wire.append(topic, plain(1))
    slow = join(group, topic)
    (message,) = acquire(slow)
    assert deliveries(acquire(join(group, topic))) == [(0, 2)]
    slow.acknowledge(message)
    assert commit_acks(slow) == Error.INVALID_RECORD_STATE


def test_records_of_every_codec_arrive_intact(group, topic, wire):
    records = [
        Record(bytes(500), b"key", (("a", b"\xff"), ("a", None)), now_ms()),
        Record(None, b"tombstone", (), 1000),
    ]
    for codec in CODECS:
        wire.append(topic, records, codec)
    client = join(group, topic, "implicit")
    assert [
        Record(m.value(), m.key(), tuple(m.headers() or ()), m.timestamp()[1], m.offset())
        for m in gather(lambda: acquire(client), 2 * len(CODECS))
    ] == placed(records * len(CODECS))
