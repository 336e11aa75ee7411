"""Fixtures. Every test gets names that no other test uses, and what it opens is closed after it."""

import pytest

pytest.register_assert_rewrite("harness", "wire", "product")

from harness import OPENED, create_topic, unique
from wire import Wire


@pytest.fixture(autouse=True)
def close_clients():
    with OPENED:
        yield


@pytest.fixture
def topic():
    """An empty topic with one partition."""
    return create_topic()


@pytest.fixture
def group():
    return unique()


@pytest.fixture
def wire():
    return Wire()
