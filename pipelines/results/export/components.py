"""What a factor says about each component: its length, its most distinctive rows, and its profile."""

from dataclasses import dataclass

import numpy as np

from matrixops.arrays import frozen
from matrixops.kernels.compiling import kernel
from pipelines.results.export.factors import Factor, Mode

TOP = 20
PRINTED_NAMES = 10
PROFILE_POINTS = 240

Array = np.ndarray


@dataclass(frozen=True)
class Top:
    """A component's most distinctive rows, best first."""

    rows: Array
    values: Array
    scores: Array


@dataclass(frozen=True)
class Survey:
    factor: Factor
    mode: Mode
    lengths: Array  # of the columns
    top: list[Top]
    profile: Array | None  # for a tensor: the lowest and the highest value in each stretch of rows

    def names(self, component: int) -> list[str]:
        return self.mode.names_at(self.top[component].rows)


def survey(factor: Factor) -> Survey:
    assert factor.mode
    lengths = np.sqrt(sum(np.einsum("ij,ij->j", rows, rows, dtype=float) for _, rows in factor.chunks()))
    profile = _profile(factor) if factor.mode.of_tensor else None
    return Survey(factor, factor.mode, lengths, _top(factor, lengths), profile)


def _top(factor: Factor, lengths: Array) -> list[Top]:
    """Of columns scaled to unit length, so that a light component has names too."""
    shape, scales = (factor.shape[1], TOP), 1 / np.where(lengths > 0, lengths, 1)
    numbers, values, scores = np.zeros(shape, np.int64), np.zeros(shape), np.zeros(shape)
    for first, rows in factor.chunks():
        _enter(frozen(rows), first, scales, numbers, values, scores)
    return [Top(*(line[k, scores[k] > 0] for line in (numbers, values, scores))) for k in range(len(scores))]


@kernel
def _enter(rows: Array, first: int, scales: Array, numbers: Array, values: Array, scores: Array) -> None:
    """Insert each row into the lists of the components for which it is among the most distinctive.

    The score is g s^3, where g is a value and s its share of the row's positive values. That is g for a row
    of one component alone. A row that is large everywhere scores little, and 0 where it is below its mean.
    """
    rank, bars = len(scales), scores[:, -1].copy()
    least_share = (1 + 1e-9) / rank if rank > 1 else 0.0
    for i in range(len(rows)):
        total, better = 0.0, 0
        for k in range(rank):
            total += max(rows[i, k] * scales[k], 0.0)
        each = 1 / total if total > 0 else 0.0
        for k in range(rank):  # without a branch, since most rows enter no list
            g = rows[i, k] * scales[k]
            better += (g * each > least_share) & (g * (g * each) ** 3 > bars[k])
        for k in range(rank if better else 0):
            g = rows[i, k] * scales[k]
            score = g * (g * each) ** 3 if g * each > least_share else 0.0
            if score > bars[k]:
                at = TOP - 1
                while at and scores[k, at - 1] < score:
                    numbers[k, at], values[k, at] = numbers[k, at - 1], values[k, at - 1]
                    scores[k, at] = scores[k, at - 1]
                    at -= 1
                numbers[k, at], values[k, at], scores[k, at] = first + i, rows[i, k], score
                bars[k] = scores[k, -1]


def _profile(factor: Factor) -> Array:
    size, rank = factor.shape
    points = min(size, PROFILE_POINTS)
    low, high = np.full((points, rank), np.inf), np.full((points, rank), -np.inf)
    for first, rows in factor.chunks():
        at, starts = np.unique(np.arange(first, first + len(rows)) * points // size, return_index=True)
        low[at] = np.minimum(low[at], np.minimum.reduceat(rows, starts))
        high[at] = np.maximum(high[at], np.maximum.reduceat(rows, starts))
    return np.stack([low, high])


def by_mode(surveys: list[Survey]) -> list[Survey]:
    """One for each mode, the features before the samples, since they say more about a component.

    The first factor is that of the samples. Of two on one mode, as Convex-NMF's W and G, the later counts.
    """
    last = list({found.mode: found for found in surveys}.values())
    return last if any(found.mode.of_tensor for found in last) else last[1:] + last[:1]


def topics(surveys: list[Survey]) -> dict[str, list[list[str]]]:
    """For each factor that describes the components, the top names of each."""
    shown = by_mode(surveys)
    if len(shown) > 1 and not any(found.mode.of_tensor for found in shown):
        shown.pop()
    return {found.factor.name: [found.names(k) for k in range(len(found.top))] for found in shown}


def topic_lines(top: dict[str, list[list[str]]]) -> list[str]:
    """`topics` for a terminal, which would obey the control characters in a name."""
    lines, count = [], PRINTED_NAMES if len(top) == 1 else PRINTED_NAMES // 2
    for factor, components in top.items():
        lines.append(f"Top names in {factor}:")
        for k, names in enumerate(components):
            shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in ", ".join(names[:count]))
            lines.append(f"{k:>3}  {shown or '(nothing stands out)'}")
    return lines
