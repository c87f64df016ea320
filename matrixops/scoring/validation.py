"""Scores factors by how highly they rank entries that were withheld from them, inside a fit."""

import numpy as np

from matrixops.expressions import Expr, row_numbers, rowwise, summed
from matrixops.ingest import rows
from matrixops.kernels.rows import Piece, Sparse, Tiles, to_block
from matrixops.scoring.gains import MEASURES, gains, of_rows
from matrixops.scoring.holdout import is_held
from matrixops.scoring.ranking import best_unseen
from matrixops.storage.blocks import Block

Array = np.ndarray

SHARE = 0.2  # of the entries of the rows that are scored
ROWS = 10_000  # about so many are scored, since each costs a score for every item
TOP = 10


def training(X: Expr, seed: int) -> Expr:
    """X with zeros in place of the withheld entries."""
    numbers, row_share = row_numbers(X.shape[0]), ROWS / int(X.shape[0])
    return rowwise(withhold, X, numbers, shape=X.shape, symbol="train({})", seed=seed, row_share=row_share)


def scores(X: Expr, U: Expr, V: Expr, seed: int) -> Expr:
    """One row: the sum of each of MEASURES over the rows that have withheld entries, and their count."""
    given, row_share = (X, row_numbers(X.shape[0]), U, V), ROWS / int(X.shape[0])
    shape = (1, len(MEASURES) + 1)
    return summed(add_gains, *given, shape=shape, symbol="NDCG", whole=(3,), seed=seed, row_share=row_share)


def _withheld(X: Piece, numbers: range, seed: int, row_share: float) -> tuple[Block, Array]:
    block = rows.sparse(to_block(X), keep_zeros=False)
    held = np.repeat(is_held([np.array(numbers)], seed, row_share), np.diff(block["indptr"]))
    held[held] = is_held([rows.row_of_each(block)[held] + numbers.start, block["indices"][held]], seed, SHARE)
    return block, held


def withhold(X: Piece, numbers: range, seed: int, row_share: float) -> Piece:
    block, held = _withheld(X, numbers, seed, row_share)
    return Sparse(**block).with_values(np.where(held, 0, block["values"]))


def add_gains(out: Array, X: Piece, numbers: range, U: Array, V: Tiles, seed: int, row_share: float) -> None:
    block, held = _withheld(X, numbers, seed, row_share)
    wanted, seen = (
        (part["indptr"], part["indices"]) for part in (rows.select(block, m) for m in (held, ~held))
    )
    if (chosen := np.diff(wanted[0]) > 0).any():
        best, _ = best_unseen(U[chosen], V, of_rows(seen, chosen), TOP)
        out += [*gains(best, of_rows(wanted, chosen), TOP), len(best)]
