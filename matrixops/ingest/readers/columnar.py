"""Parquet files, and pandas and Arrow frames: a list of entries, or a dense table."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from matrixops.errors import Refusal
from matrixops.ingest.legends import Legend
from matrixops.ingest.options import Reading
from matrixops.ingest.readers.arrays import loading
from matrixops.ingest.readers.columns import Selection, converter, fractional_ids, numbers, table_columns
from matrixops.ingest.readers.fields import BadRow
from matrixops.ingest.source import Chunk, OpenedInput
from matrixops.job import reference

PART_ROWS = 2**22
TOP_ROWS = 2000
COLUMNS = b"factorflow.columns"  # in a file's metadata: its own --columns


def as_table(frame: Any) -> Any:
    if not hasattr(frame, "iloc"):
        return pa.table(frame)
    try:
        # Only an index that a user has set holds names.
        plain = type(frame.index).__name__ == "RangeIndex"
        return pa.Table.from_pandas(frame.rename(columns=str), preserve_index=not plain, nthreads=1)
    except (ValueError, TypeError) as error:
        raise Refusal(f"The data frame cannot be read: {error}") from None


def open_frame(name: str, frame: Any, reading: Reading, modes: list[str] | None = None) -> OpenedInput:
    table = as_table(frame)
    source = _describe(name, table.schema, table.num_rows, reading, modes)
    if _is_assumed(reading, modes):
        _check_not_a_table(source, table.slice(0, TOP_ROWS))
    source.chunks = partial(_frame_chunks, name, source.setup, table)
    return source


def _is_assumed(reading: Reading, modes: list[str] | None) -> bool:
    """Whether nothing says that the rows are entries."""
    return not (reading.columns or reading.format) and modes is None


def _check_not_a_table(source: OpenedInput, top: Any) -> None:
    ids = [_plain(top[name]) for _, name in source.setup["used"][:2]]
    fractions = (abs(np.modf(numbers(column, True))[0]) > 0 for column in ids)
    if all(_is_numeric(column.type) for column in ids) and any(map(np.any, fractions)):
        raise fractional_ids(source.name)


def _frame_chunks(name: str, setup: dict[str, Any], table: Any, size: int) -> Iterator[Chunk]:
    step = _batch_rows(setup, size)
    return _chunks(name, setup, (table.slice(start, step) for start in range(0, len(table), step)), 0)


def open_parquet(
    name: str, paths: list[str], reading: Reading, modes: list[str] | None = None
) -> OpenedInput:
    import pyarrow.parquet

    parts: list[dict[str, Any]] = []
    schema, total = None, 0
    for path in paths:
        with loading(path, "Parquet") as file:
            parquet, start = pyarrow.parquet.ParquetFile(file), 0
        schema = schema or parquet.schema_arrow
        if sorted(parquet.schema_arrow.names) != sorted(schema.names):
            raise Refusal(f"{path} has other columns than {paths[0]}, so they are not parts of one input.")
        for group in range(parquet.num_row_groups):
            if not group or start - parts[-1]["start"] >= PART_ROWS:
                parts.append({"path": path, "start": start, "groups": []})
            parts[-1]["groups"].append(group)
            start += parquet.metadata.row_group(group).num_rows
        total += start
    source = _describe(name, schema, total, reading, modes)
    if _is_assumed(reading, modes):
        with loading(parts[0]["path"], "Parquet") as file:
            for top in islice(pyarrow.parquet.ParquetFile(file).iter_batches(TOP_ROWS, [0]), 1):
                _check_not_a_table(source, top)
    source.reader, source.parts = reference(read_part), parts
    return source


def read_part(setup: dict[str, Any], part: dict[str, Any], size: int) -> Iterator[Chunk]:
    import pyarrow.parquet

    with loading(part["path"], "Parquet") as file:
        parquet = pyarrow.parquet.ParquetFile(file, buffer_size=2**16, pre_buffer=False)
        names = [name for _, name in setup["used"]]
        batches = parquet.iter_batches(_batch_rows(setup, size), part["groups"], names, use_threads=False)
        yield from _chunks(part["path"], setup, batches, part["start"])


def _batch_rows(setup: dict[str, Any], size: int) -> int:
    return max(size // (8 * len(setup["used"])), 1)


def _is_numeric(kind: Any) -> bool:
    return any(
        test(kind)
        for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    )


def _describe(name: str, schema: Any, count: int, reading: Reading, modes: list[str] | None) -> OpenedInput:
    if not count:
        raise Refusal(f"{name} is empty.")
    indexes = [
        column for column in (schema.pandas_metadata or {}).get("index_columns", []) if column in schema.names
    ]
    header = schema.names
    if reading.format == "table":
        index = header.index(indexes[0]) if indexes else None
        if not indexes and (reading.index == "yes" or not (reading.index or _is_numeric(schema.types[0]))):
            index = 0
        values = table_columns(reading.columns, header, len(header), name)
        values = values or [n for n, column in enumerate(header) if n != index and column not in indexes]
        source = OpenedInput(name, "rows", [None, len(values)], count * len(values), complete=True)
        source.axes = {1: Legend.of([header[column] for column in values])}
        ids, source.setup = [] if index is None else [index], {"table": {"values": values, "index": index}}
    else:
        header = [column for column in header if not column.startswith("__index_level_")]
        columns = reading.columns or (schema.metadata or {}).get(COLUMNS, b"").decode()
        selection = Selection.of(columns, header, len(header), name, modes)
        source = OpenedInput(
            name, "labels", [None] * len(selection.ids), count, modes=selection.modes(header)
        )
        ids, values = selection.ids, [] if selection.value is None else [selection.value]
        source.setup = {"entries": asdict(selection)}
    for column in values:
        if not _is_numeric(kind := schema.field(header[column]).type):
            raise Refusal(
                f"The column {header[column]} of {name} holds {kind}, not numbers. Choose with --columns."
            )
    source.setup["used"] = [[column, header[column]] for column in dict.fromkeys([*ids, *values])]
    return source


def _chunks(name: str, setup: dict[str, Any], batches: Iterable[Any], start: int) -> Iterator[Chunk]:
    convert = converter(setup, trim=False)
    for batch in batches:
        try:
            yield convert({column: _plain(batch[field]) for column, field in setup["used"]})
        except BadRow as bad:
            raise Refusal(f"{name}, row {start + bad.row + 1:,}: {bad.reason}.") from None
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
            raise Refusal(
                f"{name} has a column that cannot serve as ids ({error}). A list needs :split."
            ) from None
        start += len(batch)


def _plain(column: Any) -> Any:
    """A categorical column would bring along the categories that no row uses."""
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
