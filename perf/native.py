"""Producers and consumers on one connection of the native protocol, for the loads of scaling.py."""

import itertools
import struct
from dataclasses import dataclass

import wires
from trial import Trial

OPEN_PRODUCER, SEND, SUBSCRIBE, FLOW, ACK = 3, 4, 5, 6, 7
OPENED, RECEIPT, DELIVER = 17, 18, 19
EXCLUSIVE, KEY_SHARED = 0, 3
FLOW_BYTES = 1 << 20


@dataclass(frozen=True)
class Batch:
    body: bytes
    count: int
    checksum: int

    @staticmethod
    def of(messages: list[bytes]) -> "Batch":
        body = b"".join(messages)
        return Batch(body, len(messages), wires.crc32c(body))


def message(payload: bytes, key: bytes | None = None) -> bytes:
    fields = b"\0" if key is None else b"\1" + struct.pack("<I", len(key)) + key
    return struct.pack("<I", len(fields) + len(payload)) + fields + payload


@dataclass(frozen=True)
class Frame:
    header: bytes

    def number(self, table: int, index: int, layout: str) -> int:
        """A field that is left out is 0."""
        vtable = table - struct.unpack_from("<i", self.header, table)[0]
        is_listed = 4 + 2 * index < struct.unpack_from("<H", self.header, vtable)[0]
        at = wires.field_at(self.header, table, index) if is_listed else table
        return 0 if at == table else int(struct.unpack_from(layout, self.header, at)[0])

    @property
    def handle(self) -> int:
        return self.number(wires.follow(self.header, 0), 1, "<I")

    def field(self, index: int, layout: str = "<Q") -> int:
        """Of the command, in the order of schema/native.fbs."""
        command = wires.field_at(self.header, wires.follow(self.header, 0), 3)
        return self.number(wires.follow(self.header, command), index, layout)


class Connection:
    """Sends, grants and acks do not wait. The caller reads what they cause with `expect`."""

    def __init__(self, trial: Trial) -> None:
        self.peer = trial.connect("native")
        self.handles = itertools.count(1)
        self.sequences: dict[int, int] = {}
        self.generations: dict[int, int] = {}
        self.peer.sendall(wires.native_hello())
        self.expect(wires.WELCOME)

    def expect(self, wanted: int) -> Frame:
        command, header = wires.read_native(self.peer)
        if command != wanted:
            raise ConnectionError(f"the broker sent command {command}, not {wanted}: {header!r}")
        return Frame(header)

    def partitions(self, topic: str) -> list[int]:
        return [partition for partition, _ in wires.native_partitions(self.peer, topic)]

    def write(self, handle: int, command: int, *fields: wires.Field, request: int = 0) -> None:
        self.peer.sendall(wires.native_frame(request, command, *fields, handle=handle))

    def open_producer(self, partition: int) -> int:
        return self.open_producers([partition])[0]

    def open_producers(self, partitions: list[int]) -> list[int]:
        handles = [next(self.handles) for _ in partitions]
        for handle, partition in zip(handles, partitions, strict=True):
            self.write(handle, OPEN_PRODUCER, partition, 1, handle, request=handle)
            self.sequences[handle] = 0
        for _ in handles:
            self.expect(OPENED)
        return handles

    def send(self, handle: int, batch: Batch) -> None:
        fields = (self.sequences[handle], batch.count, batch.checksum)
        self.peer.sendall(wires.native_frame(0, SEND, *fields, handle=handle, body=batch.body))
        self.sequences[handle] += batch.count

    def store(self, sends: list[tuple[int, Batch]]) -> None:
        """Sends each batch on its handle, and waits for all the receipts."""
        for handle, batch in sends:
            self.send(handle, batch)
        for _ in sends:
            self.expect(RECEIPT)

    def subscribe(self, partition: int, kind: int, count: int = 1) -> list[int]:
        """Attaches so many consumers to the subscription `s`, from the earliest message."""
        handles = [next(self.handles) for _ in range(count)]
        for handle in handles:
            self.write(handle, SUBSCRIBE, partition, "s", kind, 0, f"c{handle}", request=handle)
        for _ in handles:
            opened = self.expect(OPENED)
            self.generations[opened.handle] = opened.field(0)
        return handles

    def grant(self, handle: int, messages: int, size_bytes: int = FLOW_BYTES) -> None:
        self.write(handle, FLOW, messages, size_bytes)

    def receive(self) -> tuple[int, int]:
        """Acks the next delivery, and returns its handle and its count of messages."""
        frame = self.expect(DELIVER)
        handle, first, count = frame.handle, frame.field(0), frame.field(1, "<I")
        self.write(handle, ACK, self.generations[handle], 0, (first, first + count))
        return handle, count
