"""The targets of transactions, and the tables that transactions.py prints.

A ratio is taken within a round or a pair, whose runs came one straight after the other.
"""

import statistics
from collections.abc import Iterator

import verdicts
from rounds import Round, spread, table
from systems import GEMINGA, KAFKA, UNSYNCED_KAFKA, System
from transaction_loads import COMMIT_EVERY_MS, PRODUCER_COUNTS
from verdicts import Verdict, judge, ratios_of, values_of

SYSTEMS = [GEMINGA, KAFKA, UNSYNCED_KAFKA]
STREAMED = [GEMINGA, UNSYNCED_KAFKA]
KAFKA_CLIENT, NATIVE_CLIENT = "Kafka's producer", "geminga bench with a consumer"
# Fewer commits cost less, so a run whose commits were further apart than this proves nothing.
MOST_INTERVAL_MS = 1.1 * COMMIT_EVERY_MS
# For each figure of a run: its title, and the factor to the title's unit.
Columns = dict[str, tuple[str, float]]
COMMIT_COLUMNS: Columns = {
    "per_s": ("Commits a second", 1),
    "p50_us": ("p50, ms", 1e-3),
    "p99_us": ("p99, ms", 1e-3),
    "cpu_us": ("Broker CPU for a commit, us", 1),
    "compiling": ("JIT compiler, % of broker CPU", 100),
    "load_busy": ("Load's CPU, % busy", 100),
}
MESSAGE_COLUMNS: Columns = {
    "per_s": ("Thousand messages a second", 1e-3),
    "cpu_us": ("Broker CPU for a message, us", 1),
    "compiling": ("JIT compiler, % of broker CPU", 100),
    "instructions": ("Instructions for a message", 1),
    "interval_ms": ("Between commits, ms", 1),
    "load_busy": ("Load's CPU, % busy", 100),
}
COMPARED = {"per_s": "Rate", "cpu_us": "Broker CPU", "instructions": "Instructions"}


def producers_text(count: int) -> str:
    return f"{count} producer{'s' * (count > 1)}"


def commits_label(system: System, producers: int) -> str:
    return f"{system.label}, {producers_text(producers)}"


def stream_label(system: System, is_plain: bool) -> str:
    return f"{system.label}, {'plain' if is_plain else 'in transactions'}"


def build_label(client: str, is_baseline: bool) -> str:
    return f"{client}, {'the baseline' if is_baseline else 'this build'}"


# Each has the label of the measured run, and then the label of its control.
STREAM_PAIRS = [(stream_label(one, False), stream_label(one, True)) for one in STREAMED]
BUILD_PAIRS = {
    client: (build_label(client, False), build_label(client, True))
    for client in (KAFKA_CLIENT, NATIVE_CLIENT)
}


def ratios(rounds: list[Round], pair: tuple[str, str], name: str = "per_s") -> list[float]:
    return ratios_of(rounds, f"{pair[0]}: {name}", f"{pair[1]}: {name}")


def at_least(work: str, values: list[float], bound: float, of: str) -> Verdict:
    verdict = judge(work, f"at least {bound:g} times {of}", values, " times", bound, is_floor=True)
    if values and min(values) < bound <= max(values):
        reached = sum(value >= bound for value in values)
        verdict.measured += f"; {reached} of {len(values)} reach the target"
    return verdict


def against_kafka(rounds: list[Round]) -> Iterator[Verdict]:
    for count in PRODUCER_COUNTS:
        for peer, bound in ((KAFKA, 2), (UNSYNCED_KAFKA, 1)):
            values = ratios(rounds, (commits_label(GEMINGA, count), commits_label(peer, count)))
            yield at_least(f"Commits a second, {producers_text(count)}", values, bound, peer.label)


def against_plain(rounds: list[Round]) -> Verdict:
    work, pair = f"Batched 1 KiB with a commit every {COMMIT_EVERY_MS} ms", STREAM_PAIRS[0]
    verdict = at_least(work, ratios(rounds, pair), 0.95, "plain producing")
    intervals_ms = values_of(rounds, f"{pair[0]}: interval_ms")
    if intervals_ms and (interval_ms := statistics.median(intervals_ms)) > MOST_INTERVAL_MS:
        verdict.measured += f"; the commits were {interval_ms:.0f} ms apart"
        verdict.is_met = False
    return verdict


def judged(rounds: list[Round]) -> list[Verdict]:
    against_baseline = [
        at_least(f"No transactions, {client}", ratios(rounds, pair), 0.98, "the baseline's rate")
        for client, pair in BUILD_PAIRS.items()
    ]
    return [*against_kafka(rounds), against_plain(rounds), *against_baseline]


def filled_table(head: list[str], rows: dict[str, list[list[float]]], digits: int | None) -> str:
    """Leaves out the rows and the columns that have no values."""
    kept = [index for index in range(len(head) - 1) if any(row[index] for row in rows.values())]
    lines = [
        [title, *(spread(row[index], digits=digits) if row[index] else "" for index in kept)]
        for title, row in rows.items()
        if any(row)
    ]
    return table([head[0], *(head[index + 1] for index in kept)], lines) if lines else ""


def runs_table(rounds: list[Round], title: str, labels: list[str], columns: Columns) -> str:
    rows = {
        label: [values_of(rounds, f"{label}: {name}", one[1]) for name, one in columns.items()]
        for label in labels
    }
    return filled_table([title, *(one[0] for one in columns.values())], rows, None)


def report(rounds: list[Round]) -> str:
    committing = [commits_label(one, count) for count in PRODUCER_COUNTS for one in SYSTEMS]
    pairs = [*STREAM_PAIRS, *BUILD_PAIRS.values()]
    compared = {
        f"{pair[0]}, against {pair[1].rpartition(', ')[2]}": [
            ratios(rounds, pair, name) for name in COMPARED
        ]
        for pair in pairs
    }
    parts = [
        verdicts.report(judged(rounds)),
        runs_table(rounds, "Small transactions", committing, COMMIT_COLUMNS),
        runs_table(
            rounds, "Batched 1 KiB", [one for pair in pairs for one in pair], MESSAGE_COLUMNS
        ),
        filled_table(["Ratios within a pair", *COMPARED.values()], compared, 3),
    ]
    if read := sum(sum(values_of(rounds, f"{one}: checked_records")) for one in committing):
        parts.append(f"read_committed consumers found exactly the {read:,.0f} committed records.")
    return "\n\n".join(filter(None, parts))
