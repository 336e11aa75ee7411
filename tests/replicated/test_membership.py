"""Brokers and shards are added, drained and removed while stock clients run."""

import json
import signal
from collections import Counter

import pytest
from harness import SHARDS, eventually, filler, kafka_send, shards_of, spread_topic, stored

from clusters import CommandError, wait_for


def assert_even(status):
    """Every shard has three replicas, and no broker has more than its share of them or of the leaders."""
    count, brokers = status.answer["shards"], status.brokers.values()
    held = Counter(shard for broker in brokers for shard in broker["replicas"])
    assert held == dict.fromkeys(range(count), 3)
    assert sorted(shard for broker in brokers for shard in broker["shards"]) == [*range(count)]
    for name in ("shards", "replicas"):
        shares = [len(broker[name]) for broker in brokers]
        assert max(shares) - min(shares) <= 1, (name, status)


def test_the_command_and_the_api_describe_a_settled_cluster(cluster):
    status = cluster.settle()
    printed = json.loads(cluster.nodes[1].run("cluster", "status", "--json"))
    for answer in (status.answer, printed):
        assert (answer["mode"], answer["shards"], answer["replicas"]) == ("replicated", SHARDS, 3)
        assert answer["unserved"] == answer["underReplicated"] == []
        assert {group["shard"] for group in answer["groups"]} == {*range(SHARDS), "catalog"}
    assert_even(status)


def test_a_dead_broker_is_reported_with_the_shards_that_lack_it(cluster):
    asked, _, victim = cluster.nodes
    victim.stop(signal.SIGKILL)

    def seen():
        status = cluster.status(asked)
        lacking = sorted(status.answer["underReplicated"])
        return status.brokers[victim]["state"], status.states_of(victim), lacking

    eventually("the status", seen, ("down", {"down"}, [*range(SHARDS)]))
    assert not cluster.status(asked).answer["isSettled"]


def test_a_drained_broker_leads_nothing_until_the_drain_is_cancelled(cluster, load):
    asked, drained, _ = cluster.nodes
    number = str(cluster.status().number(drained))
    asked.run("cluster", "drain", number)
    try:
        wait_for(
            "the broker to be drained",
            lambda: cluster.status().brokers[drained],
            lambda broker: (broker["state"], broker["shards"]) == ("drained", []),
        )
        load.await_acks()
    finally:
        asked.run("cluster", "drain", number, "--cancel")
    wait_for("the leaders to return", lambda: cluster.status().brokers[drained]["shards"])
    assert_even(cluster.settle())
    load.audit(drained)


def test_a_new_broker_takes_its_share_and_a_founder_is_removed(cluster, load):
    first, _, leaving = cluster.nodes
    # Enough for several segments of each shard, so that sealed files are copied too.
    topic = spread_topic(first, "history", lines := filler(16 << 20))
    cluster.join(added := cluster.create())
    assert_even(status := cluster.settle())
    load.audit(added)

    first.run("cluster", "remove", str(status.number(leaving)))
    wait_for("the removed broker to exit", leaving.has_exited)
    assert leaving.stop(signal.SIGKILL) == 0
    cluster.nodes.remove(leaving)
    assert_even(cluster.settle())
    load.audit(added)
    assert stored(added, topic) == sorted(lines)


def test_new_shards_are_replicated_and_rebalancing_moves_partitions_to_them(cluster, load):
    asked, count = cluster.nodes[0], SHARDS + 3
    topics = [traffic.topic for traffic in load.traffics]
    asked.run("cluster", "grow", f"--shards={count}")
    for node in cluster.nodes:
        eventually("the shards", lambda node=node: cluster.status(node).answer["shards"], count)
    assert_even(cluster.settle())

    asked.run("rebalance", f"{topics[0]}-partition-0", f"--to={count - 1}")
    assert shards_of(asked, topics[0])[0] == count - 1
    moves = json.loads(asked.run("rebalance", "--json"))["moves"]
    assert {move["to"] for move in moves} >= {*range(SHARDS, count - 1)}
    assert json.loads(asked.run("rebalance", "--dry-run", "--json"))["moves"] == []
    load.audit(asked)

    # The moved partitions are on a majority too.
    victim = cluster.status().leader(count - 1)
    victim.stop(signal.SIGKILL)
    cluster.await_leaders(others := cluster.others(victim))
    load.audit(others[0])


def test_replicas_spread_over_racks_so_that_a_whole_rack_may_fail(unfounded):
    cluster = unfounded
    racks = {cluster.create(f"--rack={rack}"): rack for rack in "aabc"}
    cluster.found(len(racks))
    status = cluster.settle()
    assert {node: broker["rack"] for node, broker in status.brokers.items()} == racks
    for shard in range(SHARDS):
        assert sorted(racks[node] for node in status.replicas(shard)) == ["a", "b", "c"]

    topic = spread_topic(cluster.nodes[0], "racked", lines := filler(64 << 10))
    for node in cluster.nodes[:2]:
        node.stop(signal.SIGKILL)
    cluster.await_leaders(survivors := cluster.nodes[2:])
    assert stored(survivors[0], topic) == sorted(lines)


def test_shards_with_more_partitions_than_one_step_loads_change_leaders(new_cluster):
    with new_cluster("wide", shards=1) as cluster:
        cluster.found(3)
        cluster.nodes[0].run("topics", "create", "wide", f"--partitions={(count := 1500)}")
        # This is enough for a checkpoint, which a leader that steps down then loads.
        kafka_send(cluster.nodes[0], "wide", lines := filler(6 * count << 10), count)
        number = str((status := cluster.status()).number(leader := status.leader(0)))
        leader.run("cluster", "drain", number, "--wait")
        leader.run("cluster", "drain", number, "--cancel")
        for other in cluster.others(leader):
            leader.run("cluster", "drain", str(status.number(other)))
        eventually("the leader", lambda: cluster.status().leader(0), leader)
        assert stored(leader, "wide") == sorted(lines)


def test_a_broker_that_advertises_a_wrong_address_does_not_start_serving(fresh):
    node, other, _ = fresh.nodes
    assert node.stop(signal.SIGTERM) == 0
    command = node.command
    node.command = lambda: [*command()[:-1], f"--advertise={other.host}"]
    node.launch()
    wait_for("the warning", lambda: "check --advertise" in node.output())
    with pytest.raises(CommandError, match="still starting"):
        node.run("cluster", "status", "--timeout=8s")
    assert not node.is_ready()
