"""The job that counts each row's entries, and from them sets how fast the row moves.

A row with many entries needs only a small step for each, and one with few needs large ones. Counts do not
change, so an epoch keeps no state for each row, and one number scales all the steps.
"""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from matrixops.job import Context, Job, reference
from matrixops.sgd.blocking import patch_in
from matrixops.sgd.kernels import BIAS_RATE, BIAS_SHARE, COUNT, RATE
from matrixops.sgd.problem import RATES, Problem, rates_name
from matrixops.sgd.strata import patch_at, rows_of
from matrixops.storage.blocks import Block

# A row's step halves at this many entries for each component, and an offset's at this many entries.
CROWD = 64
BIAS_CROWD = 8
BIAS_STEP = 0.15


def rates_job(problem: Problem) -> Job:
    files = [
        (which, file) for which, data in enumerate(problem.data_sets) for file in range(problem.files(data))
    ]
    return Job(
        "Count",
        "the entries of each row",
        RATES,
        reference(count),
        len(files),
        reference(set_rates),
        len(problem.factors) * problem.d,
        {data.name: data.folder for data in problem.data_sets},
        {"problem": problem.json, "files": files},
        problem.block_bytes + 2 * problem.file_bytes,
    )


def count(context: Context, index: int) -> Iterator[tuple[int, Block]]:
    problem, (which, number) = Problem.of(context), context.arguments["files"][index]
    data, d = problem.data_sets[which], problem.d
    file = context.read(data.name, number)
    places = range(len(file["bounds"]) // 2)
    patches = [patch_at(number * data.patches_per_file + place, data.order, d) for place in places]
    for mode, name in enumerate(data.factors):
        for block, group in groupby(sorted((patches[p][mode], p) for p in places), lambda pair: pair[0]):
            entries = [patch_in(file, place) for _, place in group]
            key = list(problem.factors).index(name) * d + block
            for is_held in (False, True):
                spans = (e.span(e.training, None) if is_held else e.span(0, e.training) for e in entries)
                counts = np.bincount(
                    np.concatenate([indices[:, mode] for indices, _ in spans], dtype=np.intp)
                )
                rows = np.flatnonzero(counts)
                yield key, {"kind": np.array([which, is_held]), "rows": rows, "counts": counts[rows]}


def set_rates(context: Context, key: int, records: Iterator[Block]) -> None:
    problem = Problem.of(context)
    name, block = list(problem.factors)[key // problem.d], key % problem.d
    factor = problem.factors[name]
    tally = np.zeros((len(problem.data_sets), 2, len(rows_of(block, factor.size, problem.d))))
    for record in records:
        tally[*record["kind"]][record["rows"]] += record["counts"]
    counts = tally.sum(axis=1)
    rates = np.ones((counts.shape[1], 4), problem.dtype)
    rates[:, COUNT] = counts.sum(axis=0)
    rates[:, BIAS_SHARE] = 1 / np.maximum(counts[0], 1)
    if not problem.fixed_step:
        powers = np.array([data.mean_square for data in problem.data_sets])
        # The curvature that one entry adds to the row, on average.
        curvature = (
            np.maximum(powers @ counts / np.maximum(rates[:, COUNT], 1), powers.min()) / factor.unit**2
        )
        rates[:, RATE] = 1 / (curvature * (1 + rates[:, COUNT] / (CROWD * problem.rank)))
        rates[:, BIAS_RATE] = BIAS_STEP / (1 + counts[0] / BIAS_CROWD)
    context.write(rates_name(name), block, {"values": rates, "trained": tally[:, 0].sum(axis=0) > 0})
