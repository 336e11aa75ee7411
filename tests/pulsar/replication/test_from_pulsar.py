"""Real Pulsar geo-replicates into the broker named by GEMINGA."""

import json
import os
import signal
import threading
import tomllib
from contextlib import ExitStack, closing
from pathlib import Path

import pulsar
import pytest
from pulsar.schema import AvroSchema, Integer, Record

import services
from brokers import HOST, PEER, Pulsar
from clusters import DEADLINE_S, CommandError, Node, wait_for
from runner import ROOT, install_jars

NAMESPACE = "shop/eu"


def admin(broker, method, path, body=None):
    text = None if body is None else json.dumps(body).encode()
    headers = {"Content-Type": "application/json"}
    answer = services.ask(broker.http_port, method, f"/admin/v2/{path}", text, headers)
    return json.loads(answer or "null")


@pytest.fixture(scope="module")
def brokers(tmp_path_factory):
    home = tmp_path_factory.mktemp("brokers")
    (home / "pulsar").mkdir()
    source = Pulsar(home / "pulsar", install_jars(ROOT / "target/pulsar/peer", PEER / "pom.xml"))
    flags = ["--cluster-name=far", "--max-message-size=6M"]
    target = Node(home / "geminga", Path(os.environ["GEMINGA"]).resolve(), flags)
    with ExitStack() as stack:
        for broker in (source, target):
            stack.callback(broker.stop, signal.SIGKILL)
            services.start(broker)
        target.run("tenants", "create", "shop")
        target.run("namespaces", "create", NAMESPACE)
        admin(target, "POST", f"namespaces/{NAMESPACE}/deduplication", True)
        urls = {
            "serviceUrl": f"http://{HOST}:{target.http_port}",
            "brokerServiceUrl": f"pulsar://{HOST}:{target.pulsar_port}",
        }
        admin(source, "PUT", "clusters/far", urls)
        admin(source, "PUT", "tenants/shop", {"allowedClusters": ["standalone", "far"]})
        admin(source, "PUT", f"namespaces/{NAMESPACE}", {})
        admin(source, "POST", f"namespaces/{NAMESPACE}/replication", ["standalone", "far"])
        yield source, target


@pytest.mark.parametrize("replicates_subscription", [False, True])
def test_each_message_of_each_producer_arrives_once(brokers, replicates_subscription):
    (source, target), sent = brokers, []
    topic = f"{NAMESPACE}/orders-{replicates_subscription}"

    def stats(broker):
        return admin(broker, "GET", f"persistent/{topic}/stats")

    def send(producers, numbers):
        for number in numbers:
            for producer in producers:
                sent.append(f"{producer.producer_name()} {number}")
                producer.send(sent[-1].encode())

    with closing(pulsar.Client(f"pulsar://{HOST}:{source.pulsar_port}")) as client:
        client.subscribe(topic, "s", replicate_subscription_state_enabled=replicates_subscription)
        producers = [client.create_producer(topic, producer_name=name) for name in "ab"]
        send(producers, range(10))
        wait_for("the first half", lambda: stats(target)["endOffset"] == len(sent))
        if replicates_subscription:
            internal = f"persistent/{topic}/internalStats"
            wait_for(
                "a marker", lambda: admin(source, "GET", internal)["numberOfEntries"] > len(sent)
            )
        target.restart()
        # This one numbers from 0 again, which its own cluster allows.
        producers[0].close()
        send([client.create_producer(topic, producer_name="a"), producers[1]], range(10, 20))
        wait_for(
            "no backlog", lambda: stats(source)["replication"]["far"]["replicationBacklog"] == 0
        )
    assert stats(target)["endOffset"] == len(sent)
    words = [
        "consume",
        topic,
        "--from=earliest",
        f"--count={len(sent)}",
        f"--idle-timeout={DEADLINE_S}s",
    ]
    assert target.run(*words).splitlines() == sent


class Order(Record):
    number = Integer()


def migrate(brokers, command, *words):
    source, target = brokers
    return target.run("migrate", command, *words, f"--pulsar-url=http://{HOST}:{source.http_port}")


def carry_setup(brokers, tenant, file, *flags):
    file.write_text(migrate(brokers, "pulsar-setup", f"--tenant={tenant}", *flags))
    brokers[1].run("apply", str(file))
    return file.read_text()


def test_the_setup_is_carried_over_and_what_cannot_be_is_named(brokers, tmp_path):
    (source, target), namespace, topic = brokers, "namespaces/hr/eu", "persistent/hr/eu/leave"
    admin(source, "PUT", "tenants/hr", {"allowedClusters": ["standalone"], "adminRoles": ["boss"]})
    admin(source, "PUT", namespace, {})
    admin(source, "PUT", f"{topic}/partitions", 3)
    admin(source, "PUT", f"{topic}/subscription/payroll%2520run")
    rate = {"publishThrottlingRateInMsg": 500, "publishThrottlingRateInByte": 1 << 20}
    same = {
        f"{namespace}/retention": {"retentionTimeInMinutes": 90, "retentionSizeInMB": -1},
        f"{namespace}/messageTTL": 3600,
        f"{namespace}/deduplication": True,
        f"{namespace}/publishRate": rate,
        f"{namespace}/subscriptionExpirationTime": 60,
        f"{topic}/retention": {"retentionTimeInMinutes": 5, "retentionSizeInMB": 100},
        f"{topic}/maxProducers": 4,
    }
    for path, value in same.items():
        admin(source, "POST", path, value)
    admin(source, "POST", f"{namespace}/subscriptionTypesEnabled", ["Shared"])
    wait_for("the topic's policies", lambda: admin(source, "GET", f"{topic}/maxProducers"))

    assert "expiry" not in carry_setup(brokers, "hr", tmp_path / "setup.toml")
    text = carry_setup(brokers, "hr", tmp_path / "setup.toml", "--after-move")
    for path in [*same, f"{topic}/partitions", f"{topic}/subscriptions"]:
        theirs, ours = (admin(broker, "GET", path) for broker in brokers)
        assert ours == theirs or ours.items() <= theirs.items(), path
    assert admin(target, "GET", "tenants/hr")["adminRoles"] == ["boss"]
    (left_out,) = [line for line in text.splitlines() if "not carried over" in line]
    assert "subscription_types_enabled" in left_out
    assert set(tomllib.loads(text)["tenants"]) == {"hr"}


