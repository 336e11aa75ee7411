"""Runs the broker named by GEMINGA, and generates the wire types with the flatc named by FLATC."""

import json
import os
import re
import select
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

TIMEOUT_S = 10
ADDRESSES = re.compile(r"(geminga://\S+:(\d+))\s.*?(http://\S+)\s", re.DOTALL)


def pytest_configure(config: pytest.Config) -> None:
    for name in ("GEMINGA", "FLATC"):
        if not os.environ.get(name):
            raise pytest.UsageError(f"set {name} to the path of the {name.lower()} binary")
    generated = tempfile.TemporaryDirectory()
    config.add_cleanup(generated.cleanup)
    schema = Path(__file__).parents[2] / "schema" / "native.fbs"
    flags = ["--python", "--gen-object-api", "--gen-onefile", "-o", generated.name]
    subprocess.run([os.environ["FLATC"], *flags, schema], check=True)
    sys.path.insert(0, generated.name)


class Broker:
    """Four shards on one CPU, so that requests can cross between cores on any host."""

    def __init__(self, data_dir: str) -> None:
        self.data_dir = data_dir

    def start(self) -> None:
        cpu = min(os.sched_getaffinity(0))
        flags = "--port 0 --pulsar-port 0 --kafka-port 0 --amqp-port off --http-port 0"
        flags += f" --cores {cpu},{cpu},{cpu},{cpu} --segment-size 1M"
        command = [os.environ["GEMINGA"], "serve", *flags.split(), "--max-message-size", "1K"]
        command += ["--data-dir", self.data_dir]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0)
        banner = ""
        while not (found := ADDRESSES.search(banner)):
            assert select.select([self.process.stdout], [], [], TIMEOUT_S)[0], "no banner"
            chunk = self.process.stdout.read(4096)
            assert chunk, "the broker exited"
            banner += chunk.decode()
        self.url, self.port, self.admin_url = found[1], int(found[2]), found[3]

    def kill(self) -> None:
        self.process.kill()
        self.process.communicate(timeout=TIMEOUT_S)

    def cli(self, arguments: str, stdin: bytes = b"") -> bytes:
        urls = ["--url", self.url, "--admin-url", self.admin_url]
        command = [os.environ["GEMINGA"], *arguments.split(), *urls]
        return subprocess.check_output(command, input=stdin, timeout=TIMEOUT_S)

    def admin(self, method: str, path: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(
            f"{self.admin_url}/admin/v2/{path}", data, headers, method=method
        )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=TIMEOUT_S) as response:
            return json.loads(response.read() or "null")


@pytest.fixture
def broker() -> Iterator[Broker]:
    with tempfile.TemporaryDirectory() as data_dir:
        broker = Broker(data_dir)
        try:
            broker.start()
            yield broker
        finally:
            broker.kill()
