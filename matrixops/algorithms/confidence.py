"""Least squares over every cell, with more confidence in the entries (Hu, Koren and Volinsky, 2008).

A cell with weight w > 0 has preference 1 and confidence 1 + alpha w. Any other has preference 0 and
confidence 1, and all those together cost only a Gram matrix.
"""

from collections.abc import Iterator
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

AHEAD, ONE = np.uint64(16), np.uint64(1)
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
    out, width = arrays.empty(U.shape, U.dtype), lanes(U.shape[1])
    gram, direction = frozen(gram.astype(U.dtype)), arrays.empty((1, U.shape[1]), U.dtype)
    numbers = U.dtype.type(alpha), U.dtype.type(l2_each)
    for span, part, others in _batches(W, V):
        _solve(*part, *numbers, frozen(U[span]), others, gram, out[span], steps, direction, width)
    return out


def add_excess(out: Array, W: Piece, U: Array, V: Tiles, alpha: float) -> None:
    """What the entries' errors come to, beyond those that they would have as zeros."""
    for span, part, others in _batches(W, V):
        out += _excess(*part, alpha, frozen(U[span]), others, lanes(U.shape[1]))


def _batches(W: Piece, V: Tiles) -> Iterator[tuple[slice, Sparse, Array]]:
    """Some rows, and what their indices point into: V, or if that is streamed, a row of it for each entry."""
    W, first = from_block(rows.sparse(to_block(W), keep_zeros=False)), next(iter(V))
    assert isinstance(W, Sparse)
    if len(first.rows) == first.size:
        yield slice(None), Sparse(*map(frozen, W)), frozen(first.rows)
        return
    for start, stop in rows.spans(W.indptr, batch_bytes([V]) * 16 // first.rows[0].nbytes):
        part = row_range(W, start, stop)
        places = part._replace(indices=np.arange(len(part.indices), dtype=np.int32))
        yield slice(start, stop), Sparse(*map(frozen, places)), frozen(rows_at(part.indices, V))


@bare_kernel
def _solve(
    indptr: Array, indices: Array, weights: Array, alpha: float, l2_each: float, U: Array, V: Array,
    gram: Array, out: Array, steps: int, direction: Array, width: Lanes,
) -> None:  # fmt: skip
    last, one = np.uint64(len(indices) - 1), np.float32(1)
    for i in range(len(U)):
        start, stop = np.uint64(indptr[i]), np.uint64(indptr[i + 1])
        u, residual, l2 = load(U, i, 0, width), zero(U, width), l2_each - l2_each
        for t in range(len(gram)):
            residual = residual - U[i, t] * load(gram, t, 0, width)
        for e in range(start, stop):
            prefetch(V, indices[min(e + AHEAD, last)], 0, width)
            v, extra = load(V, np.uint32(indices[e]), 0, width), alpha * weights[e]
            residual = residual + (extra + one * (weights[e] > 0) - extra * total(u * v)) * v
            l2 += l2_each * weights[e]
        residual = residual - l2 * u
        d, first = residual, total(residual * residual)
        square = first
        for _ in range(steps):
            store(direction, 0, 0, d)
            Ad = l2 * d
            for t in range(len(gram)):
                Ad = Ad + direction[0, t] * load(gram, t, 0, width)
            scaled = d * alpha
            for e in range(start, stop):
                v = load(V, np.uint32(indices[e]), 0, width)
                Ad = Ad + (weights[e] * total(scaled * v)) * v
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
