"""AMQP clients stay connected to a broker while their queue's leader changes."""

import signal

import pytest
from amqp_load import Traffic, check_loss_of, queue_on

from clusters import wait_for

pytestmark = pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated")


def led_by(cluster, node):
    """Waits until the broker leads some shards, and returns them."""
    return wait_for(f"{node} to lead", lambda: cluster.status().brokers[node]["shards"])


def test_confirmed_messages_arrive_once_through_a_kill_of_the_leader(cluster):
    entry, victim, _ = cluster.nodes
    with Traffic(entry, queue_on(entry, led_by(cluster, victim))) as traffic:
        traffic.await_progress()
        victim.stop(signal.SIGKILL)
        traffic.await_progress()
        cluster.start()
        traffic.audit()


def test_confirmed_messages_arrive_once_through_a_drain_and_a_rolling_restart(cluster):
    entry, leader, _ = cluster.nodes
    number = str(cluster.status().number(leader))
    with Traffic(entry, queue_on(entry, led_by(cluster, leader))) as traffic:
        traffic.await_progress()
        entry.run("cluster", "drain", number, "--wait")
        traffic.await_progress()
        entry.run("cluster", "drain", number, "--cancel")
        for node in cluster.others(entry):
            assert node.stop(signal.SIGTERM) == 0
            traffic.await_progress()
            cluster.start()
        traffic.audit()


def test_a_killed_broker_loses_its_exclusive_queues_and_unacked_messages_return(cluster):
    survivor, _, victim = cluster.nodes
    check_loss_of(victim, survivor, lambda node: led_by(cluster, node))
