"""The loads of scaling.py that show what many cores would cost: forwarding, idling, commits and reconnects."""

import itertools
import os
import selectors
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import bystander
import native
import wires
from processes import HOST, cpu_seconds, thread_seconds
from rounds import Round
from state_loads import commit_request, read_commit_codes
from trial import PATIENCE_S, Trial

MANY_SHARDS = 64
MIN_CONNECTIONS = 8
# The default of Kafka's producers.
SENDS_IN_FLIGHT = 5
GROUPS = 32
RECONNECTS = 10_000
IDLE_CONSUMERS, IDLE_PARTITIONS = 20, 10_000


@contextmanager
def busiest_thread(trial: Trial, figures: Round, name: str) -> Iterator[None]:
    """Adds the largest share that one thread has of the broker's CPU time during the block."""
    before = thread_seconds(trial.pid)
    yield
    used = [now - before.get(thread, 0) for thread, now in thread_seconds(trial.pid).items()]
    figures[f"{name}_busiest_thread"] = max(used) / sum(used)


def cpu_us_each(
    trial: Trial, requests: dict[socket.socket, bytes], depth: int, read: Callable[..., object]
) -> tuple[float, float]:
    """Repeats each peer's request. Returns the CPU for a request, and the share that was forwarded."""
    forwarded, before = trial.counted("forwardedRequests"), cpu_seconds(trial.pid)
    count, ends = 0, time.monotonic() + trial.seconds(1.5)
    while time.monotonic() < ends:
        for peer, request in requests.items():
            peer.sendall(request * depth)
        for peer in [*requests] * depth:
            read(peer)
        count += depth * len(requests)
    cpu_us = (cpu_seconds(trial.pid) - before) / count * 1e6
    return cpu_us, (trial.counted("forwardedRequests") - forwarded) / count


def forwarding(trial: Trial, shards: int) -> Round:
    """Kafka's connections move to the core of their first request. Each then asks its own or the next core."""
    trial.start(max(1024, 64 * shards), "--segment-size", "16M", cores=shards)
    trial.create_topic("t", shards)
    placed = wires.native_partitions(native.Connection(trial).peer, "t")
    if len({shard for _, shard in placed}) != shards:
        raise RuntimeError("the topic does not have a partition on every shard")
    homes = {
        trial.connect("kafka"): number % shards for number in range(max(MIN_CONNECTIONS, shards))
    }
    for peer, home in homes.items():
        peer.sendall(wires.kafka_fetch("t", 1, 0, first=home))
        wires.read_kafka(peer)
    time.sleep(trial.seconds(2))
    before, began = cpu_seconds(trial.pid), time.monotonic()
    time.sleep(trial.seconds(3))
    idle = (cpu_seconds(trial.pid) - before) / (time.monotonic() - began)
    figures, batch = {f"idle_{shards}": idle}, wires.kafka_batch(os.urandom(1024))
    # The fetches come first, while the partitions are empty, so that they cost nothing but the request.
    kinds: dict[str, tuple[Callable[[int], bytes], int, Callable[..., object]]] = {
        "fetch": (lambda index: wires.kafka_fetch("t", 1, 0, first=index), 1, wires.read_kafka),
        "send": (
            lambda index: wires.kafka_produce("t", batch, first=index),
            SENDS_IN_FLIGHT,
            wires.read_kafka_receipt,
        ),
    }
    for kind, (request, depth, read) in kinds.items():
        # In this order a drift cancels.
        for hops in (0, 1, 1, 0):
            requests = {peer: request((home + hops) % shards) for peer, home in homes.items()}
            cpu_us, forwarded = cpu_us_each(trial, requests, depth, read)
            if (forwarded > 0.1) != bool(hops):
                raise RuntimeError(
                    f"{forwarded:.0%} of the requests over {hops} hops were forwarded"
                )
            name = f"{kind}_{shards}_{'forwarded' if hops else 'local'}_us"
            figures[name] = figures.get(name, 0) + cpu_us / 2
    return figures


