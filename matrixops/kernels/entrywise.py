"""What the nodes of an expression compute on a piece of rows, other than products with X."""

from typing import Any

import numpy as np

from matrixops.arrays import frozen
from matrixops.kernels.compiling import kernel
from matrixops.kernels.rows import Piece, Sparse, stored_values

RUN = 256  # terms that float32 adds up before float64 takes over


def literal(values: list[list[float]]) -> np.ndarray:
    return np.array(values, np.float64)


def numbers(size: int) -> range:
    return range(size)


def cast(piece: Piece, dtype: str) -> Piece:
    values = stored_values(piece).astype(dtype)
    return piece.with_values(values) if isinstance(piece, Sparse) else values


def transpose(small: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(small.T)


def uniform(rows: range, width: int, seed: list[int], dtype: str) -> np.ndarray:
    """Uniform on [0, 1). A row's numbers depend on its place in the matrix, not on the blocks."""
    bits = np.random.PCG64(seed).advance(rows.start * width)
    return np.random.Generator(bits).random((len(rows), width)).astype(dtype, copy=False)


def elementwise(*pieces: Piece, operation: str) -> Piece:
    function = OPERATIONS.get(operation) or getattr(np, operation)
    pattern = next((piece for piece in pieces if isinstance(piece, Sparse)), None)
    operands = pieces if pattern is None else [stored_values(piece).reshape(-1) for piece in pieces]
    result = function(*operands)
    if result.dtype == bool:
        result = result.astype(np.result_type(*operands))
    return result if pattern is None else pattern.with_values(result)


def divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a / b, and 0 where b is 0. An epsilon would make the result depend on the scale of the data."""
    if a.shape != b.shape:
        return a / np.where(b == 0, np.inf, b)
    return _flat(_divide, a, b)


def _flat(compute: Any, *operands: np.ndarray, **options: Any) -> np.ndarray:
    if any(operand.shape != operands[0].shape for operand in operands):
        operands = np.broadcast_arrays(*operands)
    out = np.empty(operands[0].shape, np.result_type(*operands))
    compute(out.reshape(-1), *(frozen(operand).reshape(-1) for operand in operands), *options.values())
    return out


@kernel
def _divide(out: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    for p in range(len(out)):
        out[p] = a[p] / b[p] if b[p] != 0 else 0


@kernel
def _update(out: np.ndarray, a: np.ndarray, b: np.ndarray, c: np.ndarray, root: bool) -> None:
    """a b / c or a sqrt(b / c), in one pass. Values that decay become 0 before they are slow subnormals."""
    tiny = np.finfo(out.dtype).tiny
    for p in range(len(out)):
        if root:  # two roots, because b / c could overflow
            value = a[p] * (np.sqrt(-b[p] if c[p] < 0 else b[p]) / np.sqrt(abs(c[p])))
        else:
            value = a[p] * b[p] / c[p]
        out[p] = 0 if (c[p] == 0) | (abs(value) < tiny) else value


OPERATIONS: dict[str, Any] = {
    "divide": divide,
    "update": lambda a, b, c: _flat(_update, a, b, c, root=False),
    "root_update": lambda a, b, c: _flat(_update, a, b, c, root=True),
}


def sum_small(small: np.ndarray, axis: int | None) -> np.ndarray:
    return small.sum(axis, keepdims=True)


def add_columns(out: np.ndarray, A: np.ndarray) -> None:
    if A.dtype == np.float32:
        runs, A = _runs(A)
        out += (np.ones(RUN, A.dtype) @ runs).sum(0, np.float64)
    out += np.ones(len(A)) @ A


def add_all(out: np.ndarray, A: Piece) -> None:
    out += stored_values(A).sum(dtype=np.float64)


def add_inner(out: np.ndarray, A: Piece, B: Piece) -> None:
    a, b = stored_values(A).reshape(-1), stored_values(B).reshape(-1)
    if a.dtype == b.dtype == np.float32:
        (a_runs, a), (b_runs, b) = _runs(a), _runs(b)
        out += np.vecdot(a_runs, b_runs).sum(dtype=np.float64)
    out += np.dot(a.astype(np.float64, copy=False), b)


def _runs(A: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Runs of rows that are short enough to add up in float32, and the rows left over."""
    count = len(A) // RUN
    return A[: count * RUN].reshape(count, RUN, *A.shape[1:]), A[count * RUN :]


def add_x_log_y(out: np.ndarray, X: Piece, Y: Piece) -> None:
    """For Y = X / P. Where X has a value and Y is 0, P was 0 and the true term is infinite."""
    x, y = stored_values(X), stored_values(Y)
    if y.min(initial=1) == 0:
        if np.any(x[y == 0] > np.sqrt(np.finfo(x.dtype).tiny)):  # a smaller x may have only underflowed
            out += np.inf
        y = np.where(y == 0, 1, y)
    add_inner(out, x, np.log(y))
