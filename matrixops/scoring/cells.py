"""Scores cells. Every model is served as one matrix for each mode, its "sides": a cell's score is the sum
over their columns of the product of the cell's rows.
"""

from collections.abc import Sequence
from dataclasses import asdict

import numpy as np

from matrixops import arrays
from matrixops.job import Context, Job, reference
from matrixops.kernels.compiling import kernel
from matrixops.kernels.rows import Tiles, rows_at
from matrixops.kernels.vectors import Lanes, lanes, load, prefetch, total, zero
from matrixops.tiling import StoredFactor

Array = np.ndarray

AHEAD = 16  # cells, whose rows are fetched while earlier ones are scored
BATCH_BYTES = 2**19  # of gathered rows at a time, so that they stay in cache
STREAMED_BATCH_BYTES = 2**25  # where each batch reads every block of a side


Side = StoredFactor


def mean_row(tiles: Tiles) -> Array:
    return sum(tile.rows.sum(axis=0, dtype=np.float64) / tile.size for tile in tiles)  # type: ignore[return-value]


def score(
    cells: Array | Sequence[Array], sides: Sequence[Tiles], means: Sequence[Array], batch: int
) -> Array:
    """A negative index takes its side's mean row, which gives the mean score over that mode."""
    indices = np.asarray(cells, np.int32)
    scores, rest = np.empty(indices.shape[1]), np.arange(indices.shape[1])
    if all(isinstance(side, list) and len(side) == 1 for side in sides):
        _multiply(indices, [next(iter(side)).rows for side in sides], scores)
        rest = np.flatnonzero(indices.min(axis=0) < 0)
    step = max(batch // means[0].nbytes, 1)
    for which in (rest[start : start + step] for start in range(0, len(rest), step)):
        found, factors = np.empty(len(which)), []
        for index, side, mean in zip(indices[:, which], sides, means, strict=True):
            factors.append(rows_at(np.maximum(index, 0), side))
            factors[-1][index < 0] = mean
        _multiply(np.tile(np.arange(len(which), dtype=np.int32), (len(sides), 1)), factors, found)
        scores[which] = found
    return scores


def _multiply(indices: Array, factors: list[Array], out: Array) -> None:
    line = lanes(arrays.CACHE_LINE // factors[0].itemsize)
    _products(arrays.frozen(indices), tuple(map(arrays.frozen, factors)), out, line)


@kernel
def _products(indices: Array, factors: tuple[Array, ...], out: Array, line: Lanes) -> None:
    """A cache line at a time, so that it is compiled once for all ranks. A negative index reads row 0."""
    width = factors[0].shape[1]
    whole = width - width % len(line)
    for e in range(len(out)):
        ahead = min(e + AHEAD, len(out) - 1)
        sums, rest = zero(factors[0], line), 0.0
        for t in range(0, whole, len(line)):
            product = zero(factors[0], line) + 1
            for mode in range(len(factors)):
                prefetch(factors[mode], max(indices[mode, ahead], 0), t, line)
                product = product * load(factors[mode], max(indices[mode, e], 0), t, line)
            sums = sums + product
        for t in range(whole, width):
            term = 1.0
            for mode in range(len(factors)):
                term *= factors[mode][max(indices[mode, e], 0), t]
            rest += term
        out[e] = total(sums) + rest


def score_job(sides: Sequence[Side], cells: str, blocks: int, folder: str, memory: int) -> Job:
    """Reads `cells` blocks, which hold a row of `indices` for each mode, and writes `scores`."""
    room = memory // 4 // len(sides)
    arguments = {"sides": list(map(asdict, sides)), "room": room}
    inputs = {"cells": cells} | folders_of(sides)
    peak = (len(sides) + 1) * (STREAMED_BATCH_BYTES if max(s.nbytes for s in sides) > room else BATCH_BYTES)
    mapper = reference(score_block)
    return Job("Score", "the cells", folder, mapper, blocks, inputs=inputs, arguments=arguments, peak=peak)


def folders_of(factors: Sequence[StoredFactor]) -> dict[str, str]:
    """For a job's inputs. They go by mode, because two factors may have one name."""
    return {f"factor-{mode}": factor.folder for mode, factor in enumerate(factors)}


def read_factors(context: Context) -> tuple[list[StoredFactor], list[Tiles]]:
    factors = [StoredFactor(**factor) for factor in context.arguments["sides"]]
    return factors, [factor.whole(context, factor.nbytes <= context.arguments["room"]) for factor in factors]


def batch_bytes(tiles: list[Tiles]) -> int:
    return BATCH_BYTES if all(isinstance(each, list) for each in tiles) else STREAMED_BATCH_BYTES


def score_block(context: Context, index: int) -> None:
    factors, tiles = read_factors(context)
    means = context.shared("means", lambda: list(map(mean_row, tiles)))
    scores = score(context.read("cells", index)["indices"], tiles, means, batch_bytes(tiles))
    context.write("scores", index, {"values": scores.astype(factors[0].dtype)})


def with_offsets(factor: Array, offsets: Array, mode: int, modes: int) -> Array:
    """A further column for each mode. This mode's holds its offsets and the others 1, so offsets add up."""
    columns = np.ones((len(factor), modes), factor.dtype)
    columns[:, mode] = offsets[:, 0]
    return np.hstack([factor, columns])
