"""SCRAM with the clients that are written in Python. tests/logins has the other clients."""

import asyncio
import os
import subprocess

import aiokafka
import kafka
import pytest
from harness import DEADLINE_S, python_client, unique


@pytest.fixture(scope="module")
def login():
    """A user for the role `writer`, on the broker of tests/suites/secured.py."""
    subprocess.run(
        [
            *(os.environ["GEMINGA"], "users", "create", "writer", "--namespace=secure/ns"),
            *("--password-file=-", "--token=file:admin.token", "--tls-ca=ca.pem"),
            f"--admin-url={os.environ['SECURE_ADMIN_URL']}",
        ],
        cwd=os.environ["SECURE_DIR"],
        env={},
        input=b"secret",
        check=True,
    )
    return {
        "bootstrap_servers": os.environ["SECURE_KAFKA_PLAIN"],
        "security_protocol": "SASL_PLAINTEXT",
        "sasl_mechanism": "SCRAM-SHA-512",
        "sasl_plain_username": "writer",
        "sasl_plain_password": "secret",
    }


def test_kafka_python_logs_in(login):
    producer = python_client(kafka.KafkaProducer, **login)
    assert producer.send(unique(), b"x").get(DEADLINE_S).offset == 0


def test_aiokafka_logs_in(login):
    async def send():
        async with aiokafka.AIOKafkaProducer(**login) as producer:
            return await producer.send_and_wait(unique(), b"x")

    assert asyncio.run(send()).offset == 0
