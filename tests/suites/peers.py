"""Installs other brokers and their tools under target, from package registries."""

from pathlib import Path

from brokers import JAVA, TESTS, write_script
from runner import ROOT, install, install_jars

TARGET = ROOT / "target"
# The scripts of Kafka's distribution that the manual uses, and the class that each runs.
KAFKA_SCRIPTS = {
    "connect-mirror-maker.sh": "org.apache.kafka.connect.mirror.MirrorMaker",
    "kafka-acls.sh": "org.apache.kafka.tools.AclCommand",
    "kafka-configs.sh": "kafka.admin.ConfigCommand",
    "kafka-consumer-groups.sh": "org.apache.kafka.tools.consumer.group.ConsumerGroupCommand",
    "kafka-topics.sh": "org.apache.kafka.tools.TopicCommand",
}


def install_conda(prefix: Path, packages: Path) -> Path:
    """Returns the directory of the packages' programs."""
    create = [
        "micromamba",
        "create",
        "--quiet",
        "--yes",
        "--override-channels",
        "-c",
        "conda-forge",
    ]
    install(prefix, packages, [*create, "--prefix", str(prefix), *packages.read_text().split()])
    return prefix / "bin"


def kafka_jars() -> Path:
    return install_jars(TARGET / "kafka" / "peer", ROOT / "perf/peers/kafka/pom.xml")


def rabbitmq_programs() -> Path:
    return install_conda(TARGET / "amqp" / "peer", TESTS / "amqp" / "peer.txt")


def write_kafka_scripts(directory: Path) -> None:
    """Maven has the tools' classes, but not the scripts that start them."""
    jars = install_jars(TARGET / "kafka" / "tools", TESTS / "suites" / "kafka-tools" / "pom.xml")
    java = [*JAVA, "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", str(jars / "*")]
    for name, main in KAFKA_SCRIPTS.items():
        write_script(directory / name, [*java, main])
