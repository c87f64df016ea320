"""The pieces of a matrix that kernels work on: some rows of it, sparse or dense."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from matrixops.arrays import frozen
from matrixops.storage.blocks import Block

CACHED_BATCH_BYTES = 2**19


class Sparse(NamedTuple):
    """Compressed rows, as in a block of X."""

    indptr: np.ndarray
    indices: np.ndarray
    values: np.ndarray

    def with_values(self, values: np.ndarray) -> Self:
        return self._replace(values=frozen(values))


Piece = np.ndarray | Sparse


class Tile(NamedTuple):
    """Consecutive rows of a dense matrix that has `size` rows in all."""

    start: int
    size: int
    rows: np.ndarray

    @property
    def stop(self) -> int:
        return self.start + len(self.rows)


# A whole matrix: one tile if it is broadcast, else its blocks, read as they are needed.
Tiles = Iterable[Tile]


def from_block(block: Block) -> Piece:
    return (
        Sparse(block["indptr"], block["indices"], block["values"]) if "indptr" in block else block["values"]
    )


def to_block(piece: Piece) -> Block:
    return piece._asdict() if isinstance(piece, Sparse) else {"values": piece}


def stored_values(piece: Piece) -> np.ndarray:
    return piece.values if isinstance(piece, Sparse) else piece


def row_of_entries(indptr: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(len(indptr) - 1, dtype=np.int32), np.diff(indptr))


def row_range(piece: Piece | range, start: int, stop: int) -> Any:
    """Some of the rows, as views of the same type."""
    if not isinstance(piece, Sparse):
        return piece[start:stop]
    indptr = piece.indptr[start : stop + 1].astype(np.int64, copy=False)
    span = slice(indptr[0], indptr[-1])
    return Sparse(frozen(indptr - indptr[0]), piece.indices[span], piece.values[span])


def batch_bytes(factors: Iterable[Tiles]) -> int:
    """Of rows to gather at a time: what stays in the cache, or a block's worth if each batch reads them all.

    Blocks are cut for the budget, so batches of their size keep to it too.
    """
    streamed = [next(iter(tiles)).rows.nbytes for tiles in factors if not isinstance(tiles, list)]
    return min(max([CACHED_BATCH_BYTES, *streamed]), 2**25)


def rows_at(indices: np.ndarray, tiles: Tiles) -> np.ndarray:
    """A copy of some rows of a matrix."""
    rows = None
    for tile in tiles:
        if len(tile.rows) == tile.size:
            return tile.rows.take(indices, axis=0)
        rows = np.empty((len(indices), tile.rows.shape[1]), tile.rows.dtype) if rows is None else rows
        inside = np.flatnonzero((indices >= tile.start) & (indices < tile.stop))
        rows[inside] = tile.rows[indices[inside] - tile.start]
    assert rows is not None
    return rows
