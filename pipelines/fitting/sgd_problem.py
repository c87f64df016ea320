"""From FlexiFaCT's options and data to the problem that its jobs solve."""

import math
from typing import NamedTuple

from matrixops.errors import Refusal
from matrixops.matrix import Matrix
from matrixops.sgd.problem import Factor, Part, Problem, entry_bytes, row_bytes
from pipelines.models.base import factor_names
from pipelines.models.flexifact import FlexiFaCTModel

MAX_CELLS = 2**20
VALIDATION = 0.05
SAMPLE = (50, 100_000)  # entries held out by default: fewer tell nothing, and more tell no more


class Side(NamedTuple):
    matrix: Matrix
    main_mode: int  # the shared mode, in each data set
    mode: int
    zeros: bool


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


def pose(model: FlexiFaCTModel, matrix: Matrix, side: Side | None, memory: int) -> Problem:
    names = factor_names(len(matrix.shape))
    sizes, side_names = dict(zip(names, matrix.shape, strict=True)), []
    if side:
        side_names = list("ABCDEFG"[: len(side.matrix.shape) - 1])
        side_names.insert(side.mode, names[side.main_mode])
        sizes |= dict(zip(side_names, side.matrix.shape, strict=True))
    simplex = model.simplex_by_factor()
    if unknown := simplex.keys() - sizes.keys():
        raise Refusal(f"--simplex names {min(unknown)}, and the factors of this fit are {', '.join(sizes)}.")
    matrices = [matrix, *([side.matrix] if side else [])]
    d = _blocks(model, matrices, sum(sizes.values()), memory)

    mean = matrix.total / matrix.entries if model.biases else 0.0
    squares = max(matrix.squares - mean * matrix.total, matrix.squares * 1e-14)
    held, per_file = _held(model.validation, matrix.entries), _cells_per_file(matrix, d, memory)
    shared = side.main_mode if side else 0
    parts = [Part("X", names, shared, matrix.entries, squares, mean, 1.0, False, held, per_file)]
    if side:
        Y, per_file = side.matrix, _cells_per_file(side.matrix, d, memory)
        weight = model.coupled_weight or parts[0].power * Y.entries / Y.squares
        parts.append(
            Part("Y", side_names, side.mode, Y.entries, Y.squares, 0.0, weight, side.zeros, 0.0, per_file)
        )

    units = {name: 1 / (model.rank if along == "rows" else sizes[name]) for name, along in simplex.items()}
    # With biases, further modes are context: where they say nothing, the model is that of the matrix.
    centres = {name: 1.0 for name in names[2:] if model.biases and name not in simplex}
    units |= centres
    for part in parts:
        units |= _free_units(part, units, model.rank)
    factors = {
        name: Factor(
            size, units[name], simplex.get(name, ""), model.biases and name in names, centres.get(name, 0.0)
        )
        for name, size in sizes.items()
    }
    # Noise makes a few values of positive data negative, so the mean has a say too.
    is_positive = matrix.minimum >= 0 or matrix.total > 0.5 * math.sqrt(matrix.squares * matrix.entries)
    positive = model.nonnegative or (is_positive and not model.biases)
    settings = model.nonnegative, positive, model.step is not None, model.l1
    return Problem(d, model.rank, model.dtype, model.seed, factors, parts, *settings)


def _free_units(part: Part, known: dict[str, float], rank: int) -> dict[str, float]:
    """Equal magnitudes for the part's other factors, such that products have the magnitude of the data."""
    free = [name for name in part.factors if name not in known]
    rest = math.sqrt(part.squares / part.entries / rank) / math.prod(known.get(n, 1) for n in part.factors)
    return {name: rest ** (1 / len(free)) for name in free}


def _held(validation: float | None, entries: int) -> float:
    if validation is not None:
        return validation
    return min(VALIDATION, SAMPLE[1] / entries) if VALIDATION * entries >= SAMPLE[0] else 0.0


def _blocks(model: FlexiFaCTModel, matrices: list[Matrix], rows: int, memory: int) -> int:
    order = max(len(matrix.shape) for matrix in matrices)
    entries = sum(matrix.entries for matrix in matrices)
    # A worker holds a block of every factor, and sorting a cell takes a few copies of it.
    for_factors = math.ceil(rows * row_bytes(model.rank, model.dtype) / (memory / 4))
    for_cells = max(
        math.ceil((m.entries * entry_bytes(len(m.shape), m.dtype) / (memory / 16)) ** (1 / len(m.shape)))
        for m in matrices
    )
    # More blocks feed more threads, while each cell has enough entries to be worth a call.
    for_speed = max(d for d in (1, 2, 4, 8) if d == 1 or entries >= d ** (order + 2) * 2**12)
    d = model.blocks or max(for_factors, for_cells, for_speed)
    if d**order > MAX_CELLS:
        remedy = "Lower --blocks" if model.blocks else "Raise --memory, which allows fewer blocks"
        raise Refusal(f"{d:,} blocks in {order} modes make more than {MAX_CELLS:,} cells. {remedy}.")
    return d


def _cells_per_file(matrix: Matrix, d: int, memory: int) -> int:
    """As many as make a file that is cheap to read whole, and at least d files for the reducers to share."""
    order = len(matrix.shape)
    cell_bytes = matrix.entries * entry_bytes(order, matrix.dtype) / d**order
    return max(min(int(min(memory / 32, 2**24) / cell_bytes), d ** (order - 1)), 1)
