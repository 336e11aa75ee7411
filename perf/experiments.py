"""Four questions that each broker is asked through its Java client. load/Experiment.java asks them."""

import subprocess
import time
from pathlib import Path
from typing import Any

import install
import loads
from meter import Meter
from rounds import Setup, table
from schedule import JIT_WARM_UP, prepared, say
from systems import GEMINGA_KAFKA, GEMINGA_PULSAR, KAFKA, PULSAR, RABBITMQ, Server, System

CONSUMERS = [1, 2, 4, 8, 16, 32]
PULSAR_MODES = {
    "order": ["Failover", "Key_Shared", "Shared"],
    "late": ["Exclusive"],
    "scale": ["Shared"],
}
KAFKA_MODES = {
    "order": ["group", "share group"],
    "late": ["group"],
    "scale": ["group", "share group"],
}
# For each question, the ways of consuming that a user of the broker would try.
MODES = {
    GEMINGA_PULSAR: PULSAR_MODES,
    GEMINGA_KAFKA: KAFKA_MODES,
    KAFKA: KAFKA_MODES,
    RABBITMQ: {
        "order": ["single active", "competing"],
        "late": ["competing", "stream"],
        "scale": ["competing"],
    },
    PULSAR: PULSAR_MODES,
}
Seen = dict[str, Any]


def cost(server: Server, load: loads.JavaLoad) -> Seen:
    system, begun = server.system, time.time()
    server.start()
    load.connect(server)
    first_ack_s = load.do("first ack")["acked_unix_s"] - begun
    time.sleep(10)
    home = install.peer(system.product) if system.is_peer else Path(server.setup.binary)
    seen = {
        "install_mib": int(subprocess.check_output(["du", "-sbD", home]).split()[0]) / 2**20,
        "processes": len(server.pids()),
        "first_ack_s": first_ack_s,
        "idle_mib": server.resident_mib(),
    }
    load.work(JIT_WARM_UP[0], 0, 15)
    return seen | {"loaded_mib": server.resident_mib("VmHWM")}


def scale(server: Server, load: loads.JavaLoad, mode: str) -> list[Seen]:
    meter, points = Meter(server.setup, server.pids()), []
    for count in CONSUMERS:
        with meter.sampling():
            answer = load.do(
                "scale", mode=mode, partitions=partitions(server.system), consumers=count
            )
        rates = meter.rates(answer["began_unix_s"], answer["duration_s"])
        busy = {side: rates[f"{side}_busy"] for side in ("broker", "load")}
        points.append({"rates": [taken / answer["duration_s"] for taken in answer["taken"]]} | busy)
    return points


def partitions(system: System) -> int:
    """RabbitMQ has none, and its consumers share one queue."""
    return 1 if system == RABBITMQ else 4


def ask(system: System, setup: Setup) -> Seen:
    modes, count = MODES[system], partitions(system)
    with prepared(system, setup) as server, loads.java_load(setup) as load:
        say("  cost")
        seen: Seen = {"cost": cost(server, load)}
        say("  order")
        seen["order"] = {
            mode: load.do("order", mode=mode, partitions=count) for mode in modes["order"]
        }
        say("  scale")
        seen["scale"] = {mode: scale(server, load, mode) for mode in modes["scale"]}
        say("  a late reader")
        terms = {
            mode: {"topic": f"late-{mode}", "mode": mode, "partitions": count}
            for mode in modes["late"]
        }
        seen["late"] = {mode: load.do("process", **terms[mode]) for mode in terms}
        for reader, moment in enumerate(["at_once", "after_restart"], 1):
            if moment == "after_restart":
                server.restart()
                load.connect(server)
            for mode in terms:
                seen["late"][mode][moment] = load.do("read again", reader=reader, **terms[mode])[
                    "read"
                ]
        return seen


def what_stops_it(point: Seen) -> str:
    rates = point["rates"]
    if idle := sum(rate == 0 for rate in rates):
        return f"{idle} of {len(rates)} consumers got nothing"
    if sum(rates) >= 0.85 * 200 * len(rates):
        return "nothing yet: the consumers' own 5 ms"
    if (side := max(("broker", "load"), key=point.__getitem__)) and point[side] >= 0.9:
        return f"the {side}'s CPU"
    return "consumers waited for messages, with CPU to spare"


def report(found: dict[str, Seen]) -> str:
    def rows(question: str) -> list[tuple[list[str], Any]]:
        every = ((label, seen.get(question, {})) for label, seen in found.items())
        return [([label, mode], one) for label, modes in every for mode, one in modes.items()]

    order = ["second_took", "late_in_key", "late_in_partition", "repeated", "missing"]
    late = ["read", "at_once", "after_restart"]
    costs = {
        "install_mib": ".0f",
        "processes": "d",
        "first_ack_s": ".2f",
        "idle_mib": ".0f",
        "loaded_mib": ".0f",
    }
    sections = [
        "Each was asked once. A topic has 4 partitions, and RabbitMQ has one queue instead.",
        *(
            f"{label}: not run ({seen['absent']})."
            for label, seen in found.items()
            if "absent" in seen
        ),
        "### What order survives when a second consumer joins?",
        "Of 6,000 messages with 16 keys. One is *late* if it was finished after a later one.",
        table(
            [
                "System",
                "Mode",
                "The second took",
                "Late in its key",
                "Late in its partition",
                "Repeated",
                "Missing",
            ],
            [names + [f"{one[key]:,}" for key in order] for names, one in rows("order")],
        ),
        "### Can a reader that is added afterwards see what was processed?",
        "Of 1,000 messages, with each broker's default retention.",
        table(
            ["System", "Mode", "Processed", "A new reader got", "Another, after a restart"],
            [names + [f"{one[key]:,}" for key in late] for names, one in rows("late")],
        ),
        "### How does throughput grow with consumers that take 5 ms a message?",
        "Messages a second. One consumer can take at most 200.",
        table(
            ["System", "Mode", *map(str, CONSUMERS), f"What stops it at {CONSUMERS[-1]}"],
            [
                [
                    *names,
                    *(f"{sum(point['rates']):,.0f}" for point in points),
                    what_stops_it(points[-1]),
                ]
                for names, points in rows("scale")
            ],
        ),
        "### What does each cost to run?",
        (
            "Sizes leave out Java's runtime and include Erlang's. The first ack is timed from starting the broker, "
            "by a Java client that is cold too. Loaded is the peak resident size after 15 s at full rate, which for "
            "Kafka and Pulsar follows the heap that they are given."
        ),
        table(
            ["System", "Installed, MiB", "Processes", "First ack, s", "Idle, MiB", "Loaded, MiB"],
            [
                [label, *(format(seen["cost"][key], form) for key, form in costs.items())]
                for label, seen in found.items()
                if "cost" in seen
            ],
        ),
    ]
    return "\n\n".join(sections)
