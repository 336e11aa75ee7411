"""Stock clients that produce and consume without a pause, and record all that they are told."""

import itertools
import json
import subprocess
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

import confluent_kafka as ck
import pulsar
from harness import SHARDS, kafka_send, kafka_settings, pulsar_client
from history import History, Message, Reading, check

from clusters import DEADLINE_S, wait_for

PARTITIONS = SHARDS
TICK_S = 0.2


class Traffic:
    """One topic with its clients. A subclass has a thread for each of its `jobs`."""

    def __init__(self, nodes):
        self.nodes, self.history, self.errors = nodes, History(), []
        self.stopping, self.numbers = threading.Event(), itertools.count()

    def next_payload(self, producer):
        self.history.sent.append(payload := f"{producer}:{next(self.numbers)}")
        return payload

    def record(self, consumer, messages, is_confirmation=False):
        self.history.readings += [Reading(consumer, one, is_confirmation) for one in messages]

    def repeat(self, job):
        try:
            while not self.stopping.is_set():
                job()
        except Exception as error:
            self.errors.append(error)
            raise

    @contextmanager
    def running(self):
        with ExitStack() as stack:
            self.nodes[0].run("topics", "create", self.topic, f"--partitions={PARTITIONS}")
            for job in self.connect(stack):
                (thread := threading.Thread(target=self.repeat, args=[job], daemon=True)).start()
                stack.callback(thread.join, DEADLINE_S)
            stack.callback(self.stopping.set)
            yield self

    def await_acks(self, sent_count):
        """Waits until the first so many sends are acked, and a later one in every partition."""
        earlier = set(self.history.sent[:sent_count])

        def awaited():
            assert self.errors == []
            acked = list(self.history.acked)
            flowing = {one.partition for one in acked if one.payload not in earlier}
            return {
                "partitions": sorted(set(range(PARTITIONS)) - flowing),
                "sends": sorted(earlier - {one.payload for one in acked}),
            }

        wait_for(f"acks on {self.topic}", awaited, lambda left: not any(left.values()))

    def audit(self, node):
        """Reads the whole topic through a broker, and checks the history against it."""
        history = self.history.so_far()
        faults = check(history, self.read_all(node))
        assert not faults, f"{len(faults)} faults on {self.topic}:\n" + "\n".join(faults[:20])
        for name in self.consumers:

            def unread(name=name):
                assert self.errors == []
                return self.history.unread(name, history.acked)

            wait_for(f"{name} to get all that was acked", unread, lambda left: not left)


def pulsar_message(partition, message_id, payload):
    offset = message_id.ledger_id(), message_id.entry_id(), max(message_id.batch_index(), 0)
    return Message(partition, offset if message_id.entry_id() >= 0 else None, payload)


class PulsarTraffic(Traffic):
    topic, consumers = "through-pulsar", ("the Pulsar subscription",)

    def connect(self, stack):
        self.nodes[0].admin("namespaces/public/default/deduplication", "POST", True)
        client = stack.enter_context(pulsar_client(*self.nodes))
        self.producers = {
            (name, partition): client.create_producer(
                f"{self.topic}-partition-{partition}",
                producer_name=name,
                send_timeout_millis=0,
                max_pending_messages=0,
                batching_enabled=name == "batching",
            )
            for name in ("single", "batching")
            for partition in range(PARTITIONS)
        }
        self.consumer = client.subscribe(
            self.topic,
            "live",
            consumer_type=pulsar.ConsumerType.Shared,
            initial_position=pulsar.InitialPosition.Earliest,
        )
        return [self.produce, self.consume]

    def produce(self):
        for name, partition in itertools.product(
            ["single", "batching", "batching"], range(PARTITIONS)
        ):
            payload = self.next_payload(name)

            def on_receipt(result, message_id, partition=partition, payload=payload):
                if result == pulsar.Result.Ok:
                    self.history.acked.append(pulsar_message(partition, message_id, payload))
                elif not self.stopping.is_set():
                    self.errors.append(f"{payload} failed with {result}")

            self.producers[name, partition].send_async(payload.encode(), on_receipt)
        self.stopping.wait(TICK_S)

    def consume(self):
        """This client cannot ask for ack receipts, so none of its acks counts as confirmed."""
        with suppress(pulsar.Timeout):
            got = self.consumer.receive(200)
            partition = int(got.topic_name().rpartition("-")[2])
            message = pulsar_message(partition, got.message_id(), got.data().decode())
            self.record(self.consumers[0], [message])
            self.consumer.acknowledge(got)

    def read_all(self, node):
        log = []
        with pulsar_client(node) as client:
            for partition in range(PARTITIONS):
                name = f"{self.topic}-partition-{partition}"
                # The client says that no message is available when its question fails.
                path = f"persistent/public/default/{name}/stats"
                least = len(log) + wait_for(path, partial(node.admin, path))["msgRetained"]
                with closing(client.create_reader(name, pulsar.MessageId.earliest)) as reader:
                    while len(log) < least or reader.has_message_available():
                        got = reader.read_next(DEADLINE_S * 1000)
                        log.append(pulsar_message(partition, got.message_id(), got.data().decode()))
        return log


