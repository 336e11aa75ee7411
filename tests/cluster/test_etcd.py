"""A cluster on an etcd that has a hung member, an alarm, other users, logins, or revisions that start again."""

import base64
import json
import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from harness import numbered, stored

import services
from brokers import HOST, BrokerError, free_ports
from clusters import Node, wait_for
from services import Etcd, HttpError

TOPIC = "public/default/t"
LEASE_S = 5
PASSWORD = "open: sesame"


def encoded(text):
    return base64.b64encode(text.encode()).decode()


def keys_of(etcd):
    every = {"key": encoded("/geminga/"), "range_end": encoded("/geminga0")}
    return etcd.call("kv/range", every)["kvs"]


def head_of(etcd):
    (found,) = etcd.call("kv/range", {"key": encoded("/geminga/standalone/heads/0")})["kvs"]
    return json.loads(base64.b64decode(found["value"]))


class TlsEtcd(Etcd):
    """Brokers use its TLS port. Its plain port is for the test's own calls."""

    def __init__(self, directory):
        super().__init__(directory)
        self.tls_url = f"https://{HOST}:{free_ports(1)[0]}"

    def command(self):
        return [
            f"{word},{self.tls_url}" if word.startswith("--listen-client-urls") else word
            for word in super().command()
        ]


def require_login(etcd):
    """Adds the user `broker`, who may use only the cluster's keys, and enables authentication."""
    prefix = {"key": encoded("/geminga/standalone/"), "range_end": encoded("/geminga/standalone0")}
    for name, password in [("root", "root"), ("broker", PASSWORD)]:
        etcd.call("auth/user/add", {"name": name, "password": password})
        etcd.call("auth/role/add", {"name": name})
        etcd.call("auth/user/grant", {"user": name, "role": name})
    etcd.call("auth/role/grant", {"name": "broker", "perm": prefix | {"permType": "READWRITE"}})
    etcd.call("auth/enable", {})


def call_as_root(etcd, path, body):
    token = etcd.call("auth/authenticate", {"name": "root", "password": "root"})["token"]
    text, headers = json.dumps(body).encode(), {"Authorization": token}
    return json.loads(services.ask(etcd.port, "POST", f"/v3/{path}", text, headers))


def logins(etcd):
    page = services.ask(etcd.port, "GET", "/metrics").decode()
    return int(re.search(r'grpc_server_started_total{grpc_method="Authenticate".* (\d+)', page)[1])


@pytest.fixture
def login(tmp_path):
    """The flags that log in as `broker`."""
    (tmp_path / "password").write_text(f"{PASSWORD}\n")
    return ["--etcd-user=broker", f"--etcd-password-file={tmp_path / 'password'}"]


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    """A directory with an authority, and the certificates that it has signed."""
    directory = tmp_path_factory.mktemp("pki")
    leaf = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    leaf += ["-addext", f"subjectAltName=IP:{HOST}"]
    subjects = {"ca": "/CN=ca", "etcd": "/CN=root", "named": "/CN=broker", "unnamed": "/O=brokers"}
    for name, subject in (subjects | {"other-ca": "/CN=other"}).items():
        words = ["openssl", "req", "-x509", "-nodes", "-subj", subject, "-newkey", "ec"]
        words += ["-pkeyopt", "ec_paramgen_curve:P-256", "-keyout", f"{name}.key"]
        words += ["-out", f"{name}.pem", *([] if name.endswith("ca") else leaf)]
        subprocess.run(words, cwd=directory, capture_output=True, check=True)
    for name, form in [("jwt.key", "-outform=PEM"), ("jwt.pub", "-pubout")]:
        words = ["openssl", "ec", "-in", "etcd.key", form, "-out", name]
        subprocess.run(words, cwd=directory, capture_output=True, check=True)
    return directory


def tls_flags(pki, name):
    return [
        f"--etcd-ca={pki}/ca.pem",
        f"--etcd-cert={pki}/{name}.pem",
        f"--etcd-key={pki}/{name}.key",
    ]


