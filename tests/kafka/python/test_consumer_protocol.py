"""librdkafka with `group.protocol=consumer` (KIP-848), in which the broker assigns partitions."""

import confluent_kafka as ck
import pytest
from confluent_kafka.admin import NewPartitions
from harness import (
    DEADLINE_S,
    Error,
    admin,
    commits,
    configure_group,
    consumer,
    create_topic,
    describe_group,
    eventually,
    group_names,
    next_error,
    numbered,
    plain,
    poll,
    producer,
    refusal,
    result,
    unique,
    values,
    write,
)


class Group:
    """Members of one group, what they have read, and each partition's owner by their callbacks."""

    def __init__(self):
        self.name, self.members, self.values = unique(), [], []
        self.owners, self.conflicts, self.revocations = {}, [], 0
        configure_group(self.name, consumer_heartbeat_interval_ms=500)

    def join(self, topic, protocol="consumer", **settings):
        client = consumer(self.name, group_protocol=protocol, enable_auto_commit=False, **settings)
        client.subscribe([topic], on_assign=self.assigned, on_revoke=self.revoked)
        # The newest is polled first, so that it would take a partition before its owner gave it up.
        self.members.insert(0, client)
        return client

    def leave(self, client):
        self.members.remove(client)
        client.close()

    def assigned(self, client, partitions):
        for key in ((p.topic, p.partition) for p in partitions):
            if self.owners.setdefault(key, client) is not client:
                self.conflicts.append(key)

    def revoked(self, _, partitions):
        self.revocations += len(partitions)
        for p in partitions:
            self.owners.pop((p.topic, p.partition), None)

    def work(self):
        """Polls every member, and returns how many partitions each has."""
        for client in self.members:
            self.values += values(poll(client))
        assert self.conflicts == []
        return [len(client.assignment()) for client in self.members]

    def settle(self, each):
        stable = ck.ConsumerGroupState.STABLE
        eventually(lambda: set(self.work()) == {each} and describe_group(self.name).state == stable)

    def consume_round(self, topic):
        """Has the members read and commit one more record on each of four partitions."""
        start = len(self.values)
        for n in range(4):
            write(topic, plain(1, start + n), partition=n)
        eventually(lambda: self.work() and sorted(self.values), sorted(numbered(start + 4)))
        for client in self.members:
            assert {p.error for p in client.commit(asynchronous=False)} == {None}


@pytest.fixture
def group():
    return Group()


@pytest.mark.parametrize("assignor", ["uniform", "range"])
def test_members_spread_partitions_and_take_over_from_one_that_leaves(group, assignor):
    topic = create_topic(4)
    group.join(topic, group_remote_assignor=assignor)
    group.settle(4)
    second = group.join(topic, group_remote_assignor=assignor)
    group.settle(2)
    assert (group.revocations, describe_group(group.name).partition_assignor) == (2, assignor)
    group.consume_round(topic)
    group.leave(second)
    group.settle(4)
    group.consume_round(topic)
    assert commits(group.name) == {(topic, n): 2 for n in range(4)}


def test_an_unknown_assignor_is_fatal(group, topic):
    error = next_error(group.join(topic, group_remote_assignor="no-such"))
    assert (error.code(), "assignor" in error.str()) == (Error._FATAL, True)


def test_a_pattern_finds_later_topics_and_added_partitions(group, topic):
    group.join(f"^{topic}.*")
    group.settle(1)
    create_topic(2, f"{topic}-later")
    group.settle(3)
    result(admin().create_partitions([NewPartitions(topic, 2)]))
    group.settle(4)
    assert group.revocations == 0


def test_an_invalid_pattern_is_reported(group):
    # The client accepts a backreference, but the broker's syntax is RE2, which has none.
    assert "regular expression" in next_error(group.join(r"^(a)\1")).str().lower()


def test_a_static_member_restarts_in_place_and_its_twin_is_refused(group):
    topic = create_topic(4)
    group.join(topic, group_instance_id="a")
    going = group.join(topic, group_instance_id="b")
    group.settle(2)
    owned = set(going.assignment())
    group.leave(going)
    before = group.revocations
    back = group.join(topic, group_instance_id="b")
    group.settle(2)
    assert (set(back.assignment()), group.revocations) == (owned, before)

    error = next_error(group.join(topic, group_instance_id="b"))
    assert (error.code(), "instance" in error.str().lower()) == (Error._FATAL, True)


def test_a_static_member_that_stays_away_expires(group):
    topic = create_topic(2)
    configure_group(group.name, consumer_session_timeout_ms=6000)
    group.join(topic)
    going = group.join(topic, group_instance_id="b")
    group.settle(1)
    group.leave(going)
    assert len(describe_group(group.name).members) == 2
    group.settle(2)


def test_a_partition_never_has_two_owners_while_members_come_and_go(group):
    topic = create_topic(12)
    for step in range(6):
        group.join(topic)
        eventually(lambda: group.work()[0] > 0)
        if step >= 3:
            group.leave(group.members[1 + step % 3])
    group.settle(4)
    eventually(lambda: group.work() and len(group.owners), 12)


@pytest.mark.parametrize("strategy", ["range", "cooperative-sticky"])
def test_a_group_moves_to_the_new_protocol_and_back_while_it_consumes(group, strategy):
    topic, kinds = create_topic(4), []
    classic = {
        "protocol": "classic",
        "partition_assignment_strategy": strategy,
        "heartbeat_interval_ms": 100,
    }
    group.join(topic, **classic)
    for settings in (classic, {}, {}, classic, classic):
        if len(group.members) == 2:
            group.leave(group.members[-1])
        group.join(topic, **settings)
        group.settle(2)
        group.consume_round(topic)
        kinds.append(describe_group(group.name).type.name)
    assert kinds == ["CLASSIC", "CONSUMER", "CONSUMER", "CONSUMER", "CLASSIC"]


def test_a_group_is_described_listed_by_type_and_deleted(group, topic):
    def is_listed(kind):
        listing = admin().list_consumer_groups(types={kind}).result(DEADLINE_S)
        return group.name in [one.group_id for one in listing.valid]

    client = group.join(topic, client_id="watched")
    group.settle(1)
    (member,) = describe_group(group.name).members
    assert member.client_id == "watched"
    assert member.assignment.topic_partitions == [ck.TopicPartition(topic, 0)]
    assert member.target_assignment.topic_partitions == [ck.TopicPartition(topic, 0)]
    assert is_listed(ck.ConsumerGroupType.CONSUMER)
    assert not is_listed(ck.ConsumerGroupType.CLASSIC)
    assert refusal(admin().delete_consumer_groups([group.name])) == Error.NON_EMPTY_GROUP

    group.leave(client)
    eventually(lambda: describe_group(group.name).state, ck.ConsumerGroupState.EMPTY)
    result(admin().delete_consumer_groups([group.name]))
    assert group.name not in group_names()


def test_a_transaction_commits_offsets_with_a_members_metadata(group, topic):
    client = group.join(topic)
    group.settle(1)
    sender = producer(transactional_id=unique())
    sender.init_transactions(DEADLINE_S)
    sender.begin_transaction()
    offsets = [ck.TopicPartition(topic, 0, 3)]
    sender.send_offsets_to_transaction(offsets, client.consumer_group_metadata(), DEADLINE_S)
    sender.commit_transaction(DEADLINE_S)
    eventually(lambda: commits(group.name), {(topic, 0): 3})
