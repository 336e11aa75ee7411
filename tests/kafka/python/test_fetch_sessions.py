"""Fetch sessions (KIP-227), whose requests and answers name only the partitions that changed."""

import select

import pytest
from harness import (
    Error,
    Record,
    admin,
    create_topic,
    delete_records,
    eventually,
    numbered,
    plain,
    result,
    values,
    write,
)
from wire import FETCH, Fetched, Wire, pack, string

OPEN, CLOSE = 0, -1
SESSION_NOT_FOUND, INVALID_EPOCH = 70, 71


class Session:
    """Fetches from one topic with version 11, and keeps the session's id and next epoch."""

    def __init__(self, topic):
        self.wire, self.topic, self.id, self.epoch = Wire(), topic, 0, OPEN

    def send(self, offsets=None, forget=(), wait_ms=0, most=1 << 24):
        def of_topic(items):
            head = pack("i", 1) + string(self.topic) + pack("i", len(items))
            return head + b"".join(items) if items else pack("i", 0)

        wanted = [pack("iiqqi", n, -1, at, -1, 1 << 20) for n, at in (offsets or {}).items()]
        forgotten = [pack("i", n) for n in forget]
        head = pack("iiiibii", -1, wait_ms, 1, most, 0, self.id, self.epoch)
        self.wire.send(FETCH, 11, head + of_topic(wanted) + of_topic(forgotten) + string(""))

    def receive(self):
        """Returns the error, the session id and the partitions of an answer."""
        answer, partitions = self.wire.receive(), {}
        throttle_ms, error, session_id, topics = answer.take("ihii")
        for _ in range(topics):
            assert answer.string() == self.topic
            for _ in range(answer.take("i")):
                index, *state, aborted, replica = answer.take("ihqqqii")
                assert (aborted in (-1, 0), replica) == (True, -1)
                partitions[index] = Fetched(*state, throttle_ms, answer.blob())
        answer.finish()
        return error, session_id, partitions

    def exchange(self, session_id, epoch, offsets=None):
        """Sends any id and epoch, and leaves those of the session as they were."""
        kept, (self.id, self.epoch) = (self.id, self.epoch), (session_id, epoch)
        self.send(offsets)
        self.id, self.epoch = kept
        return self.receive()

    def fetched(self):
        error, session_id, partitions = self.receive()
        assert error == 0
        assert session_id != 0 and self.id in (0, session_id)
        self.id, self.epoch = session_id, self.epoch + 1
        return partitions

    def fetch(self, offsets=None, **options):
        self.send(offsets, **options)
        return self.fetched()


def contents(partitions):
    assert all(one.error == 0 for one in partitions.values())
    return {index: values(one.records) for index, one in partitions.items()}


@pytest.fixture
def session():
    """A session on the first three of four empty partitions."""
    opened = Session(create_topic(4))
    assert contents(opened.fetch({0: 0, 1: 0, 2: 0})) == {0: [], 1: [], 2: []}
    return opened


def test_an_incremental_answer_has_only_the_partitions_that_changed(session):
    assert session.fetch() == {}
    write(session.topic, plain(2), partition=1)
    assert contents(session.fetch()) == {1: numbered(2)}
    assert session.fetch({1: 2}) == {}


def test_records_are_sent_again_until_the_client_moves_its_offset(session):
    write(session.topic, plain(2))
    assert [contents(session.fetch()) for _ in range(2)] == [{0: numbered(2)}] * 2
    assert session.fetch({0: 2}) == {}
    assert contents(session.fetch({0: 0})) == {0: numbered(2)}


def test_a_new_log_start_offset_is_reported_once(session):
    write(session.topic, plain(3))
    assert session.fetch({0: 3})[0].end == 3
    result(delete_records(session.topic, 2))
    assert {n: (one.start, one.data) for n, one in session.fetch().items()} == {0: (2, b"")}
    assert session.fetch() == {}


def test_partitions_are_added_and_forgotten(session):
    assert contents(session.fetch({3: 0}, forget=[0])) == {3: []}
    for partition in (0, 3):
        write(session.topic, plain(1, partition), partition=partition)
    assert contents(session.fetch()) == {3: [b"m3"]}
    assert contents(session.fetch({0: 0, 3: 1})) == {0: [b"m0"]}


def test_partitions_take_turns_when_an_answer_holds_only_one_batch(session):
    for partition in range(3):
        for _ in range(3):
            write(session.topic, [Record(bytes(1000))], partition=partition)
    served, moved = [], {}
    for _ in range(3):
        answer = session.fetch(moved, most=1500)
        moved = {n: one.records[-1].offset + 1 for n, one in answer.items() if one.records}
        served += moved
    assert sorted(served) == [0, 1, 2]


def test_a_record_on_an_idle_partition_wakes_a_waiting_fetch(session):
    assert [session.fetch(wait_ms=20) for _ in range(10)] == [{}] * 10
    # The socket times out long before this wait is over.
    session.send(wait_ms=60_000)
    assert select.select([session.wire.socket], [], [], 0.2)[0] == []
    write(session.topic, plain(1), partition=2)
    assert contents(session.fetched()) == {2: [b"m0"]}


@pytest.mark.parametrize("epoch", [1, 3], ids=["repeated", "skipped"])
def test_a_wrong_epoch_is_refused_and_the_session_goes_on(session, epoch):
    session.fetch()
    assert session.exchange(session.id, epoch) == (INVALID_EPOCH, 0, {})
    assert session.fetch() == {}


def test_an_unknown_session_is_refused(session):
    assert session.exchange(session.id ^ 0x2AAAAAAA, 1, {0: 0}) == (SESSION_NOT_FOUND, 0, {})


def test_closing_a_session_is_a_full_fetch_without_one(session):
    error, session_id, partitions = session.exchange(session.id, CLOSE, {0: 0})
    assert (error, session_id, contents(partitions)) == (0, 0, {0: []})
    assert session.exchange(session.id, 1) == (SESSION_NOT_FOUND, 0, {})


def test_opening_with_an_old_id_replaces_that_session(session):
    error, new_id, partitions = session.exchange(session.id, OPEN, {3: 0})
    assert (error, contents(partitions)) == (0, {3: []})
    assert session.exchange(new_id, 1) == (0, new_id, {})
    assert session.exchange(session.id, 1) == (SESSION_NOT_FOUND, 0, {})


def test_forgetting_every_partition_ends_the_session(session):
    session.send(forget=[0, 1, 2])
    assert session.receive() == (0, 0, {})
    assert session.exchange(session.id, 2) == (SESSION_NOT_FOUND, 0, {})


def test_an_offset_out_of_range_is_reported_until_the_client_moves_it(session):
    for offsets in ({1: 5}, {}):
        answer = session.fetch(offsets)
        assert {n: one.error for n, one in answer.items()} == {1: Error.OFFSET_OUT_OF_RANGE}
    assert contents(session.fetch({1: 0})) == {1: []}
    assert session.fetch() == {}


def test_the_partitions_of_a_deleted_topic_are_reported_in_every_answer(session):
    def errors():
        return {n: one.error for n, one in session.fetch().items()}

    result(admin().delete_topics([session.topic]))
    unknown = dict.fromkeys(range(3), Error.UNKNOWN_TOPIC_OR_PART)
    eventually(errors, unknown)
    assert errors() == unknown
