"""What NMF and CP share: one factor for each mode, two losses, penalties, and cells that may be missing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from matrixops.algorithms.divergence import divergence, newton_step
from matrixops.algorithms.folding import Weights, least_divergence, least_listed_squares, least_squares
from matrixops.algorithms.observed import Cells, cells_of, triangle
from matrixops.expressions import Expr, lift, ones
from matrixops.ingest import Needs
from pipelines.models.accelerated import Accelerated
from pipelines.models.base import Solution
from pipelines.models.options import option
from pipelines.models.rule import description

SLACK = 1e-3  # of the mean, added to held-out predictions: one of zero would make the divergence infinite


@dataclass(frozen=True)
class Penalty:
    """2 l1 sum(F) + l2 ||F||^2, with weights for one factor of one matrix."""

    l1: float = 0
    l2: float = 0

    def slope(self, F: Expr) -> Expr | float:
        """Half the gradient. Adding a zero adds no work."""
        return self.l2 * F + self.l1 if self.l2 else self.l1

    def value(self, F: Expr) -> Expr | float:
        return (2 * self.l1 * F.sum() if self.l1 else 0) + (self.l2 * (F * F).sum() if self.l2 else 0)


def newton(cells: Cells, old: Sequence[Expr], penalties: list[Penalty], damping: Expr) -> tuple[Expr, ...]:
    """A diagonal Newton step down the divergence, for each factor in turn."""
    factors = list(old)
    for mode, on in enumerate(penalties):
        factors[mode] = newton_step(cells, factors, mode, on.l1, on.l2, damping)
    return tuple(factors)


def hals(cells: Cells, old: Sequence[Expr], penalties: list[Penalty], sweeps: int = 1) -> tuple[Expr, ...]:
    """Cichocki and Phan's (2009) exact minimisation of the squared error over one column at a time."""
    factors = list(old)
    for mode, on in enumerate(penalties):
        factors[mode] = cells.sweep(factors, mode, on.l1, on.l2, sweeps)
    return tuple(factors)


@dataclass(frozen=True, kw_only=True)
class Multilinear(Accelerated):
    loss: str = option("frobenius", "what to minimise", choices=("frobenius", "kl"))
    l2: float = option(0.0, "the weight of a penalty that keeps the factors small", low=0)
    absent: str | None = option(
        None,
        "what a blank or unlisted cell is; default: a blank is refused, and the others are 0",
        choices=("zero", "missing"),
    )

    @property
    def named_needs(self) -> Needs:
        needs = replace(super().named_needs, blanks_are_zeros=self.absent == "zero")
        needs = replace(needs, nonnegative=needs.nonnegative or self.loss == "kl")
        return replace(needs, absent="missing") if self.absent == "missing" else needs

    @property
    def measures_its_start(self) -> bool:
        return self.loss == "kl" or self.absent == "missing"

    @property
    def copies(self) -> int:
        return 2 if self.is_damped else 1  # Newton's method needs the squares of the factors too

    @property
    def width(self) -> int:
        if self.absent == "missing" and not self.is_multiplicative:  # each row has a float64 Gram matrix
            return triangle(self.rank) * 8 // np.dtype(self.dtype).itemsize
        return super().width

    @property
    def sparsity(self) -> float:
        """The weight of the l1 penalty."""
        return 0

    def cells(self, X: Expr) -> Cells:
        return cells_of(X, self.named_needs.absent)

    def error(self, X: Expr, *factors: Expr) -> Expr:
        return self.cells(X).squared_error(factors)

    def objective(self, X: Expr, *factors: Expr) -> Expr:
        penalty = sum(on.value(U) for on, U in zip(self.penalties(X), factors, strict=True))
        if self.loss == "kl":
            return divergence(self.cells(X), factors) + penalty * 0.5
        return self.error(X, *factors) + penalty

    def held_out_losses(self, whole: Expr, training: Expr, *factors: Expr) -> tuple[Expr, Expr]:
        """On the cells that only `whole` has: the loss of the fit, and of zeros, or for KL of the mean."""
        if self.loss != "kl":
            held = description(whole).squares - description(training).squares
            return self.error(whole, *factors) - self.error(training, *factors), lift(held)
        mean, (first, *others) = self.typical(whole), (ones(U.shape[0], 1, U.dtype) for U in factors)
        ours, plain = (
            divergence(self.cells(whole), each, SLACK * mean)
            - divergence(self.cells(training), each, SLACK * mean)
            for each in (factors, [mean * first, *others])
        )
        return ours, plain

    def objective_scale(self, X: Expr) -> float:
        return description(X).total if self.loss == "kl" else super().objective_scale(X)

    def penalties(self, X: Expr) -> list[Penalty]:
        """Each row's weight grows with the cells that it explains, and is in the units of X over its mean."""
        shape, mean = description(X).shape, self.typical(X)
        unit, loss_unit = mean ** (1 / len(shape)), mean if self.loss == "kl" else mean**2
        shares = (self.cells(X).count / size * loss_unit for size in shape)
        return [Penalty(self.sparsity * share / unit, self.l2 * share / unit**2) for share in shares]

    def fold(self, fit: Solution, new: Expr, bases: list[Expr]) -> Expr:
        # The penalties were on the first factor as it stood before finish() scaled it.
        first = next(iter(self.modes(fit.X)))
        on, scales = self.penalties(fit.X)[0], np.array(fit.summary.get("scales", {}).get(first, 1.0))
        return self.loadings(new, bases, (on.l1 * scales).tolist(), (on.l2 * scales**2).tolist())

    def loadings(self, X: Expr, bases: list[Expr], l1: Weights = 0, l2: Weights = 0) -> Expr:
        """Those that fit each row of X best, in the model's own loss."""
        if self.loss == "kl":
            return least_divergence(self.cells(X), bases, l1, l2)
        solver = least_listed_squares if self.absent == "missing" else least_squares
        return solver(X, bases, self.needs_nonnegative_factors, l1, l2)
