"""A finished factor as the writers see it: rows that come a block at a time, and what they stand for."""

import io
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xxhash

from matrixops.ingest import mode_names
from matrixops.ingest.legends import headings_of, legend_of
from matrixops.matrix import Matrix
from matrixops.runs.state import State
from matrixops.storage.stores import Store, Stored
from pipelines.results.export.replacing import durable

CHUNK_VALUES = 2**20


@dataclass(frozen=True, eq=False)
class Mode:
    """One mode of an input. Factors that have a row for each of its indices share it."""

    name: str
    size: int
    of_tensor: bool
    ids: np.ndarray | None  # None stands for 0, 1, 2...
    names: np.ndarray | None  # what to show, where that is not the id

    @classmethod
    def open(cls, store: Store, folder: str, mode: int) -> "Mode":
        matrix = Matrix.open(store, folder)
        legend, of_tensor = legend_of(store, matrix, mode), len(matrix.shape) > 2
        return cls(
            headings_of(mode_names(matrix))[mode], matrix.shape[mode], of_tensor, legend.ids, legend.names
        )

    def ids_at(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.ids is None else self.ids[rows]

    def names_at(self, rows: np.ndarray) -> list[str]:
        return list(map(str, (self.ids_at(rows) if self.names is None else self.names[rows]).tolist()))


@dataclass(frozen=True, eq=False)
class Factor:
    name: str
    stored: Stored
    store: Store
    mode: Mode | None  # None where its rows are components, as in S
    shape: tuple[int, int]
    dtype: np.dtype

    @property
    def is_bias(self) -> bool:
        return self.name.endswith("_bias")

    @property
    def has_components(self) -> bool:
        return self.mode is not None and not self.is_bias

    def chunks(self) -> Iterator[tuple[int, np.ndarray]]:
        """The number of a first row, and some rows from there. A factor may be larger than memory."""
        first, step = 0, max(CHUNK_VALUES // self.shape[1], 1)
        for piece in self.stored.pieces(self.store):
            for start in range(0, len(piece), step):
                yield first + start, piece[start : start + step]
            first += len(piece)


def open_factors(store: Store, state: State) -> list[Factor]:
    modes = {place: Mode.open(store, *place) for place in set(state.modes.values())}
    factors = []
    for name, stored in state.factors.items():
        mode, first = modes[state.modes[name]] if name in state.modes else None, next(stored.pieces(store))
        shape = mode.size if mode else len(first), first.shape[1]
        factors.append(Factor(name, stored, store, mode, shape, first.dtype))
    return factors


def write_npy(folder: str, factor: Factor) -> str:
    """Returns the file's checksum."""
    header, checksum = io.BytesIO(), xxhash.xxh3_64()
    layout = {"descr": factor.dtype.str, "fortran_order": False, "shape": factor.shape}
    np.lib.format.write_array_header_1_0(header, layout)
    with durable(f"{folder}/{factor.name}.npy") as file:
        checksum.update(header.getvalue())
        file.write(header.getvalue())
        for _, rows in factor.chunks():
            checksum.update(content := rows.reshape(-1).view(np.uint8).data)
            file.write(content)
    return checksum.hexdigest()
