"""Counts the instructions of running processes with `perf stat`. Many VMs have no such counter."""

import functools
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager

from processes import started

STAT = ["perf", "stat", "--field-separator=,", "--event=instructions"]
INTERVAL_MS = 100
STOP_TIMEOUT_S = 10


@functools.cache
def is_available() -> bool:
    if not shutil.which("perf"):
        return False
    done = subprocess.run([*STAT, "true"], check=False, capture_output=True, text=True)
    return any(line[:1].isdigit() for line in done.stderr.splitlines())


def rate_in(output: str, from_s: float, to_s: float) -> float | None:
    """The count a second, over those of perf's intervals that lie wholly between the two times."""
    counts: dict[float, float] = {}
    for fields in (line.strip().split(",") for line in output.splitlines()):
        if len(fields) > 1 and fields[0][:1].isdigit():
            # A hybrid CPU has a line for each kind of core. An idle interval is "<not counted>".
            count = float(fields[1]) if fields[1][:1].isdigit() else 0
            counts[float(fields[0])] = counts.get(float(fields[0]), 0) + count
    ends = [end for end in counts if from_s <= end <= to_s]
    total = sum(counts[end] for end in ends[1:])
    return total / (ends[-1] - ends[0]) if total else None


class InstructionCounter:
    def __init__(self, pids: list[int]) -> None:
        self.pids, self.began, self.output = pids, 0.0, ""

    @contextmanager
    def counting(self) -> Iterator[None]:
        if not is_available():
            yield
            return
        command = [*STAT, f"--interval-print={INTERVAL_MS}", "--pid", ",".join(map(str, self.pids))]
        with started(command, stderr=subprocess.PIPE) as process:
            self.began = time.time()
            yield
            process.send_signal(signal.SIGINT)
            _, self.output = process.communicate(timeout=STOP_TIMEOUT_S)

    def rate(self, began: float, seconds: float) -> float | None:
        """Instructions a second in that stretch, or None if they were not counted."""
        # perf's clock starts a little after the process, so the last interval is left out.
        from_s = began - self.began
        return rate_in(self.output, from_s, from_s + seconds - INTERVAL_MS / 1000)
