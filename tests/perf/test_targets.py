"""The headline targets and the default run's plan, on figures that are made up."""

import os
import subprocess
from types import SimpleNamespace

import pytest
from runs import PERF

import limits
import loads
import plan
import targets
import workload
from results import Results, Run
from rounds import Setup
from schedule import Schedule
from workload import LONE, STANDARD, UNBATCHED, paced

ROWS = {row.label: row for row in workload.read_all(workload.BUILT_IN)}
LIMITS = {"fio": 100, "best_fio": 200, "write_us": 80, "trip_us": 20, "paced_write_us": 100}


def results_at_their_targets(changes):
    """`changes` replaces figures of Geminga's rows, or of a part."""
    results = Results({}, workloads=ROWS)
    ours = {UNBATCHED: {"bytes_per_s": 85}, LONE: {"ack": [[140_000, 1]]}}
    base = {"messages_per_s": 1, "bytes_per_s": 190, "cpu_us": 260, "limits": LIMITS}
    base |= {"ack": [[130_000, 1]], "e2e": [[2000, 1]], "busy": {"broker": 0, "disk": 0}}
    others = {"Bare loop": {"cpu_us": 200, "e2e": [[1000, 1]]}, "peer": {"ack": [[150_000, 1]]}}
    for system in ("Geminga", *others):
        results.systems[system] = {"is_peer": system == "peer", "is_synced": True, "config": ""}
        for label in plan.TARGET_ROWS:
            figures = others.get(system) or ours.get(label, {}) | changes.get(label, {})
            results.runs.append(Run(system, label, 0, **base | figures))
    kafka = {"fio": 1, "ours_tail_cpu": 1, "theirs_tail_cpu": 3, "ours_tail_lag_s": 0}
    for case in range(3):
        kafka |= {f"ours_{case}_cold_per_s": 5, f"theirs_{case}_cold_per_s": 4}
        kafka |= {f"ours_{case}_cold_read": 1.05}
        for name in ("consume_per_s", "consume_cpu"):
            kafka |= {f"ours_{case}_{name}": 1, f"theirs_{case}_{name}": 1}
    scaling = {"behind_read": 1.2, "idle_consumers": 0.05}
    for kind in ("send", "fetch"):
        scaling |= {f"{kind}_2_local_us": 10, f"{kind}_2_forwarded_us": 13}
    tenants = {"alone_us": 1, "draining_us": 3, "fio_us": 2}
    for part, figures in {"kafka": kafka, "scaling": scaling, "tenants": tenants}.items():
        results.parts[part] = {"round 1": figures | changes.get(part, {})}
    return results


@pytest.mark.parametrize(
    ("changes", "missed"),
    [
        ({}, None),
        ({"kafka": {"ours_0_consume_per_s": 0.99}}, "at least Kafka's rate"),
        ({"kafka": {"ours_2_consume_cpu": 1.01}}, "at most Kafka's CPU"),
        ({"kafka": {"ours_1_cold_per_s": 4.9}}, "1.25 times Kafka's rate"),
        ({"kafka": {"ours_1_cold_read": 1.06}}, "1.05 bytes read"),
        ({"kafka": {"ours_tail_cpu": 1.01}}, "a third"),
        ({"kafka": {"ours_tail_lag_s": 5}}, "a third"),
        ({UNBATCHED: {"bytes_per_s": 84}}, "85% of fio"),
        ({UNBATCHED: {"bytes_per_s": 84, "cpu_us": 1.5}}, None),
        ({STANDARD: {"bytes_per_s": 189}}, "95% of the best fio job"),
        ({LONE: {"ack": [[141_000, 1]]}}, "1.4 times"),
        ({LONE: {"ack": [[140_000, 9], [151_000, 1]]}}, "p99 below every synced peer's"),
        ({paced(500): {"ack": [[131_000, 1]]}}, "at that pace"),
        ({paced(5000): {"cpu_us": 261}}, "1.3 times the bare loop's"),
        ({paced(25_000): {"e2e": [[2001, 1]]}}, "twice the bare loop's"),
        ({paced(100_000): {"is_rate_kept": False}}, "twice the bare loop's"),
        ({"tenants": {"draining_us": 3.1}}, "3 times its p99 alone"),
        ({"tenants": {"draining_us": 3.1, "fio_us": 3.1}}, None),
        ({"scaling": {"send_2_forwarded_us": 13.1}}, "1.3 times"),
        ({"scaling": {"behind_read": 1.21}}, "1.2 bytes read"),
        ({"scaling": {"idle_consumers": 0.051}}, "5% of one CPU"),
    ],
)
def test_each_headline_target_is_missed_just_beyond_its_threshold(changes, missed):
    found = targets.headline(results_at_their_targets(changes))
    unmet = [one for one in found if not one.is_met]
    assert [(missed in one.target, one.is_met) for one in unmet] == [(True, False)] * bool(missed)


