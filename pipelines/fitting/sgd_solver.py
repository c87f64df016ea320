"""Takes FlexiFaCT from one subepoch to the next."""

import logging
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np

from matrixops import arrays
from matrixops.errors import Failure
from matrixops.expressions import Axis, stored
from matrixops.job import Runner
from matrixops.matrix import Matrix
from matrixops.runs.checkpoints import Checkpoints, stage
from matrixops.runs.state import State
from matrixops.sgd.control import Control
from matrixops.sgd.factors import in_order, new_factors
from matrixops.sgd.objective import Sums, evaluate
from matrixops.sgd.problem import Problem, bias_name
from matrixops.sgd.projections import constrain, project_columns
from matrixops.sgd.spectral import spectral_components
from matrixops.sgd.strata import rows_of
from matrixops.sgd.subepoch import Position, run_subepoch
from matrixops.storage.stores import Store, Stored
from matrixops.store import FileStore
from pipelines.fitting.solver import Setup
from pipelines.fitting.starts import Wanted, earlier_summary, given_starts
from pipelines.models.flexifact import FlexiFaCTModel, FlexiFaCTSummary
from pipelines.summary import Modes, Summary

log = logging.getLogger("factorflow")

BEFORE = "_before"  # marks the copy of a factor from the start of the epoch, for a rollback
MAX_ROLLBACKS = 30  # in a row

Factors = dict[str, Stored]


@dataclass(frozen=True)
class Epoch:
    """An epoch as far as it has got."""

    number: int
    holding: bool
    before: Factors
    factors: Factors
    control: Control
    sums: Sums


