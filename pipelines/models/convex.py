"""Convex-NMF (Ding, Li and Jordan, 2010): X is about X W G^T, where the columns of X are the samples."""

from dataclasses import dataclass

from matrixops.algorithms.folding import least_squares
from matrixops.algorithms.kmeans import cluster_indicator, embeddings
from matrixops.algorithms.observed import Cells
from matrixops.algorithms.scaling import lengths, pseudo_inverse
from matrixops.errors import Refusal
from matrixops.expressions import Expr, maximum, sqrt, uniform
from matrixops.ingest import Needs
from pipelines.models.accelerated import Accelerated
from pipelines.models.base import CLUSTERING_TOL, Solution
from pipelines.models.options import option
from pipelines.models.rule import Factors, blend, description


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
class ConvexNMFModel(Accelerated):
    """Cluster with Convex-NMF, whose centroids are weighted means of the samples."""

    init: str = "kmeans"
    cluster: str = option("rows", "which are the samples", choices=("rows", "columns"), in_estimator=False)

    starts = ("kmeans", "random")
    needs = Needs()
    derived = ("F",)
    memberships = ("G",)
    tol = CLUSTERING_TOL
    paper = {"init": "random", "cluster": "columns", "extrapolate": False}

    @property
    def measures_its_start(self) -> bool:
        return True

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
        return Cells(X).squared_error([X @ W, G])

    def start(self, X: Expr) -> Factors:
        if self.init == "random":
            W, G = (uniform(self.shapes(X)["G"], self.dtype, self.seed, i) for i in range(2))
        else:
            points = embeddings(X, self.rank, self.seed)[self.cluster == "columns"]
            W = G = cluster_indicator(points, self.rank, self.seed) + 0.2
        return {"W": W / W.sum(0), "G": G / G.sum(1)}

    def place_new_ids(self, X: Expr, factors: Factors, is_new: Factors) -> Factors:
        """New samples join the centroids of the known ones. G (G^T G)^-1 is the best W of either sign."""
        X, known = self.as_in_paper(X), factors["W"] * (1 - is_new["W"])
        G = blend(factors["G"], least_squares(X.T, [X @ (known / known.sum(0))], True), is_new["G"], True)
        return {"W": blend(factors["W"], G @ pseudo_inverse(G.T @ G), is_new["W"], True), "G": G}

    def finish(self, X: Expr, W: Expr, G: Expr) -> Factors:
        """W's columns sum to 1, so the columns of F = X W are weighted means of the samples."""
        F = self.as_in_paper(X) @ W
        P = self.order(lengths(F) * lengths(G))
        sums = W.sum(0).T
        return {"W": W @ (P / sums), "G": G @ (sums * P), "F": F @ (P / sums)}

    def figures(self, X: Expr, W: Expr, G: Expr) -> Factors:
        """A label goes by the length of a centroid's part in the sample, or short centroids would win."""
        return {"label_weights": lengths(self.finish(X, W, G)["F"])}

    def mode_matrices(self, fit: Solution) -> list[Expr]:
        return [fit.factors[name] for name in ("GF" if self.cluster == "rows" else "FG")]

    def bases(self, fit: Solution) -> list[Expr]:
        if self.cluster != "rows":
            raise Refusal(
                "This ConvexNMF clustered the columns, and new samples must be rows. "
                "Fit it with --transpose instead of --cluster columns."
            )
        return super().bases(fit)
