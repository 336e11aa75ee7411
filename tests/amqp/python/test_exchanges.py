"""Routing: the exchange types, chains of exchanges, alternates, and returned messages."""

import pytest
from harness import (
    bound_queue,
    declare_exchange,
    declare_queue,
    drain,
    exchange_exists,
    expect_channel_error,
    get,
    numbered,
    open_channel,
    publish,
    unique,
    wait_for,
)
from pika.exceptions import UnroutableError

TOPIC_KEYS = ["", "a", "b", "a.b", "a.c", "a.b.c", "a..c", "a.b.b.c", "a*"]
HEADER_SETS = {
    "none": None,
    "a": {"a": 1},
    "b": {"b": "two"},
    "both": {"a": 1, "b": "two", "c": 3},
    "text": {"a": "1"},
    "x": {"a": 1, "x-tag": "on"},
}


def test_a_direct_exchange_matches_the_whole_key(channel, exchange):
    first, second, other = (bound_queue(channel, exchange, key) for key in ("a.b", "a.b", "a.*"))
    for key in ("a.b", "a", "A.B", "a.*"):
        publish(channel, key, key, exchange=exchange)
    assert [drain(channel, one) for one in (first, second, other)] == [["a.b"], ["a.b"], ["a.*"]]


def test_a_fanout_exchange_ignores_keys(channel):
    exchange = declare_exchange(channel, "fanout")
    queues = [bound_queue(channel, exchange, key) for key in ("", "a", "b")]
    publish(channel, "z", *numbered(5), exchange=exchange)
    assert [drain(channel, queue) for queue in queues] == [numbered(5)] * 3


@pytest.mark.parametrize(
    ("pattern", "matched"),
    [
        ("#", TOPIC_KEYS),
        ("", [""]),
        ("*", ["a", "b", "a*"]),
        ("a*", ["a*"]),
        ("a.b", ["a.b"]),
        ("a.*", ["a.b", "a.c"]),
        ("a.*.c", ["a.b.c", "a..c"]),
        ("a.#", ["a", "a.b", "a.c", "a.b.c", "a..c", "a.b.b.c"]),
        ("a.#.c", ["a.c", "a.b.c", "a..c", "a.b.b.c"]),
        ("#.b.#", ["b", "a.b", "a.b.c", "a.b.b.c"]),
        ("#.#.*", TOPIC_KEYS[1:]),
    ],
)
def test_a_topic_exchange_matches_words(channel, pattern, matched):
    exchange = declare_exchange(channel, "topic")
    queue = bound_queue(channel, exchange, pattern)
    for key in TOPIC_KEYS:
        publish(channel, key, key, exchange=exchange)
    assert drain(channel, queue) == matched


@pytest.mark.parametrize(
    ("binding", "matched"),
    [
        ({"a": 1, "b": "two"}, ["both"]),
        ({"x-match": "all", "a": 1}, ["a", "both", "x"]),
        ({"x-match": "all", "a": "1"}, ["text"]),
        ({"x-match": "any", "a": 1, "b": "two"}, ["a", "b", "both", "x"]),
        ({"x-match": "all", "a": None}, ["a", "both", "text", "x"]),
        ({"x-match": "all"}, list(HEADER_SETS)),
        ({"x-match": "any"}, []),
        ({"x-match": "all", "a": 1, "x-tag": "on"}, ["a", "both", "x"]),
        ({"x-match": "all-with-x", "a": 1, "x-tag": "on"}, ["x"]),
        ({"x-match": "any-with-x", "b": "two", "x-tag": "on"}, ["b", "both", "x"]),
    ],
    ids=str,
)
def test_a_headers_exchange_matches_typed_values(channel, binding, matched):
    exchange = declare_exchange(channel, "headers")
    queue = bound_queue(channel, exchange, "ignored", binding)
    for name, headers in HEADER_SETS.items():
        publish(channel, "", name, exchange=exchange, headers=headers)
    assert drain(channel, queue) == matched


def test_an_unknown_x_match_is_406(channel, queue):
    with expect_channel_error(406):
        channel.queue_bind(queue, "amq.headers", "", {"x-match": "most"})


