"""Helpers for the pika tests.

A body is given as text or bytes, and `bodies` and `drain` return text. A keyword that a helper does not know is a queue,
exchange or consumer argument: `message_ttl=5` stands for `x-message-ttl`.
"""

import os
import ssl
import time
import urllib.request
import uuid
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import pika
import pytest
from pika.exceptions import AMQPError, ChannelClosedByBroker, ConnectionClosedByBroker

URL = os.environ["AMQP_URL"]
DEADLINE_S = 20
RESTART_DEADLINE_S = 240
POLL_S = 0.005

# `clean_up` empties these after each test.
OPENED = ExitStack()
CONNECTIONS = []
QUEUES = []
EXCHANGES = []


def unique(prefix="py"):
    return f"{prefix}-{uuid.uuid4().hex[:12]}"


def numbered(*bounds):
    """The bodies "0", "1" and so on, for the bounds of a range."""
    return [str(number) for number in range(*bounds)]


def x_arguments(keywords):
    return {f"x-{name.replace('_', '-')}": value for name, value in keywords.items()}


def connect(url=URL, **settings):
    """The settings are attributes of pika's parameters, such as `heartbeat` or `credentials`."""
    parameters = pika.URLParameters(url)
    for name, value in settings.items():
        setattr(parameters, name, value)
    CONNECTIONS.append(pika.BlockingConnection(parameters))
    return CONNECTIONS[-1]


def connect_securely(user, password, vhost, *, tls=True):
    """Connects to the secured Geminga of tests/suites/secured.py."""
    login = {"credentials": pika.PlainCredentials(user, password), "virtual_host": vhost}
    if not tls:
        return connect(f"amqp://{os.environ['SECURE_AMQP']}", **login)
    context = ssl.create_default_context(cafile=f"{os.environ['SECURE_DIR']}/ca.pem")
    options = pika.SSLOptions(context, "localhost")
    return connect(f"amqps://{os.environ['SECURE_AMQPS']}", ssl_options=options, **login)


def open_channel(connection=None, *, confirms=True):
    """By default on a connection of its own."""
    channel = (connection or connect()).channel()
    if confirms:
        channel.confirm_delivery()
    return channel


def clean_up():
    """Closes the test's connections, and deletes the queues and exchanges that the helpers declared."""
    OPENED.close()
    while CONNECTIONS:
        # The broker may have closed the connection, or been restarted.
        with suppress(AMQPError):
            CONNECTIONS.pop().close()
    if QUEUES or EXCHANGES:
        with pika.BlockingConnection(pika.URLParameters(URL)) as connection:
            channel = connection.channel()
            while QUEUES:
                channel.queue_delete(QUEUES.pop())
            while EXCHANGES:
                channel.exchange_delete(EXCHANGES.pop())


def run_callbacks():
    for connection in CONNECTIONS:
        if connection.is_open:
            connection.process_data_events()


def forget_channel_error():
    """pika may raise a channel's error a second time, when it next runs the connection's callbacks."""
    with suppress(ChannelClosedByBroker):
        run_callbacks()


def wait_for(read, expected=True):
    """Runs every connection's callbacks until `read()` equals `expected`."""
    deadline = time.monotonic() + DEADLINE_S
    while (actual := read()) != expected:
        assert time.monotonic() < deadline, f"waited for {expected!r}, and last saw {actual!r}"
        time.sleep(POLL_S)
        run_callbacks()


def restart_broker():
    """Kills the broker with SIGKILL, and returns once it serves again. Earlier connections are dead."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.open(os.environ["BROKER_RESTART_URL"], b"", RESTART_DEADLINE_S).close()
    for connection in CONNECTIONS:
        with suppress(AMQPError):
            connection.close()
    CONNECTIONS.clear()


@contextmanager
def _expect(kind, code, words, channel):
    with pytest.raises(kind) as caught:
        yield
        if channel:
            sync(channel)
    assert caught.value.reply_code == code, caught.value
    assert words in caught.value.reply_text
    forget_channel_error()


def expect_channel_error(code, words="", *, on=None):
    """The block must have its channel closed. If its last method has no reply, give that channel as `on`."""
    return _expect(ChannelClosedByBroker, code, words, on)


def expect_connection_error(code, words="", *, on=None):
    """As `expect_channel_error`, for an error that closes the connection."""
    return _expect(ConnectionClosedByBroker, code, words, on)


def sync(channel):
    """A round trip, after which the broker has read the channel's earlier methods."""
    channel.exchange_declare("amq.direct", passive=True)


def declare_queue(
    channel, name=None, *, durable=True, exclusive=False, auto_delete=False, **arguments
):
    """Returns the name, which by default is a new one."""
    declared = channel.queue_declare(
        unique() if name is None else name,
        durable=durable,
        exclusive=exclusive,
        auto_delete=auto_delete,
        arguments=x_arguments(arguments),
    )
    if not exclusive:
        QUEUES.append(declared.method.queue)
    return declared.method.queue


