"""What the machine can do with no broker in the way, measured with fio, sockperf and a bare socket."""

import json
import math
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

from processes import HOST, free_ports, pinned, remove, started
from rounds import Setup

# A disk's speed drifts, so a limit that is older than this is measured again.
FRESH_S = 45
# No target sets a peer against a limit.
FRESH_FOR_PEERS_S = 180
PIECE_BYTES = 128 << 10
PACED_WRITES_PER_S = 500


def fio(setup: Setup, *options: str, direction: str = "write") -> dict[str, Any]:
    """Runs one direct job through io_uring, and returns its figures."""
    job = ["fio", "--name=limit", "--filename=fio", "--ioengine=io_uring", "--direct=1", "--thread"]
    job += [f"--rw={direction}", "--output-format=json", *options]
    output = subprocess.check_output(pinned(setup.broker_cpus, job), cwd=setup.directory)
    figures: dict[str, Any] = json.loads(output)["jobs"][0][direction]
    return figures


def write_rate(setup: Setup, *, synced: bool = True) -> float:
    """Bytes a second of 1 MiB writes at depth 4, in one pass over a new file."""
    options = ["--bs=1M", "--iodepth=4", f"--size={1 if setup.is_quick else 3}G"]
    figures = fio(setup, *options, *["--sync=dsync"] * synced)
    remove(setup.directory / "fio")
    return float(figures["bw_bytes"])


def read_rate(setup: Setup) -> float:
    """Bytes a second of 1 MiB reads at depth 4, in one pass over a 3 GiB file just written."""
    job = ["--bs=1M", "--iodepth=4", "--size=3G"]
    fio(setup, *job, "--end_fsync=1")
    figures = fio(setup, *job, direction="read")
    remove(setup.directory / "fio")
    return float(figures["bw_bytes"])


def synced_write_us(setup: Setup, *options: str) -> float:
    """The median time of one 4 KiB O_DSYNC write, over blocks that are already written."""
    fio(setup, "--bs=1M", "--size=64M", "--end_fsync=1")
    timed = ["--time_based", "--runtime=1500ms", "--lat_percentiles=1"]
    figures = fio(setup, "--bs=4k", "--size=64M", "--sync=dsync", "--overwrite=1", *timed, *options)
    remove(setup.directory / "fio")
    return float(figures["lat_ns"]["percentile"]["50.000000"]) / 1000


def round_trip_us(setup: Setup) -> float:
    """The median time of a 1 KiB TCP round trip on loopback, from the load's CPU to the broker's."""
    address = ["--tcp", "--ip", HOST, "--port", str(free_ports(1)[0])]
    client = ["sockperf", "ping-pong", *address, "--msg-size", "1024", "--full-rtt", "--time", "1"]
    with started(pinned(setup.broker_cpus, ["sockperf", "server", *address])):
        time.sleep(0.3)
        output = subprocess.check_output(pinned(setup.load_cpus, client), text=True)
    median = re.search(r"percentile 50\.000 = +([\d.]+)", output)
    if median is None:
        raise RuntimeError(f"sockperf gave no median:\n{output}")
    return float(median[1])


def sender_ns(setup: Setup) -> float:
    """CPU time for each byte of a program that only writes one 128 KiB buffer to a socket."""
    with started(pinned(setup.load_cpus, [sys.executable, __file__])) as receiver:
        assert receiver.stdout
        sender = [sys.executable, __file__, receiver.stdout.readline().strip()]
        return float(subprocess.check_output(pinned(setup.broker_cpus, sender)))


def receive() -> None:
    with socket.create_server((HOST, 0)) as listener:
        print(listener.getsockname()[1], flush=True)
        peer, buffer = listener.accept()[0], bytearray(PIECE_BYTES)
        while peer.recv_into(buffer):
            pass


def send(port: int) -> None:
    count, piece = 20_000, b"x" * PIECE_BYTES
    with socket.create_connection((HOST, port)) as peer:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        before = time.process_time_ns()
        for _ in range(count):
            peer.sendall(piece)
        print((time.process_time_ns() - before) / (count * PIECE_BYTES))


# For each: what it is, how to measure it, and its unit with the factor to that.
KINDS: dict[str, tuple[str, Callable[[Setup], float], str, float]] = {
    "fio": ("fio, with O_DSYNC", write_rate, " MB/s", 1e-6),
    "ceiling": (
        "fio without it, the ceiling",
        lambda s: write_rate(s, synced=False),
        " MB/s",
        1e-6,
    ),
    "write_us": ("4 KiB synced write, p50", synced_write_us, " us", 1),
    "paced_write_us": (
        f"The same, at {PACED_WRITES_PER_S} a second",
        lambda s: synced_write_us(s, f"--rate_iops={PACED_WRITES_PER_S}"),
        " us",
        1,
    ),
    "trip_us": ("Loopback round trip, p50", round_trip_us, " us", 1),
    "sender_ns": ("A bare sender's CPU for 1 KiB", sender_ns, " ns", 1024),
}


class Limits:
    """Adds each measurement to `taken`."""

    def __init__(self, setup: Setup, taken: dict[str, list[float]]) -> None:
        self.setup, self.taken = setup, taken
        self.taken_at: dict[str, float] = {}

    def fresh(self, *names: str, is_for_peer: bool = False) -> dict[str, float]:
        for name in names:
            age_s = time.monotonic() - self.taken_at.get(name, -math.inf)
            if age_s >= (FRESH_FOR_PEERS_S if is_for_peer else FRESH_S):
                self.taken.setdefault(name, []).append(KINDS[name][1](self.setup))
                self.taken_at[name] = time.monotonic()
        return {name: self.taken[name][-1] for name in names}


if __name__ == "__main__":
    if sys.argv[1:]:
        send(int(sys.argv[1]))
    else:
        receive()
