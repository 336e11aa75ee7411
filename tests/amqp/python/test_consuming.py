"""Gets, consumers, prefetch, acknowledgements and redelivery."""

import pytest
from harness import (
    Consumer,
    bodies,
    consumer_count,
    declare_queue,
    drain,
    expect_channel_error,
    expect_connection_error,
    get,
    hold,
    numbered,
    open_channel,
    publish,
    ready_count,
    sync,
    try_get,
    wait_for,
    wait_for_ready,
)
from pika import spec
from wire import Wire

REPLY_TO = "amq.rabbitmq.reply-to"


def left_after_closing(channel, queue, count):
    """The bodies in a queue once a channel's unacked messages are back."""
    channel.close()
    other = open_channel()
    wait_for_ready(other, queue, count)
    return drain(other, queue)


def test_a_get_describes_the_message_and_counts_the_rest(channel, queue):
    assert try_get(channel, queue) is None
    publish(channel, queue, "a", "b", "c")
    method = try_get(channel, queue).method
    assert (method.delivery_tag, method.redelivered, method.message_count) == (1, False, 2)
    assert (method.exchange, method.routing_key) == ("", queue)


def test_a_consumer_gets_the_backlog_and_then_new_messages_in_order(channel, queue):
    publish(channel, queue, *numbered(20))
    consumer = Consumer(channel, queue, tag="mine")
    publish(open_channel(confirms=False), queue, *numbered(20, 2000))
    messages = consumer.take(2000)
    assert bodies(messages) == numbered(2000)
    assert [message.tag for message in messages] == list(range(1, 2001))
    assert {(one.method.consumer_tag, one.redelivered) for one in messages} == {("mine", False)}


def test_delivery_tags_count_across_a_channels_queues_and_gets(channel, queue):
    other = declare_queue(channel)
    publish(channel, queue, "a", "b")
    publish(channel, other, "c")
    tags = [get(channel, queue).tag, Consumer(channel, other).next().tag]
    assert tags == [1, 2]
    assert get(channel.connection.channel(), queue).tag == 1


def test_the_broker_names_a_consumer_that_has_no_tag(wire, queue):
    reply = wire.call(1, spec.Basic.Consume(queue=queue), spec.Basic.ConsumeOk)
    assert reply.consumer_tag.startswith("amq.ctag-")


def test_reusing_a_consumer_tag_is_530(wire, queue):
    consume = spec.Basic.Consume(queue=queue, consumer_tag="twice")
    wire.call(1, consume, spec.Basic.ConsumeOk)
    wire.send(1, consume)
    assert wire.connection_error() == 530


def test_cancelling_an_unknown_tag_succeeds(wire):
    assert wire.call(1, spec.Basic.Cancel("nobody"), spec.Basic.CancelOk).consumer_tag == "nobody"


def test_a_no_ack_consumer_ignores_prefetch_and_requeues_nothing(channel, queue):
    publish(channel, queue, *numbered(5))
    assert bodies(Consumer(channel, queue, prefetch=1, auto_ack=True).take(5)) == numbered(5)
    assert left_after_closing(channel, queue, 0) == []


def test_consumers_share_a_queue(channel, queue):
    first, second = (Consumer(open_channel(), queue, prefetch=5) for _ in range(2))
    publish(channel, queue, *numbered(10))
    assert sorted(bodies(first.take(5) + second.take(5))) == numbered(10)


def test_each_ack_makes_room_for_one_delivery(channel, queue):
    publish(channel, queue, *numbered(10))
    consumer = Consumer(channel, queue, prefetch=3)
    held = consumer.take(3)
    assert ready_count(channel, queue) == 7
    channel.basic_ack(held[1].tag)
    assert consumer.next().text == "3"
    assert ready_count(channel, queue) == 6
    channel.basic_ack(held[2].tag, multiple=True)
    assert bodies(consumer.take(2)) == ["4", "5"]
    assert ready_count(channel, queue) == 4


def test_prefetch_is_per_consumer_and_reaches_only_later_consumers(channel, queue):
    publish(channel, queue, *numbered(10))
    first = Consumer(channel, queue, prefetch=1)
    second = Consumer(channel, queue, prefetch=3)
    channel.basic_ack(first.next().tag)
    first.next()
    second.take(3)
    assert ready_count(channel, queue) == 5


def test_a_get_ignores_prefetch(channel, queue):
    publish(channel, queue, *numbered(3))
    channel.basic_qos(prefetch_count=1)
    assert bodies(hold(channel, queue, 3)) == numbered(3)


