"""Scaling and ordering the components of factors."""

import numpy as np

from matrixops.expressions import Expr, elementwise, rowwise, sqrt


def lengths(F: Expr) -> Expr:
    """The Euclidean length of each column."""
    return sqrt((F * F).sum(0))


def heaviest_first(weights: Expr) -> Expr:
    """P such that the columns of F P are in falling order of weight."""
    return rowwise(permutation, weights, shape=(weights.shape[1], weights.shape[1]), symbol="P")


def permutation(weights: np.ndarray) -> np.ndarray:
    return np.eye(weights.size)[:, np.argsort(-weights[0], kind="stable")]


def signs(values: Expr) -> Expr:
    """1 or -1, never 0."""
    return elementwise("copysign", "sign({1})", 1, values)


def pseudo_inverse(gram: Expr) -> Expr:
    return rowwise(invert_gram, gram, shape=gram.shape, symbol="{}^+")


def invert_gram(gram: np.ndarray) -> np.ndarray:
    """With a unit diagonal first, so that a light component is not taken for a dependent one."""
    scale = np.sqrt(np.outer(np.diag(gram), np.diag(gram)))
    scale[scale == 0] = np.inf
    return np.linalg.pinv(gram / scale, rtol=1e-12, hermitian=True) / scale
