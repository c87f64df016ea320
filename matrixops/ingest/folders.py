"""The folders that Ingest and Generate write, as inputs."""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from matrixops.ingest import legends, rows
from matrixops.ingest.finishing import Cuts, cuts_for, describe, finish_job, kept_cuts
from matrixops.ingest.options import Needs
from matrixops.ingest.source import Chunk, OpenedInput
from matrixops.job import Runner, reference
from matrixops.matrix import Layout, Matrix
from matrixops.runs.checkpoints import BLOCKS
from matrixops.storage.paths import files_at, location
from matrixops.storage.stores import Store
from matrixops.store import FileStore

INGESTED = f"{BLOCKS}/ingested"  # the `folder` of those tasks, below their --out


def is_ingested(path: str) -> bool:
    return files_at(path).exists(f"{path}/{INGESTED}/matrix")


@dataclass(frozen=True)
class Ingested:
    store: FileStore
    matrix: Matrix

    @classmethod
    def open(cls, path: str, folder: str = INGESTED) -> "Ingested":
        store = FileStore(location(path))
        return cls(store, replace(Matrix.open(store, f"{folder}/matrix"), folder=f"{folder}/blocks"))

    @property
    def blocks(self) -> str:
        return self.store.path(self.matrix.folder)

    def source(self) -> OpenedInput:
        matrix = self.matrix
        found = {mode: legends.legend_of(self.store, matrix, mode) for mode in range(len(matrix.shape))}
        return OpenedInput(
            self.store.root,
            "rows",
            list(matrix.shape),
            matrix.entries,
            reader=reference(read_block),
            setup=self.store.root,
            blocks=self.blocks,
            parts=list(range(len(matrix.cuts[0]) - 1)),
            modes=legends.mode_names(matrix),
            axes={mode: legend for mode, legend in found.items() if len(legend)},
            complete=matrix.details["complete"],
            declares="gene" in legends.mode_names(matrix),
        )

    def verify(self) -> None:
        self.store.read(self.matrix.folder, "summary")
        for index in self.source().parts:  # which reads the ids
            self.store.read(self.matrix.folder, "X", index)

    def meets(self, needs: Needs, lowest: float, highest: float) -> bool:
        """Whether its entries are already what sorting them again would give."""
        matrix, details = self.matrix, self.matrix.details
        if details["gaps"] or matrix.minimum < lowest or matrix.maximum > highest:
            return False
        if matrix.dense:
            return needs.absent != "missing" and worth_dense(matrix.entries - details["zeros"], matrix.shape)
        return needs.absent != "zero" or not (details["repeats"] or details["zeros"])

    def adopt(self, runner: Runner, layout: Layout, folder: str) -> Matrix:
        """The same entries below `folder`, linked if their blocks suit the layout, and copied if not."""
        store, matrix, blocks = runner.store, self.matrix, f"{folder}/blocks"
        summary = self.store.read(matrix.folder, "summary")
        cuts, largest = cuts_for(layout, matrix.shape, summary["counts"], matrix.dense)
        if self.store.has(whole := f"{posixpath.dirname(matrix.folder)}/whole"):
            if not store.has(f"{folder}/whole/matrix"):
                adopted = Ingested.open(self.store.root, whole).adopt(runner, layout, f"{folder}/whole")
                adopted.save(store, f"{folder}/whole/matrix")
            cuts = kept_cuts(
                layout, Matrix.open(store, f"{folder}/whole/matrix").cuts, matrix.shape[1], matrix.entries
            )
        elif self._suits(layout, summary["counts"], cuts):
            cuts = tuple(matrix.cuts[0] if mode[-1] == matrix.shape[0] else mode for mode in cuts)
        if not (cuts[0] == matrix.cuts[0] and layout.dtype == matrix.dtype and self._link(store, blocks)):
            old, root = list(matrix.cuts[0]), self.store.root
            runner.run([finish_job(self.blocks, old, cuts, largest, matrix.dense, layout, blocks, root=root)])
        legends.copy_legends(self.store, matrix, store, folder)
        return describe(store, blocks, cuts, layout.dtype, matrix.dense, matrix.details)

    def _suits(self, layout: Layout, counts: np.ndarray, wanted: Cuts) -> bool:
        own = np.array(self.matrix.cuts[0])
        largest, allowed = (np.add.reduceat(counts, cuts[:-1]).max() for cuts in (own, wanted[0]))
        small_enough = np.diff(own).max() <= layout.block_rows and largest <= 1.05 * allowed
        return small_enough and len(own) - 1 <= 2 * (len(wanted[0]) - 1)

    def _link(self, store: Store, folder: str) -> bool:
        if not isinstance(store, FileStore) or not (store.files.maps and self.store.files.maps):
            return False
        for index in range(len(self.matrix.cuts[0]) - 1):
            self.store.read(self.matrix.folder, "X", index)  # checks it, so that no damage is passed on
        with store.staging() as staged:
            for name in self.store.names(self.matrix.folder):
                if not store.files.link(self.store.path(f"{self.matrix.folder}/{name}"), f"{staged}/{name}"):
                    return False
            store.commit(staged, folder)
        return True


def worth_dense(nonzeros: int, shape: Any) -> bool:
    """BLAS beats the sparse kernels until most cells are zeros."""
    return nonzeros * 8 > shape[0] * shape[1]


def read_block(root: str, index: int, size: int) -> Iterator[Chunk]:
    block = FileStore(root).read(f"{INGESTED}/blocks", "X", index)
    yield from map(Chunk, rows.slices(block, size))
