"""The brokers that an application runs against: one Geminga, three that replicate, or one Kafka."""

import shutil
import signal
from contextlib import contextmanager

from brokers import SHARDS, Geminga, Kafka
from replica_clusters import ReplicatedCluster
from runner import ROOT, install_jars


class Deployment:
    """`start` starts every broker that is not running, and returns once all of them serve."""

    def __init__(self, nodes, start):
        self.nodes, self.start = nodes, start
        self.bootstrap = ",".join(f"{node.host}:{node.kafka_port}" for node in nodes)

    def check_alive(self):
        for node in self.nodes:
            if node.pid is not None:
                node.check_alive()


@contextmanager
def alone(broker, data):
    try:
        broker.start()
        yield Deployment([broker], broker.start)
    finally:
        broker.stop(signal.SIGKILL)
        if data.exists():
            shutil.rmtree(data)


def single(directory, binary):
    return alone(Geminga(directory, binary), directory / "data")


@contextmanager
def replicated(directory, binary):
    flags = [f"--shards={SHARDS}", "--segment-size=8M"]
    with ReplicatedCluster(directory, binary, flags) as cluster:
        cluster.found(3)
        yield Deployment(cluster.nodes, cluster.start)


def kafka(directory):
    jars = install_jars(ROOT / "target/kafka/peer", ROOT / "perf/peers/kafka/pom.xml")
    broker = Kafka(directory, jars)
    # Flink's sink asks for an hour, and by default Kafka allows 15 minutes.
    broker.config.write_text(broker.config.read_text() + "transaction.max.timeout.ms=3600000\n")
    return alone(broker, directory / "logs")
