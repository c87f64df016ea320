"""Scaling, ordering and solving for the components of factors."""

import numpy as np

from matrixops.expressions import Expr, elementwise, rowwise, sqrt

NEGLIGIBLE = {"float64": 1e-12, "float32": 1e-6}  # of a Gram matrix's largest eigenvalue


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


def solve(target: Expr, gram: Expr) -> Expr:
    """target gram^+, in float64, because rounding an inverse multiplies the error by its condition."""
    return (target.astype("float64") @ pseudo_inverse(gram, target.dtype)).astype(target.dtype)


def pseudo_inverse(gram: Expr, dtype: str = "float64") -> Expr:
    """`dtype` is that of the factors behind `gram`. Eigenvalues within its rounding count as zero."""
    return rowwise(invert_gram, gram, shape=gram.shape, symbol="{}^+", rtol=NEGLIGIBLE[dtype])


def invert_gram(gram: np.ndarray, rtol: float) -> np.ndarray:
    """With a unit diagonal first, so that a light component is not taken for a dependent one."""
    scale = np.sqrt(np.outer(np.diag(gram), np.diag(gram)))
    scale[scale == 0] = np.inf
    return np.linalg.pinv(gram / scale, rtol=rtol, hermitian=True) / scale
