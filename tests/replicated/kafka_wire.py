"""Kafka requests to one chosen broker. A client library would go to the leader instead, and hide the answer."""

import io
import socket
import struct
from typing import NamedTuple

FETCH, LIST_OFFSETS, METADATA, OFFSET_FETCH, FIND_COORDINATOR = 1, 2, 3, 9, 10
OFFSET_OUT_OF_RANGE = 1
# Nodes are numbered by broker, with room for a node for each core.
NODES_PER_BROKER = 1024


class Partition(NamedTuple):
    error: int
    leader: int
    epoch: int
    replicas: list[int]
    in_sync: list[int]


class Answer(io.BytesIO):
    def take(self, layout):
        values = struct.unpack(f">{layout}", self.read(struct.calcsize(f">{layout}")))
        return values if len(values) > 1 else values[0]

    def text(self):
        return self.read(max(0, self.take("h"))).decode()

    def numbers(self):
        return [self.take("i") for _ in range(self.take("i"))]

    def skip_to_partition(self):
        """Reads up to the fields of the only partition of the only topic."""
        assert self.take("i") == 1
        self.text()
        assert self.take("ii")[0] == 1


def text(value):
    return struct.pack(">h", len(value)) + value.encode()


def one_partition(topic, partition):
    return struct.pack(">i", 1) + text(topic) + struct.pack(">ii", 1, partition)


class Connection:
    """Each method sends its request at once, and returns a function that waits for the answer."""

    def __init__(self, node, timeout_s):
        self.socket = socket.create_connection((node.host, node.kafka_port), timeout_s)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def request(self, api, version, body, parse):
        frame = struct.pack(">hhi", api, version, 1) + text("tests") + body
        self.socket.sendall(struct.pack(">i", len(frame)) + frame)
        return lambda: parse(Answer(self.read(*struct.unpack(">i", self.read(4)))[4:]))

    def read(self, size):
        data = b""
        while len(data) < size:
            if not (more := self.socket.recv(size - len(data))):
                raise ConnectionError("the broker has closed the connection")
            data += more
        return data

    def end_offset(self, topic, partition):
        """The error code and the offset."""

        def parse(answer):
            answer.skip_to_partition()
            return answer.take("h8xq")

        body = struct.pack(">i", -1) + one_partition(topic, partition) + struct.pack(">q", -1)
        return self.request(LIST_OFFSETS, 1, body, parse)

    def committed_offset(self, group, topic, partition):
        """The error code and the offset. This version has no error for the whole group."""

        def parse(answer):
            answer.skip_to_partition()
            offset, _ = answer.take("q"), answer.text()
            return answer.take("h"), offset

        return self.request(OFFSET_FETCH, 1, text(group) + one_partition(topic, partition), parse)

    def fetch_error(self, topic, partition, offset):
        def parse(answer):
            answer.take("i")
            answer.skip_to_partition()
            return answer.take("h")

        body = struct.pack(">iiiib", -1, 0, 1, 1 << 20, 0) + one_partition(topic, partition)
        return self.request(FETCH, 4, body + struct.pack(">qi", offset, 1 << 20), parse)

    def coordinator(self, group):
        """The error code and the node."""
        return self.request(FIND_COORDINATOR, 0, text(group), lambda answer: answer.take("hi"))

    def partitions(self, topic):
        """By their indexes."""

        def parse(answer):
            for _ in range(answer.take("4xi")):
                answer.take("i"), answer.text(), answer.take("i"), answer.text()
            answer.text()
            assert answer.take("4xih") == (1, 0)
            answer.text()
            found = {}
            for _ in range(answer.take("xi")):
                error, index, leader, epoch = answer.take("hiii")
                found[index] = Partition(error, leader, epoch, answer.numbers(), answer.numbers())
                answer.numbers()
            return found

        return self.request(METADATA, 7, struct.pack(">i", 1) + text(topic) + b"\0", parse)
