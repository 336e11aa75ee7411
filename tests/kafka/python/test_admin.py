"""Administration of topics, their settings, their records and groups."""

import confluent_kafka as ck
import kafka
import pytest
from confluent_kafka.admin import (
    AclOperation,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewPartitions,
    NewTopic,
    OffsetSpec,
)
from harness import (
    Error,
    Record,
    admin,
    assigned,
    bounds,
    commit,
    commits,
    config_of,
    create_topic,
    delete_records,
    describe_group,
    eventually,
    group_names,
    kcat,
    member,
    now_ms,
    offset_at,
    offsets,
    partitions_of,
    plain,
    python_client,
    read,
    refusal,
    result,
    take,
    unique,
    write,
)


def alter(topic, name, value, operation=AlterConfigOpType.SET):
    entry = ConfigEntry(name, value, incremental_operation=operation)
    resource = ConfigResource("topic", topic, incremental_configs=[entry])
    return admin().incremental_alter_configs([resource])


def test_descriptions_list_the_authorized_operations_on_request():
    topics = ck.TopicCollection([create_topic()])
    described = result(admin().describe_topics(topics, include_authorized_operations=True))
    names = "READ WRITE CREATE DELETE ALTER DESCRIBE DESCRIBE_CONFIGS ALTER_CONFIGS"
    assert [one.name for one in described.authorized_operations] == names.split()
    assert result(admin().describe_topics(topics)).authorized_operations is None
    cluster = admin().describe_cluster(include_authorized_operations=True)
    assert AclOperation.ALTER in result({"": cluster}).authorized_operations


def test_a_topic_is_described_and_grown_and_keeps_its_records():
    topic = create_topic(2)
    write(topic, plain(2))
    result(admin().create_partitions([NewPartitions(topic, 4)]))
    eventually(lambda: partitions_of(topic), [0, 1, 2, 3])
    described = result(admin().describe_topics(ck.TopicCollection([topic])))
    for partition in described.partitions:
        assert [n.id for n in partition.replicas + partition.isr] == [partition.leader.id] * 2
    assert f'topic "{topic}" with 4 partitions'.encode() in b"".join(kcat("-L", "-t", topic))
    assert (write(topic, plain(1)), write(topic, plain(1), partition=3)) == ([2], [0])
    for count in (3, 4):
        shrink = admin().create_partitions([NewPartitions(topic, count)])
        assert refusal(shrink) == Error.INVALID_PARTITIONS


def test_a_topic_that_is_made_again_has_no_records_or_commits(topic, group):
    write(topic, plain(3))
    commit(group, topic, 2)
    result(admin().delete_topics([topic]))
    eventually(lambda: partitions_of(topic), [])
    eventually(lambda: commits(group), {})
    create_topic(name=topic)
    assert (bounds(topic), write(topic, plain(1))) == ((0, 0), [0])


@pytest.mark.parametrize(
    ("suffix", "options", "code"),
    [
        ("", {}, Error.TOPIC_ALREADY_EXISTS),
        ("/a", {}, Error.TOPIC_EXCEPTION),
        ("a" * 250, {}, Error.TOPIC_EXCEPTION),
        ("-a", {"replication_factor": 3}, Error.INVALID_REPLICATION_FACTOR),
        ("-a", {"config": {"no.such": "1"}}, Error.INVALID_CONFIG),
        ("-a", {"config": {"retention.ms": "soon"}}, Error.INVALID_CONFIG),
    ],
    ids=["taken", "slash", "long", "replicas", "setting", "value"],
)
def test_a_bad_topic_is_refused(topic, suffix, options, code):
    assert refusal(admin().create_topics([NewTopic(topic + suffix, 1, **options)])) == code
    assert partitions_of(f"{topic}-a") == []


def test_validation_alone_changes_nothing(topic):
    result(admin().create_topics([NewTopic(name := unique(), 1)], validate_only=True))
    result(admin().create_partitions([NewPartitions(topic, 3)], validate_only=True))
    assert (partitions_of(name), partitions_of(topic)) == ([], [0])


def test_calls_about_a_missing_topic_say_so():
    name = unique()
    calls = [
        admin().describe_topics(ck.TopicCollection([name])),
        admin().describe_configs([ConfigResource("topic", name)]),
        admin().create_partitions([NewPartitions(name, 2)]),
        admin().delete_topics([name]),
        alter(name, "retention.ms", "1000"),
    ]
    assert [refusal(call) for call in calls] == [Error.UNKNOWN_TOPIC_OR_PART] * 5


def test_settings_are_given_changed_and_unset():
    def settings():
        found = config_of(topic)
        return [found[name] for name in ("retention.ms", "retention.bytes", "cleanup.policy")]

    topic = create_topic(retention_ms="3600000", retention_bytes="10485760")
    eventually(settings, ["3600000", "10485760", "delete"])
    result(alter(topic, "retention.ms", "-1"))
    result(alter(topic, "cleanup.policy", "compact"))
    eventually(settings, ["-1", "10485760", "compact"])
    for name in ("retention.ms", "retention.bytes", "cleanup.policy"):
        result(alter(topic, name, None, AlterConfigOpType.DELETE))
    eventually(settings, ["604800000", "-1", "delete"])
    assert refusal(alter(topic, "no.such", "1")) == Error.INVALID_CONFIG


