"""What would stop Geminga on many cores or at ten times the size, shown by counts and by CPU time.

The loads run in this process, over loopback, each on a broker of its own. They need 11,000 open files.
"""

import os
import statistics
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import core_loads
import growth_loads
import stall_causes
import stall_loads
import verdicts
from core_loads import MANY_SHARDS
from rounds import Round, Setup, spread, table
from trial import Trial
from verdicts import Verdict, judge, ratios_of, values_of

MEMORIES_MIB = (1024, 128)
LOADS: dict[str, Callable[[Trial], Round]] = {
    "forwarding": partial(core_loads.forwarding, shards=2),
    "consumers that are behind": growth_loads.consumers_behind,
    f"{MANY_SHARDS} shards": partial(core_loads.forwarding, shards=MANY_SHARDS),
    "offset commits": core_loads.offset_commits,
    "reconnects": core_loads.reconnect_storm,
    "idle consumers": core_loads.idle_consumers,
    "many topics": stall_loads.many_topics,
    "large commits": stall_loads.large_commits,
    **{
        f"compaction in {mib} MiB": partial(growth_loads.compaction, memory_mib=mib)
        for mib in MEMORIES_MIB
    },
    "bindings": growth_loads.bindings,
    "key-shared consumers": growth_loads.key_shared,
}
MOST_FORWARDED_CPU = 1.3
MOST_READ_BEHIND = 1.2
MOST_IDLE_PERCENT = 5
# Ten times the size should cost about ten times as much in all, and so about the same for each item.
MOST_GROWTH_IN_ALL = 12
MOST_GROWTH_EACH = 1.5
REQUESTS = {"send": "A Kafka send of 1 KiB", "fetch": "An empty Kafka fetch"}


def measure(name: str, setup: Setup) -> Round:
    others = sorted(os.sched_getaffinity(0) - set(setup.broker_cpus))
    with tempfile.TemporaryDirectory(dir=setup.directory) as directory, ExitStack() as stack:
        trial = Trial(setup.binary, Path(directory), stack, is_quick=setup.is_quick)
        trial.cpus = setup.broker_cpus + others
        return LOADS[name](trial)


def compared(
    rounds: list[Round], work: str, names: tuple[str, str], unit: str, scale: float, most: float
) -> Verdict:
    """The second figure against the first."""
    verdict = judge(work, f"{most} times", ratios_of(rounds, names[1], names[0]), " times", most)
    if verdict.is_met is not None:
        first, second = (
            spread([statistics.median(values_of(rounds, one, scale))]) for one in names
        )
        verdict.measured += f": {second} against {first} {unit}"
    return verdict


def forwarded(rounds: list[Round], shards: int) -> list[Verdict]:
    return [
        compared(
            rounds,
            f"{title} that is forwarded among {shards} cores, CPU against a local one",
            (f"{kind}_{shards}_local_us", f"{kind}_{shards}_forwarded_us"),
            "us",
            1,
            MOST_FORWARDED_CPU,
        )
        for kind, title in REQUESTS.items()
    ]


def headline(rounds: list[Round]) -> list[Verdict]:
    behind = judge(
        f"{growth_loads.BEHIND_CONSUMERS} consumers that are behind,"
        f" each taking {growth_loads.BEHIND_PERMITS} messages at a time",
        f"{MOST_READ_BEHIND} bytes read for each byte delivered",
        values_of(rounds, "behind_read"),
        "",
        MOST_READ_BEHIND,
    )
    idle = judge(
        f"{core_loads.IDLE_CONSUMERS} idle Kafka consumers,"
        f" each of {core_loads.IDLE_PARTITIONS:,} partitions",
        f"{MOST_IDLE_PERCENT}% of one CPU",
        values_of(rounds, "idle_consumers", 100),
        "%",
        MOST_IDLE_PERCENT,
    )
    return [*forwarded(rounds, 2), behind, idle]


def growth(rounds: list[Round]) -> list[Verdict]:
    def grown(
        work: str, name: str, sizes: tuple[int, int], unit: str, scale: float, most: float
    ) -> Verdict:
        title = work.format(f"{sizes[1]:,} against {sizes[0]:,}")
        names = (f"{name}_{sizes[0]}", f"{name}_{sizes[1]}")
        return compared(rounds, title, names, unit, scale, most)

    compactions = [
        grown(
            f"Bytes written to compact {{}} keys, with `--memory {mib}M`",
            f"compaction_{mib}",
            growth_loads.KEYS,
            "MiB",
            2**-20,
            MOST_GROWTH_IN_ALL,
        )
        for mib in MEMORIES_MIB
    ]
    costs = [
        ("CPU to add a binding and route to it, at {} bindings", "binding", growth_loads.BINDINGS),
        (
            "CPU for a message, with {} key-shared consumers",
            "key_shared",
            growth_loads.KEY_SHARED_CONSUMERS,
        ),
    ]
    return compactions + [grown(*cost, "us", 1e6, MOST_GROWTH_EACH) for cost in costs]


def counts(rounds: list[Round]) -> str:
    """The figures that have no target."""
    storm = f"A storm of {core_loads.RECONNECTS:,} reconnects"
    figures = [
        ("Idle CPU with 2 shards", "idle_2", "% of one CPU", 100),
        (f"Idle CPU with {MANY_SHARDS} shards", f"idle_{MANY_SHARDS}", "% of one CPU", 100),
        (f"Kafka offset commits of {core_loads.GROUPS} groups", "commits_per_s", " a second", 1),
        ("The same, CPU for each", "commits_cpu_us", " us", 1),
        ("The same, the busiest thread's share of it", "commits_busiest_thread", "%", 100),
        (f"{storm}, until all are welcomed", "storm_s", " s", 1),
        ("The same, CPU for each", "storm_cpu_us", " us", 1),
        ("The same, the busiest thread's share of it", "storm_busiest_thread", "%", 100),
        ("Consumers that are behind, CPU for a message", "behind_cpu_us", " us", 1),
    ]
    rows = [
        [title, spread(values, unit)]
        for title, name, unit, scale in figures
        if (values := values_of(rounds, name, scale))
    ]
    return table(["Work", "Measured"], rows) if rows else ""


def stalls(rounds: list[Round]) -> str:
    commits = stall_loads.GROUPS * stall_loads.PARTITIONS
    loads = {
        "few_topics": "Checkpoints of 2 topics",
        "topics": f"Checkpoints of {stall_loads.TOPICS:,} topics",
        "large_commits": f"{commits:,} Kafka commits with 4 KiB of metadata",
        "storm": f"{core_loads.RECONNECTS:,} reconnects",
    }
    rows = []
    for name, title in loads.items():
        p99, worst, checkpoints = (
            values_of(rounds, f"{name}_{key}") for key in ("p99_ms", "worst_ms", "checkpoints")
        )
        if p99:
            written = spread(checkpoints, digits=0) if checkpoints else ""
            rows.append(
                [title, spread(p99), spread(worst), *stall_causes.cells(rounds, name), written]
            )
    head = ["A bystander's acks during", "p99, ms", "Worst, ms", *stall_causes.HEAD, "Checkpoints"]
    return table(head, rows) if rows else ""


def report(rounds: list[Round]) -> tuple[str, bool]:
    """Each of `rounds` has the figures of one load."""
    found = [*headline(rounds), *forwarded(rounds, MANY_SHARDS), *growth(rounds)]
    text = [verdicts.report(found), counts(rounds), stalls(rounds)]
    return "\n\n".join(filter(None, text)), verdicts.none_missed(found)
