import itertools
from dataclasses import dataclass

import numpy as np
import pytest

from matrixops.ingest import Needs, Reading, ids, ingest
from matrixops.ingest.legends import legend_of
from matrixops.matrix import Layout, Matrix
from matrixops.store import FileStore
from tasks.engines.local import LocalEngine
from tasks.engines.session import Session


@dataclass
class Loaded:
    store: FileStore
    matrix: Matrix

    def blocks(self):
        return [self.store.read(self.matrix.folder, "X", n) for n in range(len(self.matrix.cuts[0]) - 1)]

    def coordinates(self):
        """Read back as matrixops.matrix describes the blocks."""
        found = []
        for start, block in zip(self.matrix.cuts[0], self.blocks(), strict=False):
            rows = start + np.repeat(np.arange(len(block["indptr"]) - 1), np.diff(block["indptr"]))
            found.append((np.column_stack([rows, block["indices"]]), block["values"]))
        return tuple(map(np.concatenate, zip(*found, strict=True)))

    def array(self):
        if self.matrix.dense:
            return np.concatenate([block["values"] for block in self.blocks()])
        array, (cells, values) = np.zeros(self.matrix.shape), self.coordinates()
        np.add.at(array, tuple(cells.T), values)
        return array

    def entries(self):
        cells, values = self.coordinates()
        columns = [np.array(self.ids(mode), object)[index] for mode, index in enumerate(cells.T)]
        return list(zip(*columns, values.tolist(), strict=True))

    def ids(self, mode):
        return ids(self.store, self.matrix, mode).tolist()

    def names(self, mode):
        return legend_of(self.store, self.matrix, mode).names.tolist()

    def bits(self):
        matrix = self.matrix
        arrays = [(name, array.tobytes()) for block in self.blocks() for name, array in block.items()]
        return matrix.shape, matrix.cuts, matrix.total, matrix.squares, arrays


@pytest.fixture
def load(tmp_path):
    """Ingests into a fresh folder. `memory` is the runner's, and `cut_for` the layout's."""
    numbers = itertools.count()

    def run(source, absent="zero", memory=2**30, cut_for=2**30, threads=2, dtype="float64", **options):
        needs = Needs("NMF", options.pop("nonnegative", False), absent, options.pop("tensors", True))
        given = {name: options.pop(name, None) for name in ("known", "fitted")}
        store = FileStore(str(options.pop("out", tmp_path / f"run{next(numbers)}")))
        runner, folder = Session(store, LocalEngine(threads, memory)), options.pop("folder", "data")
        reading, layout = Reading(**options), Layout(cut_for, 4, dtype)
        return Loaded(store, ingest(runner, source, reading, needs, layout, folder, *given.values()))

    return run


@pytest.fixture
def write(tmp_path):
    def run(name, contents):
        (path := tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return str(path)

    return run
