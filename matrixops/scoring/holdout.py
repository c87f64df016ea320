"""Holds out a tenth of the cells, and scores a model that did not see them.

NMF and CP skip the held-out cells, which follow the pattern of is_withheld(), and score themselves.

Other rules cannot skip a cell. For them a hash picks the cells, and the training data has a stand-in there.
On average the fit then learns (1 - SHARE) x + SHARE * stand-in, which is solved for x. The stand-in is zero,
which keeps sparse data sparse. Among large values a zero is strong noise that would drown the lighter
components, so a dense matrix gets row mean * column mean / mean, which adds no rank.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from matrixops.algorithms.observed import is_withheld
from matrixops.errors import Refusal
from matrixops.ingest import legends, rows
from matrixops.ingest.finishing import describe, measure, summarize
from matrixops.job import Context, Job, Runner, reference
from matrixops.kernels.hashing import scramble
from matrixops.matrix import Matrix
from matrixops.scoring.cells import folders_of, read_factors, score, scoring_arguments
from matrixops.storage.blocks import Block
from matrixops.tiling import StoredFactor

SHARE = 0.1
SLICE_BYTES = 2**20  # of a block's entries at a time

Array = np.ndarray
Records = Iterator[tuple[int, Block]]


def is_held(cells: Sequence[Array], seed: int, share: float = SHARE) -> Array:
    """For cells given by their indices in each mode. It does not depend on how the data is cut."""
    bits = scramble(np.array([seed + 1], np.uint64))
    for indices in cells:
        bits = scramble(bits + indices.astype(np.uint64))
    return bits <= np.uint64(min(int(share * 2**64), 2**64) - 1)


@dataclass(frozen=True)
class Holdout:
    matrix: Matrix  # the whole data
    seed: int
    absent: str = "zero"  # if absent cells are missing, a fit skips the held-out ones and needs no correction
    masked: bool = False  # the model skips the cells of is_withheld()

    def write_training(self, runner: Runner, folder: str) -> None:
        """Below `folder`, as ingest() would have."""
        store, matrix, blocks = runner.store, self.matrix, f"{folder}/blocks"
        if store.has(f"{folder}/matrix"):
            return
        inputs = {"sums": f"{folder}/margins"} if self._has_means() and not self.masked else {}
        if inputs:
            runner.run([self._job("Margins", "of the training data", inputs["sums"], margins, add_up)])
        runner.run([self._job("HoldOut", "the training data", blocks, withhold, summarize, inputs)])
        details = matrix.details | {"weighting": ""}
        if self.masked:
            details["withheld"] = self.seed
        training = describe(store, blocks, matrix.cuts, matrix.dtype, matrix.dense, details)
        if not training.squares or matrix.entries * SHARE < 1:
            raise too_small(matrix)
        legends.copy_legends(store, matrix, store, folder)
        training.save(store, f"{folder}/matrix")

    def _has_means(self) -> bool:
        """The stand-in divides by the mean, so that must be well away from zero."""
        matrix = self.matrix
        offset = abs(matrix.total) > math.sqrt(matrix.squares * matrix.entries) / 2
        return matrix.dense and (matrix.minimum >= 0 or offset)

    def error(
        self, runner: Runner, training: str, factors: Sequence[StoredFactor], squares: float, folder: str
    ) -> float:
        """The relative error on the held-out cells. `squares` is the squared norm of the whole approximation.

        In sparse data, holding out a zero changes nothing, so the fit cannot tell which zeros were chosen.
        Their expected error is SHARE of that of all zeros, which follows from `squares` without a visit.
        """
        inputs = folders_of(factors) | {"training": training}
        given, peak = scoring_arguments(factors, runner.memory)
        given["kept"] = kept = 1 - SHARE if self.absent == "zero" else 1
        job = self._job("Score", "the held-out cells", folder, compare, add_up, inputs, **given)
        runner.run([replace(job, peak=job.peak + peak)])
        error, held, visited = runner.store.read(folder, "sums")["sums"].tolist()
        if not held:
            raise too_small(self.matrix)
        at_zeros = 0 if self.matrix.dense or kept == 1 else max(squares - visited, 0) / kept**2
        return math.sqrt((error + SHARE * at_zeros) / held)

    def _job(
        self, kind: str, label: str, folder: str, mapper: Any, reducer: Any,
        inputs: dict[str, str] | None = None, **arguments: Any,
    ) -> Job:  # fmt: skip
        cuts, inputs = self.matrix.cuts[0], {"X": self.matrix.folder} | (inputs or {})
        steps = reference(mapper), len(cuts) - 1, reference(reducer), 1
        # A block, its training copy and the mask between them, and the indices and hashes of one slice.
        entries = self.matrix.block_entries(len(cuts) - 1)
        peak = 2 * entries * (self.matrix.entry_bytes + 2) + 6 * min(SLICE_BYTES, 16 * entries)
        arguments |= {"cuts": cuts, "seed": self.seed, "masked": self.masked}
        return Job(kind, label, folder, *steps, inputs, arguments, peak)


def too_small(matrix: Matrix) -> Refusal:
    return Refusal(f"--data has too few entries ({matrix.entries:,}) to hold some out and fit the others.")


def _slices(context: Context, index: int) -> Iterator[tuple[int, Block, Array]]:
    """For a few rows at a time: the number of the first, the rows, and which of their values are held out."""
    first, picks = context.arguments["cuts"][index], is_withheld if context.arguments["masked"] else is_held
    for piece in rows.slices(context.read("X", index), SLICE_BYTES):
        if rows.is_dense(piece):
            cells = [np.arange(rows.height(piece))[:, None], np.arange(piece["values"].shape[1])]
        else:
            cells = rows.unpack(piece)[0]
        yield first, piece, picks([cells[0] + first, *cells[1:]], context.arguments["seed"])
        first += rows.height(piece)


def margins(context: Context, index: int) -> Records:
    """The sum and the count of each column's training cells."""
    sums = np.zeros((2, context.read("X", index)["values"].shape[1]))
    for _, piece, held in _slices(context, index):
        sums += [piece["values"].sum(axis=0, dtype=float, where=~held), (~held).sum(axis=0)]
    yield 0, {"sums": sums}


