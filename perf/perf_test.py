"""Runs RabbitMQ's PerfTest with persistent messages and confirms, and reads the line that it prints each second."""

import re
import statistics
import subprocess
import time

import install
from loads import LoadError
from meter import Meter
from processes import started
from rounds import Round
from systems import Server

CONFIRM_LATENCY = re.compile(r"confirm latency: \d+/(\d+)/\d+/\d+/(\d+) ")
RATE = re.compile(r"(confirmed|received): (\d+) msg/s")


def read_line(line: str) -> Round:
    """The figures of one second. Any other line has none."""
    figures: Round = {name: int(rate) for name, rate in RATE.findall(line)}
    if latency := CONFIRM_LATENCY.search(line):
        figures |= {"p50_us": int(latency[1]), "p99_us": int(latency[2])}
    return figures


def run(server: Server, queue: str, kind: str, *flags: str) -> list[tuple[float, Round]]:
    """Returns each second's figures, with the time at which it ended."""
    command = ["java", "-Xms1g", "-Xmx1g", "-XX:+UseParallelGC", "-cp", f"{install.perf_test()}/*"]
    command += ["com.rabbitmq.perf.PerfTest", "--uri", server.recipe.url, "--queue", queue]
    command += ["--queue-args", f"x-queue-type={kind}", "--auto-delete", "false"]
    command += ["--flag", "persistent", *flags]
    with started(server.setup.as_load(command), stderr=subprocess.STDOUT) as process:
        assert process.stdout
        lines = [(time.time(), line) for line in process.stdout]
        if process.wait() != 0:
            raise LoadError("".join(line for _, line in lines[-5:]))
    return [(at, figures) for at, line in lines if (figures := read_line(line))]


def measure(server: Server, queue: str, kind: str, *flags: str) -> Round:
    """A run of 1 KiB messages. A message counts once it has been both confirmed and received."""
    setup, meter = server.setup, Meter(server.setup, server.pids())
    duration_s = round(setup.warm_up_s + setup.seconds) + 1
    with meter.sampling():
        lines = run(server, queue, kind, "--size", "1024", "--time", str(duration_s), *flags)
    # The last second may have been cut short.
    (began, _), *kept = lines[round(setup.warm_up_s) - 1 : duration_s - 1]
    seconds = [figures for _, figures in kept]
    per_s = min(statistics.mean(one[name] for one in seconds) for name in ("confirmed", "received"))
    if not per_s:
        raise LoadError(f"nothing got through {server.system.label} in the time")
    rates = meter.rates(began, kept[-1][0] - began)
    return {
        "per_s": per_s,
        "cpu_us": rates["broker_cpu"] / per_s * 1e6,
        "load_busy": rates["load_busy"],
        **{name: statistics.median(one[name] for one in seconds) for name in ("p50_us", "p99_us")},
    }
