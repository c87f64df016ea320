"""A randomized SVD (Halko, Martinsson and Tropp, 2011) as an expression, and the NNDSVD start built on it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from matrixops.algorithms.scaling import lengths, signs
from matrixops.expressions import Expr, maximum, rowwise, sqrt, uniform

OVERSAMPLING = 10
PASSES = 4  # with fewer, close singular values mix, and text often starts in a poor basin


class SVD(NamedTuple):
    US: Expr  # the left vectors times the singular values: the rows of X, projected
    values: Expr  # 1 x rank
    V: Expr


def randomized_svd(X: Expr, rank: int, seed: int) -> SVD:
    """Subspace iteration. Directions beyond the numerical rank come out as zeros.

    It works in float64 whatever X is, because a pass squares the ratios of the singular values.
    """
    width = min(rank + OVERSAMPLING, *map(int, X.shape))
    assert X.matrix
    norm = math.sqrt(X.matrix.squares)  # Y is kept near 1, or Z^T Z would have the fourth power of X's scale
    Y = uniform((X.shape[1], width), "float64", seed, 100) - 0.5
    for _ in range(PASSES):
        Z = X @ Y
        Y = (X.T @ Z) @ (_small(whitening, Z.T @ Z, width) / norm)  # X^T Q, where Q spans Z
    turn = _small(leading_vectors, Y.T @ Y, rank, count=rank)
    values = sqrt((turn * (Y.T @ Y @ turn)).sum(0))
    return SVD(X @ Y @ (turn / values), values * norm, Y @ (turn / values))


def _small(function: Callable[..., Any], gram: Expr, width: int, **options: Any) -> Expr:
    return rowwise(function, gram, shape=(gram.shape[0], width), symbol="eig({})", **options)


def whitening(gram: np.ndarray) -> np.ndarray:
    """R such that Z R is orthonormal, given Z^T Z."""
    scale = np.sqrt(np.diag(gram))
    scale[scale == 0] = np.inf
    values, vectors = _eigen(gram / np.outer(scale, scale))
    kept = values > values[0] * np.finfo(float).eps * len(gram)
    return vectors / scale[:, None] / np.sqrt(np.where(kept, values, np.inf))


def leading_vectors(gram: np.ndarray, count: int) -> np.ndarray:
    values, vectors = _eigen(gram)
    kept = vectors * (values > values[0] * np.finfo(float).eps * len(gram))
    return kept @ np.eye(len(gram), count)


def _eigen(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Largest first, with signs that rounding does not change."""
    values, vectors = np.linalg.eigh(gram)
    flips = np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(len(gram))])
    return values[::-1], (vectors * flips)[:, ::-1]


def nndsvd(svd: SVD) -> tuple[Expr, Expr]:
    """Boutsidis and Gallopoulos (2008): of each singular pair, the heavier of its two one-signed parts."""

    def weight(sign: Expr | float) -> Expr:
        return lengths(maximum(svd.US * sign, 0)) * lengths(maximum(svd.V * sign, 0))

    sign = signs(weight(1) - weight(-1))
    F, G = maximum(svd.US * sign, 0), maximum(svd.V * sign, 0)
    balance = sqrt(svd.values)
    return F / balance, G * balance
