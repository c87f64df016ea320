"""The pieces of a matrix that kernels work on: some rows of it, sparse or dense."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from matrixops.arrays import frozen
from matrixops.storage.blocks import Block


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


def row_range(piece: Piece | range, start: int, stop: int) -> Piece | range:
    if not isinstance(piece, Sparse):
        return piece[start:stop]
    first, last = piece.indptr[start], piece.indptr[stop]
    indptr = frozen(piece.indptr[start : stop + 1] - first)
    return Sparse(indptr, piece.indices[first:last], piece.values[first:last])
