"""What the machine can do with no broker in the way, measured with fio and sockperf."""

import json
import re
import socket
import subprocess
import time
from pathlib import Path
from typing import Any

from processes import pinned, remove, started


def fio(directory: Path, cpu: int, *options: str, direction: str = "write") -> dict[str, Any]:
    """Runs one direct job through io_uring, and returns its figures."""
    job = ["fio", "--name=limit", "--filename=fio", "--ioengine=io_uring", "--direct=1"]
    job += [f"--rw={direction}", "--output-format=json", *options]
    output = subprocess.run(
        pinned(cpu, job), cwd=directory, check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    figures: dict[str, Any] = json.loads(output)["jobs"][0][direction]
    return figures


def write_rate(directory: Path, cpu: int, *, synced: bool) -> float:
    """Bytes a second of 1 MiB writes at depth 4, in one pass over a new 3 GiB file."""
    sync = ["--sync=dsync"] if synced else []
    figures = fio(directory, cpu, "--bs=1M", "--iodepth=4", "--size=3G", *sync)
    remove(directory / "fio")
    return float(figures["bw_bytes"])


def read_rate(directory: Path, cpu: int) -> float:
    """Bytes a second of 1 MiB reads at depth 4, in one pass over a 3 GiB file just written."""
    job = ["--bs=1M", "--iodepth=4", "--size=3G"]
    fio(directory, cpu, *job, "--end_fsync=1")
    figures = fio(directory, cpu, *job, direction="read")
    remove(directory / "fio")
    return float(figures["bw_bytes"])


def synced_write_us(directory: Path, cpu: int, seconds: float) -> float:
    """The median time of one 4 KiB O_DSYNC write, over blocks that are already written."""
    fio(directory, cpu, "--bs=1M", "--size=64M", "--end_fsync=1")
    timed = ["--time_based", f"--runtime={round(seconds * 1000)}ms", "--lat_percentiles=1"]
    figures = fio(directory, cpu, "--bs=4k", "--size=64M", "--sync=dsync", "--overwrite=1", *timed)
    remove(directory / "fio")
    return float(figures["lat_ns"]["percentile"]["50.000000"]) / 1000


def round_trip_us(server_cpu: int, client_cpu: int, seconds: float) -> float:
    """The median time of a 1 KiB TCP round trip on loopback, between two CPUs."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = ["--tcp", "--ip", "127.0.0.1", "--port", str(port)]
    client = ["sockperf", "ping-pong", *address, "--msg-size", "1024", "--full-rtt"]
    client += ["--time", str(max(1, round(seconds)))]
    with started(pinned(server_cpu, ["sockperf", "server", *address])):
        time.sleep(0.5)
        output = subprocess.run(
            pinned(client_cpu, client), check=True, stdout=subprocess.PIPE, text=True
        ).stdout
    median = re.search(r"percentile 50\.000 = +([\d.]+)", output)
    if median is None:
        raise RuntimeError(f"sockperf gave no median:\n{output}")
    return float(median[1])
