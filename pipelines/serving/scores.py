"""How well a model does on data that it has not seen, beside what a plain baseline would do."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from matrixops.errors import Refusal
from matrixops.expressions import Axis, ones
from matrixops.ingest import Reading, locate
from matrixops.ingest.legends import typed
from matrixops.ingest.preview import labelled_batches, with_value
from matrixops.ingest.readers import open_source
from matrixops.ingest.readers.names import Names
from matrixops.job import Runner
from matrixops.matrix import Matrix
from matrixops.runs.checkpoints import BLOCKS
from matrixops.scoring.judging import cell_errors, list_scores
from pipelines.results.export.tables import clusters
from pipelines.results.fitted import Fitted, block_slices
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
    """`path` has an id and a label on each line, or just each row's label. Rows of zeros form a cluster."""
    from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score

    if not (names := fitted.model.memberships):
        raise Refusal(f"{fitted.model.name} makes no clusters to compare with --labels. Give --data instead.")
    try:
        name, places, labels = _by_id(fitted, path, given)
    except Refusal as refusal:
        name, size = names[0], len(fitted.ids[names[0]])
        places, labels = np.arange(size), _in_order(path, given, size, refusal)
    is_labelled = places >= 0
    pieces = (fitted.factors[name][part] for part in block_slices(fitted.solution.factors[name]))
    found = np.concatenate([clusters(piece, fitted.summary).filled(-1) for piece in pieces])[is_labelled]
    truth = labels[places[is_labelled]].astype(str)
    ours, theirs = (
        {"nmi": normalized_mutual_info_score(truth, each), "ari": adjusted_rand_score(truth, each)}
        for each in (found, np.random.default_rng(0).permutation(found))
    )
    return ours | {"labelled": len(found), "baseline": theirs}


def _by_id(fitted: Fitted, path: str, given: Reading) -> tuple[str, np.ndarray, np.ndarray]:
    """The factor that has the most of the ids, each of its rows' line or -1, and the lines' labels."""
    header = given.header or ("" if given.columns else "no")  # a header is one more id that the model lacks
    reading = with_value(path, replace(given, columns=given.columns or "1,2", header=header))
    batches: Iterator[Any] = labelled_batches(open_source(path, reading))
    lines = [[mode.labels[mode.codes] for mode in ids] for ids, _ in batches]
    ids, labels = (
        typed([str(each) for batch in mode for each in batch]) for mode in zip(*lines, strict=True)
    )
    places = {name: locate(ids, fitted.ids[name]) for name in fitted.model.memberships}
    name = max(places, key=lambda name: (places[name] >= 0).sum())
    if (places[name] >= 0).sum() < 2:
        like = ", ".join(map(str, fitted.ids[name][:3]))
        raise Refusal(f"--labels {path} has next to none of the model's ids, which are like {like}.")
    return name, places[name], labels


def _in_order(path: str, given: Reading, size: int, otherwise: Refusal) -> np.ndarray:
    """Lines that never repeat are not labels."""
    with suppress(Refusal):
        if (legend := Names.read(path, given.encoding).of_size(size).in_order()).ids is None:
            return legend.labels
    raise otherwise


def is_better(name: str, score: float, other: float) -> bool:
    return score < other if name == "rmse" else score > other


def losses(scores: Scores) -> Iterator[str]:
    """A sentence for each kind of score in which the model does not beat the baseline."""
    for name in "ndcg", "rmse", "nmi":
        if name in scores and not is_better(name, scores[name], plain := scores["baseline"][name]):
            yield f"This model loses to {BASELINES[name]}: {name} {scores[name]:.4f} against {plain:.4f}."