@pytest.fixture
def tls_etcd(new_etcd, pki):
    flags = [f"--cert-file={pki}/etcd.pem", f"--key-file={pki}/etcd.key"]
    flags += [f"--trusted-ca-file={pki}/ca.pem", "--client-cert-auth"]
    return new_etcd("etcd", flags=flags, kind=TlsEtcd)


@pytest.fixture
def stack():
    with ExitStack() as opened:
        yield opened


@pytest.fixture
def new_etcd(tmp_path, stack):
    """Starts the members of an etcd that no other test uses."""

    def start(name, count=1, flags=(), kind=Etcd):
        members = [kind(tmp_path / f"{name}-{number}") for number in range(count)]
        for member in members:
            member.members, member.flags = members, list(flags)
            stack.callback(services.discard, member)
        with ThreadPoolExecutor() as pool:
            list(pool.map(services.start, members))
        return members

    return start


@pytest.fixture(scope="module")
def bucket(store):
    store.create_bucket("etcd")
    return "etcd"


@pytest.fixture
def new_node(tmp_path, binary, store, bucket, stack):
    def start(name, members, *flags):
        endpoints = ",".join(getattr(one, "tls_url", f"{HOST}:{one.port}") for one in members)
        flags = [f"--etcd={endpoints}", f"--object-store=s3://{bucket}/{tmp_path.name}", *flags]
        node = Node(tmp_path / name, binary, ["--shards=1", "--memory=256M", *flags], store.port)
        stack.callback(services.discard, node)
        services.start(node)
        return node

    return start


@pytest.fixture(scope="module", autouse=True)
def by_compaction(home, binary, store, bucket):
    """An etcd for each value of `compact_etcd`. Their brokers start first, since they compact only after 30 s."""
    etcds = {value: Etcd(home / f"compact-{value}") for value in ("false", "true")}
    with ExitStack() as stack:
        for value, etcd in etcds.items():
            flags = [f"--etcd={HOST}:{etcd.port}", f"--object-store=s3://{bucket}/{value}"]
            flags += ["--shards=1", "--memory=256M", f"--compact-etcd={value}"]
            for server in (etcd, Node(etcd.directory / "broker", binary, flags, store.port)):
                stack.callback(services.discard, server)
                services.start(server)
        yield etcds


def test_a_broker_keeps_its_shard_and_works_while_any_one_member_hangs(new_etcd, new_node):
    members = new_etcd("etcd", 3)
    node, lines = new_node("broker", members), []

    def is_leader(member):
        status = member.call("maintenance/status", {})
        return status.get("leader") == status["header"]["member_id"]

    # A leader that wakes may end leases that it has not seen renewed, so it is the last to hang.
    for role in (False, True):
        hung = next(member for member in members if is_leader(member) == role)
        os.kill(hung.pid, signal.SIGSTOP)
        ends_at = time.monotonic() + LEASE_S + 1
        while time.monotonic() < ends_at:
            node.admin(f"persistent/public/default/made-{len(lines)}", "PUT")
            lines.append(str(len(lines)))
            node.run("produce", TOPIC, lines=lines[-1:])
        assert "giving up" not in node.log.read_text() and stored(node, TOPIC) == lines
        os.kill(hung.pid, signal.SIGCONT)


def test_epochs_keep_rising_in_a_mirror_whose_revisions_start_again(new_etcd, new_node):
    (source,), lines = new_etcd("source"), numbered("first", 3)
    for _ in range(100):
        source.call("kv/put", {"key": encoded("/filler")})
    node = new_node("first", [source])
    node.run("produce", TOPIC, lines=lines)
    node.stop(signal.SIGKILL)

    # As `etcdctl make-mirror` does, this copies the keys of the broker too, and not its lease.
    (mirror,), epochs = new_etcd("mirror"), [head_of(source)["epoch"]]
    for one in keys_of(source):
        mirror.call("kv/put", {"key": one["key"], "value": one.get("value", "")})
    node = new_node("second", [mirror])
    for name in ("second", "third"):
        lines += numbered(name, 3)
        node.run("produce", TOPIC, lines=lines[-3:])
        epochs.append(head_of(mirror)["epoch"])
        node.restart()
    assert epochs == sorted(set(epochs)) and stored(node, TOPIC) == lines


