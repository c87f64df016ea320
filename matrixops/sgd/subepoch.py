"""A subepoch: one map-only job over the d cells of a stratum."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from matrixops import arrays
from matrixops.job import Context, Job, Runner, reference
from matrixops.kernels.vectors import lanes
from matrixops.sgd import kernels
from matrixops.sgd.blocking import RUN, Entries, read_cell
from matrixops.sgd.objective import SUMS, Sums, Weights, cell_error, chunks, gram, model_of, penalty
from matrixops.sgd.problem import Part, Problem, pace_name
from matrixops.sgd.projections import constrain
from matrixops.storage.blocks import Block
from matrixops.storage.stores import Stored

Array = np.ndarray


class Moment(NamedTuple):
    epoch: int  # both count from 0
    subepoch: int
    holding: bool  # the validation sample is measured, not fitted


def run_subepoch(
    runner: Runner,
    problem: Problem,
    factors: Mapping[str, Stored],
    kept: Collection[Stored],
    moment: Moment,
    weights: Weights,
    folder: str,
) -> tuple[dict[str, Stored], Sums]:
    """The factors afterwards, and the sums met on the way. Blocks that are not `kept` may change in place."""
    visits = problem.visits(moment.subepoch)
    active = [part for part, cell in zip(problem.parts, visits[0], strict=True) if cell]
    changed = problem.stored_names(dict.fromkeys(name for part in active for name in part.factors))
    arguments = {
        "problem": problem.json,
        "visits": visits,
        "moment": moment,
        "weights": weights,
        "sources": {name: (factors[name].name, factors[name] in kept) for name in changed},
    }
    inputs = problem.inputs | {factors[name].name: factors[name].folder for name in changed}
    label = f"a stratum of {' and '.join(part.name for part in active)}"
    mapper, peak = reference(visit), problem.block_bytes
    runner.run([Job("Subepoch", label, folder, mapper, problem.d, None, 0, inputs, arguments, peak)])
    sums = Sums.of([runner.store.read(folder, SUMS, worker) for worker in range(problem.d)])
    return {**factors, **{name: Stored(folder, name, problem.d) for name in changed}}, sums


def visit(context: Context, worker: int) -> None:
    problem = Problem.of(context)
    visits = zip(problem.parts, context.arguments["visits"][worker], strict=True)
    cells = [(part, cell) for part, cell in visits if cell]
    places = {name: block for part, cell in cells for name, block in zip(part.factors, cell, strict=True)}
    work = Work(context, places)
    with np.errstate(all="ignore"):  # the driver sees a divergence in the sums, and rolls it back
        for part, cell in cells:
            work.fit(part, read_cell(context, part, cell), worker)
        if work.moment.subepoch == problem.subepochs - 1:
            for name in places:
                work.close(name)
    for name, block in places.items():
        for stored in problem.stored_names([name]):
            context.write(stored, block, work.blocks[stored])
    context.write(SUMS, worker, work.sums.block())


class Work:
    """One worker's blocks during a subepoch."""

    def __init__(self, context: Context, places: dict[str, int]) -> None:
        self.problem, self.sums = Problem.of(context), Sums()
        self.moment, self.weights = (
            Moment(*context.arguments["moment"]),
            Weights(*context.arguments["weights"]),
        )
        self.paces = {name: context.read(pace_name(name), block)["values"] for name, block in places.items()}
        self.blocks = {
            stored: _writable(context, stored, block)
            for name, block in places.items()
            for stored in self.problem.stored_names([name])
        }

    def fit(self, part: Part, entries: Entries, worker: int) -> None:
        fitted = entries.training if self.moment.holding else len(entries.values)
        if part.zeros:
            self.sums.add_error(part, cell_error(part, entries.indices, entries.values, self.blocks), fitted)
            for mode in sorted(range(part.order), key=lambda mode: mode == part.shared):
                self._descend_with_zeros(part, entries, mode)
        elif fitted:
            seed = [self.problem.seed, self.moment.epoch, self.moment.subepoch, worker]
            self._descend(part, entries, runs(fitted, seed))
            self.sums.entries += fitted if part is self.problem.main else 0
        if held := len(entries.values) - fitted:
            self.sums.held_error += cell_error(part, *entries.span(fitted, None), self.blocks)
            self.sums.held_entries += held

    def _descend(self, part: Part, entries: Entries, order: Array) -> None:
        problem, weights = self.problem, self.weights
        numbers = kernels.Numbers(
            2 * weights.step, part.mean, part.weight, weights.bias_l2, not problem.fixed_step
        )
        on_rows = (problem.factors[name].simplex == "rows" for name in part.factors)
        errors, moves = kernels.descend(
            entries.indices,
            entries.values,
            order,
            *model_of(part, self.blocks),
            tuple(self.paces[name] for name in part.factors),
            np.array([weights.l2[name] for name in part.factors], problem.dtype),
            np.array([problem.factors[name].centre for name in part.factors], problem.dtype),
            np.array(numbers, problem.dtype),
            sum(is_on << mode for mode, is_on in enumerate(on_rows)) or None,
            problem.nonnegative,
            lanes(problem.rank),
        )
        self.sums.add_error(part, errors, 0)
        self.sums.moves += moves / part.weight

    def _descend_with_zeros(self, part: Part, entries: Entries, mode: int) -> None:
        """One step of one factor on the whole cell, whose absent entries enter through Gram matrices."""
        name, factors = part.factors[mode], model_of(part, self.blocks)[0]
        factor, paces = factors[mode], self.paces[name]
        curvature = part.weight * math.prod(gram(other) for other in factors if other is not factor)
        if not np.isfinite(curvature).all():
            self.sums.moves = math.inf
            return
        pull = arrays.zeros(factor.shape, factor.dtype)
        kernels.add_pull(entries.indices, entries.values, factors, mode, pull, lanes(self.problem.rank))
        decays = self.weights.l2[name] * np.bincount(entries.indices[:, mode], minlength=len(factor))
        rates = 2 * self.weights.step * paces[:, kernels.PACE]
        # No step is longer than the sharpest direction allows.
        rates = rates / np.maximum(rates * (np.linalg.eigvalsh(curvature)[-1] + decays), 1)
        scales = np.stack([rates, rates * decays], axis=1).astype(factor.dtype)
        curvature, centre = np.asarray(curvature, factor.dtype), self.problem.factors[name].centre
        for rows, pulls, scale in zip(chunks(factor), chunks(pull), chunks(scales, factor), strict=True):
            rows += scale[:, :1] * (part.weight * pulls - rows @ curvature) + scale[:, 1:] * (centre - rows)
        constrain(self.problem, name, factor)

    def close(self, name: str) -> None:
        """At the end of the epoch. L1 takes one proximal step, whatever a row's number of entries."""
        factor, paces = self.blocks[name]["values"], self.paces[name]
        if self.problem.l1 and not self.problem.factors[name].simplex:
            for rows, pace in zip(chunks(factor), chunks(paces, factor), strict=True):
                threshold = self.weights.step * self.problem.l1 * pace[:, kernels.PACE, None]
                rows -= np.clip(rows, -threshold, threshold)
        self.sums.penalty += penalty(self.problem, self.weights, name, self.blocks, paces)


def runs(entries: int, seed: list[int]) -> Array:
    """Where each run of entries starts and stops, in this subepoch's order."""
    count = -(-entries // RUN)
    starts = RUN * (np.random.default_rng(seed).permutation(count) if count > 1 else np.arange(count))
    return np.stack([starts, np.minimum(starts + RUN, entries)], axis=1)


def _writable(context: Context, name: str, index: int) -> Block:
    source, is_kept = context.arguments["sources"][name]  # a checkpoint renames the copy for a rollback
    if not is_kept:
        return context.take(source, index)
    return {key: arrays.copy(array) for key, array in context.read(source, index).items()}
