"""perf/replicated.py. Nothing here judges a speed. GEMINGA names the binary."""

import json
import math
import os
import subprocess

import pytest
from runs import PERF

import replicated_targets
import verdicts


def run(directory, *flags):
    command = [PERF / "replicated.py", f"--binary={os.environ['GEMINGA']}", *flags]
    command += [f"--dir={directory}", f"--out={directory / 'out'}"]
    return subprocess.run(command, check=False, capture_output=True, text=True)


def outcomes(*rounds):
    found = replicated_targets.judged(list(rounds))
    return {one.target: one.is_met for one in found if one.is_met is not None}


def test_a_peer_is_compared_with_the_geminga_of_its_own_round():
    slow = {"Geminga: bytes_per_s": 90, "Kafka, sync off: bytes_per_s": 100}
    assert outcomes(slow, {"Geminga: bytes_per_s": 500}) == {
        "at least 1 times Kafka, sync off": False
    }


def test_latency_is_held_against_the_yardstick_and_only_the_synced_peers():
    acks = {"Geminga": 400, "Kafka, sync off": 100, "NATS, sync on": 500}
    figures = {f"{label}: ack_us": value for label, value in acks.items()} | {"yardstick_us": 250}
    assert outcomes(figures) == {
        "at most 1.5 times the yardstick": False,
        "at most 1 times NATS, sync on": True,
    }


def test_receipts_that_never_resume_miss_the_target():
    rounds = [{"failover_s": math.inf}]
    assert not verdicts.none_missed(replicated_targets.judged(rounds))
    assert "never" in replicated_targets.report(rounds)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--system=pulsar"], "pulsar starts none of"),
        (["--system=nats", "--row=idle"], "the peers run only"),
        (["--row=single"], "needs --baseline"),
    ],
)
def test_a_choice_that_measures_nothing_is_refused(tmp_path, flags, cause):
    done = run(tmp_path, *flags)
    assert done.returncode == 2 and cause in done.stderr


def test_a_quick_run_reports_the_chosen_rows_and_leaves_only_its_report(tmp_path):
    done = run(tmp_path, "--quick", "--row=lone", "--row=failover")
    report = json.loads((tmp_path / "out/replicated.json").read_text())
    assert report["failures"] == [], done.stderr
    judged = [one for one in report["targets"] if one["is_met"] is not None]
    assert [one["target"] for one in judged] == ["at most 1.5 times the yardstick", "at most 1 s"]
    assert done.returncode == (0 if all(one["is_met"] for one in judged) else 1)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
