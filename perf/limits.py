"""What the machine can do with no broker in the way, measured with fio, sockperf and a bare socket."""

import json
import math
import re
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from processes import free_ports, pinned, remove, started
from rounds import Setup

# A disk's speed drifts, so a limit that is older than this is measured again.
FRESH_S = 45
# No target sets a peer against a limit.
FRESH_FOR_PEERS_S = 180
PIECE_BYTES = 128 << 10
PACED_WRITES_PER_S = 500
# Ways to write that keep at most 16 MiB unsynced. The last waits for each write, so that its sync covers all.
BOUNDED_JOBS = {
    **{
        f"{mib} MiB with O_DSYNC at depth {depth}": [
            f"--bs={mib}M",
            f"--iodepth={depth}",
            "--sync=dsync",
        ]
        for mib, depth in [(1, 4), (1, 8), (1, 16), (4, 2), (4, 4)]
    },
    "4 MiB with a sync after every fourth": ["--bs=4M", "--ioengine=psync", "--fdatasync=4"],
}


def fio_command(*options: str, files: str = "fio") -> list[str]:
    """One direct job through io_uring, on files in its working directory, with colons between them."""
    job = ["fio", "--name=limit", f"--filename={files}", "--direct=1", "--thread"]
    engine = [] if "--ioengine=psync" in options else ["--ioengine=io_uring"]
    return [*job, *engine, "--output-format=json", *options]


def fio(
    setup: Setup, *options: str, direction: str = "write", files: str = "fio"
) -> dict[str, Any]:
    """Runs a job, and returns its figures."""
    job = fio_command(f"--rw={direction}", *options, files=files)
    output = subprocess.check_output(pinned(setup.broker_cpus, job), cwd=setup.directory)
    figures: dict[str, Any] = json.loads(output)["jobs"][0][direction]
    return figures


def job_rate(setup: Setup, options: list[str]) -> float:
    """Bytes a second in one pass over a new file. Only the long run goes on for longer than a row."""
    extent = [f"--size={1 if setup.is_quick else 3}G"]
    extent += [] if setup.is_long else [f"--runtime={min(10, setup.seconds):g}"]
    figures = fio(setup, *options, *extent)
    remove(setup.directory / "fio")
    return float(figures["bw_bytes"])


def write_rate(setup: Setup, *, synced: bool = True) -> float:
    """Bytes a second of 1 MiB writes at depth 4."""
    return job_rate(setup, ["--bs=1M", "--iodepth=4", *["--sync=dsync"] * synced])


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


def slower_synced_write_us(setup: Setup) -> float:
    """The median time until two such writes, which are submitted together to two files, have both ended."""
    names = ["fio", "second-fio"]
    files = ":".join(names)
    fio(setup, "--bs=1M", "--size=128M", "--end_fsync=1", files=files)
    job = ["--bs=4k", "--size=128M", "--sync=dsync", "--overwrite=1", "--iodepth=2"]
    job += ["--iodepth_batch_submit=2", "--iodepth_batch_complete_min=2"]
    job += ["--time_based", "--runtime=1500ms", "--lat_percentiles=1"]
    figures = fio(setup, *job, files=files)
    for name in names:
        (setup.directory / name).unlink()
    return float(figures["lat_ns"]["percentile"]["50.000000"]) / 1000


def concurrent_write_rate(setups: list[Setup]) -> float:
    """The mean of the `write_rate` of several writers at once, each in its own directory."""
    with ThreadPoolExecutor(len(setups)) as pool:
        return statistics.mean(pool.map(write_rate, setups))


