"""Logins in the other protocols, and what Geminga does that Kafka does not."""

import base64
import http.client
import json
import time

import confluent_kafka as ck
import pika
import pulsar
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
    unique,
)
from confluent_kafka.admin import AdminClient
from kdc import first_message
from servers import PASSWORD
from test_kafka import SHA_256, alter, upsertion

from brokers import HOST


def call(broker, method, path, headers):
    connection = http.client.HTTPConnection(HOST, broker.http_port, timeout=60)
    try:
        connection.request(method, f"/admin/v2/{path}", headers=headers)
        response = connection.getresponse()
        return response.status, response.headers, response.read().decode()
    finally:
        connection.close()


def present(broker, message):
    """Sends a ticket as Pulsar's admin client does."""
    ticket = {"SASL-Type": "Kerberos", "State": "Init", "SASL-Token": base64.b64encode(message)}
    return call(broker, "GET", "tenants", ticket)


def role_token(broker, service):
    status, headers, _ = present(broker, first_message(service))
    assert status == 200
    token = headers["SaslAuthRoleToken"]
    return {"SASL-Type": "Kerberos", "State": "Done", "SaslAuthRoleToken": token}


def pulsar_trip(broker, kdc, directory, service, seconds):
    (jaas := directory / "jaas.conf").write_text(
        f"PulsarClient {{ {kerberos_module(kdc, 'Owner/host')}; }};"
    )
    urls = [f"pulsar://localhost:{broker.pulsar_port}", f"http://localhost:{broker.http_port}"]
    files = {"java.security.krb5.conf": kdc.config, "java.security.auth.login.config": jaas}
    return java("PulsarTrip", *urls, service, seconds, **files)


PULSAR_TRIP = [
    "tenants [shop]",
    "refused 403",
    "missing 0",
    "reconnected false",
    "subscriptions [s]",
]


def test_a_users_password_works_for_amqp_until_the_user_is_deleted(broker):
    user = unique()
    broker.run(f"users create {user} --password-file password")
    broker.run(f"namespaces grant shop/eu --role {user} --actions produce,consume")
    settings = pika.ConnectionParameters(
        HOST, broker.amqp_port, "shop/eu", pika.PlainCredentials(user, PASSWORD)
    )
    connection = pika.BlockingConnection(settings)
    broker.run(f"users delete {user}")
    with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match="withdrawn"):
        connection.sleep(60)
    with pytest.raises(pika.exceptions.ProbableAuthenticationError):
        pika.BlockingConnection(settings)


def test_pulsars_client_logs_in_with_a_password_and_with_a_providers_token(broker, provider):
    grant = {"issuer_url": provider.issuer, "client_id": "app", "client_secret": "unchecked"}
    for login in (
        pulsar.AuthenticationOauth2(json.dumps(grant | {"audience": "geminga"})),
        pulsar.AuthenticationBasic("app", PASSWORD),
        pulsar.AuthenticationToken(provider.token("app")),
    ):
        url = f"pulsar://{HOST}:{broker.pulsar_port}"
        client = pulsar.Client(url, login, tls_trust_certs_file_path=str(provider.ca))
        assert client.create_producer(f"shop/eu/{unique()}").send(b"x").entry_id() == 0
        client.close()


def test_librdkafka_before_2_6_1_logs_in_with_scram(broker):
    login = {"sasl_mechanism": "SCRAM-SHA-256", "sasl_username": "app", "sasl_password": PASSWORD}
    sent = kcat(broker, "-P", "-t", unique(), given="x\n", **login)
    assert sent.returncode == 0, sent.stderr


def test_kafkas_call_needs_a_super_user_and_gives_a_new_user_the_callers_namespace(broker):
    change = upsertion(user := unique(), SHA_256, "secret")
    denied = ck.KafkaError.CLUSTER_AUTHORIZATION_FAILED
    assert alter(AdminClient(by_password(broker)), change) == [denied]
    assert alter(AdminClient(by_password(broker, user="shop/eu/admin")), change) == [0]
    expected = {"name": user, "namespace": "shop/eu", "mechanisms": ["SCRAM-SHA-256"]}
    assert expected in json.loads(broker.run("users list --json"))


def test_a_super_user_that_changes_its_own_password_gets_the_answer(broker):
    own = AdminClient(by_password(broker, user="admin"))
    assert alter(own, upsertion("admin", SHA_256, PASSWORD)) == [0]
    eventually(lambda: any("withdrawn" in reason for reason in broker.refusals()))


