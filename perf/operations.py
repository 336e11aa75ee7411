"""What being watched costs, and what the portable runtime costs."""

import statistics
import threading
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager

import broker
from budgets import LOADS
from processes import cpu_seconds
from rounds import Round, Setup, spread, table, word
from session import Session

# What the console's first page asks, every 2 s, and a scrape. Here all are asked every second.
WATCHING = [
    "/admin/v2/overview?by=namespace&count=0",
    "/admin/v2/overview?by=tenant&sort=busiest&count=25",
    "/admin/v2/overview?by=topic&sort=busiest&count=25",
    "/admin/v2/broker-stats/cores",
    "/admin/v2/brokers/limits",
    "/metrics",
]
MANY_TOPICS = 100_000
IDLE_S = 60
MOST_COST = 0.02


@contextmanager
def watched(served: broker.Broker, every_s: float) -> Iterator[None]:
    opener, stop = urllib.request.build_opener(urllib.request.ProxyHandler({})), threading.Event()
    failures: list[OSError] = []

    def watch() -> None:
        try:
            while not stop.wait(every_s):
                for path in WATCHING:
                    with opener.open(served.urls[-1] + path) as answer:
                        answer.read()
        except OSError as error:
            failures.append(error)

    (thread := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    if failures:
        raise RuntimeError(f"watching failed: {failures[0]}")


def under_load(setup: Setup) -> Round:
    """Each kind runs twice, in an order in which a drift cancels."""
    kinds, figures = ["plain", "watched", "portable"], dict[str, float]()
    for load, flags in LOADS.items():
        for kind in kinds + kinds[::-1]:
            with broker.serving(
                setup, f"--io={'portable' if kind == 'portable' else 'uring'}"
            ) as served:
                (session := Session(setup, served)).add_tenant("a")
                with watched(served, 1 if kind == "watched" else 3600):
                    before = cpu_seconds(served.pid)
                    per_s = session.bench("a", *flags)["produce_msgs_per_s"]
                    cpu = (cpu_seconds(served.pid) - before) / per_s
            for name, value in [(f"{load}_{kind}_per_s", per_s), (f"{load}_{kind}_cpu", cpu)]:
                figures[name] = figures.get(name, 0) + value / 2
    return figures


def share_of_a_core(setup: Setup, topics: int) -> float:
    """What watching adds to an idle broker is the most that it can take from a busy one."""
    seconds, path = (
        3 if setup.is_quick else IDLE_S if topics > 1000 else 10,
        setup.directory / "setup.toml",
    )
    path.write_text("".join(f"[topics.t{n}]\n" for n in range(topics)))
    with broker.serving(setup) as served:
        Session(setup, served).run("apply", "--timeout=2m", str(path))
        time.sleep(1)
        alone = served.idle_percent(seconds / 3)
        with watched(served, 2):
            return (served.idle_percent(seconds) - alone) / 100


def measure_round(setup: Setup) -> Round:
    many = MANY_TOPICS // 50 if setup.is_quick else MANY_TOPICS
    return under_load(setup) | {f"share_{n}": share_of_a_core(setup, n) for n in (100, many)}


def report(rounds: list[Round]) -> tuple[str, bool]:
    def against_plain(kind: str, load: str) -> list[str]:
        return [
            spread(
                [one[f"{load}_{kind}_{name}"] / one[f"{load}_plain_{name}"] for one in rounds],
                " times",
            )
            for name in ("per_s", "cpu")
        ]

    def idle(topics: int) -> list[str]:
        shares = [one[f"share_{topics}"] for one in rounds]
        return [
            f"{topics:,}",
            spread([100 * share for share in shares], "%", 2),
            word(statistics.median(shares) < MOST_COST),
        ]

    loaded = [
        [f"{kind.title()}, {load}", *against_plain(kind, load)]
        for kind in ("watched", "portable")
        for load in LOADS
    ]
    shares = [idle(int(name.removeprefix("share_"))) for name in rounds[0] if "share_" in name]
    text = [
        table(["Against io_uring, unwatched", "Rate", "CPU for a message"], loaded),
        table(["Topics", "Of one core, for a console and a scrape every 2 s", "Under 2%"], shares),
    ]
    return "\n\n".join(text), all(row[-1] == word(True) for row in shares)
