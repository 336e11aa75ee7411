"""Logins and permissions, against the secured broker of tests/suites/secured.py."""

import os
import ssl

import pika
import pytest
from harness import (
    Consumer,
    connect,
    connect_securely,
    drain,
    expect_channel_error,
    expect_connection_error,
    get,
    open_channel,
    publish,
    sync,
    unique,
    wait_for,
)
from operators import SECURE_DIR, as_admin, token_for
from pika.credentials import ExternalCredentials
from pika.exceptions import (
    AMQPConnectionError,
    ProbableAccessDeniedError,
    ProbableAuthenticationError,
)

VHOST = "secure/ns"
PASSWORD = os.environ["SECURE_PASSWORD"]


class AmqPlain(pika.PlainCredentials):
    def response_for(self, start):
        pieces = []
        pika.data.encode_table(pieces, {"LOGIN": self.username, "PASSWORD": self.password})
        # The response is a table without its length.
        return "AMQPLAIN", b"".join(pieces)[4:]


class Anonymous(pika.PlainCredentials):
    def response_for(self, start):
        return "ANONYMOUS", b""


def connect_with(credentials, certificate=None):
    context = ssl.create_default_context(cafile=SECURE_DIR / "ca.pem")
    if certificate:
        context.load_cert_chain(
            SECURE_DIR / f"{certificate}.pem", SECURE_DIR / f"{certificate}.key"
        )
    return connect(
        f"amqps://{os.environ['SECURE_AMQPS']}",
        ssl_options=pika.SSLOptions(context, "localhost"),
        credentials=credentials,
        virtual_host=VHOST,
    )


def channel_of(role, vhost=VHOST):
    return open_channel(connect_securely("token", token_for(role), vhost))


def grant(role, actions, topic=None):
    where = ["topics", "grant", f"{VHOST}/{topic}"] if topic else ["namespaces", "grant", VHOST]
    as_admin(*where, f"--role={role}", f"--actions={actions}", "--yes")


def assert_works(connection, user):
    channel = open_channel(connection)
    queue = channel.queue_declare("", exclusive=True).method.queue
    publish(channel, queue, body := "x" * 300_000, user_id=user)
    assert drain(channel, queue) == [body]


def refused(channel):
    return expect_channel_error(403, "ACCESS_REFUSED", on=channel)


@pytest.fixture
def channel():
    """Of a role with both grants."""
    return channel_of("ops")


@pytest.fixture
def queue(channel):
    return channel.queue_declare(unique(), durable=True).method.queue


@pytest.fixture
def exchange(channel):
    channel.exchange_declare(name := unique(), "fanout", durable=True)
    return name


@pytest.mark.parametrize("tls", [True, False])
def test_plain_logs_in_by_the_password_file(tls):
    assert_works(connect_securely("ops", PASSWORD, VHOST, tls=tls), "ops")


def test_amqplain_logs_in_by_the_password_file():
    assert_works(connect_with(AmqPlain("ops", PASSWORD)), "ops")


def test_external_logs_in_by_the_certificate():
    assert_works(connect_with(ExternalCredentials(), "app"), "app")


@pytest.mark.parametrize("user", ["", "token"])
def test_a_token_is_a_password(user):
    assert_works(connect_securely(user, token_for("app"), VHOST), "app")


@pytest.mark.parametrize(
    "credentials",
    [
        pika.PlainCredentials("ops", "wrong"),
        pika.PlainCredentials("guest", "guest"),
        pika.PlainCredentials("token", "no.such.token"),
        pika.PlainCredentials("", ""),
        AmqPlain("ops", "wrong"),
        Anonymous("", ""),
    ],
    ids=["password", "guest", "token", "empty", "amqplain", "anonymous"],
)
def test_a_wrong_login_is_refused(credentials):
    with pytest.raises(ProbableAuthenticationError):
        connect_with(credentials)


def test_external_needs_a_certificate():
    with pytest.raises(AMQPConnectionError, match="EXTERNAL|403"):
        connect_with(ExternalCredentials())


def test_a_role_cannot_publish_under_another_user_id(channel, queue):
    with expect_channel_error(406, "user_id"):
        publish(channel, queue, "forged", user_id="admin")


