"""Runs workloads on systems. A round gives each system a turn, with a new broker on a new directory."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import bare_loop
import iggy
import loads
from install import Absent
from limits import PACED_WRITES_PER_S, Limits
from meter import Meter
from processes import remove
from results import Results, Run, median, rate
from rounds import Setup
from systems import GEMINGA, Server, System
from workload import KIB, STANDARD, Workload

# The Java virtual machines of broker and load compile their hot paths in these, which do not count.
JIT_WARM_UP = [
    Workload("warm-up", KIB, 16, 128, 16 * KIB, subscriptions=1),
    Workload("warm-up", KIB, 1, 1, 16, subscriptions=1),
]
JIT_WARM_UP_S = 12
# What may be busy. The CPUs of a load on another host are not seen.
SIDES = ("broker", "load", "disk")
HALF_PEAK = "half the best peer's peak"
# The clients that are not the Java load's.
BENCHES = {"native": loads.bench, "iggy": iggy.bench, "bare_loop": bare_loop.bench}

Load = Callable[[Workload, float, float], loads.Answer]


def say(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)


@contextmanager
def prepared(system: System, setup: Setup) -> Iterator[Server]:
    """A server that has yet to start. Its processes and its data go at the end."""
    try:
        server = Server(system, setup)
        with server.stack:
            yield server
    finally:
        remove(setup.data)


@contextmanager
def running_build(setup: Setup, binary: str) -> Iterator[Server]:
    """A new broker of the given build. Every build gets its load from the `geminga bench` of `setup`."""
    with prepared(GEMINGA, replace(setup, binary=binary)) as server:
        server.start()
        server.setup = setup
        yield server


@contextmanager
def driven(system: System, setup: Setup) -> Iterator[tuple[Server, Load]]:
    with prepared(system, setup) as server, ExitStack() as stack:
        server.start()
        if bench := BENCHES.get(system.client):
            yield server, partial(bench, server)
            return
        load = stack.enter_context(loads.java_load(setup))
        load.connect(server)
        for work in JIT_WARM_UP:
            load.work(work, 0, setup.seconds if setup.is_quick else JIT_WARM_UP_S)
        yield server, load.work


def limits_for(work: Workload, *, has_targets: bool) -> tuple[str, ...]:
    """Only Geminga's own runs are held against more than fio."""
    if work.is_peak:
        return ("fio", "best_fio") if has_targets and work.label == STANDARD else ("fio",)
    if not has_targets or work.backlog:
        return ()
    if work.is_latency:
        paced = ("paced_write_us",) if work.rate == PACED_WRITES_PER_S else ()
        return paced if work.rate else ("write_us", "trip_us")
    return ("sender_ns",) if work.subscriptions > 1 else ()


def is_paired(system: System, work: Workload) -> bool:
    """Whether a target rests on this row of this system's alone, with no limit to go by.

    A shared host can change its speed within minutes, so Geminga runs such a row again straight after it.
    """
    if not system.is_peer:
        return system.shards_per_cpu > 1 and work.is_peak
    return work.in_flight_messages == 1 if system.is_synced else work.is_peak


def measure(run: Run, work: Workload, load: Load, meter: Meter) -> Run:
    with meter.sampling():
        answer = load(work, meter.setup.warm_up_s, meter.setup.seconds)
    began = answer["began_unix_s"] - meter.setup.load_clock_offset_s
    rates = meter.rates(began, answer["duration_s"])
    counts_consumers = work.subscriptions > 0 and not work.is_latency
    per_s = answer["consumed" if counts_consumers else "produced"] / answer["duration_s"]
    if per_s == 0 or not answer["e2e_histogram_ns" if work.subscriptions else "ack_histogram_ns"]:
        raise loads.LoadError("no message got through in the time")
    return replace(
        run,
        messages_per_s=per_s,
        bytes_per_s=per_s * work.size,
        cpu_us=rates["broker_cpu"] / per_s * 1e6,
        busy={side: rates[name] for side in SIDES if (name := f"{side}_busy") in rates},
        stolen_ms=rates["stolen"] * answer["duration_s"] * 1000,
        is_rate_kept=answer["unsent"] == 0
        and answer["produced"] >= 0.95 * work.rate * answer["duration_s"],
        ack=answer["ack_histogram_ns"],
        e2e=answer["e2e_histogram_ns"] if work.is_latency else [],
    )


