"""The targets of a replicated cluster, and the tables that replicated.py prints.

A ratio is taken within a round, whose figures were measured one straight after the other.
"""

import verdicts
from replicated_faults import TOPICS
from replicated_loads import IDLE_SHARDS
from rounds import Round, spread, table
from systems import GEMINGA, KAFKA, NATS, RABBITMQ, UNSYNCED_KAFKA
from verdicts import NOT_RUN, Verdict, judge, ratios_of, values_of

PEERS = [UNSYNCED_KAFKA, KAFKA, NATS, RABBITMQ]
# For each figure of a system: its title, and the factor to the title's unit.
COLUMNS = {
    "bytes_per_s": ("Batched 1 KiB, MB/s", 1e-6),
    "cpu_us": ("CPU for a message, us", 1),
    "written": ("Bytes written by a replica for each byte", 1),
    "ack_us": ("One in flight, ack p50, us", 1),
}
FACTS = {
    "fio": ("Each of three fio writers at once", " MB/s", 1e-6),
    "write_us": ("The slower of two concurrent synced writes, p50", " us", 1),
    "trip_us": ("A round trip on loopback, p50", " us", 1),
    "yardstick_us": ("The yardstick: that write and two round trips", " us", 1),
    "p99_us": ("Ack p99 with both followers running", " us", 1),
    "stopped_p99_us": ("Ack p99 with one follower stopped", " us", 1),
}


def judged(rounds: list[Round]) -> list[Verdict]:
    def ratio(
        work: str, name: str, base: str, bound: float, of: str, *, is_floor: bool = False
    ) -> Verdict:
        target = f"at {'least' if is_floor else 'most'} {bound:g} times {of}"
        values = ratios_of(rounds, name, base)
        return judge(work, target, values, " times", bound, is_floor=is_floor)

    def most(work: str, name: str, bound: float, unit: str, scale: float = 1) -> Verdict:
        return judge(work, f"at most {bound:g}{unit}", values_of(rounds, name, scale), unit, bound)

    def single(work: str, name: str, bound: float) -> Verdict:
        names = f"single: {name}", f"baseline: {name}"
        return ratio(f"A single broker: {work}", *names, bound, "the baseline", is_floor=bound < 1)

    rate, cpu, written, ack = (f"{GEMINGA.label}: {name}" for name in COLUMNS)
    kafka, batched, lone = UNSYNCED_KAFKA.label, "Batched 1 KiB", "One send in flight, ack p50"
    death = "From a leader's death to the next receipt"
    return [
        ratio(batched, rate, "fio", 0.85, "the rate of a fio writer", is_floor=True),
        ratio(batched, rate, f"{kafka}: bytes_per_s", 1, kafka, is_floor=True),
        ratio("CPU for a message, over all brokers", cpu, f"{kafka}: cpu_us", 0.5, kafka),
        ratio(lone, ack, "yardstick_us", 1.5, "the yardstick"),
        *(ratio(lone, ack, f"{one.label}: ack_us", 1, one.label) for one in PEERS if one.is_synced),
        most("Bytes written by each replica, for each byte produced", written, 1.1, ""),
        most(death, "failover_s", 1, " s"),
        most(f"{death}, with {TOPICS:,} topics", "topics_failover_s", 1, " s"),
        ratio("Ack p99 with a follower stopped", "stopped_p99_us", "p99_us", 2, "what it was"),
        most(f"The busiest broker's CPU, idle with {IDLE_SHARDS} shards", "idle_percent", 2, "%"),
        most("The longest stall in a rolling restart", "restart_stall_s", 200, " ms", 1000),
        single("batched rate", "bytes_per_s", 0.97),
        single("CPU for a message", "cpu_us", 1.03),
        single("ack p50", "ack_us", 1.03),
    ]


def systems_table(rounds: list[Round]) -> str:
    titles = {one.label: one.label for one in [GEMINGA, *PEERS]}
    titles |= {"single": "A single broker", "baseline": "A single broker of the baseline"}
    rows = []
    for label, title in titles.items():
        found = [values_of(rounds, f"{label}: {name}", one[1]) for name, one in COLUMNS.items()]
        if any(found):
            rows.append([title, *(spread(values) if values else NOT_RUN for values in found)])
    return table(["System", *(title for title, _ in COLUMNS.values())], rows) if rows else ""


def facts_table(rounds: list[Round]) -> str:
    rows = [
        [title, spread(values, unit)]
        for name, (title, unit, scale) in FACTS.items()
        if (values := values_of(rounds, name, scale))
    ]
    return table(["In the same run", "Measured"], rows) if rows else ""


def report(rounds: list[Round]) -> str:
    tables = [verdicts.report(judged(rounds)), systems_table(rounds), facts_table(rounds)]
    return "\n\n".join(filter(None, tables))
