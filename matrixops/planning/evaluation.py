"""The mappers and reducers of planned jobs. They run the phases that `phases` wrote, chunk by chunk."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from matrixops import arrays
from matrixops.job import Context, resolve
from matrixops.kernels.rows import Piece, Tile, from_block, row_range, to_block
from matrixops.phases import WHOLE
from matrixops.storage.blocks import Block
from matrixops.tiling import StoredFactor

PARTIAL = "partial"

Phase = dict[str, Any]
Step = dict[str, Any]
Values = dict[str, Any]


def mapper(context: Context, index: int) -> Iterator[tuple[int, Block]] | None:
    phase = context.arguments["map"]
    values = context.shared("small", lambda: _small_values(context, phase, {})).copy()
    totals = _run_block(context, phase, index, values)
    return _records(context, phase, totals, values) if phase["sums"] else None


def reducer(context: Context, key: int, records: Iterable[Block]) -> None:
    phase = context.arguments["reduce"]
    totals = {total["key"]: _zeros(total, key) for total in phase["received"]}
    for record in records:
        for name, total in totals.items():
            if f"{name} rows" in record:
                total[record[f"{name} rows"]] += record[name]
            else:
                total += record[name]
    for total in phase["received"]:
        if total["key"] in phase["writes"] and (total["cuts"] or key == 0):
            _write(context, total["key"], key, totals[total["key"]])
    if phase["steps"] or phase["sums"]:
        shares = _run_block(context, phase, key, _small_values(context, phase, totals))
        for name, share in shares.items():  # too few to be worth another shuffle: their readers add them
            _write(context, name, key, share)


def combine(first: Block, second: Block) -> Block:
    """The sum of two records. Either may hold only some rows of a matrix, with their numbers."""
    record = {}
    for name in (name for name in first if not name.endswith(" rows")):
        rows = f"{name} rows"
        whole, part = sorted((first, second), key=lambda each: rows in each)
        if rows not in part:
            record[name] = whole[name] + part[name]
        elif rows not in whole:
            record[name] = whole[name].copy()
            record[name][part[rows]] += part[name]
        else:
            record[rows] = np.union1d(whole[rows], part[rows])
            record[name] = np.zeros((len(record[rows]), whole[name].shape[1]), whole[name].dtype)
            for each in whole, part:
                record[name][np.searchsorted(record[rows], each[rows])] += each[name]
    return record


def spill(context: Context, index: int) -> None:
    """The product of MM-2, which stores what a mapper would send."""
    keys = len(context.arguments["reduce"]["cuts"]) - 1
    for key, record in mapper(context, index) or ():
        context.write(PARTIAL, index * keys + key, record)


def replay(context: Context, index: int) -> Iterator[tuple[int, Block]]:
    """The identity map of MM-2's summation."""
    for key in range(context.job.keys):
        yield key, context.read(PARTIAL, index * context.job.keys + key)


def close(context: Context, index: int) -> None:
    phase = context.arguments["map"]
    values = _small_values(context, phase, {})
    for key in phase["writes"]:
        _write(context, key, 0, values[key])


def read(context: Context, key: str, index: int) -> Any:
    return from_block(context.store.read(*_address(context, key), index))


def _address(context: Context, key: str) -> tuple[str, str]:
    return context.job.inputs[key], context.arguments["names"][key]


def _write(context: Context, key: str, index: int, piece: Piece) -> None:
    context.write(context.arguments["names"][key], index, to_block(piece))


def _call(step: Step, values: Values, *out: Any) -> Any:
    return resolve(step["function"])(*out, *[values[arg] for arg in step["args"]], **step["options"])


def _small_values(context: Context, phase: Phase, values: Values) -> Values:
    """Everything that is the same for all rows."""
    for key, shares in phase["small_reads"].items():
        values[key] = sum((read(context, key, index) for index in range(1, shares)), read(context, key, 0))
    for step in phase["small_steps"]:
        values[step["key"]] = _call(step, values)
    for whole in phase["wholes"]:
        factor = StoredFactor(
            *_address(context, whole["key"]), whole["cuts"], whole["shape"][1], whole["dtype"]
        )
        values[WHOLE + whole["key"]] = factor.whole(context, whole["fits"])
    return values


def _zeros(total: Step, block: int | None = None) -> np.ndarray:
    rows, width = total["shape"]
    if block is not None and total["cuts"]:
        rows = total["cuts"][block + 1] - total["cuts"][block]
    return arrays.zeros((rows, width), total["dtype"])


def _run_block(context: Context, phase: Phase, index: int, values: Values) -> Values:
    """Write the block's outputs and return its share of the sums that fit in memory."""
    span = range(*phase["cuts"][index : index + 2])
    recycled = _recycle(context, phase, index) if len(span) > phase["chunk"] else {}
    blocks = {key: arrays.frozen(block["values"]) for key, block in recycled.values()}
    spent = [key for key in context.arguments["last"] if key in phase["blocks"] and key not in blocks]
    blocks |= {key: read(context, key, index) for key in phase["blocks"] if key not in blocks}
    blocks |= dict.fromkeys(phase["numbers"], span)
    blocks |= {total["key"]: values[total["key"]] for total in phase["received"] if total["cuts"]}
    sums = [(step, _zeros(step)) for step in phase["sums"] if step["fits"]]
    kept = [step["key"] for step in phase["steps"] if step["key"] in phase["writes"]]
    written = {key: block for key, (_, block) in recycled.items()}

    for start in range(0, len(span), phase["chunk"]):
        stop = min(start + phase["chunk"], len(span))
        is_all = stop - start == len(span)
        values |= blocks if is_all else {key: row_range(piece, start, stop) for key, piece in blocks.items()}
        for step in phase["steps"]:
            values[step["key"]] = _call(step, values)
        for step, total in sums:
            _call(step, values, Tile(0, len(total), total) if step["cuts"] else total)
        for key in kept:
            if is_all:
                written[key] = to_block(values[key])
                continue
            if key not in written:
                written[key] = to_block(arrays.empty((len(span), values[key].shape[1]), values[key].dtype))
            written[key]["values"][start:stop] = values[key]

    for key in spent:
        context.store.discard(*_address(context, key), index)
    for key, block in written.items():
        context.write(context.arguments["names"][key], index, block)
    return {step["key"]: total for step, total in sums}


def _recycle(context: Context, phase: Phase, index: int) -> dict[str, tuple[str, Block]]:
    """A new factor goes where the old one was, if that is spent: its rows are in the cache already."""
    return {
        new: (old, context.store.take(*_address(context, old), index))
        for new, old in phase["replaces"].items()
        if old in context.arguments["last"]
    }


def _records(context: Context, phase: Phase, totals: Values, values: Values) -> Iterator[tuple[int, Block]]:
    cuts = context.arguments["reduce"]["cuts"] or [0, 0]
    for key, (start, stop) in enumerate(pairwise(cuts)):
        record = {}
        for step in phase["sums"]:
            name = step["key"]
            if step["fits"]:
                record[name] = totals[name][start:stop] if step["cuts"] else totals[name]
                continue
            # Too large to hold, so it is made for one key at a time. The block was one chunk.
            share = _zeros(step, key)
            _call(step, values, Tile(start, cuts[-1], share))
            rows = np.flatnonzero(share.any(axis=1))
            record |= (
                {name: share} if 2 * len(rows) > len(share) else {name: share[rows], f"{name} rows": rows}
            )
        yield key, record
