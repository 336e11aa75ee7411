"""Kafka's own producer and consumer tools, against Geminga with its sync on and Kafka with its sync off."""

import os
import re
import statistics
import subprocess
from dataclasses import dataclass, replace

import install
import limits
from loads import LoadError
from meter import Meter
from processes import pinned, remove
from rounds import Round, Setup, spread, table, word
from systems import Server, System


@dataclass(frozen=True)
class Case:
    title: str
    size: int
    count: int
    settings: tuple[str, ...] = ()


CASES = [
    Case("100 B", 100, 5_000_000),
    Case("1 KiB", 1024, 1_200_000),
    Case("1 KiB in batches of 128 KiB", 1024, 1_500_000, ("batch.size=131072",)),
]
# Kafka's compiler needs this to have done its work.
WARM_UP = Case("", 1024, 800_000)
PARTITIONS = 16
SYSTEMS = {
    "ours": System("Geminga", "geminga", "kafka"),
    "theirs": System("Kafka", "kafka", "kafka", is_synced=False),
}
SIDES = ["produce", "consume"]
MOST_CPU = 0.5
LEAST_OF_FIO = 0.85


def tool(server: Server, name: str, *flags: object) -> str:
    jars = install.jars("kafka-tools", install.PERF / "peers/kafka-tools/pom.xml")
    java = ["java", "-XX:+UseSerialGC", "-Xms1g", "-Xmx1g", "-cp", f"{jars}/*"]
    java += ["-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", f"org.apache.kafka.tools.{name}"]
    command = [*java, "--bootstrap-server", server.recipe.url, *map(str, flags)]
    done = subprocess.run(
        pinned(server.setup.load_cpus, command), capture_output=True, text=True, check=False
    )
    if done.returncode != 0 or "Exception" in done.stderr:
        raise LoadError(f"{name} failed: {(done.stderr or done.stdout)[-2000:]}")
    return done.stdout


def produce(server: Server, topic: str, case: Case, count: int) -> float:
    payloads = server.setup.directory / "payloads"
    payloads.write_text("\n".join(os.urandom(case.size // 2).hex() for _ in range(1000)))
    flags = ["--topic", topic, "--num-records", count, "--throughput", -1]
    flags += ["--payload-file", payloads, "--warmup-records", count // 3]
    flags += ["--command-property", *case.settings] if case.settings else []
    output = tool(server, "ProducerPerformance", *flags)
    if f"\n{count} records sent" not in f"\n{output}":
        raise LoadError(f"not every record was sent:\n{output[-500:]}")
    return float(re.findall(r"steady state records sent, ([\d.]+) records/sec", output)[-1])


def consume(server: Server, topic: str, _: Case, count: int) -> float:
    output = tool(server, "ConsumerPerformance", "--topic", topic, "--num-records", count)
    names, values = (line.split(", ") for line in output.splitlines()[-2:])
    row = dict(zip(names, values, strict=False))
    if row.get("data.consumed.in.nMsg") != str(count):
        raise LoadError(f"not every record was read:\n{output[-500:]}")
    return float(row["fetch.nMsg.sec"])


def measure_case(server: Server, topic: str, case: Case) -> Round:
    count, figures = case.count // 50 if server.setup.is_quick else case.count, dict[str, float]()
    meter = Meter(server.setup, server.pids())
    tool(server, "TopicCommand", "--create", "--topic", topic, "--partitions", PARTITIONS)
    for side, run in zip(SIDES, (produce, consume), strict=True):
        meter.await_quiet()
        before = meter.broker_seconds()
        figures[f"{side}_per_s"] = run(server, topic, case, count)
        figures[f"{side}_cpu"] = (meter.broker_seconds() - before) / count
    return figures


def measure_round(setup: Setup) -> Round:
    """Both stay up, and take each case in turn."""
    figures, servers = {"fio": limits.write_rate(setup)}, dict[str, Server]()
    try:
        for name, system in SYSTEMS.items():
            (setup.directory / name).mkdir()
            servers[name] = Server(system, replace(setup, directory=setup.directory / name))
            servers[name].start()
        measure_case(servers["theirs"], "warm-up", WARM_UP)
        for number, case in enumerate(CASES):
            for name, server in servers.items():
                found = measure_case(server, f"case-{number}", case)
                figures |= {f"{name}_{number}_{key}": value for key, value in found.items()}
    finally:
        for name, server in servers.items():
            server.stack.close()
            remove(setup.directory / name)
    return figures


def report(rounds: list[Round]) -> tuple[str, bool]:
    rows = []
    for number, case in enumerate(CASES):
        for side in SIDES:
            ours, theirs, our_cpu, their_cpu = (
                [one[f"{name}_{number}_{side}_{figure}"] for one in rounds]
                for figure in ("per_s", "cpu")
                for name in SYSTEMS
            )
            rates = [a / b for a, b in zip(ours, theirs, strict=True)]
            costs = [a / b for a, b in zip(our_cpu, their_cpu, strict=True)]
            of_fio = [a * case.size / one["fio"] for a, one in zip(ours, rounds, strict=True)]
            is_at_disk = side == "produce" and statistics.median(of_fio) >= LEAST_OF_FIO
            rows.append(
                [
                    f"{side.title()} {case.title}",
                    " / ".join(f"{statistics.median(one):,.0f}" for one in (ours, theirs)),
                    spread(rates, " times"),
                    word(statistics.median(rates) >= 1 or is_at_disk),
                    " / ".join(
                        f"{statistics.median(one) * 1e6:.2f}" for one in (our_cpu, their_cpu)
                    ),
                    spread(costs, " times"),
                    word(statistics.median(costs) <= MOST_CPU),
                ]
            )
    head = ["Work", "A second, Geminga / Kafka", "Rate", "Met", "CPU us a message", "CPU", "Met"]
    fio = spread([one["fio"] / 1e6 for one in rounds], " MB/s")
    text = f"{table(head, rows)}\n\nfio's synced writes: {fio}."
    return text, all(word(False) not in row for row in rows)
