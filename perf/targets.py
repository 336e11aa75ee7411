"""What Geminga must reach, and whether it has. A target whose rows were not run says so."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from results import Figure, Results, Run, cpu, latency, rate
from rounds import spread, table
from schedule import HALF_PEAK
from systems import GEMINGA, TWO_SHARDS
from workload import STANDARD


@dataclass
class Verdict:
    work: str
    target: str
    measured: str = "not run"
    is_met: bool | None = None


def of_fio(run: Run) -> float:
    return 100 * run.bytes_per_s / run.limits["fio"]


def ratios(ours: list[Run], theirs: list[Run], figure: Figure) -> list[float]:
    """Each is taken within a round."""
    return [
        figure(one) / figure(other) for one in ours for other in theirs if one.round == other.round
    ]


def judge(
    work: str, target: str, values: list[float], unit: str, bound: float, *, is_floor: bool = False
) -> Verdict:
    if not values:
        return Verdict(work, target)
    middle = statistics.median(values)
    return Verdict(
        work, target, spread(values, unit), middle >= bound if is_floor else middle <= bound
    )


def either(first: Verdict, second: Verdict) -> Verdict:
    outcomes = [first.is_met, second.is_met]
    measured = (
        "; ".join(one.measured for one in (first, second) if one.is_met is not None) or "not run"
    )
    is_met = True if True in outcomes else None if None in outcomes else False
    return Verdict(first.work, f"{first.target}, or {second.target}", measured, is_met)


class Targets:
    def __init__(self, results: Results) -> None:
        self.results = results

    def ours(self, label: str) -> list[Run]:
        return self.results.of(GEMINGA.label, label)

    def beside(self, system: str, label: str) -> list[Run]:
        """Those that came straight after that system's, if there are any."""
        return self.results.of(GEMINGA.label, label, system) or self.ours(label)

    def own(
        self,
        label: str,
        target: str,
        figure: Figure,
        unit: str,
        bound: float,
        *,
        is_floor: bool = False,
    ) -> Verdict:
        return judge(
            label, target, list(map(figure, self.ours(label))), unit, bound, is_floor=is_floor
        )

    def fio(self, label: str, percent: int) -> Verdict:
        return self.own(label, f"{percent}% of fio", of_fio, "% of fio", percent, is_floor=True)

    def peer(
        self, label: str, target: str, figure: Figure, bound: float, *, is_synced: bool = True
    ) -> Verdict:
        is_floor = figure is rate
        best = self.results.best_peer(label, figure, is_synced=is_synced, is_highest=is_floor)
        values = ratios(self.beside(best[0].system, label), best, figure) if best else []
        verdict = judge(label, target, values, " times", bound, is_floor=is_floor)
        verdict.measured += f" that of {best[0].system}" if verdict.is_met is not None else ""
        return verdict

    def peaks(self) -> Iterator[Verdict]:
        yield self.fio(STANDARD, 85)
        yield self.fio("peak: 1 KiB, 1,000 partitions", 75)
        yield self.fio("peak: 100 B, 16 partitions", 60)
        unbatched = "unbatched: 1 KiB, 256 partitions"
        yield either(
            self.own(unbatched, "200,000/s", rate, "/s", 200_000, is_floor=True),
            self.fio(unbatched, 60),
        )
        labels = [label for label, work in self.results.workloads.items() if work.is_peak]
        for label in labels:
            yield either(
                self.peer(label, "twice the best synced peer", rate, 2), self.fio(label, 85)
            )
        for label in labels:
            yield self.peer(
                label, "half the CPU of the best peer with sync off", cpu, 0.5, is_synced=False
            )

    def latencies(self) -> Iterator[Verdict]:
        p50, lone = latency("ack", 0.5), "lone: 1 KiB, 1 partition"

        def of_write(run: Run) -> float:
            return p50(run) / run.limits["write_us"]

        def of_write_and_trip(run: Run) -> float:
            return p50(run) / (run.limits["write_us"] + run.limits["trip_us"])

        yield self.own(
            lone, "ack p50 twice a synced write and a round trip", of_write_and_trip, " times", 2
        )
        yield self.peer(lone, "ack p50 below every synced peer's", p50, 1)
        yield self.peer(lone, "ack p99 below every synced peer's", latency("ack", 0.99), 1)
        yield self.own(
            "paced: 1 KiB, 1 partition, 500/s",
            "ack p50 3 times a synced write",
            of_write,
            " times",
            3,
        )
        half = next(
            (label for label in self.results.workloads if label.startswith(HALF_PEAK)), HALF_PEAK
        )
        yield self.peer(half, "end-to-end p99 half that peer's", latency("e2e", 0.99), 0.5)

    def costs(self) -> Iterator[Verdict]:
        def of_sender(run: Run) -> float:
            return run.cpu_us * 1000 / 1024 / run.limits["sender_ns"]

        fan_out = "fan-out: 1 KiB, 16 partitions"
        yield self.own(
            fan_out, "CPU for a delivered byte 1.5 times a bare sender's", of_sender, " times", 1.5
        )
        one_shard = self.beside(TWO_SHARDS.label, STANDARD)
        two = ratios(self.results.of(TWO_SHARDS.label, STANDARD), one_shard, cpu)
        yield judge(STANDARD, "CPU on two shards 1.15 times that on one", two, " times", 1.15)
        idle = list(self.results.parts.get("idle", {}).values())
        for work, key, unit, most in [
            ("idle, CPU", "cpu_percent", "%", 1),
            ("idle, resident", "mib", " MiB", 50),
            ("from start to first ack", "first_ack_ms", " ms", 200),
        ]:
            yield judge(work, f"{most}{unit}", [one[key] for one in idle], unit, most)


def verdicts(results: Results) -> list[Verdict]:
    targets = Targets(results)
    return [*targets.peaks(), *targets.latencies(), *targets.costs()]


def report(found: list[Verdict]) -> str:
    words = {True: "yes", False: "**no**", None: "not known"}
    rows = [[one.work, one.target, one.measured, words[one.is_met]] for one in found]
    return table(["Work", "Target", "Measured", "Met"], rows)
