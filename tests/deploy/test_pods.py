"""Runs the rendered pods and Services, with the values and the commands of docs/kubernetes.md."""

import base64
import http.client
import re
import secrets
import socket
import ssl
import subprocess
from contextlib import closing

import confluent_kafka as ck
import pytest
from chart import PAGE, documented, helm_program, of_kind, render, selects
from clients import Login, read_with_kafka, send_with_kafka, try_amqp, try_kafka, try_pulsar
from pods import DOMAIN, NODE_ADDRESS, Kubernetes

import pages
from clusters import wait_for
from networks import Network

SERVICE = f"geminga.{DOMAIN}"
NAMES = [SERVICE, f"*.geminga-brokers.{DOMAIN}", "*.mq.example.com", "nodes.example.com"]
CONNECTING = pages.block(PAGE, "Connecting")
ADMIN_FUNCTION = CONNECTING[: CONNECTING.index("\n}\n") + 3]
SINGLE = {"brokers": 1}


@pytest.fixture(scope="module")
def network():
    """The process stays in this network, from which nothing can be installed."""
    helm_program()
    with closing(Network()) as made:
        yield made


@pytest.fixture
def kubernetes(tmp_path, binary, network):
    with closing(Kubernetes(tmp_path, binary, network)) as made:
        keys = re.findall(r"--from-literal=([\w-]+)=", pages.block(PAGE, "Kubernetes"))
        made.secrets["geminga"] = {key: secrets.token_hex(32) for key in keys}
        yield made


def certify(directory, name, *names):
    """Returns a Secret as cert-manager writes it. The first call makes the certificate authority."""

    def make(name, *options):
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"]
        files = ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
        command = ["openssl", "req", "-x509", *key, *files, *options]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)

    if not (directory / "ca.pem").exists():
        make("ca")
    alternatives = ",".join(f"DNS:{one}" for one in names or [name])
    extensions = [
        "-addext",
        "basicConstraints=CA:FALSE",
        "-addext",
        f"subjectAltName={alternatives}",
    ]
    make(name, "-CA", "ca.pem", "-CAkey", "ca.key", *extensions)
    files = {"tls.crt": f"{name}.pem", "tls.key": f"{name}.key", "ca.crt": "ca.pem"}
    return {key: (directory / file).read_text() for key, file in files.items()}


def admin(kubernetes, *commands):
    return kubernetes.shell(ADMIN_FUNCTION + "\n".join(f"admin {one}" for one in commands))


def install(kubernetes, *values):
    """Returns the login of the page's application. Each topic has a partition on every shard."""
    objects = render(*values)
    has_tls = any(one.get("tls", {}).get("secret") for one in values)
    if has_tls:
        kubernetes.secrets["geminga-tls"] = certify(kubernetes.directory, "broker", *NAMES)
    kubernetes.apply(objects)
    kubernetes.await_ready()
    for pod in kubernetes.pods:
        assert pod.listening_ports() == {one["containerPort"] for one in pod.container["ports"]}
    password = kubernetes.shell(f"{{ {CONNECTING} }} >&2; cat web.password").strip()
    admin(kubernetes, *(f"topics create {topic} --partitions 6" for topic in ("kafka", "pulsar")))
    return Login("web", password, str(kubernetes.directory / "ca.pem") if has_tls else None)


def ask(host, port, path, context=None, login=None, address=None):
    """Returns the status and the body. With an address, the host name is only for the certificate."""
    headers = {}
    if login:
        headers["Authorization"] = f"Basic {base64.b64encode(':'.join(login).encode()).decode()}"
    with closing(http.client.HTTPConnection(host, port)) as connection:
        plain = socket.create_connection((address or host, port), timeout=30)
        connection.sock = context.wrap_socket(plain, server_hostname=host) if context else plain
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def scrape(kubernetes):
    """Reads every target of the ServiceMonitor, in the way that the monitor says."""
    (monitor,) = of_kind(kubernetes.objects, "ServiceMonitor")
    (endpoint,), selector = monitor["spec"]["endpoints"], monitor["spec"]["selector"]["matchLabels"]
    services = of_kind(kubernetes.objects, "Service")
    (service,) = (one for one in services if selects(selector, one["metadata"]["labels"]))
    assert service["metadata"]["labels"][monitor["spec"]["jobLabel"]] == "geminga"
    (port,) = (one for one in service["spec"]["ports"] if one["name"] == endpoint["port"])

    def read(reference):
        return kubernetes.secrets[reference["name"]][reference["key"]]

    assert endpoint["scheme"] == "https"
    context = ssl.create_default_context(cadata=read(endpoint["tlsConfig"]["ca"]["secret"]))
    login = [read(endpoint["basicAuth"][part]) for part in ("username", "password")]
    name, path = endpoint["tlsConfig"]["serverName"], endpoint["path"]
    return [
        ask(name, pod.port(port["targetPort"]), path, context, login, pod.host.address)
        for pod in kubernetes.endpoints(service)
    ]


def await_replicas(kubernetes, brokers):
    def is_settled(status):
        return "with 3 replicas in sync" in status and status.count(" ready ") == brokers

    wait_for("the cluster to settle", lambda: admin(kubernetes, "cluster status"), is_settled)


