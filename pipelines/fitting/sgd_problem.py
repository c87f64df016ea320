"""From FlexiFaCT's options and data to the problem that its jobs solve."""

import math
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from matrixops.budget import Budget
from matrixops.errors import Refusal
from matrixops.job import Runner
from matrixops.matrix import Matrix
from matrixops.sgd.problem import FOLDER, DataSet, FactorSpec, Problem, entry_bytes, row_bytes
from matrixops.sgd.tails import bulk, moments
from pipelines.fitting.starts import earlier_summary
from pipelines.models.base import factor_names
from pipelines.models.flexifact import FlexiFaCTModel

MAX_PATCHES = 2**20
VALIDATION = 0.05
SAMPLE = (50, 100_000)  # entries held out by default: fewer tell nothing, and more tell no more
MATRIX_OFFSET = 1  # standard deviations of the mean from zero, beyond which the first component carries it
TENSOR_OFFSET = 5  # below it, positive factors explain the mean better


class SideData(NamedTuple):
    matrix: Matrix
    folder: str
    main_mode: int  # the shared mode, in each data set
    mode: int
    zeros: bool
    weight: float | None


def shared_modes(main: list[str], side: list[str], chosen: str) -> tuple[int, int]:
    """The mode that two data sets share, in each of them, given their modes' names."""
    main, side = ([name.casefold() for name in names] for names in (main, side))
    matches = [name for name in main if name and name in side]
    listing = f"--data has {', '.join(filter(None, main)) or 'no names'}"
    if chosen.casefold() in filter(None, main):
        mode = main.index(chosen.casefold())
    elif chosen.isdecimal() and 1 <= int(chosen) <= len(main):
        mode = int(chosen) - 1
    elif chosen:
        raise Refusal(f"--coupled-mode takes a mode's name or a number from 1 to {len(main)}; {listing}.")
    elif len(matches) == 1:
        mode = main.index(matches[0])
    elif any(main) and any(side):
        raise Refusal(
            f"{listing} and --coupled has {', '.join(side)}, so it is not clear which mode they share.\n"
            "Name the mode of --data with --coupled-mode."
        )
    else:
        mode = 0
    return mode, side.index(main[mode]) if main[mode] in matches else 0


def pose(
    runner: Runner, model: FlexiFaCTModel, matrix: Matrix, sides: list[SideData], memory: int
) -> Problem:
    names = factor_names(len(matrix.shape))
    sizes, side_names = dict(zip(names, matrix.shape, strict=True)), []
    letters = (letter + str(lap) * (lap > 1) for lap in count(1) for letter in "ABCDEFG")
    for side in sides:
        own = [
            names[side.main_mode] if n == side.mode else next(letters) for n in range(len(side.matrix.shape))
        ]
        sizes |= dict(zip(own, side.matrix.shape, strict=True))
        side_names.append(own)
    if unknown := model.simplex_by_factor().keys() - sizes.keys():
        raise Refusal(f"--simplex names {min(unknown)}, and the factors of this fit are {', '.join(sizes)}.")
    d = _blocks(model, [matrix, *(side.matrix for side in sides)], sum(sizes.values()), memory)

    def data_set(name: str, factors: list[str], shared: int, matrix: Matrix, is_centred: bool) -> DataSet:
        is_robust = model.loss == "robust" and model.step is None
        average, variance, cap = (
            bulk(runner, matrix, f"{FOLDER}/{name}-histogram") if is_robust else moments(matrix)
        )
        mean = average if is_centred else 0.0
        squares = max(
            matrix.squares - mean * (2 * matrix.total - mean * matrix.entries), matrix.squares * 1e-14
        )
        per_file, explained = _patches_per_file(matrix, d, memory), variance + (average - mean) ** 2
        return DataSet(
            name, factors, shared, matrix.entries, squares, mean, 1.0, False, 0.0, per_file,
            average, math.sqrt(variance), explained, cap,
        )  # fmt: skip

    X = data_set("X", names, sides[0].main_mode if sides else 0, matrix, model.biases)
    X = replace(X, held=_held(model.validation, matrix.entries))
    if levels := _levels(model, X):
        X = replace(X, explained=X.deviation**2)
    data_sets = [X]
    for number, (side, own) in enumerate(zip(sides, side_names, strict=True), 1):
        Y = data_set("Y" + str(number) * (number > 1), own, side.mode, side.matrix, False)
        data_sets.append(replace(Y, weight=side.weight or X.explained / Y.explained, zeros=side.zeros))

    # Noise gives a few values the other sign, so the mean has a say too.
    has_one_sign = matrix.minimum >= 0 or matrix.maximum <= 0 or 3 * X.average**2 > X.deviation**2
    positive = model.nonnegative or (has_one_sign and not model.biases and not (levels and X.order == 2))
    # Positive components carry some of the mean, so beside them the first must be free to leave its level.
    anchored = bool(levels) and model.l2 is None and not positive
    settings = model.nonnegative, positive, model.step is not None, model.l1, anchored
    factors = _factor_specs(model, sizes, data_sets, levels)
    return Problem(d, model.rank, model.dtype, model.seed, factors, data_sets, *settings)


