"""What survives kill -9. The tests share one restart, since RabbitMQ is slow to start."""

import os
from types import SimpleNamespace

import pytest
from harness import (
    EXCHANGES,
    QUEUES,
    Consumer,
    bodies,
    bound_queue,
    clean_up,
    declare_exchange,
    declare_queue,
    drain,
    expect_channel_error,
    get,
    hold,
    let_pass,
    numbered,
    open_channel,
    publish,
    queue_exists,
    queue_with_dead_letters,
    restart_broker,
    wait_for,
)

LARGE_BODY = bytes(range(256)) * 2000


def set_up(channel):
    made = SimpleNamespace()
    made.front = declare_exchange(channel, "fanout")
    made.topics = declare_exchange(channel, "topic")
    channel.exchange_bind(made.topics, made.front)
    made.bound = bound_queue(channel, made.topics, "a.*")
    channel.queue_bind(made.bound, made.topics, "b.*")
    channel.queue_unbind(made.bound, made.topics, "b.*")
    made.transient = bound_queue(channel, made.topics, "#", durable=False)
    made.exclusive = declare_queue(channel, exclusive=True)
    made.deleted = declare_queue(channel)
    channel.queue_delete(made.deleted)
    made.limited, made.letters = queue_with_dead_letters(channel, max_length=1)
    made.ranked = declare_queue(channel, max_priority=5)
    for priority in (1, 5, 3):
        publish(channel, made.ranked, str(priority), priority=priority)
    made.large = declare_queue(channel)
    publish(channel, made.large, LARGE_BODY, message_id="m", headers={"n": 1})
    made.unacked = {one: declare_queue(channel, queue_type=one) for one in ("classic", "quorum")}
    made.confirmed = {
        one: declare_queue(channel, queue_type=one) for one in ("stream", "quorum", "classic")
    }
    # RabbitMQ does not recover a quorum queue that was declared just before the kill.
    let_pass(channel, 1500)
    for queue in made.unacked.values():
        publish(channel, queue, *numbered(3))
        Consumer(channel, queue, prefetch=10).take(3)
    for queue in made.confirmed.values():
        publish(channel, queue, *numbered(50))
    return made


@pytest.fixture(scope="module")
def before():
    """The names of what was set up before the kill."""
    made = set_up(open_channel())
    # They must outlast the cleaning up after each test.
    queues, exchanges = QUEUES.copy(), EXCHANGES.copy()
    QUEUES.clear()
    EXCHANGES.clear()
    restart_broker()
    yield made
    QUEUES.extend(queues)
    EXCHANGES.extend(exchanges)
    clean_up()


@pytest.mark.parametrize("queue_type", ["classic", "quorum", "stream"])
def test_confirmed_messages_survive_in_order(before, channel, queue_type):
    queue = before.confirmed[queue_type]
    start = {"stream_offset": "first"} if queue_type == "stream" else {}
    publish(channel, queue, "50")
    assert bodies(Consumer(channel, queue, prefetch=100, **start).take(51)) == numbered(51)


def test_a_large_body_and_its_properties_survive(before, channel):
    message = get(channel, before.large)
    assert (message.properties.message_id, message.headers) == ("m", {"n": 1})
    assert message.body == LARGE_BODY


@pytest.mark.parametrize("queue_type", ["classic", "quorum"])
def test_unacked_messages_come_back_redelivered(before, channel, queue_type):
    messages = hold(channel, before.unacked[queue_type], 3)
    assert sorted(bodies(messages)) == numbered(3)
    assert all(message.redelivered for message in messages)


def test_bindings_and_unbindings_survive(before, channel):
    for key in ("a.1", "b.1"):
        publish(channel, key, key, exchange=before.front)
    assert drain(channel, before.bound) == ["a.1"]


def test_queue_arguments_survive(before, channel):
    publish(channel, before.limited, "old", "new")
    assert get(channel, before.letters).text == "old"
    with expect_channel_error(406):
        channel.queue_declare(before.limited, durable=True)


def test_priorities_survive(before, channel):
    assert drain(channel, before.ranked) == ["5", "3", "1"]


@pytest.mark.parametrize("name", ["exclusive", "deleted"])
def test_short_lived_queues_are_gone(before, name):
    wait_for(lambda: queue_exists(getattr(before, name)), False)


def test_a_transient_queue_ends_with_a_single_broker(before):
    wait_for(lambda: queue_exists(before.transient), "BROKER_IS_CLUSTER" in os.environ)
