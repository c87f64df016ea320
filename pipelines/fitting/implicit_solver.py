"""ImplicitALS's solver: the rule's, after short trial fits have chosen the settings that were left out."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import cast

from matrixops.expressions import Expr, data, stored, transposed
from matrixops.job import Runner
from matrixops.phases import Limits
from matrixops.planner import plan
from matrixops.runs.checkpoints import BLOCKS, stage
from matrixops.runs.state import State
from matrixops.scoring import validation
from matrixops.storage import blocks
from matrixops.storage.stores import Stored
from pipelines.fitting.rule_solver import RuleSolver
from pipelines.fitting.solver import Setup
from pipelines.fitting.starts import earlier_summary
from pipelines.models.implicit import USUAL_ALPHA, ImplicitALSModel, ImplicitSummary, usual_l2, weights
from pipelines.models.rule import description
from pipelines.summary import Summary

log = logging.getLogger("factorflow")

VALIDATION = f"{BLOCKS}/validation"
CHOICE, WORK = f"{VALIDATION}/choice", f"{VALIDATION}/work"
TRIAL_ITERATIONS = 6
CHANCE = 0.5  # over the root of the rows that are scored: the relative gain that luck may give
# A point (a, b) of the search has 1 + alpha = 4 * 2^a, and 1.5^b times the l2 that is usual for that alpha.
ALPHAS, PENALTIES = range(-2, 7), range(-8, 5)

Point = tuple[int, int]


class ImplicitSolver(RuleSolver):
    def __init__(self, model: ImplicitALSModel, runner: Runner, setup: Setup) -> None:
        X, store = data("X", setup.ingest(runner, model)), runner.store
        if not store.has(CHOICE):
            chosen = _choose(model, X, runner, Limits(setup.limits.memory))
            with store.publish(CHOICE) as write:
                write("choice", 0, blocks.from_json(chosen))
        if store.has(WORK) or store.names(WORK):
            store.remove(WORK)
        self.chosen: ImplicitSummary = blocks.to_json(store.read(CHOICE, "choice"))
        super().__init__(model.as_fitted(self.chosen), runner, setup)

    def finish(self, runner: Runner, state: State, folder: str) -> tuple[State, Summary]:
        """The baseline gives every cell the mean preference, weighted as the error is."""
        finished, summary = super().finish(runner, state, folder)
        outputs = {"confidence": cast(ImplicitALSModel, self.model).confidence(self.X)}
        liked = self._compute(runner, outputs, folder)["confidence"].array(runner.store).item()
        others = math.prod(self.matrix.shape) - self.matrix.entries + self.matrix.details["zeros"]
        baseline = math.sqrt(others / (others + liked))
        summary |= {"baseline_error": baseline, "beats_baseline": summary["relative_error"] < baseline}
        return finished, summary | cast(Summary, self.chosen)


def _choose(model: ImplicitALSModel, X: Expr, runner: Runner, limits: Limits) -> ImplicitSummary:
    if model.l2 is not None:
        return {"alpha": USUAL_ALPHA if model.alpha is None else model.alpha, "l2": model.l2}
    earlier = cast(ImplicitSummary, earlier_summary(model.init) if model.is_given else {})
    if "l2_ratio" in earlier and model.alpha in (
        None,
        earlier["alpha"],
    ):  # trials would cost more than the fit
        alpha, ratio = earlier["alpha"], earlier["l2_ratio"]
        return {"alpha": alpha, "l2": ratio * usual_l2(X, alpha), "l2_ratio": ratio}

    def at(point: Point) -> ImplicitALSModel:
        alpha = (1 + USUAL_ALPHA) * 2 ** point[0] - 1 if model.alpha is None else model.alpha
        return replace(model, alpha=alpha, l2=usual_l2(X, alpha) * 1.5 ** point[1])

    trials = []
    with runner.resident() as work:
        trial = partial(_trial, X, runner, work, limits)

        @cache
        def score(point: Point) -> float:
            trials.append({"alpha": at(point).alpha, "l2": at(point).l2, "ndcg": trial(at(point))})
            return trials[-1]["ndcg"]

        gain = 1 + CHANCE / math.sqrt(min(int(X.shape[0]), validation.ROWS))
        point = _climb(score, ALPHAS if model.alpha is None else range(1), gain)
    best = at(point)
    log.info(
        f"Validation chose --alpha {best.alpha:g} and --l2 {best.l2:.4g} in {len(trials)} trials, "
        f"for an NDCG@{validation.TOP} of {score(point):.4f}."
    )
    return {"alpha": best.alpha, "l2": best.l2, "l2_ratio": 1.5 ** point[1], "validation": trials}


def _climb(score: Callable[[Point], float], alphas: range, gain: float) -> Point:
    """From the usual settings to the best neighbour, for as long as that is clearly better."""
    a = b = 0
    while True:
        near = [(a, b - 1), (a, b + 1), (a - 1, b), (a + 1, b)]
        best = max((point for point in near if point[0] in alphas and point[1] in PENALTIES), key=score)
        if score(best) <= gain * score((a, b)):
            return a, b
        a, b = best


def _trial(X: Expr, runner: Runner, work: Runner, limits: Limits, model: ImplicitALSModel) -> float:
    """`runner` keeps its score, so that a resumed run repeats no trial."""
    name = f"{model.alpha:g}-{model.l2:.6g}"
    if not runner.store.has(kept := f"{VALIDATION}/{name}"):
        ndcg = _short_fit(model, X, work, limits, f"{WORK}/{name}")
        with runner.store.publish(kept) as write:
            write("ndcg", 0, blocks.from_json(ndcg))
        work.store.remove(f"{WORK}/{name}")
    return blocks.to_json(runner.store.read(kept, "ndcg"))


def _short_fit(model: ImplicitALSModel, X: Expr, work: Runner, limits: Limits, folder: str) -> float:
    """Its NDCG on the entries that it was not given."""
    matrix, W = description(X), validation.training(weights(X, X), model.seed)
    inputs = {"X": Stored(matrix.folder, "X", len(matrix.cuts[0]) - 1)}
    inputs |= plan({"W": W, "Wt": transposed(W)}, limits).run(work, f"{WORK}/data", inputs)
    turned = replace(matrix, shape=matrix.shape[::-1], cuts=matrix.cuts[::-1])
    U, V = (stored(name, shape, model.dtype) for name, shape in model.shapes(X).items())
    updated = model.alternate(data("W", matrix), data("Wt", turned), U, V)
    iteration = plan(dict(zip("UV", updated, strict=True)), limits)
    inputs |= plan(model.start(X), limits).run(work, stage(0, folder), inputs)
    for step in range(1, TRIAL_ITERATIONS + 1):
        inputs |= iteration.run(work, stage(step, folder), inputs)
        work.store.remove(stage(step - 1, folder))
    scoring = plan({"NDCG": validation.scores(X, U, V, model.seed)}, limits)
    *_, ndcg, rows = scoring.run(work, folder, inputs)["NDCG"].array(work.store)[0]
    return ndcg / max(rows, 1)
