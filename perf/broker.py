"""Geminga alone, for the measurements that start and kill it themselves."""

import json
import re
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from processes import (
    amqp_off,
    cpu_list,
    cpu_seconds,
    pinned,
    read_addresses,
    remove,
    resident_mib,
    started,
)
from rounds import Round, Setup


@dataclass(frozen=True)
class Broker:
    pid: int
    urls: list[str]
    pulsar_url: str

    def admin(self, path: str) -> Any:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{self.urls[-1]}/admin/v2/{path}") as answer:
            return json.load(answer)

    def idle_percent(self, seconds: float) -> float:
        before = cpu_seconds(self.pid)
        time.sleep(seconds)
        return (cpu_seconds(self.pid) - before) / seconds * 100

    def resident_mib(self, field: str = "VmRSS") -> float:
        return resident_mib(self.pid, field)


@contextmanager
def running(setup: Setup, *flags: str) -> Iterator[Broker]:
    """It is killed at the end, and its data stays."""
    command = [setup.binary, "serve", "--data-dir", str(setup.data), "--log-level", "warn", *flags]
    command += ["--cores", cpu_list(setup.broker_cpus), *setup.listening_flags]
    command += ["--port", "0", "--pulsar-port", "0", "--kafka-port", "0", "--http-port", "0"]
    command += amqp_off(setup.binary)
    with started(pinned(setup.broker_cpus, command)) as process:
        banner = read_addresses(process)
        urls = re.findall(r"\w+://\S+", banner)
        if len(urls) != 4:
            raise RuntimeError("the broker did not start")
        yield Broker(process.pid, ["--url", urls[0], "--admin-url", urls[3]], urls[1])


@contextmanager
def serving(setup: Setup, *flags: str) -> Iterator[Broker]:
    """The same, and its data goes with it."""
    try:
        with running(setup, *flags) as broker:
            yield broker
    finally:
        remove(setup.data)


def first_ack_s(setup: Setup, broker: Broker, begun: float) -> float:
    subprocess.run([setup.binary, "produce", "first", *broker.urls], input=b"x\n", check=True)
    return time.monotonic() - begun


def idle(setup: Setup) -> Round:
    """The time from starting to the first ack, and then what being idle costs."""
    # The first call runs the binary, which must not count towards the start.
    amqp_off(setup.binary)
    begun = time.monotonic()
    with serving(setup) as broker:
        first_ack_ms = first_ack_s(setup, broker, begun) * 1000
        time.sleep(1)
        return {
            "first_ack_ms": first_ack_ms,
            "cpu_percent": broker.idle_percent(setup.seconds),
            "mib": broker.resident_mib(),
        }