class Schedule:
    """What `results` has already is not measured again, so a run that was cut short can go on."""

    def __init__(self, setup: Setup, results: Results, out: Path) -> None:
        self.setup, self.results, self.out = setup, results, out
        self.limits = Limits(setup, results.limits)

    def run(self, systems: list[System], workloads: list[Workload], rounds: int) -> None:
        self.results.workloads |= {work.label: work for work in workloads}
        for number in range(rounds):
            has_peak = any(work.is_peak for work in workloads)
            if has_peak and len(self.results.limits.get("ceiling", [])) <= number:
                self.limits.fresh("ceiling")
            for place, system in enumerate(systems):
                due = [
                    work
                    for work in workloads
                    if system.takes(work)
                    and all(
                        run.round != number
                        for run in self.results.attempts(system.label, work.label)
                    )
                ]
                if due:
                    turn = f"round {number + 1} of {rounds}, {place + 1} of {len(systems)}"
                    say(f"{time.strftime('%H:%M')} {turn}: {system.label}")
                    self.take_turn(system, due, number, pairs=GEMINGA in systems)

    def take_turn(self, system: System, due: list[Workload], number: int, *, pairs: bool) -> None:
        known = {"is_peer": system.is_peer, "is_synced": system.is_synced}
        self.results.systems.setdefault(system.label, known | {"absent": "it was cut short"})
        while due:
            try:
                with driven(system, self.setup) as (server, load):
                    self.results.systems[system.label] = known | {"config": server.describe()}
                    meter = Meter(self.setup, server.pids())
                    while due:
                        work = due.pop(0)
                        if not self.try_one(
                            Run(system.label, work.label, number), work, load, meter
                        ):
                            # What it has left behind would count against the next, so that gets a new broker.
                            break
                        if pairs and is_paired(system, work):
                            meter.await_quiet()
                            self.run_beside(system, work, number)
            except (Absent, RuntimeError, loads.LoadError) as error:
                say(f"  not run: {error}")
                self.results.systems[system.label]["absent"] = str(error).partition("\n")[0]
                return

    def run_beside(self, peer: System, work: Workload, number: int) -> None:
        """The peer stays up and idle. This broker is gone before the peer's next row."""
        setup = replace(self.setup, directory=self.setup.directory / "beside")
        setup.directory.mkdir(exist_ok=True)
        with driven(GEMINGA, setup) as (server, load):
            run = Run(GEMINGA.label, work.label, number, beside=peer.label)
            self.try_one(run, work, load, Meter(setup, server.pids()))

    def try_one(self, run: Run, work: Workload, load: Load, meter: Meter) -> bool:
        say(f"  {'  Geminga beside it' if run.beside else work.label:<48}", end="")
        meter.await_quiet()
        is_for_peer = bool(run.beside) or self.results.systems[run.system]["is_peer"]
        needed = limits_for(work, has_targets=run.system == GEMINGA.label and not run.beside)
        run.limits = self.limits.fresh(*needed, is_for_peer=is_for_peer)
        try:
            run = measure(run, work, load, meter)
            say(
                f"{run.messages_per_s:>12,.0f}/s {run.bytes_per_s / 1e6:>7.1f} MB/s {run.cpu_us:>8.2f} us CPU"
            )
        except loads.LoadError as error:
            run.error = str(error)
            say(f"failed: {error}")
        self.results.runs.append(run)
        self.results.save(self.out)
        return not run.error

    def run_at_half_peak(self, systems: list[System], rounds: int) -> None:
        """Latency on Geminga and on the best synced peer, at half of what that peer can take."""
        if best := self.results.best_peer(STANDARD, rate, is_synced=True, is_highest=True):
            half = int(float(f"{median(best, rate) / 2:.2g}"))
            work = replace(
                self.results.workloads[STANDARD], name=HALF_PEAK, rate=half, subscriptions=1
            )
            # A report that is continued keeps the rate that it has.
            work = next(
                (one for one in self.results.workloads.values() if one.name == HALF_PEAK), work
            )
            self.run(
                [one for one in systems if one.label in (GEMINGA.label, best[0].system)],
                [work],
                rounds,
            )
