"""Runs the broker named by GEMINGA, and the Chromium on the PATH. Pictures go to SCREENSHOTS, if that is set."""

import json
import os
import re
import shutil
import socket
import subprocess
import urllib.error
import urllib.request

import pytest
from playwright.sync_api import expect, sync_playwright

TIMEOUT_S = 30
expect.set_options(timeout=TIMEOUT_S * 1000)


def pytest_configure(config):
    config.addinivalue_line("markers", "long: takes over a minute; leave out with -m 'not long'")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class Broker:
    def __init__(self, directory):
        self.binary, self.directory, self.token = os.environ["GEMINGA"], directory, ""
        self.ports, self.flags, self.children = ["--port=0", "--http-port=0"], [], []
        self.url = self.admin_url = ""
        self.other_ports = {"pulsar": "off", "kafka": "off", "amqp": "off"}

    def serve(self, *protocols):
        self.other_ports |= {protocol: free_port() for protocol in protocols}
        return self

    def address(self, protocol):
        return f"127.0.0.1:{self.other_ports[protocol]}"

    def kill(self):
        self.process.kill()
        self.process.wait()

    def start(self):
        cpus = sorted(os.sched_getaffinity(0))
        flags = [f"--{protocol}-port={port}" for protocol, port in self.other_ports.items()]
        flags += ["--segment-size=8M", *self.ports]
        flags += [f"--cores={cpus[0]},{cpus[-1]}", f"--data-dir={self.directory / 'data'}"]
        self.process = self.spawn("serve", *flags, *self.flags, stdout=subprocess.PIPE)
        banner = b"".join(self.process.stdout.readline() for _ in range(6)).decode()
        self.url, port = re.search(r"(geminga://\S+:(\d+))", banner).groups()
        self.admin_url, http = re.search(r"(http://\S+:(\d+))", banner).groups()
        self.ports = [f"--port={port}", f"--http-port={http}"]
        return self

    def secure(self):
        key = self.directory / "key"
        self.run("tokens", "create-secret-key", f"--output={key}")
        self.flags, self.token = (
            [f"--auth-secret-key={key}", "--super-users=admin"],
            self.token_of("admin"),
        )
        return self

    def token_of(self, role, *flags):
        key = f"--secret-key={self.directory / 'key'}"
        return self.run("tokens", "create", key, f"--subject={role}", *flags).strip()

    def spawn(self, *words, **options):
        own = {
            "GEMINGA_URL": self.url,
            "GEMINGA_ADMIN_URL": self.admin_url,
            "GEMINGA_TOKEN": self.token,
        }
        options = {"stdout": subprocess.DEVNULL} | options
        self.children.append(
            subprocess.Popen([self.binary, *words], env=os.environ | own, **options)
        )
        return self.children[-1]

    def run(self, *words, lines=()):
        child = self.spawn(*words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        output, _ = child.communicate(b"".join(line + b"\n" for line in lines), 10 * TIMEOUT_S)
        assert child.returncode == 0, words
        return output.decode()

    def backlog(self, topic, name):
        return json.loads(self.run("subscriptions", "describe", topic, name, "--json"))[
            "msgBacklog"
        ]

    def get(self, path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(self.admin_url + path, timeout=TIMEOUT_S) as answer:
            return answer.read()

    def call(self, path, body=None, token=None):
        """Calls the admin API, with POST if there is a body. Returns the status of a refusal."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.admin_url}/admin/v2/{path}", data)
        if token := token or self.token:
            request.add_header("Authorization", f"Bearer {token}")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(request, timeout=TIMEOUT_S) as answer:
                return json.loads(answer.read() or "null")
        except urllib.error.HTTPError as refusal:
            return refusal.code


@pytest.fixture
def stopped(tmp_path):
    broker = Broker(tmp_path)
    yield broker
    for child in broker.children:
        child.kill()
        child.wait()
    shutil.rmtree(tmp_path)


@pytest.fixture
def broker(stopped):
    return stopped.start()


@pytest.fixture(scope="session")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser, stopped, request):
    """A test fails if a script throws, breaks the page's policy, or asks anybody but the broker."""
    options = {"viewport": {"width": 1280, "height": 860}} | getattr(request, "param", {})
    page, faults = browser.new_page(**options), []
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on("console", lambda said: "Failed to load" in said.text or faults.append(said.text))
    page.on(
        "request", lambda asked: asked.url.startswith(stopped.admin_url) or faults.append(asked)
    )
    yield page
    if directory := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{directory}/{request.node.name}.png", full_page=True)
    page.close()
    assert faults == []
