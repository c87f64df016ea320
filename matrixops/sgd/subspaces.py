"""The leading subspace of each mode of a sparsely observed tensor, after Cai, Li, Poor and Chen (2019).

Two entries in one fibre differ only in their rows i and i' of one mode. The product of their values is on
average U[i] C U[i']ᵀ for some small matrix C, so the sparse matrix G of those products reveals the span of U.
An entry is not paired with itself, since in sparse data those squares would drown the rest.
"""

import math
from collections.abc import Iterator
from itertools import count, product
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import coo_array

from matrixops.algorithms.svd import leading_vectors
from matrixops.job import Context, Job, Runner, reference
from matrixops.kernels.hashing import scramble
from matrixops.sgd.blocking import read_patch
from matrixops.sgd.kernels import COUNT
from matrixops.sgd.problem import Problem, rates_name
from matrixops.storage.blocks import Block

CAP = 1  # standard deviation; larger values would each make an eigenvector of their own
PAIRS = 200  # for each row and direction; if there are many more, only some fibres are used
FEW_PAIRS = 2**19  # up to so many in a mode cost next to nothing
PAIR_BYTES = 52  # with the indices that sort them

Array = np.ndarray


class Bases(NamedTuple):
    """A factor's stored blocks times its transform are orthonormal, with rows weighted by their entries.

    The first direction is the constant.
    """

    folder: str
    transforms: dict[str, Any]


def leading_subspaces(runner: Runner, problem: Problem, width: int, folder: str) -> Bases | None:
    """By subspace iteration, with one job for each multiplication by G. None if a mode has no pairs."""
    main, d, pairs = problem.main, problem.d, f"{folder}/pairs"
    arguments, keys = {"problem": problem.json, "width": width}, main.order * d
    pairing = reference(find_pairs), keys * d ** (main.order - 2), reference(store_pairs), keys
    peak = peak_bytes(problem, width)
    runner.run(
        [Job("Pairs", "the entries that share a fibre", pairs, *pairing, problem.inputs, arguments, peak)]
    )

    # A random direction of a larger mode starts further from the subspace.
    sizes = [problem.factors[name].size for name in main.factors]
    bases = Bases("", {})
    for number in range(6 + math.ceil(4 * math.log(max(max(sizes) / width, 1)))):
        inputs = problem.inputs | {"pairs": pairs} | dict.fromkeys(bases.transforms, bases.folder)
        work, name = (reference(multiply), keys, None, 0, inputs), f"{folder}/bases-{number}"
        runner.run(
            [
                Job(
                    "Subspaces",
                    "a basis of each mode",
                    name,
                    *work,
                    arguments | {"transforms": bases.transforms},
                    peak,
                )
            ]
        )
        if number:
            runner.store.remove(bases.folder)
        grams = np.array([runner.store.read(name, "gram", key)["values"] for key in range(keys)])
        transforms = list(map(_orthonormal, grams.reshape(main.order, d, width, width).sum(axis=1)))
        if not all(transform[1:].any() for transform in transforms):
            return None
        bases = Bases(
            name,
            {factor: transform.tolist() for factor, transform in zip(main.factors, transforms, strict=True)},
        )
    return bases


def peak_bytes(problem: Problem, width: int) -> int:
    """Of any job of the spectral start: a patch's pairs, or a few bases of the longest mode."""
    main = problem.main
    rows = max(problem.factors[name].size for name in main.factors) // problem.d + 1
    pairs = (main.entries // problem.d**main.order + 1) * (
        1 + min(_pairs_per_entry(problem), 2 * _neighbours(problem))
    )
    return problem.file_bytes + int(max(pairs * PAIR_BYTES, (main.order + 2) * rows * width * 8))


def _pairs_per_entry(problem: Problem, mode: int | None = None) -> float:
    """If the entries lie at random. The longest mode has the most."""
    sizes = [problem.factors[name].size for name in problem.main.factors]
    return problem.main.entries * (max(sizes) if mode is None else sizes[mode]) / math.prod(sizes)