def offset_commits(trial: Trial) -> Round:
    """Each group has a connection, and commits one partition's next offset as soon as it is answered."""
    trial.start(1024)
    trial.create_topic("t")
    writer, batch = native.Connection(trial), native.Batch.of([native.message(b"x")] * 10_000)
    writer.store([(writer.open_producer(writer.partitions("t")[0]), batch)] * 10)
    peers, figures = [trial.connect("kafka") for _ in range(GROUPS)], dict[str, float]()
    offsets = itertools.count(1)

    def commit_all() -> None:
        offset = next(offsets)
        for group, peer in enumerate(peers):
            peer.sendall(commit_request(f"group-{group}", 1, offset=offset))
        for peer in peers:
            if not (codes := read_commit_codes(peer, 1))[0]:
                raise RuntimeError(f"a commit was refused with Kafka's code {min(codes)}")

    commit_all()
    with busiest_thread(trial, figures, "commits"):
        count, before, began = 0, cpu_seconds(trial.pid), time.monotonic()
        while time.monotonic() < began + trial.seconds(4):
            commit_all()
            count += GROUPS
        figures["commits_per_s"] = count / (time.monotonic() - began)
        figures["commits_cpu_us"] = (cpu_seconds(trial.pid) - before) / count * 1e6
    return figures


def connect_at_once(trial: Trial, count: int, stack: ExitStack) -> None:
    """Starts every connection without waiting for any, and returns when all are welcomed."""
    hello, waiting = wires.native_hello(), stack.enter_context(selectors.DefaultSelector())
    for _ in range(count):
        peer = stack.enter_context(socket.socket())
        peer.setblocking(False)
        peer.connect_ex((HOST, trial.ports["native"]))
        waiting.register(peer, selectors.EVENT_WRITE, peer)
    while waiting.get_map():
        if not (ready := waiting.select(PATIENCE_S)):
            raise RuntimeError(f"{len(waiting.get_map()):,} connections were never welcomed")
        for key, events in ready:
            if events & selectors.EVENT_WRITE:
                key.data.sendall(hello)
                waiting.modify(key.data, selectors.EVENT_READ, key.data)
            elif wires.read_native(key.data)[0] == wires.WELCOME:
                waiting.unregister(key.data)
            else:
                raise RuntimeError("a connection was refused")


def reconnect_storm(trial: Trial) -> Round:
    """All clients lose their connections together, and all connect again at once."""
    trial.start(1024)
    trial.create_topic(bystander.TOPIC)
    count, figures = trial.scaled(RECONNECTS), dict[str, float]()
    with ExitStack() as connections:
        connect_at_once(trial, count, connections)
        with bystander.timed(trial, figures, "storm"), busiest_thread(trial, figures, "storm"):
            before, began = cpu_seconds(trial.pid), time.monotonic()
            connections.close()
            connect_at_once(trial, count, connections)
            figures["storm_s"] = time.monotonic() - began
            figures["storm_cpu_us"] = (cpu_seconds(trial.pid) - before) / count * 1e6
    return figures


def idle_consumers(trial: Trial) -> Round:
    """Each consumer has a fetch session of all the partitions, which stay empty."""
    partitions = trial.scaled(IDLE_PARTITIONS)
    trial.start(1024, cores=1)
    trial.create_topic("t", partitions)
    sessions, epochs = {trial.connect("kafka"): 0 for _ in range(IDLE_CONSUMERS)}, itertools.count()

    def fetch() -> None:
        epoch = next(epochs)
        for peer, session in sessions.items():
            peer.sendall(wires.kafka_session_fetch("t", partitions, session, epoch))
            if not epoch:
                sessions[peer] = int.from_bytes(wires.read_kafka(peer)[6:10])
        for peer, session in sessions.items():
            if not session or (epoch and int.from_bytes(wires.read_kafka(peer)[4:10]) != session):
                raise RuntimeError("a consumer has no fetch session")

    fetch()
    fetch()
    before, began = cpu_seconds(trial.pid), time.monotonic()
    while time.monotonic() < began + trial.seconds(5):
        fetch()
    return {"idle_consumers": (cpu_seconds(trial.pid) - before) / (time.monotonic() - began)}
