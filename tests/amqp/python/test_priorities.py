"""Message priorities in classic queues."""

from harness import Consumer, bodies, declare_queue, drain, hold, publish, wait_for_ready


def publish_ranked(channel, queue, **priorities):
    for body, priority in priorities.items():
        publish(channel, queue, body, priority=priority)


def test_higher_priorities_come_first_and_equal_ones_stay_in_order(channel):
    queue = declare_queue(channel, max_priority=9)
    publish_ranked(channel, queue, a=1, b=9, c=5, d=9, e=1, f=0)
    assert bodies(Consumer(channel, queue).take(6)) == list("bdcaef")


def test_no_priority_is_zero_and_one_above_the_maximum_is_the_maximum(channel):
    queue = declare_queue(channel, max_priority=3)
    publish_ranked(channel, queue, a=0, b=None, c=0, d=3, e=200, f=3)
    messages = hold(channel, queue, 6)
    assert bodies(messages) == list("defabc")
    assert [message.properties.priority for message in messages] == [3, 200, 3, 0, None, 0]


def test_a_queue_without_a_maximum_ignores_priorities(channel, queue):
    publish_ranked(channel, queue, a=1, b=9, c=5)
    assert drain(channel, queue) == list("abc")


def test_an_urgent_message_overtakes_a_consumers_backlog(channel):
    queue = declare_queue(channel, max_priority=5)
    publish_ranked(channel, queue, a=1, b=1, c=1)
    consumer = Consumer(channel, queue, prefetch=1)
    first = consumer.next()
    publish_ranked(channel, queue, urgent=5)
    channel.basic_ack(first.tag)
    assert consumer.next().text == "urgent"


def test_a_requeued_message_keeps_its_priority(channel):
    queue = declare_queue(channel, max_priority=5)
    publish_ranked(channel, queue, a=3, b=3, c=1)
    (held,) = hold(channel, queue, 1)
    publish_ranked(channel, queue, d=5)
    channel.basic_nack(held.tag)
    wait_for_ready(channel, queue, 4)
    assert drain(channel, queue) == list("dabc")


def test_a_purge_covers_every_priority(channel):
    queue = declare_queue(channel, max_priority=5)
    publish_ranked(channel, queue, a=0, b=2, c=5)
    assert channel.queue_purge(queue).method.message_count == 3
    assert drain(channel, queue) == []
