"""The targets of AMQP, and the tables that amqp.py prints. A ratio is taken within a round."""

import verdicts
from rounds import Round
from systems import RABBITMQ, System
from transaction_targets import Columns, runs_table
from verdicts import Verdict, either, judge, ratios_of, values_of

OURS = System("Geminga", "geminga", "rabbitmq")
SYSTEMS = [OURS, RABBITMQ]
KINDS = ["quorum", "classic"]
COLUMNS: Columns = {
    "per_s": ("A second", 1),
    "cpu_us": ("Broker CPU for a message, us", 1),
    "p50_us": ("Confirm p50, ms", 1e-3),
    "p99_us": ("Confirm p99, ms", 1e-3),
    "load_busy": ("Load's CPU, % busy", 100),
    "mib": ("Resident MiB", 1),
}


def label(system: System, row: str, kind: str = "") -> str:
    return f"{row}, {f'RabbitMQ {kind}'.strip() if system.is_peer else system.label}"


def judged(rounds: list[Round]) -> list[Verdict]:
    def against(work: str, row: str, kind: str, name: str, bound: float) -> Verdict:
        ratios = ratios_of(rounds, *(f"{label(one, row, kind)}: {name}" for one in SYSTEMS))
        is_floor = name == "per_s"
        target = f"at {'least' if is_floor else 'most'} {bound:g} times RabbitMQ's"
        return judge(work, target, ratios, " times", bound, is_floor=is_floor)

    busy = values_of(rounds, f"{label(OURS, 'rate')}: load_busy", 100)
    return [
        either(
            against("Rate, against a quorum queue", "rate", "quorum", "per_s", 10),
            judge("", "PerfTest's CPU at least 90% busy", busy, "% busy", 90, is_floor=True),
        ),
        against("CPU for a message, against a quorum queue", "rate", "quorum", "cpu_us", 0.1),
        against("CPU for a message, against a classic queue", "rate", "classic", "cpu_us", 0.2),
        *(
            against(f"Lone confirm's {at}, against a {kind} queue", "lone", kind, f"{at}_us", 1)
            for kind in KINDS
            for at in ("p50", "p99")
        ),
        against("Exclusive queues a second", "exclusive", "", "per_s", 1),
        against("Memory with idle queues", "idle", "", "mib", 0.1),
        against("Memory with a backlog", "backlog", "", "mib", 0.1),
    ]


def report(rounds: list[Round]) -> str:
    labels = sorted({name.partition(": ")[0] for figures in rounds for name in figures})
    return f"{verdicts.report(judged(rounds))}\n\n{runs_table(rounds, 'Run', labels, COLUMNS)}"
