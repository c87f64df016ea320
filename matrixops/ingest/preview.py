"""Looks at an input without ingesting it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from matrixops.errors import NoValueColumn, Refusal
from matrixops.ingest import rows
from matrixops.ingest.legends import Legend, typed
from matrixops.ingest.options import Reading
from matrixops.ingest.readers import open_source
from matrixops.ingest.source import Chunk, OpenedInput

BATCH_BYTES = 2**21


def input_modes(source: Any, reading: Reading) -> list[str]:
    """What mode_names() will say of the input: a name, or an empty string, for each mode."""
    opened = open_source(source, reading)
    modes = opened.modes or [""] * len(opened.shape)
    return modes[::-1] if reading.transpose or opened.samples_in_columns else modes


def with_value(source: Any, reading: Reading) -> Reading:
    """For a list of bare pairs, the reading that gives each the value 1."""
    if reading.columns:
        is_bare = reading.columns.count(",") == 1 and reading.format != "table"
        return replace(reading, columns=reading.columns + ",1.0" * is_bare)
    try:
        open_source(source, reading)
    except NoValueColumn:
        return replace(reading, columns="1,2,1.0")
    return reading


class Ids(NamedTuple):
    """One mode's ids on some lines: `labels[codes]`, or without labels the positions `codes`."""

    labels: np.ndarray | None
    codes: np.ndarray
    size: int | None = None  # of the mode, if the input declares it


def id_batches(
    source: Any, reading: Reading, modes: list[str], base: int | None = None
) -> Iterator[list[Ids]]:
    """The ids on an input's lines, in order, in batches. No value is needed.

    `reading` and `modes` are a fit's, and each batch is in the order of its modes.
    """
    opened = open_source(source, reading, modes[::-1] if reading.transpose else modes, base)
    if opened.kind == "rows" or opened.turned or opened.numbered or len(opened.shape) != len(modes):
        raise Refusal(f"{opened.name} should be a list of entries with {len(modes)} ids each.")
    if opened.kind == "positions":
        opened.axes |= {mode: name(Legend(), None)[0] for mode, name in opened.unsized.items()}
    if (base := opened.base) is None:
        base = min(
            int(i.min(initial=1)) for chunk in opened.read(BATCH_BYTES) for i in rows.unpack(chunk.block)[0]
        )
    for chunk in opened.read(BATCH_BYTES):
        indices = rows.unpack(chunk.block)[0]
        batch = [_ids(opened, chunk, mode, index - base) for mode, index in enumerate(indices)]
        yield batch[::-1] if reading.transpose or opened.samples_in_columns else batch


def labelled_batches(opened: OpenedInput) -> Iterator[tuple[list[Ids], np.ndarray]]:
    """The ids and the values on the lines of delimited text or Parquet, in order, in batches."""
    for chunk in opened.read(BATCH_BYTES):
        indices, values = rows.unpack(chunk.block)
        yield [_ids(opened, chunk, mode, index) for mode, index in enumerate(indices)], values


def _ids(source: OpenedInput, chunk: Chunk, mode: int, codes: np.ndarray) -> Ids:
    if (labels := chunk.labels.get(mode)) is not None:
        return Ids(labels if isinstance(labels, np.ndarray) else typed(labels.to_pylist()), codes)
    labels = source.axes[mode].ids if mode in source.axes else None
    if labels is not None and codes.max(initial=0) >= len(labels):
        raise Refusal(f"{source.name} has an index past its {len(labels):,} names.")
    return Ids(labels, codes, source.shape[mode])
