"""Declaring, binding, purging and deleting queues and exchanges."""

import time

import pytest
from harness import (
    Consumer,
    bound_queue,
    connect,
    consumer_count,
    declare_exchange,
    declare_queue,
    drain,
    exchange_exists,
    expect_channel_error,
    get,
    hold,
    open_channel,
    publish,
    queue_exists,
    ready_count,
    unique,
    wait_for,
    wait_for_ready,
)
from pika import spec
from wire import publish_frames

KNOWN_ARGUMENTS = [
    {"message_ttl": 60_000},
    {"expires": 60_000},
    {"max_length": 5},
    {"max_priority": 5},
    {"overflow": "reject-publish"},
    {"dead_letter_exchange": "elsewhere"},
    {"single_active_consumer": True},
    {"queue_type": "quorum"},
]


def test_a_redeclare_keeps_the_queue_and_reports_its_counts(channel, queue):
    publish(channel, queue, "a", "b", "c")
    Consumer(channel, queue, prefetch=1).next()
    declared = channel.queue_declare(queue, durable=True).method
    assert (declared.queue, declared.message_count, declared.consumer_count) == (queue, 2, 1)


@pytest.mark.parametrize(
    "change", [{"durable": False}, {"auto_delete": True}, *KNOWN_ARGUMENTS], ids=str
)
def test_a_queue_redeclared_differently_is_406(channel, queue, change):
    with expect_channel_error(406, "PRECONDITION_FAILED"):
        declare_queue(channel, queue, **change)


@pytest.mark.parametrize("change", [{}, {"message_ttl": 1}], ids=str)
def test_an_argument_must_be_repeated_with_its_value(channel, change):
    queue = declare_queue(channel, message_ttl=60_000)
    assert declare_queue(channel, queue, message_ttl=60_000) == queue
    with expect_channel_error(406):
        declare_queue(channel, queue, **change)


@pytest.mark.parametrize("same", [{"queue_type": "classic"}, {"made_up": 1}], ids=str)
def test_the_default_type_and_unknown_arguments_make_no_difference(channel, queue, same):
    assert declare_queue(channel, queue, **same) == queue


@pytest.mark.parametrize(
    "invalid",
    [
        {"message_ttl": -1},
        {"message_ttl": "soon"},
        {"expires": 0},
        {"max_length": -1},
        {"overflow": "spill"},
        {"queue_type": "made-up"},
        {"dead_letter_routing_key": "without-an-exchange"},
    ],
    ids=str,
)
def test_an_invalid_argument_is_406_and_creates_nothing(channel, invalid):
    name = unique()
    with expect_channel_error(406):
        declare_queue(channel, name, **invalid)
    assert not queue_exists(name)


@pytest.mark.parametrize(
    "change",
    [
        {"kind": "fanout"},
        {"durable": False},
        {"auto_delete": True},
        {"internal": True},
        {"arguments": {"alternate-exchange": "elsewhere"}},
    ],
    ids=str,
)
def test_an_exchange_redeclared_differently_is_406(channel, exchange, change):
    with expect_channel_error(406):
        declare_exchange(channel, name=exchange, **change)


def test_a_redeclared_exchange_keeps_its_bindings(channel, exchange):
    queue = bound_queue(channel, exchange, "k")
    declare_exchange(channel, name=exchange, arguments={"x-made-up": 1})
    publish(channel, "k", "routed", exchange=exchange)
    assert drain(channel, queue) == ["routed"]


def test_an_unknown_exchange_type_is_406(channel):
    with expect_channel_error(406):
        channel.exchange_declare(unique(), "made-up")


def test_a_passive_declare_ignores_flags_and_arguments(channel, queue, exchange):
    channel.exchange_declare(exchange, "fanout", passive=True, auto_delete=True)
    declared = channel.queue_declare(queue, passive=True, arguments={"x-max-length": 1})
    assert declared.method.queue == queue


@pytest.mark.parametrize(
    "use",
    [
        lambda channel, missing, *_: channel.queue_declare(missing, passive=True),
        lambda channel, missing, *_: channel.exchange_declare(missing, passive=True),
        lambda channel, missing, *_: channel.queue_purge(missing),
        lambda channel, missing, *_: channel.basic_get(missing),
        lambda channel, missing, *_: Consumer(channel, missing),
        lambda channel, missing, queue, _: channel.queue_bind(queue, missing),
        lambda channel, missing, _, exchange: channel.queue_bind(missing, exchange),
        lambda channel, missing, _, exchange: channel.exchange_bind(missing, exchange),
        lambda channel, missing, _, exchange: channel.exchange_bind(exchange, missing),
    ],
    ids=[
        "queue",
        "exchange",
        "purge",
        "get",
        "consume",
        "bind-from",
        "bind-to",
        "chain-to",
        "chain-from",
    ],
)
def test_using_what_is_missing_is_404(channel, queue, exchange, use):
    with expect_channel_error(404):
        use(channel, unique(), queue, exchange)