def test_global_prefetch_is_shared_by_a_channels_consumers(channel):
    queues = [declare_queue(channel) for _ in range(2)]
    for queue in queues:
        publish(channel, queue, *numbered(5))
    channel.basic_qos(prefetch_count=3, global_qos=True)
    consumers = [Consumer(channel, queue) for queue in queues]

    def delivered_and_ready():
        delivered = sum(len(consumer.received) for consumer in consumers)
        return delivered, sum(ready_count(channel, queue) for queue in queues)

    wait_for(delivered_and_ready, (3, 7))
    channel.basic_ack(1)
    wait_for(delivered_and_ready, (4, 6))
    channel.basic_qos(prefetch_count=5, global_qos=True)
    wait_for(delivered_and_ready, (6, 4))


@pytest.mark.parametrize(
    ("tag", "multiple", "left"),
    [(3, False, ["0", "1", "3"]), (3, True, ["3"]), (0, True, [])],
)
@pytest.mark.parametrize("is_nack", [False, True])
def test_acks_and_nacks_without_requeue_remove_messages(
    channel, queue, is_nack, tag, multiple, left
):
    publish(channel, queue, *numbered(4))
    hold(channel, queue, 4)
    if is_nack:
        channel.basic_nack(tag, multiple, requeue=False)
    else:
        channel.basic_ack(tag, multiple)
    assert left_after_closing(channel, queue, len(left)) == left


def test_a_multiple_ack_spans_queues(channel, queue):
    other = declare_queue(channel)
    for name in (queue, other, queue, other):
        publish(channel, name, "m")
        hold(channel, name, 1)
    channel.basic_ack(3, multiple=True)
    assert left_after_closing(channel, other, 1) == ["m"]
    assert drain(open_channel(), queue) == []


def test_a_reject_requeues_or_drops(channel, queue):
    publish(channel, queue, "dropped", "requeued")
    consumer = Consumer(channel, queue)
    dropped, requeued = consumer.take(2)
    channel.basic_reject(dropped.tag, requeue=False)
    channel.basic_reject(requeued.tag, requeue=True)
    again = consumer.next()
    assert (again.text, again.tag, again.redelivered) == ("requeued", 3, True)


def test_requeued_messages_return_to_their_old_places(channel, queue):
    publish(channel, queue, *numbered(5))
    held = hold(channel, queue, 4)
    channel.basic_nack(held[3].tag)
    channel.basic_nack(held[1].tag, multiple=True)
    wait_for_ready(channel, queue, 4)
    seen = [(message.text, message.redelivered) for message in hold(channel, queue, 4)]
    assert seen == [("0", True), ("1", True), ("3", True), ("4", False)]


def test_a_classic_queue_redelivers_without_limit(channel, queue):
    publish(channel, queue, "stubborn")
    consumer = Consumer(channel, queue)
    for _ in range(50):
        channel.basic_nack(consumer.next().tag)
    assert consumer.next().text == "stubborn"


@pytest.mark.parametrize("method", ["basic_ack", "basic_nack", "basic_reject"])
def test_an_unknown_delivery_tag_is_406(channel, method):
    with expect_channel_error(406, "unknown delivery tag", on=channel):
        getattr(channel, method)(1)


@pytest.mark.parametrize("auto_ack", [False, True])
def test_acking_a_settled_message_is_406(channel, queue, auto_ack):
    publish(channel, queue, "once")
    tag = get(channel, queue, auto_ack=auto_ack).tag
    if not auto_ack:
        channel.basic_ack(tag)
        sync(channel)
    with expect_channel_error(406, on=channel):
        channel.basic_ack(tag)


def test_recover_redelivers_every_unacked_message(channel, queue):
    publish(channel, queue, *numbered(3))
    consumer = Consumer(channel, queue)
    channel.basic_ack(consumer.take(3)[1].tag)
    channel.basic_recover(requeue=True)
    seen = [(message.text, message.tag, message.redelivered) for message in consumer.take(2)]
    assert seen == [("0", 4, True), ("2", 5, True)]


def test_recover_without_requeue_is_540(channel):
    with expect_connection_error(540):
        channel.basic_recover(requeue=False)


@pytest.mark.parametrize("closed", ["channel", "connection", "error"])
def test_closing_requeues_unacked_messages_as_redelivered(channel, queue, closed):
    publish(channel, queue, *numbered(3))
    leaver = open_channel()
    Consumer(leaver, queue, prefetch=2).take(2)
    if closed == "error":
        with expect_channel_error(406, on=leaver):
            leaver.basic_ack(99)
    else:
        (leaver if closed == "channel" else leaver.connection).close()
    wait_for_ready(channel, queue, 3)
    seen = [(message.text, message.redelivered) for message in hold(channel, queue, 3)]
    assert seen == [("0", True), ("1", True), ("2", False)]