def _levels(model: FlexiFaCTModel, X: DataSet) -> dict[str, float]:
    """Where the mean dwarfs the variation: a constant for each factor, such that their product is the mean.

    The first component starts there. Steps sized for the mean would be too small to learn the variation.
    """
    if model.biases or model.simplex or model.step or (model.nonnegative and X.average < 0):
        return {}
    if abs(X.average) <= (MATRIX_OFFSET if X.order == 2 else TENSOR_OFFSET) * X.deviation:
        return {}
    if model.l2 == model.validation == 0:  # the poster's objective keeps the poster's start
        return {}
    if model.is_given and "levels" not in earlier_summary(model.init):  # any component may hold the mean
        return {}
    level = abs(X.average) ** (1 / X.order)
    return dict.fromkeys(X.factors, level) | {X.factors[0]: math.copysign(level, X.average)}


def _factor_specs(
    model: FlexiFaCTModel, sizes: dict[str, int], data_sets: list[DataSet], levels: dict[str, float]
) -> dict[str, FactorSpec]:
    simplex, main = model.simplex_by_factor(), data_sets[0].factors
    # With biases, further modes are context: where they say nothing, the model is that of the matrix.
    centres = {name: 1.0 for name in main[2:] if model.biases and name not in simplex}
    units = {name: 1 / (model.rank if along == "rows" else sizes[name]) for name, along in simplex.items()}
    units |= centres
    for data in data_sets:
        units |= _free_units(data, units, model.rank)
    return {
        name: FactorSpec(
            size,
            units[name],
            simplex.get(name, ""),
            model.biases and name in main,
            centres.get(name, 0.0),
            levels.get(name, 0.0),
        )
        for name, size in sizes.items()
    }


def _free_units(data: DataSet, known: dict[str, float], rank: int) -> dict[str, float]:
    """Equal magnitudes for the other factors, such that their products have the magnitude of the data."""
    free = [name for name in data.factors if name not in known]
    rest = math.sqrt(data.explained / rank) / math.prod(known.get(name, 1) for name in data.factors)
    return {name: rest ** (1 / len(free)) for name in free}


def _held(validation: float | None, entries: int) -> float:
    if validation is not None:
        return validation
    return min(VALIDATION, SAMPLE[1] / entries) if VALIDATION * entries >= SAMPLE[0] else 0.0


def _blocks(model: FlexiFaCTModel, matrices: list[Matrix], rows: int, memory: int) -> int:
    order = max(len(matrix.shape) for matrix in matrices)
    entries = sum(matrix.entries for matrix in matrices)
    budget = Budget(memory)
    # A worker holds a block of every factor, and sorting a patch takes a few copies of it.
    for_factors = math.ceil(rows * row_bytes(model.rank, model.dtype) / budget.sgd_factors)
    for_patches = max(
        math.ceil((m.entries * entry_bytes(len(m.shape), m.dtype) / budget.data_block) ** (1 / len(m.shape)))
        for m in matrices
    )
    # More blocks feed more threads, while each patch has enough entries to be worth a call.
    for_speed = max(d for d in (1, 2, 4, 8) if d == 1 or entries >= d ** (order + 2) * 2**12)
    d = model.blocks or max(for_factors, for_patches, for_speed)
    if d**order > MAX_PATCHES:
        remedy = "Lower --blocks" if model.blocks else "Raise --memory, which allows fewer blocks"
        raise Refusal(f"{d:,} blocks in {order} modes make more than {MAX_PATCHES:,} patches. {remedy}.")
    return d


def _patches_per_file(matrix: Matrix, d: int, memory: int) -> int:
    """As many as make a file that is cheap to read whole, and at least d files for the reducers to share."""
    order = len(matrix.shape)
    patch_bytes = matrix.entries * entry_bytes(order, matrix.dtype) / d**order
    return max(min(int(Budget(memory).sgd_file / patch_bytes), d ** (order - 1)), 1)
