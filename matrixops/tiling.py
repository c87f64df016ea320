"""How a job reads a factor that it needs whole: broadcast if it fits, and otherwise streamed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from matrixops import arrays
from matrixops.job import Context
from matrixops.kernels.rows import Tile, Tiles
from matrixops.storage.stores import Store, Stored


@dataclass(frozen=True)
class StoredFactor:
    """A dense matrix in a store, cut by rows. It is plain data, so it can be a job's argument."""

    folder: str
    name: str
    cuts: Sequence[int]
    width: int
    dtype: str

    @property
    def stored(self) -> Stored:
        return Stored(self.folder, self.name, len(self.cuts) - 1)

    @property
    def nbytes(self) -> int:
        return self.cuts[-1] * self.width * np.dtype(self.dtype).itemsize

    def tiles(self, store: Store) -> Tiles:
        """Its blocks, read again each time that they are walked."""
        return _Stream(store, self)

    def whole(self, context: Context, broadcast: bool) -> Tiles:
        """A broadcast factor is one tile, which all the calls in this process share."""
        if not broadcast:
            return self.tiles(context.store)
        if self.stored.blocks == 1:
            return list(self.tiles(context.store))
        return context.shared(self.stored.address, lambda: self._joined(context.store))

    def _joined(self, store: Store) -> Tiles:
        rows = arrays.empty((self.cuts[-1], self.width), self.dtype)
        for tile in self.tiles(store):
            rows[tile.start : tile.stop] = tile.rows
        return [Tile(0, len(rows), arrays.frozen(rows))]

    def rows(self, store: Store, start: int, stop: int) -> np.ndarray:
        """Some rows of one block."""
        index = int(np.searchsorted(self.cuts, start, side="right")) - 1
        first = self.cuts[index]
        return store.read(self.folder, self.name, index)["values"][start - first : stop - first]


@dataclass(frozen=True)
class _Stream:
    store: Store
    factor: StoredFactor

    def __iter__(self) -> Iterator[Tile]:
        for start, rows in zip(self.factor.cuts, self.factor.stored.pieces(self.store), strict=False):
            yield Tile(start, self.factor.cuts[-1], rows)
