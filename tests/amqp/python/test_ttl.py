"""Time to live, of a queue's messages and of one message."""

import time

import pytest
from harness import (
    Consumer,
    bodies,
    bound_queue,
    declare_queue,
    drain,
    expect_channel_error,
    get,
    hold,
    let_pass,
    publish,
    queue_with_dead_letters,
    wait_for_ready,
)

LONG_MS = 600_000


@pytest.mark.parametrize(
    ("arguments", "expiration"),
    [
        ({"message_ttl": 300}, None),
        ({}, "300"),
        ({"message_ttl": 300}, str(LONG_MS)),
        ({"message_ttl": LONG_MS}, "300"),
    ],
    ids=str,
)
def test_a_message_expires_after_the_shorter_ttl_with_no_consumer(channel, arguments, expiration):
    queue, letters = queue_with_dead_letters(channel, **arguments)
    started = time.monotonic()
    publish(channel, queue, "brief", expiration=expiration)
    assert get(channel, letters).text == "brief"
    assert 0.29 <= time.monotonic() - started < 5
    assert drain(channel, queue) == []


def test_an_expired_message_is_dropped_and_the_next_one_stays(channel, queue):
    publish(channel, queue, "brief", expiration="50")
    publish(channel, queue, "lasting", expiration=str(LONG_MS))
    wait_for_ready(channel, queue, 1)
    message = get(channel, queue)
    assert (message.text, message.properties.expiration) == ("lasting", str(LONG_MS))


def test_a_message_that_expired_behind_the_head_is_never_delivered(channel, queue):
    publish(channel, queue, "first")
    publish(channel, queue, "brief", expiration="50")
    publish(channel, queue, "last")
    let_pass(channel, 100)
    assert bodies(Consumer(channel, queue).take(2)) == ["first", "last"]


def test_an_unacked_message_expires_only_once_it_is_requeued(channel):
    queue, letters = queue_with_dead_letters(channel, message_ttl=500)
    consumer = Consumer(channel, queue)
    publish(channel, queue, "held")
    held = consumer.next()
    consumer.cancel()
    let_pass(channel, 600)
    assert drain(channel, letters) == []
    channel.basic_nack(held.tag)
    assert get(channel, letters).headers["x-first-death-reason"] == "expired"


@pytest.mark.parametrize(("arguments", "expiration"), [({"message_ttl": 0}, None), ({}, "0")])
def test_a_ttl_of_zero_delivers_only_to_a_waiting_consumer(channel, arguments, expiration):
    queue, letters = queue_with_dead_letters(channel, **arguments)
    publish(channel, queue, "nobody waits", expiration=expiration)
    assert get(channel, letters).text == "nobody waits"
    consumer = Consumer(channel, queue)
    publish(channel, queue, "awaited", expiration=expiration)
    assert consumer.next().text == "awaited"


def test_each_queue_expires_its_own_copy(channel, exchange):
    brief = bound_queue(channel, exchange, "k", message_ttl=50)
    lasting = bound_queue(channel, exchange, "k")
    publish(channel, "k", "copied", exchange=exchange)
    wait_for_ready(channel, brief, 0)
    assert bodies(hold(channel, lasting, 1)) == ["copied"]


@pytest.mark.parametrize("expiration", ["soon", "-1", "1.5", ""])
def test_an_expiration_that_is_not_whole_digits_is_406(channel, expiration):
    queue = declare_queue(channel)
    with expect_channel_error(406):
        publish(channel, queue, "refused", expiration=expiration)
