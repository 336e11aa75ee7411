#!/usr/bin/env python3
"""Measures storage at scale, and prints the storage table of docs/performance.md.

It needs fio and taskset, two CPUs, 25 GiB of free disk, and 11,000 open files.
--quick runs one round and not three, at the same sizes. It exits with 1 if a target is missed.
"""

import json
import os
import resource
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import limits
from broker import Broker, Setup, running, serving
from processes import pinned
from rounds import ROOT, Round, measure, spread

LOAD = ROOT / "target/release/examples/storage_load"
MIB = 1 << 20
BUDGET = ["--memory", "512M"]


def load(setup: Setup, broker: Broker, name: str, count: int) -> float:
    """Returns the seconds that it took."""
    command = pinned(setup.load_cpu, [str(LOAD), broker.urls[1], name, str(count)])
    return float(subprocess.check_output(command))


def admin(setup: Setup, broker: Broker, words: str) -> str:
    return subprocess.check_output([setup.binary, *words.split(), *broker.urls], text=True)


def kill(broker: Broker) -> None:
    os.kill(broker.pid, signal.SIGKILL)


def forget_cache(setup: Setup) -> None:
    """Indexes, checkpoints and the catalog would otherwise be read from memory."""
    for path in filter(Path.is_file, setup.data.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def first_ack_s(setup: Setup, broker: Broker, begun: float) -> float:
    subprocess.run([setup.binary, "produce", "first", *broker.urls], input=b"x\n", check=True)
    return time.monotonic() - begun


def topics(setup: Setup, count: int) -> Round:
    with running(setup, [setup.broker_cpu]) as broker:
        empty_mib = broker.resident_mib()
        figures = {"s": load(setup, broker, "topics", count)}
        time.sleep(3)
        before = broker.cpu_seconds()
        time.sleep(setup.seconds)
        figures["idle"] = (broker.cpu_seconds() - before) / setup.seconds * 100
        figures["mib"] = broker.resident_mib() - empty_mib
        figures["descriptors"] = len(os.listdir(f"/proc/{broker.pid}/fd"))
        figures["files"] = sum(map(Path.is_file, setup.data.rglob("*")))
        kill(broker)
    forget_cache(setup)
    begun = time.monotonic()
    with serving(setup, [setup.broker_cpu]) as broker:
        figures["restart"] = first_ack_s(setup, broker, begun)
        last = json.loads(
            admin(setup, broker, f"subscriptions describe topic-{count - 1} s --json")
        )
        if last["msgBacklog"] != 1:
            raise RuntimeError("a topic has lost its message")
    return figures


def backlog(setup: Setup, mebibytes: int, partitions: int) -> Round:
    with running(setup, [setup.broker_cpu], *BUDGET) as broker:
        admin(setup, broker, f"topics create backlog --partitions {partitions}")
        admin(setup, broker, "subscriptions create backlog s")
        load(setup, broker, "fill", mebibytes)
        kill(broker)
    forget_cache(setup)
    begun = time.monotonic()
    with serving(setup, [setup.broker_cpu], *BUDGET) as broker:
        figures = {"restart": first_ack_s(setup, broker, begun)}
        figures["s"] = load(setup, broker, "drain", mebibytes)
        return figures | {"mib": broker.resident_mib("VmHWM")}


def holes(setup: Setup) -> Round:
    """The load fails if a confirmed ack is undone."""
    with running(setup, [setup.broker_cpu]) as broker:
        load(setup, broker, "make-holes", 1_000_000)
        kill(broker)
    begun = time.monotonic()
    with serving(setup, [setup.broker_cpu]) as broker:
        figures = {"restart": first_ack_s(setup, broker, begun)}
        load(setup, broker, "check-holes", 1_000_000)
        return figures


def connections(setup: Setup, count: int) -> Round:
    with serving(setup, [setup.broker_cpu]) as broker:
        empty_mib = broker.resident_mib()
        seconds = load(setup, broker, "connections", count)
        return {"s": seconds, "mib": broker.resident_mib("VmHWM") - empty_mib}


def device_written_bytes(directory: Path) -> int:
    """By everything, the file system's own writes included."""
    device = directory.stat().st_dev
    counts = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat").read_text()
    return int(counts.split()[6]) * 512


def churn(setup: Setup, mebibytes: int) -> Round:
    with serving(setup, [setup.broker_cpu], "--retention-time", "0") as broker:
        admin(setup, broker, "topics create busy --partitions 16")
        admin(setup, broker, "subscriptions create busy s")
        admin(setup, broker, "subscriptions create thin s")
        before = device_written_bytes(setup.directory)
        load(setup, broker, "churn", mebibytes)
        # Twice the grace, and time for the last pack.
        time.sleep(45)
        written_bytes = device_written_bytes(setup.directory) - before
        taken_bytes = int(subprocess.check_output(["du", "-sB1", setup.data]).split()[0])
        counted_bytes = json.loads(admin(setup, broker, "du --json"))["totalBytes"]
        load(setup, broker, "drain-thin", mebibytes)
        return {
            "amplification": written_bytes / (mebibytes * (MIB + 1024)),
            "mib": taken_bytes / MIB,
            "live_mib": mebibytes / 1024,
            "du_error": abs(counted_bytes - taken_bytes),
        }


def measure_round(setup: Setup) -> Round:
    def fio() -> Round:
        return {"rate": limits.read_rate(setup.directory, setup.broker_cpu)}

    steps: dict[str, Callable[[], Round]] = {
        "few_topics": lambda: topics(setup, 10_000),
        "topics": lambda: topics(setup, 100_000),
        "few_connections": lambda: connections(setup, 1000),
        "connections": lambda: connections(setup, 10_000),
        "holes": lambda: holes(setup),
        "few_backlog": lambda: backlog(setup, 1024, 16),
        "backlog": lambda: backlog(setup, 10_240, 16),
        "fio": fio,
        "lone": lambda: backlog(setup, 10_240, 1),
        "churn": lambda: churn(setup, 20_480),
    }
    figures: Round = {}
    for name, step in steps.items():
        found = step()
        print(f"  {name}: {json.dumps(found)}", file=sys.stderr, flush=True)
        figures |= {f"{name}_{key}": value for key, value in found.items()}
    return figures


def report(rounds: list[Round]) -> bool:
    """Prints medians, each with its range. True if all is met."""
    lines, is_all_met = ["| Work | Measured | Target | Met |", "|---|---|---|---|"], True

    def row(
        work: str, figure: Callable[[Round], float], unit: str, digits: int, bound: float
    ) -> None:
        nonlocal is_all_met
        values, is_floor = list(map(figure, rounds)), unit.startswith("% of")
        median = statistics.median(values)
        is_met = median >= bound if is_floor else median <= bound
        is_all_met &= is_met
        target = f"at {'least' if is_floor else 'most'} {bound:g}"
        cells = [work, spread(values, unit, digits), target, "yes" if is_met else "NO"]
        lines.append(f"| {' | '.join(cells)} |")

    def ratio(name: str) -> Callable[[Round], float]:
        return lambda r: r[name] / r[f"few_{name}"]

    def of_fio(name: str) -> Callable[[Round], float]:
        return lambda r: 100 * 10_240 * MIB / r[name] / r["fio_rate"]

    row("100,000 topics, to create", lambda r: r["topics_s"], " s", 1, 60)
    row("Resident, for each", lambda r: r["topics_mib"] * 1024 / 100_000, " KiB", 1, 4)
    row("Files, in all", lambda r: r["topics_files"], "", 0, 100)
    row("Descriptors, in all", lambda r: r["topics_descriptors"], "", 0, 100)
    row("Idle CPU", lambda r: r["topics_idle"], "%", 2, 2)
    row("Restart with them", lambda r: r["topics_restart"], " s", 2, 5)
    row("Restart with 10 GiB", lambda r: r["backlog_restart"], " s", 2, 2)
    row("Restart with 1,000,000 ack holes, none undone", lambda r: r["holes_restart"], " s", 2, 2)
    row("Draining 10 GiB cold, 16 partitions", of_fio("backlog_s"), "% of fio", 0, 60)
    row("The same, one partition", of_fio("lone_s"), "% of fio", 0, 60)
    row("Peak resident in those", lambda r: max(r["backlog_mib"], r["lone_mib"]), " MiB", 0, 512)
    row("Written for each byte produced", lambda r: r["churn_amplification"], "", 3, 1.15)
    allowed_mib = 2 * rounds[0]["churn_live_mib"] + 1024
    row(
        "On disk after 20 GiB, with 20 MiB pinned", lambda r: r["churn_mib"], " MiB", 0, allowed_mib
    )
    row("`geminga du` less the system's `du`", lambda r: r["churn_du_error"], " B", 0, 0)
    for name in ["topics", "backlog", "connections"]:
        row(f"Ten times the {name}, time", ratio(f"{name}_s"), " times", 1, 10)
        row(f"Ten times the {name}, memory", ratio(f"{name}_mib"), " times", 1, 10)
    print("\n".join(lines))
    print(f"\nfio's direct reads: {spread([r['fio_rate'] / 1e6 for r in rounds], ' MB/s')}")
    return is_all_met


def prepare() -> None:
    build = ["cargo", "build", "--release", "--locked", "--example", "storage_load"]
    subprocess.run(build, cwd=ROOT, check=True)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


if __name__ == "__main__":
    sys.exit(measure(__doc__, ["fio"], measure_round, report, prepare))
