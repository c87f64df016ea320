"""The job that counts each row's entries, and from them sets how fast the row moves.

A row with many entries needs only a small step for each, and one with few needs large ones. Counts do not
change, so an epoch keeps no state for each row, and one number scales all the steps.
"""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from matrixops.job import Context, Job, reference
from matrixops.sgd.blocking import cell_in
from matrixops.sgd.kernels import BIAS_PACE, BIAS_SHARE, COUNT, PACE
from matrixops.sgd.problem import PACES, Problem, pace_name
from matrixops.sgd.strata import cell_at, rows_of
from matrixops.storage.blocks import Block

# A row's step halves at this many entries for each component, and an offset's at this many entries.
CROWD = 64
BIAS_CROWD = 8
BIAS_STEP = 0.15


def paces_job(problem: Problem) -> Job:
    files = [(which, file) for which, part in enumerate(problem.parts) for file in range(problem.files(part))]
    return Job(
        "Count",
        "the entries of each row",
        PACES,
        reference(count),
        len(files),
        reference(set_paces),
        len(problem.factors) * problem.d,
        {part.name: part.folder for part in problem.parts},
        {"problem": problem.json, "files": files},
        problem.block_bytes,
    )


def count(context: Context, index: int) -> Iterator[tuple[int, Block]]:
    problem, (which, number) = Problem.of(context), context.arguments["files"][index]
    part, d = problem.parts[which], problem.d
    file = context.read(part.name, number)
    places = range(len(file["bounds"]) // 2)
    cells = [cell_at(number * part.cells_per_file + place, part.order, d) for place in places]
    for mode, name in enumerate(part.factors):
        for block, group in groupby(sorted((cells[p][mode], p) for p in places), lambda pair: pair[0]):
            entries = [cell_in(file, place) for _, place in group]
            key = list(problem.factors).index(name) * d + block
            for is_held in (False, True):
                spans = (e.span(e.training, None) if is_held else e.span(0, e.training) for e in entries)
                counts = np.bincount(
                    np.concatenate([indices[:, mode] for indices, _ in spans], dtype=np.intp)
                )
                rows = np.flatnonzero(counts)
                yield key, {"kind": np.array([which, is_held]), "rows": rows, "counts": counts[rows]}


def set_paces(context: Context, key: int, records: Iterator[Block]) -> None:
    problem = Problem.of(context)
    name, block = list(problem.factors)[key // problem.d], key % problem.d
    factor = problem.factors[name]
    tally = np.zeros((len(problem.parts), 2, len(rows_of(block, factor.size, problem.d))))
    for record in records:
        tally[*record["kind"]][record["rows"]] += record["counts"]
    counts = tally.sum(axis=1)
    paces = np.ones((counts.shape[1], 4), problem.dtype)
    paces[:, COUNT] = counts.sum(axis=0)
    paces[:, BIAS_SHARE] = 1 / np.maximum(counts[0], 1)
    if not problem.fixed_step:
        powers = np.array([part.power for part in problem.parts])
        # The curvature that one entry adds to the row, on average.
        curvature = (
            np.maximum(powers @ counts / np.maximum(paces[:, COUNT], 1), powers.min()) / factor.unit**2
        )
        paces[:, PACE] = 1 / (curvature * (1 + paces[:, COUNT] / (CROWD * problem.rank)))
        paces[:, BIAS_PACE] = BIAS_STEP / (1 + counts[0] / BIAS_CROWD)
    context.write(pace_name(name), block, {"values": paces, "trained": tally[:, 0].sum(axis=0) > 0})
