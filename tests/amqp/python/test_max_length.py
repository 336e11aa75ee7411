"""x-max-length, with each overflow rule."""

import pytest
from harness import (
    bodies,
    declare_queue,
    drain,
    get,
    hold,
    numbered,
    open_channel,
    publish,
    queue_with_dead_letters,
    ready_count,
    wait_for_ready,
)
from pika.exceptions import NackError


@pytest.mark.parametrize("rule", [{}, {"overflow": "drop-head"}], ids=str)
def test_drop_head_keeps_the_newest_messages(channel, rule):
    queue = declare_queue(channel, max_length=3, **rule)
    publish(channel, queue, *numbered(10))
    assert drain(channel, queue) == numbered(7, 10)


def test_dropped_heads_are_dead_lettered_in_order(channel):
    queue, letters = queue_with_dead_letters(channel, max_length=2)
    publish(channel, queue, *numbered(5))
    dropped = hold(channel, letters, 3)
    assert bodies(dropped) == numbered(3)
    assert {message.headers["x-first-death-reason"] for message in dropped} == {"maxlen"}


def test_reject_publish_nacks_until_there_is_room(channel):
    queue, letters = queue_with_dead_letters(channel, max_length=2, overflow="reject-publish")
    publish(channel, queue, "a", "b")
    with pytest.raises(NackError):
        publish(channel, queue, "refused")
    assert get(channel, queue).text == "a"
    publish(channel, queue, "c")
    assert (drain(channel, queue), drain(channel, letters)) == (["b", "c"], [])


def test_reject_publish_drops_silently_without_confirms(channel):
    queue = declare_queue(channel, max_length=2, overflow="reject-publish")
    publisher = open_channel(confirms=False)
    publish(publisher, queue, *numbered(5))
    wait_for_ready(publisher, queue, 2)
    assert drain(publisher, queue) == numbered(2)


def test_reject_publish_dlx_nacks_and_dead_letters_the_new_message(channel):
    queue, letters = queue_with_dead_letters(channel, max_length=1, overflow="reject-publish-dlx")
    publish(channel, queue, "kept")
    with pytest.raises(NackError):
        publish(channel, queue, "refused")
    letter = get(channel, letters)
    assert (letter.text, letter.headers["x-first-death-reason"]) == ("refused", "maxlen")
    assert drain(channel, queue) == ["kept"]


@pytest.mark.parametrize("overflow", ["drop-head", "reject-publish"])
def test_unacked_messages_do_not_count(channel, overflow):
    queue = declare_queue(channel, max_length=2, overflow=overflow)
    publish(channel, queue, "a", "b")
    hold(channel, queue, 2)
    publish(channel, queue, "c", "d")
    assert drain(channel, queue) == ["c", "d"]


def test_a_length_of_zero_keeps_nothing(channel):
    queue, letters = queue_with_dead_letters(channel, max_length=0)
    publish(channel, queue, "passing")
    assert get(channel, letters).text == "passing"
    assert ready_count(channel, queue) == 0


def test_a_length_in_bytes_counts_only_bodies_and_drops_the_oldest(channel):
    queue, letters = queue_with_dead_letters(channel, max_length_bytes=10)
    publish(channel, queue, "aaaa", "b", "ccccc", headers={"padding": "x" * 100})
    assert ready_count(channel, queue) == 3
    publish(channel, queue, "ddddd")
    assert bodies(hold(channel, letters, 2)) == ["aaaa", "b"]
    assert drain(channel, queue) == ["ccccc", "ddddd"]


def test_a_length_in_bytes_refuses_only_what_does_not_fit(channel):
    queue = declare_queue(channel, max_length_bytes=10, overflow="reject-publish")
    publish(channel, queue, "aaaaaaa")
    with pytest.raises(NackError):
        publish(channel, queue, "bbbb")
    publish(channel, queue, "ccc")
    hold(channel, queue, 1)
    publish(channel, queue, "ddddddd")
    assert drain(channel, queue) == ["ccc", "ddddddd"]


def test_the_stricter_of_two_lengths_applies(channel):
    queue = declare_queue(channel, max_length=2, max_length_bytes=5)
    publish(channel, queue, "a", "b", "c")
    assert drain(channel, queue) == ["b", "c"]
    publish(channel, queue, "ddd", "eee")
    assert drain(channel, queue) == ["eee"]
