"""Brokers that replicate to each other, for the tests and the example."""

import os
import re
import secrets
import shutil
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from brokers import HOST, SHARDS, BrokerError, Geminga, free_ports
from clusters import Node, wait_for
from networks import Host, Network


def write_secret(path: Path) -> Path:
    path.touch(0o600)
    path.write_text(secrets.token_hex(32))
    return path


class Member(Node):
    """A broker on a host of its own or on loopback. Without `peers` it runs as a single broker."""

    def __init__(
        self,
        directory: Path,
        binary: Path,
        flags: Sequence[str],
        host: Host,
        secret: Path,
        store_port: int | None,
        cpu: int,
    ) -> None:
        super().__init__(directory, binary, flags, store_port, [cpu])
        self.host, self.prefix, self.secret = host.address, host.prefix, secret
        (self.peer_port,) = free_ports(1)
        self.peers: list[Member] = []
        self._log_start = 0

    @property
    def peer_address(self) -> str:
        return f"{self.host}:{self.peer_port}"

    def command(self) -> list[str]:
        self._log_start = self.log.stat().st_size
        command = [*self.prefix, *super().command()]
        if self.host != HOST:
            command += [f"--bind={self.host}", "--allow-unauthenticated=true"]
        if self.peers:
            command += [f"--peers={','.join(peer.peer_address for peer in self.peers)}"]
            command += [f"--peer-port={self.peer_port}", f"--peer-secret={self.secret}"]
            command += [f"--advertise={self.host}"]
        return command

    def output(self) -> str:
        """What the latest process has printed."""
        return self.log.read_bytes()[self._log_start :].decode(errors="replace")

    def serves(self) -> bool:
        return re.search(r"(?m)^Geminga \S+ is serving", self.output()) is not None

    def is_ready(self) -> bool:
        self.check_alive()
        return self.get("/admin/v2/brokers/ready") is not None


class Status:
    """One broker's answer to `cluster status`, with members in place of their numbers."""

    def __init__(self, answer: Any, nodes: Sequence[Member]) -> None:
        self.answer = answer
        by_address = {node.peer_address: node for node in nodes}
        # A wiped broker has a new and higher number at the same address.
        self.brokers: dict[Member, Any] = {
            by_address[address]: broker
            for broker in sorted(answer["brokers"], key=lambda broker: broker["number"])
            if (address := broker["addresses"]["peer"]) in by_address
        }
        self.by_number = {broker["number"]: node for node, broker in self.brokers.items()}
        self.groups = {group["shard"]: group for group in answer["groups"]}

    def __repr__(self) -> str:
        return repr(self.answer)

    def number(self, node: Member) -> int:
        return int(self.brokers[node]["number"])

    def leader(self, shard: int | str) -> Member | None:
        return self.by_number.get(self.groups[shard]["leader"])

    def replicas(self, shard: int | str) -> dict[Member | None, str]:
        """The state of each. None stands for a broker number that no member has now."""
        found = self.groups[shard]["replicas"]
        return {self.by_number.get(one["broker"]): one["state"] for one in found}

    def states_of(self, node: Member) -> set[str]:
        """The states that a broker's replicas are in."""
        return {found[node] for shard in self.groups if node in (found := self.replicas(shard))}


