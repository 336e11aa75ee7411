"""What Kafka's clients are told of replicas, and what a deposed leader tells them."""

import signal
from contextlib import ExitStack, closing

import confluent_kafka as ck
import pytest
from confluent_kafka.admin import AdminClient, NewTopic
from harness import SHARDS, isolate, kafka_send, kafka_settings, numbered, shards_of, spread_topic
from kafka_wire import NODES_PER_BROKER, OFFSET_OUT_OF_RANGE, Connection
from transfers import Transfers

from clusters import DEADLINE_S, wait_for

# A deposed leader may also give no answer at all.
SILENCE_S = 1.5


def metadata(node, topic):
    with Connection(node, DEADLINE_S) as connection:
        return connection.partitions(topic)()


def commit(node, group, topic, offset):
    def attempt():
        """The client may pick a broker that is cut off, and leaves it to the caller to try again."""
        try:
            return consumer.commit(offsets=offsets, asynchronous=False)
        except ck.KafkaException as error:
            if error.args[0].code() != ck.KafkaError._TRANSPORT:
                raise
            return None

    with closing(ck.Consumer(kafka_settings(node, group_id=group))) as consumer:
        offsets = [ck.TopicPartition(topic, index, offset) for index in range(SHARDS)]
        done = wait_for("the commit", attempt)
        assert [one.error for one in done] == [None] * SHARDS


def test_a_stock_client_sees_the_real_leaders_and_replicas(cluster):
    asked, status = cluster.nodes[0], cluster.settle()
    topic = spread_topic(asked, "described")
    nodes = {node: status.number(node) * NODES_PER_BROKER for node in cluster.nodes}
    admin = AdminClient(kafka_settings(asked))
    found = admin.list_topics(topic, DEADLINE_S)
    addresses = {one.id: (one.host, one.port) for one in found.brokers.values()}
    assert addresses == {nodes[node]: (node.host, node.kafka_port) for node in nodes}
    shards = shards_of(asked, topic)
    assert len(shards) == SHARDS
    for index, shard in shards.items():
        partition = found.topics[topic].partitions[index]
        assert partition.leader == nodes[status.leader(shard)]
        assert sorted(partition.replicas) == sorted(partition.isrs) == sorted(nodes.values())


def test_a_dead_broker_leaves_the_in_sync_replicas_and_its_successor_has_a_later_epoch(cluster):
    asked, _, victim = cluster.nodes
    topic = spread_topic(asked, "epochs", numbered("before", SHARDS))
    dead = cluster.settle().number(victim) * NODES_PER_BROKER
    before = metadata(asked, topic)
    moved = [index for index, partition in before.items() if partition.leader == dead]
    assert moved and all(partition.epoch >= 0 for partition in before.values())

    def await_metadata(what, is_right):
        return wait_for(
            what, lambda: metadata(asked, topic), lambda found: all(map(is_right, found.values()))
        )

    victim.stop(signal.SIGKILL)
    kafka_send(asked, topic, numbered("meanwhile", SHARDS), SHARDS)
    after = await_metadata(
        "two in-sync replicas",
        lambda one: one.leader in one.in_sync and {*one.in_sync} == {*one.replicas} - {dead},
    )
    assert all(dead in partition.replicas for partition in after.values())
    assert all(after[index].epoch > before[index].epoch for index in moved)

    cluster.start()
    last = await_metadata("three in-sync replicas", lambda one: len(one.in_sync) == 3)
    assert all(last[index].epoch >= after[index].epoch for index in last)


def answer_or_none(wait):
    try:
        return wait()
    except OSError:
        return None


