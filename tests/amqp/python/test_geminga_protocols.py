"""Queues are topics and exchanges are routers: other protocols, commands, quotas and backups."""

import base64
import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import confluent_kafka as ck
import pulsar
import pytest
from harness import (
    CONNECTIONS,
    DEADLINE_S,
    Consumer,
    bodies,
    bound_queue,
    connect,
    declare_exchange,
    declare_queue,
    drain,
    expect_channel_error,
    get,
    hold,
    numbered,
    open_channel,
    publish,
    queue_with_dead_letters,
    ready_count,
    restart_broker,
    sync,
    try_get,
    unique,
    wait_for,
    wait_for_ready,
)
from operators import geminga, request
from pika.exceptions import AMQPConnectionError, NackError, UnroutableError

HOUR_MS = 3_600_000
KAFKA = {"bootstrap.servers": os.environ["KAFKA_BOOTSTRAP"]}
# The properties that pass in both directions.
DESCRIPTIVE = {
    "content_type": "text/plain",
    "content_encoding": "identity",
    "correlation_id": "c-1",
    "reply_to": "replies",
    "message_id": "m-1",
    "type": "order",
    "app_id": "shop",
    "cluster_id": "east",
}


def prefixed(properties):
    return {f"amqp.{name.replace('_', '-')}": str(value) for name, value in properties.items()}


def first_record(topic):
    return json.loads(geminga("consume", topic, "--from=earliest", "--count=1", "--json"))


def kafka_send(topic, value, **fields):
    producer, errors = ck.Producer(KAFKA), []
    producer.produce(topic, value, on_delivery=lambda error, _: errors.append(error), **fields)
    producer.flush(DEADLINE_S)
    assert errors == [None]


@pytest.fixture
def pulsar_client():
    logger = pulsar.ConsoleLogger(pulsar.LoggerLevel.Error)
    with closing(pulsar.Client(os.environ["PULSAR_URL"], logger=logger)) as client:
        yield client


def test_the_command_line_reads_every_property_and_leaves_the_message(channel, exchange):
    queue = bound_queue(channel, exchange, "key")
    sent = DESCRIPTIVE | {"delivery_mode": 2, "priority": 3, "expiration": str(HOUR_MS)}
    sent |= {"user_id": "guest"}
    publish(channel, "key", "hello", exchange=exchange, timestamp=1_700_000_000, **sent)
    record = first_record(queue)
    assert (record["payload"], record["key"]) == ("hello", "key")
    assert record["event_time_ms"] == 1_700_000_000_000
    assert record["properties"] == prefixed(sent | {"exchange": exchange})
    assert drain(channel, queue) == ["hello"]


def test_pulsar_reads_typed_headers_as_text(channel, queue, pulsar_client):
    typed = {"number": -7, "flag": True, "none": None, "list": [1, "a"], "table": {"a": 1}}
    publish(channel, queue, "hello", headers=typed | {"text": "é", "utf8": b"ok", "raw": b"\xff"})
    reader = pulsar_client.create_reader(queue, pulsar.MessageId.earliest)
    message = reader.read_next(DEADLINE_S * 1000)
    found = message.properties()
    assert (message.data(), message.partition_key()) == (b"hello", queue)
    assert {name: json.loads(found[name]) for name in typed} == typed
    assert (found["text"], found["utf8"]) == ("é", "ok")
    assert base64.b64decode(found["raw.base64"]) == b"\xff"


def test_kafka_reads_an_amqp_message(channel, queue):
    publish(channel, queue, b"\0\xff", headers={"a": "b", "n": 1}, message_id="m-1")
    with closing(ck.Consumer(KAFKA | {"group.id": unique()})) as consumer:
        consumer.assign([ck.TopicPartition(queue, 0, ck.OFFSET_BEGINNING)])
        record = consumer.poll(DEADLINE_S)
    assert (record.value(), record.key()) == (b"\0\xff", queue.encode())
    assert {("a", b"b"), ("n", b"1"), ("amqp.message-id", b"m-1")} <= {*record.headers()}


