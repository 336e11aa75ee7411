"""Starting processes on chosen CPUs, and leaving neither them nor their data behind."""

import contextlib
import functools
import os
import random
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

HOST = "127.0.0.1"


def cpu_list(cpus: list[int]) -> str:
    return ",".join(map(str, cpus))


def pinned(cpus: list[int], command: list[str]) -> list[str]:
    return ["taskset", "--cpu-list", cpu_list(cpus), *command]


@functools.cache
def amqp_off(binary: str) -> tuple[str, ...]:
    """The flags that keep Geminga off AMQP's default port. An older baseline has no such flag."""
    usage = subprocess.run([binary, "serve", "--help"], check=False, capture_output=True)
    return ("--amqp-port", "off") if b"--amqp-port" in usage.stdout else ()


def read_addresses(process: "subprocess.Popen[str]") -> str:
    """Reads Geminga's banner up to the admin API's address, which is the last listener's."""
    assert process.stdout is not None
    banner = ""
    while line := process.stdout.readline():
        banner += line
        if line.lstrip().startswith("admin"):
            break
    return banner


@contextlib.contextmanager
def started(command: list[str], **options: Any) -> Iterator["subprocess.Popen[str]"]:
    """It has a session of its own, so Ctrl-C reaches only us, and all that it starts ends with it."""
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE} | options
    with subprocess.Popen(command, text=True, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            for pid in family(process.pid) if process.poll() is None else []:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            process.wait()


def family(pid: int) -> list[int]:
    """A process and all below it."""
    children: list[int] = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            children += map(int, listing.read_text().split())
    return [pid, *(one for child in children for one in family(child))]


def cpu_seconds(pid: int) -> float:
    """Over all its threads, the kernel's io_uring workers included."""
    clock = (~pid << 3) | 2  # What clock_getcpuclockid(3) gives on Linux.
    return time.clock_gettime(clock)


def thread_seconds(pid: int) -> dict[str, float]:
    """The CPU time of each thread, by its id."""
    found = {}
    for path in Path(f"/proc/{pid}/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):
            found[path.parent.name] = int(path.read_text().split()[0]) / 1e9
    return found


def disk_bytes(pid: int, field: str) -> int:
    """Its `read_bytes` or `write_bytes`, which leave out what the page cache has served."""
    counts = dict(line.split(": ") for line in Path(f"/proc/{pid}/io").read_text().splitlines())
    return int(counts[field])


def resident_mib(pid: int, field: str = "VmRSS") -> float:
    """Now, or with VmHWM at its highest."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024


def free_ports(count: int, host: str = HOST) -> list[int]:
    """Below the ephemeral range, so that no client takes one first."""
    ports = []
    for port in random.sample(range(12_000, 32_000), 200):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((host, port))
            ports.append(port)
    return ports[:count]


def forget_cache(directory: Path) -> None:
    os.sync()
    for path in directory.rglob("*"):
        with contextlib.suppress(OSError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def remove(path: Path) -> None:
    """Removes data, and lets the disk finish discarding it before the next measurement."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
    os.sync()
    time.sleep(1)


def stolen_seconds(cpus: set[int]) -> float:
    """How long a VM's host has kept these CPUs from running, in all."""
    names = {f"cpu{cpu}" for cpu in cpus}
    rows = map(str.split, Path("/proc/stat").read_text().splitlines())
    return sum(int(row[8]) for row in rows if row[0] in names) / os.sysconf("SC_CLK_TCK")
