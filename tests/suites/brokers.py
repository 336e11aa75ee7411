"""Starts, restarts and stops the broker under test: Geminga, or a peer to compare it with.

Everything listens on loopback or in a private network, and all data lives in a directory that the caller owns.
"""

import functools
import http.client
import os
import random
import shlex
import signal
import socket
import string
import subprocess
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle, islice
from pathlib import Path

HOST = "127.0.0.1"
TESTS = Path(__file__).resolve().parent.parent
PEER = TESTS / "pulsar" / "peer"
START_TIMEOUT_S = 240
STOP_TIMEOUT_S = 90
# However few CPUs there are, so that a topic's partitions are on several cores.
SHARDS = 4

# A run is too short for the optimising compiler to repay the CPU that it takes.
JAVA = [
    "java",
    "-Xmx768m",
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-Djava.net.preferIPv4Stack=true",
]
JVM_OPENS = [
    "java.base/java.io",
    "java.base/java.nio",
    "java.base/java.util.zip",
    "java.base/jdk.internal.misc",
    "java.base/jdk.internal.platform",
    "java.base/sun.net",
    "java.management/sun.management",
    "jdk.management/com.sun.management.internal",
]


class BrokerError(Exception):
    """The broker did not start, or ended without being told to."""


# Every port that has been given to a broker, which may not be listening yet.
TAKEN: set[int] = set()


def free_ports(count: int) -> list[int]:
    """Picks ports below the ephemeral range, so that no client takes one during a restart."""
    ports: list[int] = []
    for port in (one for one in random.sample(range(12_000, 32_000), 200) if one not in TAKEN):
        with socket.socket() as probe:
            try:
                probe.bind((HOST, port))
            except OSError:
                continue
        ports.append(port)
        TAKEN.add(port)
        if len(ports) == count:
            return ports
    raise BrokerError("found no free ports on loopback")


def write_script(path: Path, command: Sequence[str]) -> None:
    """Writes a program that runs a command, followed by the program's own arguments."""
    path.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    path.chmod(0o755)


@functools.cache
def has_amqp(binary: Path) -> bool:
    """tests/fixtures/make.py runs older releases, which would refuse the AMQP flags."""
    usage = subprocess.run([binary, "serve", "--help"], check=True, capture_output=True)
    return b"--amqp-port" in usage.stdout