def declare_exchange(channel, kind="direct", name=None, *, durable=True, **options):
    """Returns the name. The options are pika's."""
    name = name or unique()
    channel.exchange_declare(name, kind, durable=durable, **options)
    EXCHANGES.append(name)
    return name


def bound_queue(channel, exchange, key="", arguments=None, **options):
    """Declares a new queue, and binds it."""
    queue = declare_queue(channel, **options)
    channel.queue_bind(queue, exchange, key, arguments)
    return queue


def queue_with_dead_letters(channel, **options):
    """Declares a queue, and a second queue that receives its dead letters. Returns both names."""
    letters = declare_queue(channel)
    target = {"dead_letter_exchange": "", "dead_letter_routing_key": letters}
    return declare_queue(channel, **target, **options), letters


def _exists(declare):
    connection = next((one for one in CONNECTIONS if one.is_open), None) or connect()
    channel = connection.channel()
    try:
        declare(channel)
    except ChannelClosedByBroker as error:
        # 405 is the answer for another connection's exclusive queue.
        assert error.reply_code in (404, 405), error
        forget_channel_error()
        return error.reply_code == 405
    channel.close()
    return True


def queue_exists(name):
    """Asks with a passive declare, which counts as a use of a queue that has `x-expires`."""
    return _exists(lambda channel: channel.queue_declare(name, passive=True))


def exchange_exists(name):
    return _exists(lambda channel: channel.exchange_declare(name, passive=True))


def ready_count(channel, queue):
    """The number of messages that wait for a consumer, which leaves out the unacked ones."""
    return channel.queue_declare(queue, passive=True).method.message_count


def consumer_count(channel, queue):
    return channel.queue_declare(queue, passive=True).method.consumer_count


def wait_for_ready(channel, queue, count):
    wait_for(lambda: ready_count(channel, queue), count)


def publish(channel, key, *messages, exchange="", mandatory=False, **properties):
    """Publishes each body, persistently unless `delivery_mode` is given."""
    properties = pika.BasicProperties(**{"delivery_mode": 2} | properties)
    for body in messages:
        channel.basic_publish(exchange, key, body, properties, mandatory)


@dataclass
class Message:
    method: pika.amqp_object.Method
    properties: pika.BasicProperties
    body: bytes

    @property
    def tag(self):
        return self.method.delivery_tag

    @property
    def text(self):
        return self.body.decode()

    @property
    def redelivered(self):
        return self.method.redelivered

    @property
    def headers(self):
        return self.properties.headers or {}


def bodies(messages):
    return [message.text for message in messages]


def try_get(channel, queue, *, auto_ack=True):
    method, properties, body = channel.basic_get(queue, auto_ack)
    return Message(method, properties, body) if method else None


def get(channel, queue, *, auto_ack=True):
    """Polls with basic.get until there is a message."""
    found = []

    def has_message():
        found.append(try_get(channel, queue, auto_ack=auto_ack))
        return found[-1] is not None

    wait_for(has_message)
    return found[-1]


def hold(channel, queue, count):
    """Gets messages, and leaves them unacked."""
    return [get(channel, queue, auto_ack=False) for _ in range(count)]


def drain(channel, queue):
    """Removes the messages that are ready now, and returns their bodies."""
    return bodies(iter(lambda: try_get(channel, queue), None))


def let_pass(channel, milliseconds):
    """Waits until the broker's own clock has moved on this far."""
    timer, rung = queue_with_dead_letters(channel, message_ttl=milliseconds)
    publish(channel, timer, "tick")
    get(channel, rung)


class Consumer:
    """Collects deliveries while any helper waits. `prefetch` is set on the channel first."""

    def __init__(
        self,
        channel,
        queue,
        *,
        prefetch=None,
        auto_ack=False,
        exclusive=False,
        tag=None,
        **arguments,
    ):
        self.channel = channel
        # Every delivery so far, taken or not.
        self.received = []
        self._taken = 0
        if prefetch is not None:
            channel.basic_qos(prefetch_count=prefetch)
        self.tag = channel.basic_consume(
            queue,
            lambda _, *delivery: self.received.append(Message(*delivery)),
            auto_ack=auto_ack,
            exclusive=exclusive,
            consumer_tag=tag,
            arguments=x_arguments(arguments),
        )

    def take(self, count):
        """Waits for the next deliveries."""
        start, end = self._taken, self._taken + count
        wait_for(lambda: min(len(self.received), end), end)
        self._taken = end
        return self.received[start:end]

    def next(self):
        return self.take(1)[0]

    def cancel(self):
        self.channel.basic_cancel(self.tag)
