"""Kafka Streams with exactly_once_v2. Each start has no local state, and must restore its stores."""

import re
import shutil

import programs
import pytest

from workloads import PARTITIONS, OrdersAndPayments, Words


@pytest.mark.parametrize(
    ("name", "workload", "stores"),
    [("count", Words, 1), ("join", OrdersAndPayments, 2)],
    ids=["word_count", "windowed_join"],
)
def test_streams_is_exact_with_restored_state(brokers, home, new_trial, name, workload, stores):
    def command():
        # By default the state is in the JVM's temporary directory.
        if (state := home / "kafka-streams").exists():
            shutil.rmtree(state)
        return [*programs.java("streams", "geminga.Streams"), name, brokers.bootstrap]

    trial = new_trial(workload(), command)
    trial.start()
    trial.run_faults()
    trial.audit()
    restored = re.findall(r"restored [1-9]\d* records from (\S+)", trial.application.output())
    assert len(set(restored)) == stores * PARTITIONS, restored
