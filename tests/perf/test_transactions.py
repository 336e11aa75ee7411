"""perf/transactions.py. Nothing here judges a speed. GEMINGA names the binary."""

import os
import subprocess

import pytest
from runs import PERF

import instructions
import transaction_targets
from rounds import alternating
from transactions import in_pairs


def verdicts_of(*rounds):
    return [one for one in transaction_targets.judged(list(rounds)) if one.is_met is not None]


def commits(ours, synced, unsynced):
    rates = {"Geminga": ours, "Kafka, sync on": synced, "Kafka, sync off": unsynced}
    return {f"{label}, 16 producers: per_s": rate for label, rate in rates.items()}


def stream(rate, interval_ms):
    return {
        "Geminga, plain: per_s": 100,
        "Geminga, in transactions: per_s": rate,
        "Geminga, in transactions: interval_ms": interval_ms,
    }


def builds(rate, baseline):
    return {
        "Kafka's producer, this build: per_s": rate,
        "Kafka's producer, the baseline: per_s": baseline,
    }


@pytest.mark.parametrize(
    ("figures", "outcomes"),
    [
        (commits(200, 100, 201), [True, False]),
        (commits(199, 100, 199), [False, True]),
        (stream(95, 100), [True]),
        (stream(94, 100), [False]),
        (builds(99, 100), [True]),
        (builds(97, 100), [False]),
        ({}, []),
    ],
)
def test_each_target_has_its_own_bound(figures, outcomes):
    assert [one.is_met for one in verdicts_of(figures)] == outcomes


def test_a_rate_with_too_few_commits_misses_the_target():
    [verdict] = verdicts_of(stream(100, 200))
    assert verdict.is_met is False and "200 ms apart" in verdict.measured


def test_the_median_of_the_pairs_decides_and_their_disagreement_is_shown():
    [verdict] = verdicts_of(builds(50, 50), builds(100, 200), builds(300, 300))
    assert verdict.is_met and "2 of 3 reach the target" in verdict.measured


def test_each_pair_has_both_sides_and_every_other_pair_is_reversed():
    runs = ({"old" if is_old else "new": at} for at, is_old in enumerate(alternating(2)))
    assert list(in_pairs(runs)) == [{"old": 0, "new": 1}, {"new": 2, "old": 3}]


def test_the_report_leaves_out_what_was_not_measured():
    report = transaction_targets.report([builds(99, 100)])
    assert "| Kafka's producer, this build, against the baseline | 0.990 |" in report
    assert "Instructions" not in report and "read_committed" not in report


def test_instructions_count_only_in_the_intervals_within_the_window():
    counts = [(1, 9000), (2, 100), (2, 50), (3, "<not counted>"), (4, 450), (5, 9000)]
    output = "".join(f"   {end}.000,{count},,instructions,1,100.00,,\n" for end, count in counts)
    assert instructions.rate_in(output, 0.5, 4.5) == 200
    assert instructions.rate_in(output, 1.5, 2.5) is None
    assert instructions.rate_in("", 0, 5) is None


def test_the_comparison_of_builds_is_refused_without_a_baseline():
    command = [PERF / "transactions.py", f"--binary={os.environ['GEMINGA']}", "--row=plain"]
    done = subprocess.run(command, check=False, capture_output=True, text=True)
    assert done.returncode == 2 and "needs --baseline" in done.stderr
