"""What transactions.py measures. Each function makes one run, on a new topic of a running broker."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import loads
from histograms import quantile_us
from instructions import InstructionCounter
from loads import Answer, JavaLoad, LoadError
from meter import Meter
from processes import cpu_seconds, thread_seconds
from replicated_loads import WORKLOADS
from rounds import Round
from systems import Server

PRODUCER_COUNTS = (1, 16)
PARTITIONS, RECORDS_IN_TRANSACTION, RECORD_BYTES = 16, 4, 100
COMMIT_EVERY_MS = 100
BATCHED = WORKLOADS["batched"]


def kafka_address(server: Server) -> str:
    return server.recipe.url if server.system.is_peer else f"{server.setup.host}:{server.ports[3]}"


def compiling_seconds(pid: int) -> float:
    """The CPU time of a Java virtual machine's compiler threads, which shows whether it is warm."""
    total = 0.0
    for thread, seconds in thread_seconds(pid).items():
        with contextlib.suppress(OSError):
            if "CompilerThre" in Path(f"/proc/{pid}/task/{thread}/comm").read_text():
                total += seconds
    return total


def metered(server: Server, unit: str, run: Callable[[], Answer]) -> tuple[Round, Answer]:
    """The rate of what the load's answer counts under `unit`, and what each costs the broker."""
    meter, counter = Meter(server.setup, server.pids()), InstructionCounter(server.pids())
    pid = server.processes[-1].pid
    compiled_s, used_s = compiling_seconds(pid), cpu_seconds(pid)
    with meter.sampling(), counter.counting():
        answer = run()
    if not answer[unit]:
        raise LoadError(f"nothing got through {server.system.label} in the time")
    window = answer["began_unix_s"], answer["duration_s"]
    rates, per_s = meter.rates(*window), answer[unit] / answer["duration_s"]
    figures = {"per_s": per_s, "cpu_us": rates["broker_cpu"] / per_s * 1e6}
    figures["load_busy"] = rates["load_busy"]
    if server.system.is_peer:
        # A compiler thread that ends takes its time with it, so the difference can be negative.
        compiled_s = max(0, compiling_seconds(pid) - compiled_s)
        figures["compiling"] = compiled_s / (cpu_seconds(pid) - used_s)
    if instructions_per_s := counter.rate(*window):
        figures["instructions"] = instructions_per_s / per_s
    return figures, answer


def commits(java: JavaLoad, server: Server, producers: int, seconds: float) -> Round:
    """Raises LoadError unless a read_committed consumer then finds exactly the committed records."""
    run = partial(
        java.do,
        "commits",
        url=kafka_address(server),
        partitions=PARTITIONS,
        producers=producers,
        records=RECORDS_IN_TRANSACTION,
        size=RECORD_BYTES,
        checksFlush=server.system.is_peer and server.system.is_synced,
        warmUpS=server.setup.warm_up_s,
        seconds=seconds,
    )
    figures, answer = metered(server, "commits", run)
    return figures | {
        "p50_us": quantile_us(answer["commit_histogram_ns"], 0.5),
        "p99_us": quantile_us(answer["commit_histogram_ns"], 0.99),
        "checked_records": answer["checked_records"],
    }


def stream(java: JavaLoad, server: Server, seconds: float, *, is_plain: bool) -> Round:
    """Batched 1 KiB messages from one Kafka producer, with or without transactions."""
    terms = {"url": kafka_address(server), "commitEveryMs": 0 if is_plain else COMMIT_EVERY_MS}
    run = partial(java.work, BATCHED, server.setup.warm_up_s, seconds, "stream", **terms)
    figures, answer = metered(server, "produced", run)
    if is_plain:
        return figures
    if "commit_interval_ms" not in answer:
        raise LoadError(f"{server.system.label} did not take two commits in the time")
    return figures | {"interval_ms": answer["commit_interval_ms"]}


def native(server: Server, seconds: float) -> Round:
    """The same messages through `geminga bench`, with a consumer, since reads check for aborts."""
    work = replace(BATCHED, subscriptions=1)
    run = partial(loads.bench, server, work, server.setup.warm_up_s, seconds)
    return metered(server, "consumed", run)[0]
