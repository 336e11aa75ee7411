"""Gives the run a directory and names of its own, and starts workers."""

import os
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import pytest

SCRATCH = tempfile.TemporaryDirectory(prefix="celery-suite-")
os.environ["SUITE_DIR"] = SCRATCH.name
os.environ["SUITE_PREFIX"] = f"celery-{uuid.uuid4().hex[:12]}"


class Worker:
    """One process, whose threads run the tasks, so that one kill ends all of them."""

    def __init__(self, application):
        self.application = application
        self.start()

    def start(self):
        self.name = f"{uuid.uuid4().hex[:12]}@suite"
        command = [
            sys.executable,
            "-m",
            "celery",
            f"--app=application:{self.application}",
            "worker",
        ]
        command += [f"--hostname={self.name}", "--pool=threads", "--concurrency=4"]
        command += ["--loglevel=warning", "--without-mingle"]
        self.process = subprocess.Popen(command, cwd=Path(__file__).parent)

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(scope="module")
def rpc_worker():
    worker = Worker("rpc")
    yield worker
    worker.kill()


@pytest.fixture(scope="module")
def stored_worker():
    worker = Worker("stored")
    yield worker
    worker.kill()


def pytest_unconfigure():
    SCRATCH.cleanup()
