"""What a cluster stands on: one etcd, and SeaweedFS as its object store. Both listen on loopback only."""

import hashlib
import hmac
import http.client
import json
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode
from xml.etree import ElementTree

from brokers import HOST, TESTS, BrokerError, Server, free_ports

HOME = TESTS.parent / "target" / "ci" / "cluster"
PACKAGES = TESTS / "suites" / "services.txt"
ACCESS_KEY, SECRET_KEY, REGION = "geminga", "loopback-only", "us-east-1"
TIMEOUT_S = 30


class HttpError(OSError):
    """An answer that is not a success."""

    def __init__(self, what: str, status: int, body: bytes) -> None:
        super().__init__(f"{what} gave {status}: {body[:400].decode(errors='replace')}")
        self.status = status


def connect(port: int, host: str = HOST) -> http.client.HTTPConnection:
    return http.client.HTTPConnection(host, port, timeout=TIMEOUT_S)


def ask(
    to: int | http.client.HTTPConnection,
    method: str,
    path: str,
    body: bytes | None = None,
    headers: dict[str, str] | None = None,
) -> bytes:
    """Asks a port, or uses a connection that stays open. Every failure is an OSError."""
    with ExitStack() as stack:
        connection = stack.enter_context(closing(connect(to))) if isinstance(to, int) else to
        try:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            answer = response.read()
        except http.client.HTTPException as error:
            raise OSError(f"{method} {path} failed: {error!r}") from error
    if response.status >= 300:
        raise HttpError(f"{method} {path}", response.status, answer)
    return answer


def find(name: str) -> str | None:
    return shutil.which(name) or shutil.which(name, path=HOME / "bin")


def install() -> None:
    """Installs etcd and SeaweedFS under target, unless they are there or on the PATH."""
    if find("etcd") and find("weed"):
        return
    if not shutil.which("micromamba"):
        raise BrokerError("install micromamba, or put etcd and SeaweedFS's weed on the PATH")
    create = ["micromamba", "create", "--yes", "--quiet", f"--prefix={HOME}", f"--file={PACKAGES}"]
    if subprocess.call([*create, "--override-channels", "--channel=conda-forge"]) != 0:
        raise BrokerError("micromamba could not install etcd and SeaweedFS")


def isolated(cpus: list[int] | None, *variables: str) -> list[str]:
    """The start of a command that inherits no credentials, endpoints or proxies from the caller."""
    pin = ["taskset", "--cpu-list", ",".join(map(str, cpus))] if cpus else []
    return [*pin, "env", "-i", *variables]


class Service(Server):
    program: str
    restart_signal = signal.SIGKILL
    start_timeout_s = 60

    def __init__(self, directory: Path, cpus: list[int] | None) -> None:
        (directory / "data").mkdir(parents=True)
        super().__init__(directory)
        if not (path := find(self.program)):
            raise BrokerError(f"{self.program} is not on the PATH; {PACKAGES} names its package")
        self.prefix = [*isolated(cpus, f"HOME={directory}"), os.path.abspath(path)]


