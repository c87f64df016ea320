"""Divides an input's entries into those to train on and those to test on, a batch at a time."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import xxhash

from matrixops.arrow import to_arrow
from matrixops.errors import Refusal, UnchosenColumns
from matrixops.ingest import rows
from matrixops.ingest.legends import ids
from matrixops.ingest.options import Reading
from matrixops.ingest.preview import BATCH_BYTES, Ids, labelled_batches
from matrixops.ingest.readers import open_source
from matrixops.ingest.source import OpenedInput
from matrixops.kernels.hashing import scramble
from matrixops.matrix import Matrix
from matrixops.storage.stores import Store

Array = np.ndarray

SAMPLE = 2**20  # times, at most, from which the moment of a split is chosen
TIME_COLUMNS = ("timestamp", "time", "datetime", "date", "ts")


class Batch(NamedTuple):
    ids: list[Any]  # an Arrow array for each mode
    values: Array
    is_test: Array


def by_chance(store: Store, matrix: Matrix, share: float, seed: int, in_each_row: bool) -> Iterator[Batch]:
    """A hash of its ids decides for each cell. So repeats stay together, in whatever order they come."""
    labels = [ids(store, matrix, mode) for mode in range(len(matrix.shape))]
    shown, hashes = list(map(to_arrow, labels)), [_hashes(each, seed) for each in labels]
    for index, first in enumerate(matrix.cuts[0][:-1]):
        for piece in rows.slices(store.read(matrix.folder, "X", index), BATCH_BYTES):
            (within, *further), values = rows.unpack(piece)
            cells = [each[~np.isnan(values)] for each in (within + first, *further)]
            bits = np.zeros(len(cells[0]), np.uint64)
            for mode, places in zip(hashes, cells, strict=True):
                bits = scramble(bits + mode[places])
            is_test = _lowest(cells[0], bits, share, hashes[0]) if in_each_row else bits < share * 2.0**64
            columns = [mode.take(to_arrow(places)) for mode, places in zip(shown, cells, strict=True)]
            yield Batch(columns, values[~np.isnan(values)], is_test)
            first += rows.height(piece)


def _hashes(labels: Array, seed: int) -> Array:
    return np.fromiter(
        (xxhash.xxh3_64_intdigest(str(each).encode(), seed) for each in labels.tolist()), np.uint64
    )


def _lowest(owners: Array, bits: Array, share: float, row_hashes: Array) -> Array:
    """That share of each row's cells, rounded up or down by chance, and never all of them."""
    order = np.lexsort((bits, owners))
    owners, bits = owners[order], bits[order]
    cell = np.cumsum(np.concatenate([[True], bits[1:] != bits[:-1]]))[: len(bits)]
    first, last = (
        cell[np.searchsorted(owners, owners, side) - (side == "right")] for side in ("left", "right")
    )
    quota = np.minimum(np.floor((last - first + 1) * share + row_hashes[owners] / 2.0**64), last - first)
    chosen = np.empty(len(order), bool)
    chosen[order] = cell - first < quota
    return chosen


def with_time(source: str, reading: Reading, column: str | None) -> OpenedInput:
    """The input with its times as one more mode, the last."""
    trouble = None
    try:
        open_source(source, reading)
    except UnchosenColumns:
        raise
    except Refusal as refusal:  # perhaps only because the third column is the time, and no value
        trouble = refusal
    *names, value = (reading.columns or "1,2,3").split(",")
    for time, last in product(
        [column] if column else TIME_COLUMNS, [value] + ["1.0"] * (not reading.columns)
    ):
        try:
            return open_source(source, replace(reading, columns=",".join([*names, time, last])))
        except Refusal as refusal:
            trouble = refusal if column else trouble
    raise trouble or Refusal(f"{source} has no column such as timestamp. Name its times with --time.")


def by_time(opened: OpenedInput, share: float) -> Iterator[Batch]:
    """The newest entries are the test. Those of one moment stay together."""
    sample, step, lines, is_text = np.empty(0), 1, 0, np.zeros(len(opened.shape) - 1, bool)
    for (*modes, time), values in labelled_batches(opened):
        sample = np.concatenate([sample, _moments(time, opened.name)[-lines % step :: step]])
        lines += len(values)
        is_text |= [mode.labels is not None and mode.labels.dtype.hasobject for mode in modes]
        if len(sample) > SAMPLE:
            sample, step = sample[::2], 2 * step
    moments, counts = np.unique(sample, return_counts=True)
    if len(moments) < 2:
        raise Refusal(
            f"The entries of {opened.name} all have the same time. Name another column with --time."
        )
    cut = moments[1 + np.abs(np.cumsum(counts)[:-1] - (1 - share) * len(sample)).argmin()]
    for (*modes, time), values in labelled_batches(opened):
        yield Batch(list(map(_column, modes, is_text)), values, _moments(time, opened.name) >= cut)


def _column(mode: Ids, is_text: bool) -> Any:
    """One word in any batch makes all the ids of its mode text."""
    assert mode.labels is not None
    return to_arrow(mode.labels.astype(str).astype(object) if is_text else mode.labels).take(
        to_arrow(mode.codes)
    )


def _moments(time: Ids, name: str) -> Array:
    """Numbers in the order of the times."""
    from matrixops.ingest.readers.columns import times

    assert time.labels is not None
    with suppress(ValueError):
        return time.labels.astype(np.float64)[time.codes]
    if np.isnat(found := times(to_arrow(time.labels))).any():
        raise Refusal(
            f"{name} has the time {time.labels[np.isnat(found)][0]!r}. Write it like 2024-01-31T12:00"
        )
    return found.astype("M8[us]").astype(np.float64)[time.codes]
