"""docs/moving-from-kafka.md, from three Kafka brokers to a cluster, and to a single broker."""

import shutil
import signal
from collections import defaultdict
from contextlib import ExitStack, closing

import confluent_kafka as ck
import pytest
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    ConfigSource,
    NewTopic,
)
from moves import DEADLINE_S, Application, crash_and_restart, until

import pages
import peers
from brokers import HOST, Kafka, Server

PAGE = "docs/moving-from-kafka.md"
GROUP, PARTITIONS, PASSWORD = "billing", 3, "mirror-mirror"
COMPACTED = {
    "cleanup.policy": "compact",
    "delete.retention.ms": "3600000",
    "min.compaction.lag.ms": "3600000",
    "segment.bytes": "52428800",
}
# No Kafka broker is killed here, and a busy machine must not make one look dead.
PATIENT = "broker.session.timeout.ms=60000\n"


class Side:
    """One of the two clusters, as Kafka's clients see it."""

    def __init__(self, brokers, login=None):
        self.bootstrap = ",".join(f"{HOST}:{broker.kafka_port}" for broker in brokers)
        self.client = {"bootstrap.servers": self.bootstrap} | (login or {})
        self.admin = AdminClient(self.client)

    def create(self, topic, settings):
        made = self.admin.create_topics([NewTopic(topic, PARTITIONS, 3, config=settings)])
        made[topic].result(DEADLINE_S)
        until(f"the topic {topic}", lambda: self.has(topic))

    def has(self, topic):
        return topic in self.admin.list_topics(timeout=DEADLINE_S).topics

    def own_settings(self, topic):
        (answer,) = self.admin.describe_configs([ConfigResource("topic", topic)]).values()
        own = ConfigSource.DYNAMIC_TOPIC_CONFIG.value
        return {name: one.value for name, one in answer.result().items() if one.source == own}

    def change_setting(self, topic, name, value):
        entry = ConfigEntry(name, value, incremental_operation=AlterConfigOpType.SET)
        resource = ConfigResource("topic", topic, incremental_configs=[entry])
        self.admin.incremental_alter_configs([resource])[resource].result(DEADLINE_S)
        until("the setting to change", lambda: self.own_settings(topic)[name] == value)

    def committed(self, topic):
        """The group's offset in each partition, which is negative if it has none."""
        with closing(ck.Consumer(self.client | {"group.id": GROUP})) as consumer:
            asked = [ck.TopicPartition(topic, number) for number in range(PARTITIONS)]
            return {one.partition: one.offset for one in consumer.committed(asked, DEADLINE_S)}

    def await_offsets(self, topic):
        until(f"the topic {topic}", lambda: self.has(topic))
        what = f"offsets in {topic}"
        return until(what, lambda: self.committed(topic), lambda found: min(found.values()) > 0)

    def read(self, topic):
        """Each partition's records in order, without the repeats that a failure may cause."""
        records, unfinished = defaultdict(dict), set(range(PARTITIONS))
        settings = {"group.id": "check", "enable.auto.commit": False, "enable.partition.eof": True}
        with closing(ck.Consumer(self.client | settings)) as consumer:
            consumer.assign([ck.TopicPartition(topic, n, ck.OFFSET_BEGINNING) for n in unfinished])
            while unfinished:
                one = consumer.poll(DEADLINE_S)
                assert one is not None
                if one.error():
                    assert one.error().code() == ck.KafkaError._PARTITION_EOF
                    unfinished.discard(one.partition())
                else:
                    record = (one.key(), one.value(), one.timestamp(), *(one.headers() or ()))
                    records[one.partition()][record] = None
        return {partition: list(found) for partition, found in records.items()}

    def add_prices(self):
        """Makes a compacted topic with settings of its own and a tombstone."""
        self.create("prices", COMPACTED)
        producer = ck.Producer(self.client | {"enable.idempotence": True})
        for key, value in [(b"a", b"1"), (b"b", b"2"), (b"a", None)]:
            producer.produce("prices", value, key)
        assert producer.flush(DEADLINE_S) == 0


class Shop(Application):
    """Sends numbered orders, about 50 a second."""

    def __init__(self):
        super().__init__()
        self.sent, self.acked = 0, []

    def run(self, side):
        def report(error, message):
            assert error is None
            self.acked.append(int(message.value()))

        producer = ck.Producer(side.client | {"enable.idempotence": True, "linger.ms": 100})
        while not self.stopping.wait(0.02):
            key, headers = f"customer-{self.sent % 50}", {"trace": bytes([self.sent % 256, 255])}
            producer.produce("orders", str(self.sent), key, headers=headers, on_delivery=report)
            self.sent += 1
            producer.poll(0)
        assert producer.flush(DEADLINE_S) == 0


class Billing(Application):
    def __init__(self):
        super().__init__()
        self.received, self.first_offsets = [], {}

    def run(self, side, *topics):
        self.first_offsets = {}
        settings = {"group.id": GROUP, "auto.offset.reset": "earliest"}
        with closing(ck.Consumer(side.client | settings)) as consumer:
            consumer.subscribe(list(topics))
            while not self.stopping.is_set():
                if (one := consumer.poll(0.2)) is not None:
                    assert one.error() is None
                    self.first_offsets.setdefault((one.topic(), one.partition()), one.offset())
                    self.received.append(int(one.value()))

    def move(self, side, copy, *other_topics):
        """Checks that the group resumes from MirrorMaker's offsets, and not from the start."""
        offsets = side.await_offsets(copy)
        self.stop()
        self.first_offsets = {}
        self.start(side, copy, *other_topics)
        for partition, offset in offsets.items():
            key = (copy, partition)
            until(f"a message of {key}", lambda key=key: self.check() or key in self.first_offsets)
            assert self.first_offsets[key] >= offset

    def await_everything(self, shop):
        shop.stop()
        assert sorted(shop.acked) == list(range(shop.sent))
        missing = lambda: self.check() or {*shop.acked} - {*self.received}
        until("every order", missing, lambda numbers: not numbers)
        print(f"{shop.sent} orders, none lost, {len(self.received) - shop.sent} read again")


