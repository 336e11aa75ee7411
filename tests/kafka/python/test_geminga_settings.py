"""What a topic's Kafka settings and searches make of the messages of other protocols."""

import pulsar
import pytest
from confluent_kafka import ShareConsumer
from confluent_kafka.admin import OffsetSpec
from harness import (
    DEADLINE_S,
    Error,
    Record,
    bounds,
    configure_group,
    configured,
    create_topic,
    eventually,
    gather,
    now_ms,
    offset_at,
    read,
    refusal,
    restart_broker,
    result,
    serves,
)
from product import geminga
from test_geminga_protocols import pulsar_client
from test_settings import alter, log, own_settings, put

DAY_MS = 86_400_000


def batching_producer(topic):
    return pulsar_client().create_producer(
        f"{topic}-partition-0",
        batching_enabled=True,
        batching_max_publish_delay_ms=600_000,
        compression_type=pulsar.CompressionType.LZ4,
    )


def test_a_search_finds_a_message_by_the_time_that_is_shown_for_it(topic, wire):
    base, producer = now_ms(), batching_producer(topic)
    for days in ([-3, -2], [-9, 5, -1], [2, 7]):
        for day in days:
            # Large enough for a search to take several steps.
            producer.send_async(bytes(300_000), None, event_timestamp=base + day * DAY_MS)
        producer.flush()
    geminga(f"produce {topic}", [b"native"])
    wire.append(topic, [Record(b"x", time=base + 60_000), Record(b"y", time=base - 20 * DAY_MS)])
    times = [record.time for record in read(topic, 10)]
    for restarts in (False, False, True):
        if restarts:
            restart_broker()
            eventually(lambda: serves(topic, 0))
        for time in [shown + shift for shown in times for shift in (0, 1)]:
            expected = next((n for n, shown in enumerate(times) if shown >= time), -1)
            assert offset_at(topic, OffsetSpec.for_timestamp(time)) == expected
        assert offset_at(topic, OffsetSpec.max_timestamp()) == 6


def test_log_append_time_is_shown_for_the_messages_of_every_protocol():
    topic, before = create_topic(message_timestamp_type="LogAppendTime"), now_ms()
    producer = batching_producer(topic)
    producer.send_async(b"x", None, event_timestamp=5)
    producer.flush()
    result(alter(topic, "message.timestamp.type", "CreateTime"))
    producer.send_async(b"y", None, event_timestamp=6)
    producer.flush()
    stamped, own = (record.time for record in read(topic, 2))
    assert (before <= stamped <= now_ms(), own) == (True, 6)


def test_only_kafkas_clients_get_the_tombstones_of_a_compacted_topic(wire):
    topic = create_topic(cleanup_policy="compact")
    producer = batching_producer(topic)
    for key, value in [("a", b"1"), ("b", b"2"), ("c", b"3"), ("b", b"")]:
        producer.send_async(value, None, partition_key=key)
    producer.flush()
    put(wire, topic, (b"c", None))
    geminga(f"topics compact {topic}")
    assert log(wire, topic) == [(0, b"a", b"1"), (3, b"b", b""), (4, b"c", None)]
    put(wire, topic, (b"d", b"4"))
    assert geminga(f"consume {topic} --compacted --from earliest --count 2") == [b"1", b"4"]
    reader = pulsar_client().create_reader(
        f"{topic}-partition-0", pulsar.MessageId.earliest, is_read_compacted=True
    )
    assert [reader.read_next(DEADLINE_S * 1000).data() for _ in range(2)] == [b"1", b"4"]


def test_a_share_group_reads_a_compacted_topic_as_a_consumer_group_does(wire):
    topic = create_topic(cleanup_policy="compact")
    put(wire, topic, (b"a", b"1"), (b"b", b"2"), (b"a", b"3"), (b"b", None), (b"c", b"4"))
    geminga(f"topics compact {topic}")
    result(alter(topic, "retention.ms", "1"))
    configure_group(topic, share_auto_offset_reset="earliest", share_heartbeat_interval_ms=500)
    consumer = ShareConsumer(configured({"group_id": topic}))
    consumer.subscribe([topic])
    records = gather(lambda: [(one.key(), one.value()) for one in consumer.poll(0.1)], 3)
    consumer.close()
    assert records == [(b"a", b"3"), (b"b", None), (b"c", b"4")]


@pytest.mark.parametrize("limit", [("retention.ms", "1"), ("retention.bytes", "1")])
def test_retention_deletes_the_latest_of_a_key_if_the_policy_has_delete(wire, limit):
    kept, deleted = (create_topic(cleanup_policy=p) for p in ("compact", "compact,delete"))
    for topic in (kept, deleted):
        put(wire, topic, (b"a", b"1"), (b"a", b"2"), (b"b", b"3"))
        geminga(f"topics compact {topic}")
        result(alter(topic, *limit))
    eventually(lambda: bounds(deleted), (3, 3))
    assert log(wire, kept) == [(1, b"a", b"2"), (2, b"b", b"3")]


def test_the_command_line_changes_only_the_setting_that_it_names():
    given = {"cleanup.policy": "compact", "retention.ms": "-1"}
    topic = create_topic(**given)
    for flags in ("--retention-size 1G", "--compaction-threshold off", "--retention-size inherit"):
        geminga(f"topics update {topic} {flags}")
    assert own_settings(topic) == given


def test_a_size_limit_over_the_brokers_is_refused(topic):
    assert refusal(alter(topic, "max.message.bytes", "2000000000")) == Error.INVALID_CONFIG