def test_header_bindings_are_told_apart_by_their_arguments(channel):
    exchange = declare_exchange(channel, "headers")
    queue = bound_queue(channel, exchange, "", {"a": 1})
    channel.queue_bind(queue, exchange, "", {"a": 2})
    channel.queue_unbind(queue, exchange, "", {"a": 1})
    for value in (1, 2):
        publish(channel, "", str(value), exchange=exchange, headers={"a": value})
    assert drain(channel, queue) == ["2"]


@pytest.mark.parametrize(
    ("arguments", "place"),
    [
        ({}, lambda key: {"key": key}),
        ({"hash-header": "user"}, lambda key: {"key": "", "headers": {"user": key}}),
        ({"hash-property": "message_id"}, lambda key: {"key": "", "message_id": key}),
    ],
    ids=["key", "header", "property"],
)
def test_a_consistent_hash_gives_each_key_one_queue(channel, arguments, place):
    exchange = declare_exchange(channel, "x-consistent-hash", arguments=arguments)
    queues = [bound_queue(channel, exchange, "10") for _ in range(2)]
    for key in numbered(40):
        properties = place(key)
        publish(channel, properties.pop("key"), key, key, exchange=exchange, **properties)
    first, second = (drain(channel, queue) for queue in queues)
    assert first and second
    assert not set(first) & set(second)
    assert sorted(first + second) == sorted(numbered(40) * 2)


def test_a_consistent_hash_follows_the_weights(channel):
    exchange = declare_exchange(channel, "x-consistent-hash")
    light, heavy = (bound_queue(channel, exchange, weight) for weight in ("2", "40"))
    for key in numbered(100):
        publish(channel, key, key, exchange=exchange, delivery_mode=1)
    assert len(drain(channel, heavy)) > 2 * len(drain(channel, light))


def test_a_weight_that_is_no_number_is_406(channel, queue):
    exchange = declare_exchange(channel, "x-consistent-hash")
    with expect_channel_error(406):
        channel.queue_bind(queue, exchange, "heavy")


@pytest.mark.parametrize("name", ["direct", "fanout", "topic", "headers", "match"])
def test_the_built_in_exchanges_route_and_may_be_redeclared(channel, name):
    exchange, key = f"amq.{name}", unique()
    queue = bound_queue(channel, exchange, key)
    channel.exchange_declare(exchange, "headers" if name == "match" else name, durable=True)
    publish(channel, key, "built in", exchange=exchange)
    assert drain(channel, queue) == ["built in"]


def test_several_matching_bindings_give_one_copy(channel):
    exchange = declare_exchange(channel, "topic")
    queue = bound_queue(channel, exchange, "a.*")
    channel.queue_bind(queue, exchange, "#")
    publish(channel, "a.b", "once", exchange=exchange)
    assert drain(channel, queue) == ["once"]


def test_one_unbind_undoes_a_repeated_bind(channel, exchange):
    queue = bound_queue(channel, exchange, "k")
    channel.queue_bind(queue, exchange, "k")
    publish(channel, "k", "before", exchange=exchange)
    channel.queue_unbind(queue, exchange, "k")
    publish(channel, "k", "after", exchange=exchange)
    assert drain(channel, queue) == ["before"]


def test_a_binding_applies_at_once_to_another_connections_publishes(channel, exchange):
    publisher = open_channel()
    for key in numbered(10):
        queue = bound_queue(channel, exchange, key, durable=False, exclusive=True)
        publish(publisher, key, key, exchange=exchange, mandatory=True)
        assert drain(channel, queue) == [key]


def test_a_chain_applies_each_binding_and_names_the_first_exchange(channel, exchange):
    source = declare_exchange(channel, "topic")
    channel.exchange_bind(exchange, source, "a.*")
    queue = bound_queue(channel, exchange, "a.b")
    channel.queue_bind(queue, exchange, "z.b")
    for key in ("a.c", "z.b", "a.b"):
        publish(channel, key, key, exchange=source)
    message = get(channel, queue)
    assert (message.text, message.method.exchange) == ("a.b", source)
    channel.exchange_unbind(exchange, source, "a.*")
    publish(channel, "a.b", "unbound", exchange=source)
    assert drain(channel, queue) == []


