"""Euclidean projections onto the constraints: within a block, or down columns that span all the blocks."""

from collections.abc import Iterator, Mapping

import numpy as np

from matrixops.job import Context, Job, Runner, reference
from matrixops.sgd.kernels import rows_onto_simplex, simplex_shift
from matrixops.sgd.problem import Problem
from matrixops.storage.blocks import Block
from matrixops.storage.stores import Stored


def constrain(problem: Problem, name: str, block: np.ndarray) -> None:
    """The constraints that a block can meet by itself."""
    if problem.factors[name].simplex == "rows":
        rows_onto_simplex(block)
    elif problem.nonnegative:
        np.maximum(block, 0, out=block)


def project_columns(
    runner: Runner, problem: Problem, factors: Mapping[str, Stored], folder: str
) -> dict[str, Stored]:
    """Two jobs: one finds what to subtract from each column, and one subtracts it."""
    names = [name for name, factor in problem.factors.items() if factor.simplex == "columns"]
    if not names:
        return dict(factors)
    # As many groups of columns as there are blocks of rows, so that a reducer holds no more than a mapper.
    groups = min(problem.d, problem.rank)
    inputs, shifts = {name: factors[name].folder for name in names}, f"{folder}-shifts"
    arguments, maps = {"names": names, "groups": groups}, problem.d
    peak, label = 2 * problem.block_bytes, f"the columns of {' and '.join(names)}"
    finding = reference(send_columns), maps, reference(find_shifts), len(names) * groups
    subtracting = reference(subtract_shifts), maps, None, 0
    runner.run(
        [
            Job("SimplexShift", label, shifts, *finding, inputs, arguments, peak),
            Job("Simplex", label, folder, *subtracting, inputs | {"shifts": shifts}, arguments, peak),
        ]
    )
    return {name: stored.at(folder) if name in names else stored for name, stored in factors.items()}


def send_columns(context: Context, block: int) -> Iterator[tuple[int, Block]]:
    groups = context.arguments["groups"]
    for which, name in enumerate(context.arguments["names"]):
        for group, columns in enumerate(np.array_split(context.read(name, block)["values"].T, groups)):
            yield which * groups + group, {"values": np.ascontiguousarray(columns)}


def find_shifts(context: Context, key: int, records: Iterator[Block]) -> None:
    pieces = [record["values"] for record in records]
    shifts = [simplex_shift(np.concatenate(column)) for column in zip(*pieces, strict=True)]
    context.write("shifts", key, {"values": np.array(shifts)})


def subtract_shifts(context: Context, block: int) -> None:
    groups = context.arguments["groups"]
    for which, name in enumerate(context.arguments["names"]):
        shifts = [context.read("shifts", which * groups + group)["values"] for group in range(groups)]
        taken = context.take(name, block)
        np.subtract(taken["values"], np.concatenate(shifts), out=taken["values"], casting="same_kind")
        np.maximum(taken["values"], 0, out=taken["values"])
        context.write(name, block, taken)
