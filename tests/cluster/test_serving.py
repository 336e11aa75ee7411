"""A cluster looks like one broker, wherever a client or an operator starts."""

import json
import signal
import socket
import time
from contextlib import closing

import confluent_kafka as ck
import pulsar
import pytest
from harness import (
    MIB,
    SHARDS,
    bench,
    eventually,
    filler,
    kafka_send,
    kafka_settings,
    numbered,
    pulsar_client,
    stats,
    stored,
)

import services
from brokers import HOST
from clusters import DEADLINE_S, CommandError, wait_for

MANY_PARTITIONS = 300


@pytest.fixture(scope="module")
def cluster(new_cluster):
    with new_cluster("anywhere", 3, "--segment-size=1M") as running:
        yield running


def pairs(cluster):
    """Each broker with the next."""
    return zip(cluster.nodes, [*cluster.nodes[1:], cluster.nodes[0]], strict=True)


def spread_topic(cluster, name, partitions=SHARDS):
    cluster.nodes[0].run("topics", "create", name, f"--partitions={partitions}")
    return f"public/default/{name}"


def test_every_broker_gives_the_same_status(cluster):
    for node in cluster.nodes:
        status = json.loads(node.run("cluster", "status", "--json"))
        assert status == cluster.nodes[0].admin("cluster")
        assert (status["name"], status["shards"], status["unserved"]) == ("anywhere", SHARDS, [])
        assert sorted(n for one in status["brokers"] for n in one["shards"]) == [*range(SHARDS)]
        assert len({one["number"] for one in status["brokers"]}) == 3
        address = f"{HOST}:{node.own_port}"
        (own,) = (one for one in status["brokers"] if one["addresses"]["geminga"] == address)
        assert (own["ready"], own["cores"]) == (True, 1)
        assert own["version"] in node.run("--version")
        ports = {"pulsar": node.pulsar_port, "kafka": node.kafka_port, "http": node.http_port}
        assert own["addresses"].items() > {(name, f"{HOST}:{n}") for name, n in ports.items()}
        assert HOST in node.run("cluster", "status")


def test_native_clients_start_at_any_broker(cluster):
    topic = spread_topic(cluster, "native")
    for writer, reader in pairs(cluster):
        for partition in range(SHARDS):
            name, lines = f"{topic}-partition-{partition}", numbered(writer, 3)
            writer.run("produce", name, lines=lines)
            words = ["consume", name, "--subscription=s", "--from=earliest", "--count=3"]
            assert reader.run(*words).splitlines() == lines


@pytest.mark.parametrize("scheme", ["pulsar", "http"])
def test_pulsar_clients_start_at_any_broker(cluster, scheme):
    for writer, reader in pairs(cluster):
        topic = f"persistent://{spread_topic(cluster, f'{scheme}-{writer}')}"
        with (
            pulsar_client(writer, scheme=scheme) as first,
            pulsar_client(reader, scheme=scheme) as second,
        ):
            producer, lines = first.create_producer(topic), numbered(writer, SHARDS)
            partitions = {producer.send(line.encode()).partition() for line in lines}
            consumer = second.subscribe(
                topic, "s", initial_position=pulsar.InitialPosition.Earliest
            )
            got = [consumer.receive(DEADLINE_S * 1000).data().decode() for _ in lines]
        assert (sorted(got), len(partitions)) == (lines, SHARDS)


def test_a_topic_that_is_made_by_first_use_is_known_at_every_broker_at_once(cluster):
    with pulsar_client(cluster.nodes[0]) as client:
        for number in range(2 * SHARDS):
            with closing(client.create_producer(f"first-use-{number}")):
                for node in cluster.nodes:
                    assert (
                        node.admin(f"persistent/public/default/first-use-{number}/stats")[
                            "producerCount"
                        ]
                        == 1
                    )


def test_kafka_clients_start_at_any_broker_and_a_group_resumes_at_another(cluster):
    spread_topic(cluster, "kafka")
    for writer, reader in pairs(cluster):
        kafka_send(writer, "kafka", lines := numbered(writer, SHARDS), SHARDS)
        settings = kafka_settings(
            reader, group_id="g", auto_offset_reset="earliest", fetch_wait_max_ms=10
        )
        with closing(ck.Consumer(settings)) as consumer:
            consumer.subscribe(["kafka"])
            got = consumer.consume(len(lines), DEADLINE_S)
            assert sorted(one.value().decode() for one in got) == lines
            consumer.commit(asynchronous=False)
            brokers = consumer.list_topics(timeout=DEADLINE_S).brokers.values()
        assert {one.port for one in brokers} == {node.kafka_port for node in cluster.nodes}


