"""Random faults, one on top of another, under stock clients. GEMINGA_SEED repeats a run's choice of faults."""

import os
import random
import signal

import pytest
from harness import isolate

import load as loads

ROUNDS = 20


def kill(cluster, victim, _):
    victim.stop(signal.SIGKILL)


def shut_down(cluster, victim, _):
    assert victim.stop(signal.SIGTERM) == 0


def pause(cluster, victim, _):
    victim.send_signal(signal.SIGSTOP)


def cut_off(cluster, victim, _):
    isolate(cluster, victim)


def cut_one_link(cluster, victim, other):
    cluster.network.separate([victim.host], [other.host])


def cut_one_way(cluster, victim, other):
    cluster.network.drop(victim.host, other.host)


def wipe(cluster, victim, _):
    victim.kill_and_wipe()


FAULTS = [kill, shut_down, pause, cut_off, cut_one_link, cut_one_way]


@pytest.mark.long
@pytest.mark.parametrize("brokers", [3, 5])
def test_the_history_survives_random_faults(unfounded, brokers):
    cluster, seed = unfounded, int(os.environ.get("GEMINGA_SEED", random.getrandbits(32)))
    print(f"GEMINGA_SEED={seed}")
    choices = random.Random(seed)
    cluster.found(brokers)
    with loads.running(list(cluster.nodes)) as load:
        for _ in range(ROUNDS):
            # At most one disk is lost in a round, since two may hold the only copies of a message.
            faults = [choices.choice([*FAULTS, wipe]), choices.choice(FAULTS)]
            for fault, victim in zip(faults, choices.sample(cluster.nodes, 2), strict=True):
                other = choices.choice(cluster.others(victim))
                print(fault.__name__, victim, other)
                fault(cluster, victim, other)
                load.await_sends(choices.randrange(1, 10))
            cluster.network.heal()
            for node in cluster.nodes:
                if node.pid is not None:
                    node.send_signal(signal.SIGCONT)
            cluster.start()
            load.await_acks()
        load.audit(cluster.nodes[0])