class Etcd(Service):
    kind = program = "etcd"

    def __init__(self, directory: Path, cpus: list[int] | None = None) -> None:
        super().__init__(directory, cpus)
        self.port, self.peer_port = free_ports(2)
        # Both may be changed before the first start.
        self.members, self.flags = [self], list[str]()

    def command(self) -> list[str]:
        client, peer = f"http://{HOST}:{self.port}", f"http://{HOST}:{self.peer_port}"
        members = ",".join(f"{one.port}=http://{HOST}:{one.peer_port}" for one in self.members)
        return [
            *self.prefix,
            *(f"--name={self.port}", "--data-dir=data", "--logger=zap"),
            *(f"--initial-cluster={members}", *self.flags),
            *(f"--listen-client-urls={client}", f"--advertise-client-urls={client}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
        ]

    def serves(self) -> bool:
        try:
            return b'"true"' in ask(self.port, "GET", "/health")
        except OSError:
            return False

    def call(self, path: str, body: object, over: http.client.HTTPConnection | None = None) -> Any:
        """Through the JSON gateway, where keys and values are in base64."""
        return json.loads(ask(over or self.port, "POST", f"/v3/{path}", json.dumps(body).encode()))


class Store(Service):
    kind, program = "seaweedfs", "weed"

    def __init__(self, directory: Path, cpus: list[int] | None = None) -> None:
        super().__init__(directory, cpus)
        self.metrics_port, *ports = free_ports(9)
        parts = ["master", "volume", "filer", "s3"]
        self.ports = dict(zip(parts, ports[:4], strict=True))
        self.grpc_ports = dict(zip(parts, ports[4:], strict=True))
        self.port = self.ports["s3"]
        keys = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        user = {"name": "geminga", "credentials": keys, "actions": ["Admin"]}
        (directory / "s3.json").write_text(json.dumps({"identities": [user]}))

    def command(self) -> list[str]:
        return [
            *self.prefix,
            *("-logtostderr=true", "server", "-dir=data", f"-ip={HOST}", f"-ip.bind={HOST}"),
            *("-master.telemetry=false", f"-metricsPort={self.metrics_port}"),
            # A lone master has nobody to wait for.
            *("-master.raftHashicorp", "-master.electionTimeout=500ms"),
            # Each bucket takes seven volumes, which start empty.
            *("-volume.max=1000", "-master.volumeSizeLimitMB=1024"),
            *("-filer", "-filer.localSocket=filer.sock"),
            *("-s3", "-s3.config=s3.json", "-s3.localSocket=s3.sock", "-s3.port.iceberg=0"),
            *(f"-{part}.port={port}" for part, port in self.ports.items()),
            *(f"-{part}.port.grpc={port}" for part, port in self.grpc_ports.items()),
        ]

    def serves(self) -> bool:
        """Once it has a volume, the master holds writes back until 15 s after its election."""
        try:
            self.call("GET", "/")
            return all(
                b'"fid"' in ask(self.ports["master"], "GET", "/dir/assign") for _ in range(2)
            )
        except OSError:
            return False

    def stop(self, how: signal.Signals) -> int | None:
        status = super().stop(how)
        # No flag moves these.
        for part, port in self.grpc_ports.items():
            Path(f"/tmp/seaweedfs-{part}-grpc-{port}.sock").unlink(missing_ok=True)
        return status

    def call(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        query: dict[str, str] | None = None,
        over: http.client.HTTPConnection | None = None,
    ) -> bytes:
        """An S3 request, signed with Signature Version 4."""
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        scope = [now[:8], REGION, "s3", "aws4_request"]
        terms = urlencode(sorted((query or {}).items()), quote_via=quote)
        headers = {
            "host": f"{HOST}:{self.port}",
            "x-amz-content-sha256": "UNSIGNED-PAYLOAD",
            "x-amz-date": now,
        }
        names, lines = ";".join(headers), [f"{name}:{text}" for name, text in headers.items()]
        request = "\n".join([method, path, terms, *lines, "", names, "UNSIGNED-PAYLOAD"])
        digest = hashlib.sha256(request.encode()).hexdigest()
        signature = f"AWS4{SECRET_KEY}".encode()
        for part in [*scope, "\n".join(["AWS4-HMAC-SHA256", now, "/".join(scope), digest])]:
            signature = hmac.digest(signature, part.encode(), "sha256")
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={'/'.join([ACCESS_KEY, *scope])}, "
            f"SignedHeaders={names}, Signature={signature.hex()}"
        )
        return ask(over or self.port, method, f"{path}?{terms}".rstrip("?"), body, headers)

    def create_bucket(self, bucket: str) -> None:
        """The first write finds it its volumes, so no broker waits for that."""
        self.call("PUT", f"/{bucket}")
        self.call("PUT", f"/{bucket}/first", b"x" * 4096)
        self.call("DELETE", f"/{bucket}/first")

    def objects(self, bucket: str) -> dict[str, int]:
        """The size of each, by its key."""
        sizes, query = dict[str, int](), {"list-type": "2"}
        while True:
            page = ElementTree.fromstring(self.call("GET", f"/{bucket}", query=query))
            for one in page.iterfind("{*}Contents"):
                sizes[one.findtext("{*}Key", "")] = int(one.findtext("{*}Size", ""))
            if page.findtext("{*}IsTruncated") != "true":
                return sizes
            query["continuation-token"] = page.findtext("{*}NextContinuationToken", "")

    def requests(self, bucket: str, kind: str = "") -> int:
        """How many it has answered for a bucket, in all or of a kind such as GET."""
        text = ask(self.metrics_port, "GET", "/metrics").decode()
        pattern = rf'SeaweedFS_s3_request_total{{bucket="{bucket}",.*type="{kind}.*}} (\S+)'
        return round(sum(map(float, re.findall(pattern, text))))


def store_variables(port: int) -> list[str]:
    """With an endpoint and keys given, a broker looks for neither anywhere else."""
    return [
        f"AWS_ENDPOINT_URL=http://{HOST}:{port}",
        f"AWS_ACCESS_KEY_ID={ACCESS_KEY}",
        f"AWS_SECRET_ACCESS_KEY={SECRET_KEY}",
        f"AWS_REGION={REGION}",
        "AWS_ALLOW_HTTP=true",
    ]


def discard(server: Server) -> None:
    """Kills it and removes its data. Its log stays."""
    server.stop(signal.SIGKILL)
    if (server.directory / "data").exists():
        shutil.rmtree(server.directory / "data")


def start(server: Server) -> None:
    """A failure comes with the end of the log."""
    try:
        server.start()
    except BrokerError as error:
        raise BrokerError(f"{error}:\n{server.log_tail(20)}") from None


@contextmanager
def running(directory: Path, cpus: list[int] | None = None) -> Iterator[tuple[Etcd, Store]]:
    etcd, store = Etcd(directory / "etcd", cpus), Store(directory / "seaweedfs", cpus)
    with ExitStack() as stack:
        for service in (etcd, store):
            stack.callback(discard, service)
            start(service)
        yield etcd, store
