"""Third step: bring each bucket of rows together, in canonical order, and tally what it holds."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any

import numpy as np

from matrixops.budget import Budget
from matrixops.ingest import rows
from matrixops.ingest.indexing import Indexing, bucket_entries
from matrixops.job import Context, Job, reference
from matrixops.storage import blocks
from matrixops.storage.blocks import Block


@dataclass(frozen=True)
class ValuePolicy:
    absent: str
    complete: bool
    weighting: str
    lowest: float  # the range of values that can be accepted
    highest: float
    chooses: bool = False  # whether only some columns will be kept
    blanks_are_zeros: bool = False

    def needs_sparse(self, shape: list[int]) -> bool:
        return len(shape) > 2 or self.absent == "missing" or bool(self.weighting) or self.chooses


def entry_bytes(shape: list[int]) -> int:
    """At the height of a sort."""
    return 64 + 12 * len(shape)


def sort_job(
    indexing: Indexing, policy: ValuePolicy, parsed: str, index: str, folder: str, memory: int
) -> Job:
    """Writes `X` and `tally` blocks."""
    total = sum(chunk["entries"] for chunk in indexing.chunks)
    most = bucket_entries(memory, total)
    groups: dict[int, list[int]] = defaultdict(list)
    for number, seen in enumerate(np.cumsum([chunk["entries"] for chunk in indexing.chunks]).tolist()):
        groups[seen // most].append(number)
    maps = list(groups.values())
    stays_dense = policy.complete and not (indexing.shuffled or policy.needs_sparse(indexing.shape))
    each = 12 if stays_dense else entry_bytes(indexing.shape)
    peak = each * indexing.heaviest
    if indexing.shuffled:  # a reducer adds up what it cannot hold, or else refuses it
        peak = min(max(peak, each * min(most, total)), Budget(memory).limit)
    return Job(
        "Sort",
        "the entries by row",
        folder,
        reference(route if indexing.shuffled else settle_in_place),
        len(maps),
        reference(gather) if indexing.shuffled else None,
        len(indexing.buckets) - 1 if indexing.shuffled else 0,
        inputs={"parsed": parsed, "index": index},
        arguments={"policy": asdict(policy), "groups": maps, "memory": memory},
        peak=peak,
    )


def _shared(context: Context, name: str, index: int) -> Block:
    return context.shared((name, index), lambda: context.store.read(context.job.inputs["index"], name, index))


def _indexing(context: Context) -> Indexing:
    return context.shared("plan", lambda: Indexing(**blocks.to_json(_shared(context, "plan", 0))))


def _take_chunk(context: Context, number: int) -> Block:
    chunk = _indexing(context).chunks[number]
    address: Any = (context.job.inputs["parsed"], f"chunk-{chunk['part']}", chunk["index"])
    block = context.store.read(*address)
    context.store.discard(*address)
    return block


def settle_in_place(context: Context, group: int) -> None:
    for number in context.arguments["groups"][group]:
        _settle(context, number, _take_chunk(context, number))


def route(context: Context, group: int) -> Iterator[tuple[int, Block]]:
    by_bucket: dict[int, list[Block]] = defaultdict(list)
    for number in context.arguments["groups"][group]:
        for bucket, piece in _divide(context, _final_entries(context, number)):
            by_bucket[bucket].append(piece)
    for bucket, pieces in by_bucket.items():
        # Sorted input reaches few buckets, and is not worth a copy to save a record.
        for record in pieces if len(by_bucket) < 4 else [rows.join(pieces)]:
            yield bucket, record


def _final_entries(context: Context, number: int) -> Block:
    """A chunk's entries under the indices that they have in the result, plus _base()."""
    indexing, folder = _indexing(context), context.job.inputs["index"]
    indices, values = rows.unpack(
        _take_chunk(context, number), context.arguments["policy"]["absent"] != "zero"
    )
    if indexing.base and indexing.mapped:
        indices = [index - indexing.base for index in indices]
    if start := indexing.chunks[number]["start"]:
        indices[0] = indices[0] + start
    for mode in indexing.mapped:
        positions = _shared(context, "positions", mode)["values"]
        if indexing.labelled:
            positions = positions[context.store.read(folder, f"codes-{mode}", number)["values"]]
        indices[mode] = positions.take(indices[mode])
    if indexing.thinned or any(indexing.dropped):
        kept = np.all([index >= 0 for index in indices], axis=0)
        indices, values = [index[kept] for index in indices], values[kept]
    return rows.entries(indices[::-1] if indexing.swapped else indices, values)


def _base(indexing: Indexing) -> int:
    """Of the indices in the shuffle. Taking it off before would cost a copy."""
    return 0 if indexing.mapped else indexing.base


