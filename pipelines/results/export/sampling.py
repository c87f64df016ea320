"""What a few blocks of the data say about its rows and columns. A report cannot afford a pass over all."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from matrixops.matrix import Matrix
from matrixops.storage.blocks import Block
from matrixops.storage.stores import Store

MOST_ENTRIES = 2**22  # that are read, unless one block has more
ROWS = 1000


def spread(size: int, count: int) -> np.ndarray:
    """Up to `count` indices, evenly over the range."""
    return np.unique(np.linspace(0, size - 1, min(count, size)).round().astype(np.int64))


@dataclass(frozen=True)
class Sample:
    store: Store
    matrix: Matrix

    def _chosen(self) -> np.ndarray:
        count = len(self.matrix.cuts[0]) - 1
        return spread(count, max(count * MOST_ENTRIES // self.matrix.entries, 1))

    def _blocks(self) -> Iterator[tuple[int, Block]]:
        for index in self._chosen().tolist():
            yield self.matrix.cuts[0][index], self.store.read(self.matrix.folder, "X", index)

    def row_sizes(self, by_entries: bool) -> tuple[np.ndarray, np.ndarray]:
        """Some rows in order, and the total or the number of entries of each."""
        numbers, sizes, each = [], [], max(ROWS // len(self._chosen()), 1)
        for first, block in self._blocks():
            values, bounds = block["values"], block.get("indptr")
            for row in spread(len(values) if bounds is None else len(bounds) - 1, each).tolist():
                own = values[row] if bounds is None else values[bounds[row] : bounds[row + 1]]
                numbers.append(first + row)
                sizes.append(np.count_nonzero(own) if by_entries else own.sum())
        return np.array(numbers), np.array(sizes, float)

    def support(self, mode: int, size: int) -> np.ndarray | None:
        """For each of `size` ids, from near 0 for one with a single entry to near 1 for a well-known one."""
        if self.matrix.dense:
            return None
        counts = np.zeros(size, np.float32)
        if mode == 0:  # the rows of the other blocks count as usual ones
            counts[: self.matrix.shape[0]] = self.matrix.entries / self.matrix.shape[0]
        for first, block in self._blocks():
            if mode == 0:
                counts[first : first + len(block["indptr"]) - 1] = np.diff(block["indptr"])
            elif len(indices := block["indices"]):
                counts += np.bincount(indices.reshape(len(indices), -1)[:, mode - 1], minlength=size)
        usual = np.square(counts, dtype=float).sum() / max(counts.sum(dtype=float), 1)  # of an entry's id
        return np.sqrt(counts / (counts + max(usual, 1)), dtype=np.float32)