def test_a_pulsar_message_arrives_with_its_properties(channel, queue, pulsar_client):
    unvouched = {"exchange": "x", "delivery_mode": 1, "priority": 9, "expiration": 0}
    headers = prefixed(unvouched | {"user_id": "root"}) | {"number": "1"}
    pulsar_client.create_producer(queue).send(
        b"hello",
        partition_key="key",
        event_timestamp=1_700_000_000_000,
        properties=prefixed(DESCRIPTIVE) | headers,
    )
    message = get(channel, queue)
    assert (message.text, message.method.exchange, message.method.routing_key) == (
        "hello",
        "",
        "key",
    )
    found = {name: value for name, value in vars(message.properties).items() if value is not None}
    rest = {"delivery_mode": 2, "timestamp": 1_700_000_000, "headers": headers}
    assert found == DESCRIPTIVE | rest


def test_the_messages_of_a_compressed_batch_are_acked_one_by_one(channel, queue):
    producer = ck.Producer(KAFKA | {"compression.type": "zstd", "linger.ms": 1000})
    for body in numbered(5):
        producer.produce(queue, body)
    assert producer.flush(DEADLINE_S) == 0
    held = hold(channel, queue, 5)
    channel.basic_ack(held[1].tag)
    channel.basic_ack(held[3].tag)
    channel.close()
    other = open_channel()
    wait_for_ready(other, queue, 3)
    assert drain(other, queue) == ["0", "2", "4"]


@pytest.mark.parametrize("key", [b"\xff", b"k" * 256], ids=["binary", "long"])
def test_what_amqp_cannot_hold_is_left_out(channel, queue, key):
    kafka_send(queue, None, key=key, headers={"n" * 256: "lost", "kept": "yes"})
    message = get(channel, queue)
    assert (message.body, message.method.routing_key) == (b"", "")
    assert message.headers.keys() == {"kept", "geminga.left-out"}


def test_properties_that_overflow_a_frame_are_left_out_and_counted(channel, queue):
    kafka_send(queue, "big", headers={name: "v" * 40_000 for name in "abcd"})
    headers = get(channel, queue).headers
    assert (int(headers.pop("geminga.left-out")), len(headers)) == (2, 2)


def test_a_message_of_another_protocol_is_dead_lettered(channel):
    queue, letters = queue_with_dead_letters(channel)
    kafka_send(queue, "bad", key="key", headers={"a": "b"})
    channel.basic_reject(get(channel, queue, auto_ack=False).tag, requeue=False)
    letter = get(channel, letters)
    assert (letter.text, letter.headers["a"]) == ("bad", "b")
    assert letter.headers["x-death"][0]["routing-keys"] == ["key"]


def test_a_queue_name_is_percent_encoded_in_its_topic(channel):
    queue = declare_queue(channel, unique("a/b%c"))
    publish(channel, queue, "hello")
    assert queue.replace("%", "%25").replace("/", "%2F") in geminga("topics", "list")


@pytest.mark.parametrize("is_declared", [True, False], ids=["declared", "consumed"])
def test_an_existing_topic_is_a_queue_from_its_earliest_message(channel, is_declared):
    geminga("topics", "create", topic := unique(), "--retention-time=1h")
    geminga("produce", topic, stdin=b"0\n1\n")
    if is_declared:
        assert channel.queue_declare(topic, durable=True).method.message_count == 2
    publish(channel, topic, "2")
    assert bodies(Consumer(channel, topic).take(3)) == numbered(3)


def test_a_partitioned_topic_is_no_queue_but_an_exchange_routes_to_it(channel, exchange):
    geminga("topics", "create", topic := unique(), "--partitions=2", "--retention-time=1h")
    geminga("routers", "bind", f"exchange:{exchange}", topic, "--key=key")
    publish(channel, "key", "hello", exchange=exchange, mandatory=True)
    assert first_record(topic)["payload"] == "hello"
    with expect_channel_error(406, "partition"):
        channel.queue_declare(topic, durable=True)


def test_an_existing_router_is_an_exchange(channel):
    geminga("routers", "create", router := unique(), "--type=topic")
    channel.exchange_declare(router, "topic", durable=True)
    queue = bound_queue(channel, router, "a.*")
    publish(channel, "a.b", "amqp", exchange=router)
    geminga("produce", router, "--key=a.c", stdin=b"native\n")
    assert drain(channel, queue) == ["amqp", "native"]
    with expect_channel_error(406):
        channel.exchange_declare(router, "fanout", durable=True)