def test_a_broker_is_not_ready_while_etcd_has_an_alarm(new_etcd, new_node):
    (etcd,) = members = new_etcd("etcd")
    node = new_node("broker", members)

    def readiness():
        try:
            return services.ask(node.http_port, "GET", "/admin/v2/brokers/ready").decode()
        except HttpError as error:
            return str(error)

    member = etcd.call("maintenance/status", {})["header"]["member_id"]
    alarm = {"memberID": member, "alarm": "NOSPACE"}
    assert readiness() == "ok"
    etcd.call("maintenance/alarm", alarm | {"action": "ACTIVATE"})
    wait_for("the alarm", readiness, lambda said: "503" in said and "NOSPACE" in said)
    assert node.metric("etcd_alarm") == 1
    etcd.call("maintenance/alarm", alarm | {"action": "DEACTIVATE"})
    wait_for("readiness", readiness, lambda said: said == "ok")
    node.run("produce", TOPIC, lines=["after"])


def test_an_etcd_without_its_gateway_is_told_which_setting_it_lacks(tmp_path, new_node, stack):
    etcd = Etcd(tmp_path / "etcd")
    etcd.flags = ["--enable-grpc-gateway=false"]
    stack.callback(services.discard, etcd)
    services.start(etcd)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Node, "serves", lambda node: "enable-grpc-gateway" in node.log.read_text())
        assert "is serving" not in new_node("broker", [etcd]).log.read_text()


def test_history_is_compacted_unless_etcd_compacts_itself(by_compaction):
    def compactions(etcd):
        page = services.ask(etcd.port, "GET", "/metrics").decode()
        return int(re.search(r'grpc_server_started_total{grpc_method="Compact".* (\d+)', page)[1])

    wait_for("a compaction", lambda: compactions(by_compaction["true"]))
    assert compactions(by_compaction["false"]) == 0


@pytest.mark.parametrize("tokens", ["simple", "jwt"])
def test_a_login_is_renewed_when_its_token_is_no_longer_valid(
    new_etcd, new_node, login, pki, tmp_path, monkeypatch, tokens
):
    monkeypatch.setenv("GEMINGA_LOG_LEVEL", "debug")
    jwt = f"--auth-token=jwt,pub-key={pki}/jwt.pub,priv-key={pki}/jwt.key,sign-method=ES256"
    flags = ["--bcrypt-cost=4", *([f"{jwt},ttl=2s"] if tokens == "jwt" else [])]
    (etcd,) = members = new_etcd("etcd", flags=flags)
    require_login(etcd)
    node, lines = new_node("broker", members, *login), []

    def work():
        lines.append(str(len(lines)))
        node.admin(f"persistent/public/default/made-{len(lines)}", "PUT")
        node.run("produce", TOPIC, lines=lines[-1:])

    work()
    while tokens == "jwt" and logins(etcd) < 3:
        work()
        assert len(lines) < 1000

    # A new password invalidates the tokens, and the broker reads it without a restart.
    (tmp_path / "password").write_text("rotated-secret")
    call_as_root(etcd, "auth/user/changepw", {"name": "broker", "password": "rotated-secret"})
    before = logins(etcd)
    wait_for("a login with the new password", lambda: logins(etcd) > before)
    wait_for("the catalog", lambda: node.run("topics", "create", "rotated"))
    work()
    assert "giving up" not in node.log.read_text()

    etcd.restart()
    wait_for("the catalog", lambda: node.run("topics", "create", "restarted"))
    work()
    assert stored(node, TOPIC) == lines
    assert not re.search(f"{PASSWORD}|rotated-secret|eyJ|Authorization", node.log.read_text())


def test_a_broker_logs_in_once_at_each_member_and_outlives_any_one(new_etcd, new_node, login):
    members = new_etcd("etcd", 3)
    require_login(members[0])
    node = new_node("broker", members, *login)
    wait_for("a login at each member", lambda: all(map(logins, members)))
    node.run("produce", TOPIC, lines=numbered("line", 3))
    time.sleep(2)
    assert [logins(member) for member in members] == [1, 1, 1]
    for member in members:
        member.stop(signal.SIGKILL)
        node.run("produce", TOPIC, lines=[str(member.port)])
        member.start()
    assert stored(node, TOPIC) == numbered("line", 3) + [str(one.port) for one in members]


