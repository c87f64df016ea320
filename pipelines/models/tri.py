"""Orthogonal tri-factorization (Ding, Li, Peng and Park, 2006): X is about F S G^T."""

from dataclasses import dataclass

from matrixops.algorithms.kmeans import cluster_indicator, embeddings
from matrixops.algorithms.scaling import lengths
from matrixops.expressions import Expr, Shape, maximum, sqrt, uniform
from pipelines.models.accelerated import Accelerated
from pipelines.models.base import CLUSTERING_TOL, MAX_RANK
from pipelines.models.options import option
from pipelines.models.rule import Factors, description


@dataclass(frozen=True, kw_only=True)
class TriFactorizationModel(Accelerated):
    """Cluster rows and columns together, as X ~ F S G^T."""

    init: str = "kmeans"
    column_rank: int | None = option(
        None, "the number of column clusters; default: that of rows", low=1, high=MAX_RANK
    )

    factors = {"F": "rows", "S": "components", "G": "columns"}
    starts = ("kmeans", "random")
    memberships = ("F", "G")
    tol = CLUSTERING_TOL
    paper = {"init": "random", "extrapolate": False}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.column_rank is None:
            object.__setattr__(self, "column_rank", self.rank)

    def update(self, X: Expr, F: Expr, S: Expr, G: Expr) -> tuple[Expr, Expr, Expr]:
        """Rules 5 to 7 of Sun, Li and Rishe (2010)."""
        G = G * sqrt((X.T @ F @ S) / (G @ (G.T @ (X.T @ F @ S))))
        F = F * sqrt((X @ G @ S.T) / (F @ (F.T @ X @ G @ S.T)))
        S = S * sqrt((F.T @ (X @ G)) / (F.T @ F @ S @ (G.T @ G)))
        return F, S, G

    def approximation(self, X: Expr, F: Expr, S: Expr, G: Expr) -> tuple[Expr, Expr]:
        return F @ S, G

    def error(self, X: Expr, F: Expr, S: Expr, G: Expr) -> Expr:
        """From the small products that rule 7 has already made."""
        fit, size = F.T @ (X @ G), F.T @ F @ S @ (G.T @ G)
        return maximum(description(X).squares + ((size - 2 * fit) * S).sum(), 0)

    def shapes(self, X: Expr) -> dict[str, Shape]:
        width = self.column_rank or self.rank
        return {"F": (X.shape[0], self.rank), "S": (self.rank, width), "G": (X.shape[1], width)}

    def start(self, X: Expr) -> Factors:
        shapes = self.shapes(X)
        ranks = [int(rank) for rank in shapes["S"]]
        if self.init == "random":
            F, G = (uniform(shapes[name], self.dtype, self.seed, i) for i, name in enumerate("FG"))
        else:
            rows, columns = embeddings(X, max(ranks), self.seed)
            F = cluster_indicator(rows, ranks[0], self.seed) + 0.2
            G = cluster_indicator(columns, ranks[1], self.seed) + 0.2
        F, G = F / lengths(F), G / lengths(G)
        return {"F": F, "S": F.T @ (X @ G), "G": G}

    def finish(self, X: Expr, F: Expr, S: Expr, G: Expr) -> Factors:
        """F and G have columns of unit length, so S carries the weight of each pair of clusters."""
        S = lengths(F).T * S * lengths(G)
        P, Q = self.order(lengths(S.T)), self.order(lengths(S))
        return {"F": F @ (P / lengths(F).T), "S": P.T @ S @ Q, "G": G @ (Q / lengths(G).T)}
