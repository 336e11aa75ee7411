"""The checker finds each fault that it is there for, and nothing in what a broker may do."""

import pytest
from history import History, Message, Reading, check

A, B, C = (Message(0, (number,), f"p:{number}") for number in range(3))
SENT = ["p:0", "p:1", "p:2", "q:0"]


def at(offset, message, partition=0):
    return Message(partition, None if offset is None else (offset,), message.payload)


def got(message, consumer="c"):
    return Reading(consumer, message)


def confirmed(message):
    return Reading("c", message, is_confirmation=True)


CASES = {
    "all is acked and read": ([A, B], [got(A), got(B)], [A, B], []),
    "a send without an ack is stored, or is not": ([A], [], [A, at(1, C)], []),
    "a resend's receipt has no offset": ([at(None, A), at(None, B)], [], [A, B], []),
    "an unconfirmed message comes again": ([A], [got(A), got(A), confirmed(A)], [A], []),
    "another consumer gets a confirmed one": ([A], [confirmed(A), got(A, "d")], [A], []),
    "partitions have no common order": ([], [], [at(0, B, partition=1), A], []),
    "producers have no common order": ([], [], [at(0, C), Message(0, (1,), "q:0")], []),
    "an acked message is gone": ([A, B], [], [A], ["lost"]),
    "one acked without an offset is gone": ([at(None, A)], [], [], ["lost"]),
    "a delivered message is gone": ([], [got(A)], [], ["withdrawn"]),
    "two are acked at one offset": ([A, at(0, B)], [], [A], ["lost", "overwritten"]),
    "a reader saw another at that offset": ([], [got(A)], [at(0, B)], ["withdrawn", "overwritten"]),
    "a message is stored twice": ([A], [], [A, at(1, A)], ["duplicated"]),
    "it is in two partitions": ([A], [], [A, at(0, A, partition=1)], ["duplicated"]),
    "it is not where its receipt said": ([A], [], [at(1, A)], ["duplicated"]),
    "two have changed places": ([], [], [at(0, B), at(1, A)], ["reordered"]),
    "nobody sent it": ([], [got(Message(0, (0,), "r:0"))], [], ["withdrawn", "invented"]),
    "a confirmed ack is forgotten": ([A], [got(A), confirmed(A), got(A)], [A], ["redelivered"]),
}


@pytest.mark.parametrize("case", CASES)
def test_the_faults_are_named(case):
    acked, readings, log, expected = CASES[case]
    faults = check(History(SENT, acked, readings), log)
    assert [fault.partition(":")[0] for fault in faults] == expected


def test_what_a_consumer_has_missed_is_not_made_up_for_by_another():
    history = History(SENT, [A, B], [got(A), got(B, "d")])
    assert history.unread("c", history.acked) == [B]
