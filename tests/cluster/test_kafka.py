"""What Kafka's clients see of a cluster, and their groups when the coordinator moves."""

import json
import os
import signal
import socket
import struct
from contextlib import closing

import confluent_kafka as ck
import pytest
from confluent_kafka.admin import AdminClient, NewTopic
from harness import HOST, SHARDS, eventually, kafka_send, kafka_settings, numbered
from transfers import Transfers

import services
from clusters import DEADLINE_S, CommandError


@pytest.fixture(scope="module")
def cluster(new_cluster):
    # Two cores each, so that a node for each core would show.
    with new_cluster("kafka", 2, cpus=[min(os.sched_getaffinity(0))] * 2) as running:
        yield running


def coordinator(cluster, group):
    cluster.settle()
    admin = AdminClient(kafka_settings(*cluster.nodes))
    port = admin.describe_consumer_groups([group])[group].result(DEADLINE_S).coordinator.port
    return next(node for node in cluster.nodes if node.kafka_port == port)


def spread_topic(cluster, name):
    cluster.nodes[0].run("topics", "create", name, f"--partitions={SHARDS}")
    return name


class Member:
    """A static member that commits by itself, and keeps the values and fatal errors that it gets."""

    def __init__(self, cluster, topic):
        self.values, self.errors = [], []
        self.client = ck.Consumer(
            kafka_settings(
                *cluster.nodes,
                group_id=topic,
                group_instance_id="one",
                auto_offset_reset="earliest",
                heartbeat_interval_ms=200,
                fetch_wait_max_ms=50,
                reconnect_backoff_max_ms=200,
                coordinator_query_interval_ms=200,
                topic_metadata_refresh_interval_ms=500,
            )
        )
        self.client.subscribe([topic])

    def close(self):
        self.client.close()

    def poll(self):
        # One at a time, since `consume` can rebalance before it has stored its records' offsets.
        while (record := self.client.poll(0.05)) is not None:
            if not record.error():
                self.values.append(record.value().decode())
            elif record.error().fatal() or record.error().code() == ck.KafkaError._FATAL:
                self.errors.append(record.error())
        assert self.errors == []
        return sorted(self.values)


def test_each_broker_is_one_node(cluster):
    admin = AdminClient(kafka_settings(cluster.nodes[0]))
    ports = sorted(node.kafka_port for node in cluster.nodes)
    for nodes in (
        admin.list_topics(timeout=DEADLINE_S).brokers.values(),
        admin.describe_cluster().result(DEADLINE_S).nodes,
    ):
        assert sorted(node.port for node in nodes) == ports


def test_a_replication_factor_of_three_is_taken(cluster):
    admin = AdminClient(kafka_settings(cluster.nodes[0]))
    asked = admin.create_topics([NewTopic(f"copies-{n}", 1, n) for n in (1, 2, 3, 4)])
    errors = [future.exception(DEADLINE_S) for future in asked.values()]
    assert errors[:3] == [None] * 3
    assert errors[3].args[0].code() == ck.KafkaError.INVALID_REPLICATION_FACTOR


def test_every_broker_counts_the_lag_where_a_group_has_no_commit(cluster):
    topic = spread_topic(cluster, "lagging")
    kafka_send(cluster.nodes[0], topic, numbered("p", 2 * SHARDS), SHARDS)
    with closing(ck.Consumer(kafka_settings(*cluster.nodes, group_id="g"))) as consumer:
        consumer.commit(offsets=[ck.TopicPartition(topic, 0, 1)], asynchronous=False)

    def backlog_metric(node):
        lines = services.ask(node.http_port, "GET", "/metrics").decode().splitlines()
        return sum(int(line.split()[-1]) for line in lines if "_backlog_messages{" in line)

    for node in cluster.nodes:
        described = json.loads(node.run("subscriptions", "describe", topic, "g", "--json"))
        assert described["msgBacklog"] == 2 * SHARDS - 1
    eventually("the metrics", lambda: sum(map(backlog_metric, cluster.nodes)), 2 * SHARDS - 1)


