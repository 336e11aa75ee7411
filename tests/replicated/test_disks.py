"""A broker loses its disk, or the disk damages a file or fills up, while stock clients run."""

import errno
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import confluent_kafka as ck
import pytest
from harness import (
    MIB,
    SHARDS,
    assert_takes_nothing,
    files_with,
    filler,
    isolate,
    kafka_send,
    kafka_settings,
    shards_of,
    spread_topic,
    stored,
)

import load as loads
from clusters import DEADLINE_S, wait_for


def test_a_wiped_broker_is_rebuilt_and_then_outlives_the_leader(cluster, load):
    before = cluster.status()
    leader = before.leader("catalog")
    wiped, other = cluster.others(leader)
    wiped.kill_and_wipe()
    cluster.start()
    assert cluster.status().number(wiped) not in before.by_number
    leader.stop(signal.SIGKILL)
    cluster.await_leaders([wiped, other])
    load.audit(wiped)


def test_a_wiped_broker_does_not_elect_a_stale_one_when_the_leader_dies(cluster, load):
    stale, wiped, intact = cluster.nodes
    intact.run("produce", "amnesia", lines=["before"])
    isolate(cluster, stale)
    cluster.await_leaders([wiped, intact])
    # Only the two that are about to fail have these messages.
    load.intrude(intact)
    intact.stop(signal.SIGKILL)
    wiped.kill_and_wipe()
    cluster.network.heal()
    wiped.launch()
    for node in (wiped, stale):
        assert_takes_nothing(node, "amnesia")
    cluster.start()
    load.audit(wiped)


def flip(path, position):
    with path.open("r+b") as file:
        (byte,) = os.pread(file.fileno(), 1, position)
        os.pwrite(file.fileno(), bytes([byte ^ 0x10]), position)


def flip_a_message(files, content):
    for path in files:
        flip(path, path.read_bytes().index(content))


def flip_the_manifest(files, _):
    manifest = files[0].with_name("manifest")
    flip(manifest, manifest.stat().st_size // 2)


def truncate_a_file(files, content):
    for path in files:
        os.truncate(path, path.read_bytes().index(content))


def delete_a_file(files, _):
    for path in files:
        path.unlink()


@pytest.mark.parametrize(
    "damage", [flip_a_message, flip_the_manifest, truncate_a_file, delete_a_file]
)
def test_a_damaged_replica_serves_no_wrong_data_and_is_rebuilt(cluster, load, damage):
    victim, lines = cluster.nodes[1], filler(SHARDS * 8 * 1024)
    topic = spread_topic(victim, damage.__name__, lines)
    # Damage in a message is found by reading it, so it is done to a shard that the victim leads.
    shard = cluster.settle().brokers[victim]["shards"][0]
    partition = next(index for index, one in shards_of(victim, topic).items() if one == shard)
    content = lines[partition].encode()
    assert victim.stop(signal.SIGTERM) == 0
    # The message may be in a pack, and still in the spare file that used to be its segment.
    files = files_with(victim, content)
    assert files
    damage(files, content)
    cluster.start()
    with closing(ck.Consumer(kafka_settings(victim, group_id="unused"))) as consumer:
        consumer.assign([ck.TopicPartition(topic, partition, 0)])
        first = consumer.poll(DEADLINE_S)
        assert (first.error(), first.value()) == (None, content)
    assert stored(victim, topic) == sorted(lines)
    load.audit(victim)
    cluster.settle()
    assert victim.metric('checksum_failures_total{source="disk"}') > 0
    assert victim.stop(signal.SIGTERM) == 0
    victim.run("verify", f"--data-dir={victim.data}")


@contextmanager
def small_disk(node):
    """Puts a broker's data on a file system that really fills up, and yields its directory."""
    (disk := node.directory / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128m", "none", disk], check=True)
    node.data = disk / "data"
    try:
        yield disk
    finally:
        node.stop(signal.SIGKILL)
        subprocess.run(["umount", disk], check=True)


def fill(path):
    with path.open("ab", buffering=0) as file, pytest.raises(OSError) as refusal:
        while True:
            file.write(bytes(MIB))
    assert refusal.value.errno == errno.ENOSPC


def test_a_full_follower_is_reported_and_catches_up_once_it_has_room(unfounded):
    cluster, victim, lines, has_room = unfounded, unfounded.create(), [], threading.Event()

    def feed():
        """The producer may be held back while the disk is full, but none of its sends may fail."""
        while not has_room.is_set():
            lines.extend(more := filler(MIB))
            kafka_send(other, "bulk", more, SHARDS)

    with small_disk(victim) as disk:
        cluster.found(3)
        other = cluster.others(victim)[0]
        spread_topic(other, "bulk")
        with loads.running(list(cluster.nodes)) as load, ThreadPoolExecutor() as pool:
            fill(disk / "ballast")
            feeding = pool.submit(feed)
            try:
                wait_for(
                    "a replica to be reported as full",
                    lambda: cluster.status(other).states_of(victim),
                    lambda states: "full" in states,
                )
            finally:
                (disk / "ballast").unlink()
                has_room.set()
            feeding.result()
            cluster.settle()
            # From here on, no majority is without the broker that was full.
            other.stop(signal.SIGKILL)
            cluster.await_leaders(cluster.others(other))
            load.audit(victim)
            assert stored(victim, "bulk") == sorted(lines)
        victim.check_alive()
