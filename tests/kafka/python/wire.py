"""A client on a bare socket, for requests that no library would send, and answers that they hide."""

import io
import socket
import struct
from typing import NamedTuple

from harness import BOOTSTRAP, CODECS, DEADLINE_S, OPENED, Error, Record, eventually, now_ms
from kafka.record import MemoryRecords
from kafka.record.default_records import DefaultRecordBatchBuilder
from kafka.record.util import calc_crc32c

PRODUCE, FETCH, METADATA, SASL_HANDSHAKE, API_VERSIONS = 0, 1, 3, 17, 18
INIT_PRODUCER_ID, SASL_AUTHENTICATE = 22, 36
# Where a batch has these.
CRC, ATTRIBUTES, LAST_OFFSET_DELTA, COUNT = 17, 21, 23, 57


def pack(layout, *fields):
    return struct.pack(f">{layout}", *fields)


def string(text):
    return pack("h", len(text.encode())) + text.encode()


def blob(data):
    return pack("i", len(data)) + data


def batch(records, codec="none", producer=-1, epoch=-1, sequence=-1):
    builder = DefaultRecordBatchBuilder(
        2, CODECS.index(codec), False, producer, epoch, sequence, 1 << 30
    )
    for n, record in enumerate(records):
        builder.append(n, record.time or now_ms(), record.key, record.value, list(record.headers))
    return bytes(builder.build())


def patched(data, at, replacement):
    """A batch with some bytes replaced, and a checksum that fits them."""
    data = data[:at] + replacement + data[at + len(replacement) :]
    return data[:CRC] + pack("I", calc_crc32c(data[ATTRIBUTES:])) + data[ATTRIBUTES:]


class Answer(io.BytesIO):
    def take(self, layout):
        fields = struct.unpack(f">{layout}", self.read(struct.calcsize(f">{layout}")))
        return fields if len(fields) > 1 else fields[0]

    def string(self):
        return self.read(max(self.take("h"), 0)).decode()

    def blob(self):
        return self.read(max(self.take("i"), 0))

    def enter_partition(self):
        """Steps to the fields of the only partition of the only topic."""
        assert (self.take("i"), bool(self.string()), self.take("ii")) == (1, True, (1, 0))

    def finish(self):
        assert self.read() == b""


class Produced(NamedTuple):
    error: int
    offset: int
    throttle_ms: int = 0


class Fetched(NamedTuple):
    error: int
    end: int
    stable: int
    start: int | None
    throttle_ms: int
    data: bytes

    @property
    def records(self):
        batches, records = MemoryRecords(self.data), []
        while (found := batches.next_batch()) is not None:
            assert found.validate_crc()
            records += [
                Record(r.value, r.key, tuple(r.headers), r.timestamp, r.offset) for r in found
            ]
        return records


class Wire:
    """A `send_` method does not wait. Answers are then read in the order of their requests."""

    def __init__(self, address=BOOTSTRAP):
        host, port = address.rsplit(":", 1)
        self.socket = OPENED.enter_context(socket.create_connection((host, port), DEADLINE_S))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sent, self.awaited = 0, []

    def send(self, api, version, body=b"", answered=True):
        self.sent += 1
        self.awaited += [self.sent] * answered
        self.socket.sendall(blob(pack("hhi", api, version, self.sent) + string("wire") + body))

    def exactly(self, size):
        data = b""
        while len(data) < size:
            data += (more := self.socket.recv(size - len(data)))
            if not more:
                raise ConnectionError("the broker has closed the connection")
        return data

    def receive(self):
        answer = Answer(self.exactly(Answer(self.exactly(4)).take("i")))
        assert answer.take("i") == self.awaited.pop(0)
        return answer

    def call(self, api, version, body=b""):
        self.send(api, version, body)
        return self.receive()

    def is_closed(self):
        """Waits for the broker to close the connection, or to send something."""
        try:
            return self.socket.recv(1, socket.MSG_PEEK) == b""
        except ConnectionError:
            return True

    def send_produce(self, topic, data, acks=-1, version=7):
        body = pack("hhii", -1, acks, 30_000, 1) + string(topic) + pack("ii", 1, 0) + blob(data)
        self.send(PRODUCE, version, body, answered=acks != 0)

    def produced(self, version=7):
        answer = self.receive()
        answer.enter_partition()
        error, offset, *_ = answer.take("hqqq" if version >= 5 else "hqq")
        if version >= 8:
            for _ in range(answer.take("i")):
                answer.take("i"), answer.string()
            answer.string()
        outcome = Produced(error, offset, answer.take("i"))
        answer.finish()
        return outcome

    def produce(self, topic, data, acks=-1, version=7):
        self.send_produce(topic, data, acks, version)
        return self.produced(version)

    def append(self, topic, records, codec="none"):
        """Writes the records as one batch."""
        assert self.produce(topic, batch(records, codec)).error == 0

    def send_fetch(
        self, topic, offset, version=11, wait_ms=0, least=1, most=1 << 24, partition_most=1 << 24
    ):
        fields = [
            (4, pack("iiiib", -1, wait_ms, least, most, 1)),
            (7, pack("ii", 0, -1)),
            (4, pack("i", 1) + string(topic) + pack("ii", 1, 0)),
            (9, pack("i", -1)),
            (4, pack("q", offset)),
            (5, pack("q", -1)),
            (4, pack("i", partition_most)),
            (7, pack("i", 0)),
            (11, string("")),
        ]
        self.send(FETCH, version, b"".join(data for since, data in fields if version >= since))

    def fetched(self, version=11):
        answer = self.receive()
        throttle_ms = answer.take("i")
        if version >= 7:
            assert answer.take("hi") == (0, 0)
        answer.enter_partition()
        error, end, stable = answer.take("hqq")
        start = answer.take("q") if version >= 5 else None
        assert answer.take("i") in (-1, 0), "no transaction was aborted"
        if version >= 11:
            assert answer.take("i") == -1, "no other replica is preferred"
        outcome = Fetched(error, end, stable, start, throttle_ms, answer.blob())
        answer.finish()
        return outcome

    def fetch(self, topic, offset, version=11, **limits):
        self.send_fetch(topic, offset, version, **limits)
        return self.fetched(version)

    def new_producer(self):
        """Returns a producer id, whose epoch is 0."""
        answers = []

        def ask():
            answers.append(self.call(INIT_PRODUCER_ID, 1, pack("hi", -1, 60_000)).take("ihqh"))
            return answers[-1][1] != Error.COORDINATOR_LOAD_IN_PROGRESS

        eventually(ask)
        _, error, producer, epoch = answers[-1]
        assert (error, epoch) == (0, 0)
        return producer

    def log_in(self, user, password):
        """Returns the error code, and for how many milliseconds the login holds."""
        assert self.call(SASL_HANDSHAKE, 1, string("PLAIN")).take("h") == 0
        answer = self.call(SASL_AUTHENTICATE, 1, blob(f"\0{user}\0{password}".encode()))
        error, _, _ = answer.take("h"), answer.string(), answer.blob()
        return error, answer.take("q")