class ReplicatedCluster:
    """With a network, each broker is on a host of its own."""

    def __init__(
        self,
        directory: Path,
        binary: Path,
        flags: Sequence[str] = (),
        *,
        network: Network | None = None,
        store_port: int | None = None,
    ) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.directory, self.binary, self.flags = directory, binary, flags
        self.network, self.store_port = network, store_port
        self.secret = write_secret(directory / "peer-secret")
        # The present members, and every broker that there has been.
        self.nodes: list[Member] = []
        self.created: list[Member] = []
        # The members that `settle` expects to be drained.
        self.drained: set[Member] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Kills the brokers and removes their data. Their logs stay."""
        for node in self.created:
            node.stop(signal.SIGKILL)
        for node in self.created:
            if node.data.exists():
                shutil.rmtree(node.data)

    def create(self, *flags: str) -> Member:
        """A broker that has not been started, and is no member yet."""
        index, cpus = len(self.created), sorted(os.sched_getaffinity(0))
        host = self.network.add_host() if self.network else Host(HOST)
        node = Member(
            self.directory / f"broker-{index}",
            self.binary,
            [*self.flags, *flags],
            host,
            self.secret,
            self.store_port,
            cpus[index % len(cpus)],
        )
        self.created.append(node)
        return node

    def found(self, count: int) -> None:
        """The founders are the brokers that have been created, and as many more as it takes."""
        while len(self.created) < count:
            self.create()
        self.nodes = list(self.created)
        for node in self.nodes:
            node.peers = list(self.nodes)
        self.start()

    def join(self, *nodes: Member) -> None:
        """Starts brokers that are given one running member."""
        for node in nodes:
            node.peers = self.nodes[:1]
        self.nodes += nodes
        self.start()

    def start(self) -> None:
        """Starts every member that is not running, all at once, and waits until the cluster has settled."""
        stopped = [node for node in self.nodes if node.pid is None]
        for node in stopped:
            node.launch()
        for node in stopped:
            try:
                node.await_serving()
            except BrokerError as error:
                raise BrokerError(f"{node}: {error}:\n{node.log_tail(20)}") from None
        self.settle()

    def others(self, *nodes: Member) -> list[Member]:
        return [node for node in self.nodes if node not in nodes]

    def status(self, asked: Member | None = None) -> Status:
        """By default from the first member that is running."""
        asked = asked or next(node for node in self.nodes if node.pid is not None)
        asked.check_alive()
        return Status(asked.admin("cluster"), self.created)

    def settle(self) -> Status:
        """Waits until every member is ready, and sees only in-sync replicas on just these members."""

        def is_settled(status: Status) -> bool:
            replicas = [one for shard in status.groups for one in status.replicas(shard).items()]
            return (
                status.answer["isSettled"]
                and {*status.brokers} == {*self.nodes}
                and all(
                    broker["state"] == ("drained" if node in self.drained else "ready")
                    for node, broker in status.brokers.items()
                )
                and all(node in self.nodes and state == "in-sync" for node, state in replicas)
            )

        wait_for("the brokers to be ready", lambda: all(node.is_ready() for node in self.nodes))
        return wait_for(
            f"{self.nodes} to settle",
            lambda: [self.status(node) for node in self.nodes],
            lambda views: all(map(is_settled, views)),
        )[0]

    def await_leaders(self, among: Sequence[Member]) -> Status:
        """Waits until some members agree that they lead every shard and the catalog."""

        def agree(views: list[Status]) -> bool:
            leaders = [{shard: view.leader(shard) for shard in view.groups} for view in views]
            return all(one == leaders[0] for one in leaders) and {*leaders[0].values()} <= {*among}

        what = f"{among} to lead everything"
        return wait_for(what, lambda: [self.status(node) for node in among], agree)[0]


class ReplicatedGeminga(Geminga):
    """Three brokers in the place of the client suites' one. A restart kills all three at once.

    The first broker leads every shard, since the tests that write raw frames do not follow leaders. The
    tests that count brokers or replicas expect a single broker, and fail here.
    """

    def __init__(self, directory: Path, binary: Path) -> None:
        super().__init__(directory, binary)
        flags = [f"--shards={SHARDS}", "--segment-size=8M"]
        self.cluster = ReplicatedCluster(directory, binary, flags)
        self.log = self.cluster.create().log

    def start(self) -> None:
        with self._lock:
            self.cluster.found(3)
            first, *others = self.cluster.nodes
            for node in others:
                first.run("cluster", "drain", str(self.cluster.status().number(node)), "--wait")
            self.cluster.drained = {*others}

    def stop(self, how: signal.Signals) -> int | None:
        with self._lock:
            statuses = [node.stop(how) for node in self.cluster.nodes]
            return statuses[0] if statuses else None

    def check_alive(self) -> None:
        with self._lock:
            for node in self.cluster.nodes:
                node.check_alive()

    def variables(self) -> dict[str, str]:
        first, second = (node.variables() for node in self.cluster.nodes[:2])
        # AMQP has no redirect, so its clients are served through a broker that leads nothing.
        forwarded = {name: second[name] for name in ("AMQP_URL", "AMQP_MANAGEMENT_URL")}
        return first | forwarded | {"BROKER_IS_CLUSTER": "1"}

    def log_tail(self, lines: int = 60) -> str:
        return "\n".join(f"-- {node}\n{node.log_tail(lines)}" for node in self.cluster.nodes)