def test_a_cancel_stops_deliveries_and_keeps_unacked_messages(channel, queue):
    publish(channel, queue, "acked", "held")
    consumer = Consumer(channel, queue)
    acked, _ = consumer.take(2)
    consumer.cancel()
    publish(channel, queue, "later")
    assert (ready_count(channel, queue), consumer_count(channel, queue)) == (1, 0)
    channel.basic_ack(acked.tag)
    assert left_after_closing(channel, queue, 2) == ["held", "later"]


def test_deleting_a_queue_cancels_its_consumers(channel, queue):
    cancelled = []
    channel.add_on_cancel_callback(lambda frame: cancelled.append(frame.method.consumer_tag))
    publish(channel, queue, "held")
    consumer = Consumer(channel, queue)
    held = consumer.next()
    open_channel().queue_delete(queue)
    wait_for(lambda: cancelled, [consumer.tag])
    channel.basic_ack(held.tag)
    sync(channel)


def test_a_client_without_the_capability_gets_no_cancel(channel, queue):
    wire = Wire()
    wire.log_in(capabilities={})
    wire.tune()
    wire.call(0, spec.Connection.Open("/"), spec.Connection.OpenOk)
    wire.open_channel(1).call(1, spec.Basic.Consume(queue=queue), spec.Basic.ConsumeOk)
    channel.queue_delete(queue)
    assert wire.call(1, spec.Channel.Close(200, "done", 0, 0), spec.Channel.CloseOk)


@pytest.mark.parametrize(("holder", "joiner"), [(True, False), (False, True), (True, True)])
def test_an_exclusive_consumer_is_the_only_one(channel, queue, holder, joiner):
    first = Consumer(channel, queue, exclusive=holder)
    with expect_channel_error(403, "exclusive"):
        Consumer(open_channel(), queue, exclusive=joiner)
    first.cancel()
    publish(channel, queue, "free")
    assert Consumer(open_channel(), queue, exclusive=joiner).next().text == "free"


def test_a_lower_priority_consumer_gets_only_the_overflow(channel, queue):
    low = Consumer(open_channel(), queue, priority=-1)
    usual = Consumer(open_channel(), queue, prefetch=2)
    high = Consumer(open_channel(), queue, prefetch=3, priority=10)
    publish(channel, queue, *numbered(7))
    assert bodies(high.take(3) + usual.take(2) + low.take(2)) == numbered(7)


@pytest.mark.parametrize("queue_type", ["classic", "quorum"])
def test_a_single_active_consumer_is_replaced_when_it_leaves(channel, queue_type):
    queue = declare_queue(channel, single_active_consumer=True, queue_type=queue_type)
    active = Consumer(open_channel(), queue, prefetch=2)
    standby = Consumer(open_channel(), queue, prefetch=10)
    publish(channel, queue, *numbered(4))
    active.channel.basic_ack(active.take(2)[0].tag)
    assert active.next().text == "2"
    assert standby.received == []
    active.channel.close()
    seen = sorted((message.text, message.redelivered) for message in standby.take(3))
    assert seen == [("1", True), ("2", True), ("3", False)]


def test_direct_replies_reach_the_channel_that_asked(channel, queue):
    clients = [Consumer(open_channel(), REPLY_TO, auto_ack=True) for _ in range(2)]
    for name, client in zip("ab", clients, strict=True):
        publish(client.channel, queue, name, reply_to=REPLY_TO, correlation_id=name)
    for request in hold(channel, queue, 2):
        address = request.properties.reply_to
        assert address.startswith(f"{REPLY_TO}.")
        publish(channel, address, request.text.upper(), correlation_id=request.text)
    replies = [client.next() for client in clients]
    assert [(one.text, one.properties.correlation_id) for one in replies] == [
        ("A", "a"),
        ("B", "b"),
    ]


def test_the_reply_pseudo_queue_may_be_declared_passively(channel):
    assert channel.queue_declare(REPLY_TO, passive=True).method.queue == REPLY_TO


def test_a_reply_to_a_closed_channel_is_dropped(channel, queue):
    client = Consumer(open_channel(), REPLY_TO, auto_ack=True)
    publish(client.channel, queue, "request", reply_to=REPLY_TO)
    client.channel.close()
    publish(channel, get(channel, queue).properties.reply_to, "too late")
    assert channel.is_open


def test_direct_reply_to_without_a_consumer_is_406(channel, queue):
    with expect_channel_error(406):
        publish(channel, queue, "request", reply_to=REPLY_TO)


def test_consuming_direct_replies_with_acks_is_406(channel):
    with expect_channel_error(406):
        Consumer(channel, REPLY_TO)
