"""One sweep of hierarchical alternating least squares (Cichocki and Phan, 2009) over a factor's rows."""

import numpy as np

from matrixops import arrays
from matrixops.arrays import frozen
from matrixops.expressions import Expr, rowwise
from matrixops.kernels.compiling import kernel
from matrixops.kernels.vectors import Lanes, lanes, load, maximum, store

PANEL_BYTES = 256  # of one column at a time


def sweep(F: Expr, target: Expr, gram: Expr, times: int = 1) -> Expr:
    """Minimise tr(F gram F^T) - 2 tr(F target^T) over each column of F >= 0 in turn, `times` over."""
    return rowwise(sweep_rows, F, target, gram, shape=F.shape, symbol="sweep({}, {}, {})", times=times)


def sweep_rows(F: np.ndarray, target: np.ndarray, gram: np.ndarray, times: int) -> np.ndarray:
    out, width = arrays.empty(F.shape, F.dtype), PANEL_BYTES // F.itemsize
    panels = arrays.zeros((2, F.shape[1], width), F.dtype)
    _sweep(frozen(F), frozen(target), frozen(gram), out, times, panels[0], panels[1], lanes(width))
    return out


@kernel
def _sweep(
    F: np.ndarray, target: np.ndarray, gram: np.ndarray, out: np.ndarray,
    times: int, columns: np.ndarray, targets: np.ndarray, width: Lanes,
) -> None:  # fmt: skip
    """A row's columns depend on each other, but rows do not. So the lanes are rows, in a transposed panel."""
    rank = F.shape[1]
    for first in range(0, len(F), len(width)):
        count = min(len(width), len(F) - first)
        for i in range(count):
            row, aim = F[first + i], target[first + i]
            for t in range(rank):
                columns[t, i], targets[t, i] = row[t], aim[t]
        for _ in range(times):
            for t in range(rank):
                if gram[t, t] > 0:
                    rest = load(targets, t, 0, width)
                    for r in range(rank):
                        if r != t:
                            rest = rest - gram[r, t] * load(columns, r, 0, width)
                    store(columns, t, 0, maximum(rest * (1 / gram[t, t]), 0))
        for i in range(count):
            result = out[first + i]
            for t in range(rank):
                result[t] = columns[t, i]
