"""Stock clients log in with SCRAM, OAuth and Kerberos.

    GEMINGA=target/debug/geminga pytest tests/logins            against Geminga
    GEMINGA=target/debug/geminga pytest tests/logins -m long    the tests that wait for expiry
    LOGINS_PEER=kafka pytest tests/logins/test_kafka.py         the same Kafka clients against Kafka

The tests need tests/cluster/requirements.txt, Java, Maven, openssl, kcat with Cyrus SASL's GSSAPI
module, and MIT's KDC, kadmin.local and kinit.
"""

import os
import signal
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from kdc import Kdc
from provider import Provider
from servers import PRINCIPALS, SecuredGeminga, SecuredKafka


def pytest_configure():
    # As with Ctrl-C, the fixtures then stop what they have started.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@contextmanager
def running(server):
    try:
        server.start()
        yield server
        server.check_alive()
    finally:
        server.stop(signal.SIGKILL)


@pytest.fixture(scope="session")
def kdc(tmp_path_factory):
    with running(Kdc(tmp_path_factory.mktemp("kdc"))) as kdc:
        kdc.add("kafka/localhost", "service")
        kdc.add("broker/localhost", "service", cipher="aes128-cts-hmac-sha1-96")
        kdc.add("brief/localhost", "service", life="4s")
        kdc.add("elsewhere/localhost")
        for principal in PRINCIPALS:
            kdc.add(principal)
        yield kdc


@pytest.fixture(scope="session")
def provider(tmp_path_factory):
    with Provider(tmp_path_factory.mktemp("provider")) as provider:
        threading.Thread(target=provider.serve_forever, daemon=True).start()
        yield provider
        provider.shutdown()


@pytest.fixture(scope="session")
def broker(tmp_path_factory, kdc, provider):
    directory = tmp_path_factory.mktemp("broker")
    if os.environ.get("LOGINS_PEER") == "kafka":
        server = SecuredKafka(directory, kdc, provider)
    else:
        binary = Path(os.environ["GEMINGA"]).resolve(strict=True)
        server = SecuredGeminga(directory, binary, kdc, provider)
    with running(server):
        server.set_up()
        yield server
