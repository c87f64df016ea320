"""The jobs that make the factors' blocks at the start, and put their rows back in order at the end."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from matrixops import arrays
from matrixops.job import Context, Job, Runner, reference
from matrixops.sgd.problem import Problem, bias_name, pace_name
from matrixops.sgd.projections import constrain
from matrixops.sgd.strata import rows_of
from matrixops.storage.blocks import Block
from matrixops.storage.stores import Stored

MATRIX_START = 0.1  # of a factor's unit: rows with few entries never lose the noise that they start with
TENSOR_START = 0.7  # zero attracts the components of a tensor


def random_start(runner: Runner, problem: Problem, folder: str) -> dict[str, Stored]:
    fields = reference(draw), problem.d, None, 0, problem.inputs, {"problem": problem.json}
    runner.run([Job("Start", "random factors", folder, *fields, problem.block_bytes)])
    return {name: Stored(folder, name, problem.d) for name in problem.stored_names(problem.factors)}


def draw(context: Context, block: int) -> None:
    problem = Problem.of(context)
    for which, (name, factor) in enumerate(problem.factors.items()):
        rows = rows_of(block, factor.size, problem.d)
        values = arrays.empty((len(rows), problem.rank), problem.dtype)
        np.random.default_rng([problem.seed, which, block]).random(dtype=values.dtype, out=values)
        part = next(part for part in problem.parts if name in part.factors)
        order = sum(not problem.factors[other].centre for other in part.factors)
        if factor.simplex:
            values *= 2 * factor.unit
        elif factor.centre:
            values += factor.centre - 0.5
        elif problem.positive_start:
            values *= values  # so that the components differ more
            values *= 3 * factor.unit * problem.rank ** (-0.5 / order)
        else:
            values -= 0.5
            values *= 12**0.5 * factor.unit * (MATRIX_START if order == 2 else TENSOR_START)
        if part.zeros and name not in problem.main.factors and not factor.simplex:
            # Predictions start at the size of the average cell, which is far below that of an entry.
            cells = math.prod(problem.factors[other].size for other in part.factors)
            values *= (part.entries / cells) ** (1 / (part.order - 1))
        values[~context.read(pace_name(name), block)["trained"]] = factor.centre
        for stored, made in starting_blocks(problem, name, rows, values).items():
            context.write(stored, block, made)


def starting_blocks(
    problem: Problem, name: str, rows: np.ndarray, values: np.ndarray, offsets: np.ndarray | None = None
) -> dict[str, Block]:
    constrain(problem, name, values)
    made = {name: {"values": values, "rows": rows}}
    if problem.factors[name].biased:
        offsets = np.zeros((len(rows), 1), problem.dtype) if offsets is None else offsets
        made[bias_name(name)] = {"values": offsets, "rows": rows}
    return made


def in_order(
    runner: Runner, problem: Problem, factors: Mapping[str, Stored], components: Sequence[int], folder: str
) -> dict[str, Stored]:
    """Blocks of consecutive rows, with the components in the given order."""
    inputs = {name: stored.folder for name, stored in factors.items()}
    fields = (
        reference(gather),
        problem.d,
        None,
        0,
        inputs,
        {"problem": problem.json, "components": components},
    )
    runner.run([Job("Gather", "the factors in order", folder, *fields, problem.block_bytes)])
    return {name: stored.at(folder) for name, stored in factors.items()}


def gather(context: Context, index: int) -> None:
    problem, d = Problem.of(context), Problem.of(context).d
    for factor_name, factor in problem.factors.items():
        first, last = (-(-factor.size // d) * bound // d for bound in (index, index + 1))
        for name in problem.stored_names([factor_name]):
            columns = context.arguments["components"] if name == factor_name else [0]
            values = np.empty((min(last * d, factor.size) - first * d, len(columns)), problem.dtype)
            for block in (context.read(name, other) for other in range(d)):
                values[block["rows"][first:last] - first * d] = block["values"][first:last].take(
                    columns, axis=1
                )
            context.write(name, index, {"values": values})
