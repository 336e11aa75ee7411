"""The two load generators: `geminga bench`, and the Java program in load/."""

import itertools
import json
import select
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import install
from processes import forget_cache, started
from rounds import Setup
from systems import Server
from workload import Workload

ANSWER_TIMEOUT_S = 600
Answer = dict[str, Any]


class LoadError(Exception):
    """The load failed, or its broker did."""


def answer_of(setup: Setup, command: list[str]) -> Answer:
    """Runs a load that prints its figures as JSON."""
    with started(setup.as_load(command), stderr=subprocess.PIPE) as process:
        output, errors = process.communicate()
    if process.returncode != 0:
        raise LoadError(errors.strip() or f"the load ended with status {process.returncode}")
    answer: Answer = json.loads(output)
    return answer


def bench(server: Server, work: Workload, warm_up_s: float, seconds: float) -> Answer:
    flags: dict[str, object] = {
        "size": work.size,
        "partitions": work.partitions,
        "batch": work.batch_messages,
        "in-flight": work.in_flight_messages,
        "consumers": min(1, work.subscriptions),
        "subscriptions": max(1, work.subscriptions),
        "duration": f"{round(seconds * 1000)}ms",
        "url": server.recipe.url,
        "admin-url": server.recipe.admin_url,
    }
    flags |= {"rate": work.rate} if work.rate else {}
    flags |= (
        {"backlog": work.backlog} if work.backlog else {"warm-up": f"{round(warm_up_s * 1000)}ms"}
    )
    # Each thread needs a partition and a message in flight of its own.
    threads = min(server.setup.threads, work.partitions, work.in_flight_messages)
    flags |= {"threads": threads} if threads > 1 else {}
    command = [server.setup.binary, "bench", "--json", "--histograms"]
    return answer_of(server.setup, command + [f"--{name}={value}" for name, value in flags.items()])


class JavaLoad:
    def __init__(self, setup: Setup, process: "subprocess.Popen[str]") -> None:
        self.setup, self.process, self.topics = setup, process, itertools.count()

    def tell(self, line: str) -> Answer:
        assert self.process.stdin and self.process.stdout
        print(line, file=self.process.stdin, flush=True)
        if not select.select([self.process.stdout], [], [], ANSWER_TIMEOUT_S)[0]:
            raise LoadError(f"the load gave no answer in {ANSWER_TIMEOUT_S} s")
        answer: Answer = json.loads(self.process.stdout.readline() or '{"error": "the load ended"}')
        if "error" in answer:
            raise LoadError(answer["error"])
        return answer

    def do(self, command: str, **terms: object) -> Answer:
        answer = self.tell(json.dumps({"do": command, "topic": f"t{next(self.topics)}"} | terms))
        if "ask" in answer:
            forget_cache(self.setup.data)
            return self.tell("done")
        return answer

    def connect(self, *servers: Server) -> None:
        """To one server, or to a cluster in which every server is to hold a replica of each topic."""
        first = servers[0]
        # RabbitMQ's client takes one address, and that node leads the queues that it declares.
        named = servers[:1] if first.system.client == "rabbitmq" else servers
        self.do(
            "connect",
            client=first.system.client,
            url=",".join(server.recipe.url for server in named),
            adminUrl=first.recipe.admin_url,
            replicas=len(servers),
        )

    def work(
        self,
        work: Workload,
        warm_up_s: float,
        seconds: float,
        command: str = "work",
        **terms: object,
    ) -> Answer:
        return self.do(
            command,
            **terms,
            size=work.size,
            partitions=work.partitions,
            batch=work.batch_messages,
            inFlight=work.in_flight_messages,
            rate=work.rate,
            subscriptions=work.subscriptions,
            backlogBytes=work.backlog,
            warmUpS=warm_up_s,
            seconds=seconds,
        )


def java(setup: Setup, *arguments: str) -> list[str]:
    # A young generation this large is seldom collected, so few pauses count as a broker's latency.
    command = ["java", "-Xms3g", "-Xmx3g", "-Xmn2g", "-XX:+UseParallelGC", "-cp", install.load()]
    command += [
        f"--add-opens=java.base/{name}=ALL-UNNAMED" for name in ("java.util.zip", "sun.net")
    ]
    return setup.as_load([*command, *arguments])


@contextmanager
def java_load(setup: Setup) -> Iterator[JavaLoad]:
    with (
        (setup.directory / "load.log").open("w") as log,
        started(java(setup, "Load"), stdin=subprocess.PIPE, stderr=log) as process,
    ):
        load = JavaLoad(setup, process)
        load.do("nothing")
        yield load
