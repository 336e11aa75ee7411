"""Runs the stock clients, and makes raw SASL requests."""

import functools
import socket
import struct
import subprocess
import time
import uuid

import confluent_kafka as ck
from kdc import REALM
from servers import PASSWORD, TARGET, kafka_jars

from brokers import HOST, JAVA, TESTS
from runner import install_jars

DEADLINE_S = 60
JAVAC = ["javac", "--release", "17", "-proc:none", "-Xlint:all,-classfile,-path", "-Werror"]
SECURITY = "org.apache.kafka.common.security"


def unique():
    return f"t-{uuid.uuid4().hex[:12]}"


def eventually(holds):
    deadline = time.monotonic() + DEADLINE_S
    while not holds():
        assert time.monotonic() < deadline, "the condition did not come to hold"
        time.sleep(0.05)


def by_password(broker, mechanism="PLAIN", user="app", password=PASSWORD):
    """librdkafka's settings."""
    login = {"sasl.mechanism": mechanism, "sasl.username": user, "sasl.password": password}
    return {"bootstrap.servers": broker.bootstrap, "security.protocol": "SASL_PLAINTEXT"} | login


def send(settings, topic):
    """Sends one record with librdkafka. Returns its offset, or else the first error's code."""
    outcomes = []

    def note(error, message=None):
        # localhost may also name an address on which the broker does not listen.
        if not error or error.code() not in (error._TRANSPORT, error._ALL_BROKERS_DOWN):
            outcomes.append(error.code() if error else message.offset())

    producer = ck.Producer(settings | {"error_cb": note, "log_level": 0})
    producer.produce(topic, b"x", on_delivery=note)
    eventually(lambda: producer.poll(0.05) is None or outcomes)
    producer.purge()
    return outcomes[0]


def kcat(broker, *words, given="", **settings):
    """Debian's librdkafka has GSSAPI, which the one in Python's package lacks."""
    usual = {"security_protocol": "SASL_PLAINTEXT", "sasl_kerberos_min_time_before_relogin": 0}
    options = [f"-X{key.replace('_', '.')}={value}" for key, value in (usual | settings).items()]
    command = ["kcat", "-b", broker.bootstrap, "-Xbroker.address.family=v4", *options, *words]
    return subprocess.run(
        command, input=given, capture_output=True, text=True, timeout=DEADLINE_S, check=False
    )


@functools.cache
def class_path(main):
    """Fetches the jars that a class needs, and compiles the class if it is one of ours."""
    sources, classes = TESTS / "logins" / "java", TARGET / "classes"
    is_pulsar = main.startswith("Pulsar")
    jars = install_jars(TARGET / "pulsar", sources / "pom.xml") if is_pulsar else kafka_jars()
    if (source := sources / f"{main}.java").exists():
        subprocess.run([*JAVAC, "-cp", jars / "*", "-d", classes, source], check=True)
    return f"{classes}:{jars / '*'}"


def java(main, *words, **properties):
    """Returns the lines that the program prints."""
    properties.setdefault("org.slf4j.simpleLogger.defaultLogLevel", "warn")
    options = [f"-D{key}={value}" for key, value in properties.items()]
    command = [*JAVA, *options, "-cp", class_path(main), main, *map(str, words)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=240, check=True)
    return done.stdout.splitlines()


def java_settings(broker, path, mechanism, module, more=""):
    path.write_text(
        f"bootstrap.servers={broker.bootstrap}\nsecurity.protocol=SASL_PLAINTEXT\n"
        f"sasl.mechanism={mechanism}\nsasl.jaas.config={module};\n{more}"
    )
    return path


def password_module(kind, user, password=PASSWORD):
    name = f"{SECURITY}.{kind.lower()}.{kind}LoginModule"
    return f'{name} required username="{user}" password="{password}"'


def kerberos_module(kdc, principal):
    keys = f'useKeyTab=true storeKey=true keyTab="{kdc.keytab(principal)}"'
    return f'com.sun.security.auth.module.Krb5LoginModule required {keys} principal="{principal}@{REALM}"'


def oauth_settings(broker, provider, path, client):
    more = f"""
sasl.login.callback.handler.class={SECURITY}.oauthbearer.OAuthBearerLoginCallbackHandler
sasl.oauthbearer.token.endpoint.url={provider.issuer}/token
sasl.oauthbearer.client.credentials.client.id={client}
sasl.oauthbearer.client.credentials.client.secret=unchecked
sasl.login.refresh.min.period.seconds=0
sasl.login.refresh.buffer.seconds=0
sasl.login.refresh.window.factor=0.5
"""
    trust = f'ssl.truststore.type="PEM" ssl.truststore.location="{provider.ca}"'
    module = f"{SECURITY}.oauthbearer.OAuthBearerLoginModule required {trust}"
    return java_settings(broker, path, "OAUTHBEARER", module, more)


def kafka_trips(kdc, provider, seconds, *settings):
    """Runs KafkaTrip.java, and returns the outcome for each file of settings."""
    properties = {
        "java.security.krb5.conf": kdc.config,
        "org.apache.kafka.sasl.oauthbearer.allowed.urls": f"{provider.issuer}/token",
    }
    return java("KafkaTrip", seconds, *settings, **properties)


def first_answer(broker, mechanism, message):
    """The error code and text for a login's first message, or None if the broker only closes."""
    with socket.create_connection((HOST, int(broker.bootstrap.split(":")[1])), DEADLINE_S) as link:
        answers = link.makefile("rb")

        def call(api, body):
            request = struct.pack(">hhih", api, 1, 0, 0) + body
            link.sendall(struct.pack(">i", len(request)) + request)
            return answers.read(int.from_bytes(answers.read(4)))[4:]

        assert call(17, struct.pack(">h", len(mechanism)) + mechanism.encode())[:2] == b"\0\0"
        if not (answer := call(36, struct.pack(">i", len(message)) + message)):
            return None
        code, length = struct.unpack_from(">hh", answer)
        return code, answer[4 : 4 + max(length, 0)].decode()
