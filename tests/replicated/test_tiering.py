"""A cluster that keeps its old files in an object store."""

import itertools
import signal

import pytest
from harness import eventually, filler, stored

import services
from clusters import wait_for

BUCKETS = (f"tier-{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    server = services.Store(tmp_path_factory.mktemp("seaweedfs"))
    try:
        services.start(server)
        yield server
    finally:
        services.discard(server)


@pytest.fixture
def bucket(store):
    store.create_bucket(name := next(BUCKETS))
    return name


def await_files(cluster, ending):
    wait_for(
        f"a {ending} file on each broker",
        lambda: [[path.name for path in node.data.rglob("*.*")] for node in cluster.nodes],
        lambda files: all(any(name.endswith(ending) for name in own) for own in files),
    )


@pytest.fixture
def tiered(new_cluster, store, bucket):
    """Three brokers that have each moved a pack of the topic `kept` to the store, and that topic's lines."""
    flags = [f"--object-store=s3://{bucket}/old"]
    options = {"shards": 1, "is_on_loopback": True, "store_port": store.port}
    with new_cluster(bucket, *flags, **options) as cluster:
        cluster.found(3)
        first, lines = cluster.nodes[0], []
        # Each segment is left mostly dead, so that the rest of it goes to a pack.
        for _ in range(8):
            lines += filler(100 << 10)
            first.run("produce", "kept", lines=lines[-100:])
            first.run("produce", "dropped", lines=filler(900 << 10))
        first.run("topics", "delete", "dropped")
        await_files(cluster, ".pack")
        # With a short age from the start, a segment could move whole before it is mostly dead.
        for node in cluster.nodes:
            node.stop(signal.SIGTERM)
            node.flags = [*node.flags, "--tier-after=1s"]
        cluster.start()
        await_files(cluster, ".pack.remote")
        yield cluster, sorted(lines)


def test_a_new_leader_reads_old_messages_from_the_store_and_deletes_them(tiered, store, bucket):
    cluster, lines = tiered
    assert (objects := store.objects(bucket)) and all(key.startswith("old/") for key in objects)
    leader, gets = cluster.status().leader(0), store.requests(bucket, "GET")
    leader.stop(signal.SIGKILL)
    cluster.await_leaders(others := cluster.others(leader))
    assert stored(others[0], "kept") == lines
    assert store.requests(bucket, "GET") > gets

    cluster.start()
    leader.run("topics", "delete", "kept")
    eventually("the objects", lambda: store.objects(bucket), {})


def test_old_messages_outlive_the_disks_of_all_brokers_in_turn(tiered):
    cluster, lines = tiered
    for node in cluster.nodes:
        node.kill_and_wipe()
        cluster.start()
    assert stored(cluster.nodes[0], "kept") == lines
