"""Latencies as the loads report them: pairs of nanoseconds and a count, in rising order."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator

Histogram = list[list[int]]


def merge(histograms: Iterable[Histogram]) -> Histogram:
    counts: Counter[int] = Counter()
    for value, count in itertools.chain.from_iterable(histograms):
        counts[value] += count
    return [list(pair) for pair in sorted(counts.items())]


def quantile_us(histogram: Histogram, quantile: float) -> float:
    """Infinite if nothing came in the time, as when a broker acks nothing while it drains a backlog."""
    if not histogram:
        return math.inf
    totals = list(itertools.accumulate(count for _, count in histogram))
    return histogram[bisect.bisect_left(totals, quantile * totals[-1])][0] / 1000


def curve(histogram: Histogram) -> Iterator[tuple[float, float, int]]:
    """Quantiles, five to each halving of what is left, with their microseconds and running counts."""
    totals = list(itertools.accumulate(count for _, count in histogram))
    for tick in range(5 * totals[-1].bit_length()):
        quantile = 1 - 0.5 ** (tick / 5)
        index = bisect.bisect_left(totals, quantile * totals[-1])
        yield quantile, histogram[index][0] / 1000, totals[index]


def hgrm(histogram: Histogram) -> str:
    """HdrHistogram's percentile distribution, in milliseconds as its plotters expect."""
    total, most = sum(count for _, count in histogram), histogram[-1][0] / 1e6
    mean = sum(value / 1e6 * count for value, count in histogram) / total
    deviation = math.sqrt(
        sum((value / 1e6 - mean) ** 2 * count for value, count in histogram) / total
    )
    lines = [f"{'Value':>12} {'Percentile':>14} {'TotalCount':>10} {'1/(1-Percentile)':>14}", ""]
    for quantile, micros, count in curve(histogram):
        lines.append(
            f"{micros / 1000:12.3f} {quantile:2.12f} {count:10d} {1 / (1 - quantile):14.2f}"
        )
    lines.append(f"{most:12.3f} {1:2.12f} {total:10d}")
    lines.append(f"#[Mean    = {mean:12.3f}, StdDeviation   = {deviation:12.3f}]")
    lines.append(f"#[Max     = {most:12.3f}, Total count    = {total:12d}]")
    return "\n".join(lines) + "\n"
