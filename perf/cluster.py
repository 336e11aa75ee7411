"""Three brokers on etcd and SeaweedFS, beside what those two take when they are asked directly.

The brokers share the broker's CPUs. etcd and the store are on the load's, for both kinds of measurement.
"""

import base64
import json
import math
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

from install import ROOT
from loads import Answer, LoadError
from processes import pinned, remove, started
from rounds import Round, Setup, spread, table, word

sys.path.append(str(ROOT / "tests" / "suites"))

import services
from brokers import BrokerError
from clusters import Cluster, Node, wait_for
from services import Etcd, Store

BUCKET = "plain"
PUT_BYTES, PUTS_AT_ONCE = 4 << 20, 8
PACED_PER_S = 100


def on_load_cpus(setup: Setup, threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "", os.sched_setaffinity, (0, setup.load_cpus))


def median_ms(setup: Setup, work: Callable[[int], object]) -> float:
    def measure() -> float:
        times: list[float] = []
        while sum(times) < setup.seconds / 2:
            began = time.perf_counter()
            work(len(times))
            times.append(time.perf_counter() - began)
        return statistics.median(times) * 1000

    with on_load_cpus(setup, 1) as pool:
        return pool.submit(measure).result()


def plain_put_ms(setup: Setup, store: Store) -> float:
    with closing(services.connect(store.port)) as over:
        body = os.urandom(1024)
        return median_ms(setup, lambda n: store.call("PUT", f"/{BUCKET}/{n}", body, over=over))


def plain_transaction_ms(setup: Setup, etcd: Etcd) -> float:
    """One comparison and one write, as in a commit."""
    key = base64.b64encode(b"/plain").decode()
    transaction = {
        "compare": [{"key": key, "target": "VERSION", "result": "GREATER", "version": -1}],
        "success": [{"request_put": {"key": key, "value": key}}],
    }

    def commit(_: int) -> None:
        if not etcd.call("kv/txn", transaction, over).get("succeeded"):
            raise LoadError("etcd refused a plain transaction")

    with closing(services.connect(etcd.port)) as over:
        return median_ms(setup, commit)


def plain_bytes_per_s(setup: Setup, store: Store) -> float:
    body = os.urandom(PUT_BYTES)

    def put_until(deadline: float, thread: int) -> int:
        with closing(services.connect(store.port)) as over:
            count = 0
            while time.monotonic() < deadline:
                store.call("PUT", f"/{BUCKET}/{deadline}-{thread}-{count}", body, over=over)
                count += 1
            return count

    def rate(seconds: float) -> float:
        began = time.monotonic()
        with on_load_cpus(setup, PUTS_AT_ONCE) as pool:
            count = sum(pool.map(partial(put_until, began + seconds), range(PUTS_AT_ONCE)))
        return count * PUT_BYTES / (time.monotonic() - began)

    rate(setup.warm_up_s)
    return rate(setup.seconds)


def bench(
    setup: Setup, node: Node, *flags: str, meanwhile: Callable[[], object] = lambda: None
) -> Answer:
    command = pinned(setup.load_cpus, [setup.binary, "bench", "--json", "--consumers=0", *flags])
    variables = os.environ | node.variables()
    with started(command, env=variables, stderr=subprocess.PIPE) as process:
        meanwhile()
        output, errors = process.communicate()
    if process.returncode != 0:
        raise LoadError(errors.strip())
    answer: Answer = json.loads(output)
    return answer


def requests_per_s(cluster: Cluster, work: Callable[[], object]) -> float:
    began, before = time.monotonic(), cluster.requests()
    work()
    return (cluster.requests() - before) / (time.monotonic() - began)


def under_load(setup: Setup, cluster: Cluster) -> Round:
    figures: Round = {}
    times = [f"--duration={setup.seconds}s", f"--warm-up={setup.warm_up_s}s"]

    def lone() -> None:
        answer = bench(setup, cluster.nodes[0], "--partitions=1", "--in-flight=1", *times)
        figures["ack_ms"] = answer["ack_latency_us"]["p50"] / 1000

    def peak() -> None:
        answer = bench(setup, cluster.nodes[0], "--in-flight=65536", *times)
        figures["bytes_per_s"] = answer["produce_bytes_per_s"]

    figures["idle_requests_per_s"] = requests_per_s(cluster, partial(time.sleep, 3))
    figures["lone_requests_per_s"] = requests_per_s(cluster, lone)
    figures["peak_requests_per_s"] = requests_per_s(cluster, peak)
    return figures