def test_retention_reads_back_exactly_as_it_was_given():
    found = config_of(create_topic(retention_ms="90500", retention_bytes="1234567"))
    assert (found["retention.ms"], found["retention.bytes"]) == ("90500", "1234567")


@pytest.mark.parametrize("before", [5, 7], ids=["between-batches", "inside-a-batch"])
def test_deleted_records_are_out_of_reach(topic, wire, before):
    base = now_ms() - 60_000
    for start in (0, 5):
        wire.append(topic, [Record(b"x", time=base + n) for n in range(start, start + 5)])
    assert result(delete_records(topic, before)).low_watermark == before
    assert bounds(topic) == (before, 10)
    assert wire.fetch(topic, before - 1).error == Error.OFFSET_OUT_OF_RANGE
    assert wire.fetch(topic, before).start == before
    assert offset_at(topic, OffsetSpec.for_timestamp(base)) == before
    assert offsets(take(assigned(topic, ck.OFFSET_BEGINNING), 1)) == [before]
    assert result(delete_records(topic, 2)).low_watermark == before


def test_all_records_can_be_deleted_and_no_more(topic, wire):
    wire.append(topic, plain(3))
    assert refusal(delete_records(topic, 4)) == Error.OFFSET_OUT_OF_RANGE
    assert result(delete_records(topic, ck.OFFSET_END)).low_watermark == 3
    wire.append(topic, plain(1))
    assert (bounds(topic), offsets(read(topic, 1, 3))) == ((3, 4), [3])


def test_records_of_a_compacted_topic_cannot_be_deleted(wire):
    wire.append(topic := create_topic(cleanup_policy="compact"), [Record(b"v", b"k")])
    assert refusal(delete_records(topic, 1)) == Error.POLICY_VIOLATION


def test_a_group_is_listed_described_and_deleted_once_it_is_empty(topic, group, wire):
    wire.append(topic, plain(1))
    client = member(group, topic, client_id="worker")
    take(client, 1)
    client.commit(asynchronous=False)
    assert group_names().count(group) == 1
    found = describe_group(group)
    assert (found.state, found.partition_assignor) == (ck.ConsumerGroupState.STABLE, "range")
    assert [(m.client_id, m.host, m.assignment.topic_partitions) for m in found.members] == [
        ("worker", "/127.0.0.1", [ck.TopicPartition(topic, 0)])
    ]
    assert refusal(admin().delete_consumer_groups([group])) == Error.NON_EMPTY_GROUP

    client.close()
    eventually(lambda: describe_group(group).state, ck.ConsumerGroupState.EMPTY)
    result(admin().delete_consumer_groups([group]))
    assert (group in group_names(), commits(group)) == (False, {})
    assert describe_group(group).state == ck.ConsumerGroupState.DEAD
    assert refusal(admin().delete_consumer_groups([group])) == Error.GROUP_ID_NOT_FOUND


def test_commits_are_deleted_only_for_topics_that_no_member_reads(topic, group, wire):
    other = create_topic()
    wire.append(topic, plain(2))
    for name in (topic, other):
        commit(group, name, 1)
    take(member(group, topic), 1)
    read_now, idle = kafka.TopicPartition(topic, 0), kafka.TopicPartition(other, 0)
    outcome = python_client(kafka.KafkaAdminClient).delete_group_offsets(group, [read_now, idle])
    codes = {partition: error.errno for partition, error in outcome.items()}
    assert codes == {read_now: Error.GROUP_SUBSCRIBED_TO_TOPIC, idle: 0}
    assert commits(group) == {(topic, 0): 1}


def test_kafka_python_administers_a_topic_and_a_group(group):
    client, topic = python_client(kafka.KafkaAdminClient), unique()
    options = {"num_partitions": 2, "replication_factor": 1, "configs": {"retention.ms": "7200000"}}
    client.create_topics({topic: options}, wait_for_metadata=True)
    client.create_partitions({topic: 3})
    eventually(lambda: len(client.describe_topics([topic])[0]["partitions"]), 3)
    described = client.describe_configs([kafka.admin.ConfigResource("TOPIC", topic)])
    assert {k: v["value"] for k, v in described["topic"][topic].items()} == {
        "retention.ms": "7200000"
    }

    write(topic, plain(3))
    partition = kafka.TopicPartition(topic, 0)
    assert client.delete_records({partition: 2})[partition]["low_watermark"] == 2
    client.alter_group_offsets(group, {partition: kafka.OffsetAndMetadata(2, "", -1)})
    assert client.list_group_offsets(group)[group][partition].offset == 2
    assert group in [found["group_id"] for found in client.list_groups()]
    assert client.describe_groups([group])[group]["group_state"] == "Empty"
    client.delete_groups([group])
    assert group not in group_names()
    client.delete_topics([topic])
    eventually(lambda: topic in client.list_topics(), False)