def test_another_protocol_produces_through_an_exchange(channel, exchange):
    wanted, other = (bound_queue(channel, exchange, key) for key in ("a", "b"))
    geminga("produce", f"exchange:{exchange}", "--key=a", stdin=b"hello\n")
    assert (drain(channel, wanted), drain(channel, other)) == (["hello"], [])


def test_why_names_a_missing_consumer_and_then_a_full_one(channel, queue):
    publish(channel, queue, *numbered(3))
    assert "no consumer" in geminga("subscriptions", "why", queue, "amqp").lower()
    Consumer(channel, queue, prefetch=1, tag="slow-worker").next()
    assert "slow-worker" in geminga("subscriptions", "why", queue, "amqp")


def test_a_seek_replays_acked_messages_to_a_connected_consumer(channel, queue):
    geminga("topics", "update", queue, "--retention-time=1h")
    publish(channel, queue, *numbered(3))
    consumer = Consumer(channel, queue)
    channel.basic_ack(consumer.take(3)[-1].tag, multiple=True)
    sync(channel)
    geminga("subscriptions", "seek", queue, "amqp", "--to=earliest", "--yes")
    assert bodies(consumer.take(3)) == numbered(3)


def test_a_seek_to_the_end_empties_the_queue(channel, queue):
    publish(channel, queue, *numbered(3))
    geminga("subscriptions", "seek", queue, "amqp", "--to=latest", "--yes")
    publish(channel, queue, "new")
    assert drain(channel, queue) == ["new"]


def test_deleting_the_topic_cancels_the_consumer(channel, queue):
    cancelled = []
    channel.add_on_cancel_callback(cancelled.append)
    Consumer(channel, queue)
    geminga("topics", "delete", queue, "--force", "--yes")
    wait_for(lambda: len(cancelled), 1)


@pytest.fixture
def delayed(channel):
    return declare_exchange(channel, "x-delayed-message", arguments={"x-delayed-type": "direct"})


def test_delayed_messages_arrive_as_they_fall_due(channel, delayed):
    queue = bound_queue(channel, delayed, "key")
    for body, delay_ms in [("never", HOUR_MS), ("later", 1500), ("now", 0), ("past", -5)]:
        publish(channel, "key", body, exchange=delayed, headers={"x-delay": delay_ms})
    assert bodies(Consumer(channel, queue).take(3)) == ["now", "past", "later"]


def test_a_delayed_message_is_not_ready_and_no_get_returns_it(channel, delayed):
    queue = bound_queue(channel, delayed, "key")
    publish(channel, "key", "never", exchange=delayed, headers={"x-delay": HOUR_MS})
    assert try_get(channel, queue) is None
    assert ready_count(channel, queue) == 0


def test_the_ttl_of_a_delayed_message_starts_when_it_is_due(channel, delayed):
    queue = bound_queue(channel, delayed, "key", message_ttl=1000)
    consumer = Consumer(channel, queue)
    publish(channel, "key", "later", exchange=delayed, headers={"x-delay": 2500})
    assert consumer.next().text == "later"


def test_an_unroutable_delayed_message_is_returned_at_once(channel, delayed):
    with pytest.raises(UnroutableError):
        publish(channel, "no", "x", exchange=delayed, mandatory=True, headers={"x-delay": HOUR_MS})


def test_only_a_delayed_exchange_reads_the_delay(channel, queue):
    publish(channel, queue, "now", headers={"x-delay": HOUR_MS})
    assert drain(channel, queue) == ["now"]


def test_a_refused_commit_leaves_neither_publishes_nor_acks(channel, queue):
    full = declare_queue(channel, max_length=1, overflow="reject-publish")
    others = [declare_queue(channel) for _ in range(4)]
    publish(channel, full, "first")
    publish(channel, queue, "input")
    tx = open_channel(confirms=False)
    tx.tx_select()
    tx.basic_ack(get(tx, queue, auto_ack=False).tag)
    for name in [*others, full]:
        publish(tx, name, "output")
    with expect_channel_error(406):
        tx.tx_commit()
    assert get(channel, queue).text == "input"
    for name in others:
        publish(channel, name, "after")
        assert get(channel, name).text == "after"
    assert drain(channel, full) == ["first"]


