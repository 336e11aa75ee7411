"""Logins on the broker of tests/suites/secured.py, limits, and who sees a transaction."""

import os
from pathlib import Path

import confluent_kafka as ck
import kafka
import pytest
from harness import (
    DEADLINE_S,
    Error,
    Record,
    assigned,
    deliver,
    errors,
    kcat,
    numbered,
    plain,
    producer,
    python_client,
    take,
    unique,
    values,
)
from product import geminga
from wire import Wire, batch

FILES = Path(os.environ["SECURE_DIR"])


def token(role):
    return (FILES / f"{role}.token").read_text()


def login(role):
    return {
        "bootstrap_servers": os.environ["SECURE_KAFKA"],
        "security_protocol": "SASL_SSL",
        "ssl_ca_location": str(FILES / "ca.pem"),
        "sasl_mechanism": "PLAIN",
        "sasl_username": "secure/ns",
        "sasl_password": token(role),
    }


def test_every_client_logs_in_over_tls():
    topic = unique()
    assert errors(deliver(producer(**login("writer")), topic, plain(1))) == [None]
    python_client(
        kafka.KafkaProducer,
        bootstrap_servers=os.environ["SECURE_KAFKA"],
        security_protocol="SASL_SSL",
        ssl_cafile=str(FILES / "ca.pem"),
        sasl_mechanism="PLAIN",
        sasl_plain_username="secure/ns",
        sasl_plain_password=token("writer"),
    ).send(topic, b"m1").get(DEADLINE_S)
    assert values(take(assigned(topic, **login("reader")), 2)) == numbered(2)
    flags = [f"-X{name.replace('_', '.')}={value}" for name, value in login("reader").items()]
    assert kcat(
        *flags, "-C", "-t", topic, "-c", 2, bootstrap=os.environ["SECURE_KAFKA"]
    ) == numbered(2)


def test_a_role_without_the_grant_is_refused():
    topic = unique()
    assert errors(deliver(producer(**login("writer")), topic, plain(1))) == [None]
    refused = errors(deliver(producer(**login("reader")), topic, plain(1)))
    assert refused == [Error.TOPIC_AUTHORIZATION_FAILED]


def test_a_wrong_password_ends_the_connection():
    wire = Wire(os.environ["SECURE_KAFKA_PLAIN"])
    assert wire.log_in("secure/ns", "wrong")[0] == Error.SASL_AUTHENTICATION_FAILED
    assert wire.is_closed()


def test_a_send_over_a_rate_is_taken_and_says_how_long_to_wait(topic, wire):
    geminga(f"topics update {topic} --publish-rate 100")
    outcomes = [wire.produce(topic, batch(plain(80))) for _ in range(2)]
    assert [(outcome.error, outcome.offset) for outcome in outcomes] == [(0, 0), (0, 80)]
    assert 0 < outcomes[-1].throttle_ms <= 2000


def test_a_full_backlog_refuses_until_it_is_drained(topic, wire):
    geminga(f"subscriptions create {topic} slow")
    geminga(f"topics update {topic} --backlog-quota 10K")
    large = batch([Record(b"x" * 6000)])
    assert [wire.produce(topic, large).error for _ in range(3)][-1] == Error.POLICY_VIOLATION
    geminga(f"consume {topic} --subscription slow --idle-timeout 300ms")
    assert wire.produce(topic, large).error == 0


def test_a_transactional_id_needs_the_right_to_produce():
    name, topic = unique(), unique()
    with pytest.raises(ck.KafkaException) as caught:
        producer(transactional_id=name, **login("reader")).init_transactions(DEADLINE_S)
    assert caught.value.args[0].code() == Error.TRANSACTIONAL_ID_AUTHORIZATION_FAILED
    client = producer(transactional_id=name, **login("writer"))
    client.init_transactions(DEADLINE_S)
    client.begin_transaction()
    assert errors(deliver(client, topic, plain(1))) == [None]
    client.commit_transaction(DEADLINE_S)
    assert values(take(assigned(topic, **login("reader")), 1)) == numbered(1)


def test_no_other_protocol_sees_an_aborted_record(topic):
    client = producer(transactional_id=unique())
    client.init_transactions(DEADLINE_S)
    for start, end in enumerate([client.abort_transaction, client.commit_transaction] * 2):
        client.begin_transaction()
        assert errors(deliver(client, topic, plain(1, start))) == [None]
        end(DEADLINE_S)
    assert geminga(f"consume {topic} --from earliest --count 2") == [b"m1", b"m3"]
