"""How good lists are, given the items that their rows turned out to want."""

import numpy as np

from matrixops.kernels.rows import row_of_entries
from matrixops.scoring.ranking import Seen

Array = np.ndarray

MEASURES = ("precision", "recall", "ndcg")


def gains(best: Array, wanted: Seen, top: int) -> Array:
    """The sum of each of MEASURES over some rows, which all want an item. `best` is from best_unseen()."""
    indptr, items = wanted
    counts, discounts = np.diff(indptr), 1 / np.log2(np.arange(2, top + 2))
    keys = row_of_entries(indptr).astype(np.int64) << 32 | items
    hits = np.isin(np.arange(len(best))[:, None] << 32 | best, keys)
    found, ideal = hits.sum(axis=1), np.cumsum(discounts)[np.minimum(counts, top) - 1]
    return np.array([found / top, found / counts, hits @ discounts[: best.shape[1]] / ideal]).sum(axis=1)


def of_rows(lists: Seen, chosen: Array) -> Seen:
    """The items of the rows that a mask chooses."""
    counts = np.diff(lists[0])
    return np.concatenate([[0], np.cumsum(counts[chosen])]), lists[1][np.repeat(chosen, counts)]
