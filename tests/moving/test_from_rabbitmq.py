"""docs/moving-from-rabbitmq.md, from one RabbitMQ node to three Geminga brokers that need a login."""

import shutil
import signal
from contextlib import closing

import pika
import pytest
from moves import Application, crash_and_restart, until

import pages
import peers
from brokers import HOST, RabbitMq

PAGE = "docs/moving-from-rabbitmq.md"
PASSWORD = "kept-from-rabbitmq"
# Each queue's arguments, and its binding to the topic exchange `events`.
QUEUES = {
    "jobs": ({}, "order.*"),
    "paid orders": ({"x-queue-type": "quorum"}, "order.paid"),
    "urgent": ({"x-max-priority": 5}, "order.new"),
    "history": ({"x-queue-type": "stream"}, "#"),
}
BACKLOG = 300


def connect(broker):
    url = f"amqp://web:{PASSWORD}@{HOST}:{broker.amqp_port}/shop"
    return closing(pika.BlockingConnection(pika.URLParameters(url)))


def routing_key(number):
    return "order.paid" if number % 2 else "order.new"


def properties(number):
    return pika.BasicProperties(
        content_type="text/plain",
        delivery_mode=2,
        priority=3,
        message_id=f"order-{number}",
        correlation_id="move",
        timestamp=1_700_000_000 + number,
        headers={"attempt": number, "gift": True, "tags": ["a", "b"], "to": {"country": "fr"}},
    )


class Shop(Application):
    """Publishes numbered orders, and waits for each confirm."""

    def __init__(self):
        super().__init__()
        self.confirmed = []

    def run(self, broker):
        with connect(broker) as connection:
            channel = connection.channel()
            channel.confirm_delivery()
            while not self.stopping.wait(0.02):
                number = len(self.confirmed)
                channel.basic_publish(
                    "events", routing_key(number), str(number), properties(number), mandatory=True
                )
                self.confirmed.append(number)

    def routed_to(self, queue):
        pattern = QUEUES[queue][1]
        return [n for n in self.confirmed if pattern in ("#", "order.*", routing_key(n))]


class Workers(Application):
    def __init__(self):
        super().__init__()
        self.received = {queue: [] for queue in QUEUES}

    def run(self, broker, *queues):
        def receive(channel, delivery, found, body):
            number, queue = int(body), delivery.consumer_tag
            # Both brokers add headers of their own, such as a stream's offset.
            found.headers = {k: v for k, v in found.headers.items() if not k.startswith("x-")}
            expected = properties(number)
            if queue == "history" and delivery.exchange == "":
                # RabbitMQ's streams do not store lists and tables.
                del expected.headers["tags"], expected.headers["to"]
            assert vars(found) == vars(expected)
            route = (delivery.exchange, delivery.routing_key)
            assert route in [("events", routing_key(number)), ("", queue)]
            self.received[queue].append(number)
            channel.basic_ack(delivery.delivery_tag)

        with connect(broker) as connection:
            channel = connection.channel()
            channel.basic_qos(prefetch_count=50)
            for queue in queues:
                arguments = {"x-stream-offset": "first"} if queue == "history" else None
                channel.basic_consume(queue, receive, consumer_tag=queue, arguments=arguments)
            while not self.stopping.is_set():
                connection.process_data_events(0.2)

    def await_all(self, queue, numbers):
        missing = lambda: self.check() or {*numbers} - {*self.received[queue]}
        until(f"the messages of {queue}", missing, lambda left: not left)


