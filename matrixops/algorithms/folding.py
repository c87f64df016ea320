"""Folds rows into a model: each row's own best loadings, with the other factors frozen."""

import operator
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np

from matrixops.algorithms.mttkrp import mttkrp
from matrixops.algorithms.observed import Cells
from matrixops.algorithms.quadratic import Space, Terms, Weights, minimise, solve_rows
from matrixops.algorithms.scaling import solve
from matrixops.expressions import Expr, rowwise, stored, transposed
from matrixops.ingest import rows
from matrixops.kernels.compiling import kernel
from matrixops.kernels.rows import Piece, Tiles, batch_bytes, rows_at, to_block

Array = np.ndarray

NEWTON_STEPS = 100
NEWTON_TOL = 1e-13  # of the decrease that a step promises, relative to the row's sum
SIMPLEX_WEIGHT = 1e6
DAMPING = 1e-9  # a row with fewer entries than components has a singular Hessian


def least_squares(
    X: Expr, others: Sequence[Expr], nonnegative: bool, l1: Weights = 0, l2: Weights = 0
) -> Expr:
    """Minimises |x - f B^T|^2 + 2 l1 |f| + l2 f^2, where B is the Khatri-Rao product of `others`."""
    shape, dtype = (X.shape[0], others[0].shape[1]), others[0].dtype
    bases = [B.astype("float64") for B in others]  # because solving magnifies rounding
    target = mttkrp(X, [stored("new", shape, dtype), *bases], 0)
    gram = reduce(operator.mul, (B.T @ B for B in bases))
    if not (nonnegative or l1 or l2):
        return solve(target, gram).astype(dtype)
    options: dict[str, Any] = {"l1": l1, "l2": l2, "nonnegative": nonnegative}
    solved = rowwise(solve_rows, target, gram, shape=shape, symbol="solve({})", **options)
    return solved.astype(dtype)


def least_divergence(cells: Cells, others: Sequence[Expr], l1: Weights = 0, l2: Weights = 0) -> Expr:
    """Minimises D(x || f B^T) + l1 f + l2 f^2 / 2 over f >= 0."""
    shape, whole = (cells.X.shape[0], others[0].shape[1]), tuple(range(2, len(others) + 2))
    sums = cells.sums([stored("new", shape, others[0].dtype), *others], 0)
    return rowwise(
        divergence_rows, cells.X, sums, *others, shape=shape, symbol="solve({})", whole=whole, l1=l1, l2=l2
    )


def least_listed_squares(
    X: Expr, others: Sequence[Expr], nonnegative: bool, l1: Weights = 0, l2: Weights = 0
) -> Expr:
    """least_squares() where absent cells are missing."""
    rank = int(others[0].shape[1])
    terms = {"l1": l1, "l2": l2, "l2_each": 0.0, "nonnegative": nonnegative, "simplex": False}
    lists = {name: np.broadcast_to(value, rank).tolist() for name, value in terms.items()}
    return least_observed_squares(transposed(X.T) if X.kind == "view" else X, others, rank, **lists, mean=0)


def least_observed_squares(X: Expr, others: Sequence[Expr], rank: int, **options: Any) -> Expr:
    """Like least_squares(), over each row's entries only. The options are those of observed_rows()."""
    shape, whole = (X.shape[0], rank + (others[0].shape[1] != rank)), tuple(range(1, len(others) + 1))
    return rowwise(observed_rows, X, *others, shape=shape, symbol="solve({})", whole=whole, **options)


