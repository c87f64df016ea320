"""Factors, labels and top names as tables with the user's ids: CSV, or Parquet where they are large."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from matrixops.arrow import to_arrow
from pipelines.results.export.components import Survey
from pipelines.results.export.factors import Factor, Mode
from pipelines.results.export.replacing import durable
from pipelines.results.labels import clusters
from pipelines.summary import Summary

CSV_VALUES = 100_000  # in one table; printing a number costs many times as much as storing it
COPIED_VALUES = 10_000_000  # above it, a factor with no ids gets no table, which would only repeat its .npy
TILE_VALUES = 2**13
NUMBER = r"[-+]?([0-9]+[.,]?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?"
FORMULA = re.compile(rf"(?!{NUMBER}\Z)([\t\r\n]|\s*[-=+@－＝＋＠])")

Columns = dict[str, np.ndarray]


def write_values(folder: str, factor: Factor) -> None:
    (size, rank), mode = factor.shape, factor.mode
    if size * rank > COPIED_VALUES and mode and mode.ids is None and mode.names is None:
        return
    headings = ["bias"] if factor.is_bias else [f"component_{k}" for k in range(rank)]

    def batches() -> Iterator[Columns]:
        for first, rows in factor.chunks():
            yield _keys(mode, first, len(rows)) | dict(zip(headings, _columns(rows), strict=True))

    _write(f"{folder}/{factor.name}", size * rank, batches)


def write_labels(folder: str, factor: Factor, summary: Summary) -> np.ndarray:
    """Each row's largest component; a row of zeros has none. Returns the sizes of the clusters."""
    sizes = np.zeros(factor.shape[1], np.int64)

    def batches() -> Iterator[Columns]:
        sizes[:] = 0
        for first, rows in factor.chunks():
            labels = clusters(rows, summary)
            sizes[:] += np.bincount(labels.compressed(), minlength=len(sizes))
            yield _keys(factor.mode, first, len(rows)) | {"cluster": labels}

    _write(f"{folder}/{factor.name}_labels", factor.shape[0], batches)
    return sizes


def write_top(folder: str, surveys: list[Survey]) -> None:
    def batch(found: Survey) -> Columns:
        counts, rows = [len(top.rows) for top in found.top], np.concatenate([top.rows for top in found.top])
        return {
            "factor": np.full(len(rows), found.factor.name, object),
            "component": np.repeat(np.arange(len(counts)), counts),
            "place": np.concatenate([np.arange(count) + 1 for count in counts]),
            "id": np.array(list(map(str, found.mode.ids_at(rows).tolist())), object),
            "name": np.array(found.mode.names_at(rows), object),
            "value": np.concatenate([top.values for top in found.top], dtype=float),
            "score": np.concatenate([top.scores for top in found.top]),
        }

    if surveys:
        _write(f"{folder}/top", 0, lambda: map(batch, surveys))


def _keys(mode: Mode | None, first: int, count: int) -> Columns:
    rows = np.arange(first, first + count)
    named = {"name": mode.names[rows]} if mode and mode.names is not None else {}
    return {"id": mode.ids_at(rows) if mode else rows} | named


def _columns(rows: np.ndarray) -> np.ndarray:
    """The transpose, copied a few rows at a time: several times faster than all at once."""
    columns, step = np.empty(rows.shape[::-1], rows.dtype), max(TILE_VALUES // rows.shape[1], 16)
    for start in range(0, len(rows), step):
        columns[:, start : start + step] = rows[start : start + step].T
    return columns


def _write(stem: str, values: int, batches: Callable[[], Iterator[Columns]]) -> None:
    """A CSV file in which some text had to be changed gets a Parquet twin, which has it exactly."""
    changes: list[bool] = []

    def spreadsheet_safe(batch: Columns) -> Columns:
        safe = {name: as_text(column) for name, column in batch.items() if column.dtype.hasobject}
        changes.extend((column != batch[name]).any() for name, column in safe.items())
        return batch | safe

    if values <= CSV_VALUES:
        write_table(f"{stem}.csv", map(_arrow, map(spreadsheet_safe, batches())))
    if values > CSV_VALUES or any(changes):
        plain = {"compression": "none", "use_dictionary": False, "write_statistics": False}
        write_table(f"{stem}.parquet", map(_arrow, batches()), **plain)


def _arrow(batch: Columns) -> tuple[list[str], list[Any]]:
    return list(batch), list(map(to_arrow, batch.values()))


def write_table(path: str, batches: Iterator[tuple[Sequence[str], Sequence[Any]]], **options: Any) -> None:
    """CSV or Parquet, by the path's ending. Each batch has the headings, and an Arrow array for each."""
    import pyarrow as pa

    if path.endswith(".csv"):
        from pyarrow.csv import CSVWriter as Writer
    else:
        from pyarrow.parquet import ParquetWriter as Writer

    records = (pa.RecordBatch.from_arrays(list(columns), list(headings)) for headings, columns in batches)
    first = next(records)
    with durable(path) as file, Writer(file, first.schema, **options) as writer:
        for record in chain([first], records):
            writer.write_batch(record)


def as_text(texts: np.ndarray) -> np.ndarray:
    """An apostrophe goes before each string that a spreadsheet would run. Signed numbers stay as they are."""
    return np.array([f"'{text}" if FORMULA.match(text) else text for text in texts], object)