@pytest.mark.parametrize("is_paused", [False, True], ids=["running", "paused"])
def test_a_deposed_leader_gives_no_stale_offset(cluster, is_paused):
    first = cluster.nodes[0]
    topic = group = spread_topic(first, f"deposed-{is_paused}", numbered("old", SHARDS))
    commit(first, group, topic, 1)
    status = cluster.settle()
    with Connection(first, DEADLINE_S) as connection:
        error, coordinator = connection.coordinator(group)()
    assert error == 0
    victim = status.by_number[coordinator // NODES_PER_BROKER]
    shards = shards_of(first, topic)
    index = next(index for index, shard in shards.items() if status.leader(shard) is victim)

    with ExitStack() as stack:
        ends, commits, fetches = (
            stack.enter_context(Connection(victim, DEADLINE_S)) for _ in range(3)
        )
        assert ends.end_offset(topic, index)() == (0, 1)
        assert commits.committed_offset(group, topic, index)() == (0, 1)
        assert fetches.fetch_error(topic, index, 2)() == OFFSET_OUT_OF_RANGE

        if is_paused:
            victim.send_signal(signal.SIGSTOP)
        isolate(cluster, victim)
        cluster.await_leaders(others := cluster.others(victim))
        kafka_send(others[0], topic, numbered("new", SHARDS), SHARDS)
        commit(others[0], group, topic, 2)

        # A paused broker finds these waiting, before any timer has told it that it is deposed.
        waits = [
            answer_or_none(lambda: ends.end_offset(topic, index)),
            answer_or_none(lambda: commits.committed_offset(group, topic, index)),
            answer_or_none(lambda: fetches.fetch_error(topic, index, 2)),
        ]
        victim.send_signal(signal.SIGCONT)
        for connection in (ends, commits, fetches):
            connection.socket.settimeout(SILENCE_S)
        end, committed, fetch_error = (wait and answer_or_none(wait) for wait in waits)

    for answer in (end, committed):
        assert answer is None or answer[0] != 0 or answer[1] == 2, (end, committed)
    # That error would make a consumer reset its position.
    assert fetch_error != OFFSET_OUT_OF_RANGE


class Member:
    """A consumer that counts the changes to its assignment, and commits only when it is told to."""

    def __init__(self, cluster, topic, protocol):
        settings = {"group_id": topic, "group_protocol": protocol, "auto_offset_reset": "earliest"}
        settings |= {"enable_auto_commit": False, "reconnect_backoff_max_ms": 200}
        self.consumer = ck.Consumer(kafka_settings(*cluster.nodes, **settings))
        self.changes, self.seen = 0, []
        self.consumer.subscribe([topic], on_assign=self.change, on_revoke=self.change)

    def change(self, *_):
        self.changes += 1

    def poll(self):
        self.seen += [one.value() for one in self.consumer.consume(100, 0.05) if not one.error()]
        return self

    def commit(self):
        """Returns whether the coordinator was reached. A member that it has forgotten fails."""
        try:
            return not any(one.error for one in self.consumer.commit(asynchronous=False))
        except ck.KafkaException as error:
            if "COORD" not in error.args[0].name():
                raise
            return False

    def close(self):
        self.consumer.close()


@pytest.mark.parametrize("protocol", ["classic", "consumer"])
def test_a_group_survives_a_failover_and_a_restart_without_a_rebalance(cluster, protocol):
    topic = spread_topic(cluster.nodes[0], f"steady-{protocol}")
    with Connection(cluster.nodes[0], DEADLINE_S) as connection:
        _, coordinator = connection.coordinator(topic)()
    victim = cluster.settle().by_number[coordinator // NODES_PER_BROKER]
    with ExitStack() as stack:
        members = [stack.enter_context(closing(Member(cluster, topic, protocol))) for _ in range(2)]
        wait_for(
            "a share for each member",
            lambda: [len(one.poll().consumer.assignment()) for one in members],
            lambda counts: all(counts) and sum(counts) == SHARDS,
        )
        changes, sent = [one.changes for one in members], []
        faults = [([victim], signal.SIGKILL)]
        faults += [(cluster.nodes, signal.SIGKILL), (cluster.nodes, signal.SIGTERM)]
        for number, (nodes, how) in enumerate(faults):
            for node in nodes:
                node.stop(how)
            if others := [node for node in cluster.nodes if node not in nodes]:
                cluster.await_leaders(others)
            else:
                cluster.start()
            lines = numbered(f"after-{number}", SHARDS)
            sent.extend(kafka_send(cluster.others(victim)[0], topic, lines, SHARDS))
            wait_for(
                "the new messages",
                lambda: sorted(value for one in members for value in one.poll().seen),
                lambda seen: seen == sorted(record.value() for record in sent),
            )
            for member in members:
                wait_for("a commit", member.commit)
            cluster.start()
        assert [one.poll().changes for one in members] == changes


def test_a_topic_that_asks_for_another_rule_than_the_majority_is_refused(cluster):
    admin = AdminClient(kafka_settings(cluster.nodes[0]))

    def create(name, factor, config):
        admin.create_topics([NewTopic(name, 1, factor, config=config)])[name].result(DEADLINE_S)

    create("usual", 3, {"min.insync.replicas": "2", "unclean.leader.election.enable": "false"})
    for factor, config, says in [
        (4, {}, "replication factor of 1 to 3"),
        (3, {"min.insync.replicas": "3"}, "needs 2 of the 3 replicas"),
        (3, {"unclean.leader.election.enable": "true"}, "cannot be true"),
    ]:
        with pytest.raises(ck.KafkaException, match=says):
            create("unusual", factor, config)


def test_transactions_stay_whole_while_each_broker_is_killed(cluster):
    with Transfers(cluster.nodes, spread_topic(cluster.nodes[0], "transfers")) as transfers:
        transfers.kill_each_broker(cluster)
    transfers.audit()
