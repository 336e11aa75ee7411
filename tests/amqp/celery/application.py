"""Two Celery applications with the same tasks: one returns results over AMQP, and one stores them in files.

A chord needs stored results. SUITE_DIR holds those, and the files through which the tests watch and pause tasks.
"""

import os
import time
from pathlib import Path

from celery import Celery

DIRECTORY = Path(os.environ["SUITE_DIR"])
PREFIX = os.environ["SUITE_PREFIX"]
DEADLINE_S = 120


def wait_until(condition, what):
    deadline = time.monotonic() + DEADLINE_S
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {DEADLINE_S} s for {what}")
        time.sleep(0.02)


def square(number):
    return number * number


def total(numbers):
    return sum(numbers)


def flaky(task, number, failures):
    if task.request.retries < failures:
        raise task.retry(countdown=0.1, max_retries=failures)
    return [number, task.request.retries]


def now():
    return time.time()


def fail(text):
    raise ValueError(text)


def gated(task, gate, number):
    """Stays unacked until the test opens the gate, so that a kill is sure to interrupt it."""
    (DIRECTORY / f"{gate}.entered").touch()
    if task.request.delivery_info["redelivered"]:
        (DIRECTORY / f"{gate}.redelivered").touch()
    wait_until((DIRECTORY / f"{gate}.open").exists, f"gate {gate}")
    return number * number


def create(name, backend):
    application = Celery(name, broker=os.environ["AMQP_URL"], backend=backend)
    application.conf.update(
        task_default_queue=f"{PREFIX}-{name}",
        control_exchange=f"{PREFIX}-{name}",
        # With these, a task is neither lost on its way to the broker nor with its worker.
        broker_transport_options={"confirm_publish": True},
        task_acks_late=True,
        result_persistent=True,
        broker_connection_retry_on_startup=True,
        result_chord_retry_interval=0.2,
    )
    for function in (square, total, now, fail, flaky, gated):
        is_bound = function in (flaky, gated)
        application.task(function, name=function.__name__, bind=is_bound, shared=False)
    return application


(DIRECTORY / "results").mkdir(exist_ok=True)
rpc = create("rpc", "rpc://")
stored = create("stored", f"file://{DIRECTORY / 'results'}")
