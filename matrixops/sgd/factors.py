"""The jobs that make the factors' blocks at the start, and put their rows back in order at the end."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from matrixops import arrays
from matrixops.job import Context, Job, Runner, reference
from matrixops.sgd.problem import Problem, bias_name, rates_name
from matrixops.sgd.projections import constrain
from matrixops.sgd.spectral import Components
from matrixops.sgd.strata import rows_of
from matrixops.sgd.subspaces import read_basis
from matrixops.storage.stores import Stored

MATRIX_START = 0.1  # of a factor's unit: rows with few entries never lose the noise that they start with
TENSOR_START = 0.7  # zero attracts the components of a tensor


def new_factors(runner: Runner, problem: Problem, found: Components | None, folder: str) -> dict[str, Stored]:
    """Random, except for the components that were `found`."""
    bases, transforms, weights, peak = found or Components("", {}, [], 0)
    inputs, peak = problem.inputs | dict.fromkeys(transforms, bases), problem.block_bytes + peak
    arguments = {"problem": problem.json, "transforms": transforms, "weights": weights}
    label = f"{'spectral' if found else 'random'} factors"
    runner.run([Job("Start", label, folder, reference(draw), problem.d, None, 0, inputs, arguments, peak)])
    return {name: Stored(folder, name, problem.d) for name in problem.stored_names(problem.factors)}


def draw(context: Context, block: int) -> None:
    problem = Problem.of(context)
    for which, (name, factor) in enumerate(problem.factors.items()):
        rows = rows_of(block, factor.size, problem.d)
        values = arrays.empty((len(rows), problem.rank), problem.dtype)
        np.random.default_rng([problem.seed, which, block]).random(dtype=values.dtype, out=values)
        data = next(data for data in problem.data_sets if name in data.factors)
        order = sum(not problem.factors[other].centre for other in data.factors)
        if name in context.arguments["transforms"]:
            _plant(context, name, block, values)
        elif factor.simplex:
            values *= 2 * factor.unit
        elif factor.centre:
            values += factor.centre - 0.5
        elif problem.positive_start:
            values *= values  # so that the components differ more
            values *= 3 * factor.unit * problem.rank ** (-0.5 / order)
            if name == problem.main.factors[0] and problem.main.average < 0 and not problem.nonnegative:
                values *= -1
        else:
            values -= 0.5
            values *= 12**0.5 * factor.unit * (MATRIX_START if order == 2 else TENSOR_START)
        if data.zeros and name not in problem.main.factors and not factor.simplex:
            # Predictions start at the size of the average cell, which is far below that of an entry.
            cells = math.prod(problem.factors[other].size for other in data.factors)
            values *= (data.entries / cells) ** (1 / (data.order - 1))
        values[~context.read(rates_name(name), block)["trained"]] = factor.centre
        if problem.has_level:
            values[:, 0] = factor.level or values[:, 0] * problem.first_share(name) ** 0.5
        constrain(problem, name, values)
        context.write(name, block, {"values": values, "rows": rows})
        if factor.biased:
            context.write(bias_name(name), block, {"values": np.zeros_like(values[:, :1]), "rows": rows})


def _plant(context: Context, name: str, block: int, values: np.ndarray) -> None:
    """Replace uniform numbers by the spectral components, with noise that keeps weak ones from zero."""
    problem, weights = Problem.of(context), np.array(context.arguments["weights"])
    units = [problem.factors[other].unit for other in problem.main.factors]
    found, sizes = slice(problem.rank - len(weights), None), np.zeros(problem.rank)
    sizes[found] = (weights / math.prod(units)) ** (1 / len(units))
    values -= 0.5
    values *= np.sqrt(12 * np.maximum(TENSOR_START**2 - sizes**2, 0.01))
    values[:, found] += read_basis(context, name, block) * sizes[found]
    values *= problem.factors[name].unit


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
