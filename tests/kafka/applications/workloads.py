"""Endless inputs, each with the exact output that an application must make of what has been sent.

A workload counts its input in steps. `goal` grows with them, and `progress` reaches `goal` when the
committed output covers every step.
"""

import json
import random
import time
from collections import Counter, defaultdict
from itertools import pairwise

PARTITIONS = 4


def by_key(records):
    """Each key's values, in the order of their partition."""
    found = defaultdict(list)
    for record in records:
        found[(record.key() or b"").decode()].append(record.value().decode())
    return dict(found)


class Workload:
    """By default, each key must get exactly the expected values, in their order."""

    topics = (("input", PARTITIONS), ("output", PARTITIONS))

    def __init__(self):
        self.steps, self.goal, self.progress = 0, 0, 0
        self.expected = defaultdict(list)

    def send(self, producer):
        """Sends the input of the step with the number `steps`."""
        raise NotImplementedError

    def expect(self, key, value):
        self.expected[key].append(value)
        self.goal += 1

    def note(self, record):
        """Counts a committed record of the output."""
        self.progress += 1

    def check(self, records):
        assert by_key(records) == dict(self.expected)


class UpperCase(Workload):
    def send(self, producer):
        key = str(self.steps % 23)
        value = f"{key}:record-{self.steps}"
        producer.produce("input", value, key)
        self.expect(key, value.upper())


class Lines(Workload):
    """Lines are appended to a file. Their records have no keys, so only one partition keeps their order."""

    topics = (("output", 1),)

    def __init__(self, path):
        super().__init__()
        self.path = path
        path.touch()

    def send(self, producer):
        line = f"line-{self.steps}"
        with self.path.open("a") as file:
            file.write(f"{line}\n")
        value = {"schema": {"type": "string", "optional": False}, "payload": line}
        self.expect("", json.dumps(value, separators=(",", ":")))


class Words(Workload):
    """Streams merges a word's updates between commits, so its counts may skip numbers but never repeat."""

    def __init__(self):
        super().__init__()
        self.random, self.counts, self.latest = random.Random(1), Counter(), Counter()

    def send(self, producer):
        words = [f"word-{self.random.randrange(50)}" for _ in range(3)]
        producer.produce("input", " ".join(words), partition=self.steps % PARTITIONS)
        self.counts.update(words)
        self.goal += len(words)

    def note(self, record):
        self.latest[record.key()] = int(record.value())
        self.progress = self.latest.total()

    def check(self, records):
        found = {word: [*map(int, counts)] for word, counts in by_key(records).items()}
        assert {word: counts[-1] for word, counts in found.items()} == dict(self.counts)
        for word, counts in found.items():
            assert all(before < after for before, after in pairwise(counts)), (word, counts)


class OrdersAndPayments(Workload):
    """An order is sent long before its payment, so after a kill only restored state can join the two.

    Every fifth payment is a millisecond too late for the window of a minute, and the others are just in time.
    """

    topics = (("orders", PARTITIONS), ("payments", PARTITIONS), ("output", PARTITIONS))
    LEAD_STEPS = 500
    WINDOW_MS = 60_000

    def __init__(self):
        super().__init__()
        self.start_ms, self.orders = int(time.time() - 600) * 1000, 0

    def send(self, producer):
        while self.orders <= self.steps + self.LEAD_STEPS:
            self.produce(producer, "orders", self.orders, 0)
            self.orders += 1
        is_late = self.steps % 5 == 0
        self.produce(producer, "payments", self.steps, self.WINDOW_MS + is_late)
        if not is_late:
            self.expect(str(self.steps), f"orders-{self.steps}+payments-{self.steps}")

    def produce(self, producer, topic, number, delay_ms):
        time_ms = self.start_ms + 10 * number + delay_ms
        producer.produce(topic, f"{topic}-{number}", str(number), timestamp=time_ms)
