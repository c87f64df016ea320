"""How good a finished NMF or CP is on cells that it did not see, and how alike two fits are."""

import math
from dataclasses import replace

import numpy as np

from matrixops.expressions import data
from matrixops.job import Runner
from matrixops.matrix import Matrix
from matrixops.scoring.holdout import too_small
from matrixops.storage.stores import Stored
from pipelines.models.multilinear import Multilinear
from pipelines.results.fitted import Fitted

CHUNK_VALUES = 2**18


def held_out_error(runner: Runner, fitted: Fitted, whole: Matrix, training: Matrix) -> float:
    """Relative to that of a constant. Both matrices are cut alike, though the fit's own copy may not be."""
    model = fitted.model
    assert isinstance(model, Multilinear)
    cuts = {name: whole.cuts[mode] for name, (_, mode) in fitted.summary["modes"].items()}
    fitted = replace(fitted, matrix=training, cuts=cuts)
    solution = fitted.solution
    factors = [U.astype("float64") for U in model.mode_matrices(solution)]
    losses = dict(
        zip(("fit", "plain"), model.held_out_losses(data("whole", whole), solution.X, *factors), strict=True)
    )
    found = fitted.compute(
        runner, losses, "losses", {"whole": Stored(whole.folder, "X", len(whole.cuts[0]) - 1)}
    )
    ours, plain = (max(found[name].array(runner.store).item(), 0) for name in losses)
    if not plain:
        raise too_small(whole)
    return ours / plain if model.loss == "kl" else math.sqrt(ours / plain)


def agreement(first: Fitted, second: Fitted) -> float:
    """The mean cosine of their components in every mode but the first, when these are best matched."""
    from scipy.optimize import linear_sum_assignment

    rank, cosines = first.model.rank, np.ones(1)
    step = max(CHUNK_VALUES // rank, 1)
    for basis in first.model.bases(first.solution):
        A, B, gram = first.factors[basis.symbol], second.factors[basis.symbol], np.zeros((2 * rank, 2 * rank))
        for rows in (slice(start, min(start + step, len(A))) for start in range(0, len(A), step)):
            both = np.hstack([A[rows], B[rows]], dtype=np.float64)
            gram += both.T @ both
        lengths = np.sqrt(np.where(np.diag(gram) > 0, np.diag(gram), np.inf))
        cosines = cosines * abs(gram / np.outer(lengths, lengths))[:rank, rank:]
    return float(cosines[linear_sum_assignment(cosines, maximize=True)].mean())