@pytest.mark.parametrize(
    "use",
    [
        lambda channel, _: channel.queue_declare(unique("amq.mine"), durable=True),
        lambda channel, _: channel.exchange_declare(unique("amq.mine")),
        lambda channel, _: channel.exchange_declare(""),
        lambda channel, _: channel.exchange_declare("", passive=True),
        lambda channel, _: channel.exchange_delete(""),
        lambda channel, _: channel.exchange_delete("amq.direct"),
        lambda channel, queue: channel.queue_bind(queue, "", "k"),
        lambda channel, queue: channel.queue_unbind(queue, "", queue),
    ],
    ids=[
        "queue",
        "exchange",
        "default",
        "passive",
        "delete-default",
        "delete-amq",
        "bind",
        "unbind",
    ],
)
def test_reserved_names_are_403(channel, queue, use):
    with expect_channel_error(403):
        use(channel, queue)


def test_the_broker_names_a_queue_that_has_no_name(channel):
    first, second = (declare_queue(channel, "", durable=False, exclusive=True) for _ in range(2))
    assert first != second
    assert first.startswith("amq.gen-")
    publish(channel, first, "named")
    assert drain(channel, first) == ["named"]


def test_a_server_named_queue_may_be_redeclared_only_passively(channel):
    queue = declare_queue(channel, "", durable=False, exclusive=True)
    assert ready_count(channel, queue) == 0
    with expect_channel_error(403):
        channel.queue_declare(queue, exclusive=True)


def test_an_empty_name_means_the_channels_last_queue(channel, exchange):
    earlier, last = declare_queue(channel), declare_queue(channel)
    channel.queue_bind("", exchange, "k")
    publish(channel, "k", "a", "b", "c", exchange=exchange)
    assert (ready_count(channel, earlier), ready_count(channel, last)) == (0, 3)
    assert get(channel, "").text == "a"
    assert channel.queue_purge("").method.message_count == 2
    Consumer(channel, "")
    assert consumer_count(channel, last) == 1
    channel.queue_delete("")
    assert (queue_exists(earlier), queue_exists(last)) == (True, False)


def test_an_empty_name_and_key_bind_by_the_last_queues_name(channel, exchange, queue):
    channel.queue_bind("", exchange, "")
    publish(channel, queue, "by name", exchange=exchange)
    assert drain(channel, queue) == ["by name"]


def test_an_empty_name_with_no_earlier_declare_is_404(channel):
    with expect_channel_error(404):
        channel.basic_get("")


@pytest.mark.parametrize(
    "use",
    [
        lambda channel, queue: channel.queue_declare(queue, exclusive=True),
        lambda channel, queue: channel.queue_declare(queue, passive=True),
        lambda channel, queue: channel.queue_bind(queue, "amq.direct"),
        lambda channel, queue: channel.queue_purge(queue),
        lambda channel, queue: channel.queue_delete(queue),
        lambda channel, queue: channel.basic_get(queue),
        Consumer,
    ],
    ids=["declare", "passive", "bind", "purge", "delete", "get", "consume"],
)
def test_another_connections_exclusive_queue_is_405(channel, use):
    queue = declare_queue(channel, durable=False, exclusive=True)
    with expect_channel_error(405, "exclusive"):
        use(open_channel(), queue)


def test_an_exclusive_queue_lasts_as_long_as_its_connection(connection, channel):
    queue = declare_queue(channel, durable=False, exclusive=True)
    channel.close()
    publish(open_channel(), queue, "from outside")
    assert drain(connection.channel(), queue) == ["from outside"]
    connection.close()
    wait_for(lambda: queue_exists(queue), False)


def test_an_exclusive_queue_is_deleted_when_its_socket_drops(wire):
    queue = wire.call(1, spec.Queue.Declare(exclusive=True), spec.Queue.DeclareOk).queue
    assert queue_exists(queue)
    wire.socket.shutdown(2)
    wait_for(lambda: queue_exists(queue), False)


def test_an_auto_delete_queue_is_deleted_with_its_last_consumer(channel):
    queue = declare_queue(channel, auto_delete=True)
    publish(channel, queue, "a get is no consumer")
    get(channel, queue)
    first, second = Consumer(channel, queue), Consumer(channel, queue)
    first.cancel()
    assert queue_exists(queue)
    second.cancel()
    assert not queue_exists(queue)


def test_an_auto_delete_queue_is_deleted_only_if_it_had_a_consumer():
    channel = open_channel()
    used, unused = (declare_queue(channel, durable=False, auto_delete=True) for _ in range(2))
    Consumer(channel, used)
    channel.connection.close()
    wait_for(lambda: queue_exists(used), False)
    assert queue_exists(unused)


