"""Products of tall, thin matrices. BLAS packs its operands first, which at small ranks doubles their cost."""

import numpy as np
from llvmlite.binding import get_host_cpu_features

from matrixops import arrays
from matrixops.arrays import frozen
from matrixops.kernels.compiling import kernel
from matrixops.kernels.vectors import Lanes, lanes, load, prefetch, store, zero

# Four rows of a strip must fit the registers. The width changes the speed only, not the order of any sum.
STRIP_BYTES = 256 if get_host_cpu_features().get("avx512f") else 96
WIDEST = 128  # from here on, packing pays
FEWEST_ROWS = 256  # below this, the time saved is less than that of the call
DEPTH = 64  # terms of a sum at a time, so that their rows stay in the nearest cache
AHEAD = 512  # values; A comes in bursts, which the CPU does not foresee

Array = np.ndarray


def matmul(rows: Array, small: Array) -> Array:
    if not _suits(rows, small):
        return rows @ small
    return _product(rows, (rows.shape[1], 1), small, len(rows))


def add_gram(out: Array, A: Array, B: Array) -> None:
    """out += A^T B"""
    out += _product(A, (1, A.shape[1]), B, A.shape[1]) if _suits(A, B) else A.T @ B


def _suits(A: Array, B: Array) -> bool:
    return len(A) >= FEWEST_ROWS and min(B.shape) > 1 and max(A.shape[1], B.shape[1]) <= WIDEST


def _product(A: Array, steps: tuple[int, int], B: Array, height: int) -> Array:
    """With A's steps between rows and between columns, one kernel serves A and its transpose."""
    out, step = arrays.empty((height, B.shape[1]), B.dtype), STRIP_BYTES // B.itemsize
    A, B = frozen(A).reshape(1, -1), frozen(B)
    for column in range(0, B.shape[1], step):
        _multiply(A, *steps, B, out, column, lanes(min(step, B.shape[1] - column)))
    return out


@kernel
def _multiply(A: Array, down: int, across: int, B: Array, out: Array, column: int, width: Lanes) -> None:
    last, flat = len(out) - 1, A[0]
    for first in range(0, len(B), DEPTH):
        for i in range(0, len(out), 4):
            j, k, m = min(i + 1, last), min(i + 2, last), min(i + 3, last)  # the last row may repeat
            a = b = c = d = zero(B, width)
            if first:
                a, b = load(out, i, column, width), load(out, j, column, width)
                c, d = load(out, k, column, width), load(out, m, column, width)
            for t in range(first, min(first + DEPTH, len(B))):
                row, at = load(B, t, column, width), t * across
                prefetch(A, 0, i * down + 4 * t + AHEAD, (False,))
                a, b = a + flat[np.uint64(at + i * down)] * row, b + flat[np.uint64(at + j * down)] * row
                c, d = c + flat[np.uint64(at + k * down)] * row, d + flat[np.uint64(at + m * down)] * row
            store(out, i, column, a)
            store(out, j, column, b)
            store(out, k, column, c)
            store(out, m, column, d)
