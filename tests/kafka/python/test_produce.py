"""What stock producers send is what stock consumers get."""

import pytest
from harness import (
    CLIENTS,
    CODECS,
    LIBRARIES,
    Error,
    Record,
    bounds,
    create_topic,
    deliver,
    errors,
    kcat,
    now_ms,
    numbered,
    offsets,
    placed,
    plain,
    producer,
    read,
    unique,
    values,
    write,
)
from wire import ATTRIBUTES


@pytest.mark.parametrize("acks", [0, 1, "all"])
@pytest.mark.parametrize("client", CLIENTS)
def test_records_are_stored_in_order_whatever_the_acks(topic, client, acks):
    client.write(topic, plain(50), acks=acks)
    got = read(topic, 50)
    assert (values(got), offsets(got)) == (numbered(50), list(range(50)))


@pytest.mark.parametrize("client", LIBRARIES)
def test_receipts_have_the_offsets(topic, client):
    assert client.write(topic, plain(3)) + client.write(topic, plain(3), acks=1) == list(range(6))


@pytest.mark.parametrize("codec", CODECS[1:])
def test_every_client_reads_what_every_client_compressed(topic, wire, codec):
    records = [Record(value * 500) for value in numbered(10)]
    for n, client in enumerate(CLIENTS):
        client.write(topic, records, codec)
        assert wire.fetch(topic, n * 10).data[ATTRIBUTES + 1] & 7 == CODECS.index(codec)
    for client in CLIENTS:
        assert values(client.read(topic, 30)) == values(records) * 3


@pytest.mark.parametrize("writer", LIBRARIES)
def test_nulls_empties_and_odd_headers_are_kept(topic, writer):
    headers = (("a", b"1"), ("größe", b"\xff\x00"), ("a", b"2"), ("empty", b""))
    now = now_ms()
    records = [
        Record(b"\x00\xff", b"\xfe", headers, now),
        Record(None, b"key", (), now - 5),
        Record(b"", b"", (), now + 5),
        Record(b"value", None, (), now),
    ]
    writer.write(topic, records)
    for reader in LIBRARIES:
        assert reader.read(topic, 4) == placed(records)


def test_a_null_header_value_and_an_all_null_record_are_kept(topic):
    records = [Record(None, None, (("null", None), ("empty", b"")), now_ms())]
    write(topic, records)
    for reader in LIBRARIES:
        assert reader.read(topic, 1) == placed(records)


def test_kcat_keeps_keys_headers_and_nulls(topic):
    kcat("-P", "-t", topic, "-K:", "-Z", "-H", "a=1", "-H", "a=2", lines=[b"k:v", b"gone:"])
    got = kcat("-C", "-t", topic, "-e", "-Z", "-f", r"%o %k %s %h\n")
    assert got == [b"0 k v a=1,a=2", b"1 gone NULL a=1,a=2"]


def test_kcat_reaches_every_partition():
    topic = create_topic(4)
    for n in range(4):
        kcat("-P", "-t", topic, "-p", n, lines=numbered(1, n))
    got = kcat("-C", "-t", topic, "-e", "-f", r"%p %s\n")
    assert sorted(got) == [b"0 m0", b"1 m1", b"2 m2", b"3 m3"]


@pytest.mark.parametrize("client", CLIENTS)
def test_a_topic_is_created_by_its_first_send(client):
    client.write(topic := unique(), plain(2))
    assert values(read(topic, 2)) == numbered(2)


def test_each_partition_counts_its_own_offsets():
    topic, client = create_topic(4), producer(enable_idempotence=True)
    for n in range(4):
        assert [m.offset() for m in deliver(client, topic, plain(n + 1), n)] == list(range(n + 1))


def test_a_record_over_the_limit_is_refused_and_the_producer_goes_on(topic):
    client = producer(message_max_bytes=20 << 20)
    assert errors(deliver(client, topic, [Record(bytes(6 << 20))])) == [Error.MSG_SIZE_TOO_LARGE]
    assert errors(deliver(client, topic, [Record(bytes(900_000))])) == [None]
    assert bounds(topic) == (0, 1)


def test_a_compacted_topic_refuses_a_record_without_a_key():
    topic, client = create_topic(cleanup_policy="compact"), producer()
    assert errors(deliver(client, topic, plain(1))) == [Error.INVALID_RECORD]
    assert errors(deliver(client, topic, [Record(b"v", b"k")])) == [None]
