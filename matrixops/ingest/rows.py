"""The three forms in which data passes through ingest, and the ways between them.

- entries: `values`, and one array of indices for each mode, named "0", "1"...
- sparse rows and dense rows, as matrixops.matrix describes them, though not yet sorted.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from matrixops import arrays
from matrixops.kernels.rows import from_block, row_of_entries, row_range, to_block
from matrixops.storage.blocks import Block


def entries(indices: Sequence[np.ndarray], values: np.ndarray) -> Block:
    return {str(mode): index for mode, index in enumerate(indices)} | {"values": values}


def is_entries(block: Block) -> bool:
    return "0" in block


def is_dense(block: Block) -> bool:
    return len(block) == 1


def height(block: Block) -> int:
    return len(block["values"]) if is_dense(block) else len(block["indptr"]) - 1


def further_indices(block: Block) -> list[np.ndarray]:
    """Of sparse rows, for each mode but the first."""
    return [block["indices"]] if block["indices"].ndim == 1 else list(block["indices"].T)


def row_of_each(block: Block) -> np.ndarray:
    return row_of_entries(block["indptr"])


def unpack(block: Block, keep_zeros: bool = True) -> tuple[list[np.ndarray], np.ndarray]:
    """The indices by mode and the values, of a block in any form."""
    values = block["values"]
    if is_entries(block):
        return [block[str(mode)] for mode in range(len(block) - 1)], values
    if not is_dense(block):
        return [row_of_each(block), *further_indices(block)], values
    stored = np.ones(values.shape, bool) if keep_zeros else values != 0
    return [index.astype(np.int32) for index in np.nonzero(stored)], values[stored]


def pack(indices: list[np.ndarray], values: np.ndarray, rows: int) -> Block:
    """Sparse rows from entries in any order."""
    if (indices[0][1:] < indices[0][:-1]).any():
        indices, values = _sorted(indices, values)
    return {
        "indptr": np.searchsorted(indices[0], np.arange(rows + 1, dtype=indices[0].dtype)).astype(np.int64),
        "indices": indices[1] if len(indices) == 2 else np.stack(indices[1:], axis=1),
        "values": values,
    }


def _sorted(indices: list[np.ndarray], values: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    widths = [int(index.max()).bit_length() for index in indices]
    spare = len(values).bit_length()
    if sum(widths) > 63:
        order = np.lexsort(indices[::-1])
        return [index[order] for index in indices], values[order]
    keys = indices[0].astype(np.int64)
    for index, width in zip(indices[1:], widths[1:], strict=True):
        keys <<= width
        keys |= index
    if sum(widths) + spare > 63:
        order = np.argsort(keys)
    else:  # sorting keys that carry their own position is several times faster than argsort
        keys <<= spare
        keys |= np.arange(len(keys))
        keys.sort()
        order = np.bitwise_and(keys, 2**spare - 1, out=keys)
    return [index.take(order) for index in indices], values.take(order)


def _neighbours(block: Block) -> tuple[np.ndarray, np.ndarray]:
    """For each entry but the first, whether its cell is before that of the entry above, or the same."""
    *leading, last = further_indices(block)
    before, same = last[1:] < last[:-1], last[1:] == last[:-1]
    for index in reversed(leading):
        tied = index[1:] == index[:-1]
        before, same = np.where(tied, before, index[1:] < index[:-1]), same & tied
    starts = block["indptr"][(block["indptr"] > 0) & (block["indptr"] < len(last))] - 1
    before[starts] = same[starts] = False
    return before, same


def tidy(block: Block, summed: bool) -> tuple[Block, int]:
    """Sparse rows in their one canonical order, and how many entries repeat a cell."""
    before, same = _neighbours(block)
    if before.any():
        block = pack(*_sorted(*unpack(block)), height(block))
        same = _neighbours(block)[1]
    if not same.any():
        return block, 0
    first = np.concatenate([[True], ~same])
    repeated = np.flatnonzero(~first | np.concatenate([same, [False]]))
    values = block["values"].astype(np.float64)
    ties = values[repeated] + 0.0  # -0.0 would sort level with 0.0
    values[repeated] = ties[np.lexsort((ties, np.cumsum(first[repeated])))]
    if not summed:
        return block | {"values": values}, int(same.sum())
    with np.errstate(over="ignore", invalid="ignore"):  # the sums are checked later, by cell
        sums = np.add.reduceat(values, np.flatnonzero(first))
    return select(block, first) | {"values": sums}, int(same.sum())


def select(block: Block, kept: np.ndarray) -> Block:
    if kept.all():
        return block
    indptr = block["indptr"] - np.searchsorted(np.flatnonzero(~kept), block["indptr"])
    return {"indptr": indptr, "indices": block["indices"][kept], "values": block["values"][kept]}


def subset(block: Block, columns: np.ndarray, rows: np.ndarray | None = None) -> Block:
    """The rows and the columns of a matrix that two masks choose, numbered anew."""
    rows = np.ones(height(block), bool) if rows is None else rows
    if is_dense(block):
        return {"values": block["values"][np.ix_(rows, columns)]}
    block = select(block, columns.take(block["indices"]) & np.repeat(rows, np.diff(block["indptr"])))
    indices = (np.cumsum(columns, dtype=np.int32) - 1).take(block["indices"])
    return block | {"indptr": block["indptr"][np.append(True, rows)], "indices": indices}


def cut(block: Block, start: int, stop: int) -> Block:
    return to_block(row_range(from_block(block), start, stop))


def sparse(block: Block, keep_zeros: bool) -> Block:
    return pack(*unpack(block, keep_zeros), height(block)) if is_dense(block) else block


def cells(block: Block, positions: np.ndarray) -> list[np.ndarray]:
    """The indices, by mode, of the values at some flat positions."""
    if is_entries(block):
        return [index[positions] for index in unpack(block)[0]]
    if is_dense(block):
        return list(np.unravel_index(positions, block["values"].shape))
    found = np.searchsorted(block["indptr"], positions, side="right") - 1
    return [found, *(index[positions] for index in further_indices(block))]


def join(pieces: list[Block]) -> Block:
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


def stack_sparse(parts: list[Block], dtype: str) -> Block:
    """A fresh copy of the parts' rows, one below the other."""
    parts = [sparse(part, keep_zeros=False) for part in parts]
    offsets = np.cumsum([0, *(len(part["values"]) for part in parts)])
    indptr = [part["indptr"][1:] + offset for part, offset in zip(parts, offsets, strict=False)]
    return {
        "indptr": np.concatenate([[0], *indptr], dtype=np.int64),
        "indices": np.concatenate([part["indices"] for part in parts], dtype=np.int32),
        "values": np.concatenate([part["values"] for part in parts], dtype=dtype),
    }


def stack_dense(parts: list[Block], dtype: str, columns: int) -> Block:
    values, start = arrays.zeros((sum(map(height, parts)), columns), dtype), 0
    for part in parts:
        target = values[start : (start := start + height(part))]
        if is_dense(part):
            target[...] = part["values"]
        else:
            target[row_of_each(part), part["indices"]] = part["values"]
    return {"values": values}


def spans(indptr: np.ndarray, size: int) -> Iterator[tuple[int, int]]:
    """Ranges of rows that take about `size` bytes each."""
    total = int(indptr[-1])
    count = max(math.ceil(total * 16 / size), 1)
    inner = np.searchsorted(indptr, np.arange(1, count) * total // count)
    return pairwise(sorted({0, *inner.tolist(), len(indptr) - 1}))


def slices(block: Block, size: int) -> Iterator[Block]:
    indptr = np.arange(height(block) + 1) * block["values"][0].size if is_dense(block) else block["indptr"]
    return (cut(block, start, stop) for start, stop in spans(indptr, size))
