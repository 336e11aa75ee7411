"""A private network whose links can be cut: a network namespace for each broker, and a router between them.

The process that makes the network becomes the router, and its clients reach every broker whatever is cut. The
namespaces have no names and no link to the machine's own network, so nothing outlives that process. It needs root.
"""

import ctypes
import itertools
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

CLONE_NEWNS, CLONE_NEWNET = 0x2_0000, 0x4000_0000


def enter_private_namespaces() -> None:
    """Gives this thread, and the threads and processes that it starts, their own network and mounts."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET | CLONE_NEWNS) != 0:
        cause = os.strerror(ctypes.get_errno())
        raise PermissionError(f"cannot make a network namespace: {cause}; run this as root")
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)


def ip(*commands: str, prefix: tuple[str, ...] = ()) -> None:
    text = "".join(f"{command}\n" for command in commands)
    subprocess.run([*prefix, "ip", "-batch", "-"], input=text, text=True, check=True)


@dataclass(frozen=True)
class Host:
    address: str
    # The start of a command that runs on this host.
    prefix: tuple[str, ...] = ()


class Hosts:
    """A hosts file, for the names in a private network."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.touch()
        self.write({})

    def write(self, addresses: dict[str, str]) -> None:
        """The file is overwritten in place and never shrinks, so that no reader finds it empty."""
        named = {"localhost": "127.0.0.1"} | addresses
        text = "".join(f"{address} {name}\n" for name, address in named.items())
        with self.path.open("r+") as file:
            file.write(text.ljust(self.path.stat().st_size, "\n"))

    def use(self) -> None:
        """Makes this the only source of names, after `enter_private_namespaces`."""
        if os.readlink("/proc/thread-self/ns/mnt") == os.readlink(f"/proc/{os.getppid()}/ns/mnt"):
            raise PermissionError("this would replace the machine's own hosts file")
        subprocess.run(["mount", "--bind", self.path, "/etc/hosts"], check=True)
        subprocess.run(["mount", "--bind", os.devnull, "/etc/resolv.conf"], check=True)


class Network:
    def __init__(self) -> None:
        enter_private_namespaces()
        ip("link set lo up")
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
        # A reverse path filter would turn every one-way cut into a cut of both directions.
        for name in ("all", "default"):
            Path(f"/proc/sys/net/ipv4/conf/{name}/rp_filter").write_text("0")
        self._holders: list[subprocess.Popen[bytes]] = []
        self._rules: list[str] = []

    def close(self) -> None:
        for holder in self._holders:
            holder.communicate()

    def add_host(self) -> Host:
        """A process holds the host's namespace open until its input ends."""
        command = ["unshare", "--net", "sh", "-c", "echo && exec cat"]
        pipe = subprocess.PIPE
        holder = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
        self._holders.append(holder)
        if not (holder.stdout and holder.stdout.readline()):
            raise OSError("unshare could not make a network namespace")
        number = len(self._holders)
        host = Host(f"10.0.{number}.2", ("nsenter", f"--net=/proc/{holder.pid}/ns/net"))
        ip(
            f"link add host{number} type veth peer name eth0 netns {holder.pid}",
            f"address add 10.0.{number}.1/24 dev host{number}",
            f"link set host{number} up",
        )
        ip(
            "link set lo up",
            f"address add {host.address}/24 dev eth0",
            "link set eth0 up",
            f"route add default via 10.0.{number}.1",
            prefix=host.prefix,
        )
        return host

    def drop(self, source: str, target: str, port: int | None = None) -> None:
        """Silently drops the packets from one address to another.

        With a port, only the connections that the source makes to that port are cut. Those that the target makes
        still work in both directions, as they do behind a firewall.
        """
        rule = f"from {source} to {target}" + (f" ipproto tcp dport {port}" if port else "")
        if rule not in self._rules:
            ip(f"rule add {rule} blackhole")
            self._rules.append(rule)

    def separate(self, one_side: list[str], other_side: list[str]) -> None:
        for one, other in itertools.product(one_side, other_side):
            self.drop(one, other)
            self.drop(other, one)

    def heal(self) -> None:
        ip(*(f"rule del {rule} blackhole" for rule in self._rules))
        self._rules.clear()
