"""Backing up, growing, rebalancing and draining a stateless cluster while it serves."""

import json
import shutil

import pytest
from harness import MIB, SHARDS, eventually, filler, kafka_send, stored

import load as loads
import services
from clusters import CommandError, Node


@pytest.fixture(scope="module")
def cluster(new_cluster, home):
    (secret := home / "upkeep.secret").write_text("0123456789abcdef" * 4)
    with new_cluster("upkeep", 2, "--segment-size=1M", f"--peer-secret={secret}") as running:
        yield running


def test_a_backup_restores_to_a_single_broker(cluster, tmp_path):
    asked, lines = cluster.nodes[1], filler(8 * MIB)
    asked.run("topics", "create", "kept", f"--partitions={SHARDS}")
    kafka_send(asked, "kept", lines, SHARDS)
    asked.run("backup", str(tmp_path / "backup"))
    asked.run("produce", "kept", lines=["after the backup"])

    alone = Node(tmp_path / "alone", cluster.binary, ["--cluster-name=upkeep", "--memory=256M"])
    asked.run("restore", str(tmp_path / "backup"), f"--data-dir={alone.data}")
    try:
        services.start(alone)
        assert sorted(stored(alone, "public/default/kept")) == sorted(lines)
    finally:
        services.discard(alone)
        shutil.rmtree(tmp_path / "backup")


def test_partitions_move_to_new_shards_under_load(cluster):
    first = cluster.nodes[0]
    with loads.running(cluster.nodes) as load:
        load.await_acks()
        with pytest.raises(CommandError, match="cannot lose any"):
            first.run("cluster", "grow", "--shards=1")
        first.run("cluster", "grow", f"--shards={2 * SHARDS}")
        assert sum(map(len, cluster.settle().values())) == 2 * SHARDS
        moves = json.loads(first.run("rebalance", "--json"))
        assert moves["moved"] == len(moves["moves"]) > 0
        load.audit(cluster.nodes[1])


def test_a_drained_broker_serves_nothing_until_the_drain_is_cancelled(cluster):
    first, second = cluster.nodes
    brokers = first.admin("cluster")["brokers"]
    (number,) = (
        b["number"] for b in brokers if b["addresses"]["http"].endswith(f":{second.http_port}")
    )
    first.run("cluster", "drain", str(number), "--wait")
    eventually("its shards", lambda: cluster.shards(first)[second], [])
    first.run("cluster", "drain", str(number), "--cancel")
    assert cluster.settle()[second]
