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
from matrixops.runs.state import State
from matrixops.sgd.control import Control
from matrixops.sgd.factors import in_order, random_start
from matrixops.sgd.objective import Sums, evaluate
from matrixops.sgd.problem import Problem, bias_name
from matrixops.sgd.projections import constrain, project_columns
from matrixops.sgd.strata import rows_of
from matrixops.sgd.subepoch import Moment, run_subepoch
from matrixops.storage import blocks
from matrixops.storage.stores import Store, Stored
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
            factors = random_start(runner, problem, f"{folder}/random")
        factors = project_columns(runner, problem, factors, f"{folder}/simplex")
        if model.is_given or model.simplex:  # such a start may be far worse than predicting nothing
            weights = Control.starting(problem, model.step, model.l2, None).weights(problem)
            sums = evaluate(runner, problem, factors, weights, f"{folder}/objective")[0]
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
            weights = epoch.control.weights(self.problem)
            for subepoch in range(0 if attempt else last, last + 1):
                moment, kept = Moment(epoch.number, subepoch, epoch.holding), epoch.before.values()
                name = f"{folder}/subepoch-{epoch.number + 1}-{subepoch + 1}" + (
                    f"-retry{attempt}" * bool(attempt)
                )
                factors, sums = run_subepoch(runner, self.problem, epoch.factors, kept, moment, weights, name)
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
                "Epoch %d diverged. Running it again with step %.3g.", epoch.number + 1, epoch.control.step
            )
        raise Failure("FlexiFaCT diverges at any step. Rescale the data, or use --dtype float64.")

    def converged(self, state: State) -> bool:
        return state.step % self.steps == 0 and _control(state).has_converged(self.problem, self.setup.tol)

    def settle(self, runner: Runner, state: State, folder: str) -> State:
        return state

    def finish(self, runner: Runner, state: State, folder: str) -> tuple[State, Summary]:
        problem, control = self.problem, _control(state)
        closing, weights = control.closing_steps(problem), control.weights(problem)
        factors = self._close(runner, state, closing, folder).factors
        sums, sizes = evaluate(runner, problem, factors, weights, f"{folder}/objective")
        if not math.isfinite(sums.objective):
            raise Failure(f"FlexiFaCT reached {sums.objective}. Rescale the data, or use --dtype float64.")
        order = np.arange(problem.rank) if self.model.is_given else np.argsort(-sizes, kind="stable")
        summary: FlexiFaCTSummary = {
            "relative_error": math.sqrt(sums.error / self.matrix.squares),
            "rmse": math.sqrt(sums.error / sums.entries),
            "held_out": [] if self.model.is_given else control.held_out,  # such a start may know the sample
            "relative_noise": control.noise / problem.scale,
            "closing_epochs": len(closing),
            "rollbacks": control.rollbacks,
            "blocks": problem.d,
            "l2": weights.l2,
            "main_factors": problem.main.factors,
        }
        if self.model.biases:
            summary |= {"mean": problem.main.mean, "bias_l2": weights.bias_l2}
        for side in problem.parts[1:]:
            summary |= {
                "coupled_factors": side.factors,
                "coupled_weight": side.weight,
                "coupled_zeros": side.zeros,
            }
        factors = in_order(runner, problem, factors, order.tolist(), f"{folder}/factors")
        return State(state.step, factors, self.modes, (*state.history[:-1], sums.objective)), summary

    def _close(self, runner: Runner, state: State, steps: list[float], folder: str) -> State:
        """Epochs that fit the validation sample too. A longer fit skips them, so they are saved apart."""
        store, control = runner.store, _control(state)
        saved = [f"{folder}/{done}/state" for done in range(len(steps) * self.steps + 1)]
        first = 0
        for done in (done for done, name in enumerate(saved) if store.has(name)):
            found = State.from_json(blocks.to_json(store.read(saved[done], "state")))
            if all(map(store.has, found.folders)):
                first, state = done, found
            else:  # a repair removed some of its blocks
                store.remove(saved[done])
        for done in range(first, len(saved) - 1):
            if done % self.steps == 0:
                state = replace(state, notes=_notes(replace(control, step=steps[done // self.steps]), Sums()))
            earlier = [saved[done], *state.folders]
            state = self.step(runner, state, f"{folder}/{done + 1}", holding=False)
            with store.publish(saved[done + 1]) as write:
                write("state", 0, blocks.from_json(state.to_json()))
            for name in earlier:
                if name.startswith(f"{folder}/") and name not in state.folders:
                    store.remove(name)
        return state


def _control(state: State) -> Control:
    return Control(**state.notes["control"])


def _notes(control: Control, sums: Sums) -> dict[str, dict[str, object]]:
    return {"control": vars(control), "sums": vars(sums)}
