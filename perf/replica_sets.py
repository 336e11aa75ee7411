"""Three servers of one system on loopback, as a cluster in which each holds a replica of everything."""

import json
import secrets
import string
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from install import PERF
from processes import HOST, free_ports, remove
from rounds import Setup
from systems import Recipe, Server, System

REPLICAS = 3
SETTLE_TIMEOUT_S = 120
REQUEST_TIMEOUT_S = 10
CONFIG_FILES = {"kafka": "kafka.properties", "nats": "nats.conf", "rabbitmq": "rabbitmq.conf"}


def get_json(url: str) -> Any:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, timeout=REQUEST_TIMEOUT_S) as answer:
        return json.load(answer)


def member_setups(setup: Setup) -> list[Setup]:
    """Gives each member a directory and one CPU. The members take the brokers' CPUs in turn."""
    members = []
    for index, cpu in enumerate((setup.broker_cpus * REPLICAS)[:REPLICAS]):
        (directory := setup.directory / f"member-{index}").mkdir(exist_ok=True)
        members.append(replace(setup, directory=directory, broker_cpus=[cpu]))
    return members


def write_secret(path: Path, secret: str) -> None:
    path.touch(0o600)
    path.write_text(secret)


class ReplicaSet:
    def __init__(self, system: System, setup: Setup) -> None:
        self.system, self.setup, self.secret = system, setup, secrets.token_hex(32)
        self.members = member_setups(setup)
        ports = free_ports(5 * REPLICAS)
        self.ports = [ports[5 * index : 5 * index + 5] for index in range(REPLICAS)]
        # Geminga has a use for the first four ports. The others talk among themselves on the second.
        self.peer_ports = [own[1 if system.is_peer else 4] for own in self.ports]
        self.servers = [
            Server(system, member, self.ports[index][:4], partial(self.amend, index))
            for index, member in enumerate(self.members)
        ]

    def amend(self, index: int, recipe: Recipe) -> None:
        """Turns the recipe of a single server into that of a member."""
        member, peer_port = self.members[index], self.peer_ports[index]
        if not self.system.is_peer:
            write_secret(secret := member.directory / "peer-secret", self.secret)
            peers = ",".join(f"{HOST}:{port}" for port in self.peer_ports)
            recipe.command += ["--peers", peers, "--peer-port", str(peer_port)]
            recipe.command += ["--peer-secret", str(secret), "--advertise", HOST]
            return
        name = CONFIG_FILES[self.system.product]
        values = {f"peer_port_{number}": port for number, port in enumerate(self.peer_ports)}
        values |= {"index": index, "peer_port": peer_port, "monitor_port": self.ports[index][2]}
        template = string.Template((PERF / "peers/replicated" / name).read_text())
        recipe.config += template.substitute(values)
        (member.data / name).write_text(recipe.config)
        if self.system.product == "kafka":
            # Followers fetch into large new buffers, and the first touch of the heap is no steady cost.
            recipe.command.insert(1, "-XX:+AlwaysPreTouch")
        elif self.system.product == "rabbitmq":
            write_secret(member.data / ".erlang.cookie", self.secret)
            recipe.variables["RABBITMQ_NODENAME"] = f"perf{index}@localhost"
            # The nodes find each other through the first node's port mapper.
            recipe.variables["ERL_EPMD_PORT"] = str(self.ports[0][2])
            recipe.helper = recipe.helper if index == 0 else None

    def start(self) -> None:
        """No member serves until the others have started."""
        for server in self.servers:
            server.launch()
        for server in self.servers:
            server.await_serving()
        self.settle()

    def settle(self) -> None:
        deadline = time.monotonic() + SETTLE_TIMEOUT_S
        while not all(map(self.is_settled, self.servers)):
            for server in self.servers:
                if server.processes[-1].poll() is not None:
                    raise server.failure("has ended by itself")
            if time.monotonic() > deadline:
                raise self.servers[0].failure(f"did not settle in {SETTLE_TIMEOUT_S} s")
            time.sleep(0.1)

    def is_settled(self, server: Server) -> bool:
        """Whether a member sees a whole cluster."""
        try:
            match self.system.product:
                case "geminga":
                    status = self.status(server)
                    states = [broker["state"] for broker in status["brokers"]]
                    return bool(status["isSettled"]) and states == ["ready"] * REPLICAS
                case "nats":
                    meta = get_json(f"http://{HOST}:{server.ports[2]}/jsz").get("meta_cluster", {})
                    return bool(meta.get("leader")) and meta["cluster_size"] == REPLICAS
                case "rabbitmq":
                    # A node that had formed a cluster of its own would hold the only replica.
                    program = str(Path(server.recipe.command[0]).with_name("rabbitmqctl"))
                    command = [program, "await_online_nodes", str(REPLICAS), "--timeout=10"]
                    with server.spawn(command) as process:
                        return process.wait(SETTLE_TIMEOUT_S) == 0
                case _:
                    # Kafka refuses a topic that has more replicas than there are brokers.
                    return True
        except (OSError, subprocess.TimeoutExpired):
            return False

    def status(self, asked: Server | None = None) -> Any:
        """Geminga's `cluster status`."""
        return get_json(f"{(asked or self.servers[0]).recipe.admin_url}/admin/v2/cluster")

    def leaders(self) -> dict[int | str, Server]:
        """Geminga's leader of each shard and of the catalog. Raises RuntimeError if one has none."""
        status = self.status()
        by_url = {server.recipe.admin_url: server for server in self.servers}
        by_number = {
            broker["number"]: by_url[f"http://{broker['addresses']['http']}"]
            for broker in status["brokers"]
        }
        if leaderless := [one["shard"] for one in status["groups"] if one["leader"] is None]:
            raise RuntimeError(f"these shards have no leader: {leaderless}")
        return {group["shard"]: by_number[group["leader"]] for group in status["groups"]}


@contextmanager
def running(system: System, setup: Setup, *flags: str) -> Iterator[ReplicaSet]:
    """The flags are Geminga's. The processes and their data are removed at the end."""
    with ExitStack() as stack:
        stack.callback(remove, home := setup.directory / "replica-set")
        home.mkdir()
        cluster = ReplicaSet(replace(system, flags=flags), replace(setup, directory=home))
        for server in cluster.servers:
            stack.enter_context(server.stack)
        cluster.start()
        yield cluster
