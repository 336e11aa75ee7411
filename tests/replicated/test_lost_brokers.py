"""`cluster recover --lost`, in a running cluster that has lost some majorities for good."""

import json
import shutil
import signal
from contextlib import closing
from itertools import combinations

import confluent_kafka as ck
import pulsar
import pytest
from harness import (
    SHARDS,
    eventually,
    files_with,
    kafka_send,
    kafka_settings,
    numbered,
    pulsar_client,
    shards_of,
    spread_topic,
    stored,
)

from clusters import DEADLINE_S, CommandError, wait_for

LINES = numbered("written before the loss", SHARDS)


def populate(cluster):
    """Returns once every replica has the messages, since a receipt needs only a majority."""
    spread_topic(cluster.nodes[0], "spread", LINES)
    status = cluster.settle()

    def copies():
        found = [files_with(node, line.encode()) for node in cluster.nodes for line in LINES]
        return sum(map(bool, found))

    eventually("the copies", copies, status.answer["replicas"] * len(LINES))
    return status


def lose(cluster, status, lost):
    for node in lost:
        node.stop(signal.SIGKILL)
    cluster.nodes = cluster.others(*lost)

    def down():
        views = [cluster.status(node) for node in cluster.nodes]
        return {view.brokers[node]["state"] for view in views for node in lost}

    eventually("the lost brokers", down, {"down"})
    return ["cluster", "recover", f"--lost={','.join(str(status.number(one)) for one in lost)}"]


def without_majority(status, lost):
    def is_stuck(group):
        return len({*status.replicas(group)} & {*lost}) >= 2

    return {shard for shard in range(SHARDS) if is_stuck(shard)}


@pytest.mark.parametrize("loses_catalog", [False, True])
def test_only_the_shards_without_a_majority_are_recovered(unfounded, loses_catalog):
    cluster = unfounded
    cluster.found(5)
    status = populate(cluster)
    # The first three replicas of the catalog are its voters.
    voters = {*list(status.replicas("catalog"))[:3]}
    pairs = [two for two in combinations(cluster.nodes, 2) if ({*two} <= voters) == loses_catalog]
    lost = max(pairs, key=lambda two: len(without_majority(status, two)))
    stuck = without_majority(status, lost)
    assert 0 < len(stuck) < SHARDS
    recover, asked = lose(cluster, status, lost), cluster.nodes[-1]

    def report():
        found = json.loads(asked.run(*recover, "--dry-run", "--json"))
        return {one["shard"] for one in found["shards"]}, found["catalogBroker"] is not None

    eventually("the report", report, (stuck, loses_catalog))
    with pytest.raises(CommandError, match="is down too"):
        asked.run("cluster", "recover", f"--lost={status.number(lost[0])}", "--yes")
    with pytest.raises(CommandError, match="--yes"):
        asked.run(*recover)
    assert "may be" in asked.run(*recover, "--yes")

    after = cluster.settle()
    assert all(after.groups[shard]["term"] > status.groups[shard]["term"] for shard in stuck)
    assert stored(asked, "spread") == sorted(LINES)
    spread_topic(asked, "later", later := numbered("later", SHARDS))

    # Together the lost brokers hold majorities of the old groups.
    for node in lost:
        node.launch()
    for node in lost:
        wait_for("its exit", lambda node=node: "has been removed" in node.output())
        node.stop(signal.SIGKILL)
    for node in cluster.nodes:
        node.stop(signal.SIGKILL)
    cluster.start()
    assert (stored(asked, "spread"), stored(asked, "later")) == (sorted(LINES), later)


def test_the_last_of_three_brokers_goes_on_and_takes_the_others_back_empty(fresh):
    status = populate(fresh)
    survivor, *lost = fresh.nodes
    recover = lose(fresh, status, lost)
    # The operator may find the survivor restarted, and the others waiting with new disks.
    survivor.stop(signal.SIGKILL)
    survivor.start()
    for node in lost:
        shutil.rmtree(node.data)
        node.launch()
    wait_for("no leader", lambda: len(fresh.status().answer["unserved"]) == SHARDS)
    survivor.run(*recover, "--yes")

    for node in lost:
        node.await_serving()
    fresh.nodes += lost
    fresh.settle()
    survivor.stop(signal.SIGKILL)
    fresh.await_leaders(lost)
    assert stored(lost[0], "spread") == sorted(LINES)


def test_a_shard_with_no_replica_left_starts_empty(new_cluster):
    with new_cluster("emptied", "--replicas=1") as cluster:
        cluster.found(3)
        status = populate(cluster)
        asked, _, lost = cluster.nodes
        shards, held = shards_of(asked, "spread"), status.brokers[lost]["replicas"]
        asked.run("subscriptions", "create", "spread", "kept")
        recover = lose(cluster, status, [lost])
        assert asked.run(*recover, "--yes").count("no replica is left") == len(held) > 0

        cluster.settle()
        kafka_send(asked, "spread", new := numbered("new", SHARDS), SHARDS)
        kept = [line for place, line in enumerate(LINES) if shards[place % SHARDS] not in held]
        assert stored(asked, "spread") == sorted(kept + new)
        found = json.loads(asked.run("subscriptions", "describe", "spread", "kept", "--json"))
        assert found["msgBacklog"] == len(new)
        assert "already been removed" in asked.run(*recover, "--yes")


def test_readers_that_were_ahead_of_the_survivor_get_every_new_message(new_cluster):
    with new_cluster("behind", shards=1) as cluster:
        cluster.found(3)
        survivor, *lost = cluster.nodes
        kafka_send(survivor, "t", ["kept"])
        wait_for("the survivor to have the message", lambda: files_with(survivor, b"kept"))
        status = cluster.settle()
        survivor.stop(signal.SIGKILL)
        cluster.await_leaders(lost)
        kafka_send(lost[0], "t", numbered("lost", 20))

        consumer = ck.Consumer(
            kafka_settings(*cluster.nodes, group_id="g", auto_offset_reset="error")
        )
        with closing(consumer), pulsar_client(*cluster.nodes) as client:
            consumer.assign([ck.TopicPartition("t", 0, 0)])
            reader = client.create_reader("t", pulsar.MessageId.earliest)

            def read(count):
                records = consumer.consume(count, DEADLINE_S)
                messages = [reader.read_next(DEADLINE_S * 1000) for _ in range(count)]
                return [one.value().decode() for one in records], [
                    one.data().decode() for one in messages
                ]

            assert read(21) == (["kept", *numbered("lost", 20)],) * 2
            for node in lost:
                node.stop(signal.SIGKILL)
            survivor.start()
            survivor.run(*lose(cluster, status, lost), "--yes")
            cluster.await_leaders([survivor])
            kafka_send(survivor, "t", new := numbered("new", 30))
            assert read(30) == (new, new)


def test_lost_brokers_that_were_only_paused_stop_serving_once_they_know(fresh):
    status = populate(fresh)
    survivor, *lost = fresh.nodes
    for node in lost:
        node.send_signal(signal.SIGSTOP)
    wait_for("no leader", lambda: len(fresh.status(survivor).answer["unserved"]) == SHARDS)
    wait_for(
        "both to be down",
        lambda: all(fresh.status(survivor).brokers[one]["state"] == "down" for one in lost),
    )
    numbers = ",".join(str(status.number(node)) for node in lost)
    survivor.run("cluster", "recover", f"--lost={numbers}", "--yes")
    for node in lost:
        node.send_signal(signal.SIGCONT)
    for node in lost:
        wait_for("its exit", node.has_exited)
        assert "INFO leading shard" not in node.output().split("has been removed")[1]
        node.stop(signal.SIGKILL)
