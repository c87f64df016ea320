"""The cells that a fit answers for, and the sums over them that its rules need.

Where all cells count, the rows of a factor share one Gram matrix. Where cells are missing, each row has its
own. Cells that are held out follow a pattern with few distinct Gram matrices, so they cost almost nothing.
"""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from matrixops.algorithms import hals
from matrixops.algorithms.mttkrp import fitted, mttkrp
from matrixops.algorithms.quadratic import each_row, solve_rows
from matrixops.algorithms.scaling import solve
from matrixops.expressions import Expr, maximum, row_numbers, rowwise, summed
from matrixops.job import reference, resolve
from matrixops.kernels import dense
from matrixops.kernels.hashing import scramble
from matrixops.kernels.rows import Sparse
from matrixops.matrix import Matrix
from matrixops.phases import origin

Array = np.ndarray
Factors = Sequence[Expr]

GROUPS = 10


def product(terms: Iterable[Expr]) -> Expr:
    return reduce(operator.mul, terms)


def _others(factors: Factors, mode: int) -> list[Expr]:
    return [factor for other, factor in enumerate(factors) if other != mode]


@dataclass(frozen=True)
class Cells:
    """All of them: absent cells are zeros. B is the Khatri-Rao product of the other modes' factors."""

    X: Expr

    @property
    def matrix(self) -> Matrix:
        return origin(self.X)

    @property
    def count(self) -> float:
        return math.prod(self.matrix.shape)

    def sums(self, factors: Factors, mode: int) -> Expr:
        """Of B's columns: one row for all, or one for each index of `mode`."""
        return product(V.sum(0) for V in _others(factors, mode))

    def total(self, factors: Factors) -> Expr:
        """The sum of the fit."""
        return product(U.sum(0) for U in factors).sum()

    def gram(self, factors: Factors, mode: int) -> Expr:
        return product(V.T @ V for V in _others(factors, mode))

    def fit_times(self, factors: Factors, mode: int) -> Expr:
        """The fit times B, as mttkrp() is X times B."""
        return factors[mode] @ self.gram(factors, mode)

    def squares(self, factors: Factors) -> Expr:
        """The sum of the squares of the fit."""
        return product(U.T @ U for U in factors).sum()

    def squared_error(self, factors: Factors) -> Expr:
        """Expanded, so that nothing is dense. Rounding can take that form below zero."""
        fit = (mttkrp(self.X, factors, len(factors) - 1) * factors[-1]).sum()
        return maximum(self.matrix.squares - 2 * fit + self.squares(factors), 0)

    def sweep(self, factors: Factors, mode: int, l1: float, l2: float, times: int = 1) -> Expr:
        """The factor of `mode` after so many sweeps of HALS."""
        target = mttkrp(self.X, factors, mode) - l1
        return hals.sweep(factors[mode], target, _ridged(self.gram(factors, mode), l2), times)

    def solve(self, factors: Factors, mode: int, l2: float) -> Expr:
        """The least-squares factor of `mode`, of either sign."""
        return solve(mttkrp(self.X, factors, mode), _ridged(self.gram(factors, mode), l2))


