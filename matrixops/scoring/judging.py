"""Jobs that compare a model with held-out data, whose ids start with the model's and may go beyond them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from matrixops.ingest import rows
from matrixops.job import Context, Job, Runner, reference
from matrixops.matrix import Matrix
from matrixops.scoring import ranking
from matrixops.scoring.cells import folders_of, mean_row, read_factors, score, scoring_arguments
from matrixops.scoring.gains import MEASURES, gains, of_rows
from matrixops.scoring.holdout import SLICE_BYTES, add_up
from matrixops.storage.blocks import Block
from matrixops.tiling import StoredFactor

Records = Iterator[tuple[int, Block]]


def cell_errors(
    runner: Runner, factors: Sequence[StoredFactor], test: Matrix, mean: float, folder: str
) -> tuple[float, float]:
    """The RMSE of the model, and that of `mean`."""
    arguments, peak = scoring_arguments(factors, runner.memory)
    steps = reference(compare_cells), len(test.cuts[0]) - 1, reference(add_up), 1
    inputs, arguments = (
        folders_of(factors) | {"X": test.folder},
        arguments | {"cuts": test.cuts[0], "mean": mean},
    )
    peak += test.block_entries(steps[1]) * test.entry_bytes + 4 * SLICE_BYTES
    runner.run([Job("Score", "the held-out cells", folder, *steps, inputs, arguments, peak)])
    ours, plain = np.sqrt(runner.store.read(folder, "sums")["sums"] / test.entries).tolist()
    return ours, plain


def compare_cells(context: Context, index: int) -> Records:
    given, (factors, tiles) = context.arguments, read_factors(context)
    means = context.shared("means", lambda: list(map(mean_row, tiles)))
    first, sums = given["cuts"][index], np.zeros(2)
    for piece in rows.slices(context.read("X", index), SLICE_BYTES):
        (within, *further), values = rows.unpack(piece)
        cells = [
            np.where(i < f.cuts[-1], i, -1) for i, f in zip([within + first, *further], factors, strict=True)
        ]
        if len(actual := values.astype(np.float64)):
            sums += [
                ((actual - guess) ** 2).sum()
                for guess in (score(cells, tiles, means, given["batch"]), given["mean"])
            ]
        first += rows.height(piece)
    yield 0, {"sums": sums}


def list_scores(
    runner: Runner, request: ranking.Request, top: int, test: Matrix, least: float, folder: str
) -> tuple[dict[str, float], int]:
    """The mean of each measure over the rows that have an entry of at least `least`, and their count.

    `coverage` is the number of items in any of their lists.
    """
    known = request.users.cuts[-1]
    unknown = list(pairwise([known, *(cut for cut in test.cuts[0] if cut > known)]))
    further = {"test": test.cuts[0], "least": least, "of": top}
    jobs = [
        replace(
            job, mapper=reference(judge_span), reducer=reference(join_spans), keys=1,
            inputs=job.inputs | {"test": test.folder}, arguments=job.arguments | further,
        )
        for job in ranking.ranking_jobs(request, folder, runner.memory, unknown)
    ]  # fmt: skip
    runner.run(jobs)
    whole = _joined(runner.store.read(job.folder, "sums") for job in jobs)
    *sums, count = whole["sums"].tolist()
    means = {name: total / max(count, 1) for name, total in zip(MEASURES, sums, strict=True)}
    return means | {"coverage": len(whole["listed"])}, int(count)


def judge_span(context: Context, index: int) -> Records:
    given = context.arguments
    start, stop = given["spans"][index]
    keys = [
        ((rows.row_of_each(part) + np.int64(first - start)) << 32 | part["indices"])[
            part["values"] >= given["least"]
        ]
        for first, part in ranking.parts(
            context.store, context.job.inputs["test"], given["test"], start, stop
        )
    ]
    wanted = ranking.by_row(np.unique(np.concatenate(keys)), stop - start)
    chosen = np.diff(wanted[0]) > 0
    best = np.full((chosen.sum(), 1), -1, np.int32)
    if start < given["users"]["cuts"][-1] and chosen.any():
        users, items, seen = ranking.read_span(context, start, stop)
        best, _ = ranking.best_unseen(users[chosen], items, of_rows(seen, chosen), given["top"])
    sums = [*gains(best, of_rows(wanted, chosen), given["of"]), len(best)]
    yield 0, {"sums": np.array(sums), "listed": np.unique(best[best >= 0])}


def join_spans(context: Context, _: int, records: Iterator[Block]) -> None:
    context.write("sums", 0, _joined(records))


def _joined(records: Iterator[Block]) -> Block:
    sums, listed = np.zeros(len(MEASURES) + 1), np.empty(0, np.int32)
    for record in records:
        sums, listed = sums + record["sums"], np.union1d(listed, record["listed"])
    return {"sums": sums, "listed": listed}
