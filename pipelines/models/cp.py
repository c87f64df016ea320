"""CP: a tensor is about a sum of outer products of its factors' columns."""

from dataclasses import dataclass

import numpy as np

from matrixops.algorithms.observed import product
from matrixops.algorithms.scaling import lengths, signs
from matrixops.algorithms.tensor_power import spectral_factors
from matrixops.expressions import Expr, rowwise
from matrixops.ingest import Needs
from pipelines.models.base import Solution, factor_names
from pipelines.models.multilinear import Multilinear, hals, newton
from pipelines.models.options import option
from pipelines.models.rule import Factors, description


def lowest(cosines: np.ndarray) -> np.ndarray:
    return cosines.min(axis=0, keepdims=True)


@dataclass(frozen=True, kw_only=True)
class CPModel(Multilinear):
    """Fit a tensor, such as counts or relations, by a sum of outer products."""

    init: str = "spectral"
    nonnegative: bool = option(False, "keep the factors at or above 0, as --loss kl always does")

    needs = Needs(tensors=True)
    starts = ("spectral", "random")
    former = {1: {"init": "random", "extrapolate": False}}
    patience = 4

    @property
    def is_multiplicative(self) -> bool:
        return self.loss == "kl"

    @property
    def is_damped(self) -> bool:
        return self.loss == "kl"

    @property
    def needs_nonnegative_factors(self) -> bool:
        return self.nonnegative or self.loss == "kl"

    def modes(self, X: Expr) -> dict[str, int | None]:
        return {name: mode for mode, name in enumerate(factor_names(len(description(X).shape)))}

    def update(self, X: Expr, *old: Expr, **damping: Expr) -> tuple[Expr, ...]:
        """Alternating least squares, unless the factors are non-negative."""
        cells, penalties, factors = self.cells(X), self.penalties(X), list(old)
        if self.loss == "kl":
            return newton(cells, old, penalties, **damping)
        if self.nonnegative:
            return hals(cells, old, penalties)
        for mode, on in enumerate(penalties):
            factors[mode] = cells.solve(factors, mode, on.l2)
        return tuple(factors)

    def start(self, X: Expr) -> Factors:
        if self.init == "random":
            return super().start(X)
        shapes = self.shapes(X)
        factors = spectral_factors(X, list(shapes.values()), self.seed, self.needs_nonnegative_factors)
        return dict(zip(shapes, factors, strict=True))

    def finish(self, X: Expr, U: Expr, *others: Expr) -> Factors:
        """Columns have unit length and a positive sum, except U's, which carry each component's weight."""
        scales, P = self._normal_form(U, *others)
        scaled = [V @ (P / scale.T) for V, scale in zip(others, scales, strict=True)]
        return dict(zip(self.modes(X), [U @ (product(scales).T * P), *scaled], strict=True))

    def scales(self, X: Expr, U: Expr, *others: Expr) -> Factors:
        scales, P = self._normal_form(U, *others)
        undone = [1 / product(scales) @ P, *(scale @ P for scale in scales)]
        return dict(zip(self.modes(X), undone, strict=True)) if self.l2 else {}

    def figures(self, X: Expr, U: Expr, *others: Expr) -> Factors:
        if self.needs_nonnegative_factors:
            return {}
        cosines = product(V.T @ V / lengths(V).T / lengths(V) for V in (U, *others))
        most_opposed = rowwise(lowest, cosines, shape=(1, self.rank))
        return {"lowest_congruence": most_opposed @ self._normal_form(U, *others)[1]}

    def _normal_form(self, U: Expr, *others: Expr) -> tuple[list[Expr], Expr]:
        """What to divide each of the other factors by, and the order of the components."""
        scales = [lengths(V) * signs(V.sum(0)) for V in others]
        return scales, self.order(lengths(U) * abs(product(scales)))

    def mode_matrices(self, fit: Solution) -> list[Expr]:
        return [fit.factors[name] for name in self.modes(fit.X)]