@pytest.mark.parametrize("action", ["hold", "reject"])
def test_a_backlog_quota_blocks_the_publisher_until_the_queue_is_read(channel, queue, action):
    geminga("topics", "update", queue, "--backlog-quota=10K", f"--backlog-action={action}", "--yes")
    publish(channel, queue, "x" * 20_000)
    events, connection = [], connect()
    connection.add_on_connection_blocked_callback(lambda _, frame: events.append(frame.method))
    connection.add_on_connection_unblocked_callback(lambda _, frame: events.append(frame.method))
    publish(open_channel(connection, confirms=False), queue, *numbered(3))
    wait_for(lambda: len(events), 1)
    assert "quota" in events[0].reason
    assert bodies(Consumer(channel, queue, auto_ack=True).take(4))[1:] == numbered(3)
    wait_for(lambda: events[-1].NAME, "Connection.Unblocked")


def test_zero_limits_and_delays_survive_a_restart(channel, delayed):
    instant, expired = queue_with_dead_letters(channel, message_ttl=0)
    empty, dropped = queue_with_dead_letters(channel, max_length=0)
    closed = declare_queue(channel, max_length=0, overflow="reject-publish")
    waiting = bound_queue(channel, delayed, "key")
    publish(channel, "key", "before", exchange=delayed, headers={"x-delay": HOUR_MS})
    restart_broker()
    channel = open_channel()
    for queue, letters, reason in [(instant, expired, "expired"), (empty, dropped, "maxlen")]:
        publish(channel, queue, "dead")
        assert get(channel, letters).headers["x-first-death-reason"] == reason
    with pytest.raises(NackError):
        publish(channel, closed, "refused")
    publish(channel, "key", "after", exchange=delayed, headers={"x-delay": HOUR_MS})
    publish(channel, "key", "now", exchange=delayed)
    assert drain(channel, waiting) == ["now"]


def metric(name, label, broker="GEMINGA_ADMIN_URL"):
    _, page = request(f"{os.environ[broker]}/metrics")
    pattern = rf"(?m)^geminga_\w*{name}{{[^}}]*{label}[^}}]*}} (\S+)"
    return sum(map(float, re.findall(pattern, page.decode())))


def test_the_metrics_count_a_backlog_and_amqp_connections(channel):
    geminga("namespaces", "create", f"public/{(vhost := unique())}")
    channel = open_channel(connect(virtual_host=vhost))
    channel.queue_declare("jobs", durable=True)
    publish(channel, "jobs", *numbered(3))
    wait_for(lambda: metric("backlog_messages", vhost), 3)
    assert metric("connections", "core", "AMQP_MANAGEMENT_URL") >= 2


def test_a_router_counts_what_amqp_clients_publish(channel, exchange):
    bound_queue(channel, exchange, "key")
    publish(channel, "key", "a", "b", exchange=exchange)
    publish(channel, "other", "c", exchange=exchange)

    def counts():
        described = geminga("routers", "describe", f"exchange:{exchange}")
        return re.search(r"\d+ routed.*", described)[0]

    wait_for(counts, "2 routed, as 2 copies; 1 unroutable")


