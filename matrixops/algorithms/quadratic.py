"""The exact minimum of x^T H x / 2 - b^T x + sum(l1 |x|), where chosen entries of x stay at or above zero.

Coordinate descent finds which entries are zero, and Newton steps settle the others. Descent alone would crawl
where components resemble each other. The result depends on H and b only, so rows cannot affect each other.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from matrixops.arrays import frozen
from matrixops.kernels.compiling import kernel

Array = np.ndarray
Weights = float | list[float]  # for all entries of x, or for each

TOL = 1e-10  # of the largest move in a sweep, relative to the first
DEPENDENT = 1e-11  # a pivot this small, relative to its diagonal, adds no direction
ROUNDS = 200
SWEEPS = 3  # before the first Newton step, which would otherwise drop entries one at a time


class Terms(NamedTuple):
    """One number for each entry of x."""

    l1: Array
    l2: Array  # for the caller to add to the diagonal of H
    floor: Array  # 0 or -inf

    @classmethod
    def of(cls, size: int, l1: Weights, l2: Weights, nonnegative: bool | list[bool]) -> Self:
        return cls(*(np.full(size, each, np.float64) for each in (l1, l2, np.where(nonnegative, 0, -np.inf))))


class Space(NamedTuple):
    """What a solve may scribble on."""

    slope: Array
    step: Array
    free: Array
    cholesky: Array

    @classmethod
    def of(cls, size: int) -> Self:
        return cls(np.empty(size), np.empty(size), np.empty(size, np.int64), np.empty((size, size)))


def solve_rows(target: Array, gram: Array, **options: Any) -> Array:
    terms, out = Terms.of(len(gram), **options), np.empty(target.shape)
    _solve_rows(gram + np.diag(terms.l2), frozen(target), terms, out, Space.of(len(gram)))
    return out


@kernel
def _solve_rows(H: Array, target: Array, terms: Terms, out: Array, space: Space) -> None:
    b = np.empty(len(H))
    for i in range(len(out)):
        for t in range(len(b)):
            b[t] = target[i, t]
        minimise(H, b, terms, out[i], space)


def each_row(start: Array, target: Array, triangles: Array, sweeps: int, **options: Any) -> Array:
    """Each row has the lower triangle of its own H. With `sweeps`, only so many are made, from `start`."""
    size, out = start.shape[1], start.astype(np.float64)
    _each_row(frozen(triangles), frozen(target), Terms.of(size, **options), sweeps, out, Space.of(size))
    return out


@kernel
def _each_row(triangles: Array, target: Array, terms: Terms, sweeps: int, out: Array, space: Space) -> None:
    size = out.shape[1]
    H, b, slope = np.empty((size, size)), np.empty(size), space.slope
    for i in range(len(out)):
        for t in range(size):
            for r in range(t + 1):
                H[t, r] = H[r, t] = triangles[i, t * (t + 1) // 2 + r]
            H[t, t] += terms.l2[t]
            b[t] = target[i, t]
        if not sweeps:
            minimise(H, b, terms, out[i], space)
            continue
        for t in range(size):
            slope[t] = -b[t]
            for r in range(size):
                slope[t] += H[t, r] * out[i, r]
        for _ in range(sweeps):
            _sweep(H, terms, out[i], slope)
        for t in range(size):
            if H[t, t] == 0:  # no entry says anything about it
                out[i, t] = 0


@kernel
def minimise(H: Array, b: Array, terms: Terms, x: Array, space: Space) -> None:
    slope, first = space.slope, 0.0
    for t in range(len(x)):
        x[t], slope[t] = 0.0, -b[t]
    for sweep in range(ROUNDS + len(x)):
        moved = _sweep(H, terms, x, slope)
        first = max(first, moved)
        if moved <= TOL**2 * first:
            return
        if sweep + 1 >= SWEEPS:
            while _newton(H, terms, x, space):
                pass


@kernel
def _sweep(H: Array, terms: Terms, x: Array, slope: Array) -> float:
    """Returns the square of the largest move, in the norm of H."""
    l1, floor, largest = terms.l1, terms.floor, 0.0
    for t in range(len(x)):
        if H[t, t] > 0:
            pull = H[t, t] * x[t] - slope[t]
            if pull > l1[t]:
                new = (pull - l1[t]) / H[t, t]
            elif pull < -l1[t] and floor[t] < 0:
                new = (pull + l1[t]) / H[t, t]
            else:
                new = 0.0
            change, x[t] = new - x[t], new
            if change != 0:
                largest = max(largest, change * change * H[t, t])
                for r in range(len(x)):
                    slope[r] += change * H[t, r]
    return largest


@kernel
def _newton(H: Array, terms: Terms, x: Array, space: Space) -> bool:
    """Move the non-zero entries towards their joint minimum. True if one reached zero on the way."""
    slope, step, free, L = space
    count = _factorize(H, x, free, L)
    for i in range(count):
        rest = -slope[free[i]] - np.sign(x[free[i]]) * terms.l1[free[i]]
        for j in range(i):
            rest -= L[i, j] * step[j]
        step[i] = rest * L[i, i]
    share, stopped = 1.0, -1
    for i in range(count - 1, -1, -1):
        rest, t = step[i], free[i]
        for j in range(i + 1, count):
            rest -= L[j, i] * step[j]
        step[i] = rest * L[i, i]
        if (terms.floor[t] == 0 or terms.l1[t] > 0) and -share * step[i] / x[t] > 1:
            share, stopped = -x[t] / step[i], t
    for i in range(count):
        t = free[i]
        change = -x[t] if t == stopped else max(share * step[i], terms.floor[t] - x[t])
        x[t] += change
        for r in range(len(x)):
            slope[r] += change * H[t, r]
    return stopped >= 0


@kernel
def _factorize(H: Array, x: Array, free: Array, L: Array) -> int:
    """Cholesky's factor of H over the independent non-zero entries, with its diagonal inverted."""
    count = 0
    for t in range(len(x)):
        if x[t] != 0:
            pivot = H[t, t]
            for j in range(count):
                rest = H[t, free[j]]
                for r in range(j):
                    rest -= L[count, r] * L[j, r]
                L[count, j] = rest * L[j, j]
                pivot -= L[count, j] ** 2
            if pivot > DEPENDENT * H[t, t]:
                L[count, count], free[count] = 1 / np.sqrt(pivot), t
                count += 1
    return count