def kafka_message(record):
    offset = record.offset()
    known = (offset,) if offset is not None and offset >= 0 else None
    return Message(record.partition(), known, record.value().decode())


class KafkaTraffic(Traffic):
    """A group and a native subscription read it, and each has its acks confirmed."""

    topic, consumers = "through-kafka", ("the Kafka group", "the native subscription")

    def connect(self, stack):
        quick = {"reconnect_backoff_max_ms": 1000}
        self.producer = ck.Producer(
            kafka_settings(*self.nodes, enable_idempotence=True, message_timeout_ms=0, **quick)
        )
        self.consumer = ck.Consumer(
            kafka_settings(
                *self.nodes,
                group_id="live",
                enable_auto_commit=False,
                auto_offset_reset="earliest",
                session_timeout_ms=6000,
                heartbeat_interval_ms=1000,
                **quick,
            )
        )
        stack.enter_context(closing(self.consumer)).subscribe([self.topic])
        self.turns = itertools.cycle(self.nodes)
        return [self.produce, self.consume, self.consume_natively]

    def produce(self):
        def on_delivery(error, record):
            if error:
                self.errors.append(f"{record.value()} failed with {error}")
            else:
                self.history.acked.append(kafka_message(record))

        for partition in [*range(PARTITIONS)] * 2:
            payload = self.next_payload("idempotent")
            self.producer.produce(self.topic, payload, partition=partition, on_delivery=on_delivery)
        self.stopping.wait(TICK_S)
        self.producer.poll(0)

    def intrude(self, node):
        name = f"intruder-{next(self.numbers)}"
        payloads = [self.next_payload(name) for _ in range(PARTITIONS)]
        records = kafka_send(node, self.topic, payloads, PARTITIONS)
        self.history.acked += map(kafka_message, records)

    def consume(self):
        records = self.consumer.consume(10_000, 2 * TICK_S)
        self.errors += [one.error() for one in records if one.error() and one.error().fatal()]
        messages = [kafka_message(one) for one in records if not one.error()]
        self.record(self.consumers[0], messages)
        ends = {one.partition: one.offset[0] + 1 for one in messages}
        offsets = [ck.TopicPartition(self.topic, *end) for end in ends.items()]
        # A commit may fail while its coordinator moves, and then it confirms nothing.
        with suppress(ck.KafkaException):
            done = self.consumer.commit(offsets=offsets, asynchronous=False) if offsets else []
            kept = {one.partition for one in done if not one.error}
            self.record(self.consumers[0], [one for one in messages if one.partition in kept], True)

    def consume_natively(self):
        """Runs the command at each broker in turn. Its success confirms the acks of what it printed."""
        words = ["consume", self.topic, "--subscription=native", "--type=shared", "--json"]
        words += ["--from=earliest", "--idle-timeout=150ms", "--count=2000", "--timeout=2s"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with next(self.turns).spawn(*words, **pipes) as process:
            messages = []
            for got in map(json.loads, process.stdout):
                messages.append(Message(got["partition"], (got["offset"],), got["payload"]))
                self.record(self.consumers[1], messages[-1:])
        if process.returncode == 0:
            self.record(self.consumers[1], messages, True)
        self.stopping.wait(2 * TICK_S)

    def read_all(self, node):
        settings = kafka_settings(
            node,
            group_id="audit",
            enable_auto_commit=False,
            enable_partition_eof=True,
            fetch_wait_max_ms=10,
        )
        log, unfinished = [], set(range(PARTITIONS))
        with closing(ck.Consumer(settings)) as reader:
            reader.assign(
                [ck.TopicPartition(self.topic, n, ck.OFFSET_BEGINNING) for n in unfinished]
            )
            while unfinished:
                record = reader.poll(DEADLINE_S)
                assert record is not None, f"partitions {unfinished} were not read to their end"
                if not record.error():
                    log.append(kafka_message(record))
                elif record.error().code() == ck.KafkaError._PARTITION_EOF:
                    unfinished.discard(record.partition())
        return log


class Load:
    def __init__(self, traffics):
        self.traffics = traffics

    def await_acks(self):
        """Waits until all that has been sent is acked, and something newer in every partition."""
        for traffic, count in [(one, len(one.history.sent)) for one in self.traffics]:
            traffic.await_acks(count)

    def await_sends(self, ticks):
        """Waits until every partition has been sent more, so many times over."""
        sent = self.traffics[-1].history.sent
        wanted = len(sent) + ticks * 2 * PARTITIONS
        wait_for("more sends", lambda: len(sent) >= wanted)

    def intrude(self, node):
        """Has a new producer, which knows only one broker, write to every partition."""
        self.traffics[-1].intrude(node)

    def audit(self, node):
        self.await_acks()
        for traffic in self.traffics:
            traffic.audit(node)


@contextmanager
def running(nodes):
    with PulsarTraffic(nodes).running() as first, KafkaTraffic(nodes).running() as second:
        yield Load([first, second])
