"""Measurements of Geminga. Each starts a broker of its own on a new data directory."""

import json
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from processes import pinned, remove, started


@dataclass(frozen=True)
class Setup:
    binary: str
    directory: Path
    broker_cpu: int
    load_cpu: int
    seconds: float

    @property
    def data(self) -> Path:
        return self.directory / "data"


@dataclass(frozen=True)
class Broker:
    pid: int
    urls: list[str]
    pulsar_url: str

    def cpu_seconds(self) -> float:
        """Over all its threads, the kernel's io_uring workers included."""
        clock = (~self.pid << 3) | 2  # What clock_getcpuclockid(3) gives on Linux.
        return time.clock_gettime(clock)

    def resident_mib(self, field: str = "VmRSS") -> float:
        """Now, or with VmHWM at its highest."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) / 1024


@contextmanager
def running(setup: Setup, cpus: list[int], *flags: str) -> Iterator[Broker]:
    """Every thread of the broker is kept on `cpus`. Its data stays when it ends."""
    cores = ",".join(map(str, cpus))
    command = ["taskset", "--cpu-list", cores, setup.binary, "serve", "--data-dir", str(setup.data)]
    command += ["--cores", cores, "--log-level", "warn", *flags]
    command += ["--port", "0", "--pulsar-port", "0", "--http-port", "0"]
    with started(command) as process:
        assert process.stdout is not None
        banner = "".join(process.stdout.readline() for _ in range(4))
        urls = re.findall(r"\w+://\S+", banner)
        if len(urls) != 3:
            raise RuntimeError("the broker did not start")
        yield Broker(process.pid, ["--url", urls[0], "--admin-url", urls[2]], urls[1])


@contextmanager
def serving(setup: Setup, cpus: list[int], *flags: str) -> Iterator[Broker]:
    """The same, and its data goes with it."""
    try:
        with running(setup, cpus, *flags) as broker:
            yield broker
    finally:
        remove(setup.data)


def bench(setup: Setup, options: str) -> dict[str, Any]:
    """What `geminga bench` reports, and the share of its CPU that the broker used."""
    with serving(setup, [setup.broker_cpu]) as broker:
        command = [setup.binary, "bench", "--json", "--duration", f"{setup.seconds}s"]
        command = pinned(setup.load_cpu, [*command, *options.split(), *broker.urls])
        before = broker.cpu_seconds()
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        report: dict[str, Any] = json.loads(output)
        report["broker_cpu"] = (broker.cpu_seconds() - before) / report["duration_s"]
        return report


def idle(setup: Setup) -> dict[str, float]:
    """On two cores: the time from starting to the first ack, and then what being idle costs."""
    begun = time.monotonic()
    with serving(setup, [setup.broker_cpu, setup.load_cpu]) as broker:
        subprocess.run([setup.binary, "produce", "first", *broker.urls], input=b"x\n", check=True)
        first_ack_ms = (time.monotonic() - begun) * 1000
    with serving(setup, [setup.broker_cpu, setup.load_cpu]) as broker:
        before = broker.cpu_seconds()
        time.sleep(setup.seconds)
        return {
            "first_ack_ms": first_ack_ms,
            "idle_cpu_percent": (broker.cpu_seconds() - before) / setup.seconds * 100,
            "idle_mib": broker.resident_mib(),
        }