def test_a_refused_login_stops_the_start_and_says_why(new_etcd, new_node, login, tmp_path):
    (etcd,) = members = new_etcd("etcd")

    def refusal(name, *flags):
        with pytest.raises(BrokerError) as raised:
            new_node(name, members, *flags)
        assert "trying for" not in str(raised.value) and "sesame" not in str(raised.value)
        return str(raised.value)

    assert "has authentication disabled" in refusal("needless", *login)
    require_login(etcd)
    assert "requires a login; give --etcd-user" in refusal("anonymous")
    assert "readwrite /geminga/other/" in refusal("stranger", *login, "--cluster-name=other")
    (tmp_path / "password").write_text("wrong sesame")
    assert "refuses the password of user broker" in refusal("wrong", *login)


def test_a_client_certificate_admits_a_broker_and_names_no_user(tls_etcd, new_node, pki, login):
    node = new_node("first", tls_etcd, *tls_flags(pki, "named"))
    node.run("produce", TOPIC, lines=["by certificate"])
    node.stop(signal.SIGTERM)

    # Both the broker's certificate and etcd's own have the name of a user, and neither counts.
    require_login(tls_etcd[0])
    with pytest.raises(BrokerError, match="use a certificate without a CN"):
        new_node("named", tls_etcd, *tls_flags(pki, "named"), *login)
    with pytest.raises(BrokerError, match="requires a login"):
        new_node("unnamed", tls_etcd, *tls_flags(pki, "unnamed"))
    node = new_node("both", tls_etcd, *tls_flags(pki, "unnamed"), *login)
    assert stored(node, TOPIC) == ["by certificate"]


@pytest.mark.parametrize(("ca", "says"), [("ca", "give --etcd-cert"), ("other-ca", "--etcd-ca")])
def test_a_failed_handshake_names_the_setting(tls_etcd, new_node, pki, ca, says):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Node, "serves", lambda node: "trying for" in node.log.read_text())
        assert says in new_node("broker", tls_etcd, f"--etcd-ca={pki}/{ca}.pem").log.read_text()


def test_login_settings_are_shown_or_refused(binary, pki, login):
    def config(action, *flags):
        words = [binary, "config", action, *flags]
        return subprocess.run(words, env={}, capture_output=True, text=True, check=False)

    plain, tls = (
        [f"--etcd={one}://{HOST}:1", "--object-store=s3://b"] for one in ("http", "https")
    )
    ca, cert, key = tls_flags(pki, "unnamed")
    shown = config("show", *tls, *login, ca, cert, key).stdout
    for flag in [*login, ca, cert, key]:
        name, value = flag.removeprefix("--").split("=")
        assert f'{name.replace("-", "_")} = "{value}"' in shown
    assert PASSWORD not in shown and config("check", *tls, *login, ca, cert, key).returncode == 0
    for flags, says in [
        (login, "needs etcd"),
        ([*plain, login[0]], "needs etcd_password_file"),
        ([*plain, login[1]], "needs etcd_user"),
        ([*plain, "--etcd-user=broker:sesame", login[1]], "has no colon"),
        ([*plain, login[0], "--etcd-password-file=sesame"], "cannot read the file"),
        ([*plain, login[0], "--etcd-password-file=/dev/null"], "must hold the password"),
        ([*plain, ca], "https://"),
        ([*tls, cert], "needs etcd_key"),
        ([*tls, key], "needs etcd_cert"),
        ([*tls, f"--etcd-ca={pki}/ca.key"], "holds no certificate"),
        ([*tls, ca, cert, f"--etcd-key={pki}/ca.pem"], "unencrypted private key"),
        ([*tls, ca, cert, f"--etcd-key={pki}/named.key"], "the key of etcd_cert"),
    ]:
        ended = config("check", *flags)
        assert ended.returncode == 2 and says in ended.stderr and "sesame" not in ended.stderr