@pytest.mark.parametrize(
    ("principal", "rights"),
    [
        ("admin", {"operate", "administer", "produce", "consume"}),
        ("Owner/host", {"administer", "produce", "consume"}),
        ("writer", {"produce"}),
        ("reader", {"consume"}),
        ("nobody", set()),
    ],
)
def test_a_principal_has_exactly_the_rights_of_its_role(broker, kdc, principal, rights):
    topic = unique()
    broker.run(f"topics create shop/eu/{topic}")
    broker.run("users update admin --namespace shop/eu")
    kdc.kinit(principal)
    login = role_token(broker, "broker")
    kafka = {
        "produce": kcat(broker, "-P", "-t", topic, given="x\n"),
        "consume": kcat(broker, "-C", "-t", topic, "-e"),
    }
    statuses = {
        "operate": call(broker, "GET", "users", login)[0],
        "administer": call(broker, "GET", "namespaces/shop/eu/permissions", login)[0],
    }
    broker.run("users update admin --namespace=")
    for right, done in kafka.items():
        assert done.returncode == 0 if right in rights else "authorization failed" in done.stderr
    assert statuses == {right: 200 if right in rights else 403 for right in statuses}


def test_a_principal_that_no_rule_maps_is_refused(broker, kdc):
    kdc.kinit("unmapped/host")
    assert "no rule" in first_answer(broker, "GSSAPI", first_message("kafka"))[1]


def test_a_ticket_is_accepted_once_over_all_protocols(broker, kdc):
    kdc.kinit("app")
    message = first_message("broker")
    assert present(broker, message)[0] == 200
    status, _, text = present(broker, message)
    assert (status, "replay" in text) == (403, True)
    assert "replay" in first_answer(broker, "GSSAPI", message)[1]


def test_an_expired_ticket_and_its_role_token_are_refused(broker, kdc):
    kdc.kinit("app")
    login, message = role_token(broker, "brief"), first_message("brief")
    assert call(broker, "GET", "tenants", login)[0] == 200
    eventually(lambda: call(broker, "GET", "tenants", login)[0] == 401)
    assert first_answer(broker, "GSSAPI", message) is None
    eventually(lambda: any("ticket expired" in reason for reason in broker.refusals()))


def test_a_service_key_is_added_and_withdrawn_without_a_restart(broker, kdc):
    before = kdc.keytab("service").read_bytes()
    kdc.add("added/localhost", "service")
    kdc.kinit("app")
    eventually(lambda: present(broker, first_message("added"))[0] == 200)
    goes, stays = role_token(broker, "added"), role_token(broker, "broker")
    kdc.keytab("service").write_bytes(before)
    eventually(lambda: call(broker, "GET", "tenants", goes)[0] == 401)
    assert call(broker, "GET", "tenants", stays)[0] == 200


def test_pulsars_java_clients_log_in_with_kerberos(broker, kdc, tmp_path):
    assert pulsar_trip(broker, kdc, tmp_path, "broker", 0) == PULSAR_TRIP


@pytest.mark.long
def test_pulsars_java_clients_outlive_their_tickets(broker, kdc, tmp_path):
    assert pulsar_trip(broker, kdc, tmp_path, "brief", 13) == PULSAR_TRIP


@pytest.mark.long
def test_kafkas_java_clients_outlive_their_tickets_and_tokens(broker, kdc, provider, tmp_path):
    service = "sasl.kerberos.service.name=brief"
    assert kafka_trips(
        *(kdc, provider, 13),
        java_settings(broker, tmp_path / "gssapi", "GSSAPI", kerberos_module(kdc, "app"), service),
        oauth_settings(broker, provider, tmp_path / "oauth", "app-brief"),
    ) == ["renewed", "renewed"]


@pytest.mark.long
def test_librdkafka_outlives_its_tokens(broker, provider):
    def fetch(_):
        return provider.token("admin", 5), time.time() + 3, "admin", {"namespace": "shop/eu"}

    settings = {"bootstrap.servers": broker.bootstrap, "security.protocol": "SASL_PLAINTEXT"}
    producer = ck.Producer(settings | {"sasl.mechanism": "OAUTHBEARER", "oauth_cb": fetch})
    topic, errors, end = unique(), [], time.monotonic() + 13
    while time.monotonic() < end:
        producer.produce(topic, b"x", on_delivery=lambda error, _: errors.append(error))
        assert producer.flush(30) == 0
    assert set(errors) == {None}
    assert topic in broker.run("topics list shop/eu")
