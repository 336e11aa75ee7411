"""TLS, logins and permissions, against the second broker that tests/suites/secured.py describes."""

import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pulsar
import pytest
from harness import DEADLINE_S, unique

FILES = Path(os.environ["SECURE_DIR"])
URLS = [os.environ["SECURE_URL"], os.environ["SECURE_ADMIN_URL"]]
EARLIEST = {"initial_position": pulsar.InitialPosition.Earliest}


def token(role):
    return pulsar.AuthenticationToken((FILES / f"{role}.token").read_text())


def geminga(*words):
    return subprocess.check_output([os.environ["GEMINGA"], *words], text=True, cwd=FILES).strip()


def administer(*words):
    geminga(*words, f"--admin-url={URLS[1]}", "--tls-ca=ca.pem", "--token=file:owner.token")


@contextmanager
def connect(authentication, url=URLS[0]):
    client = pulsar.Client(
        url,
        authentication=authentication,
        tls_trust_certs_file_path=str(FILES / "ca.pem"),
        tls_validate_hostname=True,
        operation_timeout_seconds=3,
        logger=pulsar.ConsoleLogger(pulsar.LoggerLevel.Error),
    )
    try:
        yield client
    finally:
        client.close()


@pytest.fixture
def topic():
    return f"persistent://secure/ns/{unique()}"


@pytest.mark.parametrize("url", URLS, ids=["binary", "http"])
@pytest.mark.parametrize(
    "login",
    [
        lambda: token("owner"),
        lambda: pulsar.AuthenticationBasic("ops", os.environ["SECURE_PASSWORD"]),
        lambda: pulsar.AuthenticationTLS(str(FILES / "app.pem"), str(FILES / "app.key")),
    ],
    ids=["token", "password", "certificate"],
)
def test_each_login_works_over_tls_on_every_core(login, url, topic):
    administer("topics", "create", topic, "--partitions=2")
    with connect(login(), url) as client:
        consumer, producer = client.subscribe(topic, "sub"), client.create_producer(topic)
        for number in range(20):
            producer.send(b"x" * 100_000, partition_key=str(number))
        keys = {consumer.receive(DEADLINE_S * 1000).partition_key() for _ in range(20)}
        assert keys == set(map(str, range(20)))


@pytest.mark.parametrize("role", ["owner", "writer", "reader", "nobody"])
def test_a_role_may_do_what_it_has_been_granted(role, topic):
    with connect(token(role)) as client:
        for roles, action in [
            ("owner writer", lambda: client.create_producer(topic)),
            ("owner reader", lambda: client.subscribe(topic, "sub")),
            ("owner reader", lambda: client.create_reader(topic, pulsar.MessageId.earliest)),
            ("owner writer reader", lambda: client.get_topic_partitions(topic)),
            ("", lambda: client.create_producer("persistent://public/default/t")),
            ("", lambda: client.create_producer("persistent://missing/default/t")),
        ]:
            if role in roles:
                action()
            else:
                with pytest.raises(pulsar.AuthorizationError):
                    action()


@pytest.mark.parametrize(
    "login", [None, pulsar.AuthenticationToken("garbage"), pulsar.AuthenticationBasic("ops", "x")]
)
def test_bad_credentials_are_refused(login, topic):
    with connect(login) as client, pytest.raises(pulsar.PulsarException):
        client.create_producer(topic)


def test_a_token_is_refreshed_on_the_open_connection(topic):
    made = []

    def supply():
        made.append(
            geminga("tokens", "create", "--secret-key=secret", "--subject=app", "--expiry=1s")
        )
        return made[-1]

    with connect(pulsar.AuthenticationToken(supply)) as client:
        consumer, producer = client.subscribe(topic, "sub"), client.create_producer(topic)
        producer.send(b"held")
        assert consumer.receive(DEADLINE_S * 1000).data() == b"held"
        before = len(made)
        time.sleep(3)
        producer.send(b"later")
        # A reconnect would have brought the unacked message again.
        assert (consumer.receive(DEADLINE_S * 1000).data(), len(made) > before) == (b"later", True)


def test_a_revoked_consumer_gets_nothing_more(topic):
    administer("topics", "create", topic)
    administer("topics", "grant", topic, "--role=nobody", "--actions=consume")
    with connect(token("nobody")) as reading, connect(token("writer")) as writing:
        consumer, producer = (
            reading.subscribe(topic, "sub", **EARLIEST),
            writing.create_producer(topic),
        )
        producer.send(b"before")
        assert consumer.receive(DEADLINE_S * 1000).data() == b"before"
        administer("topics", "revoke", topic, "--role=nobody")
        producer.send(b"after")
        with pytest.raises(pulsar.Timeout):
            consumer.receive(1000)


def test_a_full_backlog_fails_sends_until_it_is_consumed(topic):
    administer("topics", "create", topic, "--backlog-quota=10K")
    with connect(token("owner")) as client:
        consumer, producer = client.subscribe(topic, "sub"), client.create_producer(topic)
        producer.send(b"x" * 20_000)
        with pytest.raises(pulsar.ProducerBlockedQuotaExceededException):
            producer.send(b"refused")
        consumer.acknowledge(consumer.receive(DEADLINE_S * 1000))
        consumer.close()
        client.create_producer(topic).send(b"taken")