def test_a_cluster_serves_inside_and_outside_with_tls(kubernetes):
    kubernetes.secrets["geminga"]["token-key"] = secrets.token_hex(32)
    kubernetes.secrets["geminga-clients"] = certify(kubernetes.directory, "admin")
    kubernetes.secrets["geminga-prometheus"] = {"username": "prometheus", "password": "scraper"}
    sections = ["TLS", "Other logins", "Outside access", "Monitoring", "Settings"]
    web = install(kubernetes, *map(documented, sections))
    assert admin(kubernetes, "cluster status").startswith("cluster eu-west ")
    assert kubernetes.pods[0].listening_ports().isdisjoint({6640, 6650, 9092, 5672, 8080})

    inside = {f"geminga-{n}.geminga-brokers.{DOMAIN}:9093" for n in range(3)}
    assert try_kafka(web, [f"{SERVICE}:9093"], "kafka") == inside
    try_pulsar(web, [f"{SERVICE}:6651"], "pulsar")
    try_amqp(web, SERVICE, 5671)

    context = ssl.create_default_context(cafile=web.ca)
    assert ask(SERVICE, 8443, "/admin/v2/tenants", context)[0] == 401
    context.load_cert_chain(kubernetes.directory / "admin.pem", kubernetes.directory / "admin.key")
    assert ask(SERVICE, 8443, "/admin/v2/tenants", context) == (200, '["public"]')
    create = "tokens create --secret-key /etc/geminga/secrets/token-key --subject admin"
    token = admin(kubernetes, create).strip()
    listing = f"kubectl exec -i geminga-0 -- geminga tenants list --token {token}"
    assert "public" in kubernetes.shell(listing)

    admin(kubernetes, "users create prometheus --password-file - <<< scraper")
    answers = wait_for(
        "the metrics", lambda: scrape(kubernetes), lambda got: all(s == 200 for s, _ in got)
    )
    assert ["\ngeminga_cluster_brokers" in body for _, body in answers] == [True] * 3

    admin(kubernetes, *(f"topics create {topic} --partitions 6" for topic in ("out-1", "out-2")))
    with kubernetes.from_outside():
        outside = {f"geminga-{n}.mq.example.com:9094" for n in range(3)}
        assert try_kafka(web, ["geminga-1.mq.example.com:9094"], "out-1") == outside
        try_pulsar(web, ["geminga-2.mq.example.com:6652"], "out-2")
        try_amqp(web, "geminga-0.mq.example.com", 5671)


@pytest.mark.long
@pytest.mark.parametrize(
    ("brokers", "security"),
    [(3, {"external": {"allowPlaintext": True}}), (1, documented("TLS"))],
    ids=["a cluster without TLS", "a single broker with TLS"],
)
def test_outside_clients_use_node_ports(kubernetes, brokers, security):
    web = install(kubernetes, documented("With node ports"), security, {"brokers": brokers})
    kubernetes.outside_names["nodes.example.com"] = NODE_ADDRESS
    with kubernetes.from_outside():
        outside = {f"nodes.example.com:{30090 + n}" for n in range(brokers)}
        assert try_kafka(web, ["nodes.example.com:30090"], "kafka") == outside
        try_pulsar(web, ["nodes.example.com:30650"], "pulsar")


@pytest.mark.long
def test_a_single_broker_keeps_plaintext_beside_tls_and_renews_its_certificate(kubernetes):
    web = install(kubernetes, SINGLE, documented("TLS"), {"tls": {"keepPlaintext": True}})
    try_kafka(web, [f"{SERVICE}:9093"], "kafka")
    try_pulsar(web, [f"{SERVICE}:6651"], "pulsar")
    try_amqp(Login(web.user, web.password), SERVICE, 5672)

    kubernetes.secrets["geminga-tls"] = renewed = certify(kubernetes.directory, "renewed", *NAMES)
    kubernetes.pods[0].write_volumes()
    served = lambda: ssl.get_server_certificate((SERVICE, 8443))
    wait_for("the renewed certificate", served, lambda found: found == renewed["tls.crt"])


@pytest.mark.long
def test_an_open_single_broker_needs_no_secret(kubernetes):
    kubernetes.secrets.clear()
    kubernetes.apply(render(SINGLE, {"auth": {"enabled": False}}))
    kubernetes.await_ready()
    assert ask(SERVICE, 8080, "/admin/v2/tenants") == (200, '["public"]')


@pytest.mark.long
def test_a_single_broker_grows_into_a_cluster_and_keeps_every_message(kubernetes):
    web = install(kubernetes, SINGLE)
    assert ask(SERVICE, 8080, "/admin/v2/tenants")[0] == 401
    try_pulsar(web, [f"{SERVICE}:6650"], "pulsar")
    try_amqp(web, SERVICE, 5672)
    settings, sent = web.kafka([f"{SERVICE}:9092"]), []
    producer = ck.Producer(settings | {"enable.idempotence": True})

    def send_and_read_everything():
        values = [f"order {len(sent) + number}".encode() for number in range(12)]
        send_with_kafka(producer, "kafka", values)
        sent.extend(values)
        assert sorted(read_with_kafka(settings, "kafka", len(sent))) == sorted(sent)

    send_and_read_everything()
    kubernetes.roll()
    send_and_read_everything()

    kubernetes.apply(render())
    kubernetes.pods[0].delete()
    kubernetes.pods[0].launch()
    kubernetes.await_ready()
    await_replicas(kubernetes, 3)
    send_and_read_everything()

    kubernetes.apply(render({"settings": {"retention_time": "30d"}}))
    kubernetes.roll()
    send_and_read_everything()

    kubernetes.apply(render({"settings": {"retention_time": "30d"}, "brokers": 4}))
    kubernetes.await_ready()
    await_replicas(kubernetes, 4)
    send_and_read_everything()

    (number,) = re.findall(r"(?m)^(\d+) +geminga-3\.", admin(kubernetes, "cluster status"))
    admin(kubernetes, f"cluster remove {number} --wait")
    wait_for("the removed broker to exit", kubernetes.pods[3].has_exited)
    await_replicas(kubernetes, 3)
    send_and_read_everything()
