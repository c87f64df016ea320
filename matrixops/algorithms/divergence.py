"""The generalised Kullback-Leibler divergence of a matrix or tensor from its factors, and a step down it."""

from collections.abc import Sequence

import numpy as np

from matrixops.algorithms.mttkrp import fitted, mttkrp
from matrixops.algorithms.observed import Cells
from matrixops.arrays import frozen
from matrixops.expressions import Expr, maximum, rowwise, summed
from matrixops.kernels import entrywise
from matrixops.kernels.compiling import kernel
from matrixops.kernels.rows import Piece, Sparse, stored_values

Array = np.ndarray

LEAST_SHARE = 0.1  # of a value that is left after one Newton step


def divergence(cells: Cells, factors: Sequence[Expr], slack: float = 0) -> Expr:
    """The sum of x log(x / (p + slack)) - x + p, where p is the fit."""
    X = cells.X
    if slack:
        ratios = rowwise(slack_ratios, X, fitted(X, factors, under=True), shape=X.shape, slack=slack)
    else:
        ratios = fitted(X, factors, under=True)
    logs = summed(entrywise.add_x_log_y, X, ratios, shape=(1, 1), symbol="sum({} log {})")
    return maximum(logs - cells.matrix.total + cells.total(factors), 0)


def slack_ratios(X: Piece, ratios: Piece, slack: float) -> Piece:
    """x / (p + slack) from x / p, which is 0 where p is."""
    x = stored_values(X).astype(np.float64)
    values = x / (entrywise.divide(x, stored_values(ratios)) + slack)
    return X.with_values(values) if isinstance(X, Sparse) else values


def newton_step(
    cells: Cells, factors: Sequence[Expr], mode: int, l1: float, l2: float, damping: Expr
) -> Expr:
    """A new factor for `mode`, by a diagonal Newton method after Van hamme (2013).

    Each value takes the longer of two steps: Lee and Seung's, which is safe but crawls near zero, and
    Newton's over `damping`. Each row then takes its best scale, since the steps overshoot most that way.
    """
    X, U = cells.X, factors[mode]
    ratios = fitted(X, factors, under=True)
    pull = mttkrp(ratios, factors, mode)
    curvature = mttkrp(ratios * ratios / X, [V * V for V in factors], mode)
    terms = U, pull, curvature, cells.sums(factors, mode) + l1, damping
    return rowwise(newton_rows, *terms, shape=U.shape, symbol="newton({}, {})", l2=l2)


def newton_rows(U: Array, pull: Array, curvature: Array, costs: Array, damping: Array, l2: float) -> Array:
    out, floor = np.empty(U.shape, U.dtype), float(np.finfo(U.dtype).eps)
    _newton(*map(frozen, (U, pull, curvature, costs)), float(damping.item()), float(l2), floor, out)
    return out


@kernel
def _newton(
    U: Array, pull: Array, curvature: Array, costs: Array, damping: float, l2: float, floor: float, out: Array
) -> None:
    """The gradient is cost + l2 u - pull. `costs` has one row for all, or one for each."""
    for i in range(len(U)):
        own = min(i, len(costs) - 1)
        mass = linear = square = 0.0  # the mass is the sum of the row's entries
        for t in range(U.shape[1]):
            u, push, bend = U[i, t], costs[own, t] + l2 * U[i, t], damping * curvature[i, t] + l2
            new = u * (pull[i, t] / push) if push > 0 else 0.0
            if bend > 0:
                newton = max(u + (pull[i, t] - push) / bend, LEAST_SHARE * u)
                new = max(new, newton) if pull[i, t] > push else min(new, newton)
            out[i, t] = new
            mass, linear, square = (
                mass + u * pull[i, t],
                linear + costs[own, t] * new,
                square + l2 * new * new,
            )
        scale = 2 * mass / (linear + np.sqrt(linear * linear + 4 * square * mass)) if linear > 0 else 0.0
        for t in range(U.shape[1]):  # the floor keeps fitted values above zero, and clear of slow subnormals
            out[i, t] = max(scale * out[i, t], floor * mass / costs[own, t]) if costs[own, t] > 0 else 0