def _divide(context: Context, block: Block) -> Iterator[tuple[int, Block]]:
    indexing, first = _indexing(context), block["0"]
    cuts = np.array(indexing.buckets, np.int32) + _base(indexing)
    if len(cuts) == 2:
        bounds = np.array([0, len(first)])
    elif (first[1:] >= first[:-1]).all():
        bounds = np.searchsorted(first, cuts)
    else:
        numbers = np.arange(len(cuts) - 1, dtype=np.min_scalar_type(len(cuts)))  # narrow, for a radix sort
        buckets = context.shared("buckets", lambda: np.repeat(numbers, np.diff(cuts[1:], prepend=0))).take(
            first
        )
        order = np.argsort(buckets, kind="stable")
        bounds = np.concatenate([[0], np.cumsum(np.bincount(buckets, minlength=len(numbers)))])
        block = {name: array.take(order) for name, array in block.items()}
    for bucket in np.flatnonzero(np.diff(bounds)).tolist():
        yield bucket, {name: array[bounds[bucket] : bounds[bucket + 1]] for name, array in block.items()}


def gather(context: Context, bucket: int, records: Iterator[Block]) -> None:
    """Duplicates can make a bucket of any size. One that outgrows the budget is summed as it comes."""
    indexing, budget = _indexing(context), Budget(context.arguments["memory"])
    start, stop = indexing.buckets[bucket : bucket + 2]
    offsets = [_base(indexing) + (0 if mode else start) for mode in range(len(indexing.shape))]
    each, summed = entry_bytes(indexing.shape), context.arguments["policy"]["absent"] == "zero"
    pieces: list[Block] = []
    held = duplicates = 0
    for record in records:
        if pieces and (held + len(record["values"])) * each > budget.limit:
            if summed:
                block, found = rows.tidy(_packed(pieces, offsets, stop - start), summed)
                indices, values = rows.unpack(block)
                pieces = [rows.entries(list(map(np.add, indices, offsets)), values)]
                held, duplicates = len(values), duplicates + found
            if not summed or 2 * held * each > budget.limit:
                held += sum(len(rest["values"]) for rest in chain([record], records))
                raise budget.refusal(held * each, f"Sorting the longest rows, with {held:,} entries,")
        pieces.append(record)
        held += len(record["values"])
    _settle(context, bucket, _packed(pieces, offsets, stop - start), duplicates)


def _packed(pieces: list[Block], offsets: list[int], height: int) -> Block:
    """Sparse rows. It empties `pieces`, which frees them before the sort."""
    nothing = rows.entries([np.empty(0, np.int32)] * len(offsets), np.empty(0))
    indices, values = rows.unpack(rows.join(pieces or [nothing]))
    pieces.clear()
    for index, offset in zip(indices, offsets, strict=True):
        index -= offset
    return rows.pack(indices, values, height)


def _settle(context: Context, bucket: int, block: Block, duplicates: int = 0) -> None:
    policy, shape = ValuePolicy(**context.arguments["policy"]), _indexing(context).shape
    if policy.blanks_are_zeros and policy.complete:
        block = block | {"values": np.where(np.isnan(block["values"]), 0, block["values"])}
    if policy.needs_sparse(shape):
        block = rows.sparse(block, keep_zeros=policy.absent != "zero")
    if not rows.is_dense(block):
        block, found = rows.tidy(block, summed=policy.absent == "zero")
        duplicates += found
        if policy.absent == "zero":
            block = rows.select(block, block["values"] != 0)
        elif policy.absent == "missing" and policy.complete:
            block = rows.select(block, ~np.isnan(block["values"]))
    write_bucket(context, bucket, block, shape, policy, duplicates)


def write_bucket(
    context: Context, bucket: int, block: Block, shape: list[int], policy: ValuePolicy, duplicates: int
) -> None:
    context.write("X", bucket, block)
    tally = _usage(block, shape) | _first_fault(block, policy) | {"duplicates": np.array([duplicates])}
    if policy.weighting == "lognorm":
        tally["depths"] = np.bincount(rows.row_of_each(block), block["values"], rows.height(block))
    context.write("tally", bucket, tally)


def _usage(block: Block, shape: list[int]) -> Block:
    """The entries in each row, and for further modes the indices in use and their entries."""
    if rows.is_dense(block):
        stored = block["values"] != 0
        return {"counts": stored.sum(axis=1), "used-1": np.arange(shape[1]), "uses-1": stored.sum(axis=0)}
    usage = {"counts": np.diff(block["indptr"])}
    for mode, index in enumerate(rows.further_indices(block), 1):
        if shape[mode] > 4 * len(index):
            usage[f"used-{mode}"], usage[f"uses-{mode}"] = np.unique(index, return_counts=True)
        else:
            uses = np.bincount(index)
            usage[f"used-{mode}"], usage[f"uses-{mode}"] = np.flatnonzero(uses), uses[uses > 0]
    return usage


def _first_fault(block: Block, policy: ValuePolicy) -> Block:
    values = block["values"]
    if not values.size or (policy.lowest <= float(values.min()) and float(values.max()) <= policy.highest):
        return {}
    values = values.astype(np.float64).ravel()
    faulty = (values < policy.lowest) | (values > policy.highest)
    if not (policy.complete and policy.absent == "undecided"):
        faulty |= np.isnan(values)
    if not len(first := np.flatnonzero(faulty)[:1]):
        return {}
    return {"fault": np.concatenate(rows.cells(block, first), dtype=np.int64), "value": values[first]}
