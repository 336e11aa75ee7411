"""Transactions through librdkafka, which adds each partition by a request of its own."""

import confluent_kafka as ck
import kafka
import pytest
from harness import (
    DEADLINE_S,
    Error,
    assigned,
    commits,
    create_topic,
    deliver,
    errors,
    eventually,
    kcat,
    member,
    numbered,
    plain,
    poll,
    producer,
    python_client,
    python_take,
    take,
    unique,
    values,
    write,
)


def begun(name=None, **settings):
    client = producer(transactional_id=name or unique(), **settings)
    client.init_transactions(DEADLINE_S)
    client.begin_transaction()
    return client


def send(client, topic, records):
    client.list_topics(topic, DEADLINE_S)
    assert errors(deliver(client, topic, records)) == [None] * len(records)


def test_committed_readers_get_only_what_has_been_committed():
    topics, client = [create_topic() for _ in range(4)], begun()
    for start, end in enumerate([client.abort_transaction, client.commit_transaction] * 2):
        for topic in topics:
            send(client, topic, plain(1, start))
        end(DEADLINE_S)
        client.begin_transaction()
    for topic in topics:
        assert values(take(assigned(topic), 2)) == [b"m1", b"m3"]
    everything = assigned(topics[0], isolation_level="read_uncommitted")
    assert values(take(everything, 4)) == numbered(4)


def test_an_open_transaction_holds_back_later_records(topic):
    client, reader = begun(), assigned(topic)
    send(client, topic, plain(1))
    write(topic, plain(1, 1))
    everything = assigned(topic, isolation_level="read_uncommitted")
    assert values(take(everything, 2)) == numbered(2)
    assert reader.get_watermark_offsets(ck.TopicPartition(topic, 0), DEADLINE_S) == (0, 0)
    assert poll(reader) == []
    client.commit_transaction(DEADLINE_S)
    assert values(take(reader, 2)) == numbered(2)


def test_readers_reach_the_end_behind_an_aborted_transaction(topic):
    write(topic, plain(1))
    client = begun()
    send(client, topic, plain(3, 1))
    client.abort_transaction(DEADLINE_S)
    partition = kafka.TopicPartition(topic, 0)
    end = python_client(kafka.KafkaConsumer).end_offsets([partition])[partition]
    reader = python_client(kafka.KafkaConsumer, isolation_level="read_committed")
    reader.assign([partition])
    reader.seek(partition, 0)
    assert values(python_take(reader, 1)) == [b"m0"]
    eventually(lambda: reader.poll(100) == {} and reader.position(partition) >= end)
    assert kcat("-C", "-t", topic, "-e") == [b"m0"]


def test_a_new_producer_fences_the_old_one_and_aborts_its_transaction(topic):
    name = unique()
    old = begun(name)
    send(old, topic, plain(1))
    new = begun(name)
    send(new, topic, plain(1, 1))
    new.commit_transaction(DEADLINE_S)
    with pytest.raises(ck.KafkaException) as caught:
        old.commit_transaction(DEADLINE_S)
    assert caught.value.args[0].code() == Error._FENCED
    assert values(take(assigned(topic), 1)) == [b"m1"]


def test_a_transaction_is_aborted_at_its_timeout(topic):
    client = begun(transaction_timeout_ms=1000)
    send(client, topic, plain(1))
    write(topic, plain(1, 1))
    assert values(take(assigned(topic), 1)) == [b"m1"]
    with pytest.raises(ck.KafkaException):
        client.commit_transaction(DEADLINE_S)


def test_a_timeout_over_the_limit_is_refused():
    with pytest.raises(ck.KafkaException) as caught:
        begun(transaction_timeout_ms=2_000_000_000)
    assert caught.value.args[0].code() == Error.INVALID_TRANSACTION_TIMEOUT


def test_offsets_are_committed_with_the_records_that_they_produced(topic, group):
    output, client = create_topic(), begun()
    write(topic, plain(3))
    reader = member(group, topic)
    for end in (client.abort_transaction, client.commit_transaction):
        send(client, output, take(reader, 3))
        position = reader.position(reader.assignment())
        client.send_offsets_to_transaction(position, reader.consumer_group_metadata(), DEADLINE_S)
        assert commits(group) == {}
        end(DEADLINE_S)
        client.begin_transaction()
        reader.seek(ck.TopicPartition(topic, 0, 0))
    eventually(lambda: commits(group), {(topic, 0): 3})
    write(output, plain(1, 3))
    assert values(take(assigned(output), 4)) == numbered(4)