def _piece(problem: Problem) -> int:
    return max(problem.main.entries // problem.d**problem.main.order, 2**12)


def read_basis(context: Context, name: str, block: int) -> Array:
    return context.read(name, block)["values"] @ np.array(context.arguments["transforms"][name])


def _neighbours(problem: Problem) -> int:
    """An entry is paired with so many of those that follow it in its fibre, so long fibres cost no square."""
    return min(max(FEW_PAIRS // problem.main.entries, 2), 16)


def find_pairs(context: Context, index: int) -> Iterator[tuple[int, Block]]:
    """Of the fibres along one mode that lie in one block of each other mode."""
    problem = Problem.of(context)
    main, d, neighbours = problem.main, problem.d, _neighbours(problem)
    mode, others = list(product(range(main.order), product(range(d), repeat=main.order - 1)))[index]
    expected = main.entries * min(_pairs_per_entry(problem, mode), 2 * neighbours)
    enough = max(PAIRS * context.arguments["width"] * problem.factors[main.factors[mode]].size, FEW_PAIRS)
    thinning = max(int(expected / enough), 1)
    random = np.random.default_rng([problem.seed, index])
    for share in range(d):  # the fibres cross d patches, and a share of them is as large as one
        found = [
            _fibres(context, mode, (*others[:mode], b, *others[mode:]), share, d * thinning) for b in range(d)
        ]
        fibres, blocks, rows, values = map(np.concatenate, zip(*found, strict=True))
        order = random.permutation(len(fibres))
        order = order[np.argsort(fibres[order], kind="stable")]
        fibres = fibres[order]
        gaps = [(np.flatnonzero(fibres[gap:] == fibres[:-gap]), gap) for gap in range(1, neighbours + 1)]
        one, other = (order[np.concatenate([at + gap * side for at, gap in gaps])] for side in (0, 1))
        one, other = np.concatenate([one, other]), np.concatenate([other, one])
        for block in range(d):
            own = blocks[one] == block
            i, j = one[own], other[own]
            yield (
                mode * d + block,
                {"rows": rows[i], "blocks": blocks[j], "columns": rows[j], "values": values[i] * values[j]},
            )


def _fibres(
    context: Context, mode: int, patch: tuple[int, ...], share: int, shares: int
) -> tuple[Array, ...]:
    """For a share of a patch's training entries: the fibre's hash, block, row and capped value."""
    problem = Problem.of(context)
    entries = read_patch(context, problem.main, patch)
    indices, values = entries.span(0, entries.training)
    fibres = np.zeros(len(values), np.uint64)
    for other in (other for other in range(len(patch)) if other != mode):
        fibres = scramble(fibres + indices[:, other] + np.uint64(1))
    kept = np.flatnonzero(fibres % np.uint64(shares) == share)
    scores = ((values[kept] - problem.main.average) / problem.main.deviation).clip(-CAP, CAP)
    return (
        fibres[kept],
        np.full(len(kept), patch[mode], np.int16),
        indices[kept, mode],
        scores.astype(np.float32),
    )


def store_pairs(context: Context, key: int, records: Iterator[Block]) -> None:
    """One block of rows of G, in pieces that are sorted by the blocks of their columns."""
    record = next(records, None)
    for number in count():
        taken: list[Block] = []
        while record and sum(len(each["values"]) for each in taken) < _piece(Problem.of(context)):
            taken.append(record)
            record = next(records, None)
        piece = {name: np.concatenate([each[name] for each in taken]) for name in taken[0]}
        order = np.argsort(blocks := piece.pop("blocks"), kind="stable")
        bounds = np.searchsorted(blocks[order], np.arange(Problem.of(context).d + 1))
        piece = {name: array[order] for name, array in piece.items()}
        context.write(
            "pairs",
            key + number * context.job.keys,
            piece | {"bounds": bounds, "last": np.array([not record])},
        )
        if not record:
            return


def multiply(context: Context, key: int) -> None:
    """One block of the constant and of G times the basis, or of random directions at first."""
    problem, width = Problem.of(context), context.arguments["width"]
    name, block = problem.main.factors[key // problem.d], key % problem.d
    counts = context.read(rates_name(name), block)["values"][:, COUNT].astype(float)
    if context.arguments["transforms"]:
        values = _averages(context, key, name, (len(counts), width))
    else:
        values = np.random.default_rng([problem.seed, key]).standard_normal((len(counts), width))
    values[:, 0] = 1
    context.write(name, block, {"values": values})
    context.write("gram", key, {"values": values.T @ (values * counts[:, None])})


def _averages(context: Context, key: int, name: str, shape: tuple[int, int]) -> Array:
    """G times the basis, over the rows' weights in G. Otherwise the heaviest rows would be eigenvectors."""
    sums, weights = np.zeros(shape), np.zeros(shape[0])
    for index in count(key, context.job.maps):
        piece = context.read("pairs", index)
        weights += np.bincount(piece["rows"], abs(piece["values"]), len(weights))
        for block in np.flatnonzero(np.diff(piece["bounds"])).tolist():
            span, basis = slice(*piece["bounds"][block : block + 2]), read_basis(context, name, block)
            places = piece["rows"][span], piece["columns"][span]
            sums += coo_array((piece["values"][span], places), (len(sums), len(basis))) @ basis
        if piece["last"][0]:
            break
    return sums / (weights + (weights.mean() if weights.any() else 1))[:, None]


def _orthonormal(gram: Array) -> Array:
    """The transform that keeps the constant first column, and whitens the others about their means."""
    gram, transform = gram / gram[0, 0], np.eye(len(gram))
    covariance = gram[1:, 1:] - np.outer(gram[0, 1:], gram[0, 1:])
    vectors = leading_vectors(covariance, len(covariance))
    variances = np.sum(vectors * (covariance @ vectors), axis=0)
    # A mode has no more directions than rows. The rest are rounding, and become zeros.
    transform[1:, 1:] = vectors / np.sqrt(
        np.where(variances > 1e-10 * np.trace(gram[1:, 1:]), variances, np.inf)
    )
    transform[0, 1:] = -gram[0, 1:] @ transform[1:, 1:]
    return transform
