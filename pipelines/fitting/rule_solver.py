"""Plans any rule, and takes it from one iteration to the next."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from matrixops.errors import Failure, Refusal
from matrixops.expressions import Expr, data, sqrt, stored
from matrixops.ingest import ids
from matrixops.job import Runner
from matrixops.loop import OBJECTIVE, plan_iteration
from matrixops.matrix import Matrix
from matrixops.planner import plan
from matrixops.runs.checkpoints import BLOCKS
from matrixops.runs.folder import DATA
from matrixops.runs.state import State
from matrixops.storage.stores import Store, Stored
from pipelines.fitting.solver import Setup
from pipelines.fitting.starts import Wanted, given_starts
from pipelines.models.base import Factors
from pipelines.models.rule import Rule
from pipelines.results.fitted import block_slices
from pipelines.summary import Modes, Summary

FIXED = f"{BLOCKS}/fixed"
ERROR = "error"


def _stored_factors(model: Rule, X: Expr) -> Factors:
    return {name: stored(name, shape, model.dtype) for name, shape in model.shapes(X).items()}


def _check_pairing(model: Rule, matrix: Matrix, store: Store) -> None:
    """A rule that takes only a square X pairs each row with a column, so their ids must be the same."""
    rows, columns, *_ = matrix.shape
    if rows != columns:
        return
    wider = data("X", replace(matrix, cuts=(matrix.cuts[0], (0, columns + 1), *matrix.cuts[2:])))
    try:
        model.update(wider, *_stored_factors(model, wider).values())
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
        self.limits = replace(setup.limits, fused=True)  # for all but the iteration itself
        self.X = data("X", matrix)
        self.factors = _stored_factors(model, self.X)
        _check_pairing(model, matrix, runner.store)
        self.iteration = plan_iteration(self.factors, self._update, self._objective, setup.limits)
        self.inputs = {"X": Stored(matrix.folder, "X", len(matrix.cuts[0]) - 1)}
        fixed = plan(self.iteration.fixed, self.limits)
        for name in set(runner.store.names(FIXED)) - {job.folder for job in fixed.jobs}:
            runner.store.remove(f"{FIXED}/{name}")  # another plan or another release left it
        self.inputs |= fixed.run(runner, FIXED, self.inputs)

    def _update(self, factors: Mapping[str, Expr]) -> Factors:
        result = self.model.update(self.X, *factors.values())
        updated = result if isinstance(result, tuple) else (result,)
        if [new.shape for new in updated] != [old.shape for old in factors.values()]:
            raise Refusal(
                f"{self.model.name}.update must return {list(factors.values())}, not {list(updated)}."
            )
        return dict(zip(factors, updated, strict=True))

    def _objective(self, factors: Mapping[str, Expr]) -> Expr:
        return self.model.objective(self.X, *factors.values())

    def _compute(
        self, runner: Runner, outputs: Mapping[str, Expr], folder: str, state: State | None = None
    ) -> dict[str, Stored]:
        inputs = self.inputs | (state.factors if state else {})
        return plan(outputs, self.limits, chores=True).run(runner, folder, inputs)

    def _modes(self, names: Iterable[str]) -> Modes:
        modes = self.model.modes(self.X)
        return {name: (f"{DATA}/matrix", mode) for name in names if (mode := modes[name]) is not None}

    def start(self, runner: Runner, folder: str) -> State:
        modes = self._modes(self.factors)
        if not self.model.is_given:
            return State(0, self._compute(runner, self.model.start(self.X), folder), modes)
        wanted = Wanted(
            self.factors, modes, self.model.needs_nonnegative_factors, self.model.is_multiplicative
        )
        given, is_new, place = {}, {}, f"{folder}/given"
        for name, start in given_starts(runner.store, self.model.init, wanted, self.setup.confirm).items():
            factor = self.factors[name]
            given[name] = Stored.cut(runner.store, place, name, start.rows, parts := block_slices(factor))
            if start.new_ids:
                is_new[name] = stored(mark := f"{name}_is_new", (factor.shape[0], 1), factor.dtype)
                given[mark] = Stored.cut(runner.store, place, mark, start.is_new, parts)
        factors = self.model.place_new_ids(self.X, self.factors, is_new) if is_new else self.factors
        return State(0, self._compute(runner, factors, folder, State(0, given, modes)), modes)

    def step(self, runner: Runner, state: State, folder: str) -> State:
        iteration = self.iteration
        if not iteration.lags:
            state = self.settle(runner, state, folder)
        carried = state.carried
        if carried.keys() != iteration.carried.keys():  # at the start, or after another plan's step
            carried = self._compute(runner, iteration.carried, folder, state)
        spent = () if iteration.lags else state.factors
        results = iteration.plan.run(runner, folder, self.inputs | state.factors | carried, spent)
        objective = self._number(runner, results[OBJECTIVE])

        if not iteration.lags:
            history = (*state.history, objective)
        else:
            history = (*state.history[: state.step - 1], objective) if state.step else ()
            if self.converged(known := replace(state, history=history)):
                return known
        factors = {name: results[name] for name in state.factors}
        return State(state.step + 1, factors, state.modes, history, {name: results[name] for name in carried})

    def _number(self, runner: Runner, scalar: Stored) -> float:
        value = next(scalar.pieces(runner.store)).item()
        if not math.isfinite(value):
            raise Failure(f"{self.model.name} reached {value}. Rescale the data, or use --dtype float64.")
        return value

    def converged(self, state: State) -> bool:
        recent = state.history[-self.model.patience - 1 :]
        if not self.tol or len(state.history) < state.step or len(recent) <= self.model.patience:
            return False
        return max(recent) - min(recent) <= self.tol * abs(recent[0])

    def settle(self, runner: Runner, state: State, folder: str) -> State:
        if len(state.history) == state.step:
            return state
        results = self._compute(runner, {OBJECTIVE: self._objective(self.factors)}, folder, state)
        return replace(state, history=(*state.history, self._number(runner, results[OBJECTIVE])))

    def finish(self, runner: Runner, state: State, folder: str) -> tuple[State, Summary]:
        factors = self.model.finish(self.X, *self.factors.values())
        # In float64 whatever the dtype: the expanded square cancels most of its digits.
        written = [factors[name].astype("float64") for name in self.factors]
        error = sqrt(self.model.error(self.X, *written) / self.matrix.squares)
        scales = self.model.scales(self.X, *self.factors.values())
        extras = {ERROR: error} | {f"{name}-scale": scale for name, scale in scales.items()}
        results = self._compute(runner, factors | extras, folder, state)
        summary: Summary = {"relative_error": self._number(runner, results.pop(ERROR))}
        if scales:
            summary["scales"] = {n: results.pop(f"{n}-scale").array(runner.store)[0].tolist() for n in scales}
        return State(state.step, results, self._modes(factors), state.history), summary
