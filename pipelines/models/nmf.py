"""Non-negative matrix factorization: X is about F G^T."""

import math
from dataclasses import dataclass

import numpy as np

from matrixops.algorithms.folding import least_divergence, least_squares
from matrixops.algorithms.hals import sweep
from matrixops.algorithms.scaling import lengths
from matrixops.algorithms.svd import nndsvd, randomized_svd
from matrixops.errors import Refusal
from matrixops.expressions import Expr, maximum, sqrt, summed, uniform
from matrixops.kernels import entrywise
from pipelines.models.base import Solution
from pipelines.models.options import option
from pipelines.models.rule import Factors, Rule, description, squared_error, typical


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


def multiplicative(X: Expr, F: Expr, G: Expr, on_F: Penalty, on_G: Penalty) -> tuple[Expr, Expr]:
    """Lee and Seung's (2001) updates for ||X - F G^T||^2."""
    F = F * (X @ G) / (F @ (G.T @ G) + on_F.slope(F))
    G = G * (X.T @ F) / (G @ (F.T @ F) + on_G.slope(G))
    return F, G


def kullback_leibler(X: Expr, F: Expr, G: Expr, on_F: Penalty, on_G: Penalty) -> tuple[Expr, Expr]:
    """Lee and Seung's (2001) updates for D(X || F G^T). F G^T is computed only where X has entries."""
    F = F * ((X / (F @ G.T)) @ G) / (G.sum(0) + on_F.slope(F))
    G = G * ((X / (F @ G.T)).T @ F) / (F.sum(0) + on_G.slope(G))
    return F, G


def hals(X: Expr, F: Expr, G: Expr, on_F: Penalty, on_G: Penalty, sweeps: int) -> tuple[Expr, Expr]:
    """Cichocki and Phan's (2009) exact minimisation of ||X - F G^T||^2 over one column at a time."""
    identity = np.eye(int(F.shape[1]))
    F = sweep(F, X @ G - on_F.l1, G.T @ G + (on_F.l2 and on_F.l2 * identity), sweeps)
    G = sweep(G, X.T @ F - on_G.l1, F.T @ F + (on_G.l2 and on_G.l2 * identity), sweeps)
    return F, G


def divergence(X: Expr, F: Expr, G: Expr) -> Expr:
    """D(X || F G^T) = sum of x log(x / p) - x + p."""
    logs = summed(entrywise.add_x_log_y, X, X / (F @ G.T), shape=(1, 1), symbol="sum({} log {})")
    return maximum(logs - description(X).total + (F.sum(0) * G.sum(0)).sum(), 0)


@dataclass(frozen=True, kw_only=True)
class NMFModel(Rule):
    """Fit X ~ F G^T with F, G >= 0."""

    init: str = "nndsvd"
    solver: str | None = option(None, "the rule; default: hals, or mu for KL", choices=("hals", "mu"))
    loss: str = option("frobenius", "what to minimise", choices=("frobenius", "kl"))
    l1: float = option(0.0, "the weight of a penalty that makes the factors sparse", low=0)
    l2: float = option(0.0, "the weight of a penalty that keeps the factors small", low=0)
    sweeps: int | None = option(
        None, "of HALS over a factor in each iteration; default: up to 4 from nndsvd, else 1", low=1, high=100
    )

    factors = {"F": "rows", "G": "columns"}
    starts = ("nndsvd", "random")
    memberships = ("F",)
    paper = {"init": "random", "solver": "mu"}

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "solver", self.solver or ("mu" if self.loss == "kl" else "hals"))
        if (self.solver, self.loss) == ("hals", "kl"):
            raise Refusal("--solver hals minimises squared error only. Use --solver mu with --loss kl.")

    @property
    def is_multiplicative(self) -> bool:
        return self.solver == "mu"

    def update(self, X: Expr, F: Expr, G: Expr) -> tuple[Expr, Expr]:
        if self.solver == "hals":
            return hals(X, F, G, *self.penalties(X), self.sweeps or self.default_sweeps(X))
        return (kullback_leibler if self.loss == "kl" else multiplicative)(X, F, G, *self.penalties(X))

    def default_sweeps(self, X: Expr) -> int:
        """More sweeps save iterations while they cost less than the products (Gillis and Glineur, 2012)."""
        matrix = description(X)
        affordable = 1 + 2 * matrix.entries // (sum(matrix.shape) * self.rank)
        return min(affordable, 4) if self.init == "nndsvd" else 1

    def approximation(self, X: Expr, F: Expr, G: Expr) -> tuple[Expr, Expr]:
        return F, G

    def objective(self, X: Expr, F: Expr, G: Expr) -> Expr:
        on_F, on_G = self.penalties(X)
        penalty = on_F.value(F) + on_G.value(G)
        return divergence(X, F, G) + penalty * 0.5 if self.loss == "kl" else squared_error(X, F, G) + penalty

    def objective_scale(self, X: Expr) -> float:
        return description(X).total if self.loss == "kl" else super().objective_scale(X)

    def penalties(self, X: Expr) -> tuple[Penalty, Penalty]:
        """Each row's weight grows with the cells that it explains, and is in the units of X over its mean."""
        unit = math.sqrt(typical(X))
        loss_unit = typical(X) if self.loss == "kl" else typical(X) ** 2
        rows, columns = description(X).shape
        on_F, on_G = (
            Penalty(self.l1 * cells * loss_unit / unit, self.l2 * cells * loss_unit / unit**2)
            for cells in (columns, rows)
        )
        return on_F, on_G

    def start(self, X: Expr) -> Factors:
        if self.init == "random":
            return super().start(X)
        svd = randomized_svd(X, self.rank, self.seed)
        # The filling must not drown the later components where the first is most of X, as with an offset.
        first = (svd.values * np.eye(1, self.rank)).sum()
        rest = sqrt(maximum(1 - first * first / description(X).squares, 1e-16))
        # Multiplicative rules never move a zero, and HALS cannot revive a component that is all zeros.
        unit = sqrt(rest * (typical(X) / self.rank)) * (1 if self.is_multiplicative else 1e-3)
        return {
            name: factor + (factor == 0) * uniform(factor.shape, factor.dtype, self.seed, i) * unit
            for i, (name, factor) in enumerate(zip("FG", nndsvd(svd), strict=True))
        }

    def finish(self, X: Expr, F: Expr, G: Expr) -> Factors:
        """F's columns have mean 1, so a component that every row has does not win every row's label."""
        P, means = self.order(lengths(F) * lengths(G)), _means(F).T
        return {"F": F @ (P / means), "G": G @ (means * P)}

    def scales(self, X: Expr, F: Expr, G: Expr) -> Factors:
        moved = _means(F) @ self.order(lengths(F) * lengths(G))
        return {"F": moved, "G": 1 / moved} if self.l1 or self.l2 else {}

    def fold(self, fit: Solution, new: Expr, bases: list[Expr]) -> Expr:
        # The penalties were on F as it stood before finish() scaled it.
        on_F, scales = self.penalties(fit.X)[0], np.array(fit.summary.get("scales", {}).get("F", 1.0))
        l1, l2 = (on_F.l1 * scales).tolist(), (on_F.l2 * scales**2).tolist()
        if self.loss == "kl":
            return least_divergence(new, bases[0], l1, l2)
        return least_squares(new, bases, True, l1, l2)


def _means(F: Expr) -> Expr:
    return F.sum(0) / int(F.shape[0])
