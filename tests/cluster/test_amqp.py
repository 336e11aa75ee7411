"""AMQP clients stay connected to a broker while their queue moves between the others."""

import signal

import pytest
from amqp_load import Traffic, check_loss_of, queue_on
from harness import HOST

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
    check_loss_of(victim, survivor, lambda node: shards[node])
