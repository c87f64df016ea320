"""Each row's best unseen items. Scores exist only a few vector registers at a time."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from llvmlite.binding import get_host_cpu_features

from matrixops import arrays
from matrixops.arrays import frozen
from matrixops.budget import Budget
from matrixops.ingest import rows
from matrixops.job import Context, Job, reference
from matrixops.kernels.compiling import kernel
from matrixops.kernels.rows import Tiles
from matrixops.kernels.vectors import Lanes, lanes, load, maximum, store, total, zero
from matrixops.scoring.cells import folders_of
from matrixops.storage.blocks import Block
from matrixops.storage.stores import Store
from matrixops.tiling import StoredFactor

Array = np.ndarray
Seen = tuple[Array, Array]  # indptr, and each row's items in rising order

TILE_ROWS = 1024
# Of one user's scores at a time. Those of four users must leave half of the vector registers free.
PANEL_BYTES = 256 if get_host_cpu_features().get("avx512f") else 64
MAP_WORK = 2**32  # multiplications
LINE_BYTES = 64  # of one recommendation, on its way to a block
MAPS_IN_A_JOB = 512  # a job is what a kill can lose


class Lists(NamedTuple):
    """For each row, a heap of items with its worst at the root, and how far it is through its seen items."""

    best: Array
    scores: Array
    seen: Array
    cursors: Array
    stops: Array


@dataclass(frozen=True)
class Request:
    users: StoredFactor
    items: StoredFactor
    weights: list[float]  # of each column: the product of the rows of a tensor's fixed modes
    top: int
    seen: list[tuple[str, Sequence[int]]]  # the folder and the row cuts of each matrix whose entries are seen
    item_mode: int
    only_at: list[tuple[int, int]]  # the mode and the index that an entry must have to count as seen
    same_ids: bool = False  # the users are the items, and each has seen itself and nothing else


def ranking_jobs(
    request: Request, folder: str, memory: int, beyond: Sequence[tuple[int, int]] = ()
) -> list[Job]:
    """Each map writes a block `best` of `rows`, `items`, `ranks` and `scores`, in order of row and rank.

    `beyond` are further ranges of rows, for a caller that replaces the mapper.
    """
    budget, items = Budget(memory), request.items
    user_bytes = LINE_BYTES * request.top + 8 * items.width
    height = min(max(MAP_WORK // (items.cuts[-1] * items.width), 1024), 2 * budget.batch // user_bytes)
    broadcast = items.nbytes <= budget.broadcast
    spans = [
        (start, min(start + max(height, 1), last))
        for first, last in [*pairwise(request.users.cuts), *beyond]
        for start in range(first, last, max(height, 1))
    ]
    inputs = folders_of([request.users, request.items])
    inputs |= {f"seen-{number}": seen for number, (seen, _) in enumerate(request.seen)}
    groups = [spans[first : first + MAPS_IN_A_JOB] for first in range(0, len(spans), MAPS_IN_A_JOB)]
    return [
        Job(
            "Rank",
            "the unseen items",
            f"{folder}/{number:06d}",
            reference(rank_span),
            len(group),
            inputs=inputs,
            arguments=asdict(request) | {"spans": group, "broadcast": broadcast},
            peak=user_bytes * max(stop - start for start, stop in group) + broadcast * items.nbytes,
        )
        for number, group in enumerate(groups)
    ]


def rank_span(context: Context, index: int) -> None:
    given = context.arguments
    start, stop = given["spans"][index]
    items, scores = best_unseen(*read_span(context, start, stop), given["top"])
    # A cosine of exactly 0 is that of a row of zeros, or of two rows with no component in common.
    row, rank = np.nonzero(found := (items >= 0) & ((scores != 0) | (not given["same_ids"])))
    best = {"rows": row + start, "items": items[found], "ranks": rank + 1, "scores": scores[found]}
    context.write("best", index, {k: v if k == "scores" else v.astype(np.int32) for k, v in best.items()})


def read_span(context: Context, start: int, stop: int) -> tuple[Array, Tiles, Seen]:
    given = context.arguments
    users = StoredFactor(**given["users"]).rows(context.store, start, stop)
    items = StoredFactor(**given["items"]).whole(context, given["broadcast"])
    return users * np.array(given["weights"], users.dtype), items, _seen(context, start, stop)


def _seen(context: Context, start: int, stop: int) -> Seen:
    given = context.arguments
    if given["same_ids"]:
        return np.arange(stop - start + 1), np.arange(start, stop, dtype=np.int32)
    keys = [np.empty(0, np.int64)]  # rows that only a fit's side data mentions have no part
    for folder, cuts in given["seen"]:
        for first, part in parts(context.store, folder, cuts, start, stop):
            if len(given["seen"]) == part["indices"].ndim == 1 and rows.height(part) == stop - start:
                return part["indptr"], part["indices"]
            cells = [rows.row_of_each(part), *rows.further_indices(part)]
            found = (cells[0] + np.int64(first - start)) << 32 | cells[given["item_mode"]]
            masks = [cells[mode] == index for mode, index in given["only_at"]]
            keys.append(found[np.all(masks, axis=0)] if masks else found)
    return by_row(np.sort(np.concatenate(keys)), stop - start)


def by_row(keys: Array, count: int) -> Seen:
    """From rising numbers that have a row in their upper half and an item in the lower."""
    return np.searchsorted(keys, np.arange(count + 1) << 32), keys.astype(np.int32)


def parts(source: Store, folder: str, cuts: Any, start: int, stop: int) -> Iterator[tuple[int, Block]]:
    """The first row, and the sparse rows, of each block's share."""
    for n in range(bisect_right(cuts, start) - 1, min(bisect_left(cuts, stop), len(cuts) - 1)):
        first = max(start, cuts[n])
        part = rows.cut(source.read(folder, "X", n), first - cuts[n], stop - cuts[n])
        yield first, rows.sparse(part, keep_zeros=False)


