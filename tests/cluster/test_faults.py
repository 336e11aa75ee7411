"""One cluster under one load, through one fault after another. Each test ends with an audit of the whole history."""

import itertools
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import SHARDS

import load as loads
import services
from clusters import CommandError


@pytest.fixture(scope="module")
def cluster(new_cluster):
    # Segments are small, so that logs are sealed, checkpointed and reclaimed meanwhile.
    with new_cluster("faults", 3, "--segment-size=1M", has_links=True) as running:
        yield running


@pytest.fixture(scope="module")
def running_load(cluster):
    with loads.running(cluster.nodes) as running:
        yield running


@pytest.fixture
def load(cluster, running_load):
    """Whatever a test leaves broken is mended, so that its failure is not the next one's too."""
    running_load.await_acks()
    yield running_load
    for link in cluster.links():
        link.restore()
    if cluster.etcd.pid is None:
        cluster.etcd.start()
    for node in cluster.nodes:
        if node.pid is not None:
            node.check_alive()
            node.send_signal(signal.SIGCONT)
    cluster.start()


def test_the_load_passes_its_audit_without_a_fault(cluster, load):
    load.audit(cluster.nodes[0])


def test_a_killed_broker_is_replaced_and_comes_back_without_its_disk(cluster, load):
    victim = cluster.nodes[0]
    victim.kill_and_wipe()
    cluster.settle(without=victim)
    load.await_acks()
    cluster.start()
    load.audit(victim)


def test_a_broker_that_restarts_does_not_stand_beside_its_last_process(cluster, load):
    victim = cluster.nodes[1]
    victim.kill_and_wipe()
    services.start(victim)
    assert len(victim.admin("cluster")["brokers"]) == len(cluster.nodes)
    cluster.settle()
    load.audit(victim)


def test_a_broker_that_is_paused_past_its_lease_overwrites_nothing(cluster, load):
    other, victim, _ = cluster.nodes
    victim.send_signal(signal.SIGSTOP)
    cluster.settle(without=victim)
    # Its clients still wait for it. Others take the offsets that it would give them.
    load.intrude(other)
    victim.send_signal(signal.SIGCONT)
    cluster.settle()
    load.audit(victim)


@pytest.mark.parametrize("service", ["etcd", "store"])
def test_a_broker_that_is_cut_off_gives_way_and_rejoins(cluster, load, service):
    other, _, victim = cluster.nodes
    link = {"etcd": cluster.etcd_links, "store": cluster.store_links}[service][victim]
    link.cut()
    cluster.settle(without=victim)
    load.intrude(other)
    load.await_acks()
    # What it had sent arrives now, long after its shards have gone.
    link.restore()
    cluster.settle()
    load.audit(victim)


def test_writes_whose_answers_are_lost_are_stored_once(cluster, load):
    victim = cluster.nodes[1]
    for link in (cluster.etcd_links[victim], cluster.store_links[victim]):
        link.cut_answers()
        load.await_sends(3)
        link.sever()
        link.restore()
        load.await_acks()
    cluster.settle()
    load.audit(victim)


def test_nothing_is_acked_without_etcd_and_all_goes_on_after_its_restart(cluster, load):
    first = cluster.nodes[0]
    first.run("produce", "needs-etcd", lines=["before"])
    cluster.etcd.stop(signal.SIGKILL)
    with pytest.raises(CommandError):
        first.run("produce", "needs-etcd", "--timeout=1s", lines=["meanwhile"])
    cluster.etcd.start()
    load.await_acks()
    cluster.settle()
    load.audit(first)


def test_a_lookup_names_a_broker_all_through_a_handover(cluster, load):
    first, _, leaving = cluster.nodes
    path = "/lookup/v2/topic/persistent/public/default/through-pulsar-partition-"
    with ThreadPoolExecutor() as pool:
        stopped = pool.submit(leaving.stop, signal.SIGTERM)
        for partition in itertools.cycle(range(SHARDS)):
            assert b"pulsar://" in services.ask(first.http_port, "GET", f"{path}{partition}")
            if stopped.done() and not first.admin("cluster")["unserved"]:
                break
    assert stopped.result() == 0


def test_brokers_hand_over_and_restart_in_turn(cluster, load):
    for node in cluster.nodes:
        assert node.stop(signal.SIGTERM) == 0
        shares = cluster.settle(without=node)
        assert sum(map(len, shares.values())) == SHARDS
        cluster.start()
        load.await_acks()
    load.audit(cluster.nodes[-1])
