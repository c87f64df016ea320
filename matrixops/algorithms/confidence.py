"""Least squares over every cell, with more confidence in the entries (Hu, Koren and Volinsky, 2008).

A cell with weight w > 0 has preference 1 and confidence 1 + alpha w. Any other has preference 0 and
confidence 1, and all those together cost only a Gram matrix.
"""

from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Any

import numpy as np

from matrixops import arrays
from matrixops.arrays import frozen
from matrixops.expressions import Expr, rowwise, summed
from matrixops.ingest import rows
from matrixops.kernels.compiling import bare_kernel
from matrixops.kernels.rows import Piece, Sparse, Tiles, batch_bytes, from_block, row_range, rows_at, to_block
from matrixops.kernels.vectors import Lanes, lanes, load, prefetch, store, total, zero

Array = np.ndarray

AHEAD = np.uint64(16)
RUN = np.uint64(32)  # entries whose rows stay in the nearest cache from one loop to the next
SETTLED = 1e-24  # of the first residual's square; further steps would only follow rounding


def conjugate_gradient(W: Expr, U: Expr, V: Expr, alpha: float, l2: float, steps: int) -> Expr:
    """So many steps from each row u towards the solution of (V^T C V + l2 mean(c) I) u = V^T C p."""
    gram = V.T @ V + l2 * np.eye(int(V.shape[1]))
    options: dict[str, Any] = {"alpha": alpha, "l2_each": l2 * alpha / int(V.shape[0]), "steps": steps}
    return rowwise(solve_rows, W, U, V, gram, shape=U.shape, symbol="CG({0}, {2})", whole=(2,), **options)


def weighted_error(W: Expr, U: Expr, V: Expr, alpha: float) -> Expr:
    """The sum of c (p - u v)^2 over all cells."""
    at_entries = summed(add_excess, W, U, V, shape=(1, 1), symbol="error({})", whole=(2,), alpha=alpha)
    return at_entries + ((U.T @ U) * (V.T @ V)).sum()


def solve_rows(W: Piece, U: Array, V: Tiles, gram: Array, alpha: float, l2_each: float, steps: int) -> Array:
    """`l2_each` is the penalty that each unit of a row's weights adds to the one in `gram`."""
    out, direction = arrays.empty(U.shape, U.dtype), arrays.empty((1, U.shape[1]), U.dtype)
    shares = np.empty(RUN, U.dtype)

    def solve(span: slice, part: Sparse, others: Array, gram: Array, *numbers: float) -> None:
        given = *map(frozen, part), *map(U.dtype.type, numbers), frozen(U[span]), frozen(others)
        _solve(*given, frozen(gram.astype(U.dtype)), out[span], steps, direction, shares, lanes(U.shape[1]))

    for span, is_long, batches in _spans(W, V):
        if not is_long:
            solve(span, *next(batches), gram, alpha, l2_each)
            continue
        # Its sums are made first. They then stand for one entry, which adds nothing to the matrix.
        A, b = gram.astype(np.float64), np.zeros((1, len(gram)))
        for part, others in batches:
            w = part.values.astype(np.float64)
            A += (alpha * w * others.T) @ others + l2_each * w.sum() * np.eye(len(gram))
            b += (alpha * w + (w > 0)) @ others
        solve(span, _listed(np.ones(1, part.values.dtype), [0, 1]), b.astype(U.dtype), A, 0, 0)
    return out


def add_excess(out: Array, W: Piece, U: Array, V: Tiles, alpha: float) -> None:
    """What the entries' errors come to, beyond those that they would have as zeros."""
    for span, _, batches in _spans(W, V):
        for part, others in batches:
            out += _excess(
                *map(frozen, part), float(alpha), frozen(U[span]), frozen(others), lanes(U.shape[1])
            )


