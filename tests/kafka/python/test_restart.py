"""What outlasts a kill. The broker is killed once, with every scenario under way."""

import os
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from types import SimpleNamespace

import confluent_kafka as ck
import kafka
import pytest
from harness import (
    DEADLINE_S,
    OPENED,
    Error,
    admin,
    bounds,
    commit,
    commits,
    config_of,
    consumer,
    create_topic,
    delete_records,
    eventually,
    group_names,
    member,
    numbered,
    offsets,
    partitions_of,
    plain,
    producer,
    python_client,
    read,
    restart_broker,
    result,
    serves,
    take,
    unique,
    values,
)
from wire import Wire, batch


class Stream:
    """An idempotent producer that sends numbered values, and keeps the offset of each receipt."""

    def __init__(self):
        self.topic, self.sent, self.receipts = create_topic(), 0, []

    def run(self, stop):
        while not stop.wait(0.002):
            # Enough to have some in flight, however long the broker is away.
            if self.sent - len(self.receipts) < 100:
                self.send(b"m%d" % self.sent)
                self.sent += 1
            self.poll()
        self.client.flush(3 * DEADLINE_S)

    def await_receipts(self):
        goal = self.sent + 20
        eventually(lambda: len(self.receipts) >= goal)


class ConfluentStream(Stream):
    def __init__(self):
        super().__init__()
        self.client = producer(enable_idempotence=True, linger_ms=0, reconnect_backoff_max_ms=200)

    def send(self, value):
        self.client.produce(
            self.topic,
            value,
            on_delivery=lambda error, m: self.receipts.append(error or m.offset()),
        )

    def poll(self):
        self.client.poll(0)


class PythonStream(Stream):
    def __init__(self):
        super().__init__()
        self.client = python_client(kafka.KafkaProducer, reconnect_backoff_max_ms=200)

    def send(self, value):
        future = self.client.send(self.topic, value)
        future.add_callback(lambda receipt: self.receipts.append(receipt.offset))
        future.add_errback(self.receipts.append)

    def poll(self):
        """Its own thread calls back."""


class Member:
    """A group's only member, which notes its rebalances and commits only after the restart."""

    def __init__(self, protocol):
        self.topic, self.group, self.rebalances = create_topic(), unique(), []
        self.client = consumer(
            self.group,
            group_protocol=protocol,
            enable_auto_commit=False,
            reconnect_backoff_max_ms=200,
        )
        self.client.subscribe(
            [self.topic],
            on_assign=lambda *_: self.rebalances.append("assign"),
            on_revoke=lambda *_: self.rebalances.append("revoke"),
        )
        Wire().append(self.topic, plain(3))

    def resume(self):
        """Returns the errors of the next commit, the next offset read, and all rebalances."""
        errors = [p.error for p in self.client.commit(asynchronous=False)]
        eventually(lambda: serves(self.topic, 0))
        Wire().append(self.topic, plain(1))
        return errors, offsets(take(self.client, 1)), list(self.rebalances)


def prepare():
    wire, s = Wire(), SimpleNamespace()
    s.resent, s.producer = create_topic(), wire.new_producer()
    for n in range(0, 12, 2):
        assert wire.produce(s.resent, batch(plain(2), "none", s.producer, 1, n))[:2] == (0, n)

    s.trimmed = create_topic(3, retention_ms="7200000")
    wire.append(s.trimmed, plain(10))
    result(delete_records(s.trimmed, 4))

    s.read, s.group, s.deleted_group = create_topic(), unique(), unique()
    wire.append(s.read, plain(10))
    commit(s.group, s.read, 9)
    commit(s.group, s.read, 6)
    commit(s.deleted_group, s.read, 1)
    result(admin().delete_consumer_groups([s.deleted_group]))
    return s


@pytest.fixture(scope="module")
def survived():
    with OPENED, ThreadPoolExecutor() as pool:
        s, stop = prepare(), Event()
        s.streams = {"confluent": ConfluentStream(), "python": PythonStream()}
        members = {protocol: Member(protocol) for protocol in ("classic", "consumer")}
        for one in members.values():
            take(one.client, 3)
        running = [pool.submit(stream.run, stop) for stream in s.streams.values()]
        try:
            for stream in s.streams.values():
                stream.await_receipts()
            restart_broker()
            for stream in s.streams.values():
                stream.await_receipts()
        finally:
            stop.set()
        for thread in running:
            thread.result()
        # The old one would sit out its backoff first.
        admin.cache_clear()
        s.members = {protocol: (one, one.resume()) for protocol, one in members.items()}
    for topic in (s.resent, s.trimmed, s.read):
        eventually(lambda topic=topic: serves(topic, 0))
    return s


@pytest.mark.parametrize("library", ["confluent", "python"])
def test_an_idempotent_producer_loses_nothing_and_repeats_nothing(survived, library):
    stream = survived.streams[library]
    assert stream.receipts == list(range(stream.sent))
    assert bounds(stream.topic) == (0, stream.sent)
    assert values(read(stream.topic, stream.sent)) == numbered(stream.sent)


def test_a_producers_epoch_and_last_five_batches_are_still_known(survived, wire):
    def send(sequence, epoch=1):
        data = batch(plain(2), "none", survived.producer, epoch, sequence)
        return wire.produce(survived.resent, data)[:2]

    # Killed, Kafka knows only the last again.
    known = range(2 if os.environ["BROKER_KIND"] == "geminga" else 10, 12, 2)
    assert [send(n) for n in known] == [(0, n) for n in known]
    assert [send(0), send(14)] == [(Error.OUT_OF_ORDER_SEQUENCE_NUMBER, -1)] * 2
    assert send(12, epoch=0) == (Error.INVALID_PRODUCER_EPOCH, -1)
    assert send(12) == (0, 12)
    assert wire.new_producer() != survived.producer


def test_a_group_resumes_from_its_last_commit(survived):
    assert offsets(take(member(survived.group, survived.read), 4)) == [6, 7, 8, 9]
    assert commits(survived.group) == {(survived.read, 0): 6}
    assert survived.group in group_names()


@pytest.mark.parametrize("protocol", ["classic", "consumer"])
def test_a_member_commits_and_reads_on_without_a_rebalance(survived, protocol):
    one, outcome = survived.members[protocol]
    assert outcome == ([None], [3], ["assign"])
    assert commits(one.group) == {(one.topic, 0): 3}


def test_a_deleted_group_stays_deleted(survived):
    assert commits(survived.deleted_group) == {}
    assert survived.deleted_group not in group_names()


def test_records_deleted_inside_a_batch_stay_deleted(survived):
    assert bounds(survived.trimmed) == (4, 10)
    assert offsets(read(survived.trimmed, 6, ck.OFFSET_BEGINNING)) == list(range(4, 10))


def test_a_topic_keeps_its_partitions_and_settings(survived):
    assert partitions_of(survived.trimmed) == [0, 1, 2]
    assert config_of(survived.trimmed)["retention.ms"] == "7200000"
