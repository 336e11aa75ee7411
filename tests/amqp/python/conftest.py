"""Fixtures. Every test gets names that no other test uses, and what it opens is closed after it."""

import pytest

pytest.register_assert_rewrite("harness", "wire")

from harness import clean_up, connect, declare_exchange, declare_queue, open_channel
from wire import Wire


@pytest.fixture(autouse=True)
def close_clients():
    yield
    clean_up()


@pytest.fixture
def connection():
    return connect()


@pytest.fixture
def channel(connection):
    """In confirm mode, so that a publish returns once its queues have the message."""
    return open_channel(connection)


@pytest.fixture
def queue(channel):
    """The name of an empty, durable classic queue."""
    return declare_queue(channel)


@pytest.fixture
def exchange(channel):
    """The name of a durable direct exchange with no bindings."""
    return declare_exchange(channel)


@pytest.fixture
def wire():
    """A raw connection that has logged in and opened channel 1."""
    return Wire().handshake().open_channel(1)