@pytest.mark.parametrize("is_batched", [False, True])
def test_a_consumer_moves_under_live_traffic_and_misses_nothing(brokers, is_batched, tmp_path):
    (source, target), tenant = brokers, f"live-{is_batched}"
    topic, schema, sent, stopping = f"{tenant}/n/t", AvroSchema(Order), [], threading.Event()
    admin(source, "PUT", f"tenants/{tenant}", {"allowedClusters": ["standalone", "far"]})
    admin(source, "PUT", f"namespaces/{tenant}/n", {"replication_clusters": ["standalone"]})
    admin(source, "PUT", f"persistent/{topic}/partitions", 2)
    shared = {"schema": schema, "consumer_type": pulsar.ConsumerType.Failover}

    def feed(producer):
        while not stopping.wait(0.02):
            for _ in range(5):
                producer.send_async(Order(number=len(sent)), lambda *_: None)
                sent.append(len(sent))
            producer.flush()

    def take(consumer, count):
        messages = [consumer.receive(DEADLINE_S * 1000) for _ in range(count)]
        for message in messages:
            consumer.acknowledge(message)
        return [message.value().number for message in messages]

    with ExitStack() as stack:
        old, new = (
            stack.enter_context(closing(pulsar.Client(f"pulsar://{HOST}:{broker.pulsar_port}")))
            for broker in brokers
        )
        consumer = old.subscribe(topic, "billing", **shared)
        producer = old.create_producer(topic, schema=schema, batching_enabled=is_batched)
        (feeder := threading.Thread(target=feed, args=[producer])).start()
        stack.callback(feeder.join)
        stack.callback(stopping.set)
        wait_for("a backlog from before the move", lambda: len(sent) > 100)

        carry_setup(brokers, tenant, tmp_path / "setup.toml")
        assert admin(target, "GET", f"namespaces/{tenant}/n/deduplication") is True
        # Pulsar then replicates the backlog too.
        for index in range(2):
            cursor = f"persistent/{topic}-partition-{index}/subscription/pulsar.repl.far"
            admin(source, "PUT", cursor, {"ledgerId": -1, "entryId": -1})
        admin(source, "POST", f"namespaces/{tenant}/n/replication", ["standalone", "far"])
        before = take(consumer, 60)
        with pytest.raises(CommandError):
            migrate(brokers, "pulsar-positions", f"{tenant}/n")
        consumer.close()
        stats = f"persistent/{topic}/partitioned-stats"
        wait_for(
            "the copies", lambda: admin(target, "GET", stats)["msgInCounter"] > len(before) + 100
        )
        migrate(brokers, "pulsar-positions", f"{tenant}/n")
        consumer = new.subscribe(topic, "billing", **shared)
        stopping.set()
        feeder.join()
        after = []
        while set(before + after) != set(sent):
            after += take(consumer, 1)
    # Only a batch that was acked in part comes again.
    assert len(after) == len(set(after)) and len(set(before) & set(after)) <= 8 * is_batched


def test_no_subscription_moves_while_its_messages_may_be_missing(brokers, tmp_path):
    (source, target), topic, payload = brokers, "large/n/t", os.urandom(11 << 20)
    admin(source, "PUT", "tenants/large", {"allowedClusters": ["standalone", "far"]})
    admin(source, "PUT", "namespaces/large/n", {"replication_clusters": ["standalone"]})
    admin(source, "PUT", f"persistent/{topic}/subscription/s")
    with closing(pulsar.Client(f"pulsar://{HOST}:{source.pulsar_port}")) as client:
        client.create_producer(topic, chunking_enabled=True).send(payload)
    carry_setup(brokers, "large", tmp_path / "setup.toml")
    small = Node(tmp_path / "small", target.binary, [])
    with ExitStack() as stack:
        stack.callback(services.discard, small)
        services.start(small)
        with pytest.raises(CommandError, match="--max-message-size 6M"):
            migrate((source, small), "pulsar-positions", "large/n")
    with pytest.raises(CommandError, match="1 of 1 were not moved"):
        migrate(brokers, "pulsar-positions", "large/n")

    cursor = f"persistent/{topic}/subscription/pulsar.repl.far"
    admin(source, "PUT", cursor, {"ledgerId": -1, "entryId": -1})
    admin(source, "POST", "namespaces/large/n/replication", ["standalone", "far"])
    wait_for(
        "the chunks", lambda: admin(target, "GET", f"persistent/{topic}/stats")["endOffset"] == 3
    )
    migrate(brokers, "pulsar-positions", "large/n")
    with closing(pulsar.Client(f"pulsar://{HOST}:{target.pulsar_port}")) as client:
        assert client.subscribe(topic, "s").receive(DEADLINE_S * 1000).data() == payload
