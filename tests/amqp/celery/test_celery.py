"""A Celery application gets exactly its expected results, also when the broker and its workers are killed."""

import os
import time
import urllib.request

import pytest
from application import DEADLINE_S, DIRECTORY, create, rpc, stored, wait_until
from celery import chord

RESTART_DEADLINE_S = 240


def call(application, task, *arguments, **options):
    return application.tasks[task].apply_async(arguments, **options)


def value(result):
    return result.get(DEADLINE_S, interval=0.05)


def values(results):
    return [value(result) for result in results]


def await_gates(state, *gates):
    for gate in gates:
        wait_until((DIRECTORY / f"{gate}.{state}").exists, f"gate {gate} to be {state}")


def clear_gates(state, *gates):
    for gate in gates:
        (DIRECTORY / f"{gate}.{state}").unlink()


def restart_broker():
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.open(os.environ["BROKER_RESTART_URL"], b"", RESTART_DEADLINE_S).close()


def test_results_come_back_over_amqp(rpc_worker):
    assert values([call(rpc, "square", n) for n in range(50)]) == [n * n for n in range(50)]


def test_a_failure_comes_back_as_its_exception(rpc_worker):
    with pytest.raises(ValueError, match="on purpose"):
        value(call(rpc, "fail", "on purpose"))


def test_a_task_is_retried_until_it_succeeds(rpc_worker):
    assert value(call(rpc, "flaky", 7, 3)) == [7, 3]


def test_a_countdown_delays_a_task(rpc_worker):
    sent = time.time()
    assert value(call(rpc, "now", countdown=0.5)) >= sent + 0.5


def test_a_worker_answers_a_broadcast(rpc_worker):
    replies = rpc.control.ping(timeout=DEADLINE_S, limit=1)
    assert replies == [{rpc_worker.name: {"ok": "pong"}}]


def test_a_chord_sums_its_parts(stored_worker):
    parts = [stored.tasks["square"].s(n) for n in range(10)]
    assert value(chord(parts, app=stored)(stored.tasks["total"].s())) == 285


def test_every_task_finishes_through_kills_of_the_workers_and_the_broker(rpc_worker, stored_worker):
    # Results are consumed without acks, so a kill would lose those on their way to a client that has already
    # called `get`. A new client's reply queue has no consumer until after the restart, and so holds them.
    client = create("rpc", "rpc://")
    results = [call(client, "gated", "rpc", 12)]
    results += [call(client, "square", n, countdown=n / 10) for n in range(30)]
    results += [call(client, "flaky", n, 3) for n in range(10)]
    parts = [stored.tasks["gated"].s("chord", 100)]
    parts += [stored.tasks["square"].s(n).set(countdown=n / 10) for n in range(20)]
    summed = chord(parts, app=stored)(stored.tasks["total"].s())

    await_gates("entered", "rpc", "chord")
    for worker in (rpc_worker, stored_worker):
        worker.kill()
        worker.start()
    await_gates("redelivered", "rpc", "chord")

    clear_gates("redelivered", "rpc", "chord")
    restart_broker()
    await_gates("redelivered", "rpc", "chord")

    for gate in ("rpc", "chord"):
        (DIRECTORY / f"{gate}.open").touch()
    assert value(summed) == 100 * 100 + sum(n * n for n in range(20))
    assert values(results) == [144, *(n * n for n in range(30)), *([n, 3] for n in range(10))]