def test_groups_spread_over_the_brokers_and_each_is_listed_once(cluster):
    topic, groups = spread_topic(cluster, "shared"), [f"spread-{n}" for n in range(10)]
    for group in groups:
        with closing(ck.Consumer(kafka_settings(*cluster.nodes, group_id=group))) as consumer:
            consumer.commit(offsets=[ck.TopicPartition(topic, 0, 0)], asynchronous=False)
    assert {coordinator(cluster, group) for group in groups} == set(cluster.nodes)
    admin = AdminClient(kafka_settings(cluster.nodes[0]))
    listed = [one.group_id for one in admin.list_consumer_groups().result(DEADLINE_S).valid]
    assert sorted(name for name in listed if name.startswith("spread-")) == groups


def test_no_broker_moves_a_group_that_has_members(cluster):
    topic = spread_topic(cluster, "guarded")
    kafka_send(cluster.nodes[0], topic, lines := numbered("p", SHARDS), SHARDS)
    with closing(Member(cluster, topic)) as member:
        eventually("the records", member.poll, lines)
        member.client.commit(asynchronous=False)
        for node in cluster.nodes:
            with pytest.raises(CommandError, match="stop its members"):
                node.run("subscriptions", "seek", topic, topic, "--to=earliest")


def test_a_static_member_carries_on_when_the_coordinator_moves_away_and_back(cluster):
    topic, home, sent = spread_topic(cluster, "moved"), coordinator(cluster, "moved"), []
    (other,) = (node for node in cluster.nodes if node is not home)

    def carries_on(node):
        """The member is in its group at this broker, and gets each record once."""
        kafka_send(node, topic, lines := numbered("p", SHARDS, len(sent)), SHARDS)
        sent.extend(lines)
        admin = AdminClient(kafka_settings(node))

        def state():
            member.poll()
            future = admin.describe_consumer_groups([topic])[topic]
            return future.exception(DEADLINE_S) or future.result().state

        eventually("the group", state, ck.ConsumerGroupState.STABLE)
        eventually("the records", member.poll, sorted(sent))

    with closing(Member(cluster, topic)) as member:
        carries_on(home)
        # Paused, it loses its shards and keeps its memory of the group.
        home.send_signal(signal.SIGSTOP)
        try:
            cluster.settle(without=home)
            carries_on(other)
        finally:
            home.send_signal(signal.SIGCONT)
        cluster.settle()
        other.stop(signal.SIGTERM)
        cluster.settle(without=other)
        carries_on(home)
    cluster.start()


def search_by_time(node, topic, partition):
    """The error code of a ListOffsets request, version 1, for the first record since 1970."""
    name = struct.pack(">h", len(topic)) + topic.encode()
    request = (
        struct.pack(">hhihii", 2, 1, 0, -1, -1, 1) + name + struct.pack(">iiq", 1, partition, 0)
    )
    with socket.create_connection((HOST, node.kafka_port), DEADLINE_S) as connection:
        connection.sendall(struct.pack(">i", len(request)) + request)
        with connection.makefile("rb") as stream:
            response = stream.read(int.from_bytes(stream.read(4)))
    return struct.unpack(">hqq", response[-18:])[0]


def test_a_search_by_time_at_the_wrong_broker_is_sent_to_the_leader(cluster):
    topic = spread_topic(cluster, "searched")
    kafka_send(cluster.nodes[0], topic, numbered("p", SHARDS), SHARDS)
    cluster.settle()
    codes = sorted(search_by_time(node, topic, 0) for node in cluster.nodes)
    assert codes == [0, ck.KafkaError.NOT_LEADER_FOR_PARTITION]


def test_transactions_stay_whole_while_each_broker_is_killed(cluster):
    with Transfers(cluster.nodes, spread_topic(cluster, "transfers")) as transfers:
        transfers.kill_each_broker(cluster)
    transfers.audit()
