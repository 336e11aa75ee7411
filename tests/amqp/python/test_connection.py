"""The handshake, heartbeats, framing, and which errors close a channel or the connection."""

import time

import pytest
from harness import (
    connect,
    declare_queue,
    drain,
    expect_channel_error,
    expect_connection_error,
    get,
    open_channel,
    publish,
    unique,
    wait_for_ready,
)
from pika import spec
from wire import (
    BODY,
    FRAME_OVERHEAD_BYTES,
    HEARTBEAT,
    METHOD,
    PROTOCOL_HEADER,
    Wire,
    field,
    frame,
    header_frame,
    method_frame,
    publish_frames,
    sized,
)

SMALL_FRAME_BYTES = 8192


def test_the_greeting_offers_what_clients_look_for():
    start = Wire().start()
    assert (start.version_major, start.version_minor) == (0, 9)
    assert {"PLAIN", "AMQPLAIN"} <= set(start.mechanisms.decode().split(" "))
    assert b"en_US" in start.locales
    assert start.server_properties["product"]
    assert start.server_properties["version"][0].isdigit()
    offered = {name for name, is_on in start.server_properties["capabilities"].items() if is_on}
    assert offered >= {
        "authentication_failure_close",
        "basic.nack",
        "consumer_cancel_notify",
        "consumer_priorities",
        "direct_reply_to",
        "exchange_exchange_bindings",
        "per_consumer_qos",
        "publisher_confirms",
    }


def test_a_plain_login_is_offered_the_usual_limits():
    tune = Wire().log_in()
    assert (tune.channel_max, tune.frame_max, tune.heartbeat) == (2047, 131_072, 60)


def test_an_amqplain_login_opens_the_connection():
    wire, guest = Wire(), b"S" + sized(b"guest")
    wire.log_in("AMQPLAIN", field(b"LOGIN", guest) + field(b"PASSWORD", guest))
    wire.tune()
    assert wire.call(0, spec.Connection.Open("/"), spec.Connection.OpenOk)


def test_a_missing_vhost_is_530():
    wire = Wire()
    wire.log_in()
    wire.tune()
    close = wire.call(0, spec.Connection.Open(unique()), spec.Connection.Close)
    assert (close.reply_code, close.class_id, close.method_id) == (530, 10, 40)


def test_a_close_is_answered_and_ends_the_socket(wire):
    wire.call(0, spec.Connection.Close(200, "done", 0, 0), spec.Connection.CloseOk)
    wire.socket.shutdown(1)
    assert wire.read_to_end() == b""


def test_heartbeats_keep_an_idle_connection_open():
    wire = Wire().handshake(heartbeat=1)
    # A silent client would be dropped within this time.
    end = time.monotonic() + 3.5
    while time.monotonic() < end:
        assert wire.read_frame() == (HEARTBEAT, 0, b"")
        wire.write(frame(HEARTBEAT, 0, b""))
    assert wire.call(1, spec.Channel.Open(), spec.Channel.OpenOk)


def test_a_silent_client_is_dropped_and_its_message_requeued(channel, queue):
    publish(channel, queue, "held")
    wire = Wire().handshake(heartbeat=1).open_channel(1)
    wire.call(1, spec.Basic.Get(queue=queue), spec.Basic.GetOk)
    started = time.monotonic()
    assert get(channel, queue).redelivered
    assert time.monotonic() - started > 1
    assert b"held" in wire.read_to_end()


@pytest.mark.parametrize("header", [b"AMQP\x00\x00\x09\x07", b"GET / HT"])
def test_a_wrong_protocol_header_gets_a_supported_one(header):
    wire = Wire()
    wire.write(header)
    answer = wire.read_to_end()
    # RabbitMQ names AMQP 1.0 in some cases, so the version is left open.
    assert (answer[:4], len(answer)) == (b"AMQP", len(PROTOCOL_HEADER))


def test_a_bad_frame_end_is_501(wire):
    wire.write(method_frame(2, spec.Channel.Open())[:-1] + b"\x00")
    assert wire.connection_error() == 501


def test_an_unknown_frame_type_is_501(wire):
    wire.write(frame(9, 1, b""))
    assert wire.connection_error() == 501


def test_a_frame_over_the_agreed_size_is_501(queue):
    wire = Wire().handshake(frame_max=SMALL_FRAME_BYTES).open_channel(1)
    wire.write(*publish_frames(1, queue, bytes(2 * SMALL_FRAME_BYTES)))
    assert wire.connection_error() == 501


def test_a_truncated_method_is_501(wire):
    wire.write(frame(METHOD, 1, b"\x00\x32\x00\x0a\x00"))
    assert wire.connection_error() == 501


@pytest.mark.parametrize(
    "stray", [header_frame(1, 1), frame(BODY, 1, b"x")], ids=["header", "body"]
)
def test_content_without_a_publish_is_505(wire, stray):
    wire.write(stray)
    assert wire.connection_error() == 505


