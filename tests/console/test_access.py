"""The console on a phone, with only a keyboard, over TLS, and behind a proxy."""

import http.client
import http.server
import subprocess
import threading
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect
from steps import column, confirm, fill_in, follow, full, log_in, press, region, rows, visit

from conftest import free_port

LONG = "payments-settled-by-the-european-clearing-house"
# Finds what sticks out of the window, and cells that are squeezed into a column of letters.
UNREADABLE = """() => [...document.querySelectorAll("td, button, input, select, nav a, h1")]
  .filter((one) => one.checkVisibility())
  .filter((one) => {
    const { left, right, width, height } = one.getBoundingClientRect();
    return left < 0 || right > innerWidth || height > 3 * width;
  })
  .map((one) => one.outerHTML)"""


@pytest.mark.parametrize("page", [{"viewport": {"width": 390, "height": 800}}], indirect=True)
def test_every_table_fits_a_narrow_window(page, broker):
    broker.run("subscriptions", "create", LONG, "s", "--max-length=100")
    broker.run("produce", LONG, "--key=k", "--property=a=b", lines=[b"word " * 100])
    broker.spawn("consume", LONG, "--subscription=s")
    for route, place in [
        ([], "Topics"),
        (["subscriptions"], "Subscriptions and groups"),
        (["connections"], "Clients"),
        (["subscription", full(LONG), "s"], "Consumers"),
        (["topic", full(LONG)], "Messages"),
    ]:
        page.goto("about:blank")
        visit(page, broker, *route)
        expect(rows(page, place)).to_have_count(1)
        assert page.evaluate(UNREADABLE) == []
    heading = "(cell) => getComputedStyle(cell, '::before').content"
    assert "Payload" in column(page, "Messages", "Payload").evaluate(heading)
    press(page, "Edit policies…")
    expect(page.get_by_role("dialog")).to_be_visible()
    assert page.evaluate(UNREADABLE) == []
    confirm(page, "Cancel")


def tab_to(page, target):
    expect(target).to_be_visible()
    for _ in range(60):
        page.keyboard.press("Tab")
        if target.evaluate("(one) => one === document.activeElement"):
            return
    raise AssertionError("the Tab key does not reach it")


def test_the_keyboard_alone_is_enough_and_the_focus_is_never_lost(page, broker):
    broker.run("apply", "-", lines=[b"[topics.t%02d]" % number for number in range(30)])
    broker.run("subscriptions", "create", "t29", "s")
    broker.run("produce", "t29", lines=[b"x"] * 3)
    visit(page, broker)
    page.get_by_label("Order").last.select_option("name")
    forward = page.get_by_role("button", name="Next")
    tab_to(page, forward)
    page.keyboard.press("Enter")
    expect(region(page, "Topics").last).to_contain_text("26 to 30 of 30")
    expect(forward).to_be_disabled()
    expect(forward).to_be_focused()
    last = page.get_by_role("link", name="public/default/t29")
    for _ in range(2):
        page.keyboard.press("Shift+Tab")
    broker.run("topics", "create", "t00a")
    expect(region(page, "Topics").last).to_contain_text("26 to 31 of 31")
    expect(last).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="t29")).to_be_focused()
    tab_to(page, page.get_by_role("link", name="s", exact=True))
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="t29 / s")).to_be_focused()
    skip = page.get_by_role("button", name="Skip…")
    tab_to(page, skip)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Cancel")).to_be_focused()
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(page.locator("main")).to_contain_text("Skipped 3 messages.")
    expect(skip).to_be_focused()


def log_in_and_send(page, token):
    log_in(page, token)
    follow(page, "Topics", "public/default/t")
    fill_in(page, "Send a message…", {"Payload": "through"})
    confirm(page, "Send")
    expect(column(page, "Messages", "Payload")).to_have_text(["through"])


@pytest.mark.parametrize("page", [{"ignore_https_errors": True}], indirect=True)
def test_it_works_over_tls(page, stopped, tmp_path):
    key, certificate = tmp_path / "tls.key", tmp_path / "tls.pem"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-noenc", "-subj", "/CN=localhost"]
    request += ["-addext", "basicConstraints=CA:FALSE", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    https_port, tls_port = free_port(), free_port()
    broker = stopped.secure()
    broker.flags += [f"--tls-cert={certificate}", f"--tls-key={key}"]
    broker.flags += [f"--https-port={https_port}", f"--tls-port={tls_port}"]
    broker.flags += [f"--{protocol}-tls-port=off" for protocol in ("pulsar", "kafka", "amqp")]
    broker.start().run("topics", "create", "t")
    url = f"--url=geminga+tls://127.0.0.1:{tls_port}"
    broker.spawn("consume", "t", url, f"--tls-ca={certificate}")
    broker.admin_url = f"https://127.0.0.1:{https_port}"
    page.goto(broker.admin_url)
    log_in_and_send(page, broker.token)
    expect(column(page, "Clients", "Protocol")).to_have_text(["Native over TLS"])


class PrefixProxy(http.server.BaseHTTPRequestHandler):
    """Serves a broker under /ops/geminga, and replaces the Host header as nginx does by default."""

    def do_GET(self):
        path = self.path.removeprefix("/ops/geminga")
        if path == self.path:
            return self.send_error(404)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name: value for name, value in self.headers.items() if name != "Host"}
        upstream = http.client.HTTPConnection(self.server.upstream, timeout=30)
        upstream.request(self.command, path, body, headers)
        with upstream.getresponse() as answer:
            self.send_response(answer.status)
            for name, value in answer.getheaders():
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer.read())
        return upstream.close()

    do_POST = do_GET


def test_it_works_behind_a_path_prefix(page, stopped):
    broker = stopped.secure().start()
    broker.run("topics", "create", "t")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), PrefixProxy) as proxy:
        proxy.upstream = urlsplit(broker.admin_url).netloc
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            broker.admin_url = f"http://127.0.0.1:{proxy.server_port}/ops/geminga/"
            page.goto(broker.admin_url)
            log_in_and_send(page, broker.token)
        finally:
            proxy.shutdown()