def outage_s(setup: Setup, cluster: Cluster, how: signal.Signals) -> float:
    """The longest that a message waits for its ack, from when it was due, while a broker is stopped."""
    first, *_, stopped = cluster.nodes

    def taken() -> int:
        cores = stopped.admin("broker-stats/cores")
        return sum(shard["messagesIn"] for core in cores for shard in core["shards"])

    def stop() -> None:
        wait_for("the load to reach the broker", taken, lambda now: now > before + PACED_PER_S / 3)
        stopped.stop(how)

    before = taken()
    flags = [f"--rate={PACED_PER_S}", "--warm-up=500ms", "--duration=6s"]
    answer = bench(setup, first, *flags, meanwhile=stop)
    cluster.start()
    return math.inf if answer["unsent"] else float(answer["ack_latency_us"]["max"]) / 1e6


def measure_round(setup: Setup) -> Round:
    home, binary = setup.directory / "cluster", Path(setup.binary)
    try:
        services.install()
        with (
            services.running(home, setup.load_cpus) as (etcd, store),
            Cluster(home, binary, etcd, store, "measured", cpus=setup.broker_cpus) as cluster,
        ):
            store.create_bucket(BUCKET)
            cluster.grow(3)
            # The peaks come last, so that nothing else is timed while the disk takes their data.
            figures = {
                "handover_s": outage_s(setup, cluster, signal.SIGTERM),
                "kill_s": outage_s(setup, cluster, signal.SIGKILL),
                "put_ms": plain_put_ms(setup, store),
                "transaction_ms": plain_transaction_ms(setup, etcd),
                **under_load(setup, cluster),
            }
            for node in cluster.nodes:
                services.discard(node)
            os.sync()
            return figures | {"plain_bytes_per_s": plain_bytes_per_s(setup, store)}
    except (BrokerError, OSError) as error:
        raise LoadError(str(error)) from error
    finally:
        remove(home)


def report(rounds: list[Round]) -> tuple[str, bool]:
    def of(name: str, scale: float = 1) -> list[float]:
        return [one[name] * scale for one in rounds]

    def target(
        title: str, values: list[float], unit: str, bound: float, *, is_floor: bool = False
    ) -> list[str]:
        middle = statistics.median(values)
        is_met = middle >= bound if is_floor else middle <= bound
        wanted = f"at {'least' if is_floor else 'most'} {bound:g}{unit}"
        return [title, spread(values, unit), wanted, word(is_met)]

    rates = [one["bytes_per_s"] / one["plain_bytes_per_s"] for one in rounds]
    delays = [one["ack_ms"] / (one["put_ms"] + one["transaction_ms"]) for one in rounds]
    targets = [
        target("Longest wait for an ack, when a broker is killed", of("kill_s"), " s", 10),
        target("The same, when it hands over", of("handover_s"), " s", 1),
        target("Peak rate, against plain PUTs", rates, " times", 0.5, is_floor=True),
        target("Ack p50, against a PUT and a transaction", delays, " times", 2),
    ]
    puts = f"{PUTS_AT_ONCE} plain PUTs of {PUT_BYTES >> 20} MiB at a time"
    facts = [
        ["Peak rate, 1 KiB on 16 partitions", spread(of("bytes_per_s", 1e-6), " MB/s")],
        [puts, spread(of("plain_bytes_per_s", 1e-6), " MB/s")],
        ["Ack p50, one message at a time", spread(of("ack_ms"), " ms")],
        ["One plain PUT of 1 KiB, p50", spread(of("put_ms"), " ms")],
        ["One etcd transaction, p50", spread(of("transaction_ms"), " ms")],
        ["Store requests, idle", spread(of("idle_requests_per_s"), "/s")],
        ["Store requests, one message at a time", spread(of("lone_requests_per_s"), "/s")],
        ["Store requests, at the peak rate", spread(of("peak_requests_per_s"), "/s")],
    ]
    text = [
        table(["Three brokers", "Measured", "Target", "Met"], targets),
        table(["In the same run", "Measured"], facts),
    ]
    return "\n\n".join(text), all(row[-1] == word(True) for row in targets)