@pytest.fixture
def rabbitmq(tmp_path, terminal):
    """RabbitMQ as an application has set it up."""
    (directory := tmp_path / "rabbitmq").mkdir()
    broker = RabbitMq(directory, peers.rabbitmq_programs())
    broker.write_scripts(terminal.programs)
    try:
        broker.start()
        terminal.run(f"""
            rabbitmqctl add_vhost shop
            rabbitmqctl add_user web {PASSWORD}
            rabbitmqctl set_permissions --vhost shop web '.*' '.*' '.*'
            rabbitmqctl set_policy --vhost shop rejects '^refunds$' '{{"dead-letter-exchange": "dead"}}'
            echo {PASSWORD} > web.password
        """)
        with connect(broker) as connection:
            channel = connection.channel()
            channel.exchange_declare("events", "topic", durable=True)
            for queue, (arguments, pattern) in QUEUES.items():
                channel.queue_declare(queue, durable=True, arguments=arguments)
                channel.queue_bind(queue, "events", pattern)
            channel.exchange_declare("dead", "fanout", durable=True)
            for queue in ("refunds", "rejected"):
                channel.queue_declare(queue, durable=True)
            channel.queue_bind("rejected", "dead")
        yield broker
    finally:
        broker.stop(signal.SIGKILL)
        shutil.rmtree(directory / "data")
        print(broker.log_tail())


def check_the_policy_applies(broker):
    with connect(broker) as connection:
        channel = connection.channel()
        channel.basic_publish("", "refunds", "too late")
        delivery = until("the refund", lambda: channel.basic_get("refunds")[0])
        channel.basic_reject(delivery.delivery_tag, requeue=False)
        dead = until("the dead letter", lambda: channel.basic_get("rejected", auto_ack=True)[2])
        assert dead == b"too late"


def test_applications_move_in_and_back_out(rabbitmq, secured_geminga, terminal):
    first, second, third = secured_geminga.nodes
    terminal.log_in(first)
    terminal.addresses["geminga.example.com:5672"] = f"{HOST}:{first.amqp_port}"

    def follow(section):
        return terminal.run(pages.block(PAGE, section))

    def backlog():
        rows = [line.split("\t") for line in follow("Moving the publishers").splitlines()]
        counts = {row[0]: int(row[2]) for row in rows if row[1:2] in (["classic"], ["quorum"])}
        assert "jobs" in counts
        return sum(counts.values())

    with Shop() as shop, Workers() as workers:
        # The other queues have no consumer yet, so they build up a backlog.
        shop.start(rabbitmq)
        workers.start(rabbitmq, "jobs")
        shop.await_more(shop.confirmed, BACKLOG)

        _, left_out = follow("Moving from RabbitMQ").split("not carried over:")
        # RabbitMQ also exports the exchange for its own log.
        lines = [line for line in left_out.strip().splitlines() if "amq.rabbitmq.log" not in line]
        assert {line.split()[0] for line in lines} == {"users"}
        follow("Creating the users")
        workers.start(second, *QUEUES)
        follow("Moving the consumers and the messages")
        workers.await_more(workers.received["urgent"], BACKLOG // 2)
        crash_and_restart(secured_geminga, first)
        shop.await_more(shop.confirmed, 100)

        shop.stop()
        for queue in QUEUES:
            workers.await_all(queue, moved := shop.routed_to(queue))
            assert list(dict.fromkeys(workers.received[queue])) == moved
        shop.start(third)
        until("RabbitMQ's queues to empty", backlog, lambda count: count == 0)
        follow("Moving the publishers 2")
        assert terminal.run("rabbitmqctl list_parameters --vhost shop --silent").strip() == ""
        check_the_policy_applies(second)

        shop.stop()
        for queue in QUEUES:
            workers.await_all(queue, sent := shop.routed_to(queue))
            assert {*workers.received[queue]} == {*sent}
            print(f"{queue}: {len(sent)} sent, {len(workers.received[queue])} received")

        shop.start(third)
        workers.start(rabbitmq, "jobs")
        follow("Going back")
        workers.await_more(workers.received["jobs"], 100)
        shop.start(rabbitmq)
        shop.await_more(shop.confirmed, 100)
        shop.stop()
        workers.await_all("jobs", shop.routed_to("jobs"))
