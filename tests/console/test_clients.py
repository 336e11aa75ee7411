"""The clients of every protocol, and Kafka's groups."""

import json
import re
import subprocess
import time
from contextlib import closing

import pika
import pulsar
import pytest
from confluent_kafka import Consumer, Producer
from playwright.sync_api import expect
from steps import MARKUP, column, expect_tile, follow, full, log_in, region, rows, visit

TIME = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d UTC")


def keep_producing(broker, topic):
    """A native producer that has sent to the topic's partitions, and stays connected."""
    child = broker.spawn("produce", topic, stdin=subprocess.PIPE)
    child.stdin.write(b"x\n" * 50)
    child.stdin.flush()
    return child


def member_of(broker, group, topic, name, **settings):
    settings |= {"group.id": group, "client.id": name, "enable.auto.commit": False}
    member = Consumer(settings | {"bootstrap.servers": broker.address("kafka")})
    member.subscribe([topic])
    deadline = time.monotonic() + 30
    while not member.assignment():
        assert time.monotonic() < deadline
        member.poll(0.1)
    return closing(member)


def test_each_client_of_a_partitioned_topic_is_listed_once(page, stopped):
    broker = stopped.serve("kafka", "pulsar").start()
    broker.run("topics", "create", "t", "--partitions=4")
    keep_producing(broker, "t")
    keep_producing(broker, "t")
    broker.spawn("consume", "t", "--subscription=s", "--name", MARKUP)
    readers = [broker.spawn("consume", "t") for _ in range(2)]
    sender = Producer({"bootstrap.servers": broker.address("kafka"), "client.id": "till"})
    for partition in range(4):
        sender.produce("t", b"x", partition=partition)
    assert sender.flush(30) == 0
    with (
        closing(pulsar.Client(f"pulsar://{broker.address('pulsar')}")) as client,
        member_of(broker, "g", "t", "fetcher"),
    ):
        _open = client.create_producer("t"), client.subscribe("t", "p", consumer_name="audit")
        visit(page, broker, "topic", full("t"))
        clients = rows(page, "Clients")
        for words, number in [
            (r"producer-\w{8}NativeProduces", 2),
            (f"{re.escape(MARKUP)}NativeConsumes s", 1),
            ("NativeReads", 2),
            ("tillKafkaProduces.*confluent-kafka-python", 1),
            ("fetcherKafkaReads", 1),
            ("PulsarProducesConsumes p.*Pulsar-CPP", 1),
        ]:
            expect(clients.filter(has_text=re.compile(words))).to_have_count(number)
        expect(column(page, "Clients", "Address")).to_have_text(
            [re.compile(r"127\.0\.0\.1:\d+")] * 8
        )
        expect(column(page, "Clients", "Since")).to_have_text([TIME] * 8)
        expect_tile(page, "Producers", 4)
        expect_tile(page, "Consumers", 5)
        expect(column(page, "Subscriptions", "Consumers")).to_have_text(["1"] * 3)
        readers[0].kill()
        expect(clients).to_have_count(7)
        follow(page, "Subscriptions", "s")
        expect(column(page, "Consumers", "Name")).to_have_text([MARKUP])
        expect(column(page, "Flow control", "Consumer")).to_have_text([MARKUP])


@pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated")
def test_all_connections_are_searched_filtered_and_paged(page, stopped):
    broker = stopped.serve("amqp").start()
    broker.spawn("consume", "t", "--subscription=s", "--name=Ölmühle")

    def connect(name):
        properties = {"connection_name": name}
        port = broker.other_ports["amqp"]
        return pika.BlockingConnection(
            pika.ConnectionParameters("127.0.0.1", port, client_properties=properties)
        )

    connections = [connect(f"worker-{number}") for number in range(30)]
    channel = connections[7].channel()
    channel.queue_declare("jobs", durable=True)
    channel.basic_publish("", "jobs", b"x")
    tag = channel.basic_consume("jobs", lambda *_: None)
    visit(page, broker)
    page.get_by_role("link", name="Connections").click()
    expect(region(page, "Clients")).to_contain_text("1 to 25 of 31")
    page.get_by_role("button", name="Next").click()
    expect(rows(page, "Clients")).to_have_count(6)
    page.get_by_label("Search").fill("JOBS")
    busy = re.compile("worker-7AMQPProduces to public/default/jobsConsumes .*Pika")
    expect(rows(page, "Clients")).to_have_text([busy])
    channel.basic_cancel(tag)
    expect(column(page, "Clients", "Activity")).to_have_text(["Produces to public/default/jobs"])
    page.get_by_label("Search").fill("")
    page.get_by_label("Protocol").select_option("native")
    expect(column(page, "Clients", "Name")).to_have_text(["Ölmühle"])
    (found,) = broker.call("connections?search=%C3%B6LM&topic=t")["connections"]
    assert (found["producing"], found["consuming"]) == (
        [],
        [{"topic": full("t"), "subscription": "s"}],
    )
    for query in ("protocol=mqtt", "skip=-1", "count=x", "search=" + "x" * 2000):
        assert broker.call(f"connections?{query}") == 400


