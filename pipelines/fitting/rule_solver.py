"""Plans any rule, and takes it from one iteration to the next.

A float32 fit turns to float64 for good once its objective is small beside X, since the objective and the
updates are then differences of nearly equal sums. X and the finished factors stay in float32.
"""

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import cast

import numpy as np

from matrixops.errors import Failure, Refusal
from matrixops.expressions import Expr, data, sqrt, stored
from matrixops.ingest import ids
from matrixops.ingest.weighting import whole_of
from matrixops.job import Runner
from matrixops.loop import OBJECTIVE, plan_loop
from matrixops.matrix import Matrix
from matrixops.planner import plan
from matrixops.runs.checkpoints import BLOCKS
from matrixops.runs.folder import DATA
from matrixops.runs.state import State
from matrixops.storage.stores import Store, Stored
from pipelines.fitting.solver import Setup
from pipelines.fitting.starts import Wanted, given_starts
from pipelines.models.base import Factors
from pipelines.models.rule import Rule, without_zeros
from pipelines.results.fitted import block_slices
from pipelines.summary import SCORES, Modes, Summary

FIXED = f"{BLOCKS}/fixed"
ERROR = "error"
FLOAT32_FLOOR = 0.01  # of the objective's scale: a relative error of 0.1
ROUNDING = 1e-15  # of the objective's scale: float64 cannot tell a smaller change from none

log = logging.getLogger("factorflow")


def _stored_factors(model: Rule, X: Expr, dtype: str) -> Factors:
    return {name: stored(name, shape, dtype) for name, shape in model.iterated(X).items()}


def _stored_kept(model: Rule, X: Expr, factors: Factors) -> Factors:
    return {name: stored(name, each.shape, each.dtype) for name, each in model.kept(X, factors).items()}


def _cast(factors: Mapping[str, Expr], dtype: str) -> Factors:
    """Small matrices are always float64."""
    return {name: factor if factor.is_small else factor.astype(dtype) for name, factor in factors.items()}


def _number(runner: Runner, scalar: Stored) -> float:
    return next(scalar.pieces(runner.store)).item()


def _check_pairing(model: Rule, matrix: Matrix, store: Store) -> None:
    """A rule that takes only a square X pairs each row with a column, so their ids must be the same."""
    rows, columns, *_ = matrix.shape
    if rows != columns:
        return
    wider = data("X", replace(matrix, cuts=(matrix.cuts[0], (0, columns + 1), *matrix.cuts[2:])))
    try:
        factors = _stored_factors(model, wider, model.dtype)
        model.step(wider, factors, _stored_kept(model, wider, factors))
    except Refusal:
        if not np.array_equal(ids(store, matrix, 0), ids(store, matrix, 1)):
            raise Refusal(
                f"{model.name} pairs each row of --data with a column, but their ids differ. "
                "Give every id on both sides, as by listing each edge in both directions."
            ) from None


