"""A model that is an update rule over matrix expressions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from matrixops.algorithms.folding import least_listed_squares, least_squares
from matrixops.algorithms.observed import Cells, Listed
from matrixops.algorithms.scaling import heaviest_first
from matrixops.errors import Refusal
from matrixops.expressions import Axis, Expr, Shape, lift, maximum, uniform
from matrixops.graph import rewrite
from matrixops.job import reference
from matrixops.kernels import dense
from matrixops.matrix import Matrix
from pipelines.models.base import Factors, Model, Solution

FLOOR = 0.1  # of a column's mean: multiplicative rules never move a zero, and are slow to raise a tiny value
STRETCHES = 10  # the stop looks back over one in so many of the iterations
SLOWEST_DECAY = 1e-3  # a change that is this far below the tolerance is small even if it does not shrink


@dataclass(frozen=True, kw_only=True)
class Rule(Model):
    """Subclasses name their factors and write `update` and `approximation`. The rest has defaults."""

    # What each factor has a row for: "rows" or "columns" of X, or "components". In the order of `update`.
    factors: ClassVar[dict[str, str]]
    derived: ClassVar[tuple[str, ...]] = ()  # factors that `finish` adds
    patience: ClassVar[int] = 3  # the fewest iterations in each of the two stretches that the stop compares

    def update(self, X: Expr, *factors: Any, **named: Any) -> tuple[Expr, ...] | Expr:
        """The factors after one iteration."""
        raise NotImplementedError

    def updated(self, X: Expr, factors: Factors, **named: Expr) -> Factors:
        """`update`, checked and with names."""
        result = self.update(X, *factors.values(), **named)
        results = result if isinstance(result, tuple) else (result,)
        if [new.shape for new in results] != [old.shape for old in factors.values()]:
            raise Refusal(f"{self.name}.update must return {list(factors.values())}, not {list(results)}.")
        return dict(zip(factors, results, strict=True))

    def kept(self, X: Expr, factors: Factors) -> Factors:
        """What else one iteration hands to the next, as it is before the first."""
        return {}

    def step(self, X: Expr, factors: Factors, kept: Factors) -> tuple[Factors, Factors]:
        """Both after one iteration."""
        return self.updated(X, factors), kept

    def approximation(self, X: Expr, *factors: Any, **named: Any) -> tuple[Expr, Expr]:
        """L and R such that X is about L R^T."""
        raise NotImplementedError

    def error(self, X: Expr, *factors: Any, **named: Any) -> Expr:
        """The sum of the squared errors of the cells that are not missing."""
        cells = Cells(X) if self.named_needs.absent == "zero" else Listed(X)
        return cells.squared_error(self.approximation(X, *factors))

    def objective(self, X: Expr, *factors: Any, **named: Any) -> Expr:
        return self.error(X, *factors)

    def objective_scale(self, X: Expr) -> float:
        """The size of the sums whose difference is the objective, and so of its rounding errors."""
        return description(X).squares

    def has_converged(self, history: Sequence[float], small: float) -> bool:
        """Whether the last stretch's change, with all that would follow at its rate of decay, is small.

        A flat step proves little, since gains are small on a saddle too. But there they do not shrink.
        """
        stretch = max(self.patience, len(history) // STRETCHES)
        if len(history) <= 2 * stretch:
            return False
        earlier, later = np.ptp(history[-2 * stretch - 1 : -stretch]), np.ptp(history[-stretch - 1 :])
        return bool(later <= small * max(1 - later / earlier if earlier else 0, SLOWEST_DECAY))

    def typical(self, X: Expr) -> float:
        """The mean of the cells that are not missing, or a magnitude like it where signs are mixed."""
        matrix = description(X)
        total = matrix.total if matrix.minimum >= 0 else math.sqrt(matrix.squares * matrix.entries)
        return total / (math.prod(matrix.shape) if self.named_needs.absent == "zero" else matrix.entries)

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

    def iterated(self, X: Expr) -> dict[str, Shape]:
        """The factors that `update` works on, if those are not the ones that `finish` gives."""
        return self.shapes(X)

    def start(self, X: Expr) -> Factors:
        """Random, at a scale that follows the data's."""
        shapes = self.shapes(X)
        scale = 2 * (self.typical(X) / self.rank) ** (1 / max(len(shapes), 2))
        return {
            name: scale * uniform(shapes[name], self.dtype, self.seed, i) for i, name in enumerate(shapes)
        }

    def place_new_ids(self, X: Expr, factors: Factors, is_new: Factors) -> Factors:
        """A warm start with fitted rows where the column `is_new[name]` is 1.

        First the new rows of X are fitted to the known columns, and then the new columns to all rows.
        """
        try:
            L, R = self.approximation(X, *factors.values())
        except NotImplementedError:
            return factors
        known = {factors[name].key: factors[name] * (1 - new) for name, new in is_new.items()}
        placed = dict(factors)
        for data, pair in (X, _factor_and_basis(L, R)), (X.T, _factor_and_basis(R, L)):
            if pair and (name := pair[0].symbol) in is_new:
                rows = self.best_rows(data, [rewrite({"basis": pair[1]}, known)["basis"]])
                placed[name] = known[pair[0].key] = blend(pair[0], rows, is_new[name], self.is_multiplicative)
        return placed

    def finish(self, X: Expr, *factors: Any, **named: Any) -> Factors:
        """The factors as users get them, and any further tall matrices to write beside them."""
        return dict(zip(self.shapes(X), factors, strict=True))

    def scales(self, X: Expr, *factors: Any, **named: Any) -> Factors:
        """For each factor whose scale the objective minds, the 1 x rank multipliers that undo finish()."""
        return {}

    def figures(self, X: Expr, *factors: Any, **named: Any) -> Factors:
        """Rows of numbers for the summary, each under its name."""
        return {}

    def score_columns(self, whole: Expr, finished: Factors) -> Expr | None:
        """A row for each column of `whole`, which is X before --keep-columns."""
        return None

    def order(self, weights: Expr) -> Expr:
        """The permutation that puts the heaviest component first. A given start keeps its order."""
        return lift(np.eye(int(weights.shape[1]))) if self.is_given else heaviest_first(weights)

    def mode_matrices(self, fit: Solution) -> list[Expr]:
        try:
            return list(self.approximation(fit.X, *(fit.factors[name] for name in self.shapes(fit.X))))
        except NotImplementedError:
            raise Refusal(f"{self.name} has no approximation(), so its cells have no scores.") from None

    def bases(self, fit: Solution) -> list[Expr]:
        first, *others = self.mode_matrices(fit)
        if not (found := _factor_and_basis(first, others[0])):
            raise Refusal(
                f"{self.name} cannot take in new rows: the left side of its approximation() "
                "must be a factor, or a factor times a small matrix."
            )
        return [found[1], *others[1:]]

    def fold(self, fit: Solution, new: Expr, bases: list[Expr]) -> Expr:
        return self.best_rows(new, bases)

    def best_rows(self, X: Expr, bases: list[Expr]) -> Expr:
        """The least-squares loadings of each row of X, over the cells that are not missing."""
        solver = least_squares if self.named_needs.absent == "zero" else least_listed_squares
        return solver(X, bases, self.needs_nonnegative_factors)


def _factor_and_basis(L: Expr, R: Expr) -> tuple[Expr, Expr] | None:
    """F and B such that F B^T = L R^T, if L is a factor F or F times a small matrix."""
    if L.function == reference(dense.matmul) and L.args[0].kind == "input":
        return L.args[0], R @ L.args[1].T
    return (L, R) if L.kind == "input" else None


def blend(old: Expr, new: Expr, is_new: Expr, floored: bool) -> Expr:
    """`new` in the rows where `is_new` is 1, and `old` in the others."""
    if floored:
        new = maximum(new, old.sum(0) * (FLOOR / int(old.shape[0])))
    return old * (1 - is_new) + new * is_new


def without_zeros(F: Expr, seed: int) -> Expr:
    """Small random values in their place."""
    mean = F.sum() / (int(F.shape[0]) * int(F.shape[1]))
    return F + (F == 0) * uniform(F.shape, F.dtype, seed) * (FLOOR * mean)


def description(X: Expr) -> Matrix:
    assert X.matrix, "only the input has a description"
    return X.matrix
