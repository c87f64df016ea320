"""CP: a tensor is about a sum of outer products of its factors' columns. Absent cells are zeros."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from matrixops.algorithms.folding import least_squares
from matrixops.algorithms.hals import sweep
from matrixops.algorithms.mttkrp import mttkrp
from matrixops.algorithms.scaling import lengths, signs, solve
from matrixops.algorithms.tensor_power import spectral_factors
from matrixops.expressions import Expr, maximum
from matrixops.ingest import Needs
from pipelines.models.base import Solution, factor_names
from pipelines.models.options import option
from pipelines.models.rule import Factors, Rule, description


def product(terms: Iterable[Expr]) -> Expr:
    return reduce(operator.mul, terms)


@dataclass(frozen=True, kw_only=True)
class CPModel(Rule):
    """Fit a tensor whose absent cells are zeros, such as counts or relations."""

    init: str = "spectral"
    nonnegative: bool = option(False, "keep the factors at or above 0")

    needs = Needs(tensors=True)
    starts = ("spectral", "random")
    former = {1: {"init": "random"}}
    patience = 10

    @property
    def is_multiplicative(self) -> bool:
        return False

    def modes(self, X: Expr) -> dict[str, int | None]:
        return {name: mode for mode, name in enumerate(factor_names(len(description(X).shape)))}

    def update(self, X: Expr, *old: Expr) -> tuple[Expr, ...]:
        """Alternating least squares, or HALS (Cichocki and Phan, 2009) for non-negative factors."""
        factors = list(old)
        for mode, U in enumerate(old):
            target = mttkrp(X, factors, mode)
            gram = product(V.T @ V for other, V in enumerate(factors) if other != mode)
            factors[mode] = sweep(U, target, gram) if self.nonnegative else solve(target, gram)
        return tuple(factors)

    def error(self, X: Expr, *factors: Expr) -> Expr:
        fit = (mttkrp(X, factors, len(factors) - 1) * factors[-1]).sum()
        return maximum(description(X).squares - 2 * fit + product(U.T @ U for U in factors).sum(), 0)

    def has_converged(self, recent: Sequence[float], small: float) -> bool:
        """ALS crosses a saddle with gains that are small but growing. So they must be small and shrinking."""
        gains = -np.diff(recent)
        return bool(abs(gains).max() <= small and gains[-1] <= max(gains[-2], 1e-6 * small))

    def start(self, X: Expr) -> Factors:
        if self.init == "random":
            return super().start(X)
        shapes = self.shapes(X)
        factors = spectral_factors(X, list(shapes.values()), self.seed, self.nonnegative)
        return dict(zip(shapes, factors, strict=True))

    def finish(self, X: Expr, U: Expr, *others: Expr) -> Factors:
        """Columns have unit length and a positive sum, except U's, which carry each component's weight."""
        scales = [lengths(V) * signs(V.sum(0)) for V in others]
        P = self.order(lengths(U) * abs(product(scales)))
        scaled = [V @ (P / scale.T) for V, scale in zip(others, scales, strict=True)]
        return dict(zip(self.modes(X), [U @ (product(scales).T * P), *scaled], strict=True))

    def mode_matrices(self, fit: Solution) -> list[Expr]:
        return [fit.factors[name] for name in self.modes(fit.X)]

    def fold(self, fit: Solution, new: Expr, bases: list[Expr]) -> Expr:
        return least_squares(new, bases, self.nonnegative)
