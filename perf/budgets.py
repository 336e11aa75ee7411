"""How closely tenants' budgets and weights hold, and what authentication and limits cost."""

import os
import statistics
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import broker
from loads import Answer
from processes import cpu_seconds
from rounds import Round, Setup, spread, table, word
from session import Session

LEAST_SHARDS = 4
# The command that sets it, its amount, and the bench's figure that it bounds.
BUDGETS = {
    "tenants update a --publish-rate": (20_000, "produce_msgs_per_s"),
    "tenants update a --dispatch-byte-rate": (20_000_000, "consume_bytes_per_s"),
    "namespaces update a/n --publish-byte-rate": (50_000_000, "produce_bytes_per_s"),
    "namespaces update a/n --dispatch-rate": (5_000, "consume_msgs_per_s"),
}
HEAVY_WEIGHT = 3
# High enough never to be reached, at every level, so that only the checks are measured.
GENEROUS = [
    f"--{name}={10**12}"
    for name in (
        *("publish-rate", "publish-byte-rate", "dispatch-rate", "dispatch-byte-rate"),
        *("max-producers", "max-consumers", "max-connections", "max-unacked", "max-storage"),
        "backlog-quota",
    )
]
LOADS = {
    "batched": ["--consumers=1"],
    "unbatched": ["--consumers=0", "--batch=1", "--partitions=256", "--in-flight=4096"],
}


def side_by_side(session: Session, tenants: list[str], *flags: str) -> list[Answer]:
    with ThreadPoolExecutor(len(tenants)) as pool:
        return list(pool.map(lambda tenant: session.bench(tenant, *flags), tenants))


def budgets(setup: Setup) -> Round:
    """Two topics of 16 partitions each want more than there is. The broker has the load's CPUs too."""
    cpus, figures = setup.broker_cpus + setup.load_cpus, dict[str, float]()
    with broker.serving(replace(setup, broker_cpus=cpus * -(-LEAST_SHARDS // len(cpus)))) as served:
        session = Session(setup, served)
        session.add_tenant("a")
        for command, (amount, figure) in BUDGETS.items():
            session.run(*command.split(), str(amount))
            answers = side_by_side(session, ["a", "a"], "--in-flight=512")
            figures[command] = sum(answer[figure] for answer in answers) / amount
            session.run(*command.split(), "unlimited")
    return figures


def weights(setup: Setup) -> Round:
    with broker.serving(setup) as served:
        session = Session(setup, served)
        session.add_tenant("light")
        session.add_tenant("heavy")
        session.run("tenants", "update", "heavy", f"--weight={HEAVY_WEIGHT}")
        light, heavy = side_by_side(session, ["light", "heavy"], "--consumers=0")
    return {"weights": heavy["produce_msgs_per_s"] / light["produce_msgs_per_s"] / HEAVY_WEIGHT}


def guarded_and_not(setup: Setup) -> Round:
    """Each load runs on a broker without, on one with, again with, and again without, so that a drift cancels."""
    key, figures = setup.directory / "secret", dict[str, float]()
    key.write_bytes(os.urandom(32))
    make_token = [setup.binary, "tokens", "create", f"--secret-key={key}", "--subject"]
    admin, owner = (
        subprocess.check_output([*make_token, role], text=True).strip()
        for role in ("admin", "owner")
    )
    for load, flags in LOADS.items():
        for kind in ("open", "guarded", "guarded", "open"):
            is_guarded = kind == "guarded"
            with broker.serving(
                setup, *[f"--auth-secret-key={key}", "--super-users=admin"] * is_guarded
            ) as served:
                session = Session(setup, served, f"--token={admin}")
                session.add_tenant("a", *GENEROUS * is_guarded)
                if is_guarded:
                    session.run("tenants", "update", "a", "--admin-roles=owner")
                    session.run("broker", "update", *GENEROUS)
                before = cpu_seconds(served.pid)
                per_s = Session(setup, served, f"--token={owner}").bench("a", *flags)[
                    "produce_msgs_per_s"
                ]
                for name, value in [
                    ("per_s", per_s),
                    ("cpu", (cpu_seconds(served.pid) - before) / per_s),
                ]:
                    figures[f"{load}_{kind}_{name}"] = (
                        figures.get(f"{load}_{kind}_{name}", 0) + value / 2
                    )
    return figures


def measure_round(setup: Setup) -> Round:
    return budgets(setup) | weights(setup) | guarded_and_not(setup)


def report(rounds: list[Round]) -> tuple[str, bool]:
    """Two tables, and whether all is met."""

    def held(name: str, title: str) -> list[str]:
        shares = [one[name] for one in rounds]
        is_met = abs(statistics.median(shares) - 1) <= 0.1
        return [title, spread([100 * share for share in shares], "%"), word(is_met)]

    def cost(load: str) -> list[str]:
        rate, cpu = (
            [one[f"{load}_guarded_{name}"] / one[f"{load}_open_{name}"] for one in rounds]
            for name in ("per_s", "cpu")
        )
        is_met = statistics.median(rate) >= 0.95
        return [load, spread(rate, " times"), spread(cpu, " times"), word(is_met)]

    holds = [held(name, f"`{name} {amount}`") for name, (amount, _) in BUDGETS.items()]
    holds.append(held("weights", f"Weight {HEAVY_WEIGHT} against 1, both producing flat out"))
    costs = list(map(cost, LOADS))
    text = [
        table(["Set", "Measured, of that", "Within 10%"], holds),
        table(["With authentication and limits", "Rate", "CPU for a message", "Within 5%"], costs),
    ]
    return "\n\n".join(text), all(one[-1] == word(True) for one in holds + costs)
