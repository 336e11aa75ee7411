"""Consumer groups: sharing partitions, rebalancing, and commits."""

import confluent_kafka as ck
import kafka
import pytest
from harness import (
    DEADLINE_S,
    Error,
    commit,
    commits,
    consumer,
    create_topic,
    describe_group,
    eventually,
    kcat,
    member,
    next_error,
    numbered,
    offsets,
    plain,
    poll,
    python_client,
    python_take,
    result,
    set_commit,
    take,
    unique,
    values,
    write,
)


def shares(*members):
    """Lets members of an empty topic work, and returns how many partitions each has."""
    for client in members:
        assert poll(client) == []
    return [len(client.assignment()) for client in members]


def watched(group, topic, **settings):
    """A member, and the partitions that have been taken from it."""
    client, revoked = consumer(group, heartbeat_interval_ms=100, **settings), []
    client.subscribe([topic], on_revoke=lambda _, lost: revoked.extend(p.partition for p in lost))
    return client, revoked


@pytest.mark.parametrize(("strategy", "given_up"), [("range", 4), ("cooperative-sticky", 2)])
def test_members_share_partitions_and_take_over_from_one_that_leaves(group, strategy, given_up):
    topic = create_topic(4)
    first, revoked = watched(group, topic, partition_assignment_strategy=strategy)
    eventually(lambda: shares(first), [4])
    second, _ = watched(group, topic, partition_assignment_strategy=strategy)
    eventually(lambda: shares(first, second), [2, 2])
    assert len(revoked) == given_up

    for n in range(4):
        write(topic, plain(1, n), partition=n)
    for client in (first, second):
        assert set(values(take(client, 2))) == {b"m%d" % p.partition for p in client.assignment()}
    second.close()
    for n in range(4):
        write(topic, plain(1, 4 + n), partition=n)
    # librdkafka may also hand out what it had fetched of a partition before it gave that up.
    seen = set()
    eventually(lambda: seen.update(values(poll(first))) or seen >= set(numbered(4, 4)))


def test_a_static_member_comes_back_without_a_rebalance(group):
    topic = create_topic(4)
    stayer, revoked = watched(group, topic, group_instance_id="a")
    eventually(lambda: shares(stayer), [4])
    leaver = member(group, topic, group_instance_id="b")
    eventually(lambda: shares(stayer, leaver), [2, 2])
    held = leaver.assignment()
    revoked.clear()
    leaver.close()
    assert {m.group_instance_id for m in describe_group(group).members} == {"a", "b"}
    returner = member(group, topic, group_instance_id="b")
    eventually(lambda: shares(stayer, returner), [2, 2])
    assert (returner.assignment(), revoked) == (held, [])


def test_a_static_member_is_fenced_by_its_double(topic, group):
    old = member(group, topic, group_instance_id="a")
    eventually(lambda: shares(old), [1])
    new = member(group, topic, group_instance_id="a")
    eventually(lambda: shares(new), [1])
    assert "fenced" in next_error(old).str()


def test_a_member_with_no_assignor_in_common_is_refused(topic, group):
    first = member(group, topic, partition_assignment_strategy="range")
    eventually(lambda: shares(first), [1])
    second = member(group, topic, partition_assignment_strategy="roundrobin")
    assert next_error(second).code() == Error.INCONSISTENT_GROUP_PROTOCOL


def test_each_client_resumes_where_the_last_one_committed(topic, group, wire):
    wire.append(topic, plain(9))
    first = member(group, topic)
    assert offsets(take(first, 3)) == [0, 1, 2]
    first.commit(asynchronous=False)
    first.close()

    second = python_client(kafka.KafkaConsumer, topic, group_id=group, max_poll_records=3)
    assert offsets(python_take(second, 3)) == [3, 4, 5]
    second.close()

    assert kcat("-G", group, "-e", topic) == numbered(3, 6)
    assert commits(group) == {(topic, 0): 9}


def test_two_libraries_share_a_group(group):
    topic = create_topic(2)
    first = member(group, topic)
    eventually(lambda: shares(first), [2])
    second = python_client(kafka.KafkaConsumer, topic, group_id=group, auto_offset_reset="earliest")
    eventually(lambda: (shares(first), second.poll(200), len(second.assignment())), ([1], {}, 1))
    for n in range(2):
        write(topic, plain(1, n), partition=n)
    assert sorted(values(take(first, 1) + python_take(second, 1))) == numbered(2)


def test_groups_do_not_share_commits_and_a_commit_keeps_its_metadata(topic, group):
    client, asked = consumer(group), [ck.TopicPartition(topic, 0)]
    client.commit(offsets=[ck.TopicPartition(topic, 0, 7, "größe")], asynchronous=False)
    (found,) = client.committed(asked, DEADLINE_S)
    assert (found.offset, found.metadata) == (7, "größe")
    assert consumer(unique()).committed(asked, DEADLINE_S)[0].offset == ck.OFFSET_INVALID


def test_a_new_group_starts_at_the_end_by_default(topic, group, wire):
    wire.append(topic, plain(3))
    client = python_client(kafka.KafkaConsumer, topic, group_id=group)
    eventually(lambda: (client.poll(500), len(client.assignment())), ({}, 1))
    assert client.position(kafka.TopicPartition(topic, 0)) == 3
    wire.append(topic, plain(1, 3))
    assert values(python_take(client, 1)) == [b"m3"]


def test_a_group_is_reset_only_while_it_has_no_members(topic, group, wire):
    wire.append(topic, plain(5))
    commit(group, topic, 4)
    client = member(group, topic)
    assert offsets(take(client, 1)) == [4]
    (refused,) = result(set_commit(group, topic, 1)).topic_partitions
    assert refused.error.code() == Error.UNKNOWN_MEMBER_ID
    client.close()
    commit(group, topic, 1)
    assert offsets(take(member(group, topic), 4)) == [1, 2, 3, 4]


def test_a_pattern_subscribes_to_the_topics_that_match(group, wire):
    for n, suffix in enumerate(["in-a", "in-b", "out"]):
        wire.append(create_topic(name=f"{group}-{suffix}"), plain(1, n))
    client = member(group, f"^{group}-in-.*")
    assert sorted(values(take(client, 2))) == numbered(2)
    assert len(client.assignment()) == 2
