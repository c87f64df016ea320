"""Products of some rows of X with factors: X G, X^T F, and F G^T at the entries of X."""

from collections.abc import Iterator

import numpy as np

from matrixops import arrays
from matrixops.arrays import frozen
from matrixops.kernels.compiling import kernel
from matrixops.kernels.entrywise import divide
from matrixops.kernels.rows import Piece, Sparse, Tile, Tiles
from matrixops.kernels.vectors import Lanes, lanes, load, prefetch, store, total, zero

STRIP_BYTES = 256  # of a factor's row at a time: what the registers hold
NEAR_BYTES = 2**19  # a larger factor misses the nearest caches, so its rows are fetched ahead
AHEAD, ONE = np.uint64(12), np.uint64(1)

Array = np.ndarray


def gather(X: Piece, G: Tiles) -> np.ndarray:
    """X G"""
    out = None
    for tile in G:
        if not isinstance(X, Sparse):
            product = X[:, tile.start : tile.stop] @ tile.rows
        else:
            product = arrays.empty((len(X.indptr) - 1, tile.rows.shape[1]), tile.rows.dtype)
            entries = _entries(X, tile)
            for column, width, far in strips(tile.rows):
                _gather(*entries, X.values, frozen(tile.rows), product, column, width, far)
        out = product if out is None else np.add(out, product, out=out)
    assert out is not None
    return out


def scatter(out: Tile, X: Piece, F: np.ndarray) -> None:
    """out += X^T F"""
    if not isinstance(X, Sparse):
        out.rows[...] += (F.T @ X[:, out.start : out.stop]).T
        return
    entries = _entries(X, out)
    for column, width, far in strips(out.rows):
        _scatter(*entries, X.values, frozen(F), out.rows, column, width, far)


def sample(X: Piece, F: np.ndarray, G: Tiles, under: bool = False) -> Piece:
    """F G^T where X has entries, or with `under`, X / (F G^T)."""
    if not isinstance(X, Sparse):
        product = np.hstack([F @ tile.rows.T for tile in G])
        return divide(X, product) if under else product
    out = np.empty(len(X.values), F.dtype)
    for tile in G:
        entries = _entries(X, tile)
        for column, width, far in strips(tile.rows):
            divides = under and column + len(width) == F.shape[1]
            _sample(*entries, X.values, frozen(F), frozen(tile.rows), out, column, width, far, divides)
    return X.with_values(out)


def strips(factor: Array) -> Iterator[tuple[int, Lanes, bool]]:
    """The first column and the width of each strip, and whether to fetch ahead."""
    rank, strip = factor.shape[1], STRIP_BYTES // factor.itemsize
    for column in range(0, rank, strip):
        yield column, lanes(min(strip, rank - column)), factor.nbytes > NEAR_BYTES


def _entries(X: Sparse, tile: Tile) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Where each row's entries in the tile's columns start and stop, their indices, and the first column."""
    starts = X.indptr[:-1] if tile.start == 0 else frozen(_first_at(X.indptr, X.indices, tile.start))
    stops = X.indptr[1:] if tile.stop == tile.size else frozen(_first_at(X.indptr, X.indices, tile.stop))
    return starts, stops, X.indices, tile.start


@kernel
def _first_at(indptr: np.ndarray, indices: np.ndarray, column: int) -> np.ndarray:
    found = np.empty(len(indptr) - 1, np.int64)
    for i in range(len(found)):
        low, high = indptr[i], indptr[i + 1]
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if indices[middle] < column else (low, middle)
        found[i] = low
    return found


# Unsigned positions spare numba's check for a negative index on every entry.
@kernel
def _gather(
    starts: Array, stops: Array, indices: Array, first: int, values: Array,
    G: Array, out: Array, column: int, width: Lanes, far: bool,
) -> None:  # fmt: skip
    last = np.uint64(len(indices) - 1)
    for i in range(len(starts)):
        even = odd = zero(G, width)  # two sums, so that one addition need not wait for the last
        p, stop = np.uint64(starts[i]), np.uint64(stops[i])
        if p < stop:
            while p + ONE < stop:
                if far:
                    prefetch(G, indices[min(p + AHEAD, last)] - first, column, width)
                    prefetch(G, indices[min(p + AHEAD + ONE, last)] - first, column, width)
                even = even + values[p] * load(G, indices[p] - first, column, width)
                odd = odd + values[p + ONE] * load(G, indices[p + ONE] - first, column, width)
                p += ONE + ONE
            # Whether an entry is left is a coin toss, which costs more as a branch than as a factor.
            even = even + values[stop - ONE] * (p < stop) * load(
                G, indices[stop - ONE] - first, column, width
            )
        store(out, i, column, even + odd)


@kernel
def _scatter(
    starts: Array, stops: Array, indices: Array, first: int, values: Array,
    F: Array, out: Array, column: int, width: Lanes, far: bool,
) -> None:  # fmt: skip
    last = np.uint64(len(indices) - 1)
    for i in range(len(starts)):
        row = load(F, i, column, width)
        for p in range(np.uint64(starts[i]), np.uint64(stops[i])):
            if far:
                prefetch(out, indices[min(p + AHEAD, last)] - first, column, width)
            j = indices[p] - first
            store(out, j, column, load(out, j, column, width) + values[p] * row)


@kernel
def _sample(
    starts: Array, stops: Array, indices: Array, first: int, values: Array,
    F: Array, G: Array, out: Array, column: int, width: Lanes, far: bool, divides: bool,
) -> None:  # fmt: skip
    last = np.uint64(len(indices) - 1)
    for i in range(len(starts)):
        row = load(F, i, column, width)
        for p in range(np.uint64(starts[i]), np.uint64(stops[i])):
            if far:
                prefetch(G, indices[min(p + AHEAD, last)] - first, column, width)
            product = total(row * load(G, indices[p] - first, column, width))
            if column:
                product += out[p]
            out[p] = values[p] / product if divides and product != 0 else product
