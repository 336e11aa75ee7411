"""A pika client that never reconnects, for the tests of both kinds of cluster."""

import json
import signal
import threading
import uuid
from contextlib import contextmanager, suppress

import pika
from harness import eventually
from pika.exceptions import AMQPError, ChannelClosedByBroker

from clusters import wait_for

# How many more messages `await_progress` waits for.
STEP = 50
WINDOW = 20


@contextmanager
def channel_at(node):
    connection = pika.BlockingConnection(pika.ConnectionParameters(node.host, node.amqp_port))
    try:
        yield connection.channel()
    finally:
        # The test may have killed the broker.
        with suppress(AMQPError):
            connection.close()


def queue_on(node, shards, channel=None, **options):
    """Declares queues until one is on one of these shards, and returns its name."""
    with channel_at(node) as own:
        channel = channel or own
        for _ in range(200):
            name = f"queue-{uuid.uuid4().hex[:12]}"
            channel.queue_declare(name, **options or {"durable": True})
            if node.admin(f"persistent/public/default/{name}/stats")["shard"] in shards:
                return name
            channel.queue_delete(name)
    raise AssertionError(f"no queue was placed on the shards {shards}")


def declare_status(node, queue):
    """200, or the code that refuses a passive declare."""
    with channel_at(node) as channel:
        try:
            channel.queue_declare(queue, passive=True)
        except ChannelClosedByBroker as error:
            return error.reply_code
    return 200


class Traffic:
    """Publishes numbers with several confirms in flight, and consumes them on the same channel."""

    def __init__(self, node, queue):
        self.node, self.queue = node, queue
        self.sent, self.unconfirmed, self.is_sending = 0, set(), True
        # First deliveries, in order, and whatever a client should never see.
        self.received, self.faults = {}, []
        self.connection = pika.SelectConnection(
            pika.ConnectionParameters(node.host, node.amqp_port),
            on_open_callback=lambda opened: opened.channel(on_open_callback=self.on_channel),
            on_open_error_callback=self.on_fault,
            on_close_callback=self.on_fault,
        )
        self.thread = threading.Thread(target=self.connection.ioloop.start, daemon=True)

    def __enter__(self):
        # The retention keeps acked messages for `audit`.
        self.node.run("topics", "update", self.queue, "--retention-time=1h")
        self.thread.start()
        return self

    def __exit__(self, *_):
        self.connection.ioloop.add_callback_threadsafe(self.close)
        self.thread.join()

    def close(self):
        if self.connection.is_open:
            self.connection.close()
        self.connection.ioloop.stop()

    def on_fault(self, *details):
        self.faults.append(details[-1])

    def on_channel(self, channel):
        self.channel = channel
        channel.add_on_close_callback(self.on_fault)
        channel.add_on_cancel_callback(self.on_fault)
        channel.basic_qos(prefetch_count=WINDOW)
        channel.basic_consume(self.queue, self.on_delivery)
        channel.confirm_delivery(self.on_confirm, lambda _: self.send())

    def send(self):
        if not (self.is_sending and self.channel.is_open):
            return
        while len(self.unconfirmed) < WINDOW:
            self.sent += 1
            self.unconfirmed.add(self.sent)
            self.channel.basic_publish("", self.queue, str(self.sent))
        self.connection.ioloop.call_later(0.02, self.send)

    def on_confirm(self, frame):
        tag = frame.method.delivery_tag
        if isinstance(frame.method, pika.spec.Basic.Nack):
            self.on_fault(frame)
        self.unconfirmed -= {n for n in self.unconfirmed if n < tag and frame.method.multiple}
        self.unconfirmed.discard(tag)

    def on_delivery(self, channel, method, _, body):
        if int(body) in self.received and not method.redelivered:
            self.on_fault(f"{body} came again without the flag redelivered")
        self.received[int(body)] = None
        channel.basic_ack(method.delivery_tag)

    def wait_until(self, what, is_done):
        wait_for(what, lambda: self.faults or is_done())
        assert self.faults == []

    def await_progress(self):
        goal = self.sent + STEP
        self.wait_until(f"message {goal} to arrive", lambda: goal in self.received)

    def audit(self):
        """Every message is confirmed, arrives in order, is stored once, and leaves the queue."""
        self.await_progress()
        stopped = threading.Event()

        def stop_sending():
            self.is_sending = False
            stopped.set()

        self.connection.ioloop.add_callback_threadsafe(stop_sending)
        self.wait_until("the confirms", lambda: stopped.is_set() and not self.unconfirmed)
        self.wait_until("the deliveries", lambda: len(self.received) == self.sent)
        numbers = [*range(1, self.sent + 1)]
        assert [*self.received] == numbers

        def describe(*words):
            return json.loads(self.node.run(*words, "--json"))

        words = ["subscriptions", "describe", self.queue, "amqp"]
        self.wait_until("the acks", lambda: describe(*words)["msgBacklog"] == 0)
        assert describe("topics", "describe", self.queue)["msgRetained"] == self.sent
        stored = self.node.run("consume", self.queue, "--from=earliest", f"--count={self.sent}")
        assert [*map(int, stored.split())] == numbers


def check_loss_of(victim, survivor, shards_of):
    """Kills a broker, whose client must lose its exclusive queue and its unacked message."""
    with channel_at(victim) as doomed, channel_at(survivor) as channel:
        lost = queue_on(survivor, shards_of(survivor), doomed, exclusive=True)
        kept = queue_on(survivor, shards_of(victim), channel, exclusive=True)
        shared = queue_on(survivor, shards_of(survivor))
        channel.confirm_delivery()
        for queue in (kept, shared):
            channel.basic_publish("", queue, "hello")
        assert doomed.basic_get(shared)[2] == b"hello"
        assert declare_status(survivor, lost) == 405
        victim.stop(signal.SIGKILL)
        eventually("the exclusive queue", lambda: declare_status(survivor, lost), 404)
        for queue in (kept, shared):
            eventually(queue, lambda queue=queue: channel.basic_get(queue)[2], b"hello")