class Server(ABC):
    """One process at a time, always on the same ports and data."""

    kind: str
    restart_signal: signal.Signals
    start_timeout_s = START_TIMEOUT_S

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.log = directory / f"{self.kind}.log"
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.RLock()

    @abstractmethod
    def command(self) -> list[str]:
        """The command line that runs it in the foreground."""

    @abstractmethod
    def serves(self) -> bool:
        """Whether it is ready for clients."""

    @property
    def pid(self) -> int | None:
        """From its start until it is told to stop."""
        return self._process.pid if self._process else None

    def start(self) -> None:
        with self._lock:
            self.launch()
            self.await_serving()

    def launch(self) -> None:
        """Starts the process, and does not wait for it to serve."""
        with self._lock, self.log.open("ab") as log:
            # In its own session, Ctrl-C reaches only the runner, which then stops it.
            self._process = subprocess.Popen(
                self.command(),
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def has_exited(self) -> bool:
        """Whether it has ended by itself. `stop` then returns the status."""
        return self._process is not None and self._process.poll() is not None

    def await_serving(self) -> None:
        with self._lock:
            deadline = time.monotonic() + self.start_timeout_s
            while not self.serves():
                self.check_alive()
                if time.monotonic() > deadline:
                    raise BrokerError(f"{self.kind} was not ready after {self.start_timeout_s} s")
                time.sleep(0.05)

    def stop(self, how: signal.Signals) -> int | None:
        """Returns its exit status, if it was started."""
        with self._lock:
            if self._process is None:
                return None
            self._process.send_signal(how)
            try:
                self._process.wait(STOP_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()
            status, self._process = self._process.returncode, None
            return status

    def restart(self) -> None:
        with self._lock:
            # A restart must not hide a crash that came before it.
            self.check_alive()
            self.stop(self.restart_signal)
            self.start()

    def check_alive(self) -> None:
        with self._lock:
            if self._process is None:
                raise BrokerError(f"{self.kind} is not running")
            if (status := self._process.poll()) is not None:
                raise BrokerError(f"{self.kind} died with status {status}")

    def log_tail(self, lines: int = 60) -> str:
        text = self.log.read_text(errors="replace") if self.log.exists() else ""
        return "\n".join(text.splitlines()[-lines:])


class Broker(Server):
    host = HOST

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        # The last is Geminga's native one, or that of Pulsar's bookie, Kafka's controller or Erlang's distribution.
        self.pulsar_port, self.kafka_port, self.http_port, self.own_port = free_ports(4)
        (self.amqp_port,) = free_ports(1)

    def variables(self) -> dict[str, str]:
        """What a suite needs in its environment."""
        return {
            "BROKER_KIND": self.kind,
            "AMQP_URL": f"amqp://guest:guest@{self.host}:{self.amqp_port}/%2F",
            "AMQP_MANAGEMENT_URL": f"http://{self.host}:{self.http_port}",
            "KAFKA_BOOTSTRAP": f"{self.host}:{self.kafka_port}",
            "PULSAR_URL": f"pulsar://{self.host}:{self.pulsar_port}",
            "PULSAR_ADMIN_URL": f"http://{self.host}:{self.http_port}",
        }

    def get(self, path: str) -> bytes | None:
        """The body of a 200 answer from the admin port, or None."""
        connection = http.client.HTTPConnection(self.host, self.http_port, timeout=10)
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.read() if response.status == 200 else None
        except (OSError, http.client.HTTPException):
            return None
        finally:
            connection.close()


class Geminga(Broker):
    kind = "geminga"
    restart_signal = signal.SIGKILL

    def __init__(self, directory: Path, binary: Path) -> None:
        super().__init__(directory)
        self.binary = binary

    def amqp_flags(self) -> list[str]:
        return [f"--amqp-port={self.amqp_port}"] if has_amqp(self.binary) else []

    def command(self) -> list[str]:
        cpus = islice(cycle(sorted(os.sched_getaffinity(0))), SHARDS)
        return [
            str(self.binary),
            "serve",
            *("--data-dir", str(self.directory / "data")),
            *("--cores", ",".join(map(str, cpus))),
            *("--port", str(self.own_port)),
            *("--pulsar-port", str(self.pulsar_port)),
            *("--kafka-port", str(self.kafka_port)),
            *self.amqp_flags(),
            *("--http-port", str(self.http_port)),
            *("--segment-size", "8M"),
        ]

    def serves(self) -> bool:
        return self.get("/admin/v2/brokers/health") is not None

    def variables(self) -> dict[str, str]:
        return super().variables() | {
            "GEMINGA": str(self.binary),
            "GEMINGA_URL": f"geminga://{self.host}:{self.own_port}",
            "GEMINGA_ADMIN_URL": f"http://{self.host}:{self.http_port}",
        }


class Pulsar(Broker):
    kind = "pulsar"
    restart_signal = signal.SIGTERM

    def __init__(self, directory: Path, jars: Path) -> None:
        super().__init__(directory)
        self.jars = jars
        self.config = directory / "standalone.conf"
        self.config.write_text(
            (PEER / "standalone.conf").read_text()
            + f"brokerServicePort={self.pulsar_port}\nwebServicePort={self.http_port}\n"
        )

    def command(self) -> list[str]:
        return [
            *JAVA,
            "-XX:MaxDirectMemorySize=768m",
            f"-Djava.io.tmpdir={self.directory}",
            f"-Dlog4j2.configurationFile={PEER / 'log4j2.properties'}",
            *(f"--add-opens={package}=ALL-UNNAMED" for package in JVM_OPENS),
            *("-cp", str(self.jars / "*")),
            "org.apache.pulsar.PulsarStandaloneStarter",
            *("--config", str(self.config)),
            *("--bookkeeper-port", str(self.own_port)),
            "--no-functions-worker",
            "--no-stream-storage",
        ]

    def serves(self) -> bool:
        # The health check writes and reads a message, but passes before the namespace is made.
        namespaces = self.get("/admin/v2/namespaces/public") or b""
        return b"public/default" in namespaces and self.get("/admin/v2/brokers/health") is not None


class Kafka(Broker):
    kind = "kafka"
    restart_signal = signal.SIGKILL

    def __init__(self, directory: Path, jars: Path, overrides: str = "") -> None:
        """The overrides are more lines for server.properties, and may use the same $ names."""
        super().__init__(directory)
        self.java = [*JAVA, "-Dorg.slf4j.simpleLogger.defaultLogLevel=info", "-cp", str(jars / "*")]
        self.config = directory / "server.properties"
        settings = string.Template((TESTS / "kafka" / "server.properties").read_text() + overrides)
        self.config.write_text(
            settings.substitute(
                port=self.kafka_port, controller=self.own_port, data=directory / "logs"
            )
        )
        storage = [
            "kafka.tools.StorageTool",
            "format",
            "-t",
            "A" * 21 + "Q",
            "-c",
            str(self.config),
        ]
        subprocess.run([*self.java, *storage], check=True, capture_output=True)
        self.starts = 0

    def command(self) -> list[str]:
        self.starts += 1
        return [*self.java, "kafka.Kafka", str(self.config)]

    def serves(self) -> bool:
        return self.log.read_text(errors="replace").count("Kafka Server started") >= self.starts


class RabbitMq(Broker):
    kind = "rabbitmq"
    restart_signal = signal.SIGKILL

    def __init__(self, directory: Path, programs: Path) -> None:
        super().__init__(directory)
        self.programs = programs
        (epmd_port,) = free_ports(1)
        config, plugins = directory / "rabbitmq.conf", directory / "enabled_plugins"
        settings = string.Template((TESTS / "amqp" / "rabbitmq.conf").read_text())
        config.write_text(
            settings.substitute(
                host=HOST,
                port=self.amqp_port,
                management_port=self.http_port,
                distribution_port=self.own_port,
            )
        )
        plugins.write_text("[rabbitmq_management,rabbitmq_consistent_hash_exchange].\n")
        self.environment = {
            "PATH": f"{programs}:{os.environ['PATH']}",
            "HOME": str(directory),
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": HOST,
            "ERL_EPMD_PORT": str(epmd_port),
            "RABBITMQ_CONFIG_FILE": str(config),
            "RABBITMQ_DIST_PORT": str(self.own_port),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(plugins),
            "RABBITMQ_LOG_BASE": str(directory),
            "RABBITMQ_MNESIA_BASE": str(directory / "data"),
            "RABBITMQ_NODENAME": "suites@localhost",
            # With this set, the start script becomes the VM, so that a kill reaches the VM.
            "RUNNING_UNDER_SYSTEMD": "true",
            # Spinning schedulers would take the CPUs from the clients.
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+sbwt none +sbwtdcpu none +sbwtdio none",
            "RABBITMQ_CTL_ERL_ARGS": "+sbwt none +sbwtdcpu none +sbwtdio none",
        }
        self.epmd = Epmd(directory, programs, epmd_port)
        self.starts = 0

    def _program(self, name: str) -> list[str]:
        assignments = [f"{variable}={value}" for variable, value in self.environment.items()]
        return ["env", *assignments, str(self.programs / name)]

    def command(self) -> list[str]:
        self.starts += 1
        return self._program("rabbitmq-server")

    def write_scripts(self, directory: Path) -> None:
        """Writes RabbitMQ's commands, aimed at this node."""
        for name in ("rabbitmqctl", "rabbitmq-plugins"):
            write_script(directory / name, self._program(name))

    def launch(self) -> None:
        with self._lock:
            self.epmd.start()
            super().launch()

    def stop(self, how: signal.Signals) -> int | None:
        with self._lock:
            status = super().stop(how)
            self.epmd.stop(signal.SIGKILL)
            return status

    def serves(self) -> bool:
        return self.log.read_text(errors="replace").count("Server startup complete") >= self.starts


class Epmd(Server):
    """Erlang's port mapper. RabbitMQ would otherwise start it as a daemon that outlives the run."""

    kind = "epmd"

    def __init__(self, directory: Path, programs: Path, port: int) -> None:
        super().__init__(directory)
        self.program, self.port = programs / "epmd", port

    def command(self) -> list[str]:
        return [str(self.program), "-address", HOST, "-port", str(self.port)]

    def serves(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0


@contextmanager
def restart_server(broker: Broker) -> Iterator[str]:
    """Yields a URL. A POST to it restarts the broker, and is answered once the broker serves."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            try:
                broker.restart()
                status, body = 200, b"restarted\n"
            except BrokerError as error:
                status, body = 500, f"{error}\n".encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            """Keeps the access log out of the suites' output."""

    with ThreadingHTTPServer((HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{HOST}:{server.server_port}/restart"
        finally:
            server.shutdown()
