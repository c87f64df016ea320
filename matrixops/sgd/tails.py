"""A data set's mean and variance with its extreme values capped, and the histogram that they come from.

A few huge values would otherwise set the size of every step, and their errors would throw their rows far off.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from matrixops.job import Context, Job, Runner, reference
from matrixops.matrix import Matrix
from matrixops.storage.blocks import Block

EXTREME = 6  # standard deviations from the mean
HEAVY = 0.75  # tails are heavy if capping the extreme values leaves less than this share of the variance
BULK = 0.99  # the share of the values that is never capped
ERROR_SHARE = (
    0.4  # of the values' cap; with more, a row that has a few huge values predicts huge ones elsewhere
)
BINS = 2**16  # one for each value of a float32's upper half
CHUNK = 2**17  # values at a time


class Bulk(NamedTuple):
    mean: float
    variance: float
    error_cap: float | None = None  # None if the tails are not heavy


def moments(matrix: Matrix) -> Bulk:
    """Of all the values."""
    mean, square = matrix.total / matrix.entries, matrix.squares / matrix.entries
    return Bulk(mean, max(square - mean**2, square * 1e-14))


def bulk(runner: Runner, matrix: Matrix, folder: str) -> Bulk:
    """If the tails are heavy, the moments after capping the values at EXTREME of their own deviations."""
    whole = moments(matrix)
    deviation = math.sqrt(whole.variance)
    if max(matrix.maximum - whole.mean, whole.mean - matrix.minimum) <= EXTREME * deviation:
        return whole
    work = reference(count_values), len(matrix.cuts[0]) - 1, reference(add_counts), 1
    arguments, peak = {"mean": whole.mean, "deviation": deviation}, 32 * (CHUNK + BINS)
    runner.run([Job("Histogram", "the values by size", folder, *work, {"X": matrix.folder}, arguments, peak)])
    mean, variance, cap = _winsorized(runner.store.read(folder, "counts")["counts"])
    if variance > HEAVY:
        return whole
    return Bulk(whole.mean + mean * deviation, variance * whole.variance, ERROR_SHARE * cap * deviation)


def count_values(context: Context, index: int) -> Iterator[tuple[int, Block]]:
    values, counts = context.read("X", index)["values"], np.zeros(BINS, np.int64)
    for start in range(0, len(values), CHUNK):
        away = values[start : start + CHUNK].astype(float) - context.arguments["mean"]
        scores = (away / context.arguments["deviation"]).astype(np.float32)
        counts += np.bincount(scores.view(np.uint32) >> 16, minlength=BINS)
    yield 0, {"counts": counts}


def add_counts(context: Context, key: int, records: Iterator[Block]) -> None:
    context.write("counts", key, {"counts": sum(record["counts"] for record in records)})  # type: ignore[dict-item]


def _winsorized(counts: np.ndarray) -> tuple[float, float, float]:
    """The mean, the variance and the cap of standard scores, from their histogram."""
    bins = np.flatnonzero(counts)
    scores = (bins << 16 | 1 << 15).astype(np.uint32).view(np.float32).astype(float)
    shares, mean, variance = counts[bins] / counts.sum(), 0.0, 1.0
    # Where nearly all values are equal, the others are what there is to learn.
    others = np.where(shares < shares.max(), shares, 1e-9)
    least = np.quantile(abs(scores - scores[shares.argmax()]), BULK, weights=others, method="inverted_cdf")
    for _ in range(30):
        cap = max(EXTREME * math.sqrt(variance), float(least))
        capped = scores.clip(mean - cap, mean + cap)
        mean = float(shares @ capped)
        variance = float(shares @ (capped - mean) ** 2)
    return mean, variance, cap
