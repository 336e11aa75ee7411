"""Kafka's clients and tools. Every test here also passes against Kafka."""

import time

import confluent_kafka as ck
import pytest
from clients import (
    by_password,
    eventually,
    first_answer,
    java,
    java_settings,
    kafka_trips,
    kcat,
    kerberos_module,
    oauth_settings,
    password_module,
    send,
    unique,
)
from confluent_kafka.admin import (
    AdminClient,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialDeletion,
    UserScramCredentialUpsertion,
)
from kdc import first_message

SHA_256, SHA_512 = ScramMechanism.SCRAM_SHA_256, ScramMechanism.SCRAM_SHA_512
REFUSED = ck.KafkaError._AUTHENTICATION


@pytest.fixture
def admin(broker):
    return AdminClient(by_password(broker, user="admin"))


def code_of(future):
    error = future.exception()
    return error.args[0].code() if error else 0


def upsertion(user, mechanism, password, iterations=4096):
    info = ScramCredentialInfo(mechanism, iterations)
    return UserScramCredentialUpsertion(user, info, password.encode())


def alter(admin, *changes):
    return [code_of(one) for one in admin.alter_user_scram_credentials(list(changes)).values()]


def described(admin, user):
    future = admin.describe_user_scram_credentials([user])[user]
    infos = [] if code_of(future) else future.result().scram_credential_infos
    return code_of(future) or {(info.mechanism, info.iterations) for info in infos}


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"])
def test_librdkafka_logs_in_with_a_plain_user_name(broker, mechanism):
    assert send(by_password(broker, mechanism), unique()) == 0
    assert send(by_password(broker, mechanism, password="wrong"), unique()) == REFUSED
    assert send(by_password(broker, mechanism, user="unknown"), unique()) == REFUSED


def test_each_credential_of_a_user_is_set_and_deleted_by_itself(broker, admin):
    # SCRAM escapes the comma and the equals sign.
    user = f"{unique()},a=b"
    assert alter(admin, upsertion(user, SHA_256, "first", 8192)) == [0]
    assert alter(admin, upsertion(user, SHA_512, "sécond")) == [0]
    eventually(lambda: described(admin, user) == {(SHA_256, 8192), (SHA_512, 4096)})
    assert user in admin.describe_user_scram_credentials().result()
    for mechanism, password in [("SCRAM-SHA-256", "first"), ("SCRAM-SHA-512", "sécond")]:
        own = AdminClient(by_password(broker, mechanism, user, password))
        assert own.list_topics(timeout=30).brokers
    assert send(by_password(broker, "SCRAM-SHA-512", user, "first"), unique()) == REFUSED

    assert alter(admin, UserScramCredentialDeletion(user, SHA_256)) == [0]
    eventually(lambda: described(admin, user) == {(SHA_512, 4096)})
    assert alter(admin, UserScramCredentialDeletion(user, SHA_512)) == [0]
    eventually(lambda: described(admin, user) == ck.KafkaError.RESOURCE_NOT_FOUND)


def test_a_bad_change_of_credentials_gets_kafkas_error_code(admin):
    user, error = unique(), ck.KafkaError
    for changes, code in [
        ([upsertion(user, SHA_256, "p", 4095)], error.UNACCEPTABLE_CREDENTIAL),
        ([upsertion(user, SHA_256, "p", 16_385)], error.UNACCEPTABLE_CREDENTIAL),
        ([upsertion(user, SHA_256, "p"), upsertion(user, SHA_512, "p")], error.DUPLICATE_RESOURCE),
        ([UserScramCredentialDeletion(user, SHA_256)], error.RESOURCE_NOT_FOUND),
    ]:
        assert alter(admin, *changes) == [code]
    assert described(admin, user) == error.RESOURCE_NOT_FOUND


def test_kafka_configs_creates_a_user(broker, admin, tmp_path):
    user = unique()
    settings = java_settings(broker, tmp_path / "s", "PLAIN", password_module("Plain", "admin"))
    java(
        *("kafka.admin.ConfigCommand", "--bootstrap-server", broker.bootstrap),
        *("--command-config", settings, "--entity-type", "users", "--entity-name", user),
        *("--alter", "--add-config", "SCRAM-SHA-512=[iterations=8192,password=by-tool]"),
    )
    eventually(lambda: described(admin, user) == {(SHA_512, 8192)})
    own = AdminClient(by_password(broker, "SCRAM-SHA-512", user, "by-tool"))
    assert own.list_topics(timeout=30).brokers


def test_librdkafka_logs_in_only_with_a_token_for_this_audience_and_issuer(broker, provider):
    def with_token(**claims):
        token = provider.token("app", **claims)
        settings = {"bootstrap.servers": broker.bootstrap, "security.protocol": "SASL_PLAINTEXT"}
        login = {"sasl.mechanism": "OAUTHBEARER", "oauth_cb": lambda _: (token, time.time() + 600)}
        return send(settings | login, unique())

    assert with_token() == 0
    assert with_token(aud="another") == REFUSED
    assert with_token(iss="another") == REFUSED


def test_javas_clients_log_in_with_every_mechanism(broker, kdc, provider, tmp_path):
    scram, service = password_module("Scram", "app"), "sasl.kerberos.service.name=kafka"
    wrong = password_module("Scram", "app", "wrong")
    assert kafka_trips(
        *(kdc, provider, 0),
        java_settings(broker, tmp_path / "plain", "PLAIN", password_module("Plain", "app")),
        java_settings(broker, tmp_path / "256", "SCRAM-SHA-256", scram),
        java_settings(broker, tmp_path / "512", "SCRAM-SHA-512", scram),
        oauth_settings(broker, provider, tmp_path / "oauth", "app"),
        java_settings(broker, tmp_path / "gssapi", "GSSAPI", kerberos_module(kdc, "app"), service),
        java_settings(broker, tmp_path / "wrong", "SCRAM-SHA-512", wrong),
    ) == ["delivered"] * 5 + ["SaslAuthenticationException"]


def test_librdkafka_logs_in_with_kerberos(broker, kdc):
    kdc.kinit("app")
    topic = unique()
    sent = kcat(broker, "-P", "-t", topic, given="ticketed\n")
    assert sent.returncode == 0, sent.stderr
    assert kcat(broker, "-C", "-t", topic, "-c1").stdout == "ticketed\n"


def test_a_replayed_ticket_and_one_for_another_service_are_refused(broker, kdc):
    kdc.kinit("app")
    message = first_message("kafka")
    assert first_answer(broker, "GSSAPI", message)[0] == 0
    refused = ck.KafkaError.SASL_AUTHENTICATION_FAILED
    assert first_answer(broker, "GSSAPI", message)[0] == refused
    assert first_answer(broker, "GSSAPI", first_message("elsewhere"))[0] == refused
