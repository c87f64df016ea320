"""The terms of the objective, over one cell or one block, and the job that sums them all."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np

from matrixops.arrays import frozen
from matrixops.job import Context, Job, Runner, reference
from matrixops.kernels.vectors import lanes
from matrixops.sgd.blocking import cell_in
from matrixops.sgd.kernels import COUNT, squared_errors
from matrixops.sgd.problem import Part, Problem, bias_name, pace_name
from matrixops.storage.blocks import Block
from matrixops.storage.stores import Stored

SUMS = "sums"
CHUNK = 2**17  # numbers at a time, where they are widened to float64

Array = np.ndarray


class Weights(NamedTuple):
    """What may change from one epoch to the next."""

    step: float
    l2: dict[str, float]  # by factor
    bias_l2: float


@dataclass
class Sums:
    error: float = 0.0  # squared, over the entries of the main data that were fitted
    entries: float = 0.0
    held_error: float = 0.0
    held_entries: float = 0.0
    side_error: float = 0.0  # weighted
    penalty: float = 0.0
    moves: float = 0.0  # weighted; see kernels.descend

    def __add__(self, other: Self) -> "Sums":
        return Sums(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def objective(self) -> float:
        return self.error + self.side_error + self.penalty

    def add_error(self, part: Part, error: float, entries: int) -> None:
        if part.name == "X":
            self.error, self.entries = self.error + error, self.entries + entries
        else:
            self.side_error += part.weight * error

    def block(self) -> Block:
        return {SUMS: np.array(list(vars(self).values()))}

    @classmethod
    def of(cls, blocks: Sequence[Block]) -> Self:
        return cls(*sum(block[SUMS] for block in blocks).tolist())  # type: ignore[union-attr]


def model_of(part: Part, blocks: Mapping[str, Block]) -> tuple[tuple[Array, ...], Any]:
    """The part's blocks of the factors and of the offsets, as the kernels take them."""
    factors = tuple(blocks[name]["values"] for name in part.factors)
    if part.name != "X" or bias_name(part.factors[0]) not in blocks:
        return factors, None
    return factors, tuple(blocks[bias_name(name)]["values"] for name in part.factors)


def cell_error(part: Part, indices: Array, values: Array, blocks: Mapping[str, Block]) -> float:
    factors, biases = model_of(part, blocks)
    factors, biases = tuple(map(frozen, factors)), biases and tuple(map(frozen, biases))
    error, explained = squared_errors(indices, values, factors, biases, part.mean, lanes(factors[0].shape[1]))
    # The squared predictions of all cells come from the Gram matrices, so the zeros are never listed.
    return error - explained + float(np.sum(math.prod(map(gram, factors)))) if part.zeros else error


def gram(factor: Array) -> Array:
    wide = (chunk.astype(np.float64) for chunk in chunks(factor))
    return sum((chunk.T @ chunk for chunk in wide), np.zeros((factor.shape[1],) * 2))


def chunks(factor: Array, like: Array | None = None) -> list[Array]:
    rows = max(CHUNK // (factor if like is None else like).shape[1], 1)
    return [factor[start : start + rows] for start in range(0, len(factor), rows)]


def penalty(
    problem: Problem, weights: Weights, name: str, blocks: Mapping[str, Block], paces: Array
) -> float:
    """Of one block of a factor, with its offsets."""
    factor, centre, value = blocks[name]["values"], problem.factors[name].centre, 0.0
    if weights.l2[name]:
        for rows, counts in zip(chunks(factor), chunks(paces[:, COUNT], factor), strict=True):
            away = rows - centre if centre else rows
            value += weights.l2[name] * float(np.einsum("ir,ir->i", away, away) @ counts.astype(float))
    if problem.l1:
        value += problem.l1 * sum(float(np.abs(chunk).sum(dtype=float)) for chunk in chunks(factor))
    if problem.factors[name].biased:
        value += weights.bias_l2 * float(np.square(blocks[bias_name(name)]["values"], dtype=float).sum())
    return value


def evaluate(
    runner: Runner, problem: Problem, factors: Mapping[str, Stored], weights: Weights, folder: str
) -> tuple[Sums, Array]:
    """The exact objective over all entries, and each component's weight in the main data."""
    inputs = problem.inputs | {name: stored.folder for name, stored in factors.items()}
    arguments = {"problem": problem.json, "weights": weights}
    job = Job("Objective", "the objective", folder, reference(measure), problem.d, None, 0, inputs, arguments)
    runner.run([job])
    results = [runner.store.read(folder, SUMS, block) for block in range(problem.d)]
    return Sums.of(results), np.sqrt(sum(result["squares"] for result in results)).prod(axis=0)


def measure(context: Context, block: int) -> None:
    problem, sums, squares = Problem.of(context), Sums(), []
    for part in problem.parts:
        _measure_cells(context, part, block, sums)
    for name in problem.factors:
        blocks = {stored: context.read(stored, block) for stored in problem.stored_names([name])}
        paces = context.read(pace_name(name), block)["values"]
        sums.penalty += penalty(problem, Weights(*context.arguments["weights"]), name, blocks, paces)
        if name in problem.main.factors:
            squares.append(np.einsum("ir,ir->r", *[blocks[name]["values"]] * 2, dtype=float))
    context.write(SUMS, block, sums.block() | {"squares": np.array(squares)})


def _measure_cells(context: Context, part: Part, first: int, sums: Sums) -> None:
    """Over the cells with block `first` of the first mode. A file or block is read only when it changes."""
    problem = Problem.of(context)
    blocks: dict[str, Block] = {}
    held: dict[str, int] = {}

    def hold(name: str, index: int) -> Block:
        if held.get(name) != index:
            blocks[name], held[name] = context.read(name, index), index
        return blocks[name]

    further = product(range(problem.d), repeat=part.order - 1)
    for number, rest in enumerate(further, first * problem.d ** (part.order - 1)):
        file, place = divmod(number, part.cells_per_file)
        entries = cell_in(hold(part.name, file), place)
        if len(entries.values) or part.zeros:
            for factor, index in zip(part.factors, (first, *rest), strict=True):
                for name in problem.stored_names([factor]):
                    hold(name, index)
            sums.add_error(
                part, cell_error(part, entries.indices, entries.values, blocks), len(entries.values)
            )
