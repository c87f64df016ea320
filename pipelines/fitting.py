"""The loop that takes any model from its newest checkpoint to where it was asked to go."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

from matrixops.errors import Refusal
from matrixops.runs.checkpoints import Checkpoints, finishing, stage
from matrixops.runs.state import State
from matrixops.storage.scratch import ScratchStore
from matrixops.store import FileStore
from pipelines.export import describe, export
from pipelines.model import Model, Setup
from tasks.engines.local import one_blas_thread
from tasks.engines.session import Session

CHECKPOINT_SECONDS = 2.0
CHECKPOINT_SHARE = 0.04  # of the time, at most: large factors are saved less often

Progress = Callable[[State, int], None]  # the state, and the step at which the fit stops at the latest


class Fitting(ExitStack):
    """With the fused plan on the local engine, steps stay in memory and are checkpointed on a timer.

    Otherwise each job is stored and each step checkpointed. A runner with no folder keeps no checkpoints.
    """

    def __init__(self, runner: Session, model: Model, setup: Setup) -> None:
        super().__init__()
        self.runner, self.model, self.setup = runner, model, setup
        self.checkpoints = Checkpoints(runner.store) if isinstance(runner.store, FileStore) else None
        self.scratch: ScratchStore | None = None
        self.work = runner

    def __enter__(self) -> Self:
        self.solver = self.model.prepare(self.runner, self.setup)
        self.enter_context(one_blas_thread())
        if self.setup.limits.fused and not self.runner.cluster:
            self.scratch = self.enter_context(ScratchStore(self.runner.memory * 3 // 8, self.runner.store))
            self.work = Session(self.scratch, self.runner.local, None, self.runner.costs)
        self.due = time.monotonic() + CHECKPOINT_SECONDS
        return self

    def advance(self, limit: int, progress: Progress = lambda state, limit: None) -> State:
        """The state at step `limit`, or at convergence. It is checkpointed."""
        state = self._resume(limit) or self.solver.start(self.work, stage(0))
        while state.step < limit and not self.solver.converged(state):
            progress(state, limit)
            if not self.scratch or time.monotonic() > self.due:
                self._save(state)
            state = self.solver.step(self.work, state, stage(state.step + 1))
            if self.scratch:
                self.scratch.keep_only(state.folders)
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
        self.runner.costs.update(costs)
        return state

    def _save(self, state: State) -> None:
        started = time.monotonic()
        if self.checkpoints:
            self.checkpoints.save(state, self.work.store, self.runner.costs)
        now = time.monotonic()
        self.due = now + max(CHECKPOINT_SECONDS, (now - started) / CHECKPOINT_SHARE)

    def finish(self, state: State) -> tuple[State, dict[str, Any]]:
        """The factors as users get them, in `self.work.store`, and their summary. A run folder gets both."""
        folder = finishing(state.step)
        finished = self.solver.finish(self.work, state, folder)
        summary = {
            "model": self.model.name,
            **describe(self.model, self.setup, self.solver.matrix),
            "iterations": state.step // self.solver.steps,
            "converged": self.solver.converged(state),
            "tol": self.setup.tol,
            **finished.notes,
            "history": list(finished.history),
            "costs": self.runner.costs,
        }
        if self.checkpoints:
            summary["newest_checkpoint"] = self.checkpoints.steps()[-1]
            export(self.checkpoints.store, self.work.store, finished, summary, self.model.memberships)
            self.checkpoints.prune(state.step + 1)  # the step that showed convergence leaves a stage too
        return replace(finished, notes={}), summary