def is_routable(wire, queue):
    """Looks for a queue with a publish, which does not put off its expiry."""
    wire.write(*publish_frames(1, queue, b"", mandatory=True))
    if isinstance(wire.read_method(), spec.Basic.Return):
        wire.read_content()
        wire.expect(spec.Basic.Ack)
        return False
    return True


def test_a_queue_expires_only_while_it_has_no_consumer(channel, wire):
    wire.call(1, spec.Confirm.Select(), spec.Confirm.SelectOk)
    consumed = declare_queue(channel, expires=1000)
    consumer = Consumer(channel, consumed)
    started = time.monotonic()
    idle = declare_queue(channel, expires=1200)
    wait_for(lambda: is_routable(wire, idle), False)
    assert time.monotonic() - started >= 1.15
    assert queue_exists(consumed)
    consumer.cancel()
    wait_for(lambda: is_routable(wire, consumed), False)


@pytest.mark.parametrize(
    "pattern",
    ["{}/a/b", "{}-partition-1", "persistent://a/b/{}", "{} %2F?#*", "w@h.{}", "{}é日本", "../{}"],
)
def test_odd_names_are_ordinary_names(channel, pattern):
    base = unique()
    name = pattern.format(base)
    plain = declare_queue(channel, base)
    assert declare_queue(channel, name) == name
    channel.queue_bind(name, declare_exchange(channel, name=name), name)
    publish(channel, name, "odd", exchange=name)
    message = get(channel, name)
    assert (message.method.exchange, message.method.routing_key) == (name, name)
    assert drain(channel, plain) == []


def test_a_name_may_have_255_bytes(channel):
    name = unique().ljust(255, "/")
    channel.queue_bind(declare_queue(channel, name), declare_exchange(channel, name=name), name)
    publish(channel, name, "long", exchange=name)
    assert drain(channel, name) == ["long"]
    with expect_channel_error(404):
        channel.queue_declare(unique().ljust(255, "x"), passive=True)


def test_names_are_case_sensitive(channel, queue):
    assert not queue_exists(queue.upper())


def test_a_queue_and_an_exchange_may_share_a_name(channel, queue):
    channel.queue_bind(queue, declare_exchange(channel, name=queue), "k")
    publish(channel, "k", "routed", exchange=queue)
    channel.exchange_delete(queue)
    publish(channel, queue, "direct")
    assert drain(channel, queue) == ["routed", "direct"]


def test_a_deleted_queue_loses_its_messages_and_bindings(channel, exchange):
    queue = bound_queue(channel, exchange, "k")
    publish(channel, "k", "a", "b", exchange=exchange)
    assert channel.queue_delete(queue).method.message_count == 2
    declare_queue(channel, queue)
    publish(channel, "k", "unbound", exchange=exchange)
    publish(channel, queue, "new")
    assert drain(channel, queue) == ["new"]


def test_a_deleted_exchange_loses_its_bindings(channel, exchange):
    queue = bound_queue(channel, exchange, "k")
    channel.exchange_delete(exchange)
    declare_exchange(channel, name=exchange)
    publish(channel, "k", "unbound", exchange=exchange)
    assert drain(channel, queue) == []


def test_deleting_or_unbinding_what_is_missing_succeeds(channel, queue, exchange):
    channel.exchange_delete(unique())
    channel.queue_unbind(queue, exchange, "never bound")
    channel.queue_unbind(unique(), unique(), "k")
    channel.exchange_unbind(unique(), unique(), "k")
    assert channel.queue_delete(unique()).method.message_count == 0


def test_if_empty_spares_a_queue_with_messages(channel, queue):
    publish(channel, queue, "kept")
    with expect_channel_error(406):
        connect().channel().queue_delete(queue, if_empty=True)
    assert drain(channel, queue) == ["kept"]
    channel.queue_delete(queue, if_empty=True)
    assert not queue_exists(queue)


def test_if_unused_spares_a_queue_with_a_consumer(channel, queue):
    consumer = Consumer(channel, queue)
    with expect_channel_error(406):
        connect().channel().queue_delete(queue, if_unused=True)
    consumer.cancel()
    channel.queue_delete(queue, if_unused=True)
    assert not queue_exists(queue)


def test_if_unused_spares_an_exchange_with_a_binding(channel, exchange):
    queue = bound_queue(channel, exchange, "k")
    with expect_channel_error(406):
        connect().channel().exchange_delete(exchange, if_unused=True)
    channel.queue_unbind(queue, exchange, "k")
    channel.exchange_delete(exchange, if_unused=True)
    assert not exchange_exists(exchange)


def test_a_purge_leaves_unacked_messages(channel, queue):
    publish(channel, queue, "held", "b", "c")
    (held,) = hold(channel, queue, 1)
    assert channel.queue_purge(queue).method.message_count == 2
    channel.basic_nack(held.tag)
    publish(channel, queue, "later")
    wait_for_ready(channel, queue, 2)
    assert drain(channel, queue) == ["held", "later"]