class MirrorMaker(Server):
    kind = "mirror-maker"
    restart_signal = signal.SIGTERM

    def __init__(self, terminal):
        super().__init__(terminal.directory)
        self.terminal = terminal

    def configure(self, section):
        """Adds the lines from a section of the page."""
        with (self.directory / "mm2.properties").open("a") as file:
            lines = pages.block(PAGE, section, "properties")
            file.write(pages.filled_in(lines, self.terminal.addresses | {"PASSWORD": PASSWORD}))

    def command(self):
        program, *arguments = pages.block(PAGE, "Moving from Kafka").split()
        return [str(self.terminal.programs / program), *arguments]

    def serves(self):
        """It has no port. The tests wait for its copies."""
        return True


@pytest.fixture
def kafka(tmp_path):
    """MirrorMaker's default replication factors need three brokers on this side too."""
    brokers = []
    with ExitStack() as stack:
        for number in (1, 2, 3):
            (directory := tmp_path / f"kafka-{number}").mkdir()
            overrides = PATIENT
            if brokers:
                overrides += f"process.roles=broker\nnode.id={number}\n"
                overrides += f"listeners=PLAINTEXT://{HOST}:$port\n"
                overrides += f"controller.quorum.voters=1@{HOST}:{brokers[0].own_port}\n"
            brokers.append(broker := Kafka(directory, peers.kafka_jars(), overrides))
            stack.callback(shutil.rmtree, directory / "logs")
            stack.callback(broker.stop, signal.SIGKILL)
            broker.start()
        yield Side(brokers)


@pytest.fixture
def ours(geminga):
    return Side(geminga.nodes)


@pytest.fixture
def mirror_maker(terminal, kafka, ours):
    peers.write_kafka_scripts(terminal.programs)
    terminal.addresses["kafka.example.com:9092"] = kafka.bootstrap
    terminal.addresses["geminga.example.com:9092"] = ours.bootstrap
    server = MirrorMaker(terminal)
    server.configure("Moving from Kafka")
    yield server
    server.stop(signal.SIGKILL)
    print(server.log_tail())


@pytest.fixture
def applications(kafka, ours):
    """A producer and a group that have been at work in Kafka before the move begins."""
    kafka.create("orders", {})
    with Shop() as shop, Billing() as billing:
        shop.start(kafka)
        billing.start(kafka, "orders")
        kafka.await_offsets("orders")
        yield shop, billing


def await_copy(source, topic, target, copy):
    records = source.read(topic)
    assert records
    until(f"the topic {copy}", lambda: target.has(copy))
    until(f"the records of {copy}", lambda: target.read(copy) == records)
    assert target.own_settings(copy) == source.own_settings(topic)


def test_applications_move_in_and_back_out_with_default_settings(
    kafka, geminga, ours, terminal, mirror_maker, applications
):
    shop, billing = applications
    kafka.add_prices()
    mirror_maker.start()
    await_copy(kafka, "prices", ours, "kafka.prices")
    assert ours.own_settings("kafka.prices") == COMPACTED
    ours.await_offsets("kafka.orders")
    assert "kafka.orders" in terminal.run(pages.block(PAGE, "Moving the consumers"))
    billing.move(ours, "kafka.orders", "orders")

    leaders = ours.admin.list_topics("kafka.orders", DEADLINE_S).topics["kafka.orders"].partitions
    crash_and_restart(geminga, geminga.status().by_number[leaders[0].leader // 1024])
    shop.start(ours)
    await_copy(kafka, "orders", ours, "kafka.orders")
    ours.await_offsets("orders")

    ours.add_prices()
    # MirrorMaker copies changed settings when it starts, and otherwise only every 10 minutes.
    kafka.change_setting("prices", "delete.retention.ms", "7200000")
    mirror_maker.configure("Going back")
    mirror_maker.restart()
    changed = COMPACTED | {"delete.retention.ms": "7200000"}
    until("the changed setting", lambda: ours.own_settings("kafka.prices") == changed)
    await_copy(ours, "prices", kafka, "geminga.prices")
    billing.move(kafka, "geminga.orders", "orders")
    shop.start(kafka)
    shop.await_more(shop.acked, 100)
    billing.await_everything(shop)
    await_copy(ours, "orders", kafka, "geminga.orders")
    mirror_maker.check_alive()


class TestSingleBrokerWithLogins:
    @pytest.fixture
    def ours(self, create_secured, terminal):
        node = create_secured()
        node.start()
        terminal.log_in(node)
        (terminal.directory / "mirror.password").write_text(PASSWORD)
        terminal.run(pages.block(PAGE, "If Geminga needs a login"))
        login = {"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "SCRAM-SHA-512"}
        return Side([node], login | {"sasl.username": "mirror", "sasl.password": PASSWORD})

    def test_applications_move_in_and_keep_their_topics_names(
        self, kafka, ours, mirror_maker, applications
    ):
        shop, billing = applications
        mirror_maker.configure("Keeping the names")
        mirror_maker.configure("If Geminga needs a login")
        mirror_maker.configure("If Geminga is a single broker")
        mirror_maker.start()
        billing.move(ours, "orders")
        shop.stop()
        await_copy(kafka, "orders", ours, "orders")
        shop.start(ours)
        shop.await_more(shop.acked, 100)
        billing.await_everything(shop)
        mirror_maker.check_alive()
