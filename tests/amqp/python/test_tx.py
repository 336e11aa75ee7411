"""Transacted channels."""

import pytest
from harness import (
    bound_queue,
    declare_exchange,
    declare_queue,
    drain,
    expect_channel_error,
    get,
    hold,
    numbered,
    open_channel,
    publish,
    sync,
    unique,
    wait_for,
    wait_for_ready,
)


@pytest.fixture
def tx():
    channel = open_channel(confirms=False)
    channel.tx_select()
    return channel


def test_publishes_appear_at_the_commit(channel, queue, tx):
    publish(tx, queue, *numbered(5))
    sync(tx)
    assert drain(channel, queue) == []
    tx.tx_commit()
    assert drain(channel, queue) == numbered(5)


def test_a_rollback_discards_only_its_own_publishes(channel, queue, tx):
    for body, end in [("a", tx.tx_commit), ("b", tx.tx_rollback), ("c", tx.tx_commit)]:
        publish(tx, queue, body)
        end()
    assert drain(channel, queue) == ["a", "c"]


def test_an_empty_transaction_may_end_either_way(tx):
    assert tx.tx_commit().method.NAME == "Tx.CommitOk"
    assert tx.tx_rollback().method.NAME == "Tx.RollbackOk"


def test_a_commit_reaches_several_queues(channel, queue, tx):
    exchange = declare_exchange(channel, "fanout")
    copies = [bound_queue(channel, exchange) for _ in range(4)]
    publish(tx, "", "a", "b", exchange=exchange)
    publish(tx, queue, "c")
    tx.tx_commit()
    assert [drain(channel, one) for one in [*copies, queue]] == [["a", "b"]] * 4 + [["c"]]


def test_closing_the_channel_discards_publishes_and_acks(channel, queue, tx):
    publish(channel, queue, "input")
    tx.basic_ack(hold(tx, queue, 1)[0].tag)
    publish(tx, queue, "output")
    tx.close()
    message = get(channel, queue)
    assert (message.text, message.redelivered) == ("input", True)
    assert drain(channel, queue) == []


def test_a_commit_applies_acks_and_publishes(channel, queue, tx):
    output = declare_queue(channel)
    publish(channel, queue, "acked", "unacked")
    tx.basic_ack(hold(tx, queue, 2)[0].tag)
    publish(tx, output, "result")
    tx.tx_commit()
    tx.close()
    assert get(channel, queue).text == "unacked"
    assert (drain(channel, queue), drain(channel, output)) == ([], ["result"])


def test_a_rolled_back_ack_leaves_the_message_unacked(channel, queue, tx):
    publish(channel, queue, "acked twice", "acked once")
    first, second = hold(tx, queue, 2)
    tx.basic_ack(second.tag, multiple=True)
    tx.tx_rollback()
    assert drain(channel, queue) == []
    tx.basic_ack(first.tag)
    tx.tx_commit()
    tx.close()
    wait_for_ready(channel, queue, 1)
    assert drain(channel, queue) == ["acked once"]


def test_a_reject_takes_effect_at_the_commit(channel, queue, tx):
    publish(channel, queue, "again")
    tx.basic_reject(hold(tx, queue, 1)[0].tag, requeue=True)
    sync(tx)
    assert drain(channel, queue) == []
    tx.tx_commit()
    assert get(channel, queue).redelivered


def test_a_committed_mandatory_message_is_returned(tx):
    returned = []
    tx.add_on_return_callback(lambda *message: returned.append(message[-1]))
    publish(tx, unique(), "lost", mandatory=True)
    tx.tx_commit()
    wait_for(lambda: returned, [b"lost"])


@pytest.mark.parametrize("method", ["tx_commit", "tx_rollback"])
def test_ending_a_transaction_without_a_select_is_406(connection, method):
    with expect_channel_error(406):
        getattr(connection.channel(), method)()


def test_confirms_and_transactions_exclude_each_other(channel, tx):
    with expect_channel_error(406):
        channel.tx_select()
    with expect_channel_error(406):
        tx.confirm_delivery()
