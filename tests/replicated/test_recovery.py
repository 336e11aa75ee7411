"""Where a cluster's data comes from when it is not from a majority: a single broker, a backup or a survivor."""

import json
import shutil
import signal
from functools import partial

import pytest
from harness import (
    MIB,
    SHARDS,
    assert_takes_nothing,
    eventually,
    files_with,
    filler,
    numbered,
    spread_topic,
    stored,
)
from transfers import Transfers, read_committed

from brokers import BrokerError
from clusters import CommandError, wait_for

QUEUED = numbered("queued", 10)


def consume_queue(node, count):
    words = ["consume", "queue", "--subscription=s", "--from=earliest", f"--count={count}"]
    return node.run(*words).splitlines()


def populate(node):
    """Stores several segments of messages, a tenant, and a subscription that has acked four messages."""
    node.run("tenants", "create", "kept")
    spread_topic(node, "spread", lines := filler(8 * MIB))
    node.run("produce", "queue", lines=QUEUED)
    assert consume_queue(node, 4) == QUEUED[:4]
    return lines


def assert_populated(node, lines):
    assert "kept" in node.admin("tenants")
    assert stored(node, "spread") == sorted(lines)
    assert stored(node, "queue") == QUEUED
    found = json.loads(node.run("subscriptions", "describe", "queue", "s", "--json"))
    assert found["msgBacklog"] == 6


def assert_outlive(cluster, source, lines):
    """The other brokers have copies of their own, and take new messages."""
    source.stop(signal.SIGKILL)
    cluster.await_leaders(others := cluster.others(source))
    assert_populated(others[0], lines)
    others[1].run("produce", "queue", lines=["new"])
    assert consume_queue(others[0], 7) == [*QUEUED[4:], "new"]


def test_a_single_brokers_directory_becomes_a_cluster(new_cluster):
    with new_cluster("seeded", shards=None) as cluster:
        # The seed is not the first of the founders, and has more shards than one.
        _, seed = cluster.create(), cluster.create()
        seed.cpus *= 2
        seed.start()
        lines = populate(seed)
        assert seed.stop(signal.SIGTERM) == 0
        cluster.found(3)
        assert_outlive(cluster, seed, lines)


def test_a_backup_of_a_cluster_restores_to_a_broker_that_seeds_another(
    fresh, new_cluster, tmp_path
):
    asked, backup = fresh.nodes[1], tmp_path / "backup"
    lines = populate(asked)
    asked.run("backup", str(backup))
    asked.run("produce", "queue", lines=["after the backup"])
    asked.run("verify", f"--data-dir={backup}")
    for node in fresh.nodes:
        assert node.stop(signal.SIGTERM) == 0
        node.run("verify", f"--data-dir={node.data}")

    with new_cluster("restored", shards=None) as cluster:
        seed = cluster.create()
        seed.run("restore", str(backup), f"--data-dir={seed.data}")
        seed.start()
        assert_populated(seed, lines)
        assert seed.stop(signal.SIGTERM) == 0
        cluster.found(3)
        assert_outlive(cluster, seed, lines)
    shutil.rmtree(backup)


def test_a_backup_has_each_transaction_whole_or_not_at_all(fresh, new_cluster, tmp_path):
    asked, before = fresh.nodes[0], {}
    with Transfers(fresh.nodes, spread_topic(asked, "transfers")) as transfers:
        for name in ("first", "second", "third"):
            transfers.await_more()
            before[name] = list(transfers.committed)
            asked.run("backup", str(tmp_path / name))
    for name, committed in before.items():
        with new_cluster(name, shards=None) as cluster:
            seed = cluster.create()
            seed.run("restore", str(tmp_path / name), f"--data-dir={seed.data}")
            seed.start()
            found, *_ = wait_for(
                "the partitions to agree",
                partial(read_committed, [seed], "transfers"),
                lambda found: found == [found[0]] * SHARDS,
            )
            assert found == transfers.committed[: max(len(found), len(committed))]
        shutil.rmtree(tmp_path / name)