def test_a_loop_of_exchanges_gives_one_copy(channel, queue):
    ring = [declare_exchange(channel, "fanout") for _ in range(3)]
    for source, destination in zip(ring, ring[1:] + ring[:1], strict=True):
        channel.exchange_bind(destination, source)
        channel.exchange_bind(source, source)
        channel.queue_bind(queue, source)
    publish(channel, "", "once", exchange=ring[0])
    assert drain(channel, queue) == ["once"]


def with_alternate(channel, alternate, name=None):
    return declare_exchange(channel, name=name, arguments={"alternate-exchange": alternate})


def test_alternates_take_only_what_no_binding_matches(channel):
    last = declare_exchange(channel, "fanout")
    middle = with_alternate(channel, last)
    first = with_alternate(channel, middle)
    queues = [bound_queue(channel, *one) for one in [(first, "a"), (middle, "b"), (last, "")]]
    for key in "abc":
        publish(channel, key, key, exchange=first, mandatory=True)
    assert [drain(channel, queue) for queue in queues] == [["a"], ["b"], ["c"]]


@pytest.mark.parametrize("is_loop", [False, True])
def test_a_missing_or_circular_alternate_is_no_route(channel, is_loop):
    alternate = unique()
    exchange = with_alternate(channel, alternate)
    if is_loop:
        with_alternate(channel, exchange, alternate)
    with pytest.raises(UnroutableError):
        publish(channel, "k", "lost", exchange=exchange, mandatory=True)


def test_cc_and_bcc_add_keys_and_bcc_is_removed(channel, exchange):
    queues = [bound_queue(channel, exchange, key) for key in ("to", "cc", "bcc")]
    headers = {"CC": ["cc", "to"], "BCC": ["bcc"], "other": 1}
    publish(channel, "to", "copied", exchange=exchange, headers=headers)
    for queue in queues:
        message = get(channel, queue)
        assert message.method.routing_key == "to"
        assert message.headers == {"CC": ["cc", "to"], "other": 1}
        assert drain(channel, queue) == []


def test_cc_names_queues_on_the_default_exchange(channel, queue):
    other = declare_queue(channel)
    publish(channel, queue, "copied", headers={"CC": [other]})
    assert drain(channel, queue) == drain(channel, other) == ["copied"]


def test_a_cc_that_is_no_array_is_406(channel, queue):
    with expect_channel_error(406):
        publish(channel, queue, "refused", headers={"CC": "text"})


def test_an_internal_exchange_takes_messages_only_from_exchanges(channel, exchange):
    internal = declare_exchange(channel, "fanout", internal=True)
    queue = bound_queue(channel, internal)
    channel.exchange_bind(internal, exchange, "k")
    publish(channel, "k", "chained", exchange=exchange)
    assert drain(channel, queue) == ["chained"]
    with expect_channel_error(403):
        publish(channel, "k", "refused", exchange=internal)


def test_an_auto_delete_exchange_is_deleted_with_its_last_binding(channel):
    exchange = declare_exchange(channel, auto_delete=True)
    first, second = (bound_queue(channel, exchange, "k") for _ in range(2))
    channel.queue_unbind(first, exchange, "k")
    assert exchange_exists(exchange)
    channel.queue_delete(second)
    assert not exchange_exists(exchange)


def test_publishing_to_a_missing_exchange_is_404():
    channel = open_channel(confirms=False)
    with expect_channel_error(404, on=channel):
        publish(channel, "k", "lost", exchange=unique())


@pytest.mark.parametrize("is_default", [False, True])
def test_only_a_mandatory_unroutable_message_is_returned(exchange, queue, is_default):
    channel, returned = open_channel(confirms=False), []
    exchange, key = "" if is_default else exchange, unique()
    channel.add_on_return_callback(lambda _, *message: returned.append(message))
    publish(channel, key, "dropped", exchange=exchange)
    publish(channel, queue, "routed", mandatory=True)
    publish(channel, key, "returned", exchange=exchange, mandatory=True, message_id="m")
    wait_for(lambda: len(returned), 1)
    method, properties, body = returned[0]
    assert (method.reply_code, method.reply_text) == (312, "NO_ROUTE")
    assert (method.exchange, method.routing_key) == (exchange, key)
    assert (properties.message_id, body) == ("m", b"returned")
