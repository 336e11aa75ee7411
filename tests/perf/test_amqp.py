"""perf/amqp.py. Nothing here judges a speed."""

import amqp_targets
from perf_test import read_line


def test_a_line_of_perf_test_gives_its_rates_and_the_confirms_latency():
    line = (
        "id: t, time 2.0 s, sent: 9 msg/s, confirmed: 8 msg/s, nacked: 0 msg/s, received: 7 msg/s, "
        "min/median/75th/95th/99th consumer latency: 1/2/3/4/5 µs, confirm latency: 6/7/8/9/10 µs"
    )
    assert read_line(line) == {"confirmed": 8, "received": 7, "p50_us": 7, "p99_us": 10}
    assert read_line("id: t, sending rate avg: 169 msg/s") == {}


def test_each_kind_of_queue_has_its_own_bound_for_cpu_time():
    figures = {
        "rate, Geminga: cpu_us": 3,
        "rate, RabbitMQ quorum: cpu_us": 20,
        "rate, RabbitMQ classic: cpu_us": 20,
    }
    found = amqp_targets.judged([figures])
    assert [one.is_met for one in found if one.is_met is not None] == [False, True]
