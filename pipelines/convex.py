"""Convex-NMF (Ding, Li and Jordan, 2010): X is about X W G^T, where the columns of X are the samples."""

from dataclasses import dataclass

from matrixops.algorithms.folding import least_squares
from matrixops.algorithms.kmeans import cluster_indicator, embeddings
from matrixops.algorithms.scaling import lengths, pseudo_inverse
from matrixops.expressions import Expr, maximum, sqrt, uniform
from matrixops.ingest import Needs
from pipelines.fit import CLUSTERING_TOL, Fit, Iteration
from pipelines.newcomers import blend
from pipelines.rule import Factors, Rule, description, squared_error
from tasks.parameters import Real, Text


def convex(X: Expr, W: Expr, G: Expr) -> tuple[Expr, Expr]:
    """Rules 3 and 4 of Sun, Li and Rishe (2010), for X >= 0."""
    F = X @ W
    G = G * sqrt((X.T @ F) / (G @ (F.T @ F)))
    W = W * sqrt((X.T @ (X @ G)) / ((X.T @ F) @ (G.T @ G)))
    return W, G


def convex_mixed(X: Expr, W: Expr, G: Expr) -> tuple[Expr, Expr]:
    """The same for mixed signs. With X = A - B, X^T X splits into P = A^T A + B^T B and M = A^T B + B^T A."""
    A, B = maximum(X, 0), maximum(-X, 0)
    AW, BW = A @ W, B @ W
    PW, MW = A.T @ AW + B.T @ BW, A.T @ BW + B.T @ AW
    G = G * sqrt((PW + G @ (AW.T @ BW + BW.T @ AW)) / (MW + G @ (AW.T @ AW + BW.T @ BW)))
    PG, MG = A.T @ (A @ G) + B.T @ (B @ G), A.T @ (B @ G) + B.T @ (A @ G)
    W = W * sqrt((PG + MW @ (G.T @ G)) / (MG + PW @ (G.T @ G)))
    return W, G


@dataclass(frozen=True, kw_only=True)
class ConvexNMFModel(Rule):
    init: str = "kmeans"
    cluster: str = "rows"

    starts = ("kmeans", "random")
    needs = Needs()
    derived = ("F",)
    memberships = ("G",)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_choice("cluster", "rows", "columns")

    def modes(self, X: Expr) -> dict[str, int | None]:
        samples = ("rows", "columns").index(self.cluster)
        return {"W": samples, "G": samples, "F": 1 - samples}

    def as_in_paper(self, X: Expr) -> Expr:
        return X.T if self.cluster == "rows" else X

    def update(self, X: Expr, W: Expr, G: Expr) -> tuple[Expr, Expr]:
        rule = convex_mixed if description(X).minimum < 0 else convex
        return rule(self.as_in_paper(X), W, G)

    def error(self, X: Expr, W: Expr, G: Expr) -> Expr:
        X = self.as_in_paper(X)
        return squared_error(X, X @ W, G)

    def start(self, X: Expr) -> Factors:
        if self.init == "random":
            W, G = (uniform(self.shapes(X)["G"], self.dtype, self.seed, i) for i in range(2))
        else:
            points = embeddings(X, self.rank, self.seed)[self.cluster == "columns"]
            W = G = cluster_indicator(points, self.rank, self.seed) + 0.2
        return {"W": W / W.sum(0), "G": G / G.sum(1)}

    def welcome(self, X: Expr, factors: Factors, fresh: Factors) -> Factors:
        """New samples join the centroids of the known ones. G (G^T G)^-1 is the best W of either sign."""
        X, known = self.as_in_paper(X), factors["W"] * (1 - fresh["W"])
        G = blend(factors["G"], least_squares(X.T, [X @ (known / known.sum(0))], True), fresh["G"], True)
        return {"W": blend(factors["W"], G @ pseudo_inverse(G.T @ G), fresh["W"], True), "G": G}

    def finish(self, X: Expr, W: Expr, G: Expr) -> Factors:
        """W's columns sum to 1, so the columns of F = X W are weighted means of the samples."""
        F = self.as_in_paper(X) @ W
        P = self.order(lengths(F) * lengths(G))
        sums = W.sum(0).T
        return {"W": W @ (P / sums), "G": G @ (sums * P), "F": F @ (P / sums)}


class ConvexNMF(Fit):
    """Cluster with Convex-NMF, whose centroids are weighted means of the samples."""

    model_class = ConvexNMFModel

    cluster = Text(description="rows (default) or columns")
    tol = Real(CLUSTERING_TOL, description=Fit.tol.description)


class ConvexNMFIteration(Iteration):
    """Iterations of Convex-NMF, as the jobs of Sun, Li and Rishe (2010)."""

    model_class = ConvexNMFModel

    cluster = Text("columns", description="columns (default, as in the paper) or rows")
