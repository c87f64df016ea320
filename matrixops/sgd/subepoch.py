"""A subepoch: one map-only job over the d patches of a stratum."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from matrixops import arrays
from matrixops.job import Context, Job, Runner, reference
from matrixops.kernels.vectors import lanes
from matrixops.sgd import kernels
from matrixops.sgd.blocking import RUN, Entries, read_patch
from matrixops.sgd.objective import SUMS, EpochSettings, Sums, chunks, gram, model_of, patch_error, penalty
from matrixops.sgd.problem import DataSet, Problem, rates_name
from matrixops.sgd.projections import constrain
from matrixops.storage.blocks import Block
from matrixops.storage.stores import Stored

Array = np.ndarray


class Position(NamedTuple):
    epoch: int  # both count from 0
    subepoch: int
    holding: bool  # the validation sample is measured, not fitted


def run_subepoch(
    runner: Runner,
    problem: Problem,
    factors: Mapping[str, Stored],
    kept: Collection[Stored],
    position: Position,
    settings: EpochSettings,
    folder: str,
) -> tuple[dict[str, Stored], Sums]:
    """The factors afterwards, and the sums met on the way. Blocks that are not `kept` may change in place."""
    visits = problem.visits(position.subepoch)
    active = [data for data, patch in zip(problem.data_sets, visits[0], strict=True) if patch]
    changed = problem.stored_names(dict.fromkeys(name for data in active for name in data.factors))
    arguments = {
        "problem": problem.json,
        "visits": visits,
        "position": position,
        "settings": settings,
        "sources": {name: (factors[name].name, factors[name] in kept) for name in changed},
    }
    inputs = problem.inputs | {factors[name].name: factors[name].folder for name in changed}
    label = f"a stratum of {' and '.join(data.name for data in active)}"
    mapper, peak = (
        reference(visit),
        (1 + any(data.zeros for data in active)) * problem.block_bytes + problem.file_bytes,
    )
    runner.run([Job("Subepoch", label, folder, mapper, problem.d, None, 0, inputs, arguments, peak)])
    sums = Sums.of([runner.store.read(folder, SUMS, worker) for worker in range(problem.d)])
    return {**factors, **{name: Stored(folder, name, problem.d) for name in changed}}, sums


def visit(context: Context, worker: int) -> None:
    problem = Problem.of(context)
    visits = zip(problem.data_sets, context.arguments["visits"][worker], strict=True)
    patches = [(data, patch) for data, patch in visits if patch]
    places = {name: block for data, patch in patches for name, block in zip(data.factors, patch, strict=True)}
    work = Work(context, places)
    with np.errstate(all="ignore"):  # the driver sees a divergence in the sums, and rolls it back
        for data, patch in patches:
            work.fit(data, read_patch(context, data, patch), worker)
        if work.position.subepoch == problem.subepochs - 1:
            for name in places:
                work.end_epoch(name)
    for name, block in places.items():
        for stored in problem.stored_names([name]):
            context.write(stored, block, work.blocks[stored])
    context.write(SUMS, worker, work.sums.block())


class Work:
    """One worker's blocks during a subepoch."""

    def __init__(self, context: Context, places: dict[str, int]) -> None:
        self.problem, self.sums = Problem.of(context), Sums()
        self.position, self.settings = (
            Position(*context.arguments["position"]),
            EpochSettings(*context.arguments["settings"]),
        )
        self.rates = {name: context.read(rates_name(name), block)["values"] for name, block in places.items()}
        self.blocks = {
            stored: _writable(context, stored, block)
            for name, block in places.items()
            for stored in self.problem.stored_names([name])
        }

    def fit(self, data: DataSet, entries: Entries, worker: int) -> None:
        fitted = entries.training if self.position.holding else len(entries.values)
        if data.zeros:
            self.sums.add_error(
                data, patch_error(data, entries.indices, entries.values, self.blocks)[0], fitted
            )
            for mode in sorted(range(data.order), key=lambda mode: mode == data.shared):
                self._descend_with_zeros(data, entries, mode)
        elif fitted:
            seed = [self.problem.seed, self.position.epoch, self.position.subepoch, worker]
            self._descend(data, entries, runs(fitted, seed))
            self.sums.entries += fitted if data is self.problem.main else 0
        if held := len(entries.values) - fitted:
            indices, values = entries.span(fitted, None)
            (loss, excess), wide = patch_error(data, indices, values, self.blocks), values.astype(np.float64)
            self.sums += Sums(
                held_error=loss,
                held_entries=held,
                held_excess=excess,
                held_total=wide.sum().item(),
                held_squares=(wide @ wide).item(),
            )

    def _descend(self, data: DataSet, entries: Entries, order: Array) -> None:
        problem, settings = self.problem, self.settings
        numbers = kernels.Numbers(
            2 * settings.step_size, data.mean, data.weight, settings.bias_l2, not problem.fixed_step
        )
        on_rows = (problem.factors[name].simplex == "rows" for name in data.factors)
        errors, moves = kernels.descend(
            entries.indices,
            entries.values,
            order,
            *model_of(data, self.blocks),
            tuple(self.rates[name] for name in data.factors),
            np.array([settings.l2[name] for name in data.factors], problem.dtype),
            np.array([problem.factors[name].centre for name in data.factors], problem.dtype),
            np.array(numbers, problem.dtype),
            sum(is_on << mode for mode, is_on in enumerate(on_rows)) or None,
            problem.nonnegative,
            lanes(problem.rank),
            arrays.copy(np.vstack([problem.components[name] for name in data.factors]))
            if problem.has_level
            else None,
            data.error_cap and np.dtype(problem.dtype).type(data.error_cap),
        )
        self.sums.add_error(data, errors, 0)
        self.sums.moves += moves / data.weight

    def _descend_with_zeros(self, data: DataSet, entries: Entries, mode: int) -> None:
        """One step of one factor on the whole patch, whose absent cells enter through Gram matrices."""
        name, factors = data.factors[mode], model_of(data, self.blocks)[0]
        factor, rates = factors[mode], self.rates[name]
        curvature = data.weight * math.prod(gram(other) for other in factors if other is not factor)
        if not np.isfinite(curvature).all():
            self.sums.moves = math.inf
            return
        pull = arrays.zeros(factor.shape, factor.dtype)
        kernels.add_pull(entries.indices, entries.values, factors, mode, pull, lanes(self.problem.rank))
        decays = self.settings.l2[name] * np.bincount(entries.indices[:, mode], minlength=len(factor))
        rates = 2 * self.settings.step_size * rates[:, kernels.RATE]
        # No step is longer than the sharpest direction allows.
        shares, multiples, centres = self.problem.components[name]
        sharpest = np.linalg.eigvalsh(curvature * np.sqrt(np.outer(shares, shares)))[-1]
        rates = rates / np.maximum(rates * (sharpest + decays), 1)
        scales = np.stack([rates, rates * decays], axis=1).astype(factor.dtype)
        curvature = np.asarray(curvature, factor.dtype)
        for rows, pulls, scale in zip(chunks(factor), chunks(pull), chunks(scales, factor), strict=True):
            change = scale[:, :1] * (data.weight * pulls - rows @ curvature) + scale[:, 1:] * multiples * (
                centres - rows
            )
            rows += change * shares
        constrain(self.problem, name, factor)

    def end_epoch(self, name: str) -> None:
        """L1 takes one proximal step, whatever a row's number of entries."""
        factor, rates = self.blocks[name]["values"], self.rates[name]
        if self.problem.l1 and not self.problem.factors[name].simplex:
            for rows, own in zip(chunks(factor), chunks(rates, factor), strict=True):
                threshold = self.settings.step_size * self.problem.l1 * own[:, kernels.RATE, None]
                threshold = threshold * self.problem.components[name][kernels.SHARE]
                rows -= np.clip(rows, -threshold, threshold)
        self.sums.penalty += penalty(self.problem, self.settings, name, self.blocks, rates)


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
