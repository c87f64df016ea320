"""Which block each index belongs to, and which blocks meet in each subepoch.

Each mode is dealt into d blocks. The entries whose indices lie in one block of every mode form a patch.
A stratum is d patches that share no block, so they can be visited at the same time.
"""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from matrixops.kernels.hashing import scramble

Patch = tuple[int, ...]  # a block of each mode


@register_jitable
def rotation(row: Any, d: Any) -> Any:
    """Index i is row i // d of block (i + rotation(i // d)) % d.

    Consecutive indices go to different blocks, which balances ids that are sorted by popularity. The rotation
    does the same for periodic ones. Neither needs a table.
    """
    return ((scramble(row) >> np.uint64(32)) * d) >> np.uint64(32)


def rows_of(block: int, size: int, d: int) -> np.ndarray:
    """The indices in a block, in the order of its rows."""
    rounds = np.arange(-(-size // d), dtype=np.uint64)
    rows = rounds.astype(np.int64) * d + (block - rotation(rounds, np.uint64(d)).astype(np.int64)) % d
    return rows[rows < size].astype(np.int32)


def stratum(number: int, order: int, d: int) -> list[Patch]:
    """One of the d^(order - 1) strata. Its patch b has block b of the first mode."""
    shifts = [0, *(number // d**place % d for place in range(order - 1))]
    return [tuple((block + shift) % d for shift in shifts) for block in range(d)]


def subepochs(orders: list[int], d: int) -> int:
    return d ** (max(orders) - 1)


def visits(
    subepoch: int, orders: list[int], shared: list[int], d: int, meets: list[int]
) -> list[list[Patch | None]]:
    """For each of d workers, its patch of each data set. A set's mode `shared` is the first set's `meets`.

    A set with fewer strata has them spread over the epoch, and every set has one in the last subepoch.
    """
    workers: list[list[Patch | None]] = [[None] * len(orders) for _ in range(d)]
    holders: dict[tuple[int, int], int] = {}  # the worker that has a mode's block of the first set
    for which, (order, mode) in enumerate(zip(orders, shared, strict=True)):
        period = subepochs(orders, d) // d ** (order - 1)
        if subepoch % period == period - 1:
            for patch in stratum(subepoch // period, order, d):
                worker = holders.get((meets[which], patch[mode]), patch[mode])
                workers[worker][which] = patch
                if not which:
                    holders |= dict.fromkeys(enumerate(patch), worker)
    return workers


def patch_number(patch: Patch, d: int) -> int:
    return sum(block * d**place for place, block in enumerate(reversed(patch)))


def patch_at(number: int, order: int, d: int) -> Patch:
    return tuple(number // d**place % d for place in reversed(range(order)))
