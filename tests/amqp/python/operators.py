"""What an operator does beside the AMQP clients: Geminga's commands and its admin port."""

import json
import os
import ssl
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

from harness import DEADLINE_S

SECURE_DIR = Path(os.environ["SECURE_DIR"])


def attempt(*words, stdin=b"", **variables):
    """Runs a command that may fail."""
    # Either address is enough, and the admin port's can be replaced with the secured broker's.
    inherited = {name: value for name, value in os.environ.items() if name != "GEMINGA_URL"}
    return subprocess.run(
        [os.environ["GEMINGA"], *words],
        input=stdin,
        env=inherited | variables,
        capture_output=True,
        timeout=3 * DEADLINE_S,
        check=False,
    )


def geminga(*words, **options):
    done = attempt(*words, **options)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def token_for(role, *flags):
    key = f"--secret-key={SECURE_DIR}/secret"
    return geminga("tokens", "create", key, f"--subject={role}", *flags).strip()


def secure_variables(role):
    """The variables that aim a command at the secured broker."""
    return {
        "GEMINGA_ADMIN_URL": os.environ["SECURE_ADMIN_URL"],
        "GEMINGA_TLS_CA": str(SECURE_DIR / "ca.pem"),
        "GEMINGA_TOKEN": f"file:{SECURE_DIR}/{role}.token",
    }


def as_admin(*words):
    return geminga(*words, **secure_variables("admin"))


def request(url, body=None, method=None, **headers):
    """Returns the status and the body. With a body, the default method is POST."""
    context = ssl.create_default_context(cafile=SECURE_DIR / "ca.pem")
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    data = None if body is None else json.dumps(body).encode()
    headers = {"Content-Type": "application/json"} | headers
    asked = urllib.request.Request(url, data, headers, method=method)
    try:
        response = urllib.request.build_opener(*handlers).open(asked, timeout=DEADLINE_S)
    except urllib.error.HTTPError as refusal:
        response = refusal
    with response:
        return response.status, response.read()
