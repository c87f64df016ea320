"""A finished factor as the writers see it: rows that come a block at a time, and what they stand for."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import xxhash

from matrixops.ingest import mode_names
from matrixops.ingest.legends import Legend, headings_of, legend_of
from matrixops.matrix import Matrix
from matrixops.runs.folder import DATA
from matrixops.storage.stores import Store
from pipelines.results.export.replacing import durable
from pipelines.results.fitted import padded
from pipelines.summary import Summary

CHUNK_VALUES = 2**20
MAIN = f"{DATA}/matrix"


@dataclass(frozen=True, eq=False)
class Mode:
    """One mode of an input. Factors that have a row for each of its indices share it."""

    name: str
    size: int
    number: int | None  # in --data; None for a mode that only side data has
    of_tensor: bool
    ids: np.ndarray | None  # None stands for 0, 1, 2...
    names: np.ndarray | None  # what to show, where that is not the id

    @classmethod
    def open(cls, store: Store, folder: str, mode: int, number: int | None) -> "Mode":
        """A mode that side data shares has that data's ids, which begin with those of --data."""
        matrix = named = Matrix.open(store, folder)
        legend = legend_of(store, matrix, mode)
        if number is not None and folder != MAIN and legend.ids is not None:
            named = Matrix.open(store, MAIN)
            legend = Legend(legend.ids, padded(legend_of(store, named, number).names, legend.ids))
        name = headings_of(mode_names(named))[mode if named is matrix or number is None else number]
        return cls(name, matrix.shape[mode], number, len(named.shape) > 2, legend.ids, legend.names)

    def ids_at(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.ids is None else self.ids[rows]

    def names_at(self, rows: np.ndarray) -> list[str]:
        return list(map(str, (self.ids_at(rows) if self.names is None else self.names[rows]).tolist()))


@dataclass(frozen=True, eq=False)
class Factor:
    name: str
    pieces: Callable[[], Iterator[np.ndarray]]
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
        for piece in self.pieces():
            for start in range(0, len(piece), step):
                yield first + start, piece[start : start + step]
            first += len(piece)

    def take(self, numbers: np.ndarray) -> np.ndarray:
        found = np.empty((len(numbers), self.shape[1]))
        for first, rows in self.chunks():
            is_here = (first <= numbers) & (numbers < first + len(rows))
            found[is_here] = rows[numbers[is_here] - first]
        return found


def open_factors(
    store: Store, pieces: dict[str, Callable[[], Iterator[np.ndarray]]], summary: Summary
) -> list[Factor]:
    places = {name: (folder, mode) for name, (folder, mode) in summary["modes"].items()}
    numbers = {place: place[1] for place in places.values() if place[0] == MAIN}
    numbers |= {places[name]: number for number, name in enumerate(summary.get("main_factors", ()))}
    modes = {place: Mode.open(store, *place, numbers.get(place)) for place in set(places.values())}
    factors = []
    for name, each in pieces.items():
        mode, first = modes[places[name]] if name in places else None, next(each())
        factors.append(
            Factor(name, each, mode, (mode.size if mode else len(first), first.shape[1]), first.dtype)
        )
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
