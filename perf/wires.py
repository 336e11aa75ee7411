"""Raw frames of the native and Kafka protocols, for loads that no client library would make."""

import socket
import struct
from functools import cache

HELLO, LOOKUP, LOCATE, FETCH, PING, WELCOME, TOPIC, DONE = 1, 2, 12, 13, 14, 15, 16, 23
KAFKA_PRODUCE, KAFKA_FETCH = 0, 1

# A pair is a list of one range of offsets.
Field = int | str | tuple[int, int] | None


def read_exactly(peer: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (more := peer.recv(min(size - len(data), 1 << 20))):
            raise ConnectionError("the broker has closed the connection")
        data += more
    return bytes(data)


def put_table(out: bytearray, fields: list[Field]) -> int:
    """Appends a FlatBuffers table with 8 bytes for each field, and returns where it starts."""
    vtable = len(out)
    places = [0 if field is None else 8 * (index + 1) for index, field in enumerate(fields)]
    out += struct.pack(f"<{2 + len(fields)}H", 4 + 2 * len(fields), 8 + 8 * len(fields), *places)
    out += bytes(-len(out) % 8)
    start = len(out)
    out += struct.pack("<q", start - vtable)
    for field in fields:
        out += struct.pack("<Q", field if isinstance(field, int) else 0)
    for place, field in zip(places, fields, strict=True):
        if isinstance(field, str):
            struct.pack_into("<I", out, start + place, len(out) - start - place)
            out += struct.pack("<I", len(field)) + field.encode() + b"\0"
            out += bytes(-len(out) % 8)
        elif isinstance(field, tuple):
            struct.pack_into("<I", out, start + place, len(out) + 4 - start - place)
            out += struct.pack("<4xIQQ", 1, *field)
    return start


def native_frame(
    request: int, command: int, *fields: Field, handle: int = 0, body: bytes = b""
) -> bytes:
    """The fields are in the order of schema/native.fbs."""
    out = bytearray(b"\0\0\0\0GMNG")
    frame = put_table(out, [request, handle, command, 0])
    struct.pack_into("<I", out, 0, frame)
    struct.pack_into("<I", out, frame + 32, put_table(out, list(fields)) - frame - 32)
    return struct.pack("<II", len(out), len(body)) + out + body


def native_hello(token: str | None = None, user: str | None = None, password: str = "") -> bytes:
    return native_frame(0, HELLO, 1, 1, None, token, user, password)


def field_at(header: bytes, table: int, index: int) -> int:
    vtable = table - struct.unpack_from("<i", header, table)[0]
    return table + int(struct.unpack_from("<H", header, vtable + 4 + 2 * index)[0])


def follow(header: bytes, at: int) -> int:
    return at + int(struct.unpack_from("<I", header, at)[0])


def read_native(peer: socket.socket) -> tuple[int, bytes]:
    """The next frame's command and header."""
    header_size, body_size = struct.unpack("<II", read_exactly(peer, 8))
    header = read_exactly(peer, header_size + body_size)[:header_size]
    return header[field_at(header, follow(header, 0), 2)], header


def native_partitions(peer: socket.socket, topic: str) -> list[tuple[int, int]]:
    """Each partition's id and shard."""
    peer.sendall(native_frame(1, LOOKUP, topic))
    return read_native_partitions(peer)


def read_native_partitions(peer: socket.socket) -> list[tuple[int, int]]:
    """Reads the answer to a lookup."""
    command, header = read_native(peer)
    if command != TOPIC:
        raise ConnectionError(f"the broker answered a lookup with command {command}: {header!r}")
    answer = follow(header, field_at(header, follow(header, 0), 3))
    listed = follow(header, field_at(header, answer, 1))
    (count,) = struct.unpack_from("<I", header, listed)
    return list(struct.iter_unpack("<QI4x", header[listed + 4 : listed + 4 + 16 * count]))


@cache
def crc_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [entry >> 1 ^ (0x82F63B78 if entry & 1 else 0) for entry in table]
    return table


def crc32c(data: bytes) -> int:
    crc, table = 0xFFFFFFFF, crc_table()
    for byte in data:
        crc = table[(crc ^ byte) & 255] ^ crc >> 8
    return crc ^ 0xFFFFFFFF


def kafka_text(text: str) -> bytes:
    return struct.pack(">h", len(text)) + text.encode()


def kafka_blob(data: bytes) -> bytes:
    return struct.pack(">i", len(data)) + data


def kafka_frame(api: int, version: int, body: bytes) -> bytes:
    """For the versions that are not compact."""
    return kafka_blob(struct.pack(">hhi", api, version, 1) + kafka_text("bounds") + body)


def read_kafka(peer: socket.socket) -> bytes:
    """The next answer, without its header."""
    return read_exactly(peer, *struct.unpack(">i", read_exactly(peer, 4)))[4:]


def kafka_batch(value: bytes, producer_id: int = -1) -> bytes:
    """One record. With an id it is an idempotent producer's first."""

    def sized(data: bytes) -> bytes:
        number, length = 2 * len(data), b""
        while number > 127:
            number, length = number >> 7, length + bytes([number & 127 | 128])
        return length + bytes([number]) + data

    first = -1 if producer_id < 0 else 0
    body = struct.pack(">hiqqqhii", 0, 0, 1, 1, producer_id, first, first, 1)
    body += sized(b"\0\0\0\1" + sized(value) + b"\0")
    return bytes(8) + kafka_blob(struct.pack(">ibI", -1, 2, crc32c(body)) + body)


def kafka_produce(topic: str, batch: bytes, partitions: int = 1, first: int = 0) -> bytes:
    """The batch goes to each of so many partitions, from `first` on."""
    head = struct.pack(">hhii", -1, -1, 30_000, 1) + kafka_text(topic)
    parts = [
        struct.pack(">i", index) + kafka_blob(batch) for index in range(first, first + partitions)
    ]
    return kafka_frame(KAFKA_PRODUCE, 3, head + struct.pack(">i", partitions) + b"".join(parts))


def read_kafka_receipt(peer: socket.socket) -> None:
    """Raises unless the last partition of a Produce request has stored its batch."""
    if code := struct.unpack(">h", read_kafka(peer)[-22:-20])[0]:
        raise ConnectionError(f"a send was refused with Kafka's code {code}")


def kafka_session_fetch(topic: str, partitions: int, session: int, epoch: int) -> bytes:
    """A fetch in a fetch session, with the clients' default wait. Only epoch 0 lists the partitions."""
    head = struct.pack(">iiiibii", -1, 500, 1, 50 << 20, 0, session, epoch)
    if epoch:
        return kafka_frame(KAFKA_FETCH, 7, head + bytes(8))
    parts = b"".join(struct.pack(">iqqi", index, 0, 0, 1 << 20) for index in range(partitions))
    topics = struct.pack(">i", 1) + kafka_text(topic) + struct.pack(">i", partitions) + parts
    return kafka_frame(KAFKA_FETCH, 7, head + topics + bytes(4))


def kafka_fetch(topic: str, partitions: int, wait_ms: int, first: int = 0) -> bytes:
    head = struct.pack(">iiiibi", -1, wait_ms, 1, 50 << 20, 0, 1) + kafka_text(topic)
    parts = [struct.pack(">iqi", index, 0, 1 << 20) for index in range(first, first + partitions)]
    return kafka_frame(KAFKA_FETCH, 4, head + struct.pack(">i", partitions) + b"".join(parts))
