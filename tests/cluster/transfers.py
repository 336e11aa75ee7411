"""A transactional producer that writes each number to every partition of a topic, or to none."""

import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import confluent_kafka as ck
from harness import SHARDS, kafka_settings

from clusters import DEADLINE_S, wait_for


def persist(call):
    """Repeats a call for as long as librdkafka says that it may be repeated."""
    while True:
        try:
            return call(DEADLINE_S)
        except ck.KafkaException as error:
            if not error.args[0].retriable():
                raise


class Transfers:
    """Runs in a thread of its own. Every third transaction is aborted."""

    def __init__(self, nodes, topic):
        self.nodes, self.topic, self.committed = nodes, topic, []
        self.is_stopping = threading.Event()

    def __enter__(self):
        self.pool = ThreadPoolExecutor(1)
        self.running = self.pool.submit(self.run)
        return self

    def __exit__(self, *_):
        self.is_stopping.set()
        self.running.result(3 * DEADLINE_S)
        self.pool.shutdown()

    def run(self):
        producer = ck.Producer(kafka_settings(*self.nodes, transactional_id=self.topic))
        persist(producer.init_transactions)
        for number in itertools.count():
            producer.begin_transaction()
            for partition in range(SHARDS):
                producer.produce(self.topic, str(number), partition=partition)
            producer.flush(DEADLINE_S)
            if number % 3 == 0:
                persist(producer.abort_transaction)
                continue
            persist(producer.commit_transaction)
            self.committed.append(str(number).encode())
            if self.is_stopping.is_set():
                return

    def await_more(self):
        goal = len(self.committed) + 5
        wait_for("commits", lambda: self.running.done() or len(self.committed) >= goal)

    def kill_each_broker(self, cluster):
        """Kills and restarts the brokers in turn, with commits before and after each kill."""
        for victim in cluster.nodes:
            self.await_more()
            victim.stop(signal.SIGKILL)
            self.await_more()
            cluster.start()
            cluster.settle()

    def audit(self):
        assert read_committed(self.nodes, self.topic) == [self.committed] * SHARDS


def read_committed(nodes, topic):
    """The values of each partition, up to its first open transaction."""
    found, unfinished = [[] for _ in range(SHARDS)], set(range(SHARDS))
    settings = kafka_settings(
        *nodes, group_id="unused", isolation_level="read_committed", enable_partition_eof=True
    )
    with closing(ck.Consumer(settings)) as consumer:
        consumer.assign([ck.TopicPartition(topic, index, 0) for index in unfinished])
        while unfinished:
            record = consumer.poll(DEADLINE_S)
            if record.error() is None:
                found[record.partition()].append(record.value())
            else:
                assert record.error().code() == ck.KafkaError._PARTITION_EOF
                unfinished.discard(record.partition())
    return found
