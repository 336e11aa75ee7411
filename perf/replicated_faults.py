"""What a producer feels when one of Geminga's three brokers is killed, paused or restarted.

`geminga bench` sends on a fixed schedule and times each message from when it was due. The longest such time is
therefore the longest stall of any partition, with all that the client takes to find the new leader.
"""

import math
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import loads
import native
import replica_sets
import wires
from histograms import quantile_us
from loads import Answer, LoadError
from replica_sets import ReplicaSet
from rounds import Round, Setup
from systems import GEMINGA, Server
from trial import Trial
from workload import KIB, Workload

# Every shard has some of the partitions, and each partition is sent a message every 6 ms.
SPREAD = Workload("paced", KIB, 12, 128, 64 * KIB, rate=2000)
ONE_PARTITION = Workload("paced", KIB, 1, 128, 64 * KIB, rate=2000)
# How long the load has to create its topic and connect, before the fault.
LEAD_S = 1.5
KILL_WINDOW_S, RESTART_WINDOW_S, MAX_WINDOW_S = 4, 5, 40
TOPICS, TOPICS_AT_ONCE, TOPIC_ATTEMPTS = 100_000, 500, 10


def during(via: Server, work: Workload, seconds: float, act: Callable[[], None]) -> Answer | None:
    """Acts while the load runs. Returns None unless the measurement has covered the whole act."""
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(loads.bench, via, work, LEAD_S / 3, seconds)
        time.sleep(LEAD_S)
        began = time.time()
        act()
        ended = time.time()
        answer = running.result()
    is_covered = answer["began_unix_s"] <= began and ended <= answer["began_unix_s"] + seconds
    return answer if is_covered else None


def stall_s(cluster: ReplicaSet, victim: Server, how: signal.Signals) -> float:
    """A kill is measured until the receipts resume. A restart also covers the leaders' return."""
    via = next(server for server in cluster.servers if server is not victim)

    def bring_back() -> None:
        victim.start()
        cluster.settle()

    def act() -> None:
        if all(one is not victim or shard == "catalog" for shard, one in cluster.leaders().items()):
            raise LoadError("the broker that was to be stopped leads no shard")
        victim.stop(how)
        if how == signal.SIGTERM:
            bring_back()

    seconds = RESTART_WINDOW_S if how == signal.SIGTERM else KILL_WINDOW_S
    while seconds <= MAX_WINDOW_S:
        answer = during(via, SPREAD, seconds, act)
        if how == signal.SIGKILL:
            bring_back()
        if answer:
            longest_s = quantile_us(answer["ack_histogram_ns"], 1) / 1e6
            return math.inf if answer["unsent"] else longest_s
        seconds *= 2
    raise LoadError(f"the load did not cover the fault in {MAX_WINDOW_S} s")


def kills(cluster: ReplicaSet, name: str) -> list[Round]:
    """Kills each broker in turn, or in a quick run only the first."""
    victims = cluster.servers[:1] if cluster.setup.is_quick else cluster.servers
    return [{name: stall_s(cluster, victim, signal.SIGKILL)} for victim in victims]


def failover(setup: Setup) -> list[Round]:
    with replica_sets.running(GEMINGA, setup) as cluster:
        return kills(cluster, "failover_s")


def use_topics(cluster: ReplicaSet, numbers: range) -> None:
    """Creates topics, and gives each a subscription and a message. Requests are pipelined."""
    with ExitStack() as stack:
        connections = {
            server: native.Connection(
                Trial("", cluster.setup.directory, stack, ports={"native": server.ports[0]})
            )
            for server in cluster.servers
        }
        peer = connections[cluster.servers[0]].peer
        for number in numbers:
            peer.sendall(wires.native_frame(1, wires.LOOKUP, f"topic-{number}", 1))
        partitions = [wires.read_native_partitions(peer)[0] for _ in numbers]
        leaders, batch = cluster.leaders(), native.Batch.of([native.message(bytes(100))])
        for server, connection in connections.items():
            led = [partition for partition, shard in partitions if leaders[shard] is server]
            for partition in led:
                handle = next(connection.handles)
                fields = (partition, "s", native.EXCLUSIVE, 0, "c")
                connection.write(handle, native.SUBSCRIBE, *fields, request=handle)
            for _ in led:
                connection.expect(native.OPENED)
            connection.store([(handle, batch) for handle in connection.open_producers(led)])


def failover_with_topics(setup: Setup) -> list[Round]:
    with replica_sets.running(GEMINGA, setup) as cluster:
        for first in range(0, TOPICS, TOPICS_AT_ONCE):
            for attempts_left in reversed(range(TOPIC_ATTEMPTS)):
                try:
                    use_topics(cluster, range(first, first + TOPICS_AT_ONCE))
                    break
                except (ConnectionError, RuntimeError):
                    # A leader may have moved, or may not have heard of the topics yet.
                    if not attempts_left:
                        raise
                    time.sleep(0.2)
        cluster.settle()
        return kills(cluster, "topics_failover_s")


def rolling_restart(setup: Setup) -> list[Round]:
    with replica_sets.running(GEMINGA, setup) as cluster:
        stalls_s = [stall_s(cluster, victim, signal.SIGTERM) for victim in cluster.servers]
        return [{"restart_stall_s": max(stalls_s)}]


def stopped_follower_round(cluster: ReplicaSet) -> Round:
    setup, leaders = cluster.setup, cluster.leaders()
    follower = next(one for one in cluster.servers if one not in leaders.values()).processes[-1]
    before = loads.bench(leaders[0], ONE_PARTITION, LEAD_S, setup.seconds)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(loads.bench, leaders[0], ONE_PARTITION, LEAD_S, setup.seconds)
        # The follower is stopped late in the warm-up, and stays so until after the measurement.
        time.sleep(0.8 * LEAD_S)
        follower.send_signal(signal.SIGSTOP)
        time.sleep(setup.seconds + LEAD_S)
        resumed = time.time()
        follower.send_signal(signal.SIGCONT)
        after = running.result()
    if after["began_unix_s"] + setup.seconds > resumed:
        raise LoadError("the load began too late to be measured while the follower was stopped")
    cluster.settle()
    stopped_us = math.inf if after["unsent"] else quantile_us(after["ack_histogram_ns"], 0.99)
    return {"p99_us": quantile_us(before["ack_histogram_ns"], 0.99), "stopped_p99_us": stopped_us}


def stopped_follower(setup: Setup) -> list[Round]:
    """With one shard, there is always a broker that leads neither that shard nor the catalog."""
    with replica_sets.running(GEMINGA, setup, "--shards=1") as cluster:
        return [stopped_follower_round(cluster) for _ in range(1 if setup.is_quick else 3)]