def _ridged(grams: Expr, l2: float) -> Expr:
    """l2 on the diagonal of each of a stack of Gram matrices."""
    height, rank = map(int, grams.shape)
    return grams + np.tile(l2 * np.eye(rank), (height // rank, 1)) if l2 else grams


@dataclass(frozen=True)
class Listed(Cells):
    """Those that X has an entry for: absent cells are missing."""

    @property
    def count(self) -> float:
        return self.matrix.entries

    @property
    def mask(self) -> Expr:
        return rowwise(ones_at_entries, self.X, shape=self.X.shape, symbol="M")

    def sums(self, factors: Factors, mode: int) -> Expr:
        return mttkrp(self.mask, factors, mode)

    def total(self, factors: Factors) -> Expr:
        return (self.sums(factors, 0) * factors[0]).sum()

    def gram(self, factors: Factors, mode: int) -> Expr:
        """In each row, the lower triangle of that row's own."""
        width = triangle(int(factors[0].shape[1]))
        products = [rowwise(pairs, V.astype("float64"), shape=(V.shape[0], width)) for V in factors]
        return mttkrp(self.mask, products, mode)

    def fit_times(self, factors: Factors, mode: int) -> Expr:
        return mttkrp(fitted(self.X, factors), factors, mode)

    def squared_error(self, factors: Factors) -> Expr:
        residual = self.X - fitted(self.X, factors)
        return (residual * residual).sum()

    def sweep(self, factors: Factors, mode: int, l1: float, l2: float, times: int = 1) -> Expr:
        return self._each_row(factors, mode, l1=l1, l2=l2, nonnegative=True, sweeps=times)

    def solve(self, factors: Factors, mode: int, l2: float) -> Expr:
        return self._each_row(factors, mode, l1=0, l2=l2, nonnegative=False, sweeps=0)

    def _each_row(self, factors: Factors, mode: int, **options: Any) -> Expr:
        U = factors[mode]
        terms = U, mttkrp(self.X, factors, mode), self.gram(factors, mode)
        return rowwise(each_row, *terms, shape=U.shape, symbol="solve({1})", **options).astype(U.dtype)


def triangle(rank: int) -> int:
    return rank * (rank + 1) // 2


def ones_at_entries(X: Sparse) -> Sparse:
    return X.with_values(np.ones_like(X.values))


def pairs(V: Array) -> Array:
    first, second = np.nonzero(np.tri(V.shape[1], dtype=bool))
    return V.take(first, axis=1) * V.take(second, axis=1)


@dataclass(frozen=True)
class Withheld(Cells):
    """All but those that is_withheld() picks, at which X must have no entry."""

    seed: int

    def _table(self, factors: Factors, mode: int, squared: bool) -> Expr:
        """A stack of sums or Gram matrices, one for each group of `mode`."""
        rank = int(factors[0].shape[1])
        shape = GROUPS * (rank if squared else 1), rank
        options: dict[str, Any] = {"seed": self.seed, "squared": squared}
        tables = [
            summed(add_by_group, V, row_numbers(V.shape[0]), shape=shape, mode=other, **options)
            for other, V in enumerate(factors)
            if other != mode
        ]
        return rowwise(over_kept_cells, *tables, shape=shape)

    def _by_group(self, function: Any, mode: int, table: Expr, *talls: Expr, **options: Any) -> Expr:
        rows, options = row_numbers(talls[0].shape[0]), {"options": options, "seed": self.seed, "mode": mode}
        return rowwise(
            by_group, table, rows, *talls, shape=talls[0].shape, each=reference(function), **options
        )

    def sums(self, factors: Factors, mode: int) -> Expr:
        axis, dtype = factors[mode].shape[0], factors[mode].dtype
        H = rowwise(group_indicator, row_numbers(axis), shape=(axis, GROUPS), mode=mode, seed=self.seed)
        return H.astype(dtype) @ self._table(factors, mode, False)

    def total(self, factors: Factors) -> Expr:
        return (self.sums(factors, 0) * factors[0]).sum()

    def gram(self, factors: Factors, mode: int) -> Expr:
        return self._table(factors, mode, True)

    def fit_times(self, factors: Factors, mode: int) -> Expr:
        return self._by_group(dense.matmul, mode, self.gram(factors, mode), factors[mode])

    def squares(self, factors: Factors) -> Expr:
        return (self.fit_times(factors, len(factors) - 1) * factors[-1]).sum()

    def sweep(self, factors: Factors, mode: int, l1: float, l2: float, times: int = 1) -> Expr:
        grams, target = _ridged(self.gram(factors, mode), l2), mttkrp(self.X, factors, mode) - l1
        return self._by_group(hals.sweep_rows, mode, grams, factors[mode], target, times=times)

    def solve(self, factors: Factors, mode: int, l2: float) -> Expr:
        grams = self.gram([V.astype("float64") for V in factors], mode)
        target = mttkrp(self.X, factors, mode).astype("float64")
        solved = self._by_group(solve_rows, mode, grams, target, l1=0, l2=l2, nonnegative=False)
        return solved.astype(factors[mode].dtype)


def cells_of(X: Expr, absent: str) -> Cells:
    if absent == "missing":
        return Listed(X)
    seed = origin(X).details.get("withheld")
    return Cells(X) if seed is None else Withheld(X, seed)


def groups(indices: Array, mode: int, seed: int) -> Array:
    """Every run of GROUPS indices has one of each group, so that a short mode is evenly split too."""
    key = scramble(scramble(np.array([seed + 1], np.uint64)) + np.uint64(mode))
    turns = scramble(key + (indices // GROUPS).astype(np.uint64)) % np.uint64(GROUPS)
    return (indices + turns.astype(np.int64)) % GROUPS


def is_withheld(cells: Sequence[Array], seed: int) -> Array:
    """For cells given by their indices in each mode. Every row and column loses one cell in GROUPS."""
    return reduce(np.add, (groups(indices, mode, seed) for mode, indices in enumerate(cells))) % GROUPS == 0


def _members(rows: range, mode: int, seed: int) -> list[Array]:
    found = groups(np.arange(rows.start, rows.stop), mode, seed)
    return [np.flatnonzero(found == group) for group in range(GROUPS)]


def add_by_group(out: Array, V: Array, rows: range, mode: int, seed: int, squared: bool) -> None:
    for share, members in zip(np.split(out, GROUPS), _members(rows, mode, seed), strict=True):
        own = V.take(members, axis=0).astype(np.float64, copy=False)
        share += own.T @ own if squared else own.sum(axis=0)


def over_kept_cells(*tables: Array) -> Array:
    """From each other mode's sums by group, their products over the cells that each group keeps."""

    def convolved(A: Array, B: Array) -> Array:
        return np.sum([A[shift] * np.roll(B, shift, axis=0) for shift in range(GROUPS)], axis=0)

    by_sum = reduce(convolved, (table.reshape(GROUPS, -1) for table in tables))
    is_kept = np.add.outer(np.arange(GROUPS), np.arange(GROUPS)) % GROUPS != 0
    return (is_kept @ by_sum).reshape(tables[0].shape)


def by_group(
    table: Array, rows: range, *talls: Array, each: str, options: dict[str, Any], mode: int, seed: int
) -> Array:
    """`each(*talls, part, **options)` on the rows of each group, with that group's part of the table."""
    out = np.empty(talls[0].shape, talls[0].dtype)
    for part, members in zip(np.split(table, GROUPS), _members(rows, mode, seed), strict=True):
        out[members] = resolve(each)(*(tall.take(members, axis=0) for tall in talls), part, **options)
    return out


def group_indicator(rows: range, mode: int, seed: int) -> Array:
    return np.eye(GROUPS, dtype=np.float32)[groups(np.arange(rows.start, rows.stop), mode, seed)]