def _spans(W: Piece, V: Tiles) -> Iterator[tuple[slice, bool, Iterator[tuple[Sparse, Array]]]]:
    """Some rows, whether they are one row that takes several batches, and those batches.

    A batch has entries and what their indices point into: V, or if that is streamed, a row of it for each.
    """
    W, first = from_block(rows.sparse(to_block(W), keep_zeros=False)), next(iter(V))
    assert isinstance(W, Sparse)
    if len(first.rows) == first.size:
        yield slice(None), False, iter([(W, first.rows)])
        return
    most = max(batch_bytes([V]) // (2 * first.rows[0].nbytes), 1)
    long = np.flatnonzero(np.diff(W.indptr) > most)
    bounds = {*chain(*rows.spans(W.indptr, 16 * most)), *long.tolist(), *(long + 1).tolist()}
    for start, stop in pairwise(sorted(bounds)):
        part = row_range(W, start, stop)
        is_long = stop - start == 1 and len(part.indices) > most
        yield slice(start, stop), is_long, _gathered(part, V, most if is_long else None)


def _gathered(part: Sparse, V: Tiles, most: int | None) -> Iterator[tuple[Sparse, Array]]:
    if not most:
        yield _listed(part.values, part.indptr), rows_at(part.indices, V)
        return
    for first in range(0, len(part.indices), most):
        values = part.values[first : first + most]
        yield _listed(values, [0, len(values)]), rows_at(part.indices[first : first + most], V)


def _listed(values: Array, indptr: Any) -> Sparse:
    """Entries that each have a row of their own to point to."""
    return Sparse(np.asarray(indptr, np.int64), np.arange(len(values), dtype=np.int32), values)


@bare_kernel
def _solve(
    indptr: Array, indices: Array, weights: Array, alpha: float, l2_each: float, U: Array, V: Array,
    gram: Array, out: Array, steps: int, direction: Array, shares: Array, width: Lanes,
) -> None:  # fmt: skip
    last, one = np.uint64(len(indices) - 1), np.float32(1)
    for i in range(len(U)):
        start, stop = np.uint64(indptr[i]), np.uint64(indptr[i + 1])
        u, residual, l2 = load(U, i, 0, width), zero(U, width), l2_each - l2_each
        for t in range(len(gram)):
            residual = residual - U[i, t] * load(gram, t, 0, width)
        # The products and the sums take turns, since the registers cannot hold the vectors of both.
        for begin in range(start, stop, RUN):
            for e in range(begin, min(begin + RUN, stop)):
                prefetch(V, indices[min(e + AHEAD, last)], 0, width)
                miss = one - total(u * load(V, np.uint32(indices[e]), 0, width))
                shares[e - begin] = alpha * weights[e] * miss + one * (weights[e] > 0)
                l2 += l2_each * weights[e]
            for e in range(begin, min(begin + RUN, stop)):
                residual = residual + shares[e - begin] * load(V, np.uint32(indices[e]), 0, width)
        residual = residual - l2 * u
        d, first = residual, total(residual * residual)
        square = first
        for _ in range(steps):
            store(direction, 0, 0, d)
            Ad = l2 * d
            for t in range(len(gram)):
                Ad = Ad + direction[0, t] * load(gram, t, 0, width)
            for begin in range(start, stop, RUN):
                for e in range(begin, min(begin + RUN, stop)):
                    shares[e - begin] = (
                        alpha * weights[e] * total(d * load(V, np.uint32(indices[e]), 0, width))
                    )
                for e in range(begin, min(begin + RUN, stop)):
                    Ad = Ad + shares[e - begin] * load(V, np.uint32(indices[e]), 0, width)
            curvature = total(d * Ad)
            if not (curvature > 0 and square > SETTLED * first):
                break
            u, residual = u + (square / curvature) * d, residual - (square / curvature) * Ad
            previous, square = square, total(residual * residual)
            d = residual + (square / previous) * d
        store(out, i, 0, u if start < stop else zero(U, width))


@bare_kernel
def _excess(
    indptr: Array, indices: Array, weights: Array, alpha: float, U: Array, V: Array, width: Lanes
) -> float:
    last, found = np.uint64(len(indices) - 1), 0.0
    for i in range(len(U)):
        u = load(U, i, 0, width)
        for e in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            prefetch(V, indices[min(e + AHEAD, last)], 0, width)
            miss = 1.0 - total(u * load(V, np.uint32(indices[e]), 0, width))
            found += alpha * weights[e] * miss * miss + (weights[e] > 0) * (2 * miss - 1)
    return found