def withhold(context: Context, index: int) -> Records:
    whole, slices = context.read("X", index), _slices(context, index)
    if rows.is_dense(whole):
        sums = context.read("sums")["sums"] if "sums" in context.job.inputs else None
        block = rows.join([{"values": _filled(piece["values"], held, sums)} for _, piece, held in slices])
    else:
        block = rows.select(whole, ~np.concatenate([held for _, _, held in slices]))
    context.write("X", index, block)
    yield 0, measure(block)


def _filled(values: Array, held: Array, sums: Array | None) -> Array:
    if sums is None or not sums[0].sum():
        return np.where(held, 0, values)
    columns = sums[0] / np.maximum(sums[1], 1) / (sums[0].sum() / sums[1].sum())
    means = values.sum(axis=1, dtype=float, where=~held) / np.maximum((~held).sum(axis=1), 1)
    return np.where(held, np.outer(means, columns), values).astype(values.dtype)


def compare(context: Context, index: int) -> Records:
    """Sums of squares: of the held-out errors, of the held-out values, and of the fit where it was needed."""
    sums, top = np.zeros(3), context.arguments["cuts"][index]
    is_dense = rows.is_dense(context.read("X", index))
    training = context.store.read(context.job.inputs["training"], "X", index) if is_dense else {}
    for first, piece, held in _slices(context, index):
        within, *further = np.nonzero(held) if is_dense else rows.unpack(piece)[0]
        fit = _fit_at(context, [within + first, *further])
        if is_dense:
            learned = fit - SHARE * training["values"][within + first - top, further[0]]
        else:
            learned = fit[held]
        actual = piece["values"][held].astype(np.float64)
        sums += [part @ part for part in (actual - learned / context.arguments["kept"], actual, fit)]
    yield 0, {"sums": sums}


def _fit_at(context: Context, cells: list[Array]) -> Array:
    factors, tiles = read_factors(context)
    return score(cells, tiles, [np.zeros(factor.width) for factor in factors], context.arguments["batch"])


def add_up(context: Context, _: int, records: Iterator[Block]) -> None:
    context.write("sums", 0, {"sums": np.asarray(sum(record["sums"] for record in records))})
