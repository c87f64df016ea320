"""A spectral start for a tensor: project it onto the leading subspace of each mode, and factorize that core.

From a random start, a component whose factors have mean zero gets almost no gradient, and may never be found.
"""

import logging
import math
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from matrixops.budget import Budget
from matrixops.job import Context, Job, Runner, reference
from matrixops.sgd.blocking import read_patch
from matrixops.sgd.problem import Problem
from matrixops.sgd.subspaces import Bases, leading_subspaces, peak_bytes, read_basis

log = logging.getLogger("factorflow")

SPARE = 5  # directions beyond the rank, of which one is the constant
MAX_CORE = 2**14  # numbers; components beyond its width start at random
SAMPLE = 2**19  # entries, which are enough to estimate the core
CHUNK = 2**18  # numbers at a time
SIGNIFICANT = 3  # standard errors
INTERACTION = 0.25  # of the core's squares
RESTARTS, SWEEPS, RIDGE = 8, 40, 0.03

Array = np.ndarray


class Components(NamedTuple):
    """Each factor's components are its stored basis in `folder` times its transform. They have unit size."""

    folder: str
    transforms: dict[str, Any]
    weights: list[float]
    peak: int  # bytes, to read a block of them


def spectral_components(runner: Runner, problem: Problem, memory: int, folder: str) -> Components | None:
    """None where the random start is the better one, or the only one that fits `memory`."""
    main = problem.main
    width = min(problem.rank + SPARE, int(MAX_CORE ** (1 / main.order)))
    rank = min(problem.rank - problem.has_level, width)
    is_constrained = problem.nonnegative or any(factor.simplex for factor in problem.factors.values())
    # With fewer entries than the root of its cells, most rows share no fibre with another.
    is_too_sparse = main.entries**2 < math.prod(problem.factors[name].size for name in main.factors)
    if main.order == 2 or width < 2 or not rank or is_constrained or is_too_sparse:
        return None
    if peak_bytes(problem, width) + 3 * CHUNK * 8 > Budget(memory).limit:
        log.warning("A spectral start does not fit in --memory, so this fit starts at random.")
        return None
    if not (bases := leading_subspaces(runner, problem, width, folder)):
        return None
    core, held_core = _cores(runner, problem, bases, width, f"{folder}/core")
    # Positive factors and offsets have starts of their own, which are better for most such data.
    is_informed = problem.positive_start or problem.factors[main.factors[0]].biased
    if not core.any() or (is_informed and not _interacts(core, held_core)):
        return None
    if not problem.has_level:
        core.flat[0] += (main.average - main.mean) / main.deviation
    random = np.random.default_rng(problem.seed)
    _, factors, weights = min((_als(core, rank, random) for _ in range(RESTARTS)), key=lambda fit: fit[0])
    transforms = {
        name: (bases.transforms[name] @ factor).tolist()
        for name, factor in zip(main.factors, factors, strict=True)
    }
    return Components(
        bases.folder, transforms, (weights * main.deviation).tolist(), peak_bytes(problem, width)
    )


def _interacts(core: Array, held_core: Array) -> bool:
    """Whether much of the core varies along every mode, and the validation sample confirms that part."""
    inner, held = (each[(slice(1, None),) * core.ndim].ravel() for each in (core, held_core))
    standard_error = np.linalg.norm(inner) * np.linalg.norm(held) / math.sqrt(np.count_nonzero(held) or 1)
    return inner @ inner > INTERACTION * np.sum(core**2) and inner @ held >= SIGNIFICANT * standard_error


def _cores(runner: Runner, problem: Problem, bases: Bases, width: int, folder: str) -> Array:
    """The standardized tensor in the bases, from the training entries and from the validation sample."""
    inputs = problem.inputs | dict.fromkeys(bases.transforms, bases.folder)
    arguments = {"problem": problem.json, "transforms": bases.transforms, "width": width}
    peak = peak_bytes(problem, width) + 3 * CHUNK * 8
    runner.run(
        [
            Job(
                "Core",
                "the tensor in its bases",
                folder,
                reference(project),
                problem.d,
                None,
                0,
                inputs,
                arguments,
                peak,
            )
        ]
    )
    results = [runner.store.read(folder, "core", block) for block in range(problem.d)]
    sums, counts = (np.sum([result[key] for result in results], axis=0) for key in ("sums", "counts"))
    return (sums / np.maximum(counts, 1)[:, None]).reshape(2, *[width] * problem.main.order)


def project(context: Context, first: int) -> None:
    """Over the patches with block `first` of the first mode."""
    problem, width = Problem.of(context), context.arguments["width"]
    main, chunk = problem.main, CHUNK // width ** (problem.main.order - 1) + 1
    sums, counts, cap = np.zeros((2, width**main.order)), np.zeros(2), main.error_cap or math.inf
    for patch in product([first], *[range(problem.d)] * (main.order - 1)):
        entries = read_patch(context, main, patch)
        bases = [read_basis(context, *place) for place in zip(main.factors, patch, strict=True)]
        training = slice(0, entries.training, math.ceil(main.entries / SAMPLE))
        for which, span in enumerate((training, slice(entries.training, None))):
            indices, values = entries.indices[span], entries.values[span]
            counts[which] += len(values)
            for some in (slice(start, start + chunk) for start in range(0, len(values), chunk)):
                own, *others = (basis[rows] for basis, rows in zip(bases, indices[some].T, strict=True))
                scores = (values[some] - main.average).clip(-cap, cap) / main.deviation
                sums[which] += (own.T * scores @ reduce(_row_products, others)).ravel()
    context.write("core", first, {"sums": sums, "counts": counts})


def _row_products(left: Array, right: Array) -> Array:
    return (left[:, :, None] * right[:, None, :]).reshape(len(left), -1)


def _als(core: Array, rank: int, random: np.random.Generator) -> tuple[float, list[Array], Array]:
    """A CP of the small core: its squared error, factors with unit columns, and weights.

    The ridge keeps components from cancelling each other.
    """
    factors = list(random.standard_normal((core.ndim, len(core), rank)) / math.sqrt(len(core)))
    unfoldings = [np.moveaxis(core, mode, 0).reshape(len(core), -1) for mode in range(core.ndim)]
    for _, mode in product(range(SWEEPS), range(core.ndim)):
        others = reduce(_row_products, [factor.T for m, factor in enumerate(factors) if m != mode])
        solved = np.linalg.solve(others @ others.T + RIDGE * np.eye(rank), others @ unfoldings[mode].T).T
        weights = np.linalg.norm(solved, axis=0)
        factors[mode] = solved / np.where(weights, weights, 1)
    return float(np.sum((unfoldings[-1] - solved @ others) ** 2)), factors, weights