@dataclass(frozen=True)
class FlexiFaCTSolver:
    model: FlexiFaCTModel
    matrix: Matrix
    problem: Problem
    modes: Modes
    setup: Setup

    @property
    def steps(self) -> int:
        return self.problem.subepochs

    def start(self, runner: Runner, folder: str) -> State:
        problem, model, sums = self.problem, self.model, None
        if model.is_given:
            factors = self._given(runner.store, f"{folder}/given")
        else:
            found, memory = None, self.setup.limits.memory
            if model.init == "spectral":
                found = spectral_components(runner, problem, memory, f"{folder}/spectral")
            factors = new_factors(runner, problem, found, f"{folder}/random")
        factors = project_columns(runner, problem, factors, f"{folder}/simplex")
        if model.is_given or model.simplex:  # such a start may be far worse than predicting nothing
            settings = Control.starting(problem, model.step, model.l2, None).settings(problem)
            sums = evaluate(runner, problem, factors, settings, f"{folder}/objective")[0]
        control = Control.starting(problem, model.step, model.l2, sums)
        if model.is_given and (earlier := cast(FlexiFaCTSummary, earlier_summary(model.init))).get(
            "converged"
        ):
            known = earlier.get("relative_noise", 0) * problem.scale
            control = replace(control, noise=max(control.noise, known), least_noise=known)
        return State(0, factors, self.modes, notes=_notes(control, Sums()))

    def _given(self, store: Store, folder: str) -> Factors:
        problem = self.problem
        shapes = {name: (factor.size, problem.rank) for name, factor in problem.factors.items()}
        offsets = {bias_name(name): (f.size, 1) for name, f in problem.factors.items() if f.biased}
        wanted = {
            name: stored(name, (Axis((0, rows)), width), problem.dtype)
            for name, (rows, width) in (shapes | offsets).items()
        }
        asked = Wanted(wanted, self.modes, False, False, optional=tuple(offsets))
        starts = given_starts(store, self.model.init, asked, self.setup.confirm)

        def values(name: str, rows: np.ndarray) -> np.ndarray:
            block = (
                arrays.copy(starts[name].rows(rows))
                if name in starts
                else np.zeros((len(rows), 1), problem.dtype)
            )
            if name in shapes:
                constrain(problem, name, block)
            return block

        return {
            name: Stored.cut(
                store,
                folder,
                name,
                partial(values, name),
                [rows_of(n, size, problem.d) for n in range(problem.d)],
            )
            for name, (size, _) in (shapes | offsets).items()
        }

    def step(self, runner: Runner, state: State, folder: str, holding: bool = True) -> State:
        number, subepoch = divmod(state.step, self.steps)
        before = {name: state.carried.get(name + BEFORE, factor) for name, factor in state.factors.items()}
        epoch = Epoch(number, holding, before, state.factors, _control(state), Sums(**state.notes["sums"]))
        epoch = self._advance(runner, epoch, subepoch, folder)
        state = replace(state, step=state.step + 1, factors=epoch.factors)
        if subepoch + 1 < self.steps:
            carried = {name + BEFORE: old for name, old in before.items() if old != epoch.factors[name]}
            return replace(state, carried=carried, notes=_notes(epoch.control, epoch.sums))
        notes = _notes(epoch.control.after(self.problem, epoch.sums), Sums())
        return replace(state, history=(*state.history, epoch.sums.objective), carried={}, notes=notes)

    def _advance(self, runner: Runner, epoch: Epoch, last: int, folder: str) -> Epoch:
        """Run subepoch `last`. If it diverges, run the epoch up to it again with a smaller step."""
        for attempt in range(MAX_ROLLBACKS):
            settings = epoch.control.settings(self.problem)
            for subepoch in range(0 if attempt else last, last + 1):
                position, kept = Position(epoch.number, subepoch, epoch.holding), epoch.before.values()
                name = f"{folder}/subepoch-{epoch.number + 1}-{subepoch + 1}" + (
                    f"-retry{attempt}" * bool(attempt)
                )
                factors, sums = run_subepoch(
                    runner, self.problem, epoch.factors, kept, position, settings, name
                )
                epoch = replace(epoch, factors=factors, sums=epoch.sums + sums)
                if epoch.control.has_diverged(epoch.sums):
                    break
            else:
                if last + 1 < self.steps:
                    return epoch
                return replace(
                    epoch, factors=project_columns(runner, self.problem, factors, f"{name}-simplex")
                )
            epoch = replace(epoch, factors=epoch.before, control=epoch.control.rolled_back(), sums=Sums())
            log.warning(
                "Epoch %d diverged. Running it again with step %.3g.",
                epoch.number + 1,
                epoch.control.step_size,
            )
        remedy = "Leave out --step and --loss, rescale the data, or use --dtype float64."
        raise Failure(f"FlexiFaCT diverges at any step. {remedy}")

    def converged(self, state: State) -> bool:
        return state.step % self.steps == 0 and _control(state).has_converged(self.problem, self.setup.tol)

    def settle(self, runner: Runner, state: State, folder: str) -> State:
        return state

    def finish(self, runner: Runner, state: State, folder: str) -> tuple[State, Summary]:
        problem, control = self.problem, _control(state)
        closing, settings = control.closing_step_sizes(problem), control.settings(problem)
        factors = self._close(runner, state, closing, folder).factors
        sums, sizes = evaluate(runner, problem, factors, settings, f"{folder}/objective")
        if not math.isfinite(sums.objective):
            raise Failure(f"FlexiFaCT reached {sums.objective}. Rescale the data, or use --dtype float64.")
        if problem.has_level:
            sizes[0] = math.inf  # a warm start and new rows look for the mean in the first component
        order = np.arange(problem.rank) if self.model.is_given else np.argsort(-sizes, kind="stable")
        summary: FlexiFaCTSummary = {
            "relative_error": math.sqrt((sums.error + sums.excess) / self.matrix.squares),
            "rmse": math.sqrt((sums.error + sums.excess) / sums.entries),
            # A given start may know the sample.
            "held_out": [] if self.model.is_given else control.held_rmse or control.held_out,
            "relative_noise": control.noise / problem.scale,
            "closing_epochs": len(closing),
            "rollbacks": control.rollbacks,
            "blocks": problem.d,
            "l2": settings.l2,
            "main_factors": problem.main.factors,
        }
        if summary["held_out"] and control.held_moments:
            (first, second), mean = control.held_moments, self.matrix.total / self.matrix.entries
            summary["held_out_baseline"] = math.sqrt(max(second - 2 * mean * first + mean**2, 0))
        if problem.has_level:
            summary["levels"] = {name: problem.factors[name].level for name in problem.main.factors}
        if problem.anchored:
            summary["level_l2"] = {name: l2 / problem.first_share(name) for name, l2 in settings.l2.items()}
        if caps := {data.name: data.error_cap for data in problem.data_sets if data.error_cap}:
            summary["error_caps"] = caps
        if self.model.biases:
            summary |= {"mean": problem.main.mean, "bias_l2": settings.bias_l2}
        for options, side in zip(self.model.sides, problem.data_sets[1:], strict=True):
            facts = {f"{options.name}_{key}": getattr(side, key) for key in ("factors", "weight", "zeros")}
            summary |= cast(FlexiFaCTSummary, facts)
        factors = in_order(runner, problem, factors, order.tolist(), f"{folder}/factors")
        return State(state.step, factors, self.modes, (*state.history[:-1], sums.objective)), summary

    def _close(self, runner: Runner, state: State, step_sizes: list[float], folder: str) -> State:
        """Epochs that fit the validation sample too. A longer fit skips them, so they are saved apart."""
        store, root, control = runner.store, f"{folder}/closing", _control(state)
        first, kept = state.step, state.folders
        saved = Checkpoints(store, root, kept=1) if isinstance(store, FileStore) else None
        state = (saved and saved.newest_whole()) or state
        for done in range(state.step - first, len(step_sizes) * self.steps):
            if done % self.steps == 0:
                notes = _notes(replace(control, step_size=step_sizes[done // self.steps]), Sums())
                state = replace(state, notes=notes)
            state = self.step(runner, state, stage(state.step + 1, root), holding=False)
            store.keep_only(kept | state.folders)
            if saved:
                saved.save(state, store, {})
        return state


def _control(state: State) -> Control:
    return Control.from_json(state.notes["control"])


def _notes(control: Control, sums: Sums) -> dict[str, dict[str, object]]:
    return {"control": vars(control), "sums": vars(sums)}
