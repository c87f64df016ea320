"""A model that is an update rule over matrix expressions, and the solver that runs any such rule."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from matrixops.algorithms.scaling import heaviest_first
from matrixops.errors import Failure, Refusal
from matrixops.expressions import Axis, Expr, Shape, data, lift, maximum, sqrt, stored, uniform
from matrixops.ingest import ids
from matrixops.job import Runner
from matrixops.loop import OBJECTIVE, plan_iteration
from matrixops.matrix import Matrix
from matrixops.planner import plan
from matrixops.runs.checkpoints import BLOCKS
from matrixops.runs.state import State
from matrixops.storage.stores import Store, Stored
from pipelines import given
from pipelines.model import DATA, Model, Setup, Solver
from pipelines.newcomers import fit_newcomers

FIXED = f"{BLOCKS}/fixed"
ERROR = "error"

Factors = dict[str, Expr]


@dataclass(frozen=True, kw_only=True)
class Rule(Model):
    """Subclasses name their factors and write `update` and `approximation`. The rest has defaults."""

    # What each factor has a row for: "rows" or "columns" of X, or "components". In the order of `update`.
    factors: ClassVar[dict[str, str]]
    derived: ClassVar[tuple[str, ...]] = ()  # factors that `finish` adds
    patience: ClassVar[int] = 1  # small changes in a row that mean convergence

    def update(self, X: Expr, *factors: Any, **named: Any) -> tuple[Expr, ...] | Expr:
        """The factors after one iteration."""
        raise NotImplementedError

    def approximation(self, X: Expr, *factors: Any, **named: Any) -> tuple[Expr, Expr]:
        """L and R such that X is about L R^T."""
        raise NotImplementedError

    def error(self, X: Expr, *factors: Any, **named: Any) -> Expr:
        """The squared Frobenius norm of the residual."""
        return squared_error(X, *self.approximation(X, *factors))

    def objective(self, X: Expr, *factors: Any, **named: Any) -> Expr:
        return self.error(X, *factors)

    @property
    def is_multiplicative(self) -> bool:
        """Such a rule never moves a zero, so a start must have none."""
        return True

    @property
    def needs_nonnegative_factors(self) -> bool:
        return self.needs.nonnegative or self.is_multiplicative

    def modes(self, X: Expr) -> dict[str, int | None]:
        """The mode of X that each factor has a row for."""
        return {
            name: {"rows": 0, "columns": 1, "components": None}[rows] for name, rows in self.factors.items()
        }

    def shapes(self, X: Expr) -> dict[str, Shape]:
        return {
            name: (self.rank if mode is None else Axis(description(X).cuts[mode]), self.rank)
            for name, mode in self.modes(X).items()
            if name not in self.derived
        }

    def start(self, X: Expr) -> Factors:
        """Random, at a scale that follows the data's."""
        shapes = self.shapes(X)
        scale = 2 * (typical(X) / self.rank) ** (1 / max(len(shapes), 2))
        return {
            name: scale * uniform(shapes[name], self.dtype, self.seed, i) for i, name in enumerate(shapes)
        }

    def welcome(self, X: Expr, factors: Factors, fresh: Factors) -> Factors:
        """A warm start with better rows for the newcomers, where the columns in `fresh` are 1."""
        return fit_newcomers(self, X, factors, fresh)

    def finish(self, X: Expr, *factors: Any, **named: Any) -> Factors:
        """The factors as users get them, and any further tall matrices to write beside them."""
        return dict(zip(self.shapes(X), factors, strict=True))

    def scales(self, X: Expr, *factors: Any, **named: Any) -> Factors:
        """For each factor whose scale the objective minds, the 1 x rank multipliers that undo finish()."""
        return {}

    def order(self, weights: Expr) -> Expr:
        """The permutation that puts the heaviest component first. A given start keeps its order."""
        return lift(np.eye(int(weights.shape[1]))) if self.is_given else heaviest_first(weights)

    def prepare(self, runner: Runner, setup: Setup) -> Solver:
        return RuleSolver(self, self.ingest(runner, setup), runner, setup)


def description(X: Expr) -> Matrix:
    assert X.matrix, "only the input has a description"
    return X.matrix


def typical(X: Expr) -> float:
    """The mean of X, or a magnitude like it where signs are mixed."""
    matrix = description(X)
    total = matrix.total if matrix.minimum >= 0 else math.sqrt(matrix.squares * matrix.entries)
    return total / math.prod(matrix.shape)


def squared_error(X: Expr, L: Expr, R: Expr) -> Expr:
    """||X - L R^T||^2, expanded so that nothing is dense. Rounding can take that form below zero."""
    return maximum(description(X).squares - 2 * ((X.T @ L) * R).sum() + ((L.T @ L) * (R.T @ R)).sum(), 0)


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

    def __init__(self, model: Rule, matrix: Matrix, runner: Runner, setup: Setup) -> None:
        self.model, self.matrix, self.tol = model, matrix, setup.tol
        self.limits = replace(setup.limits, fused=True)  # for all but the iteration itself
        self.X = data("X", matrix)
        self.factors = _stored_factors(model, self.X)
        _check_pairing(model, matrix, runner.store)
        self.iteration = plan_iteration(self.factors, self._update, self._objective, setup.limits)
        self.inputs = {"X": Stored(matrix.folder, "X", len(matrix.cuts[0]) - 1)}
        self.inputs |= plan(self.iteration.fixed, self.limits).run(runner, FIXED, self.inputs)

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

    def _modes(self, names: Iterable[str]) -> dict[str, tuple[str, int]]:
        modes = self.model.modes(self.X)
        return {name: (f"{DATA}/matrix", mode) for name in names if (mode := modes[name]) is not None}

    def start(self, runner: Runner, folder: str) -> State:
        modes = self._modes(self.factors)
        if self.model.is_given:
            nonnegative = self.model.needs_nonnegative_factors
            wanted = given.Wanted(self.factors, modes, nonnegative, self.model.is_multiplicative)
            found = given.factors(runner.store, self.model.init, wanted, f"{folder}/given")
            return State(0, self._welcome(runner, State(0, found, modes), folder), modes)
        return State(0, self._compute(runner, self.model.start(self.X), folder), modes)

    def _welcome(self, runner: Runner, found: State, folder: str) -> dict[str, Stored]:
        fresh = {
            name: stored(name + given.FRESH, (factor.shape[0], 1), factor.dtype)
            for name, factor in self.factors.items()
            if name + given.FRESH in found.factors
        }
        factors = self.model.welcome(self.X, self.factors, fresh) if fresh else self.factors
        return self._compute(runner, factors, folder, found)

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

    def finish(self, runner: Runner, state: State, folder: str) -> State:
        factors = self.model.finish(self.X, *self.factors.values())
        # In float64 whatever the dtype: the expanded square cancels most of its digits.
        written = [factors[name].astype("float64") for name in self.factors]
        error = sqrt(self.model.error(self.X, *written) / self.matrix.squares)
        scales = self.model.scales(self.X, *self.factors.values())
        extras = {ERROR: error} | {f"{name}-scale": scale for name, scale in scales.items()}
        results = self._compute(runner, factors | extras, folder, state)
        notes: dict[str, Any] = {"relative_error": self._number(runner, results.pop(ERROR))}
        if scales:
            notes["scales"] = {n: results.pop(f"{n}-scale").array(runner.store)[0].tolist() for n in scales}
        return State(state.step, results, self._modes(factors), state.history, notes=notes)
