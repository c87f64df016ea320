"""What a factor says about each component: its length, its most distinctive rows, and its profile."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from matrixops.arrays import frozen
from matrixops.kernels.compiling import kernel
from pipelines.results.export.factors import Factor, Mode
from pipelines.summary import SCORES

TOP = 20
PRINTED_NAMES = 10
MOST_COMPONENTS = 48  # in a report
SIGNED = 0.1  # the share of its squares that a column has below zero, on average
PROFILE_POINTS = 120
FEWEST_POINTS = 6
NEIGHBOURS = 2000
SMOOTH = 0.5  # the correlation of a row with the next
DATE = re.compile(r"[12]\d{3}-\d\d(-\d\d)?")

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
    bottom: list[Top]  # if the factor is signed, the weaker ends; `top` has the stronger
    profile: Array | None  # where the order of rows means something: the extremes of each stretch of them

    def names(self, component: int) -> list[str]:
        return self.mode.names_at(self.top[component].rows)

    def shares(self, rows: Array, weights: Any = 1) -> Array:
        """Of each component in these rows. A signed factor has no shares, and gives its values."""
        values = self.factor.take(rows) * weights
        totals = abs(values).sum(axis=1, keepdims=True)
        return values if self.bottom else abs(values) / np.where(totals > 0, totals, 1)


def survey(factor: Factor, support: Array | None = None) -> Survey:
    """With the `support` of each row, one that rests on few entries does not lead."""
    assert factor.mode
    squares, below = np.zeros(factor.shape[1]), np.zeros(factor.shape[1])
    for _, rows in factor.chunks():
        squares += np.einsum("ij,ij->j", rows, rows, dtype=float)
        if rows.min(initial=0) < 0:
            below += np.einsum("ij,ij->j", rows, np.minimum(rows, 0), dtype=float)
    lengths, is_signed = np.sqrt(squares), (below / np.where(squares > 0, squares, 1)).mean() > SIGNED
    is_signed = is_signed and factor.name != SCORES  # those say how far above the average a column is
    profile = _profile(factor) if _is_ordered(factor) else None
    top = _top(factor, lengths, support, 1, by_value=is_signed or profile is not None)
    bottom = _top(factor, lengths, support, -1, by_value=True) if is_signed else []
    for k, other in enumerate(bottom):  # a component's sign is arbitrary
        if other.scores.max(initial=0) > top[k].scores.max(initial=0):
            top[k], bottom[k] = other, top[k]
    return Survey(factor, factor.mode, lengths, top, bottom, profile)


def _top(factor: Factor, lengths: Array, support: Array | None, sign: int, by_value: bool) -> list[Top]:
    """Of columns scaled to unit length, so that a light component has names too."""
    shape, scales = (factor.shape[1], TOP), sign / np.where(lengths > 0, lengths, 1)
    numbers, values, scores = np.zeros(shape, np.int64), np.zeros(shape), np.zeros(shape)
    for first, rows in factor.chunks():
        weights = np.empty(0, np.float32) if support is None else support[first : first + len(rows)]
        _enter(frozen(rows), first, scales, weights, by_value, numbers, values, scores)
    return [Top(*(line[k, scores[k] > 0] for line in (numbers, values, scores))) for k in range(len(scores))]


def _is_ordered(factor: Factor) -> bool:
    """Dates are. So are bare numbers, if neighbours have like values, as wavelengths do and users do not."""
    assert (mode := factor.mode)
    if mode.size < FEWEST_POINTS or not (mode.of_tensor or mode.number):
        return False
    rows = next(factor.chunks())[1][:NEIGHBOURS, :MOST_COMPONENTS]
    if all(DATE.fullmatch(name) for name in mode.names_at(np.arange(min(len(rows), FEWEST_POINTS)))):
        return True
    if (
        mode.ids is not None
        and mode.ids.dtype.hasobject
        or mode.names is not None
        or len(rows) < FEWEST_POINTS
    ):
        return False
    rows = rows - rows.mean(axis=0, dtype=float)
    squares = (rows * rows).sum(axis=0)
    return bool(np.median((rows[1:] * rows[:-1]).sum(axis=0) / np.where(squares > 0, squares, 1)) > SMOOTH)


@kernel
def _enter(
    rows: Array,
    first: int,
    scales: Array,
    weights: Array,
    by_value: bool,
    numbers: Array,
    values: Array,
    scores: Array,
) -> None:
    """Insert each row into the lists of the components for which it is among the most distinctive.

    The score is g s^3, where g is a value and s its share of the row's positive values. That is g for a row
    of one component alone. A row that is large everywhere scores little, and 0 where it is below its mean.
    A signed component shares nothing out, and a curve is known by its peaks, so those go `by_value`: g.
    Any `weights` multiply the scores.
    """
    rank, bars, own = len(scales), scores[:, -1].copy(), np.empty(len(scales))
    least_share = (1 + 1e-9) / rank if rank > 1 else 0.0
    for i in range(len(rows)):
        weight = weights[i] if len(weights) else 1.0
        total, better = 0.0, 0
        for k in range(rank):
            total += max(rows[i, k] * scales[k], 0.0)
        each = 1 / total if total > 0 else 0.0
        for k in range(rank):  # without a branch, since most rows enter no list
            g = rows[i, k] * scales[k]
            share = 1.0 if by_value else g * each
            own[k] = weight * g * share**3 * (share > least_share)
            better += own[k] > bars[k]
        for k in range(rank if better else 0):
            score = own[k]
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
