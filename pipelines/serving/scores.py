"""How well a model does on data that it has not seen, beside what a plain baseline would do."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from matrixops.errors import Refusal
from matrixops.expressions import Axis, ones
from matrixops.ingest import Reading
from matrixops.job import Runner
from matrixops.matrix import Matrix
from matrixops.runs.checkpoints import BLOCKS
from matrixops.scoring.judging import cell_errors, list_scores
from pipelines.results.fitted import Fitted
from pipelines.results.labels import Labelled
from pipelines.serving.lists import Ranking
from pipelines.serving.reading import reading_for, unshared

Scores = dict[str, Any]  # by name, with the same names under "baseline"

BASELINES = {
    "ndcg": "the most popular items",
    "precision": "the most popular items",
    "recall": "the most popular items",
    "coverage": "the most popular items",
    "rmse": "the mean",
    "nmi": "shuffled clusters",
    "ari": "shuffled clusters",
}
ANY = float(np.finfo(np.float32).tiny)  # the least value above zero


def held_out(
    fitted: Fitted, runner: Runner, source: Any, given: Reading, top: int, relevant: float | None = None
) -> Scores:
    """Cells if the model predicts the data's values, and lists if it is of a matrix."""
    needs = replace(fitted.model.named_needs, absent="missing")
    known: Any = {mode: (ids, "extend") for mode, ids in enumerate(fitted.mode_ids)}
    test = fitted.ingest(runner, source, reading_for(fitted, source, given), known, needs=needs)
    # New users of known items are usual, and so is the reverse. Both at once is a file misread.
    if all(faults := [unshared(fitted, source, test, mode) for mode in (0, 1)]):
        raise Refusal(faults[0])
    parts = [_lists(fitted, runner, test, top, relevant or ANY)] if len(test.shape) == 2 else []
    if fitted.model.predicts_values and not fitted.weighting:
        mean = fitted.matrix.total / fitted.matrix.entries
        errors = cell_errors(runner, fitted.mode_matrices(runner), test, mean, f"{BLOCKS}/errors")
        parts.append({"rmse": errors[0], "entries": test.entries, "baseline": {"rmse": errors[1]}})
    if not any(parts):
        raise Refusal(
            f"--data has no value {f'of {relevant:g} or more' if relevant else 'above 0'} to look for."
        )
    baseline = {name: score for part in parts for name, score in part.pop("baseline", {}).items()}
    return {name: score for part in parts for name, score in part.items()} | {"baseline": baseline}


def _lists(fitted: Fitted, runner: Runner, test: Matrix, top: int, least: float) -> Scores:
    request = Ranking.of(fitted, top, [], "ever").request(runner, [fitted.matrix])
    X = fitted.solution.X
    plain = [ones(Axis(tuple(request.users.cuts)), 1, X.dtype), (least <= X).T.sum(1)]
    everyone, popularity = fitted.stored_factors(runner, plain, f"{BLOCKS}/popularity")
    popular = replace(request, users=everyone, items=popularity, weights=[1.0])
    (ours, users), (theirs, _) = (
        list_scores(runner, each, top, test, least, f"{BLOCKS}/lists-{number}")
        for number, each in enumerate((request, popular))
    )
    for scores in ours, theirs:
        scores["coverage"] /= len(fitted.mode_ids[1])
    return ours | {"top": top, "users": users, "baseline": theirs} if users else {}


def of_clusters(fitted: Fitted, path: str, given: Reading) -> Scores:
    if not fitted.model.memberships:
        raise Refusal(f"{fitted.model.name} makes no clusters to compare with --labels. Give --data instead.")
    return Labelled.read(fitted, path, given).scores()


def is_better(name: str, score: float, other: float) -> bool:
    return score < other if name == "rmse" else score > other


def losses(scores: Scores) -> Iterator[str]:
    """A sentence for each kind of score in which the model does not beat the baseline."""
    for name in "ndcg", "rmse", "nmi":
        if name in scores and not is_better(name, scores[name], plain := scores["baseline"][name]):
            yield f"This model loses to {BASELINES[name]}: {name} {scores[name]:.4f} against {plain:.4f}."
