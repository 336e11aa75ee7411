"""The brokers that are measured: how each is configured, started and reached."""

import os
import signal
import socket
import string
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import install
from install import PERF, ROOT
from processes import HOST, amqp_off, cpu_list, family, free_ports, pinned, resident_mib, started
from rounds import Setup
from workload import STANDARD, Workload

START_TIMEOUT_S = 240
JAVA = ["java", "-XX:+UseG1GC", "-Djava.net.preferIPv4Stack=true"]
PULSAR_OPENS = [
    *(f"java.base/{name}" for name in ("java.io", "java.nio", "java.util.zip", "sun.net")),
    *(f"java.base/jdk.internal.{name}" for name in ("misc", "platform")),
    "java.management/sun.management",
    "jdk.management/com.sun.management.internal",
]


@dataclass(frozen=True)
class System:
    label: str
    product: str
    # The library that drives it: "native" for `geminga bench`, "iggy" or "bare_loop" for their own, or one of the Java load's.
    client: str
    is_synced: bool = True
    # If set, it runs only the workloads that measure latency.
    is_for_latency: bool = False
    # If set, it runs only the row with this name.
    only: str = ""
    flags: tuple[str, ...] = ()
    shards_per_cpu: int = 1

    @property
    def is_peer(self) -> bool:
        return self.product not in ("geminga", "bare_loop")

    def takes(self, work: Workload) -> bool:
        if self.client == "bare_loop":
            return work.is_latency and work.partitions == 1
        if self.client == "iggy":
            return not (work.rate or work.subscriptions)
        return (work.is_latency or not self.is_for_latency) and self.only in ("", work.label)


GEMINGA = System("Geminga", "geminga", "native")
GEMINGA_PULSAR = System("Geminga, Pulsar's client", "geminga", "pulsar")
GEMINGA_KAFKA = System("Geminga, Kafka's client", "geminga", "kafka")
TWO_SHARDS = System(
    "Geminga, two shards a CPU", "geminga", "native", shards_per_cpu=2, only=STANDARD
)
KAFKA = System("Kafka, sync on", "kafka", "kafka")
PULSAR = System("Pulsar, sync on", "pulsar", "pulsar")
# Quorum queues always sync before they confirm.
RABBITMQ = System("RabbitMQ, sync on", "rabbitmq", "rabbitmq")
NATS = System("NATS, sync on", "nats", "nats")
EAGER_PULSAR = System("Pulsar, sync on, eager journal", "pulsar", "pulsar", is_for_latency=True)
UNSYNCED_KAFKA = System("Kafka, sync off", "kafka", "kafka", is_synced=False)
UNSYNCED_NATS = System("NATS, sync off", "nats", "nats", is_synced=False)
BARE_LOOP = System("Bare loop", "bare_loop", "bare_loop")
ALL = [
    GEMINGA,
    BARE_LOOP,
    TWO_SHARDS,
    GEMINGA_PULSAR,
    GEMINGA_KAFKA,
    KAFKA,
    UNSYNCED_KAFKA,
    PULSAR,
    EAGER_PULSAR,
    System("Pulsar, sync off", "pulsar", "pulsar", is_synced=False),
    RABBITMQ,
    NATS,
    UNSYNCED_NATS,
    System("Iggy, sync on", "iggy", "iggy"),
    System("Iggy, sync off", "iggy", "iggy", is_synced=False),
]


@dataclass
class Recipe:
    command: list[str]
    url: str
    config: str = ""
    admin_url: str = ""
    variables: dict[str, str] = field(default_factory=dict)
    # Run once on a new directory.
    prepare: list[str] | None = None
    # Runs beside it.
    helper: list[str] | None = None


def configure(name: str, setup: Setup, ports: list[int], **values: object) -> tuple[str, str]:
    """Fills in one of the files in peers/. Returns its path and its text."""
    values |= {"host": setup.host, "port": ports[0], "second_port": ports[1]}
    text = string.Template((PERF / "peers" / name).read_text()).substitute(values)
    (setup.data / name).write_text(text)
    return str(setup.data / name), text


def geminga(system: System, setup: Setup, ports: list[int]) -> Recipe:
    cores = cpu_list(setup.broker_cpus * system.shards_per_cpu)
    command = [setup.binary, "serve", "--data-dir", str(setup.data), "--cores", cores]
    # AMQP's clients get the last port in place of Kafka's.
    is_amqp = system.client == "rabbitmq"
    flags = ("--port", "--http-port", "--pulsar-port", "--amqp-port" if is_amqp else "--kafka-port")
    for flag, port in zip(flags, ports, strict=True):
        command += [flag, str(port)]
    command += ("--kafka-port", "off") if is_amqp else amqp_off(setup.binary)
    native, admin, pulsar, last = (f"{setup.host}:{port}" for port in ports)
    urls = {"native": f"geminga://{native}", "pulsar": f"pulsar://{pulsar}"}
    urls |= {"kafka": last, "rabbitmq": f"amqp://{last}"}
    url = urls[system.client]
    return Recipe(
        [*command, *setup.listening_flags, *system.flags], url, admin_url=f"http://{admin}"
    )