def test_saved_results_give_the_headline_tables_and_the_plot(tmp_path):
    results = results_at_their_targets({})
    results.parts = {"scaling": {"bindings, round 1": {"absent": "the broker did not start"}}}
    results.save(tmp_path)
    printed = subprocess.check_output([PERF / "run.py", "--render", tmp_path], text=True)
    assert (tmp_path / "summary.md").read_text() in printed
    assert f"| {LONE} | 0.14 / 0.14 | 0.13 / 0.13 | 0.15 / 0.15 |" in printed
    assert "- scaling, bindings, round 1: the broker did not start" in printed
    assert "Bare loop" in (tmp_path / "latency.svg").read_text()


def setup_in(directory, threads=1):
    cpus = sorted(os.sched_getaffinity(0))
    return Setup("geminga", directory, cpus, cpus, 1, 0, is_quick=True, threads=threads)


def test_the_default_run_fits_its_time_and_has_every_row_of_the_targets(tmp_path, monkeypatch):
    assert sum(stage.expected_s for stage in plan.STAGES) <= 0.95 * plan.DEFAULT_MINUTES * 60
    asked, results = [], Results({})
    monkeypatch.setattr(plan.Plan, "step", lambda _, part, *__: asked.append(part))
    monkeypatch.setattr(
        Schedule,
        "run",
        lambda _, systems, rows, __: asked.extend(
            (system.label, row.label) for system in systems for row in rows
        ),
    )
    plan.Plan(Schedule(setup_in(tmp_path), results, tmp_path), None).run_stages(plan.DEFAULT_PARTS)
    assert asked[0] == ("Geminga", STANDARD) and {"kafka", "tenants", "scaling"} <= set(asked)
    for peer in ("Kafka", "Pulsar", "RabbitMQ", "NATS"):
        assert (f"{peer}, sync on", LONE) in asked
    assert ("Bare loop", paced(100_000)) in asked
    assert ("Geminga", "OMB fixed: 1 KiB, 100 partitions, 50,000/s") in asked


def test_the_best_fio_job_is_chosen_once_and_measured_again(tmp_path, monkeypatch):
    *slow, fast = limits.BOUNDED_JOBS
    rates = iter([9, 7])
    monkeypatch.setitem(limits.MEASURES, fast, lambda _: next(rates))
    for name in slow:
        monkeypatch.setitem(limits.MEASURES, name, lambda _: 8)
    assert limits.Limits(setup_in(tmp_path), {}).fresh("best_fio") == {"best_fio": 7}


@pytest.mark.parametrize(
    ("threads", "row", "passed"),
    [
        (1, STANDARD, []),
        (4, STANDARD, ["--threads=4"]),
        (32, STANDARD, ["--threads=16"]),
        (4, LONE, []),
    ],
)
def test_the_bench_gets_no_more_threads_than_partitions(
    tmp_path, monkeypatch, threads, row, passed
):
    monkeypatch.setattr(loads, "answer_of", lambda _, command: command)
    recipe = SimpleNamespace(url="", admin_url="")
    server = SimpleNamespace(setup=setup_in(tmp_path, threads=threads), recipe=recipe)
    assert [flag for flag in loads.bench(server, ROWS[row], 0, 1) if "threads" in flag] == passed
