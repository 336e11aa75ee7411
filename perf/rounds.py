"""What the measuring scripts share: where and how long to measure, and medians with a range."""

import math
import statistics
from dataclasses import dataclass
from pathlib import Path

import load_host
from processes import HOST, pinned

Round = dict[str, float]


@dataclass(frozen=True)
class Setup:
    binary: str
    directory: Path
    broker_cpus: list[int]
    load_cpus: list[int]
    seconds: float
    warm_up_s: float
    is_quick: bool
    # The paths of its server and its bench.
    iggy: tuple[Path, Path] | None = None
    is_long: bool = False
    # Of `geminga bench`.
    threads: int = 1
    # The address that brokers listen on and advertise.
    host: str = HOST
    # The prefix that runs a command on the load's host, and how far that host's clock is ahead.
    load_via: tuple[str, ...] = ()
    load_clock_offset_s: float = 0

    @property
    def data(self) -> Path:
        return self.directory / "data"

    @property
    def listening_flags(self) -> list[str]:
        """Geminga's flags for listening on `host`."""
        return [] if self.host == HOST else ["--bind", self.host, "--allow-unauthenticated=true"]

    def as_load(self, command: list[str]) -> list[str]:
        """The command that runs it on the load's host and CPUs."""
        return load_host.through(self.load_via, pinned(self.load_cpus, command))


def labelled(label: str, figures: Round) -> Round:
    return {f"{label}: {name}": value for name, value in figures.items()}


def alternating(pairs: int) -> list[bool]:
    """Whether each run is the control's. Every other pair is reversed, so a steady drift cancels out."""
    return [run % 4 in (0, 3) for run in range(2 * pairs)]


def spread(values: list[float], unit: str = "", digits: int | None = None) -> str:
    """Without `digits` it shows about three figures."""
    median = statistics.median(values)
    if digits is None:
        digits = 0 if median >= 100 else 1 if median >= 10 else 2 if median >= 0.1 else 3
    low, middle, high = (
        "never" if math.isinf(value) else f"{value:,.{digits}f}"
        for value in (min(values), median, max(values))
    )
    return f"{middle}{unit} ({low} to {high})" if len(values) > 1 else f"{middle}{unit}"


def table(head: list[str], rows: list[list[str]]) -> str:
    def line(cells: list[str]) -> str:
        return "| " + " | ".join(" ".join(cell.replace("|", "/").split()) for cell in cells) + " |"

    return "\n".join([line(head), "|" + "---|" * len(head), *map(line, rows)])


def word(is_met: bool) -> str:
    return "yes" if is_met else "**no**"
