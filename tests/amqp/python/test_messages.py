"""Properties, headers and bodies arrive as they were sent."""

import random
import struct
from datetime import UTC, datetime
from decimal import Decimal

import pika
import pytest
from harness import (
    Consumer,
    bound_queue,
    declare_exchange,
    expect_channel_error,
    get,
    publish,
    wait_for_ready,
)
from pika import spec
from wire import field, publish_frames, sized

FULL_FRAME_BYTES = 131_072 - 8
PROPERTIES = {
    "content_type": "application/json",
    "content_encoding": "gzip",
    "headers": {"name": "value"},
    "delivery_mode": 2,
    "priority": 7,
    "correlation_id": "correlation",
    "reply_to": "replies",
    "expiration": "600000",
    "message_id": "é" * 127,
    "timestamp": 1_700_000_000,
    "type": "order.created",
    "user_id": "guest",
    "app_id": "shop",
    "cluster_id": "unused",
}
# In the order of their names, since RabbitMQ may sort a table.
TYPED_VALUES = {
    b"A": sized(b"t\x01" + b"S" + sized(b"nested")),
    b"B": b"\xff",
    b"D": struct.pack(">BI", 2, 314),
    b"F": sized(field(b"inner", b"V")),
    b"I": struct.pack(">i", -(2**31)),
    b"S": sized(b"\xff not UTF-8"),
    b"T": struct.pack(">Q", 1_700_000_000),
    b"V": b"",
    b"b": b"\x80",
    b"d": struct.pack(">d", 0.1),
    b"f": struct.pack(">f", 1.5),
    b"i": struct.pack(">I", 2**32 - 1),
    b"l": struct.pack(">q", -(2**63)),
    b"s": struct.pack(">h", -2),
    b"t": b"\x01",
    b"u": struct.pack(">H", 65_535),
    b"x": sized(b"\x00\xce"),
}


@pytest.mark.parametrize("names", [[], list(PROPERTIES), *([name] for name in PROPERTIES)], ids=str)
def test_exactly_the_sent_properties_arrive(channel, queue, names):
    sent = pika.BasicProperties(**{name: PROPERTIES[name] for name in names})
    channel.basic_publish("", queue, b"body", sent)
    assert vars(get(channel, queue).properties) == vars(sent)


def test_headers_keep_their_values(channel, queue):
    headers = {
        "text": "grüße",
        "": "",
        "bytes": b"\x00\xff",
        "flag": False,
        "small": -1,
        "large": 2**62,
        "decimal": Decimal("3.14"),
        "time": datetime(2024, 2, 29, 12, tzinfo=UTC),
        "nothing": None,
        "list": [1, "two", [3], {"four": 4}],
        "table": {"deep": {"deeper": {}}},
        "long": "x" * 50_000,
    }
    publish(channel, queue, "typed", headers=headers)
    assert Consumer(channel, queue).next().headers == headers


def test_every_table_type_keeps_its_encoding(wire, channel, queue):
    table = b"".join(field(letter, letter + value) for letter, value in TYPED_VALUES.items())
    properties = b"\x20\x00" + sized(table)
    wire.write(*publish_frames(1, queue, b"typed", properties))
    wait_for_ready(channel, queue, 1)
    wire.call(1, spec.Basic.Get(queue=queue, no_ack=True), spec.Basic.GetOk)
    assert wire.read_content() == (properties, [b"typed"])


@pytest.mark.parametrize("size", [0, 1, FULL_FRAME_BYTES, FULL_FRAME_BYTES + 1, 3_000_000])
def test_a_body_of_any_size_reaches_several_queues(channel, size):
    exchange, body = declare_exchange(channel, "fanout"), random.Random(size).randbytes(size)
    polled, consumed = (bound_queue(channel, exchange) for _ in range(2))
    publish(channel, "", body, b"next", exchange=exchange)
    assert [get(channel, polled).body for _ in range(2)] == [body, b"next"]
    assert [message.body for message in Consumer(channel, consumed).take(2)] == [body, b"next"]


def test_a_body_over_16_mib_is_406(channel, queue):
    with expect_channel_error(406):
        publish(channel, queue, bytes(16 * 2**20 + 1))


def test_another_users_id_is_406(channel, queue):
    with expect_channel_error(406):
        publish(channel, queue, "refused", user_id="somebody-else")
