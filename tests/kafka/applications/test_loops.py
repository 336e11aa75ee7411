"""Consume-transform-produce loops, which commit their input's offsets in their output's transactions."""

import programs
import pytest

from workloads import UpperCase


def spring(servers):
    return [
        *programs.java("spring", "geminga.UpperCase"),
        f"--spring.kafka.bootstrap-servers={servers}",
        "--spring.kafka.producer.transaction-id-prefix=upper-case-",
        "--spring.kafka.consumer.isolation-level=read_committed",
        "--spring.kafka.consumer.auto-offset-reset=earliest",
    ]


def librdkafka(servers):
    return [*programs.librdkafka(), servers, "input", "output"]


def franz_go(servers):
    return [*programs.franz(), servers, "input", "output"]


@pytest.mark.parametrize("command", [spring, librdkafka, franz_go])
def test_a_loop_copies_each_record_once(brokers, new_trial, command):
    trial = new_trial(UpperCase(), lambda: command(brokers.bootstrap))
    trial.start()
    trial.run_faults()
    trial.audit()
