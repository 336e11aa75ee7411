"""AMQP clients stay connected to a broker while their queue's leader changes."""

import signal

import pytest
from amqp_load import Traffic, channel_at, declare_status, queue_on
from harness import eventually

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
    with channel_at(victim) as doomed, channel_at(survivor) as channel:
        lost = queue_on(survivor, led_by(cluster, survivor), doomed, exclusive=True)
        kept = queue_on(survivor, led_by(cluster, victim), channel, exclusive=True)
        shared = queue_on(survivor, led_by(cluster, survivor))
        channel.confirm_delivery()
        for queue in (kept, shared):
            channel.basic_publish("", queue, "hello")
        assert doomed.basic_get(shared)[2] == b"hello"
        assert declare_status(survivor, lost) == 405
        victim.stop(signal.SIGKILL)
        eventually("the exclusive queue", lambda: declare_status(survivor, lost), 404)
        for queue in (kept, shared):
            eventually(queue, lambda queue=queue: channel.basic_get(queue)[2], b"hello")
