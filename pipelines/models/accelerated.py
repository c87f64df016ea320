"""A rule whose every iteration starts a little beyond where the last one ended."""

from dataclasses import dataclass

from matrixops.algorithms.momentum import damping_of, extrapolated, first_pace, next_pace
from matrixops.expressions import Expr
from pipelines.models.base import Factors
from pipelines.models.options import option
from pipelines.models.rule import Rule

PACE = "pace"
PLAIN_STEPS = 10  # from a given start, so that they can be checked against the paper or another program


@dataclass(frozen=True, kw_only=True)
class Accelerated(Rule):
    """It has two points: where an update ends, and the extrapolated one where the next begins.

    One is the factors, and the other is kept. The factors are the one whose objective the update makes cheap.
    """

    extrapolate: bool | None = option(True, "go on in the direction of the last step, which saves iterations")

    former = {1: {"extrapolate": False}}

    @property
    def measures_its_start(self) -> bool:
        """Whether `update` shares its products with the objective of its arguments, not of its results."""
        return False

    @property
    def is_damped(self) -> bool:
        """Whether `update` takes a `damping`, which grows when the objective rises."""
        return False

    def kept(self, X: Expr, factors: Factors) -> Factors:
        pace = {PACE: first_pace(PLAIN_STEPS if self.is_given else 0)}
        if self.extrapolate:
            return pace | {_other(name): factor for name, factor in factors.items()}
        return pace if self.is_damped else {}

    def step(self, X: Expr, factors: Factors, kept: Factors) -> tuple[Factors, Factors]:
        if not kept:
            return super().step(X, factors, kept)
        others = {name: kept.get(_other(name), factor) for name, factor in factors.items()}
        begun, ended = (factors, others) if self.measures_its_start else (others, factors)
        new = self.updated(X, begun, **{"damping": damping_of(kept[PACE])} if self.is_damped else {})
        objective = self.objective(X, *(begun if self.measures_its_start else new).values())
        pace = {PACE: next_pace(kept[PACE], objective, self.objective_scale(X))}
        if not self.extrapolate:
            return new, pace
        way = kept[PACE], self.is_multiplicative, self.needs_nonnegative_factors
        beyond = {name: extrapolated(new[name], ended[name], *way) for name in new}
        factors, others = (beyond, new) if self.measures_its_start else (new, beyond)
        return factors, pace | {_other(name): factor for name, factor in others.items()}


def _other(name: str) -> str:
    return f"{name}_other"