def test_clients_of_thousands_of_partitions_are_listed_once(page, broker):
    broker.run("topics", "create", "t", "--partitions=3000")
    for name in "abc":
        broker.spawn("consume", "t", "--subscription=s", "--type=shared", f"--name={name}")
    visit(page, broker, "subscriptions")
    expect(column(page, "Subscriptions and groups", "Consumers")).to_have_text(["3"])
    visit(page, broker, "connections")
    expect(rows(page, "Clients").filter(has_text="Consumes s")).to_have_count(3)
    assert sorted(one["name"] for one in broker.call("connections")["connections"]) == list("abc")


def test_a_role_sees_only_the_clients_and_subscriptions_of_its_topics(page, stopped):
    broker = stopped.secure().serve("pulsar").start()
    for tenant in ("ours", "theirs"):
        broker.run("tenants", "create", tenant, f"--admin-roles={tenant}")
        broker.run("namespaces", "create", f"{tenant}/n")
        broker.spawn("consume", f"{tenant}/n/t", f"--subscription={tenant}", f"--name={tenant}")
    login = pulsar.AuthenticationToken(broker.token)
    with closing(pulsar.Client(f"pulsar://{broker.address('pulsar')}", login)) as client:
        names = [(tenant, number) for tenant in ("theirs", "ours") for number in range(2)]
        _open = [
            client.create_producer(f"persistent://{tenant}/n/p{number}", producer_name=tenant)
            for tenant, number in names
        ]
        token = broker.token_of("ours")
        visit(page, broker, "connections")
        log_in(page, token)
        for words in ("Consumes ours of ours/n/t", "ours/n/p0", "ours/n/p1"):
            expect(region(page, "Clients")).to_contain_text(words)
        for path in ("connections", "overview?by=subscription"):
            assert "theirs" in json.dumps(broker.call(path))
            assert "theirs" not in json.dumps(broker.call(path, token=token))
        for query in ("search=theirs", "topic=theirs/n/t", "subscription=theirs"):
            assert broker.call(f"connections?{query}", token=token)["total"] == 0
        assert broker.call("connections", token=broker.token_of("nobody"))["total"] == 0


@pytest.mark.parametrize("protocol, partitions", [("classic", 0), ("consumer", 3)])
def test_a_kafka_group_without_commits_is_listed_with_its_members(
    page, stopped, protocol, partitions
):
    broker = stopped.serve("kafka").start()
    broker.run("topics", "create", "t", *([f"--partitions={partitions}"] if partitions else []))
    broker.run("produce", "t", lines=[b"x"] * 4)
    with member_of(broker, "fresh", "t", "first", **{"group.protocol": protocol}):
        visit(page, broker, "subscriptions")
        expect(rows(page, "Subscriptions and groups")).to_contain_text(["freshpublic/default/t14"])
        follow(page, "Subscriptions and groups", "public/default/t")
        follow(page, "Subscriptions", "fresh")
        expect(column(page, "Members", "Name")).to_have_text(["first"])
        expect(page.locator(".why")).to_contain_text("yet to commit")
        expect_tile(page, "Backlog", 4)
    visit(page, broker, "topic", full("t"))
    expect(region(page, "Subscriptions").last).to_contain_text("It has no subscriptions.")