def test_an_expired_token_closes_its_connection_unless_it_was_renewed():
    renewal = token_for("app")
    renewed = connect_securely("", token_for("app", "--expiry=4s"), VHOST)
    renewed.update_secret(renewal, "renewal")
    lapsing = connect_securely("", token_for("app", "--expiry=4s"), VHOST)
    with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match="expired"):
        wait_for(lambda: lapsing.is_closed)
    assert_works(renewed, "app")


@pytest.mark.parametrize("role", ["admin", None], ids=["another-role", "no-token"])
def test_update_secret_takes_only_a_token_of_the_same_role(role):
    connection = connect_securely("", token_for("app"), VHOST)
    with expect_connection_error(403, "ACCESS_REFUSED"):
        connection.update_secret(token_for(role) if role else "nonsense", "renewal")


def test_a_virtual_host_without_a_grant_is_refused_like_one_that_does_not_exist():
    as_admin("tenants", "create", tenant := unique())
    as_admin("namespaces", "create", f"{tenant}/ns")
    texts = set()
    for role, vhost in [
        ("nobody", VHOST),
        ("owner", f"{tenant}/ns"),
        ("ops", f"{tenant}/ns"),
        ("ops", f"{tenant}/missing"),
        ("ops", "missing/ns"),
    ]:
        with pytest.raises(ProbableAccessDeniedError, match="530") as caught:
            channel_of(role, vhost)
        texts.add(str(caught.value).replace(vhost, "VHOST").replace(role, "ROLE"))
    assert len(texts) == 1, texts


def test_a_queue_name_does_not_reach_into_another_namespace(channel):
    as_admin("topics", "create", f"public/default/{(topic := unique())}")
    with expect_channel_error(404):
        channel.basic_get(f"persistent://public/default/{topic}")


def test_publishing_needs_produce(channel, queue, exchange):
    channel.queue_bind(queue, exchange)
    for through in ("", exchange):
        publish(channel_of("writer"), queue, "allowed", exchange=through)
        with refused(reader := channel_of("reader")):
            publish(reader, queue, "refused", exchange=through)
    assert drain(channel, queue) == ["allowed"] * 2


def test_a_grant_on_an_exchange_is_enough_to_publish_there_and_nowhere_else(
    channel, queue, exchange
):
    channel.queue_bind(queue, exchange)
    grant(role := unique(), "produce", f"exchange:{exchange}")
    publish(narrow := channel_of(role), "", "allowed", exchange=exchange)
    with refused(narrow):
        publish(narrow, queue, "refused")
    assert drain(channel, queue) == ["allowed"]


def test_a_cc_header_does_not_reach_a_queue_without_a_grant(channel, queue):
    channel.queue_declare(own := unique(), durable=True)
    grant(role := unique(), "produce", own)
    with refused(narrow := channel_of(role)):
        publish(narrow, own, "refused", headers={"CC": [queue]})
    assert drain(channel, queue) == []


@pytest.mark.parametrize(
    "read",
    [Consumer, lambda on, queue: on.basic_get(queue), lambda on, queue: on.queue_purge(queue)],
    ids=["consume", "get", "purge"],
)
def test_reading_needs_consume(channel, queue, read):
    publish(channel, queue, "hello")
    with refused(writer := channel_of("writer")):
        read(writer, queue)
    read(channel_of("reader"), queue)
    wait_for(lambda: channel.queue_declare(queue, passive=True).method.message_count, 0)


@pytest.mark.parametrize("role", ["writer", "reader"])
def test_either_grant_declares_what_exists_and_what_is_plain(channel, role):
    existing = {"queue": unique(), "durable": True, "arguments": {"x-max-length": 5}}
    channel.queue_declare(**existing)
    limited = channel_of(role)
    limited.queue_declare(**existing)
    limited.queue_declare(name := unique(), durable=True)
    limited.exchange_declare(name, "topic", durable=True)
    channel.exchange_declare(name, passive=True)
    assert channel.queue_declare(name, passive=True).method.queue == name


ALTERATIONS = {
    "exclusive": lambda on, *_: on.queue_declare("", exclusive=True),
    "ttl": lambda on, *_: on.queue_declare(unique(), durable=True, arguments={"x-message-ttl": 1}),
    "auto-delete": lambda on, *_: on.exchange_declare(unique(), durable=True, auto_delete=True),
    "delete-queue": lambda on, queue, _: on.queue_delete(queue),
    "delete-exchange": lambda on, _, exchange: on.exchange_delete(exchange),
    "bind": lambda on, queue, exchange: on.queue_bind(queue, exchange),
    "unbind": lambda on, queue, exchange: on.queue_unbind(queue, exchange),
    "bind-exchange": lambda on, _, exchange: on.exchange_bind(exchange, "amq.topic"),
}


