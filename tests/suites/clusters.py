"""Brokers on one etcd and one object store, for the tests, the benchmark and the example."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, Self, TypeVar

import services
from brokers import HOST, BrokerError, Geminga, free_ports
from links import Link
from services import Etcd, Store

DEADLINE_S = 45

T = TypeVar("T")


class CommandError(OSError):
    """One of Geminga's commands has failed."""


def wait_for(what: str, read: Callable[[], T], is_right: Callable[[T], object] = bool) -> T:
    """Returns the first right value of `read()`. An OSError counts as a wrong one."""
    deadline = time.monotonic() + DEADLINE_S
    while True:
        try:
            if is_right(value := read()):
                return value
            last = repr(value)
        except OSError as error:
            last = str(error)
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {DEADLINE_S} s for {what}, and last saw {last:.1500}")
        time.sleep(0.1)


class Node(Geminga):
    """A broker on its own or in a cluster, with its commands and its admin API."""

    start_timeout_s = DEADLINE_S

    def __init__(
        self,
        directory: Path,
        binary: Path,
        flags: Sequence[str],
        store_port: int | None = None,
        cpus: list[int] | None = None,
    ) -> None:
        directory.mkdir(parents=True)
        super().__init__(directory, binary)
        self.flags, self.store_port = list(flags), store_port
        self.cpus = cpus or [min(os.sched_getaffinity(0))]
        self.data, self.starts, self.token = directory / "data", 0, ""

    def __repr__(self) -> str:
        return self.directory.name

    def command(self) -> list[str]:
        self.starts += 1
        store = services.store_variables(self.store_port) if self.store_port else []
        level = os.environ.get("GEMINGA_LOG_LEVEL", "info")
        return [
            *services.isolated(self.cpus, "RUST_BACKTRACE=1", *store),
            *(str(self.binary), "serve", f"--data-dir={self.data}", f"--log-level={level}"),
            f"--cores={','.join(map(str, self.cpus))}",
            *(f"--port={self.own_port}", f"--http-port={self.http_port}"),
            *(f"--pulsar-port={self.pulsar_port}", f"--kafka-port={self.kafka_port}"),
            *self.amqp_flags(),
            *self.flags,
        ]

    def serves(self) -> bool:
        banners = re.findall(rb"(?m)^Geminga \S+ is serving", self.log.read_bytes())
        return len(banners) >= self.starts

    def send_signal(self, how: signal.Signals) -> None:
        if self.pid is None:
            raise BrokerError(f"{self} is not running")
        os.kill(self.pid, how)

    def kill_and_wipe(self) -> None:
        self.check_alive()
        self.stop(signal.SIGKILL)
        shutil.rmtree(self.data)

    def spawn(self, *words: str, **options: Any) -> "subprocess.Popen[str]":
        """Starts a command that is aimed at this broker."""
        variables = self.variables() | ({"GEMINGA_TOKEN": self.token} if self.token else {})
        return subprocess.Popen([self.binary, *words], env=variables, text=True, **options)

    def run(self, *words: str, lines: Iterable[str] = ()) -> str:
        pipe = subprocess.PIPE
        with self.spawn(*words, stdin=pipe, stdout=pipe, stderr=pipe) as process:
            try:
                text = "".join(f"{line}\n" for line in lines)
                output, errors = process.communicate(text, DEADLINE_S)
            finally:
                process.kill()
        if process.returncode != 0:
            raise CommandError(f"`{' '.join(words)}` at {self} gave {process.returncode}: {errors}")
        return output

    def admin(self, path: str, method: str = "GET", body: object = None) -> Any:
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        headers["Content-Type"] = "application/json"
        text = None if body is None else json.dumps(body).encode()
        with closing(services.connect(self.http_port, self.host)) as connection:
            answer = services.ask(connection, method, f"/admin/v2/{path}", text, headers)
        return json.loads(answer or "null")

    def metric(self, series: str) -> float:
        """The value of one series, which is named without its prefix."""
        with closing(services.connect(self.http_port, self.host)) as connection:
            page = services.ask(connection, "GET", "/metrics").decode()
        (value,) = re.findall(rf"(?m)^geminga_{re.escape(series)}(?:{{}})? (\S+)", page)
        return float(value)


class Cluster:
    """It has a bucket of its name. With `has_links`, each broker can be cut off from either service."""

    def __init__(
        self,
        directory: Path,
        binary: Path,
        etcd: Etcd,
        store: Store,
        name: str,
        flags: Sequence[str] = (),
        *,
        has_links: bool = False,
        cpus: list[int] | None = None,
        token: str = "",
    ) -> None:
        self.token = token
        self.directory, self.binary, self.etcd, self.store = directory, binary, etcd, store
        self.name, self.flags, self.has_links, self.cpus = name, flags, has_links, cpus
        self.nodes: list[Node] = []
        self.etcd_links: dict[Node, Link] = {}
        self.store_links: dict[Node, Link] = {}
        store.create_bucket(name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for node in self.nodes:
            services.discard(node)
        for link in self.links():
            link.close()

    def links(self) -> list[Link]:
        return [*self.etcd_links.values(), *self.store_links.values()]

    def grow(self, count: int) -> None:
        """Starts so many more brokers at once, and waits until the shards have spread."""
        allowed = sorted(os.sched_getaffinity(0))
        for number in range(len(self.nodes), len(self.nodes) + count):
            ports = [self.etcd.port, self.store.port]
            links = [Link(port) for port in ports] if self.has_links else []
            etcd_port, store_port = [link.port for link in links] or ports
            flags = [
                *(f"--etcd=http://{HOST}:{etcd_port}", f"--object-store=s3://{self.name}/geminga"),
                *(f"--cluster-name={self.name}", f"--advertise={HOST}"),
                *(f"--peer-port={free_ports(1)[0]}", *self.flags),
            ]
            cpus = self.cpus or [allowed[number % len(allowed)]]
            node = Node(self.directory / f"broker-{number}", self.binary, flags, store_port, cpus)
            node.token = self.token
            self.nodes.append(node)
            if links:
                self.etcd_links[node], self.store_links[node] = links
        self.start()

    def start(self) -> None:
        """Starts every broker that is not running, and waits until the shards have spread."""
        with ThreadPoolExecutor() as pool:
            list(pool.map(services.start, [node for node in self.nodes if node.pid is None]))
        self.settle()

    def shards(self, asked: Node) -> dict[Node, list[int]]:
        """Which broker serves which shards, as one of them sees it."""
        by_address = {f"{HOST}:{node.http_port}": node for node in self.nodes}
        brokers = asked.admin("cluster")["brokers"]
        return {by_address[one["addresses"]["http"]]: sorted(one["shards"]) for one in brokers}

    def settle(self, without: Node | None = None) -> dict[Node, list[int]]:
        """Waits until the other brokers agree that they serve every shard, in even shares."""
        nodes = [node for node in self.nodes if node is not without]

        def views() -> list[tuple[dict[Node, list[int]], list[int]]]:
            for node in nodes:
                node.check_alive()
            return [(self.shards(node), node.admin("cluster")["unserved"]) for node in nodes]

        def is_settled(seen: list[tuple[dict[Node, list[int]], list[int]]]) -> bool:
            shares = seen[0][0]
            counts = [len(shares.get(node, [])) for node in nodes]
            return (
                all(view == (shares, []) for view in seen)
                and all(node in shares for node in nodes)
                and not any(held for node, held in shares.items() if node is without)
                and max(counts) - min(counts) <= 1
            )

        return wait_for(f"the shards to spread over {nodes}", views, is_settled)[0][0]

    def requests(self) -> int:
        return self.store.requests(self.name)
