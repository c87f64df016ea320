"""How the step and the penalties follow the errors from one epoch to the next, and when to stop.

A fit first explores at its full step, since components emerge one by one, with plateaus between them. Then it
cools: the step halves whenever its own noise is what holds the error up.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

from matrixops.sgd.objective import EpochSettings, Sums
from matrixops.sgd.problem import Problem, with_current_names

FIRST_STEP = 0.25  # step sizes, which each row's rate multiplies
CLOSING_STEP = 0.08
DISCOVERY = 0.02  # the relative fall of the error that makes exploring worth while
TENSOR_PLATEAU = 15  # epochs without one that end it
MATRIX_PLATEAU = 4
LARGE = 10**6  # entries, from which one epoch of a matrix is long enough to tell
COOLING = 0.5
GAIN = 0.005  # the step cools when an epoch's relative gain is below this times the step
COLD = 1 / 16  # of the first step; above it, noise may hide the progress that a smaller step would show
PATIENCE = 3
MAX_REACH = 0.24  # of the noise; without a cap, the rows with fewest entries would set everyone's penalty
NOISE_SHARE = 0.55  # of the smallest penalty that keeps every component from fitting pure noise
FULL_CAPACITY = 0.4  # parameters for each entry, from which that share applies in full
FIRST_SHARE, WARMING = 0.2, 60  # a tensor's penalty starts at this share, and adds a whole in so many epochs
CONTEXT_L2 = 5  # more for the modes centred on 1, which could otherwise memorize a row's few entries
BIAS_L2 = 25  # an offset's penalty, for an L2 weight of one standard deviation of the data
DIVERGED = 4  # times the squared error of the start, or of predicting nothing


@dataclass(frozen=True)
class Control:
    """Plain data, kept with each checkpoint."""

    step_size: float
    l2: float | None  # None follows the noise
    noise: float  # the estimated RMSE on unseen entries
    ceiling: float  # an epoch whose squared errors pass it has diverged
    least_noise: float = 0.0  # from an earlier run, which has fitted the entries that this one holds out
    exploring: bool = True
    rollbacks: int = 0
    # The root of each epoch's mean loss, which is its RMSE if no error is capped.
    fitted: list[float] = field(default_factory=list)
    held_out: list[float] = field(default_factory=list)
    held_rmse: list[float] = field(default_factory=list)  # only where errors are capped
    held_moments: tuple[float, float] | None = None  # the mean and the mean square of the held-out values

    @classmethod
    def starting(cls, problem: Problem, step: float | None, l2: float | None, given: Sums | None) -> Self:
        blank = sum(data.weight * data.squares for data in problem.data_sets)
        ceiling = DIVERGED * max(blank, given.error + given.side_error if given else 0)
        noise = _unseen(problem, math.sqrt(given.error / given.entries)) if given else math.inf
        return cls(step or FIRST_STEP, l2, min(noise, problem.scale), ceiling)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(**with_current_names(fields))

    def settings(self, problem: Problem) -> EpochSettings:
        if self.l2 is not None:
            return EpochSettings(
                self.step_size, dict.fromkeys(problem.factors, self.l2), BIAS_L2 * self.l2 / problem.scale
            )
        main, scale = problem.main, problem.scale
        free = [problem.factors[name] for name in main.factors if not problem.factors[name].centre]
        # Noise has components up to this strength, where each row is scaled by its count of entries.
        reach = min(sum(math.sqrt(factor.size / main.entries) for factor in free), MAX_REACH) * self.noise
        # With few parameters for its entries a fit cannot follow the noise, and shrinking only costs.
        strength = NOISE_SHARE * min(_capacity(problem) / FULL_CAPACITY, 1) * reach
        if self.exploring and len(free) > 2:  # a tensor's component never recovers from zero
            strength *= min(FIRST_SHARE + len(self.fitted) / WARMING, 1)
        l2 = 2 / len(free) * strength ** (2 - 2 / len(free))
        unit = (main.mean_square / problem.rank) ** (0.5 / len(free))
        by_factor = {name: l2 * (unit / factor.unit) ** 2 for name, factor in problem.factors.items()}
        for name in (name for name, factor in problem.factors.items() if factor.centre):
            by_factor[name] *= 1 + CONTEXT_L2 * _capacity(problem)
        return EpochSettings(self.step_size, by_factor, BIAS_L2 * strength / scale)

    def has_diverged(self, sums: Sums) -> bool:
        is_bounded = max(sums.error + sums.side_error, sums.moves) <= self.ceiling
        return not (is_bounded and all(map(math.isfinite, vars(sums).values())))

    def rolled_back(self) -> Self:
        return replace(self, step_size=self.step_size / 4, rollbacks=self.rollbacks + 1)

    def after(self, problem: Problem, sums: Sums) -> Self:
        """For the epoch that follows the one that met `sums`."""
        fitted = [*self.fitted, math.sqrt(sums.error / max(sums.entries, 1))]
        held_out, noise = self.held_out, _unseen(problem, fitted[-1])
        if sums.held_entries:
            noise = math.sqrt(sums.held_error / sums.held_entries)
            held_out, count = [*held_out, noise], sums.held_entries
            rmse = [math.sqrt((sums.held_error + sums.held_excess) / count)] * bool(problem.main.error_cap)
            moments = sums.held_total / count, sums.held_squares / count
            self = replace(self, held_rmse=self.held_rmse + rmse, held_moments=moments)
        watched, step = held_out or fitted, self.step_size
        exploring = self.exploring and _gained(watched, _plateau(problem), DISCOVERY)
        if not (problem.fixed_step or exploring) and not _gained(watched[-2:], 1, GAIN * step):
            step *= COOLING
        noise = min(max(noise, self.least_noise), problem.scale)
        return replace(
            self, step_size=step, noise=noise, exploring=exploring, fitted=fitted, held_out=held_out
        )

    def has_converged(self, problem: Problem, tol: float) -> bool:
        is_cold = not self.exploring and (problem.fixed_step or self.step_size <= FIRST_STEP * COLD)
        return (
            bool(tol)
            and is_cold
            and not _gained((self.held_out or self.fitted)[-PATIENCE - 1 :], PATIENCE, PATIENCE * tol)
        )

    def closing_step_sizes(self, problem: Problem) -> list[float]:
        """For the epochs that fit the validation sample too. They start warm enough to learn it."""
        if not self.held_out:
            return []
        count = min(math.ceil(len(self.held_out) / 3), 6)
        if problem.fixed_step:
            return [self.step_size] * count
        return [CLOSING_STEP / 4**self.rollbacks * COOLING**epoch for epoch in range(count)]


def _gained(errors: list[float], epochs: int, share: float) -> bool:
    """Whether the last few epochs beat the earlier ones by that share."""
    return len(errors) <= epochs or min(errors[-epochs:]) < (1 - share) * min(errors[:-epochs])


def _plateau(problem: Problem) -> int:
    if max(data.order for data in problem.data_sets) > 2:
        return TENSOR_PLATEAU
    return MATRIX_PLATEAU if problem.main.entries < LARGE else 1


def _capacity(problem: Problem) -> float:
    """Parameters for each entry."""
    return (
        problem.rank * sum(problem.factors[name].size for name in problem.main.factors) / problem.main.entries
    )


def _unseen(problem: Problem, fitted: float) -> float:
    """The error on fitted entries understates the noise by the share of them that parameters absorb."""
    return fitted / math.sqrt(1 - min(_capacity(problem), 0.5))
