"""The matricised tensor times Khatri-Rao product, which is to CP what X G and X^T F are to NMF."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from matrixops import arrays
from matrixops.arrays import frozen
from matrixops.expressions import Expr, at_entries, rowwise, summed
from matrixops.kernels import products
from matrixops.kernels.compiling import kernel
from matrixops.kernels.entrywise import divide
from matrixops.kernels.rows import Sparse, Tile, Tiles, batch_bytes, row_of_entries, rows_at
from matrixops.kernels.vectors import Lanes, load, store, total, zero

Array = np.ndarray


def mttkrp(X: Expr, factors: Sequence[Expr], mode: int) -> Expr:
    """Row i is the sum, over the entries with index i in `mode`, of x times the other factors' rows."""
    others = [factor for other, factor in enumerate(factors) if other != mode]
    if len(others) == 1:
        return (X.T if mode else X) @ others[0]
    shape, symbol = (
        factors[mode].shape,
        f"X({mode + 1}) ({' o '.join(f'{{{i + 1}}}' for i in range(len(others)))})",
    )
    if mode == 0:
        return rowwise(gather, X, *others, shape=shape, symbol=symbol, whole=tuple(range(1, len(factors))))
    return summed(
        scatter, X, *others, shape=shape, symbol=symbol, whole=tuple(range(2, len(factors))), mode=mode
    )


def fitted(X: Expr, factors: Sequence[Expr], under: bool = False) -> Expr:
    """The sum of the factors' outer products where X has entries, or with `under`, X over that."""
    if len(factors) == 2:
        return X / (factors[0] @ factors[1].T) if under else at_entries(X, *factors)
    whole, symbol = tuple(range(2, len(factors) + 1)), "({} / fit)" if under else "fit"
    return rowwise(sample, X, *factors, shape=X.shape, symbol=symbol, whole=whole, under=under)


def sample(X: Sparse, U: Array, *others: Tiles, under: bool) -> Sparse:
    out = np.zeros(len(X.values), U.dtype)
    if (factors := _broadcast(others)) is not None:
        for column, width, _ in products.strips(U):
            _sample(X.indptr, X.indices, frozen(U), factors, out, column, width)
    else:
        owners, count = row_of_entries(X.indptr), max(batch_bytes(others) // U[0].nbytes, 1)
        for batch in (slice(start, start + count) for start in range(0, len(out), count)):
            out[batch] = reduce(np.multiply, map(rows_at, X.indices[batch].T, others), U[owners[batch]]).sum(
                1
            )
    return X.with_values(divide(X.values, out) if under else out)


def gather(X: Sparse, *others: Tiles) -> Array:
    first = next(iter(others[0])).rows
    out = arrays.zeros((len(X.indptr) - 1, first.shape[1]), first.dtype)
    if (factors := _broadcast(others)) is None:
        target = Tile(0, len(out), out)
        _add_streamed(target, row_of_entries(X.indptr), X.values, list(zip(X.indices.T, others, strict=True)))
        return out
    for column, width, _ in products.strips(out):
        _gather(X.indptr, X.indices, X.values, factors, out, column, width)
    return out


def scatter(out: Tile, X: Sparse, U: Array, *others: Tiles, mode: int) -> None:
    if (factors := _broadcast(others)) is None or len(out.rows) < out.size:
        indices = [row_of_entries(X.indptr), *X.indices.T]
        target = indices.pop(mode)
        _add_streamed(out, target, X.values, list(zip(indices, ([Tile(0, len(U), U)], *others), strict=True)))
        return
    for column, width, _ in products.strips(out.rows):
        _scatter(X.indptr, X.indices, X.values, frozen(U), factors, mode - 1, out.rows, column, width)


def _broadcast(factors: Sequence[Tiles]) -> tuple[Array, ...] | None:
    firsts = [next(iter(tiles)) for tiles in factors]
    return tuple(frozen(tile.rows) for tile in firsts) if all(t.stop == t.size for t in firsts) else None


def _add_streamed(out: Tile, target: Array, values: Array, factors: list[tuple[Array, Tiles]]) -> None:
    """For factors too large to hold: a batch of entries meets their blocks one at a time."""
    wanted = np.flatnonzero((target >= out.start) & (target < out.stop))
    count = max(batch_bytes(tiles for _, tiles in factors) // out.rows[0].nbytes, 1)
    for batch in (wanted[start : start + count] for start in range(0, len(wanted), count)):
        rows = reduce(np.multiply, (rows_at(indices[batch], tiles) for indices, tiles in factors))
        one_each = Sparse(*map(frozen, (np.arange(len(batch) + 1), target[batch], values[batch])))
        products.scatter(out, one_each, rows)


@kernel
def _sample(
    indptr: Array, indices: Array, U: Array, factors: tuple[Array, ...], out: Array, column: int, width: Lanes
) -> None:
    for i in range(len(U)):
        row = load(U, i, column, width)
        for p in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            term = row
            for other in range(len(factors)):
                term = term * load(factors[other], indices[p, other], column, width)
            out[p] += total(term)


@kernel
def _gather(
    indptr: Array, indices: Array, values: Array, factors: tuple[Array, ...],
    out: Array, column: int, width: Lanes,
) -> None:  # fmt: skip
    for i in range(len(out)):
        row = zero(out, width)
        for p in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            term = values[p] * load(factors[0], indices[p, 0], column, width)
            for other in range(1, len(factors)):
                term = term * load(factors[other], indices[p, other], column, width)
            row = row + term
        store(out, i, column, row)


@kernel
def _scatter(
    indptr: Array, indices: Array, values: Array, U: Array, factors: tuple[Array, ...],
    target: int, out: Array, column: int, width: Lanes,
) -> None:  # fmt: skip
    for i in range(len(U)):
        row = load(U, i, column, width)
        for p in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            term = values[p] * row
            for other in range(len(factors)):
                at = indices[p, np.uint64(other + (other >= target))]
                term = term * load(factors[other], at, column, width)
            j = indices[p, np.uint64(target)]
            store(out, j, column, load(out, j, column, width) + term)
