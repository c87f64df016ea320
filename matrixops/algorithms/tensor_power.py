"""A spectral start for CP: the tensor power method on all components at once.

Each mode's columns are kept orthogonal, so that no two of them go after the same component. This is the
orthogonalised ALS of Sharan and Valiant (2017). On a matrix it is subspace iteration.
"""

from collections.abc import Sequence

import numpy as np

from matrixops.algorithms.mttkrp import mttkrp
from matrixops.algorithms.scaling import lengths
from matrixops.expressions import Expr, Shape, maximum, rowwise, uniform

PASSES = 4  # over every mode
NOISE = 0.01  # of a column's length; it separates columns that are equal, and fills those that are zero
DEPENDENT = 1e-10  # the squared sine of the angle below which a column lies in the span of earlier ones


def spectral_factors(X: Expr, shapes: Sequence[Shape], seed: int, nonnegative: bool) -> list[Expr]:
    """Factors at the scale of X, in float64."""
    noise = [uniform(shape, "float64", seed, mode) for mode, shape in enumerate(shapes)]
    factors = [U - 0.5 for U in noise]
    for mode in [*range(len(shapes))] * PASSES:
        target = mttkrp(X, factors, mode)
        gram = target.T @ target
        factors[mode] = target @ rowwise(gram_schmidt, gram, shape=gram.shape, symbol="orth({})")
    weights = (target * factors[-1]).sum(0)
    size = maximum(weights, weights.sum() * 1e-9) ** (1 / len(shapes))
    if nonnegative:
        factors = [abs(U) for U in factors]
    return [(U + N * (NOISE / lengths(N))) * size for U, N in zip(factors, noise, strict=True)]


def gram_schmidt(gram: np.ndarray) -> np.ndarray:
    """R such that Z R has unit columns, each orthogonal to those before it if it can be, given Z^T Z."""
    scale = np.sqrt(np.diag(gram))
    scale[scale == 0] = np.inf
    cosines, R = gram / np.outer(scale, scale), np.eye(len(gram))
    basis = np.zeros_like(R)  # the columns of R that are orthogonal
    for t in range(len(gram)):
        shares = cosines[t] @ basis
        if (rest := cosines[t, t] - shares @ shares) > DEPENDENT:
            R[:, t] = basis[:, t] = (R[:, t] - basis @ shares) / np.sqrt(rest)
    return R / scale[:, None]
