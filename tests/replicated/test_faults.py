"""One cluster under one load, through one fault after another. Each test ends with an audit of the whole history."""

import signal

import pytest
from harness import assert_takes_nothing, isolate

from clusters import wait_for


def test_the_load_passes_its_audit_without_a_fault(cluster, load):
    load.audit(cluster.nodes[0])


def test_a_killed_leader_is_replaced_and_catches_up(cluster, load):
    victim = cluster.status().leader("catalog")
    victim.stop(signal.SIGKILL)
    cluster.await_leaders(survivors := cluster.others(victim))
    load.await_acks()
    survivors[0].run("topics", "create", "made-meanwhile")
    cluster.start()
    assert "made-meanwhile" in victim.run("topics", "list", "public/default")
    load.audit(victim)


def test_all_brokers_are_killed_at_once(cluster, load):
    for node in cluster.nodes:
        node.send_signal(signal.SIGKILL)
    for node in cluster.nodes:
        node.stop(signal.SIGKILL)
    cluster.start()
    load.audit(cluster.nodes[1])


def test_a_paused_leader_overwrites_nothing_when_it_resumes(cluster, load):
    victim = cluster.status().leader(0)
    victim.send_signal(signal.SIGSTOP)
    cluster.await_leaders(others := cluster.others(victim))
    # The victim's clients still wait for it. Others take the offsets that it would give them.
    load.intrude(others[0])
    victim.send_signal(signal.SIGCONT)
    cluster.settle()
    load.audit(victim)


def test_the_clients_of_an_isolated_leader_move_to_the_majority(cluster, load):
    victim = cluster.status().leader("catalog")
    isolate(cluster, victim)
    cluster.await_leaders(others := cluster.others(victim))
    load.intrude(others[0])
    load.await_acks()
    cluster.network.heal()
    cluster.settle()
    load.audit(victim)


@pytest.mark.parametrize("lost", ["sent", "received"])
def test_a_leader_whose_packets_pass_in_one_direction_is_replaced(cluster, load, lost):
    victim = cluster.status().leader(1)
    for other in (others := cluster.others(victim)):
        ends = (victim, other) if lost == "sent" else (other, victim)
        cluster.network.drop(ends[0].host, ends[1].host)
    cluster.await_leaders(others)
    load.intrude(others[0])
    cluster.network.heal()
    cluster.settle()
    load.audit(victim)


@pytest.mark.parametrize("blocked", ["outgoing", "incoming"])
def test_service_goes_on_when_a_broker_has_connections_in_one_direction(cluster, load, blocked):
    victim = cluster.status().leader(2)
    for other in cluster.others(victim):
        source, target = (victim, other) if blocked == "outgoing" else (other, victim)
        cluster.network.drop(source.host, target.host, target.peer_port)
    # The cut lasts through several election timeouts.
    load.await_sends(10)
    load.await_acks()
    cluster.network.heal()
    cluster.settle()
    load.audit(victim)


def test_service_goes_on_when_only_a_bridge_reaches_both_other_brokers(cluster, load):
    left = cluster.status().leader("catalog")
    bridge, right = cluster.others(left)
    cluster.network.separate([left.host], [right.host])
    load.await_sends(10)
    load.await_acks()
    load.intrude(bridge)
    cluster.network.heal()
    cluster.settle()
    load.audit(right)


def test_nothing_is_acked_without_a_majority_and_service_resumes_unaided(cluster, load):
    cluster.nodes[0].run("produce", "needs-a-majority", lines=["before"])
    for node in cluster.nodes:
        isolate(cluster, node)
    sent_counts = [len(traffic.history.sent) for traffic in load.traffics]
    for node in cluster.nodes:
        assert_takes_nothing(node, "needs-a-majority")
    for traffic, count in zip(load.traffics, sent_counts, strict=True):
        later = set(traffic.history.sent[count:])
        assert later and not later & {message.payload for message in list(traffic.history.acked)}
    cluster.network.heal()
    # The audit fails if a stock client has been given an error that it does not retry.
    load.audit(cluster.nodes[0])


def test_a_survivor_reports_that_it_serves_nothing_until_a_second_broker_returns(cluster, load):
    survivor, second, third = cluster.nodes
    second.stop(signal.SIGKILL)
    third.stop(signal.SIGKILL)
    wait_for(
        "every shard to be reported as unserved",
        lambda: cluster.status(survivor).answer,
        lambda status: len(status["unserved"]) == status["shards"] and not status["isSettled"],
    )
    second.start()
    load.await_acks()
    cluster.start()
    load.audit(third)


def test_brokers_hand_over_and_restart_in_turn(cluster, load):
    numbers = cluster.status().by_number
    for node in cluster.nodes:
        assert node.stop(signal.SIGTERM) == 0
        cluster.await_leaders(cluster.others(node))
        load.await_acks()
        cluster.start()
    assert cluster.status().by_number == numbers
    load.audit(cluster.nodes[-1])
