"""The terms of the objective, over one patch or one block, and the job that sums them all."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np

from matrixops.arrays import frozen
from matrixops.job import Context, Job, Runner, reference
from matrixops.kernels.vectors import lanes
from matrixops.sgd.blocking import patch_in
from matrixops.sgd.kernels import COUNT, squared_errors
from matrixops.sgd.problem import DataSet, Problem, bias_name, rates_name
from matrixops.storage.blocks import Block
from matrixops.storage.stores import Stored

SUMS = "sums"
CHUNK = 2**17  # numbers at a time, where they are widened to float64

Array = np.ndarray


class EpochSettings(NamedTuple):
    """What may change from one epoch to the next."""

    step_size: float
    l2: dict[str, float]  # by factor
    bias_l2: float


@dataclass
class Sums:
    error: float = 0.0  # the loss, over the entries of the main data that were fitted
    entries: float = 0.0
    held_error: float = 0.0
    held_entries: float = 0.0
    side_error: float = 0.0  # weighted
    penalty: float = 0.0
    moves: float = 0.0  # weighted; see kernels.descend
    excess: float = 0.0  # of the squared errors over `error`; only evaluate() measures it
    held_excess: float = 0.0
    held_total: float = 0.0  # of the held-out values, for the error of predicting the mean
    held_squares: float = 0.0

    def __add__(self, other: Self) -> "Sums":
        return Sums(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def objective(self) -> float:
        return self.error + self.side_error + self.penalty

    def add_error(self, data: DataSet, error: float, entries: int) -> None:
        if data.name == "X":
            self.error, self.entries = self.error + error, self.entries + entries
        else:
            self.side_error += data.weight * error

    def block(self) -> Block:
        return {SUMS: np.array(list(vars(self).values()))}

    @classmethod
    def of(cls, blocks: Sequence[Block]) -> Self:
        return cls(*sum(block[SUMS] for block in blocks).tolist())  # type: ignore[union-attr]


def model_of(data: DataSet, blocks: Mapping[str, Block]) -> tuple[tuple[Array, ...], Any]:
    """The data set's blocks of the factors and of the offsets, as the kernels take them."""
    factors = tuple(blocks[name]["values"] for name in data.factors)
    if data.name != "X" or bias_name(data.factors[0]) not in blocks:
        return factors, None
    return factors, tuple(blocks[bias_name(name)]["values"] for name in data.factors)


def patch_error(
    data: DataSet, indices: Array, values: Array, blocks: Mapping[str, Block]
) -> tuple[float, float]:
    """The loss, and by how much the squared errors exceed it."""
    factors, biases = model_of(data, blocks)
    factors, biases = tuple(map(frozen, factors)), biases and tuple(map(frozen, biases))
    cap, width = data.error_cap or math.inf, lanes(factors[0].shape[1])
    error, excess, explained = squared_errors(indices, values, factors, biases, data.mean, cap, width)
    if data.zeros:
        # The squared predictions of all cells come from the Gram matrices, so the zeros are never listed.
        error = error - explained + float(np.sum(math.prod(map(gram, factors))))
    return error - excess, excess


def gram(factor: Array) -> Array:
    wide = (chunk.astype(np.float64) for chunk in chunks(factor))
    return sum((chunk.T @ chunk for chunk in wide), np.zeros((factor.shape[1],) * 2))


def chunks(factor: Array, like: Array | None = None) -> list[Array]:
    rows = max(CHUNK // (factor if like is None else like).shape[1], 1)
    return [factor[start : start + rows] for start in range(0, len(factor), rows)]


def penalty(
    problem: Problem, settings: EpochSettings, name: str, blocks: Mapping[str, Block], rates: Array
) -> float:
    """Of one block of a factor, with its offsets."""
    factor, (_, multiples, centres), value = blocks[name]["values"], problem.components[name], 0.0
    if settings.l2[name]:
        for rows, counts in zip(chunks(factor), chunks(rates[:, COUNT], factor), strict=True):
            away = (rows - centres) * np.sqrt(multiples) if problem.anchored or centres.any() else rows
            value += settings.l2[name] * float(np.einsum("ir,ir->i", away, away) @ counts.astype(float))
    if problem.l1:
        value += problem.l1 * sum(float(np.abs(chunk).sum(dtype=float)) for chunk in chunks(factor))
    if problem.factors[name].biased:
        value += settings.bias_l2 * float(np.square(blocks[bias_name(name)]["values"], dtype=float).sum())
    return value


def evaluate(
    runner: Runner, problem: Problem, factors: Mapping[str, Stored], settings: EpochSettings, folder: str
) -> tuple[Sums, Array]:
    """The exact objective over all entries, and each component's weight in the main data."""
    inputs = problem.inputs | {name: stored.folder for name, stored in factors.items()}
    arguments = {"problem": problem.json, "settings": settings}
    job = Job(
        "Objective",
        "the objective",
        folder,
        reference(measure),
        problem.d,
        None,
        0,
        inputs,
        arguments,
        problem.block_bytes + problem.file_bytes,
    )
    runner.run([job])
    results = [runner.store.read(folder, SUMS, block) for block in range(problem.d)]
    return Sums.of(results), np.sqrt(sum(result["squares"] for result in results)).prod(axis=0)


def measure(context: Context, block: int) -> None:
    problem, sums, squares = Problem.of(context), Sums(), []
    for data in problem.data_sets:
        _measure_patches(context, data, block, sums)
    for name in problem.factors:
        blocks = {stored: context.read(stored, block) for stored in problem.stored_names([name])}
        rates = context.read(rates_name(name), block)["values"]
        sums.penalty += penalty(problem, EpochSettings(*context.arguments["settings"]), name, blocks, rates)
        if name in problem.main.factors:
            squares.append(np.einsum("ir,ir->r", *[blocks[name]["values"]] * 2, dtype=float))
    context.write(SUMS, block, sums.block() | {"squares": np.array(squares)})


def _measure_patches(context: Context, data: DataSet, first: int, sums: Sums) -> None:
    """Over the patches with block `first` of the first mode. A file or block is read only when it changes."""
    problem = Problem.of(context)
    blocks: dict[str, Block] = {}
    held: dict[str, int] = {}

    def hold(name: str, index: int) -> Block:
        if held.get(name) != index:
            blocks[name], held[name] = context.read(name, index), index
        return blocks[name]

    further = product(range(problem.d), repeat=data.order - 1)
    for number, rest in enumerate(further, first * problem.d ** (data.order - 1)):
        file, place = divmod(number, data.patches_per_file)
        entries = patch_in(hold(data.name, file), place)
        if len(entries.values) or data.zeros:
            for factor, index in zip(data.factors, (first, *rest), strict=True):
                for name in problem.stored_names([factor]):
                    hold(name, index)
            error, excess = patch_error(data, entries.indices, entries.values, blocks)
            sums.add_error(data, error, len(entries.values))
            sums.excess += excess if data is problem.main else 0
