"""Scores cells. Every model is served as one factor for each mode: a cell's score is the sum, over their
columns, of the product of the cell's rows.
"""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from matrixops import arrays
from matrixops.budget import Budget
from matrixops.job import Context, Job, reference
from matrixops.kernels.compiling import kernel
from matrixops.kernels.rows import CACHED_BATCH_BYTES, Tiles, rows_at
from matrixops.kernels.vectors import Lanes, lanes, load, prefetch, total, zero
from matrixops.tiling import StoredFactor

Array = np.ndarray

AHEAD = 16  # cells, whose rows are fetched while earlier ones are scored


def mean_row(tiles: Tiles) -> Array:
    return sum(tile.rows.sum(axis=0, dtype=np.float64) / tile.size for tile in tiles)  # type: ignore[return-value]


def score(
    cells: Array | Sequence[Array], factors: Sequence[Tiles], means: Sequence[Array], batch: int
) -> Array:
    """A negative index takes its factor's mean row, which gives the mean score over that mode."""
    indices = np.asarray(cells, np.int32)
    scores, rest = np.empty(indices.shape[1]), np.arange(indices.shape[1])
    if all(isinstance(factor, list) and len(factor) == 1 for factor in factors):
        _multiply(indices, [next(iter(factor)).rows for factor in factors], scores)
        rest = np.flatnonzero(indices.min(axis=0) < 0)
    step = max(batch // means[0].nbytes, 1)
    for which in (rest[start : start + step] for start in range(0, len(rest), step)):
        found, gathered = np.empty(len(which)), []
        for index, factor, mean in zip(indices[:, which], factors, means, strict=True):
            gathered.append(rows_at(np.maximum(index, 0), factor))
            gathered[-1][index < 0] = mean
        _multiply(np.tile(np.arange(len(which), dtype=np.int32), (len(factors), 1)), gathered, found)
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


def score_job(factors: Sequence[StoredFactor], cells: str, blocks: int, folder: str, memory: int) -> Job:
    """Reads `cells` blocks, which hold a row of `indices` for each mode, and writes `scores`."""
    arguments, peak = scoring_arguments(factors, memory)
    inputs, mapper = {"cells": cells} | folders_of(factors), reference(score_block)
    return Job("Score", "the cells", folder, mapper, blocks, inputs=inputs, arguments=arguments, peak=peak)


def scoring_arguments(factors: Sequence[StoredFactor], memory: int) -> tuple[dict[str, Any], int]:
    """What read_factors() needs, and the bytes that scoring with them takes."""
    budget = Budget(memory)
    whole = [factor.nbytes <= budget.scored_factors // len(factors) for factor in factors]
    batch = CACHED_BATCH_BYTES if all(whole) else budget.batch
    held = sum(factor.nbytes for factor, fits in zip(factors, whole, strict=True) if fits)
    arguments = {"factors": list(map(asdict, factors)), "whole": whole, "batch": batch}
    return arguments, held + (len(factors) + 1) * batch


def folders_of(factors: Sequence[StoredFactor]) -> dict[str, str]:
    """For a job's inputs. They go by mode, because two factors may have one name."""
    return {f"factor-{mode}": factor.folder for mode, factor in enumerate(factors)}


def read_factors(context: Context) -> tuple[list[StoredFactor], list[Tiles]]:
    factors, whole = (
        [StoredFactor(**each) for each in context.arguments["factors"]],
        context.arguments["whole"],
    )
    return factors, [factor.whole(context, fits) for factor, fits in zip(factors, whole, strict=True)]


def score_block(context: Context, index: int) -> None:
    factors, tiles = read_factors(context)
    means = context.shared("means", lambda: list(map(mean_row, tiles)))
    scores = score(context.read("cells", index)["indices"], tiles, means, context.arguments["batch"])
    context.write("scores", index, {"values": scores.astype(factors[0].dtype)})


def with_offsets(factor: Array, offsets: Array, mode: int, modes: int) -> Array:
    """A further column for each mode. This mode's holds its offsets and the others 1, so offsets add up."""
    columns = np.ones((len(factor), modes), factor.dtype)
    columns[:, mode] = offsets[:, 0]
    return np.hstack([factor, columns])