@pytest.fixture
def own_broker(monkeypatch):
    """Starts a broker on DIRECTORY/data."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "suites")
    from brokers import Geminga

    @contextmanager
    def running(directory):
        directory.mkdir(exist_ok=True)
        broker = Geminga(directory, Path(os.environ["GEMINGA"]))
        try:
            broker.start()
            yield broker.variables()
        finally:
            broker.stop(signal.SIGKILL)

    return running


def test_a_restored_backup_has_the_queues_exchanges_and_bindings(own_broker, tmp_path):
    arguments = {"x-dead-letter-exchange": "amq.fanout", "x-max-priority": 5}
    with own_broker(tmp_path / "old") as variables:
        channel = open_channel(connect(variables["AMQP_URL"]))
        channel.exchange_declare("front", "fanout", durable=True)
        channel.exchange_declare("events", "topic", durable=True)
        channel.exchange_bind("events", "front")
        channel.queue_declare("jobs", durable=True, arguments=arguments)
        channel.queue_declare("letters", durable=True)
        channel.queue_declare("private", exclusive=True)
        channel.queue_bind("jobs", "events", "a.*")
        channel.queue_bind("letters", "amq.fanout")
        publish(channel, "a.b", "acked", "kept", exchange="front", headers={"n": 1})
        assert get(channel, "jobs").text == "acked"
        wait_for_ready(channel, "jobs", 1)
        geminga("backup", tmp_path / "backup", **variables)
        channel.connection.close()
    geminga("restore", tmp_path / "backup", f"--data-dir={tmp_path}/new/data")
    with own_broker(tmp_path / "new") as variables:
        channel = open_channel(connect(variables["AMQP_URL"]))
        channel.queue_declare("jobs", durable=True, arguments=arguments)
        publish(channel, "a.c", "urgent", exchange="front", priority=5)
        urgent, kept = hold(channel, "jobs", 2)
        assert (urgent.text, kept.text, kept.headers) == ("urgent", "kept", {"n": 1})
        channel.basic_reject(kept.tag, requeue=False)
        assert get(channel, "letters").text == "kept"
        with expect_channel_error(404):
            channel.queue_declare("private", passive=True)


@pytest.mark.parametrize("is_on_queue", [True, False])
def test_a_consumer_that_holds_a_message_past_its_timeout_loses_its_channel(channel, is_on_queue):
    """RabbitMQ looks only once a minute."""
    short, long = {"consumer_timeout": 200}, {"consumer_timeout": 3_600_000}
    queue = declare_queue(channel, **(short if is_on_queue else long))
    other = declare_queue(channel, **long)
    publish(channel, other, "kept")
    publish(channel, queue, "slow")
    patient = Consumer(open_channel(), other)
    kept = patient.next()
    slow = Consumer(open_channel(), queue, **({} if is_on_queue else short))
    with expect_channel_error(406, "timed out"):
        slow.channel.start_consuming()
    assert get(channel, queue).redelivered
    patient.channel.basic_ack(kept.tag)
    sync(patient.channel)


def test_a_kill_among_commits_leaves_each_in_every_queue_or_in_none(channel):
    queues = [declare_queue(channel) for _ in range(4)]
    tx = open_channel(confirms=False)
    tx.tx_select()
    committed = 0
    with ThreadPoolExecutor() as pool, pytest.raises(AMQPConnectionError):
        while True:
            for name in queues:
                publish(tx, name, str(committed))
            tx.tx_commit()
            committed += 1
            if committed == 20:
                restarted = pool.submit(request, os.environ["BROKER_RESTART_URL"], {})
    assert restarted.result()[0] == 200
    CONNECTIONS.clear()
    channel, found = open_channel(), []
    for name in queues:
        publish(channel, name, "after")
        found.append(list(iter(lambda name=name: get(channel, name).text, "after")))
    assert found in ([numbered(committed)] * 4, [numbered(committed + 1)] * 4)


def test_commands_show_a_queues_arguments_and_a_bindings_headers(channel):
    exchange = declare_exchange(channel, "headers")
    arguments = {"colour": "red", "size": None}
    queue = bound_queue(channel, exchange, "unread", arguments, dead_letter_exchange=exchange)
    assert '"colour=red" and "size"' in geminga("routers", "describe", f"exchange:{exchange}")
    described = geminga("subscriptions", "describe", queue, "amqp")
    assert re.search(f"dead-letter exchange +{exchange}", described)


def test_dead_letters_pass_through_a_queue_that_is_smaller_than_they_are(channel):
    letters = declare_queue(channel, max_length_bytes=10, overflow="reject-publish")
    route = {"dead_letter_exchange": "", "dead_letter_routing_key": letters}
    queue = declare_queue(channel, message_ttl=0, **route)
    sent = ["x" * 20, *numbered(20)]
    publish(channel, queue, *sent)
    assert [get(channel, letters).text for _ in sent] == sent
