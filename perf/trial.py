"""One broker under one of the loads of bounds.py or scaling.py, with a bystander whose latency is measured."""

import json
import os
import re
import socket
import subprocess
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import wires
from processes import HOST, amqp_off, cpu_list, read_addresses, resident_mib, started

# What docs/configuration.md allows beyond twice --memory.
PARTITION_KIB = 5
SUBSCRIPTION_KIB = 2
CONNECTION_KIB = 100
PATIENCE_S = 60
BYSTANDER_PAUSE_S = 0.02
# A quick run divides sizes and times by these.
QUICK_SIZE_DIVISOR, QUICK_TIME_DIVISOR = 50, 10
SCHEMES = {"native": "geminga", "pulsar": "pulsar", "kafka": "PLAINTEXT", "http": "http"}


@dataclass
class Trial:
    """A load starts the broker, says how much of everything it makes, and runs beside a bystander."""

    binary: str
    directory: Path
    # Closed when the load has ended, after the figures have been read.
    stack: ExitStack
    memory_mib: int = 0
    partitions: int = 0
    subscriptions: int = 0
    connections: int = 0
    latencies_s: list[float] = field(default_factory=list)
    # Each is something that must not have happened.
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    pid: int = 0
    ports: dict[str, int] = field(default_factory=dict)
    token: str | None = None
    # The broker's cores take these in turn.
    cpus: list[int] = field(default_factory=lambda: sorted(os.sched_getaffinity(0)))
    is_quick: bool = False
    process: "subprocess.Popen[str] | None" = None

    def scaled(self, size: int) -> int:
        return size // QUICK_SIZE_DIVISOR if self.is_quick else size

    def seconds(self, seconds: float) -> float:
        return seconds / QUICK_TIME_DIVISOR if self.is_quick else seconds

    def start(self, memory_mib: int, *flags: str, cores: int = 2, max_files: int = 0) -> None:
        cpus = (self.cpus * cores)[:cores]
        command = [self.binary, "serve", "--data-dir", str(self.directory / "data"), *flags]
        command += ["--memory", f"{memory_mib}M", "--cores", cpu_list(cpus), "--log-level", "warn"]
        command += ["--port", "0", "--pulsar-port", "0", "--kafka-port", "0", "--http-port", "0"]
        command += amqp_off(self.binary)
        limited = ["prlimit", f"--nofile={max_files}"] if max_files else []
        log = self.stack.enter_context((self.directory / "log").open("a"))
        process = self.stack.enter_context(started(limited + command, stderr=log))
        banner = read_addresses(process)
        for name, scheme in SCHEMES.items():
            if not (found := re.search(rf"{scheme}://\S+:(\d+)", banner)):
                raise RuntimeError(f"the broker did not start: {self.log()}")
            self.ports[name] = int(found[1])
        self.process, self.pid, self.memory_mib = process, process.pid, memory_mib

    def stop(self) -> None:
        """Shuts the broker down, and keeps its data for the next `start`."""
        assert self.process
        self.process.terminate()
        self.process.wait(PATIENCE_S)

    def log(self) -> str:
        return (self.directory / "log").read_text()

    def run(self, *words: str) -> str:
        """One of the binary's commands, on this broker."""
        variables = {"GEMINGA_TOKEN": self.token} if self.token else {}
        if self.ports:
            variables["GEMINGA_URL"] = f"geminga://{HOST}:{self.ports['native']}"
            variables["GEMINGA_ADMIN_URL"] = f"http://{HOST}:{self.ports['http']}"
        return subprocess.check_output([self.binary, *words], env=variables, text=True).strip()

    def http(self, method: str, path: str, body: bytes | None = None) -> bytes:
        """On a connection of its own. It raises an OSError for a status that is no success."""
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        url = f"http://{HOST}:{self.ports['http']}{path}"
        request = urllib.request.Request(url, body, headers, method=method)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request, timeout=PATIENCE_S) as answer:
            return bytes(answer.read())

    def admin(self, path: str) -> Any:
        return json.loads(self.http("GET", f"/admin/v2/{path}"))

    def counted(self, name: str) -> int:
        """One of the counters of the cores or of the shards, summed over them."""
        cores = self.admin("broker-stats/cores")
        shards = [shard for core in cores for shard in core["shards"]]
        return sum(one[name] for one in (cores if name in cores[0] else shards))

    def create_topic(self, name: str, partitions: int = 1) -> None:
        self.run("topics", "create", name, "--partitions", str(partitions))
        self.partitions += partitions

    def dial(self, protocol: str) -> socket.socket:
        peer = socket.create_connection((HOST, self.ports[protocol]), timeout=PATIENCE_S)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return peer

    def connect(self, protocol: str) -> socket.socket:
        """A connection that counts in the promise, and lasts as long as the load."""
        self.connections += 1
        return self.stack.enter_context(self.dial(protocol))

    def open_files(self) -> int:
        return len(os.listdir(f"/proc/{self.pid}/fd"))

    def peak_mib(self) -> float:
        return resident_mib(self.pid, "VmHWM")

    def promised_mib(self) -> float:
        kib = self.partitions * PARTITION_KIB + self.subscriptions * SUBSCRIPTION_KIB
        return 2 * self.memory_mib + (kib + self.connections * CONNECTION_KIB) / 1024

    def sender(self, size: int = 100) -> Callable[[], None]:
        """The usual bystander: it sends one message to a topic of its own, and awaits the receipt."""
        self.create_topic("bystander")
        peer = self.connect("kafka")
        request = wires.kafka_produce("bystander", wires.kafka_batch(bytes(size)))

        def send() -> None:
            peer.sendall(request)
            wires.read_kafka_receipt(peer)

        send()
        return send

    @contextmanager
    def bystander(self, act: Callable[[], object]) -> Iterator[None]:
        """Times `act` again and again while the block runs. An OSError from it is a fault."""
        done = threading.Event()

        def repeat() -> None:
            while not done.wait(BYSTANDER_PAUSE_S):
                began = time.monotonic()
                try:
                    act()
                except OSError as error:
                    self.faults.append(f"the bystander failed: {error}")
                self.latencies_s.append(time.monotonic() - began)

        thread = threading.Thread(target=repeat)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


Load = Callable[[Trial], None]
