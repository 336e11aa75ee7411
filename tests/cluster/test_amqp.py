"""AMQP clients stay connected to a broker while their queue moves between the others."""

import signal

import pytest
from amqp_load import Traffic, channel_at, declare_status, queue_on
from harness import HOST, eventually

pytestmark = pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated")


@pytest.fixture(scope="module")
def shared(new_cluster):
    with new_cluster("amqp", 2) as running:
        yield running


@pytest.fixture
def cluster(shared):
    shared.start()
    return shared


def test_confirmed_messages_arrive_once_through_a_kill_of_the_owner(cluster):
    entry, victim = cluster.nodes
    with Traffic(entry, queue_on(entry, cluster.settle()[victim])) as traffic:
        traffic.await_progress()
        victim.stop(signal.SIGKILL)
        traffic.await_progress()
        cluster.start()
        traffic.audit()


def test_confirmed_messages_arrive_once_through_a_drain_and_a_restart(cluster):
    entry, owner = cluster.nodes
    brokers = entry.admin("cluster")["brokers"]
    address = f"{HOST}:{owner.http_port}"
    (number,) = (str(one["number"]) for one in brokers if one["addresses"]["http"] == address)
    with Traffic(entry, queue_on(entry, cluster.settle()[owner])) as traffic:
        traffic.await_progress()
        entry.run("cluster", "drain", number, "--wait")
        traffic.await_progress()
        entry.run("cluster", "drain", number, "--cancel")
        cluster.settle()
        assert owner.stop(signal.SIGTERM) == 0
        traffic.await_progress()
        cluster.start()
        traffic.audit()


def test_a_killed_broker_loses_its_exclusive_queues_and_unacked_messages_return(cluster):
    (survivor, victim), shards = cluster.nodes, cluster.settle()
    with channel_at(victim) as doomed, channel_at(survivor) as channel:
        lost = queue_on(survivor, shards[survivor], doomed, exclusive=True)
        kept = queue_on(survivor, shards[victim], channel, exclusive=True)
        shared = queue_on(survivor, shards[survivor])
        channel.confirm_delivery()
        for queue in (kept, shared):
            channel.basic_publish("", queue, "hello")
        assert doomed.basic_get(shared)[2] == b"hello"
        assert declare_status(survivor, lost) == 405
        victim.stop(signal.SIGKILL)
        eventually("the exclusive queue", lambda: declare_status(survivor, lost), 404)
        for queue in (kept, shared):
            eventually(queue, lambda queue=queue: channel.basic_get(queue)[2], b"hello")
