"""Tests of the Helm chart and the container image, with the broker named by GEMINGA.

They need root, requirements.txt, iproute2, openssl and micromamba, which installs Helm under target. The image's test
also needs buildah and debootstrap.
"""

import os
import signal
from pathlib import Path

import pytest

pytest.register_assert_rewrite("chart", "clients", "pods")


def pytest_configure():
    # As with Ctrl-C, the fixtures then stop what they have started.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@pytest.fixture(scope="session")
def binary():
    return Path(os.environ["GEMINGA"]).resolve(strict=True)
