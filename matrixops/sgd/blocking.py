"""The job that sorts a data set's entries into patches, once for the whole run.

A file holds consecutive patches, as `indices` (rows within their blocks), `values` and `bounds`. The training
entries of patch p start at bounds[2p], and its held-out ones at bounds[2p + 1].
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from matrixops.arrays import frozen
from matrixops.job import Context, Job, reference
from matrixops.kernels.compiling import kernel
from matrixops.kernels.hashing import scramble
from matrixops.kernels.vectors import Lanes, lanes
from matrixops.matrix import Matrix
from matrixops.sgd.problem import DataSet, Problem, entry_bytes
from matrixops.sgd.strata import Patch, patch_number, rotation
from matrixops.storage.blocks import Block

# Entries are shuffled within runs of this many. A run's rows of the first mode then stay in cache.
RUN = 2**14

Array = np.ndarray


class Entries(NamedTuple):
    indices: Array
    values: Array
    training: int  # the others are held out

    def span(self, start: int, stop: int | None) -> tuple[Array, Array]:
        return self.indices[start:stop], self.values[start:stop]


def read_patch(context: Context, data: DataSet, patch: Patch) -> Entries:
    file, place = divmod(patch_number(patch, Problem.of(context).d), data.patches_per_file)
    return patch_in(context.read(data.name, file), place)


def patch_in(file: Block, place: int) -> Entries:
    start, held, stop = file["bounds"][2 * place : 2 * place + 3].tolist()
    return Entries(file["indices"][start:stop], file["values"][start:stop], held - start)


def blocking_job(problem: Problem, which: int, matrix: Matrix) -> Job:
    data, maps = problem.data_sets[which], len(matrix.cuts[0]) - 1
    largest = data.entries // min(maps, problem.files(data))
    return Job(
        "Stratify",
        f"the patches of {data.name}",
        data.folder,
        reference(deal),
        maps,
        reference(collect),
        problem.files(data),
        {"X": matrix.folder},
        {"problem": problem.json, "which": which, "cuts": matrix.cuts[0]},
        2 * largest * entry_bytes(data.order, problem.dtype),
    )


def deal(context: Context, index: int) -> Iterator[tuple[int, Block]]:
    problem, X = Problem.of(context), context.read("X", index)
    data, entries = problem.data_sets[context.arguments["which"]], len(X["values"])
    further = frozen(X["indices"].reshape(entries, data.order - 1))
    bounds = np.zeros(2 * problem.d**data.order + 1, np.int64)
    indices, values = np.empty((entries, data.order), np.uint32), np.empty_like(X["values"])
    sample = np.uint64(problem.seed), np.uint64(data.held * 2**63)
    source = context.arguments["cuts"][index], X["indptr"], further, X["values"]
    piles = np.empty(entries, np.uint32)
    _deal(*source, np.uint32(problem.d), *sample, piles, bounds, indices, values, lanes(data.order))
    for file in range(problem.files(data)):
        own = bounds[2 * file * data.patches_per_file :][: 2 * data.patches_per_file + 1]
        if own[-1] > own[0]:
            span = slice(own[0], own[-1])
            yield file, {"bounds": own - own[0], "indices": indices[span], "values": values[span]}


def collect(context: Context, file: int, records: Iterator[Block]) -> None:
    """Records come in the order of the input, so the result does not depend on how that was cut."""
    problem, pieces = Problem.of(context), list(records)
    data = problem.data_sets[context.arguments["which"]]
    first = file * data.patches_per_file
    piles = 2 * min(data.patches_per_file, problem.d**data.order - first)
    bounds = sum((piece["bounds"] for piece in pieces), np.zeros(piles + 1, np.int64))
    indices, values = np.empty((bounds[-1], data.order), np.uint32), np.empty(bounds[-1], problem.dtype)
    filled = bounds.copy()
    for piece in pieces:
        counts = np.diff(piece["bounds"])
        for pile in np.flatnonzero(counts).tolist():
            source = slice(*piece["bounds"][pile : pile + 2])
            target = slice(filled[pile], filled[pile] + counts[pile])
            indices[target], values[target] = piece["indices"][source], piece["values"][source]
        filled[:-1] += counts
    _shuffle(bounds, indices, values, np.uint64(problem.seed), 2 * first)
    context.write(data.name, file, {"bounds": bounds, "indices": indices, "values": values})


@kernel
def _deal(
    first: int, indptr: Array, further: Array, source: Array, d: np.uint32, seed: np.uint64, held: np.uint64,
    piles: Array, bounds: Array, indices: Array, values: Array, modes: Lanes,
) -> None:  # fmt: skip
    """A stable counting sort into two piles for each patch. A hash of its indices holds an entry out."""
    for row in range(len(indptr) - 1):
        for p in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            patch, bits = np.uint64(0), scramble(seed + np.uint64(1))
            for mode in range(len(modes)):
                index = np.uint32(further[p, mode - 1] if mode else first + row)
                block = np.uint64(index % d) + rotation(np.uint64(index // d), d)
                patch = patch * d + (block - d if block >= d else block)
                bits = scramble(bits + index)
            piles[p] = patch + patch + np.uint64(bits >> np.uint64(1) < held)
            bounds[piles[p]] += 1
    for pile in range(1, len(bounds)):
        bounds[pile] += bounds[pile - 1]
    for row in range(len(indptr) - 2, -1, -1):
        for p in range(indptr[row + 1] - 1, indptr[row] - 1, -1):
            bounds[piles[p]] -= 1
            at = np.uint64(bounds[piles[p]])
            values[at] = source[p]
            for mode in range(len(modes)):
                indices[at, mode] = np.uint32(further[p, mode - 1] if mode else first + row) // d


@kernel
def _shuffle(bounds: Array, indices: Array, values: Array, seed: np.uint64, first_pile: int) -> None:
    for pile in range(len(bounds) - 1):
        bits = scramble(scramble(seed) + np.uint64(first_pile + pile))
        for count in range(np.uint64(bounds[pile + 1] - bounds[pile])):
            p, within = np.uint64(bounds[pile]) + count, count % np.uint64(RUN)
            q = p - rotation(bits + count, within + np.uint64(1))
            values[p], values[q] = values[q], values[p]
            for mode in range(indices.shape[1]):
                indices[p, mode], indices[q, mode] = indices[q, mode], indices[p, mode]
