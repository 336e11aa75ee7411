"""What clients saw of one topic, and the checks that it must pass whatever happened to the brokers.

A payload is PRODUCER:NUMBER, and each producer counts up and deduplicates.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

# A Kafka offset, or a Pulsar ledger, entry and place in the batch.
Offset = tuple[int, ...]


class Message(NamedTuple):
    partition: int
    # A receipt for a resend may have none.
    offset: Offset | None
    payload: str


class Reading(NamedTuple):
    """A consumer got a message, or the broker confirmed that consumer's ack of it."""

    consumer: str
    message: Message
    is_confirmation: bool = False


@dataclass
class History:
    """Each list is in the order of events. Threads only append, so none needs a lock."""

    sent: list[str] = field(default_factory=list)
    acked: list[Message] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)

    def so_far(self) -> "History":
        """Sends are copied last, so that nothing in the copy comes before its send."""
        readings, acked = list(self.readings), list(self.acked)
        return History(list(self.sent), acked, readings)

    def unread(self, consumer: str, wanted: Iterable[Message]) -> list[Message]:
        got = {one.message.payload for one in list(self.readings) if one.consumer == consumer}
        return [message for message in wanted if message.payload not in got]


def number_of(payload: str) -> tuple[str, int]:
    producer, _, number = payload.rpartition(":")
    return producer, int(number)


def check(history: History, log: list[Message]) -> list[str]:
    """Every fault in a history, given the whole topic as it was read afterwards."""
    read = [one.message for one in history.readings]
    return [
        *missing("lost", history.acked, log),
        *missing("withdrawn", read, log),
        *missing_sends(history.sent, [*history.acked, *read]),
        *clashes([*history.acked, *read, *log]),
        *disorder(log),
        *redeliveries(history.readings),
    ]


def missing(fault: str, seen: list[Message], log: list[Message]) -> Iterator[str]:
    kept = {message.payload for message in log}
    for message in dict.fromkeys(seen):
        if message.payload not in kept:
            yield f"{fault}: {message} is not in the topic"


def missing_sends(sent: list[str], seen: list[Message]) -> Iterator[str]:
    for payload in sorted({message.payload for message in seen} - set(sent)):
        yield f"invented: nobody sent {payload}"


def clashes(seen: list[Message]) -> Iterator[str]:
    payloads, places = defaultdict(set), defaultdict(set)
    for partition, offset, payload in seen:
        if offset is not None:
            payloads[partition, offset].add(payload)
            places[payload].add((partition, offset))
    for place, found in payloads.items():
        if len(found) > 1:
            yield f"overwritten: {place} has held {sorted(found)}"
    for payload, where in places.items():
        if len(where) > 1:
            yield f"duplicated: {payload} has been at {sorted(where)}"


def disorder(log: list[Message]) -> Iterator[str]:
    last: dict[tuple[int, str], int] = {}
    for message in log:
        producer, number = number_of(message.payload)
        if number < (before := last.get((message.partition, producer), -1)):
            yield f"reordered: {message} comes after number {before}"
        last[message.partition, producer] = number


def redeliveries(readings: list[Reading]) -> Iterator[str]:
    confirmed = set()
    for consumer, message, is_confirmation in readings:
        if is_confirmation:
            confirmed.add((consumer, message.payload))
        elif (consumer, message.payload) in confirmed:
            yield f"redelivered: {consumer} got {message} after its ack was confirmed"
