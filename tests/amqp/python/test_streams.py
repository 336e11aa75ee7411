"""Streams, read through AMQP from an offset or a time."""

import time
from datetime import UTC, datetime

import pytest
from harness import (
    Consumer,
    bodies,
    declare_queue,
    expect_channel_error,
    expect_connection_error,
    numbered,
    open_channel,
    publish,
    wait_for,
)


@pytest.fixture
def stream(channel):
    """Holds "0" to "4", each confirmed before the next was sent."""
    name = declare_queue(channel, queue_type="stream")
    publish(channel, name, *numbered(5))
    return name


def reader(stream, **arguments):
    return Consumer(open_channel(), stream, prefetch=100, **arguments)


def test_every_reader_gets_every_message_with_its_offset(stream):
    for _ in range(2):
        consumer = reader(stream, stream_offset="first")
        messages = consumer.take(5)
        assert bodies(messages) == numbered(5)
        assert [message.headers["x-stream-offset"] for message in messages] == list(range(5))
        consumer.channel.basic_ack(messages[-1].tag, multiple=True)
        consumer.channel.close()


@pytest.mark.parametrize(
    ("arguments", "first"),
    [
        ({"stream_offset": 0}, 0),
        ({"stream_offset": 3}, 3),
        ({"stream_offset": "last"}, 4),
        ({"stream_offset": "next"}, 5),
        ({}, 5),
        ({"stream_offset": "1h"}, 0),
    ],
    ids=str,
)
def test_a_reader_starts_where_it_asks_and_follows_the_stream(channel, stream, arguments, first):
    consumer = reader(stream, **arguments)
    publish(channel, stream, "5")
    assert bodies(consumer.take(6 - first)) == numbered(first, 6)


def test_a_reader_starts_at_a_time(channel, stream):
    # An AMQP timestamp has whole seconds.
    boundary = int(time.time()) + 1
    wait_for(lambda: time.time() > boundary + 0.05)
    publish(channel, stream, "new")
    message = reader(stream, stream_offset=datetime.fromtimestamp(boundary, UTC)).next()
    assert (message.text, message.headers["x-stream-offset"]) == ("new", 5)


def test_acks_make_room_for_more_of_the_stream(channel, stream):
    consumer = Consumer(channel, stream, prefetch=1, stream_offset="first")
    for body in numbered(5):
        message = consumer.next()
        assert message.text == body
        channel.basic_ack(message.tag)


def test_a_stream_keeps_properties(channel, stream):
    consumer = reader(stream)
    publish(channel, stream, "typed", content_type="text/plain", headers={"mine": 7})
    message = consumer.next()
    assert (message.properties.content_type, message.headers["mine"]) == ("text/plain", 7)


def test_reading_without_a_prefetch_is_406(channel, stream):
    with expect_channel_error(406):
        Consumer(channel, stream)


def test_reading_without_acks_is_540(stream):
    with expect_connection_error(540):
        reader(stream, auto_ack=True)


def test_a_get_from_a_stream_is_540(channel, stream):
    with expect_connection_error(540):
        channel.basic_get(stream)