def kafka(system: System, setup: Setup, ports: list[int]) -> Recipe:
    path, text = configure(
        "kafka.properties",
        setup,
        ports,
        data=setup.data / "logs",
        flush_messages=1 if system.is_synced else 2**63 - 1,
    )
    java = [*JAVA, "-Xms1g", "-Xmx1g", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
    java += ["-cp", f"{install.peer('kafka')}/*"]
    prepare = [*java, "kafka.tools.StorageTool", "format", "-t", "perf" + "A" * 18, "-c", path]
    return Recipe([*java, "kafka.Kafka", path], f"{setup.host}:{ports[0]}", text, prepare=prepare)


def pulsar(system: System, setup: Setup, ports: list[int]) -> Recipe:
    path, text = configure(
        "pulsar.conf",
        setup,
        ports,
        sync=str(system.is_synced).lower(),
        is_eager=str(system.is_for_latency).lower(),
    )
    command = [*JAVA, "-Xms2g", "-Xmx2g", "-XX:MaxDirectMemorySize=4g"]
    command += [f"--add-opens={package}=ALL-UNNAMED" for package in PULSAR_OPENS]
    # These two are from Pulsar's own start script.
    command += [
        "-Dio.netty.tryReflectionSetAccessible=true",
        "-Dio.netty.leakDetection.level=disabled",
    ]
    command += [f"-Dlog4j2.configurationFile={ROOT}/tests/pulsar/peer/log4j2.properties"]
    command += [f"-Djava.io.tmpdir={setup.data}", "-cp", f"{install.peer('pulsar')}/*"]
    command += ["org.apache.pulsar.PulsarStandaloneStarter", "--config", path]
    command += ["--bookkeeper-port", str(ports[2]), "--no-functions-worker", "--no-stream-storage"]
    return Recipe(
        command, f"pulsar://{setup.host}:{ports[0]}", text, f"http://{setup.host}:{ports[1]}"
    )


def rabbitmq(_: System, setup: Setup, ports: list[int]) -> Recipe:
    path, text = configure("rabbitmq.conf", setup, ports)
    programs = install.peer("rabbitmq") / "bin"
    variables = {
        "PATH": f"{programs}:{os.environ['PATH']}",
        "HOME": str(setup.data),
        "RABBITMQ_CONFIG_FILE": path,
        "RABBITMQ_MNESIA_BASE": str(setup.data / "store"),
        "RABBITMQ_LOG_BASE": str(setup.data),
        "RABBITMQ_ENABLED_PLUGINS_FILE": str(setup.data / "plugins"),
        "RABBITMQ_NODENAME": "perf@localhost",
        "RABBITMQ_DIST_PORT": str(ports[1]),
        "ERL_EPMD_ADDRESS": HOST,
        "ERL_EPMD_PORT": str(ports[2]),
        # Spinning would count as its CPU time, and take some from its other threads.
        "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+sbwt none +sbwtdcpu none +sbwtdio none",
    }
    # Left to itself it starts this as a daemon, which would outlive it.
    helper = [str(programs / "epmd")]
    url = f"amqp://{setup.host}:{ports[0]}"
    return Recipe([str(programs / "rabbitmq-server")], url, text, "", variables, helper=helper)


def nats(system: System, setup: Setup, ports: list[int]) -> Recipe:
    interval = "always" if system.is_synced else "2m"
    path, text = configure("nats.conf", setup, ports, data=setup.data, sync_interval=interval)
    command = [str(install.peer("nats") / "nats-server"), "-c", path]
    return Recipe(command, f"nats://{setup.host}:{ports[0]}", text)


def iggy(system: System, setup: Setup, ports: list[int]) -> Recipe:
    if setup.iggy is None:
        raise install.Absent("give its server and its bench with --iggy")
    address, cpus = f"{setup.host}:{ports[0]}", setup.broker_cpus
    settings = {
        "ROOT_USERNAME": "iggy",
        "ROOT_PASSWORD": "iggy",
        "TCP_ADDRESS": address,
        "TCP_SOCKET_NODELAY": "true",
        **{f"{listener}_ENABLED": "false" for listener in ("HTTP", "QUIC", "WEBSOCKET")},
        "SYSTEM_PATH": str(setup.data / "store"),
        "SYSTEM_LOGGING_LEVEL": "warn",
        "SYSTEM_SHARDING_CPU_ALLOCATION": f"{cpus[0]}..{cpus[0] + len(cpus)}",
    }
    if system.is_synced:
        # With either alone, it acknowledges what is only in memory.
        settings["SYSTEM_PARTITION_ENFORCE_FSYNC"] = "true"
        settings["SYSTEM_PARTITION_MESSAGES_REQUIRED_TO_SAVE"] = "1"
    variables = {f"IGGY_{key}": value for key, value in settings.items()}
    text = "\n".join(f"{key}={value}" for key, value in variables.items())
    return Recipe([str(setup.iggy[0])], address, text, variables=variables)


def bare_loop(_: System, setup: Setup, ports: list[int]) -> Recipe:
    address = f"{setup.host}:{ports[0]}"
    return Recipe([str(install.bare_loop()), "serve", address, str(setup.data / "log")], address)


RECIPES = {one.__name__: one for one in (geminga, bare_loop, kafka, pulsar, rabbitmq, nats, iggy)}


class Server:
    """A system on its ports and its data directory."""

    def __init__(
        self,
        system: System,
        setup: Setup,
        ports: list[int] | None = None,
        amend: Callable[[Recipe], None] | None = None,
    ) -> None:
        """A member of a cluster is given its four ports, and `amend` adds the cluster's settings."""
        setup.data.mkdir()
        self.system, self.setup, self.ports = system, setup, ports or free_ports(4, setup.host)
        self.recipe = RECIPES[system.product](system, setup, self.ports)
        if amend:
            amend(self.recipe)
        self.log = setup.directory / "broker.log"
        self.log.write_text("")
        self.processes: list[subprocess.Popen[str]] = []
        self.stack = ExitStack()
        if self.recipe.prepare:
            with self.spawn(self.recipe.prepare) as process:
                if process.wait() != 0:
                    raise self.failure("could not be set up")

    @contextmanager
    def spawn(self, command: list[str]) -> Iterator["subprocess.Popen[str]"]:
        command, variables = pinned(self.setup.broker_cpus, command), self.recipe.variables
        # A path in a variant's flags starts where the user is.
        home = self.setup.data if self.system.is_peer else None
        with (
            self.log.open("a") as log,
            started(
                command, cwd=home, env=os.environ | variables, stdout=log, stderr=log
            ) as process,
        ):
            yield process

    def failure(self, what: str) -> RuntimeError:
        tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-20:])
        return RuntimeError(f"{self.system.label} {what}\n{tail}")

    def start(self) -> None:
        self.launch()
        self.await_serving()

    def launch(self) -> None:
        commands = filter(None, [self.recipe.helper, self.recipe.command])
        self.processes = [self.stack.enter_context(self.spawn(command)) for command in commands]

    def await_serving(self) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while not self.serves():
            if self.processes[-1].poll() is not None or time.monotonic() > deadline:
                raise self.failure("did not start")
            time.sleep(0.005)

    def serves(self) -> bool:
        try:
            if self.recipe.admin_url:
                opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                url = f"{self.recipe.admin_url}/admin/v2/namespaces/public"
                with opener.open(url, timeout=START_TIMEOUT_S) as answer:
                    return b"public/default" in answer.read()
            socket.create_connection((self.setup.host, self.ports[0])).close()
        except OSError:
            return False
        return True

    def stop(self, how: signal.Signals) -> None:
        self.processes[-1].send_signal(how)
        self.processes[-1].wait(START_TIMEOUT_S)
        self.stack.close()

    def restart(self) -> None:
        self.stop(signal.SIGTERM)
        self.start()

    def pids(self) -> list[int]:
        return [pid for process in self.processes for pid in family(process.pid)]

    def resident_mib(self, field: str = "VmRSS") -> float:
        return sum(resident_mib(pid, field) for pid in self.pids())

    def describe(self) -> str:
        """Its command and its settings, without this machine's paths."""
        recipe = self.recipe
        erlang = [f"{key}={value}" for key, value in recipe.variables.items() if "ARGS" in key]
        text = "\n".join([" ".join([*erlang, *recipe.command]), recipe.config]).strip()
        programs = [
            (path, path.name) for path in (Path(self.setup.binary), *(self.setup.iggy or ()))
        ]
        for path, name in [*programs, (self.setup.data, "DATA"), (ROOT, ".")]:
            text = text.replace(str(path), name)
        return text
