"""Non-negative matrix factorization: X is about F G^T."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from matrixops.algorithms.observed import Cells
from matrixops.algorithms.scaling import lengths
from matrixops.algorithms.svd import nndsvd, randomized_svd
from matrixops.errors import Refusal
from matrixops.expressions import Expr, maximum, sqrt, uniform
from matrixops.runs.identity import EDITION
from pipelines.models.multilinear import Multilinear, Penalty, hals, newton
from pipelines.models.options import option
from pipelines.models.rule import Factors, description

SOLVERS = {"frobenius": ("hals", "mu"), "kl": ("newton", "mu")}  # the default first


def multiplicative(cells: Cells, F: Expr, G: Expr, on_F: Penalty, on_G: Penalty) -> tuple[Expr, Expr]:
    """Lee and Seung's (2001) updates for ||X - F G^T||^2. On all cells, the fit times G is F (G^T G)."""
    X = cells.X
    F = F * (X @ G) / (cells.fit_times([F, G], 0) + on_F.slope(F))
    G = G * (X.T @ F) / (cells.fit_times([F, G], 1) + on_G.slope(G))
    return F, G


def kullback_leibler(cells: Cells, F: Expr, G: Expr, on_F: Penalty, on_G: Penalty) -> tuple[Expr, Expr]:
    """Lee and Seung's (2001) updates for D(X || F G^T). F G^T is computed only where X has entries."""
    X = cells.X
    F = F * ((X / (F @ G.T)) @ G) / (cells.sums([F, G], 0) + on_F.slope(F))
    G = G * ((X / (F @ G.T)).T @ F) / (cells.sums([F, G], 1) + on_G.slope(G))
    return F, G


@dataclass(frozen=True, kw_only=True)
class NMFModel(Multilinear):
    """Fit X ~ F G^T with F, G >= 0."""

    init: str = "nndsvd"
    solver: str | None = option(
        None, "the rule; default: hals, or newton for KL", choices=("hals", "newton", "mu")
    )
    extrapolate: bool | None = option(
        None,
        "go on the way of the last step; default: unless --sweeps, or --solver hals or mu, is given",
    )
    l1: float = option(0.0, "the weight of a penalty that makes the factors sparse", low=0)
    sweeps: int | None = option(
        None,
        "of HALS over a factor in an iteration; default: up to 4",
        low=1,
        high=100,
    )

    factors = {"F": "rows", "G": "columns"}
    starts: ClassVar[tuple[str, ...]] = ("nndsvd", "random")
    memberships = ("F",)
    paper = {"init": "random", "solver": "mu"}

    @classmethod
    def of(cls, given: Mapping[str, Any], edition: int = EDITION) -> Self:
        """`former` cannot hold a default that depends on the loss."""
        if edition == 1 and given.get("loss") == "kl" and not given.get("solver"):
            given = {**given, "solver": "mu"}
        return super().of(given, edition)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.extrapolate is None:  # whoever names a published rule gets that rule
            object.__setattr__(self, "extrapolate", self.solver in (None, "newton") and not self.sweeps)
        object.__setattr__(self, "solver", self.solver or SOLVERS[self.loss][0])
        if self.solver not in SOLVERS[self.loss]:
            raise Refusal(
                f"--solver {self.solver} does not minimise --loss {self.loss}. "
                f"Use --solver {' or '.join(SOLVERS[self.loss])}."
            )

    @property
    def is_multiplicative(self) -> bool:
        return self.solver != "hals"

    @property
    def is_damped(self) -> bool:
        return self.solver == "newton"

    @property
    def sparsity(self) -> float:
        return self.l1

    def update(self, X: Expr, F: Expr, G: Expr, **damping: Expr) -> tuple[Expr, ...]:
        cells, penalties = self.cells(X), self.penalties(X)
        if self.solver == "hals":
            return hals(cells, [F, G], penalties, self.sweeps or self.default_sweeps(X))
        if self.solver == "newton":
            return newton(cells, [F, G], penalties, **damping)
        return (kullback_leibler if self.loss == "kl" else multiplicative)(cells, F, G, *penalties)

    def default_sweeps(self, X: Expr) -> int:
        """More sweeps save iterations while they cost less than the products (Gillis and Glineur, 2012)."""
        matrix = description(X)
        affordable = 1 + 2 * matrix.entries // (sum(matrix.shape) * self.rank)
        return min(affordable, 4) if self.init == "nndsvd" or (self.extrapolate and not self.is_given) else 1

    def approximation(self, X: Expr, F: Expr, G: Expr) -> tuple[Expr, Expr]:
        return F, G

    def start(self, X: Expr) -> Factors:
        if self.init == "random":
            return super().start(X)
        svd = randomized_svd(X, self.rank, self.seed)
        # The filling must not drown the later components where the first is most of X, as with an offset.
        first = (svd.values * np.eye(1, self.rank)).sum()
        rest = sqrt(maximum(1 - first * first / description(X).squares, 1e-16))
        # Multiplicative rules never move a zero, and HALS cannot revive a component that is all zeros.
        unit = sqrt(rest * (self.typical(X) / self.rank)) * (1 if self.is_multiplicative else 1e-3)
        return {
            name: factor + (factor == 0) * uniform(factor.shape, factor.dtype, self.seed, i) * unit
            for i, (name, factor) in enumerate(zip("FG", nndsvd(svd), strict=True))
        }

    def sizes(self, F: Expr, G: Expr) -> Expr:
        """What F's columns are divided by. With mean 1, one that every row has does not win every label."""
        return F.sum(0) / int(F.shape[0])

    def finish(self, X: Expr, F: Expr, G: Expr) -> Factors:
        P, sizes = self.order(lengths(F) * lengths(G)), self.sizes(F, G).T
        return {"F": F @ (P / sizes), "G": G @ (sizes * P)}

    def scales(self, X: Expr, F: Expr, G: Expr) -> Factors:
        moved = self.sizes(F, G) @ self.order(lengths(F) * lengths(G))
        return {"F": moved, "G": 1 / moved} if self.l1 or self.l2 else {}
