"""A blocked matrix or tensor: its description, its blocks, and where it is cut.

Block `i` of the name `X` holds the rows from `cuts[0][i]` up to `cuts[0][i + 1]`. It is either

- dense (matrices only): `values`, rows by columns; or
- sparse: `indptr` (int64, from 0), `indices` (int32; one column for each further mode of a tensor, flat for
  a matrix) and `values`. Entries are sorted by their indices, then by value.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any, Self, TypedDict

import numpy as np

from matrixops.budget import FLOOR, MB, Budget, format_size
from matrixops.errors import Refusal
from matrixops.storage import blocks
from matrixops.storage.stores import Store

MAX_SIZE = 2**31 - 1  # of one mode; indices are int32
MOST_SMALL_BLOCKS = 512  # in one mode, under a budget below the floor


class Details(TypedDict, total=False):
    """What reading the input found out. Each list has an item for each mode."""

    modes: list[str]  # the header's names for them
    axes: list[list[str]]  # which of "ids" and "names" are stored
    transposed: bool
    weighting: str
    complete: bool  # the input lists every cell
    duplicates: int  # entries whose cell was listed before
    repeats: bool  # whether those were kept, rather than summed
    zeros: int  # stored values that are zero
    gaps: int  # stored values that are NaN
    empty: list[int]  # indices without an entry
    dropped: list[int]  # ids that were not among the known ones
    shared: list[int]  # known ids that the input has too
    chosen_from: int  # the columns before --keep-columns
    positions: list[int]  # the size before any filter, of a mode that had no ids
    samples: list[str]  # the names of those that were joined, with which the ids of their rows start
    unmeasured: list[int]  # known columns that an input which declares its own does not have
    withheld: int  # the seed of the pattern of cells that were held out, and so are missing
    read_as: dict[str, Any]  # the reading options that new data for a model of this matrix inherits


@dataclass(frozen=True)
class Matrix:
    folder: str  # holds the blocks of X
    shape: tuple[int, ...]
    cuts: tuple[tuple[int, ...], ...]  # for each mode; the blocks of its factor are cut there too
    dtype: str
    dense: bool
    entries: int
    total: float  # of the values
    squares: float  # ||X||^2
    minimum: float  # of the stored values
    maximum: float
    details: Details

    @property
    def entry_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize + (0 if self.dense else 4 * (len(self.shape) - 1))

    def block_entries(self, blocks: int) -> int:
        """Of a large one among so many blocks. Their cuts are balanced, though not exactly."""
        return min(self.entries, math.ceil(1.25 * self.entries / blocks))

    def save(self, store: Store, folder: str) -> None:
        with store.publish(folder) as write:
            write("matrix", 0, blocks.from_json(asdict(self)))

    @classmethod
    def open(cls, store: Store, folder: str) -> Self:
        fields = blocks.to_json(store.read(folder, "matrix"))
        return cls(**fields | {"shape": tuple(fields["shape"]), "cuts": tuple(map(tuple, fields["cuts"]))})


@dataclass(frozen=True)
class Layout:
    """Chooses cuts from the data, the rank and the stated budget, never from threads or free memory."""

    memory: int
    rank: int
    dtype: str

    def cuts(self, shape: tuple[int, ...], indptr: np.ndarray) -> tuple[tuple[int, ...], ...]:
        """Cuts for every mode, given the running count of entries by row."""
        entries = int(indptr[-1])
        self.check(shape, entries)
        rows = self._row_cuts(shape, indptr)
        turned = entries if len(shape) == 2 else 0  # only a matrix is ever stored by its columns
        # Modes of one size share their cuts, so that one factor can stand on both, as in X ~ F F^T.
        return rows, *(rows if size == shape[0] else self.even_cuts(size, turned) for size in shape[1:])

    def check(self, shape: Sequence[int], entries: int) -> None:
        """A tiny budget is fine for tiny data. For more, it is a slip that would make a flood of files."""
        count = max(entries // self.block_entries, max(shape) // self.block_rows)
        if self.memory < FLOOR and count > MOST_SMALL_BLOCKS:
            raise Refusal(
                f"--memory {format_size(self.memory)} would cut this data into some {count:,} blocks. "
                f"Use --memory {FLOOR // MB}MB or more."
            )

    @property
    def block_rows(self) -> int:
        return max(Budget(self.memory).factor_block // (self.rank * np.dtype(self.dtype).itemsize), 16)

    @property
    def block_entries(self) -> int:
        return self._entries_in(Budget(self.memory).data_block)

    def _entries_in(self, size: int) -> int:
        return max(size // (4 + np.dtype(self.dtype).itemsize), 1024)

    def _row_cuts(self, shape: tuple[int, ...], indptr: np.ndarray) -> tuple[int, ...]:
        entries = int(indptr[-1])
        # Each block sends a whole factor of partial sums, which its entries must outweigh.
        worthwhile = max(entries // max(2**19, 48 * max(shape[1:])), 2 if entries > 2**16 else 1)
        count = max(min(2 ** int(math.log2(worthwhile)), 32), math.ceil(entries / self.block_entries))
        balanced = np.searchsorted(indptr, np.arange(1, count) * entries // count).tolist()
        bounds = pairwise(sorted({0, *balanced, shape[0]}))
        return 0, *(cut for start, stop in bounds for cut in _divide(start, stop, self.block_rows))

    def even_cuts(self, size: int, entries: int) -> tuple[int, ...]:
        parts = min(2 ** int(math.log2(max(size * self.rank // 2**15, 1))), 8)
        parts = max(parts, math.ceil(entries / self._entries_in(Budget(self.memory).transposed_block)))
        return 0, *_divide(0, size, min(math.ceil(size / parts), self.block_rows))


def _divide(start: int, stop: int, longest: int) -> list[int]:
    count = math.ceil((stop - start) / longest)
    return [start + (stop - start) * part // count for part in range(1, count + 1)]