def _batches(X: Piece, others: Sequence[Tiles], width: int) -> Iterator[tuple[slice, Array, Array, Array]]:
    """Some rows, their `indptr` and values, and for each entry the product of the frozen factors' rows."""
    block = rows.sparse(to_block(X), keep_zeros=False)
    for start, stop in rows.spans(block["indptr"], batch_bytes(others) * 2 // width):
        part = rows.cut(block, start, stop)
        found = map(rows_at, rows.further_indices(part), others)
        design = reduce(np.multiply, (each.astype(np.float64, copy=False) for each in found))
        yield slice(start, stop), part["indptr"], part["values"].astype(np.float64), design


def observed_rows(
    X: Piece, *others: Tiles, l1: list[float], l2: list[float], l2_each: list[float],
    nonnegative: list[bool], simplex: list[bool], mean: float, centres: list[float] | None = None,
) -> Array:  # fmt: skip
    """The lists have an item for each unknown. Further columns of `others` are offsets, which add up.

    `l2_each` is charged for each entry, and the unknowns marked in `simplex` sum to 1. The penalties pull
    unknowns to their `centres`, which must be 0 for those that are constrained.
    """
    first = next(iter(others[0])).rows
    terms, out = Terms.of(len(l1), l1, l2, nonnegative), np.zeros((rows.height(to_block(X)), len(l1)))
    each, summing = np.array(l2_each, np.float64), np.array(simplex, np.float64)
    for span, indptr, values, design in _batches(X, others, first.shape[1]):
        values -= mean + design[:, len(l1) :].sum(axis=1)
        if centres:
            values -= design[:, : len(l1)] @ centres
        _observed_rows(indptr, values, design, terms, each, summing, out[span], Space.of(len(l1)))
    if any(simplex):
        out[:, simplex] /= out[:, simplex].sum(axis=1, keepdims=True)
    return (out + centres if centres else out).astype(first.dtype, copy=False)


@kernel
def _observed_rows(
    indptr: Array,
    values: Array,
    A: Array,
    terms: Terms,
    each: Array,
    simplex: Array,
    out: Array,
    space: Space,
) -> None:
    size = out.shape[1]
    H, b = np.empty((size, size)), np.empty(size)
    for i in range(len(out)):
        H.fill(0)
        b.fill(0)
        for e in range(indptr[i], indptr[i + 1]):
            _add_entry(H, b, A[e], 1.0, values[e])
        scale = 0.0
        for t in range(size):
            H[t, t] += terms.l2[t] + each[t] * (indptr[i + 1] - indptr[i])
            scale += simplex[t] * (H[t, t] + abs(b[t]))
        if scale > 0:  # the sum is one more entry, which outweighs all others
            _add_entry(H, b, simplex, SIMPLEX_WEIGHT * scale, SIMPLEX_WEIGHT * scale)
        minimise(H, b, terms, out[i], space)
        if scale == 0:
            for t in range(size):
                out[i, t] += simplex[t]


def divergence_rows(X: Piece, sums: Array, *others: Tiles, l1: Weights, l2: Weights) -> Array:
    """`sums` are those of B's columns: one row for all, or one for each."""
    rank = sums.shape[1]
    terms, out = Terms.of(rank, 0, l2, True), np.zeros((rows.height(to_block(X)), rank))
    costs = out + sums + l1
    for span, indptr, values, design in _batches(X, others, rank):
        values[~design.any(axis=1)] = 0  # no loadings can explain an entry in a column that B leaves empty
        _divergence_rows(indptr, values, design, costs[span], terms, out[span], Space.of(rank))
    return out.astype(sums.dtype, copy=False)


@kernel
def _divergence_rows(
    indptr: Array, values: Array, G: Array, costs: Array, terms: Terms, out: Array, space: Space
) -> None:
    """Newton's method: each step goes towards the minimum, over f >= 0, of a quadratic model."""
    rank = out.shape[1]
    H, b, aim = np.empty((rank, rank)), np.empty(rank), np.empty(rank)
    now, aimed = np.empty(len(values)), np.empty(len(values))
    for i in range(len(out)):
        first, last = indptr[i], indptr[i + 1]
        x, A, f, p, q = values[first:last], G[first:last], out[i], now[first:last], aimed[first:last]
        total = x.sum()
        if total == 0:
            continue
        for t in range(rank):
            terms.l1[t] = costs[i, t]
            f[t] = total / rank / terms.l1[t] if terms.l1[t] > 0 else 0
        for _ in range(NEWTON_STEPS):
            _times(A, f, p)
            _quadratic_model(x, A, p, f, terms, H, b)
            minimise(H, b, terms, aim, space)
            _times(A, aim, q)
            if not _advance(x, p, q, f, aim, terms, NEWTON_TOL * total):
                break


@kernel
def _times(A: Array, f: Array, out: Array) -> None:
    for e in range(len(A)):
        total = 0.0
        for t in range(len(f)):
            total += A[e, t] * f[t]
        out[e] = total


@kernel
def _add_entry(H: Array, b: Array, a: Array, weight: float, pull: float) -> None:
    """H += weight a a^T and b += pull a"""
    for t in range(len(b)):
        if a[t] != 0:
            b[t] += pull * a[t]
            scaled = weight * a[t]
            for r in range(len(b)):
                H[t, r] += scaled * a[r]


@kernel
def _quadratic_model(x: Array, A: Array, p: Array, f: Array, terms: Terms, H: Array, b: Array) -> None:
    H.fill(0)
    b.fill(0)
    for e in range(len(x)):
        if x[e] > 0:
            _add_entry(H, b, A[e], x[e] / p[e] / p[e], 2 * x[e] / p[e])
    for t in range(len(f)):
        b[t] += DAMPING * H[t, t] * f[t]
        H[t, t] += DAMPING * H[t, t] + terms.l2[t]


@kernel
def _advance(x: Array, p: Array, q: Array, f: Array, aim: Array, terms: Terms, least: float) -> bool:
    """Move f towards `aim`, whose fitted values are p and q. False once too little is left to gain."""
    linear = square = 0.0
    for t in range(len(f)):
        linear += (terms.l1[t] + terms.l2[t] * f[t]) * (aim[t] - f[t])
        square += terms.l2[t] * (aim[t] - f[t]) ** 2 / 2
    slope, share = linear, 1.0
    for e in range(len(x)):
        if x[e] > 0:
            slope -= x[e] * (q[e] / p[e] - 1)
            if q[e] < p[e] / 10:  # from near zero, Newton's method only doubles a fitted value at each step
                share = min(share, 0.9 / (1 - q[e] / p[e]))
    while -slope * share > least:
        change = share * (linear + share * square)
        for e in range(len(x)):
            if x[e] > 0:
                change -= x[e] * np.log1p(share * (q[e] / p[e] - 1))
        if change < share * slope / 100:
            break
        share /= 2
    for t in range(len(f)):
        f[t] += share * (aim[t] - f[t])
    return -slope * share > least