def test_statistics_add_up_over_the_brokers(cluster):
    topic = spread_topic(cluster, "counted")
    cluster.nodes[1].run("subscriptions", "create", topic, "s")
    kafka_send(cluster.nodes[2], "counted", numbered("p", 5 * SHARDS), SHARDS)
    for node in cluster.nodes:
        found = stats(node, topic)
        assert found["msgInCounter"] == found["subscriptions"]["s"]["msgBacklog"] == 5 * SHARDS
        assert [one["msgInCounter"] for one in found["partitions"].values()] == [5] * SHARDS
        for partition in range(SHARDS):
            assert node.admin(f"persistent/{topic}-partition-{partition}/stats")["msgRetained"] == 5

        def overview(node=node):
            rows = node.admin("overview?by=topic&search=counted")["rows"]
            return [(row["partitions"], row["backlog"]) for row in rows]

        eventually("the console's row", overview, [(SHARDS, 5 * SHARDS)])
        assert b"geminga_" in services.ask(node.http_port, "GET", "/metrics")
    cluster.nodes[2].run("subscriptions", "seek", topic, "s", "--to=latest")
    assert stats(cluster.nodes[0], topic)["subscriptions"]["s"]["msgBacklog"] == 0


def test_a_change_to_the_catalog_shows_at_another_broker_at_once(cluster):
    for writer, reader in pairs(cluster):
        tenant = f"of-{writer}"
        writer.admin(f"tenants/{tenant}", "PUT", {})
        reader.admin(f"namespaces/{tenant}/n", "PUT", {})
        writer.admin(f"persistent/{tenant}/n/t/partitions", "PUT", 2)
        assert reader.admin(f"persistent/{tenant}/n/t/partitions")["partitions"] == 2
        with pytest.raises(services.HttpError, match="gave 409"):
            reader.admin(f"persistent/{tenant}/n/t/partitions", "PUT", 3)
        for seconds in range(100, 105):
            writer.admin(f"namespaces/{tenant}/n/messageTTL", "POST", seconds)
            assert reader.admin(f"namespaces/{tenant}/n/messageTTL") == seconds
        writer.admin(f"persistent/{tenant}/n/t/partitions", "DELETE")
        assert reader.admin(f"namespaces/{tenant}/n/topics") == []


def test_routers_and_dead_letters_reach_topics_on_other_brokers(cluster):
    first, second, third = cluster.nodes
    targets = [spread_topic(cluster, f"routed-{number}", 1) for number in range(SHARDS)]
    first.run("routers", "create", "everybody", "--type=fanout")
    for topic in targets:
        second.run("routers", "bind", "everybody", topic)
        third.run(
            "subscriptions", "create", topic, "s", "--dead-letter-topic=dead", "--max-length=1"
        )
    assert len({stats(first, f"{topic}-partition-0")["shard"] for topic in targets}) > SHARDS // 2
    third.run("produce", "everybody", lines=(lines := numbered("p", 3)))
    assert [stored(first, topic) for topic in targets] == [lines] * SHARDS
    eventually(
        "the letters",
        lambda: sorted(stored(second, "public/default/dead")),
        sorted(lines[:2] * SHARDS),
    )


def test_messages_that_wait_behind_another_brokers_are_not_dead_lettered(cluster):
    node, topic = cluster.nodes[0], spread_topic(cluster, "prefetched")
    node.run("subscriptions", "create", topic, "s", "--ack-deadline=700ms", "--delivery-limit=1")
    node.run("produce", f"{topic}-partition-0", lines=numbered("busy", 80))
    with pulsar_client(node) as client:
        consumer = client.subscribe(topic, "s", pulsar.ConsumerType.Shared)
        consumer.acknowledge(consumer.receive(DEADLINE_S * 1000))
        quiet = client.create_producer(topic, batching_enabled=False)
        for body in ["poison", *numbered("quiet", 2 * SHARDS)]:
            quiet.send_async(body.encode(), lambda *_: None)
        quiet.flush()
        deadline = time.monotonic() + DEADLINE_S
        while time.monotonic() < deadline:
            try:
                message = consumer.receive(200)
            except pulsar.Timeout:
                counts = stats(node, topic)["subscriptions"]["s"]
                if counts["msgBacklog"] + counts["msgDeadLettersPending"] == 0:
                    break
                continue
            time.sleep(0.05)
            if message.data() != b"poison":
                consumer.acknowledge(message)
    assert stored(node, f"{topic}-s-DLQ") == ["poison"]


def test_a_topic_watcher_hears_of_a_topic_that_another_broker_creates(cluster):
    """No client of this suite has watchers, so it writes CONNECT and WATCH_TOPIC_LIST by hand."""

    def field(tag, contents):
        return tag + bytes([len(contents)]) + contents

    def exchange(command):
        if command:
            link.sendall((len(command) + 4).to_bytes(4) + len(command).to_bytes(4) + command)
        return answers.read(int.from_bytes(answers.read(4)))

    connect = b"\x08\x02" + field(b"\x12", field(b"\x0a", b"raw"))
    names = field(b"\x1a", b"public/default") + field(b"\x22", b"public/default/watched-.*")
    watch = b"\x08\x40" + field(b"\x82\x04", b"\x08\x01\x10\x01" + names)
    for number, (watching, creating) in enumerate(pairs(cluster)):
        address = (HOST, watching.pulsar_port)
        with socket.create_connection(address, DEADLINE_S) as link, link.makefile("rb") as answers:
            exchange(connect)
            assert exchange(watch).count(b"watched-") == number
            creating.run("topics", "create", f"watched-{number}")
            assert f"persistent://public/default/watched-{number}".encode() in exchange(None)