@pytest.mark.parametrize("alter", ALTERATIONS.values(), ids=ALTERATIONS)
def test_other_changes_need_both_grants(channel, queue, exchange, alter):
    for role in ("writer", "reader"):
        with refused(limited := channel_of(role)):
            alter(limited, queue, exchange)
    alter(channel, queue, exchange)


def test_consume_on_the_exchange_and_produce_on_the_queue_are_enough_to_bind(
    channel, queue, exchange
):
    grant(role := unique(), "consume", f"exchange:{exchange}")
    grant(role, "produce", queue)
    channel_of(role).queue_bind(queue, exchange)
    publish(channel, "", "hello", exchange=exchange)
    assert drain(channel, queue) == ["hello"]


def test_only_an_admin_deletes_a_topic_that_no_client_has_declared(channel):
    as_admin("topics", "create", f"{VHOST}/{(topic := unique())}")
    with refused(channel):
        channel.queue_delete(topic)
    channel_of("owner").queue_delete(topic)
    assert topic not in as_admin("topics", "list", VHOST)


def test_declaring_an_admins_topic_does_not_allow_deleting_it(channel):
    as_admin("topics", "create", f"{VHOST}/{(topic := unique())}")
    channel.queue_declare(topic, durable=True)
    with refused(channel):
        channel.queue_delete(topic)


def test_only_an_admin_deletes_a_router_that_no_client_has_declared(channel):
    as_admin("routers", "create", f"{VHOST}/{(router := unique())}", "--type=fanout")
    with refused(channel):
        channel.exchange_delete(router)
    channel_of("owner").exchange_delete(router)
    assert router not in as_admin("routers", "list", VHOST)


def test_only_the_role_that_names_a_dead_letter_exchange_needs_produce(channel, queue, exchange):
    arguments, reader = {"x-dead-letter-exchange": exchange}, channel_of("reader")
    with refused(reader):
        reader.queue_declare(name := unique(), durable=True, arguments=arguments)
    channel.queue_declare(name, durable=True, arguments=arguments)
    channel.queue_bind(queue, exchange)
    publish(channel, name, "bad")
    reader = channel_of("reader")
    reader.basic_reject(get(reader, name, auto_ack=False).tag, requeue=False)
    assert get(channel, queue).text == "bad"


def test_revoking_a_grant_closes_a_consumers_connection(channel, queue):
    grant(role := unique(), "consume")
    publish(channel, queue, "hello")
    Consumer(revoked := channel_of(role), queue).next()
    as_admin("namespaces", "revoke", VHOST, f"--role={role}", "--yes")
    with expect_connection_error(403):
        sync(revoked)
    assert get(channel, queue).text == "hello"
    with pytest.raises(ProbableAccessDeniedError):
        channel_of(role)


def test_a_revoked_publisher_publishes_nothing_more(channel, queue):
    grant(role := unique(), "produce")
    publish(revoked := channel_of(role), queue, "before")
    as_admin("namespaces", "revoke", VHOST, f"--role={role}", "--yes")
    with pytest.raises(pika.exceptions.AMQPError, match="ACCESS_REFUSED"):
        publish(revoked, queue, "after")
    assert drain(channel, queue) == ["before"]


def test_the_exclusive_queue_of_a_revoked_consumer_is_deleted():
    grant(role := unique(), "produce,consume")
    revoked = channel_of(role)
    revoked.queue_declare(name := unique(), exclusive=True)
    Consumer(revoked, name)
    as_admin("namespaces", "revoke", VHOST, f"--role={role}", "--yes")
    with expect_connection_error(403):
        sync(revoked)
    wait_for(lambda: name in as_admin("topics", "list", VHOST), False)


def test_revoking_a_grant_closes_a_publishers_connection(queue):
    grant(role := unique(), "produce")
    publish(revoked := channel_of(role), queue, "hello")
    as_admin("namespaces", "revoke", VHOST, f"--role={role}", "--yes")
    with expect_connection_error(403):
        sync(revoked)
