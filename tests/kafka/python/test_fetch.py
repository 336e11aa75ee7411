"""Long polls, size limits, and where a fetch starts."""

import select
import time

import confluent_kafka as ck
import kafka
import pytest
from confluent_kafka.admin import OffsetSpec
from harness import (
    CLIENTS,
    CODECS,
    DEADLINE_S,
    Error,
    Record,
    assigned,
    kcat,
    next_error,
    now_ms,
    numbered,
    offset_at,
    offsets,
    placed,
    plain,
    python_client,
    python_take,
    take,
    values,
)
from wire import ATTRIBUTES, Wire, batch

# Longer than any test waits, so only data can end such a poll.
FOREVER_MS = 5 * DEADLINE_S * 1000


def is_silent(wire):
    return not select.select([wire.socket], [], [], 0.15)[0]


@pytest.mark.parametrize("version", range(4, 12))
def test_every_version_of_fetch_gives_the_batch_as_it_was_sent(topic, wire, version):
    records = [Record(value * 99, b"k", (("h", b"1"),), now_ms()) for value in numbered(3)]
    wire.produce(topic, sent := batch(records, "gzip"))
    got = wire.fetch(topic, 0, version)
    assert got[:5] == (0, 3, 3, 0 if version >= 5 else None, 0)
    assert (got.records, got.data[ATTRIBUTES:]) == (placed(records), sent[ATTRIBUTES:])


def test_a_long_poll_ends_when_a_record_comes(topic, wire):
    wire.send_fetch(topic, 0, wait_ms=FOREVER_MS)
    assert is_silent(wire)
    Wire().append(topic, plain(1))
    assert values(wire.fetched().records) == numbered(1)


def test_a_long_poll_waits_for_its_minimum_of_bytes(topic, wire):
    writer = Wire()
    wire.send_fetch(topic, 0, wait_ms=FOREVER_MS, least=2000)
    writer.append(topic, plain(1))
    assert is_silent(wire)
    writer.append(topic, [Record(bytes(3000))])
    assert offsets(wire.fetched().records) == [0, 1]


@pytest.mark.parametrize("offset", [0, 1])
def test_a_long_poll_gives_what_there_is_once_its_time_is_up(topic, wire, offset):
    wire.append(topic, plain(1))
    started = time.monotonic()
    got = wire.fetch(topic, offset, wait_ms=200, least=10_000)
    assert time.monotonic() - started >= 0.19
    assert (got.error, got.end, values(got.records)) == (0, 1, numbered(1)[offset:])


@pytest.mark.parametrize("limit", ["most", "partition_most"])
@pytest.mark.parametrize(("size", "expected"), [(1, [0]), (2500, [0, 1]), (9000, [0, 1, 2, 3])])
def test_a_size_limit_holds_except_for_the_first_batch(topic, wire, limit, size, expected):
    for _ in range(4):
        wire.append(topic, [Record(bytes(1000))])
    assert offsets(wire.fetch(topic, 0, **{limit: size}).records) == expected


def test_consumers_get_past_batches_above_their_limits(topic, wire):
    for _ in range(3):
        wire.append(topic, [Record(bytes(50_000))])
    assert offsets(take(assigned(topic, max_partition_fetch_bytes=1000), 3)) == [0, 1, 2]
    limits = {"max_partition_fetch_bytes": 1000, "fetch_max_bytes": 1000}
    client = python_client(kafka.KafkaConsumer, topic, auto_offset_reset="earliest", **limits)
    assert offsets(python_take(client, 3)) == [0, 1, 2]


@pytest.mark.parametrize("codec", ["none", "zstd"])
def test_a_consumer_starts_inside_a_batch(topic, wire, codec):
    for start in (0, 10):
        wire.append(topic, [Record(value * 99) for value in numbered(10, start)], codec)
    assert offsets(wire.fetch(topic, 19).records) == list(range(10, 20))
    for client in CLIENTS:
        got = client.read(topic, 13, offset=7)
        assert (offsets(got), got[0].value) == (list(range(7, 20)), b"m7" * 99)


def test_an_offset_past_the_end_is_out_of_range(topic, wire):
    wire.append(topic, plain(3))
    assert [wire.fetch(topic, n).error for n in (3, 4)] == [0, Error.OFFSET_OUT_OF_RANGE]
    strict = assigned(topic, 99, auto_offset_reset="error")
    assert next_error(strict).code() == Error._AUTO_OFFSET_RESET
    assert offsets(take(assigned(topic, 99), 3)) == [0, 1, 2]


def test_a_fetch_does_not_create_a_topic(wire, group):
    assert wire.fetch(group, 0).error == Error.UNKNOWN_TOPIC_OR_PART


@pytest.mark.parametrize("codec", CODECS)
def test_a_time_finds_the_first_record_that_is_as_late(topic, wire, codec):
    base = now_ms() - 60_000
    for deltas in ([0, 10, 20], [30, 50, 40]):
        wire.append(topic, [Record(bytes(500), time=base + delta) for delta in deltas], codec)
    expected = {-5: 0, 0: 0, 1: 1, 20: 2, 21: 3, 40: 4, 50: 4, 51: -1}
    assert {d: offset_at(topic, OffsetSpec.for_timestamp(base + d)) for d in expected} == expected


def test_every_client_searches_by_time(topic, wire):
    base = now_ms() - 60_000
    wire.append(topic, [Record(b"x", time=base + 10 * n) for n in range(5)])
    asked = [ck.TopicPartition(topic, 0, base + 15)]
    assert assigned(topic).offsets_for_times(asked, DEADLINE_S)[0].offset == 2
    client, partition = python_client(kafka.KafkaConsumer), kafka.TopicPartition(topic, 0)
    assert client.offsets_for_times({partition: base + 15})[partition][:2] == (2, base + 20)
    assert client.offsets_for_times({partition: base + 41}) == {partition: None}
    assert kcat("-C", "-t", topic, "-o", f"s@{base + 15}", "-e", "-f", r"%o\n") == [
        b"2",
        b"3",
        b"4",
    ]