def round_trip_us(setup: Setup) -> float:
    """The median time of a 1 KiB TCP round trip, from the load's CPU to the broker's."""
    address = ["--tcp", "--ip", setup.host, "--port", str(free_ports(1, setup.host)[0])]
    client = ["sockperf", "ping-pong", *address, "--msg-size", "1024", "--full-rtt", "--time", "1"]
    with started(pinned(setup.broker_cpus, ["sockperf", "server", *address])):
        time.sleep(0.3)
        output = subprocess.check_output(setup.as_load(client), text=True)
    median = re.search(r"percentile 50\.000 = +([\d.]+)", output)
    if median is None:
        raise RuntimeError(f"sockperf gave no median:\n{output}")
    return float(median[1])


def sender_ns(setup: Setup) -> float:
    """CPU time for each byte of a program that only writes one 128 KiB buffer to a socket."""
    sending = pinned(setup.broker_cpus, [sys.executable, __file__, setup.host])
    with started(sending) as sender:
        assert sender.stdout
        port = sender.stdout.readline().strip()
        subprocess.run(setup.as_load(["python3", __file__, setup.host, port]), check=True)
        return float(sender.stdout.readline())


def receive(host: str, port: int) -> None:
    with socket.create_connection((host, port)) as peer:
        buffer = bytearray(PIECE_BYTES)
        while peer.recv_into(buffer):
            pass


def send(host: str) -> None:
    count, piece = 20_000, b"x" * PIECE_BYTES
    with socket.create_server((host, 0)) as listener:
        print(listener.getsockname()[1], flush=True)
        peer, _ = listener.accept()
    with peer:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        before = time.process_time_ns()
        for _ in range(count):
            peer.sendall(piece)
        print((time.process_time_ns() - before) / (count * PIECE_BYTES))


MEASURES: dict[str, Callable[[Setup], float]] = {
    "fio": write_rate,
    "ceiling": partial(write_rate, synced=False),
    "write_us": synced_write_us,
    "paced_write_us": lambda setup: synced_write_us(setup, f"--rate_iops={PACED_WRITES_PER_S}"),
    "trip_us": round_trip_us,
    "sender_ns": sender_ns,
    **{name: partial(job_rate, options=options) for name, options in BOUNDED_JOBS.items()},
}
# For each: what it is, and its unit with the factor to that.
TITLES = {
    "fio": ("fio, with O_DSYNC", " MB/s", 1e-6),
    "ceiling": ("fio without it, the ceiling", " MB/s", 1e-6),
    "best_fio": ("The best fio job with at most 16 MiB unsynced, run again", " MB/s", 1e-6),
    **{name: (f"Tried once: {name}", " MB/s", 1e-6) for name in BOUNDED_JOBS},
    "write_us": ("4 KiB synced write, p50", " us", 1),
    "paced_write_us": (f"The same, at {PACED_WRITES_PER_S} a second", " us", 1),
    "trip_us": ("Round trip between load and broker, p50", " us", 1),
    "sender_ns": ("A bare sender's CPU for 1 KiB", " ns", 1024),
}


class Limits:
    """Adds each measurement to `taken`."""

    def __init__(self, setup: Setup, taken: dict[str, list[float]]) -> None:
        self.setup, self.taken = setup, taken
        self.taken_at: dict[str, float] = {}

    def best_job(self) -> str:
        """Tries each job once. The winner's first figure is not used, since luck may have chosen it."""
        self.fresh(*(name for name in BOUNDED_JOBS if name not in self.taken))
        return max(BOUNDED_JOBS, key=lambda name: self.taken[name][0])

    def fresh(self, *names: str, is_for_peer: bool = False) -> dict[str, float]:
        for name in names:
            age_s = time.monotonic() - self.taken_at.get(name, -math.inf)
            if age_s >= (FRESH_FOR_PEERS_S if is_for_peer else FRESH_S):
                value = MEASURES[self.best_job() if name == "best_fio" else name](self.setup)
                self.taken.setdefault(name, []).append(value)
                self.taken_at[name] = time.monotonic()
        return {name: self.taken[name][-1] for name in names}


if __name__ == "__main__":
    if sys.argv[2:]:
        receive(sys.argv[1], int(sys.argv[2]))
    else:
        send(sys.argv[1])
