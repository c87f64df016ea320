"""The loop that takes any model from its newest checkpoint to where it was asked to go."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

from matrixops.errors import Refusal
from matrixops.runs.checkpoints import Checkpoints, finishing, stage
from matrixops.runs.state import State
from pipelines.fitting import sgd_setup
from pipelines.fitting.implicit_solver import ImplicitSolver
from pipelines.fitting.rule_solver import RuleSolver
from pipelines.fitting.solver import Setup, Solver
from pipelines.models.base import Model
from pipelines.models.flexifact import FlexiFaCTModel
from pipelines.models.implicit import ImplicitALSModel
from pipelines.models.options import each_of
from pipelines.models.rule import Rule
from pipelines.summary import Summary
from tasks.engines.session import Session

CHECKPOINT_SECONDS = 2.0
CHECKPOINT_SHARE = 0.04  # of the time, at most: large factors are saved less often
MARGIN = 0.999  # of the mean's error; a smaller gain is no gain
EXACT = 1e-6  # a relative error that is only rounding, as on constant data

Progress = Callable[[State, int], None]  # the state, and the step at which the fit stops at the latest


def solver_for(model: Model, session: Session, setup: Setup) -> Solver:
    """Ingests, and computes whatever else the whole run shares."""
    if isinstance(model, FlexiFaCTModel):
        return sgd_setup.prepare(model, session, setup)
    if isinstance(model, ImplicitALSModel):
        return ImplicitSolver(model, session, setup)
    assert isinstance(model, Rule)
    return RuleSolver(model, session, setup)


class Fitting(ExitStack):
    """The fused plan leaves its steps in the engine's memory, if that has any, and saves them on a timer."""

    def __init__(
        self, session: Session, model: Model, setup: Setup, checkpoints: Checkpoints | None = None
    ) -> None:
        super().__init__()
        self.session, self.model, self.setup, self.checkpoints = session, model, setup, checkpoints

    def __enter__(self) -> Self:
        self.solver = solver_for(self.model, self.session, self.setup)
        self.work = self.enter_context(self.session.resident()) if self.setup.limits.fused else self.session
        self.due = time.monotonic() + CHECKPOINT_SECONDS
        return self

    def advance(self, limit: int, progress: Progress = lambda state, limit: None) -> State:
        """The state at step `limit`, or at convergence. It is checkpointed."""
        state = self._resume(limit) or self.solver.start(self.work, stage(0))
        while state.step < limit and not self.solver.converged(state):
            progress(state, limit)
            if time.monotonic() > self.due or not any(map(self.work.store.holds, state.folders)):
                self._save(state)  # which copies nothing if the blocks are in the run folder already
            state = self.solver.step(self.work, state, stage(state.step + 1))
            self.work.store.keep_only(state.folders)
        state = self.solver.settle(self.work, state, f"{stage(state.step)}/closing")
        self._save(state)
        progress(state, state.step)
        return state

    def _resume(self, limit: int) -> State | None:
        if not self.checkpoints or not (steps := self.checkpoints.steps()):
            return None
        if steps[-1] > limit and limit not in steps:
            unit = "iteration" if self.solver.steps == 1 else "subepoch"
            raise Refusal(
                f"This run is past {unit} {limit}, which is no longer kept. "
                f"Ask for {unit} {' or '.join(map(str, steps))} or a later one, or choose another --out."
            )
        state, costs = self.checkpoints.read(min(steps[-1], limit))
        self.session.costs.update(costs)
        return state

    def _save(self, state: State) -> None:
        started = time.monotonic()
        if self.checkpoints:
            self.checkpoints.save(state, self.work.store, self.session.costs)
        now = time.monotonic()
        self.due = now + max(CHECKPOINT_SECONDS, (now - started) / CHECKPOINT_SHARE)

    def finish(self, state: State) -> tuple[State, Summary]:
        """The factors as users get them, in `self.work.store`, and their summary."""
        model, matrix = self.model, self.solver.matrix
        finished, errors = self.solver.finish(self.work, state, finishing(state.step))
        cells = math.prod(matrix.shape) if model.named_needs.absent == "zero" else matrix.entries
        spread = math.sqrt(max(matrix.squares - matrix.total**2 / cells, 0))  # the norm of X less its mean
        baseline = spread / math.sqrt(matrix.squares)
        if "held_out_baseline" in errors:
            is_better = errors["held_out"][-1] < MARGIN * errors["held_out_baseline"]
        else:
            is_better = errors["relative_error"] < max(MARGIN * baseline, EXACT)
        return finished, {
            "model": model.name,
            "data": _plain(self.setup.source),
            "shape": list(matrix.shape),
            "entries": matrix.entries,
            "settings": {name: _plain(v) for name, v in (vars(model) | vars(self.setup.reading)).items()},
            "iterations": state.step // self.solver.steps,
            "converged": self.solver.converged(state),
            "tol": self.setup.tol,
            "baseline_error": baseline,
            "beats_baseline": is_better,
            **errors,
            "history": list(finished.history),
            "costs": self.session.costs,
            "modes": finished.modes,
        }


def _plain(value: Any) -> Any:
    if len(several := each_of(value)) > 1:
        return list(map(_plain, several))
    return value if isinstance(value, str | int | float | None) else "data in memory"