def test_two_wiped_brokers_found_no_second_cluster(fresh):
    # The first of --peers is among the wiped, in case founding falls to that one.
    *wiped, survivor = fresh.nodes
    survivor.run("produce", "old", lines=(lines := filler(1024)))
    wait_for("the survivor to have the message", lambda: files_with(survivor, lines[0].encode()))
    survivor.stop(signal.SIGKILL)
    for node in wiped:
        node.kill_and_wipe()
    for node in wiped:
        node.launch()
    for node in wiped:
        assert_takes_nothing(node, "new")
    assert not any(node.serves() for node in wiped)

    # One replica of three is no majority either, whatever the empty brokers say.
    survivor.launch()
    for node in fresh.nodes:
        assert_takes_nothing(node, "old")
    assert not any(node.is_ready() for node in wiped)
    survivor.stop(signal.SIGKILL)
    assert files_with(survivor, lines[0].encode())


def test_recover_makes_a_cluster_of_the_survivor_which_new_brokers_join(fresh):
    survivor, *lost = fresh.nodes
    lines = populate(survivor)

    def lags():
        groups = fresh.status().groups.values()
        return {replica["lagEntries"] for group in groups for replica in group["replicas"]}

    # A receipt needs only two replicas, so the survivor could lack the last messages.
    eventually("the replicas' lags", lags, {0})
    for node in lost:
        node.kill_and_wipe()
    recover = ["cluster", "recover", f"--data-dir={survivor.data}"]
    with pytest.raises(CommandError):
        survivor.run(*recover, "--yes")
    survivor.stop(signal.SIGKILL)
    with pytest.raises(CommandError, match="--yes"):
        survivor.run(*recover)
    survivor.run(*recover, "--yes")

    fresh.nodes = [survivor]
    survivor.start()
    assert len(fresh.await_leaders([survivor]).answer["brokers"]) == 1
    assert_populated(survivor, lines)
    fresh.join(fresh.create(), fresh.create())
    assert_outlive(fresh, survivor, lines)


def assert_refuses_to_start(node, says):
    with pytest.raises(BrokerError, match="died with status 1"):
        node.start()
    node.stop(signal.SIGKILL)
    assert says in node.output()


def test_a_copy_of_a_directory_takes_the_place_of_its_original_only_once_adopted(fresh):
    node, lines = fresh.nodes[0], populate(fresh.nodes[0])
    assert node.stop(signal.SIGTERM) == 0
    original = node.data.rename(node.data.with_name("original"))
    shutil.copytree(original, node.data)
    shutil.rmtree(original)
    assert_refuses_to_start(node, "is a copy of the data directory")
    assert "takes the place of the original" in node.run("adopt", f"--data-dir={node.data}")
    fresh.start()
    assert_populated(node, lines)


def test_a_directory_without_its_member_file_joins_only_its_own_cluster(fresh, new_cluster):
    node, lines = fresh.nodes[0], populate(fresh.nodes[0])
    assert node.stop(signal.SIGTERM) == 0
    (node.data / "member").write_bytes(b"")
    with new_cluster("stranger", "--replicas=1") as other:
        other.secret = fresh.secret
        other.found(1)
        node.peers = other.nodes
        assert_refuses_to_start(node, "holds replicas of another cluster")
    node.peers = fresh.nodes
    fresh.start()
    assert_populated(node, lines)


def test_a_broker_that_a_shard_cannot_do_without_is_not_removed(new_cluster):
    with new_cluster("unreplicated", "--replicas=1") as cluster:
        cluster.found(3)
        asked, dead, leaving = cluster.nodes
        numbers = {node: str(cluster.status().number(node)) for node in cluster.nodes}
        dead.stop(signal.SIGKILL)
        wait_for("its shards to be unserved", lambda: cluster.status(asked).answer["unserved"])
        with pytest.raises(CommandError, match="cannot be replaced"):
            asked.run("cluster", "remove", numbers[dead])

        cluster.start()
        assert "removed" in leaving.run("cluster", "remove", numbers[leaving], "--wait")
        leaving.stop(signal.SIGKILL)
