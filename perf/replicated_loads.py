"""What replicated.py measures while nothing fails: rates, latency, CPU time, writes, and their limits."""

import contextlib
import statistics
import time
from dataclasses import replace
from functools import partial

import limits
import loads
import replica_sets
import schedule
from histograms import quantile_us
from meter import Meter
from processes import cpu_seconds, disk_bytes
from rounds import Round, Setup, alternating, labelled
from schedule import Load
from systems import GEMINGA, Server, System
from workload import KIB, Workload

WORKLOADS = {
    "batched": Workload("peak", KIB, 16, 128, 16 * KIB),
    "lone": Workload("lone", KIB, 1, 1, 1),
}
# Before a peer is measured, the Java load compiles its hot paths for the length of a run. Kafka's three
# virtual machines compile theirs on CPUs that are already busy, and get the length of so many runs.
KAFKA_WARM_UP_RUNS = 6
IDLE_SHARDS = 48
SINGLE_PAIRS = 12


class ReplicaMeter(Meter):
    """Also samples how many bytes each server has written to files."""

    def __init__(self, setup: Setup, servers: list[Server]) -> None:
        self.families = [server.pids() for server in servers]
        self.written = {pid: 0 for pids in self.families for pid in pids}
        super().__init__(setup, list(self.written))

    def sample(self) -> None:
        super().sample()
        for pid in self.written:
            with contextlib.suppress(OSError):
                self.written[pid] = disk_bytes(pid, "write_bytes")
        for index, pids in enumerate(self.families):
            self.samples[-1][1][f"written_{index}"] = sum(self.written[pid] for pid in pids)


def measure(row: str, load: Load, meter: ReplicaMeter) -> Round:
    work = WORKLOADS[row]
    meter.await_quiet()
    with meter.sampling():
        answer = load(work, meter.setup.warm_up_s, meter.setup.seconds)
    if not answer["produced"]:
        raise loads.LoadError("no message got through in the time")
    if work.is_latency:
        return {"ack_us": quantile_us(answer["ack_histogram_ns"], 0.5)}
    rates = meter.rates(answer["began_unix_s"], answer["duration_s"])
    per_s = answer["produced"] / answer["duration_s"]
    written = max(rates[f"written_{index}"] for index in range(len(meter.families)))
    return {
        "bytes_per_s": per_s * work.size,
        "cpu_us": rates["broker_cpu"] / per_s * 1e6,
        "written": written / (per_s * work.size),
    }


def steady(system: System, setup: Setup, rows: list[str]) -> Round:
    """Runs some of WORKLOADS on a new cluster. The figures' names start with the system's label."""
    with replica_sets.running(system, setup) as cluster, contextlib.ExitStack() as stack:
        load: Load = partial(loads.bench, cluster.servers[0])
        if system.is_peer:
            java = stack.enter_context(loads.java_load(setup))
            java.connect(*cluster.servers)
            load = java.work
        figures: Round = {}
        # Latency comes first, so that it is not timed while the disk takes the peak's data.
        for row in sorted(rows, key=lambda row: WORKLOADS[row].is_peak):
            if system.is_peer:
                runs = KAFKA_WARM_UP_RUNS if system.product == "kafka" else 1
                load(WORKLOADS[row], 0, runs * setup.seconds)
            figures |= measure(row, load, ReplicaMeter(setup, cluster.servers))
        return labelled(system.label, figures)


def machine_limits(setup: Setup, rows: list[str]) -> Round:
    figures: Round = {}
    members = replica_sets.member_setups(setup)
    if "lone" in rows:
        figures["write_us"] = limits.slower_synced_write_us(members[0])
        figures["trip_us"] = limits.round_trip_us(members[0])
        figures["yardstick_us"] = figures["write_us"] + 2 * figures["trip_us"]
    if "batched" in rows:
        figures["fio"] = limits.concurrent_write_rate(members)
    return figures


def idle(setup: Setup) -> Round:
    """The share of a CPU that the busiest broker uses."""
    with replica_sets.running(GEMINGA, setup, f"--shards={IDLE_SHARDS}") as cluster:
        pids = [server.processes[-1].pid for server in cluster.servers]
        time.sleep(2 * setup.warm_up_s)
        began, before = time.monotonic(), list(map(cpu_seconds, pids))
        time.sleep(setup.seconds)
        used_s = max(cpu_seconds(pid) - was for pid, was in zip(pids, before, strict=True))
        return {"idle_percent": used_s / (time.monotonic() - began) * 100}


def single_broker(setup: Setup, baseline: str) -> Round:
    """One start differs from the next by far more than the target allows, so there are many short runs."""
    setup = replace(setup, broker_cpus=setup.broker_cpus[:1], seconds=min(setup.seconds, 2))
    runs: dict[str, list[Round]] = {"baseline": [], "single": []}
    for is_baseline in alternating(2 if setup.is_quick else SINGLE_PAIRS):
        with schedule.running_build(setup, baseline if is_baseline else setup.binary) as server:
            load, meter = partial(loads.bench, server), ReplicaMeter(setup, [server])
            figures = measure("lone", load, meter) | measure("batched", load, meter)
            runs["baseline" if is_baseline else "single"].append(figures)
    return {
        f"{label}: {name}": statistics.median(one[name] for one in found)
        for label, found in runs.items()
        for name in found[0]
    }