def best_unseen(users: Array, items: Tiles, seen: Seen, top: int) -> tuple[Array, Array]:
    """Items and scores, best first; of equal scores, the earlier item. -1 fills a list that runs short."""
    best = np.full((len(users), top), -1, np.int32)
    scores = np.full((len(users), top), -np.inf, users.dtype)
    cursors, stops, indices = seen[0][:-1].copy(), frozen(seen[0][1:]), frozen(seen[1])
    users, width = frozen(users), PANEL_BYTES // users.itemsize
    panel, products = (arrays.zeros((height, width), users.dtype) for height in (users.shape[1], 1))
    for tile in items:
        for start in range(0, len(users), TILE_ROWS):
            span = slice(start, start + TILE_ROWS)
            lists = Lists(best[span], scores[span], indices, cursors[span], stops[span])
            _rank(users[span], frozen(tile.rows), tile.start, lists, panel, products, lanes(width))
    _order(best, scores)
    return best, scores


def scores_of(row: Array, items: Array) -> Array:
    """items @ row. BLAS would wake its threads for this, which on a busy machine takes milliseconds."""
    scores = np.empty(len(items), items.dtype)
    _score(frozen(row[None].astype(items.dtype)), frozen(items), scores, lanes(len(row)))
    return scores


@kernel
def _score(rows: Array, items: Array, scores: Array, width: Lanes) -> None:
    row = load(rows, 0, 0, width)
    for j in range(len(items)):
        scores[j] = total(row * load(items, j, 0, width))


def best_of(scores: Array, top: int) -> Array:
    """The same choice from one row's scores, in which -inf bars an item."""
    top, nothing = min(top, len(scores)), np.zeros(1, np.int64)
    best, kept = np.full((1, top), -1, np.int32), np.full((1, top), -np.inf, scores.dtype)
    _offer(scores[None], 0, len(scores), 0, Lists(best, kept, frozen(best[0, :0]), nothing, frozen(nothing)))
    _order(best, kept)
    return best[best >= 0]


@kernel
def _rank(
    users: Array, items: Array, first: int, lists: Lists, panel: Array, products: Array, width: Lanes
) -> None:
    """Scores a panel of items for four users at once. Most scores never leave the registers."""
    scores, last = lists.scores, len(users) - 1
    for start in range(0, len(items), len(width)):
        count = min(len(width), len(items) - start)
        for j in range(count):
            for t in range(len(panel)):
                panel[t, j] = items[start + j, t]
        for i in range(0, len(users), 4):
            rows = i, min(i + 1, last), min(i + 2, last), min(i + 3, last)
            u0, u1, u2, u3 = users[rows[0]], users[rows[1]], users[rows[2]], users[rows[3]]
            a = b = c = d = zero(panel, width)
            for t in range(len(panel)):
                column = load(panel, t, 0, width)
                a, b, c, d = a + column * u0[t], b + column * u1[t], c + column * u2[t], d + column * u3[t]
            for row, found in enumerate((a, b, c, d), i):
                if row <= last and total(maximum(found - scores[row, 0], 0)) > 0:
                    store(products, 0, 0, found)
                    _offer(products, first + start, count, row, lists)


@kernel
def _offer(products: Array, first: int, count: int, i: int, lists: Lists) -> None:
    best, scores, seen, cursors, stops = lists
    worst, at = scores[i, 0], cursors[i]
    for j in range(count):
        if products[0, j] > worst:
            while at < stops[i] and seen[at] < first + j:
                at += 1
            if at == stops[i] or seen[at] != first + j:
                _sink(best, scores, i, best.shape[1], first + j, products[0, j])
                worst = scores[i, 0]
    cursors[i] = at


@kernel
def _sink(best: Array, scores: Array, i: int, size: int, item: int, score: float) -> None:
    """Replace the root of row i's heap."""
    at = 0
    while 2 * at + 1 < size:
        child = 2 * at + 1
        if child + 1 < size:
            left, right = scores[i, child], scores[i, child + 1]
            child += (right < left) | ((right == left) & (best[i, child + 1] > best[i, child]))
        if scores[i, child] > score or (scores[i, child] == score and best[i, child] < item):
            break
        best[i, at], scores[i, at], at = best[i, child], scores[i, child], child
    best[i, at], scores[i, at] = item, score


@kernel
def _order(best: Array, scores: Array) -> None:
    for i in range(len(best)):
        for last in range(best.shape[1] - 1, 0, -1):
            item, score = best[i, last], scores[i, last]
            best[i, last], scores[i, last] = best[i, 0], scores[i, 0]
            _sink(best, scores, i, last, np.int64(item), score)