class RuleSolver:
    steps = 1

    def __init__(self, model: Rule, runner: Runner, setup: Setup) -> None:
        self.model, self.setup, self.tol = model, setup, setup.tol
        self.matrix = matrix = setup.ingest(runner, model)
        limits = replace(setup.limits, memory=setup.limits.memory // model.copies)
        self.limits = replace(limits, fused=True)  # for all but the iteration itself
        self.X = data("X", matrix)
        self.scale = model.objective_scale(self.X)
        self.factors = {dtype: _stored_factors(model, self.X, dtype) for dtype in (model.dtype, "float64")}
        _check_pairing(model, matrix, runner.store)
        self.kept = {dtype: _stored_kept(model, self.X, factors) for dtype, factors in self.factors.items()}
        self.loops = {
            dtype: plan_loop(factors | self.kept[dtype], self._update, self._objective, limits)
            for dtype, factors in self.factors.items()
        }
        self.inputs = {"X": Stored(matrix.folder, "X", len(matrix.cuts[0]) - 1)}
        fixed = plan(self.loops[model.dtype].fixed | self.loops["float64"].fixed, self.limits)
        for name in set(runner.store.names(FIXED)) - {job.folder for job in fixed.jobs}:
            runner.store.remove(f"{FIXED}/{name}")  # another plan or another release left it
        self.inputs |= fixed.run(runner, FIXED, self.inputs)

    def _update(self, values: Mapping[str, Expr]) -> Factors:
        factors, kept = (
            {name: values[name] for name in each["float64"]} for each in (self.factors, self.kept)
        )
        factors, kept = self.model.step(self.X, factors, kept)
        return factors | kept

    def _objective(self, values: Mapping[str, Expr]) -> Expr:
        return self.model.objective(self.X, *(values[name] for name in self.factors["float64"]))

    def _compute(
        self, runner: Runner, outputs: Mapping[str, Expr], folder: str, state: State | None = None
    ) -> dict[str, Stored]:
        inputs = self.inputs | (state.factors | state.carried if state else {})
        return plan(outputs, self.limits, use_driver=True).run(runner, folder, inputs)

    def _modes(self, names: Iterable[str]) -> Modes:
        modes = self.model.modes(self.X)
        return {name: (f"{DATA}/matrix", mode) for name in names if (mode := modes[name]) is not None}

    def _dtype(self, state: State) -> str:
        return state.notes.get("dtype", self.model.dtype)

    def start(self, runner: Runner, folder: str) -> State:
        model, factors = self.model, self.factors[self.model.dtype]
        modes = self._modes(factors)
        if not model.is_given:
            return State(0, self._compute(runner, _cast(model.start(self.X), model.dtype), folder), modes)
        wanted = Wanted(factors, modes, model.needs_nonnegative_factors, model.is_multiplicative)
        given, is_new, place = {}, {}, f"{folder}/given"
        for name, start in given_starts(runner.store, model.init, wanted, self.setup.confirm).items():
            factor = factors[name]
            given[name] = Stored.cut(runner.store, place, name, start.rows, parts := block_slices(factor))
            if start.new_ids:
                is_new[name] = stored(mark := f"{name}_is_new", (factor.shape[0], 1), factor.dtype)
                given[mark] = Stored.cut(runner.store, place, mark, start.is_new, parts)
        placed = model.place_new_ids(self.X, factors, is_new) if is_new else factors
        state = State(0, self._compute(runner, placed, folder, State(0, given, modes)), modes)
        if model.is_multiplicative and self._evaluate(runner, state, folder) == math.inf:
            log.warning("The zeros of --init make the objective infinite, so they start as small values.")
            raised = {name: without_zeros(factor, model.seed) for name, factor in factors.items()}
            return replace(state, factors=self._compute(runner, raised, folder, state))
        return state

    def step(self, runner: Runner, state: State, folder: str) -> State:
        if not state.step:
            first = self.model.kept(self.X, self.factors[self.model.dtype])
            state = replace(state, carried=self._compute(runner, first, folder, state))
        if self._needs_float64(runner, state, folder):
            wide = _cast(self.factors["float32"] | self.kept["float32"], "float64")
            widened = self._compute(runner, wide, folder, state)
            factors, kept = (
                {name: widened[name] for name in each} for each in (state.factors, self.kept["float32"])
            )
            state = replace(state, factors=factors, carried=kept, notes={"dtype": "float64"})
        loop = self.loops[self._dtype(state)]
        if not loop.lags:
            state = self.settle(runner, state, folder)
        kept, carried = {name: state.carried[name] for name in self.kept["float64"]}, state.carried
        if carried.keys() - kept != loop.carried.keys():  # at the start, or after another plan's iteration
            carried = kept | self._compute(runner, loop.carried, folder, state)
        spent = () if loop.lags else state.factors | kept
        results = loop.plan.run(runner, folder, self.inputs | state.factors | carried, spent)
        objective = self._finite(_number(runner, results[OBJECTIVE]))

        if not loop.lags:
            history = (*state.history, objective)
        else:
            history = (*state.history[: state.step - 1], objective) if state.step else ()
            if self.converged(known := replace(state, history=history)):
                return known
        factors, carried = ({name: results[name] for name in names} for names in (state.factors, carried))
        return replace(state, step=state.step + 1, factors=factors, history=history, carried=carried)

    def _needs_float64(self, runner: Runner, state: State, folder: str) -> bool:
        if self._dtype(state) == "float64":
            return False
        if not state.step and self.model.init != "random":  # a random start is far from X
            return self._evaluate(runner, state, folder) < FLOAT32_FLOOR * self.scale
        # A resumed run may know one objective more, and must turn at the same iteration.
        known = state.history[: state.step - self.loops["float32"].lags]
        return bool(known) and abs(known[-1]) < FLOAT32_FLOOR * self.scale

    def _evaluate(self, runner: Runner, state: State, folder: str) -> float:
        objective = self._objective(self.factors[self._dtype(state)])
        return _number(runner, self._compute(runner, {OBJECTIVE: objective}, folder, state)[OBJECTIVE])

    def _finite(self, value: float) -> float:
        if not math.isfinite(value):
            raise Failure(f"{self.model.name} reached {value}. Rescale the data, or use --dtype float64.")
        return value

    def converged(self, state: State) -> bool:
        if not self.tol or len(state.history) < max(state.step, 1):
            return False
        small = self.tol * abs(state.history[-1]) + ROUNDING * self.scale
        return self.model.has_converged(state.history, small)

    def settle(self, runner: Runner, state: State, folder: str) -> State:
        if len(state.history) == state.step:
            return state
        return replace(state, history=(*state.history, self._finite(self._evaluate(runner, state, folder))))

    def finish(self, runner: Runner, state: State, folder: str) -> tuple[State, Summary]:
        model, X, fitted = self.model, self.X, self.factors[self._dtype(state)].values()
        factors = _cast(model.finish(X, *fitted), model.dtype)
        # In float64 whatever the dtype: the expanded square cancels most of its digits.
        written = [factors[name].astype("float64") for name in model.shapes(X)]
        error = sqrt(model.error(X, *written) / self.matrix.squares)
        scales, figures = model.scales(X, *fitted), model.figures(X, *fitted)
        extras = {ERROR: error} | figures | {f"{name}-scale": scale for name, scale in scales.items()}
        results = self._compute(runner, factors | extras, folder, state)

        def row(name: str) -> list[float]:
            return results.pop(name).array(runner.store)[0].tolist()

        summary = cast(Summary, {name: row(name) for name in figures})
        summary["relative_error"] = self._finite(row(ERROR)[0])
        if scales:
            summary["scales"] = {name: row(f"{name}-scale") for name in scales}
        finished = State(state.step, results, self._modes(factors), state.history)
        return self._with_scores(runner, finished, factors, folder), summary

    def _with_scores(self, runner: Runner, state: State, factors: Factors, folder: str) -> State:
        """The model's scores for every column, if it has any, also for those that it was not fitted to."""
        whole = whole_of(runner.store, self.matrix)
        matrix, place = (whole, f"{DATA}/whole/matrix") if whole else (self.matrix, f"{DATA}/matrix")
        finished = {name: stored(name, factor.shape, factor.dtype) for name, factor in factors.items()}
        if (scores := self.model.score_columns(data("whole", matrix), finished)) is None:
            return state
        given = replace(state, carried={"whole": Stored(matrix.folder, "X", len(matrix.cuts[0]) - 1)})
        found = self._compute(runner, {SCORES: scores.astype(self.model.dtype)}, folder, given)
        first, *others = state.factors  # the last factor of a mode gives its top names
        ordered = {first: state.factors[first]} | found | {name: state.factors[name] for name in others}
        return replace(state, factors=ordered, modes=state.modes | {SCORES: (place, 1)})