def test_a_method_inside_content_is_505(wire, queue):
    method, header, _ = publish_frames(1, queue, b"body")
    wire.write(method, header, method_frame(1, spec.Basic.Qos()))
    assert wire.connection_error() == 505


def test_opening_a_channel_twice_is_504(wire):
    wire.send(1, spec.Channel.Open())
    assert wire.connection_error() == 504


def test_using_an_unopened_channel_is_504(wire):
    wire.send(7, spec.Basic.Qos())
    assert wire.connection_error() == 504


def test_a_channel_above_the_agreed_limit_is_530():
    wire = Wire().handshake(channel_max=2).open_channel(1).open_channel(2)
    wire.send(3, spec.Channel.Open())
    assert wire.connection_error() == 530


def test_an_immediate_publish_is_540(wire, queue):
    wire.write(*publish_frames(1, queue, b"now", immediate=True))
    assert wire.connection_error() == 540


def test_a_prefetch_size_is_540(channel):
    with expect_connection_error(540):
        channel.basic_qos(prefetch_size=1000)


def test_pausing_a_channel_is_540(wire):
    assert wire.call(1, spec.Channel.Flow(True), spec.Channel.FlowOk).active
    wire.send(1, spec.Channel.Flow(False))
    assert wire.connection_error() == 540


def test_a_channel_error_closes_only_that_channel(connection, channel, queue):
    failing = connection.channel()
    with expect_channel_error(404, "NOT_FOUND"):
        failing.queue_declare(unique(), passive=True)
    publish(channel, queue, "still open")
    assert drain(channel, queue) == ["still open"]


def test_a_failed_channel_ignores_frames_until_it_is_closed_and_can_be_reopened(
    wire, channel, queue
):
    close = wire.call(1, spec.Queue.Declare(queue=unique(), passive=True), spec.Channel.Close)
    assert (close.reply_code, close.class_id, close.method_id) == (404, 50, 10)
    wire.write(*publish_frames(1, queue, b"ignored"), method_frame(1, spec.Channel.CloseOk()))
    wire.open_channel(1).write(*publish_frames(1, queue, b"kept"))
    assert get(channel, queue).text == "kept"


def test_methods_with_nowait_get_no_reply(wire, exchange):
    name = unique()
    wire.send(1, spec.Queue.Declare(queue=name, exclusive=True, nowait=True))
    wire.send(1, spec.Queue.Bind(queue=name, exchange=exchange, routing_key="k", nowait=True))
    wire.send(1, spec.Basic.Consume(queue=name, consumer_tag="mine", nowait=True))
    wire.write(*publish_frames(1, "k", b"pipelined", exchange=exchange))
    assert wire.expect(spec.Basic.Deliver).consumer_tag == "mine"


def test_content_frames_of_two_channels_may_interleave(wire, channel, queue):
    wire.open_channel(2)
    start = spec.Basic.Publish(routing_key=queue)
    wire.write(
        *(method_frame(1, start), method_frame(2, start), header_frame(2, 4), header_frame(1, 4)),
        *(frame(BODY, 1, b"on"), frame(BODY, 2, b"tw"), frame(HEARTBEAT, 0, b"")),
        *(frame(BODY, 2, b"o!"), frame(BODY, 1, b"e!")),
    )
    wait_for_ready(channel, queue, 2)
    assert sorted(drain(channel, queue)) == ["one!", "two!"]


def test_frames_may_arrive_a_byte_at_a_time(wire, channel, queue):
    for byte in b"".join(publish_frames(1, queue, b"slowly")):
        wire.write(bytes([byte]))
    assert get(channel, queue).text == "slowly"


def test_a_body_is_split_to_fit_the_consumers_frame_size(channel, queue):
    body = bytes(range(256)) * 400
    publish(channel, queue, body)
    wire = Wire().handshake(frame_max=SMALL_FRAME_BYTES).open_channel(1)
    wire.call(1, spec.Basic.Get(queue=queue, no_ack=True), spec.Basic.GetOk)
    _, parts = wire.read_content()
    assert b"".join(parts) == body
    assert max(map(len, parts)) <= SMALL_FRAME_BYTES - FRAME_OVERHEAD_BYTES


def test_a_body_of_small_frames_is_joined(channel, queue):
    body = bytes(range(251)) * 400
    publish(open_channel(connect(frame_max=SMALL_FRAME_BYTES)), queue, body)
    assert get(channel, queue).body == body


def test_many_channels_share_a_connection(connection, channel):
    queue = declare_queue(channel)
    for number in range(100):
        publish(open_channel(connection, confirms=False), queue, str(number))
    wait_for_ready(channel, queue, 100)
    assert sorted(map(int, drain(channel, queue))) == list(range(100))
