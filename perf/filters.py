"""What a filter and a router cost."""

import json
import statistics
import subprocess
import urllib.request

import broker
from broker import Broker
from install import ROOT, call
from processes import cpu_seconds, pinned
from rounds import Round, Setup, spread, table, word
from session import Session

LOAD = ROOT / "target/release/examples/filter_load"
# With their properties, these are 10 GiB.
MESSAGES = 68_000_000
ROUTED = 3_000_000
FILTERS = {"tags": "paid || shipped", "sql": "region IN ('eu', 'africa') AND total > 98"}
BINDINGS = [10, 10_000]
TOPICS = 10
LEAST_PER_S = 3_000_000


def load(setup: Setup, served: Broker, *words: object) -> tuple[float, float]:
    """Its seconds, and the broker's CPU seconds."""
    before = cpu_seconds(served.pid)
    command = pinned(setup.load_cpus, [str(LOAD), served.urls[1], *map(str, words)])
    return float(subprocess.check_output(command)), cpu_seconds(served.pid) - before


def shard_count(served: Broker, name: str) -> float:
    cores = served.admin("broker-stats/cores")
    return float(sum(shard[name] for core in cores for shard in core["shards"]))


def scans(setup: Setup) -> Round:
    count, figures = MESSAGES // 50 if setup.is_quick else MESSAGES, dict[str, float]()
    with broker.serving(setup) as served:
        session = Session(setup, served)
        load(setup, served, "fill", count, "")
        figures["stored_bytes"] = shard_count(served, "copiedToLogBytes")
        for name, text in FILTERS.items():
            before = shard_count(served, "deliveredBytes")
            seconds, cpu = load(setup, served, "scan", count, text)
            sent = (shard_count(served, "deliveredBytes") - before) / figures["stored_bytes"]
            figures |= {f"{name}_per_s": count / seconds, f"{name}_cpu": cpu / count}
            figures[f"{name}_sent"] = sent

        def quiet_us() -> float:
            answer = session.bench("quiet", "--rate=1000", "--partitions=1")
            return float(answer["e2e_latency_us"]["p99"])

        session.add_tenant("quiet")
        figures["alone_us"] = quiet_us()
        with session.noise("consume", "orders", "--from=earliest", "--filter=total > 100"):
            figures["beside_us"] = quiet_us()
    return figures


def bind(served: Broker, count: int) -> None:
    """A third are exact, a third have a * and a third a #. They share the same few topics."""
    ends = ["eu.paid", "*.paid", "#"]
    keys = (f"shop{n % 100:02}.item{n // 100:02}.{ends[n % 3]}" for n in range(count))
    body = [{"topic": f"out-{n % TOPICS}", "key": key} for n, key in enumerate(keys)]
    url = f"{served.urls[-1]}/admin/v2/routers/public/default/router-{count}/bind"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.open(url, json.dumps(body).encode()).close()


def routes(setup: Setup) -> Round:
    """Each runs first and last, or second and third, so that a drift cancels."""
    count, figures = ROUTED // 10 if setup.is_quick else ROUTED, dict[str, float]()
    with broker.serving(setup) as served:
        for bindings in BINDINGS:
            Session(setup, served).run("routers", "create", f"router-{bindings}", "--type=topic")
            bind(served, bindings)
        for bindings in BINDINGS + BINDINGS[::-1]:
            seconds, cpu = load(setup, served, "route", count, bindings)
            for name, value in [("per_s", count / seconds), ("cpu", cpu / count)]:
                figures[f"{bindings}_{name}"] = figures.get(f"{bindings}_{name}", 0) + value / 2
        if shard_count(served, "messagesIn") != 2 * len(BINDINGS) * count:
            raise RuntimeError("some message was not copied exactly once")
    return figures


def measure_round(setup: Setup) -> Round:
    build = ["cargo", "build", "--release", "--locked", "--example", "filter_load"]
    call(*build, "--manifest-path", ROOT / "Cargo.toml")
    return scans(setup) | routes(setup)


def report(rounds: list[Round]) -> tuple[str, bool]:
    """A table and a sentence, and whether all is met."""

    def of(name: str, scale: float = 1) -> list[float]:
        return [one[name] * scale for one in rounds]

    def row(name: str, title: str, last: str, is_met: bool) -> list[str]:
        costs = [spread(of(f"{name}_per_s", 1e-6)), spread(of(f"{name}_cpu", 1e9))]
        return [title, *costs, last, word(is_met)]

    rows = [
        row(
            name,
            {"tags": "A set of tags", "sql": "`IN` and a number"}[name],
            "sends " + spread(of(f"{name}_sent", 100), "% of the bytes"),
            statistics.median(of(f"{name}_per_s")) >= LEAST_PER_S,
        )
        for name in FILTERS
    ]
    for count in BINDINGS:
        ratios = [one[f"{count}_cpu"] / one[f"{BINDINGS[0]}_cpu"] for one in rounds]
        last = spread(ratios, " times the CPU")
        rows.append(row(str(count), f"{count:,} bindings", last, statistics.median(ratios) <= 2))
    stored = statistics.median(of("stored_bytes", 2**-30))
    beside, alone = (spread(of(name, 0.001), " ms") for name in ("beside_us", "alone_us"))
    text = [
        table(["Work", "Million a second", "CPU ns a message", "And", "Met"], rows),
        f"A quiet tenant's p99 is {alone} alone, and {beside} beside a filter that matches nothing in {stored:.1f} GiB.",
    ]
    return "\n\n".join(text), all(one[-1] == word(True) for one in rows)
