"""Products of tall, thin matrices. BLAS packs its operands first, which at small ranks doubles their cost."""

import numpy as np
from llvmlite.binding import get_host_cpu_features
from numpy.typing import DTypeLike

from matrixops import arrays
from matrixops.arrays import frozen
from matrixops.kernels.compiling import kernel
from matrixops.kernels.vectors import Lanes, add_to, lanes, load, prefetch, store, zero

# Four rows of a strip must fit the registers. The width changes the speed only, not the order of any sum.
STRIP_BYTES = 256 if get_host_cpu_features().get("avx512f") else 96
WIDEST = 128  # from here on, packing pays
FEWEST_ROWS = 256  # below this, the time saved is less than that of the call
DEPTH = 64  # terms of a sum at a time, so that their rows stay in the nearest cache
AHEAD = 512  # values; A comes in bursts, which the CPU does not foresee

Array = np.ndarray


def matmul(rows: Array, small: Array) -> Array:
    return _product(rows, small) if _suits(rows, small) else rows @ small


def add_gram(out: Array, A: Array, B: Array) -> None:
    """out += A^T B, in float64. Only short runs of terms are added up in float32."""
    if _suits(A, B):
        out += _product(A, B, turned=True, dtype=out.dtype)
    elif len(A) < FEWEST_ROWS or min(A.shape[1], B.shape[1]) == 1:
        out += A.T.astype(out.dtype, copy=False) @ B
    else:
        out += A.T @ B  # at these widths the rounding errors of so many entries cancel


def _suits(A: Array, B: Array) -> bool:
    return len(A) >= FEWEST_ROWS and min(B.shape) > 1 and max(A.shape[1], B.shape[1]) <= WIDEST


def _product(A: Array, B: Array, turned: bool = False, dtype: DTypeLike | None = None) -> Array:
    """A B, or A^T B if `turned`."""
    height, strides = (A.shape[1], (1, A.shape[1])) if turned else (len(A), (A.shape[1], 1))
    out, strip = arrays.empty((height, B.shape[1]), dtype or B.dtype), STRIP_BYTES // B.itemsize
    A, B = frozen(A).reshape(1, -1), frozen(B)
    for column in range(0, B.shape[1], strip):
        _multiply(A, *strides, B, out, column, lanes(min(strip, B.shape[1] - column)))
    return out


@kernel
def _multiply(A: Array, down: int, across: int, B: Array, out: Array, column: int, width: Lanes) -> None:
    last, flat = len(out) - 1, A[0]
    for first in range(0, len(B), DEPTH):
        for i in range(0, len(out), 4):
            j, k, m = min(i + 1, last), min(i + 2, last), min(i + 3, last)  # the last row may repeat
            a = b = c = d = zero(B, width)
            for t in range(first, min(first + DEPTH, len(B))):
                row, at = load(B, t, column, width), t * across
                prefetch(A, 0, i * down + 4 * t + AHEAD, (False,))
                a, b = a + flat[np.uint64(at + i * down)] * row, b + flat[np.uint64(at + j * down)] * row
                c, d = c + flat[np.uint64(at + k * down)] * row, d + flat[np.uint64(at + m * down)] * row
            if not first:
                store(out, i, column, a)
                store(out, j, column, b)
                store(out, k, column, c)
                store(out, m, column, d)
                continue
            add_to(out, i, column, a)
            if j > i:
                add_to(out, j, column, b)
            if k > j:
                add_to(out, k, column, c)
            if m > k:
                add_to(out, m, column, d)
