"""Quorum queues, and their count and limit of deliveries."""

import pytest
from harness import (
    Consumer,
    bodies,
    declare_queue,
    drain,
    expect_channel_error,
    expect_connection_error,
    get,
    numbered,
    open_channel,
    publish,
    queue_with_dead_letters,
)


def test_a_quorum_queue_delivers_in_order(channel):
    queue = declare_queue(channel, queue_type="quorum")
    publish(channel, queue, *numbered(10))
    assert get(channel, queue).text == "0"
    assert bodies(Consumer(channel, queue, prefetch=20).take(9)) == numbered(1, 10)


@pytest.mark.parametrize("flag", [{"durable": False}, {"exclusive": True}, {"auto_delete": True}])
def test_a_short_lived_quorum_queue_is_406(channel, flag):
    with expect_channel_error(406):
        declare_queue(channel, queue_type="quorum", **flag)


def test_global_prefetch_on_a_quorum_queue_is_540(channel):
    queue = declare_queue(channel, queue_type="quorum")
    channel.basic_qos(prefetch_count=1, global_qos=True)
    with expect_connection_error(540):
        Consumer(channel, queue)


@pytest.mark.parametrize(("arguments", "limit"), [({"delivery_limit": 2}, 2), ({}, 20)], ids=str)
def test_a_message_is_dead_lettered_when_it_is_returned_past_the_limit(channel, arguments, limit):
    queue, letters = queue_with_dead_letters(channel, queue_type="quorum", **arguments)
    publish(channel, queue, "poison")
    consumer = Consumer(channel, queue, prefetch=1)
    for count in range(limit + 1):
        message = consumer.next()
        assert message.headers.get("x-delivery-count", 0) == count
        assert message.redelivered == (count > 0)
        channel.basic_reject(message.tag, requeue=True)
    letter = get(channel, letters)
    assert (letter.text, letter.headers["x-first-death-reason"]) == ("poison", "delivery_limit")
    publish(channel, queue, "next")
    assert consumer.next().text == "next"


def test_a_closed_channel_counts_as_a_delivery(channel):
    queue, letters = queue_with_dead_letters(channel, queue_type="quorum", delivery_limit=1)
    publish(channel, queue, "poison")
    for count in range(2):
        consumer = Consumer(open_channel(), queue, prefetch=1)
        assert consumer.next().headers.get("x-delivery-count", 0) == count
        consumer.channel.close()
    assert get(channel, letters).text == "poison"


def test_a_message_past_the_limit_is_dropped_without_a_dead_letter_exchange(channel):
    queue = declare_queue(channel, queue_type="quorum", delivery_limit=0)
    publish(channel, queue, "poison", "next")
    consumer = Consumer(channel, queue, prefetch=1)
    channel.basic_reject(consumer.next().tag, requeue=True)
    assert consumer.next().text == "next"
    assert drain(channel, queue) == []


def test_returned_messages_are_redelivered_together(channel):
    """A client that acks in batches would stall if they came one at a time."""
    queue = declare_queue(channel, queue_type="quorum", delivery_limit=5)
    publish(channel, queue, *numbered(5))
    consumer = Consumer(channel, queue, prefetch=5)
    channel.basic_nack(consumer.take(5)[-1].tag, multiple=True)
    assert sorted(bodies(consumer.take(5))) == numbered(5)
