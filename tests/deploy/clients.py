"""Stock clients that each send messages and read them back."""

import ssl
import uuid
from contextlib import closing
from dataclasses import dataclass

import confluent_kafka as ck
import pika
import pulsar

from clusters import DEADLINE_S

MESSAGES = [f"order {number}".encode() for number in range(12)]


@dataclass
class Login:
    user: str
    password: str
    # The file of the certificate authority, for TLS.
    ca: str | None = None

    def kafka(self, addresses):
        return {
            "bootstrap.servers": ",".join(addresses),
            "security.protocol": "SASL_SSL" if self.ca else "SASL_PLAINTEXT",
            "sasl.mechanism": "SCRAM-SHA-512",
            "sasl.username": self.user,
            "sasl.password": self.password,
        } | ({"ssl.ca.location": self.ca} if self.ca else {})


def send_with_kafka(producer, topic, values):
    """Sends to each of the topic's partitions in turn, so that every leader is needed."""
    errors = []
    count = len(producer.list_topics(topic, DEADLINE_S).topics[topic].partitions)
    for number, value in enumerate(values):
        report = lambda error, _: errors.append(error)
        producer.produce(topic, value, partition=number % count, on_delivery=report)
    assert producer.flush(DEADLINE_S) == 0
    assert errors == [None] * len(values)


def read_with_kafka(settings, topic, count):
    group = {"group.id": uuid.uuid4().hex, "auto.offset.reset": "earliest"}
    with closing(ck.Consumer(settings | group)) as consumer:
        consumer.subscribe([topic])
        return [one.value() for one in consumer.consume(count, DEADLINE_S)]


def try_kafka(login, addresses, topic):
    """Returns the addresses that the client was given."""
    producer = ck.Producer(login.kafka(addresses) | {"enable.idempotence": True})
    send_with_kafka(producer, topic, MESSAGES)
    assert sorted(read_with_kafka(login.kafka(addresses), topic, len(MESSAGES))) == sorted(MESSAGES)
    brokers = producer.list_topics(topic, DEADLINE_S).brokers.values()
    return {f"{broker.host}:{broker.port}" for broker in brokers}


def try_pulsar(login, addresses, topic):
    client = pulsar.Client(
        f"{'pulsar+ssl' if login.ca else 'pulsar'}://{','.join(addresses)}",
        authentication=pulsar.AuthenticationBasic(login.user, login.password),
        tls_trust_certs_file_path=login.ca,
        tls_validate_hostname=True,
        logger=pulsar.ConsoleLogger(pulsar.LoggerLevel.Warn),
    )
    with closing(client):
        consumer, producer = client.subscribe(topic, "check"), client.create_producer(topic)
        for value in MESSAGES:
            producer.send(value)
        received = [consumer.receive(DEADLINE_S * 1000).data() for _ in MESSAGES]
    assert sorted(received) == sorted(MESSAGES)


def try_amqp(login, host, port):
    tls = login.ca and pika.SSLOptions(ssl.create_default_context(cafile=login.ca), host)
    credentials = pika.PlainCredentials(login.user, login.password)
    parameters = pika.ConnectionParameters(host, port, "/", credentials, ssl_options=tls)
    with closing(pika.BlockingConnection(parameters)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        channel.queue_declare("jobs", durable=True)
        channel.basic_publish("", "jobs", MESSAGES[0])
        assert next(channel.consume("jobs", True, inactivity_timeout=DEADLINE_S))[2] == MESSAGES[0]
