"""Publisher confirms. Raw frames show the sequence numbers, which pika's blocking channel hides."""

import pytest
from harness import (
    bound_queue,
    declare_exchange,
    declare_queue,
    drain,
    expect_channel_error,
    numbered,
    publish,
    ready_count,
    unique,
)
from pika import spec
from pika.exceptions import NackError
from wire import publish_frames

PERSISTENT = b"\x10\x00\x02"


def select(wire, channel=1):
    wire.call(channel, spec.Confirm.Select(), spec.Confirm.SelectOk)


def outcomes(wire, count):
    """Whether each of the first publishes was acked. No publish may be settled twice."""
    pending, acked = set(range(1, count + 1)), {}
    while pending:
        method = wire.read_method()
        assert isinstance(method, spec.Basic.Ack | spec.Basic.Nack)
        assert method.delivery_tag in pending
        earlier = {tag for tag in pending if method.multiple and tag < method.delivery_tag}
        for tag in earlier | {method.delivery_tag}:
            pending.remove(tag)
            acked[tag] = isinstance(method, spec.Basic.Ack)
    return [acked[tag] for tag in sorted(acked)]


def test_pipelined_publishes_are_each_confirmed_once_and_stay_in_order(wire, channel):
    queues = [declare_queue(channel), declare_queue(channel, durable=False), unique()]
    select(wire)
    for number in range(600):
        wire.write(*publish_frames(1, queues[number % 3], b"%d" % number, PERSISTENT))
    assert all(outcomes(wire, 600))
    assert drain(channel, queues[0]) == numbered(0, 600, 3)
    assert drain(channel, queues[1]) == numbered(1, 600, 3)


def test_each_channel_counts_from_its_select(wire, queue):
    wire.open_channel(2)
    for channel in (1, 2):
        wire.write(*publish_frames(channel, queue, b"before"))
        select(wire, channel)
        wire.write(*publish_frames(channel, queue, b"after"))
        assert wire.expect(spec.Basic.Ack).delivery_tag == 1


def test_a_second_select_keeps_the_count(wire, queue):
    for expected in (1, 2):
        select(wire)
        wire.write(*publish_frames(1, queue, b"counted"))
        assert wire.expect(spec.Basic.Ack).delivery_tag == expected


def test_a_return_comes_before_its_ack(wire):
    select(wire)
    wire.write(*publish_frames(1, unique(), b"lost", mandatory=True))
    assert wire.expect(spec.Basic.Return).reply_code == 312
    assert wire.read_content()[1] == [b"lost"]
    assert wire.expect(spec.Basic.Ack).delivery_tag == 1


def test_a_confirm_means_that_every_queue_has_the_message(channel):
    exchange = declare_exchange(channel, "fanout")
    queues = [bound_queue(channel, exchange) for _ in range(6)]
    for count in range(1, 6):
        publish(channel, "", "copied", exchange=exchange)
        assert [ready_count(channel, queue) for queue in queues] == [count] * 6


def test_only_the_refused_publishes_of_a_pipeline_are_nacked(wire, channel, queue):
    small = declare_queue(channel, max_length=2, overflow="reject-publish")
    select(wire)
    for key in [small, queue] * 4:
        wire.write(*publish_frames(1, key, b"x", PERSISTENT))
    assert outcomes(wire, 8) == [True, True, True, True, False, True, False, True]


def test_one_full_queue_nacks_the_publish_and_the_other_keeps_its_copy(channel, exchange):
    full = bound_queue(channel, exchange, "k", max_length=1, overflow="reject-publish")
    roomy = bound_queue(channel, exchange, "k")
    publish(channel, "k", "first", exchange=exchange)
    with pytest.raises(NackError):
        publish(channel, "k", "second", exchange=exchange)
    assert (drain(channel, full), drain(channel, roomy)) == (["first"], ["first", "second"])


def test_a_missing_exchange_closes_the_channel_in_place_of_a_confirm(channel):
    with expect_channel_error(404):
        publish(channel, "k", "lost", exchange=unique())
