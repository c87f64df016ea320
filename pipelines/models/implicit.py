"""Alternating least squares for implicit feedback (Hu, Koren and Volinsky, 2008): U V^T scores preferences.

The penalty on a row grows with its confidence, as in Rendle, Krichene, Zhang and Koren (2021).
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Self, cast

from matrixops.algorithms.confidence import conjugate_gradient, weighted_error
from matrixops.algorithms.scaling import lengths
from matrixops.expressions import Expr, elementwise, transposed, uniform
from matrixops.ingest import Needs
from pipelines.models.base import Factors, Solution
from pipelines.models.options import option
from pipelines.models.rule import Rule, description
from pipelines.summary import Summary

USUAL_ALPHA = 3.0


class ImplicitSummary(Summary, total=False):
    alpha: float
    l2: float
    l2_ratio: float  # to usual_l2(), which is what a warm start keeps as the data grows
    validation: list[dict[str, float]]  # the alpha, l2 and ndcg of each trial


@dataclass(frozen=True, kw_only=True)
class ImplicitALSModel(Rule):
    """Fit clicks, plays or purchases, to rank items for each user."""

    dtype: str = "float32"
    l2: float = option(
        None,
        "the weight of a penalty that keeps the factors small; default: by validation",
        low=0,
        high=10**12,
    )
    alpha: float = option(
        None,
        f"the confidence that a mean count adds; default: by validation, or {USUAL_ALPHA:g} with --l2",
        low=0,
        high=10**6,
    )
    steps: int = option(3, "of conjugate gradient for each row in each iteration", low=1, high=10_000)

    factors = {"U": "rows", "V": "columns"}
    needs = Needs(nonnegative=True, pairs=True)
    tol = 1e-4
    predicts_values = is_multiplicative = needs_nonnegative_factors = False

    def update(self, X: Expr, U: Expr, V: Expr) -> tuple[Expr, Expr]:
        W = weights(X, X)
        return self.alternate(W, transposed(W), U, V)

    def alternate(self, W: Expr, Wt: Expr, U: Expr, V: Expr) -> tuple[Expr, Expr]:
        U = conjugate_gradient(W, U, V, self.alpha, self.l2, self.steps)
        V = conjugate_gradient(Wt, V, U, self.alpha, self.l2, self.steps)
        return U, V

    def objective(self, X: Expr, U: Expr, V: Expr) -> Expr:
        W = weights(X, X)
        return weighted_error(W, U, V, self.alpha) + self.penalty(W, U) + self.penalty(W.T, V)

    def penalty(self, W: Expr, U: Expr) -> Expr:
        """Each row's squared length, times l2 and the mean confidence of its cells."""
        return self.l2 * (U * U * (1 + W.sum(1) * (self.alpha / int(W.shape[1])))).sum()

    def objective_scale(self, X: Expr) -> float:
        return (1 + self.alpha) * pairs(X)

    def approximation(self, X: Expr, U: Expr, V: Expr) -> tuple[Expr, Expr]:
        return U, V

    def error(self, X: Expr, U: Expr, V: Expr) -> Expr:
        """The weighted error, in units in which a model of zeros has that of ||X||^2."""
        return weighted_error(weights(X, X), U, V, self.alpha) * description(X).squares / self.confidence(X)

    def confidence(self, X: Expr) -> Expr:
        """Of all the entries."""
        return pairs(X) + self.alpha * weights(X, X).sum()

    def start(self, X: Expr) -> Factors:
        """V^T V is about the size of a usual penalty."""
        shapes = self.shapes(X)
        spread = math.sqrt(12 * usual_l2(X, self.alpha) / int(X.shape[1]))
        V = (uniform(shapes["V"], self.dtype, self.seed, 1) - 0.5) * spread
        return {"U": _zeros(shapes["U"], self.dtype), "V": V}

    def place_new_ids(self, X: Expr, factors: Factors, is_new: Factors) -> Factors:
        """As zeros they pull on no other row, and the first iteration solves for them."""
        return factors | {name: factors[name] * (1 - new) for name, new in is_new.items()}

    def finish(self, X: Expr, U: Expr, V: Expr) -> Factors:
        P = self.order(lengths(U) * lengths(V))
        return {"U": U @ P, "V": V @ P}

    def as_fitted(self, summary: Summary) -> Self:
        """With the settings that validation chose."""
        chosen = cast(ImplicitSummary, summary)
        return replace(self, alpha=chosen["alpha"], l2=chosen["l2"])

    def fold(self, fit: Solution, new: Expr, bases: list[Expr]) -> Expr:
        """Conjugate gradient is exact after `rank` steps, and further ones mend its rounding."""
        model, start = self.as_fitted(fit.summary), _zeros((new.shape[0], self.rank), self.dtype)
        return conjugate_gradient(weights(new, fit.X), start, bases[0], model.alpha, model.l2, 3 * self.rank)


def pairs(X: Expr) -> int:
    """The cells that are not zero."""
    return description(X).entries - description(X).details["zeros"]


def weights(counts: Expr, X: Expr) -> Expr:
    """log2(1 + count / the mean count of X), so that neither the unit nor a few huge counts matter."""
    if description(counts).minimum == description(counts).maximum == description(X).total / pairs(X) == 1:
        return counts
    return elementwise("log1p", "log(1 + {})", counts * (pairs(X) / description(X).total)) * (1 / math.log(2))


def usual_l2(X: Expr, alpha: float) -> float:
    """Where validation starts. The penalty removes the components whose singular values are below it.

    So it follows the largest one that noise would have, and stays well below the least that X must have.
    """
    in_row, in_column = (pairs(X) / int(axis) for axis in X.shape)
    noise = 0.7 * (1 + alpha) ** 0.75 * (math.sqrt(in_row) + math.sqrt(in_column))
    signal = (1 + alpha) * math.sqrt(in_row * in_column) / (1 + alpha * in_row / int(X.shape[1]))
    return min(noise, 0.3 * signal)


def _zeros(shape: Any, dtype: str) -> Expr:
    return uniform(shape, dtype, 0) * 0