def test_a_limit_on_a_count_holds_at_every_broker(cluster):
    first, second, _ = cluster.nodes
    first.run("tenants", "create", "counted", f"--max-subscriptions={SHARDS}")
    first.run("namespaces", "create", "counted/n")
    first.run("topics", "create", "counted/n/t", f"--partitions={SHARDS}")
    first.run("subscriptions", "create", "counted/n/t", "s")
    for node in cluster.nodes:
        eventually(
            "the count",
            lambda node=node: node.admin("tenants/counted/limits")["used"]["subscriptions"],
            SHARDS,
        )
    with pytest.raises(CommandError, match="max-subscriptions"):
        second.run("subscriptions", "create", "counted/n/t", "another")


def test_a_tenants_rate_holds_over_all_brokers(cluster):
    first, budget = cluster.nodes[0], 600
    first.run("tenants", "create", "capped", f"--publish-rate={budget}")
    first.run("namespaces", "create", "capped/n")
    flags = ["--namespace=capped/n", f"--partitions={SHARDS}", "--in-flight=240", "--batch=10"]
    answer = bench(first, *flags, "--size=100", "--warm-up=2s", "--duration=3s")
    assert 0.7 * budget < answer["produce_msgs_per_s"] < 1.25 * budget


def test_store_requests_do_not_grow_with_topics(cluster):
    def requests_during(work):
        before = cluster.requests()
        work()
        return cluster.requests() - before

    def paced(partitions):
        flags = [f"--partitions={partitions}", "--rate=1000", "--size=100", "--duration=1500ms"]
        return requests_during(lambda: bench(cluster.nodes[0], *flags))

    few, many = paced(SHARDS), paced(MANY_PARTITIONS)
    assert 0 < many < 2 * few + MANY_PARTITIONS / 3

    spread_topic(cluster, "many", MANY_PARTITIONS)
    kafka_send(cluster.nodes[0], "many", numbered("p", MANY_PARTITIONS), MANY_PARTITIONS)
    wait_for(
        "two idle seconds with at most a request for each shard",
        lambda: requests_during(lambda: time.sleep(2)),
        lambda count: count <= SHARDS,
    )


def test_the_objects_of_a_deleted_topic_are_removed(cluster):
    def size_mib():
        return sum(cluster.store.objects(cluster.name).values()) / MIB

    first, second, _ = cluster.nodes
    kept = spread_topic(cluster, "kept")
    kafka_send(first, "kept", lines := numbered("p", SHARDS), SHARDS)
    earlier = cluster.store.objects(cluster.name)
    before = sum(earlier.values()) / MIB
    first.run("produce", "dropped", lines=filler(16 * MIB))
    later = cluster.store.objects(cluster.name)
    assert sum(later[key] for key in later.keys() - earlier.keys()) > 16 * MIB
    second.run("topics", "delete", "dropped")
    wait_for("the store to shrink", size_mib, lambda now: now < before + 6)
    assert sorted(stored(second, kept)) == lines


def test_everything_outlives_all_brokers_and_their_disks(cluster):
    first, second, third = cluster.nodes
    first.run("tenants", "create", "lasting", "--max-topics=50")
    first.run("namespaces", "create", "lasting/n", "--retention-time=3d")
    first.run("topics", "create", topic := "lasting/n/t", f"--partitions={SHARDS}")
    kafka_send(first, "t", lines := numbered("p", 60), SHARDS, namespace="lasting/n")
    consume = ["consume", topic, "--subscription=s", "--from=earliest"]
    taken = second.run(*consume, "--count=25").splitlines()
    setup = first.run("export")

    for node in cluster.nodes:
        node.send_signal(signal.SIGSTOP)
    for node in cluster.nodes:
        node.kill_and_wipe()
    cluster.start()

    assert third.run("export") == setup
    assert sorted(stored(third, topic)) == sorted(lines)
    assert stats(third, topic)["subscriptions"]["s"]["msgBacklog"] == 35
    assert sorted(taken + third.run(*consume, "--count=35").splitlines()) == sorted(lines)


def test_shards_spread_to_a_broker_that_joins_and_no_data_is_copied(new_cluster):
    with new_cluster("growing", 1) as cluster:
        (first,) = cluster.nodes
        topic = spread_topic(cluster, "t")
        kafka_send(first, "t", lines := filler(3 * MIB), SHARDS)
        assert cluster.settle() == {first: [*range(SHARDS)]}
        before = cluster.store.objects(cluster.name)

        cluster.grow(1)
        assert [len(held) for held in cluster.settle().values()] == [SHARDS // 2] * 2
        after = cluster.store.objects(cluster.name)
        assert sum(after[key] for key in after.keys() - before.keys()) < MIB / 2
        assert sorted(stored(cluster.nodes[1], topic)) == sorted(lines)
