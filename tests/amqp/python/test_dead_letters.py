"""Dead-letter exchanges, and the history that they write into headers."""

from datetime import UTC, datetime, timedelta

import pytest
from harness import (
    Consumer,
    bound_queue,
    declare_exchange,
    declare_queue,
    drain,
    get,
    hold,
    publish,
    queue_with_dead_letters,
    ready_count,
    unique,
    wait_for_ready,
)


def reject_next(channel, queue):
    (message,) = hold(channel, queue, 1)
    channel.basic_reject(message.tag, requeue=False)


def history(message):
    return [(one["queue"], one["reason"], one["count"]) for one in message.headers["x-death"]]


@pytest.mark.parametrize("queue_type", ["classic", "quorum"])
def test_a_rejected_message_is_republished_with_its_history(channel, exchange, queue_type):
    target = declare_exchange(channel)
    letters = bound_queue(channel, target, "k")
    queue = bound_queue(channel, exchange, "k", dead_letter_exchange=target, queue_type=queue_type)
    publish(channel, "k", "bad", exchange=exchange, message_id="m", headers={"mine": 1})
    reject_next(channel, queue)
    letter = get(channel, letters)
    assert (letter.method.exchange, letter.method.routing_key) == (target, "k")
    assert (letter.text, letter.redelivered) == ("bad", False)
    assert (letter.properties.message_id, letter.headers["mine"]) == ("m", 1)
    (death,) = letter.headers["x-death"]
    assert abs(death.pop("time").replace(tzinfo=UTC) - datetime.now(UTC)) < timedelta(minutes=1)
    origin = {"queue": queue, "reason": "rejected", "exchange": exchange}
    assert death == origin | {"count": 1, "routing-keys": ["k"]}
    for end in ("first", "last"):
        assert {name: letter.headers[f"x-{end}-death-{name}"] for name in origin} == origin


def test_a_dead_letter_routing_key_replaces_the_key(channel):
    queue, letters = queue_with_dead_letters(channel)
    publish(channel, queue, "bad")
    channel.basic_nack(hold(channel, queue, 1)[0].tag, requeue=False)
    letter = get(channel, letters)
    assert (letter.method.exchange, letter.method.routing_key) == ("", letters)
    assert letter.headers["x-death"][0]["routing-keys"] == [queue]


def test_a_dead_letter_loses_its_expiration(channel):
    queue, letters = queue_with_dead_letters(channel)
    publish(channel, queue, "brief", expiration="20")
    letter = get(channel, letters)
    assert letter.properties.expiration is None
    assert letter.headers["x-death"][0]["original-expiration"] == "20"
    assert history(letter) == [(queue, "expired", 1)]


def test_a_dead_letter_is_routed_like_any_message(channel):
    target = declare_exchange(channel, "fanout")
    copies = [bound_queue(channel, target) for _ in range(3)]
    queue = declare_queue(channel, dead_letter_exchange=target)
    publish(channel, queue, "bad")
    reject_next(channel, queue)
    assert [get(channel, copy).text for copy in copies] == ["bad"] * 3


def test_the_history_is_newest_first(channel):
    second, letters = queue_with_dead_letters(channel, message_ttl=1)
    first = declare_queue(channel, dead_letter_exchange="", dead_letter_routing_key=second)
    publish(channel, first, "travelled")
    reject_next(channel, first)
    letter = get(channel, letters)
    assert history(letter) == [(second, "expired", 1), (first, "rejected", 1)]
    assert letter.headers["x-first-death-queue"] == first
    assert letter.headers["x-last-death-queue"] == second


def test_acked_and_purged_messages_are_not_dead_lettered(channel):
    queue, letters = queue_with_dead_letters(channel)
    publish(channel, queue, "acked", "purged")
    channel.basic_ack(hold(channel, queue, 1)[0].tag)
    channel.queue_purge(queue)
    publish(channel, queue, "rejected")
    reject_next(channel, queue)
    assert get(channel, letters).text == "rejected"


def test_a_missing_dead_letter_exchange_drops_the_message(channel):
    queue = declare_queue(channel, dead_letter_exchange=unique())
    publish(channel, queue, "lost", "next")
    consumer = Consumer(channel, queue, prefetch=1)
    channel.basic_reject(consumer.next().tag, requeue=False)
    assert consumer.next().text == "next"
    assert ready_count(channel, queue) == 0


def test_the_dead_letter_exchange_may_be_declared_after_the_queue(channel):
    target = unique()
    queue = declare_queue(channel, dead_letter_exchange=target)
    letters = bound_queue(channel, declare_exchange(channel, "fanout", target))
    publish(channel, queue, "bad")
    reject_next(channel, queue)
    assert get(channel, letters).text == "bad"


def test_a_retry_loop_of_reject_and_ttl_runs_100_rounds(channel):
    work, delay = unique(), unique()
    declare_queue(channel, work, dead_letter_exchange="", dead_letter_routing_key=delay)
    declare_queue(
        channel, delay, dead_letter_exchange="", dead_letter_routing_key=work, message_ttl=5
    )
    publish(channel, work, "retried")
    consumer = Consumer(channel, work)
    for _ in range(100):
        channel.basic_reject(consumer.next().tag, requeue=False)
    last = consumer.next()
    assert history(last) == [(delay, "expired", 100), (work, "rejected", 100)]
    assert (last.text, last.headers["x-first-death-reason"]) == ("retried", "rejected")


def test_a_loop_of_only_ttls_is_dropped(channel):
    there, back = (declare_exchange(channel, "fanout") for _ in range(2))
    first = bound_queue(channel, back, message_ttl=10, dead_letter_exchange=there)
    second = bound_queue(channel, there, message_ttl=10, dead_letter_exchange=back)
    witness = bound_queue(channel, back)
    # If a message went round again, the witness would get a second copy among the later messages.
    for number in range(5):
        publish(channel, first, str(number))
        letter = get(channel, witness)
        assert letter.text == str(number)
        assert history(letter) == [(second, "expired", 1), (first, "expired", 1)]
    wait_for_ready(channel, first, 0)
    wait_for_ready(channel, second, 0)
    assert drain(channel, witness) == []
