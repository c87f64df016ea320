"""Combines the components of many fits into one set (Kotliar et al., 2019), and scores columns against it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from matrixops.algorithms.kmeans import best_centres, nearest
from matrixops.algorithms.scaling import lengths, pseudo_inverse
from matrixops.expressions import Expr, maximum, rowwise, sqrt

Array = np.ndarray

NEIGHBOURS = 0.3  # of the restarts: a component's density is measured against so many others


def consensus(bases: Sequence[Expr], outlier_distance: float, seed: int) -> Expr:
    """Each column is the median of a cluster of the restarts' columns, scaled to one length."""
    rows, rank = bases[0].shape[0], int(bases[0].shape[1])
    stack = rowwise(side_by_side, *bases, shape=(rows, rank * len(bases)), symbol="[{}, ...]")
    gram = stack.T @ stack
    options: dict[str, Any] = {"rank": rank, "limit": outlier_distance, "seed": seed}
    weights = rowwise(cluster_columns, gram, shape=(stack.shape[1], rank), symbol="clusters", **options)
    return rowwise(medians, stack, weights, shape=(rows, rank), symbol="median({})")


def stability(G: Expr, bases: Sequence[Expr]) -> Expr:
    """For each column of G, its cosine with the nearest column of a basis, averaged over the bases."""
    first, *others = (
        rowwise(highest, B.T @ G / lengths(B).T / lengths(G), shape=(1, G.shape[1])) for B in bases
    )
    return sum(others, first) / len(bases)


def side_by_side(*bases: Array) -> Array:
    return np.hstack(bases)


def cluster_columns(gram: Array, rank: int, limit: float, seed: int) -> Array:
    """For each column, 0, or at its cluster the multiplier that gives it the cluster's median length."""
    sizes = np.sqrt(np.diag(gram))
    units = np.where(sizes > 0, sizes, np.inf)
    cosines = gram / np.outer(units, units)
    neighbours = max(int(NEIGHBOURS * len(gram) / rank), 1)
    distances = (
        np.sort(np.sqrt((2 - 2 * cosines).clip(0)), axis=1)[:, 1 : neighbours + 1].mean(axis=1).round(6)
    )
    kept = np.flatnonzero(distances <= max(limit, np.sort(distances)[rank - 1]))
    values, vectors = np.linalg.eigh(cosines[np.ix_(kept, kept)])
    points = vectors * np.sqrt(values.clip(0))  # which have those cosines
    weights = np.zeros((len(gram), rank))
    weights[kept] = nearest(points, best_centres(points, rank, seed))
    typical = [np.median(sizes[members > 0]) if members.any() else 0 for members in weights.T]
    return weights * typical / units[:, None]


def medians(stack: Array, weights: Array) -> Array:
    out = np.zeros((len(stack), weights.shape[1]), stack.dtype)
    for t, column in enumerate(weights.T):
        if len(members := np.flatnonzero(column)):
            out[:, t] = np.median(stack[:, members] * column[members], axis=1)
    return out


def highest(cosines: Array) -> Array:
    return cosines.max(axis=0, keepdims=True).clip(max=1)


def column_scores(X: Expr, usages: Expr) -> Expr:
    """The regression on `usages` of each column of X, as a share of its row's sum and then standardised."""
    count, weight = int(X.shape[0]), 1 / X.sum(1).astype("float64")
    U, X = usages.astype("float64"), X.astype("float64")
    mean = X.T @ weight / count
    deviation = sqrt(maximum((X * X).T @ (weight * weight) / count - mean * mean, 0))
    return ((X.T @ (U * weight) - mean @ U.sum(0)) / deviation) @ pseudo_inverse(U.T @ U)
