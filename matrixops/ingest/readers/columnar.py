"""Parquet files, and pandas and Arrow frames: a list of entries, or a dense table."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from matrixops.arrow import to_arrow
from matrixops.errors import Refusal
from matrixops.ingest.legends import Legend
from matrixops.ingest.options import Reading
from matrixops.ingest.readers.arrays import loading
from matrixops.ingest.readers.columns import Selection, converter, fractional_ids, numbers, table_columns
from matrixops.ingest.readers.fields import BadRow
from matrixops.ingest.readers.hints import check_prose
from matrixops.ingest.readers.paths import Keys, keys_of
from matrixops.ingest.source import Chunk, OpenedInput
from matrixops.job import reference

PART_ROWS = 2**22
TOP_ROWS = 2000
COLUMNS = b"factorflow.columns"  # in a file's metadata: its own --columns
UNNAMED = re.compile(r"__index_level_\d+__|__null_dask_index__")


def as_table(frame: Any) -> Any:
    """With pandas' index as columns, which come first."""
    try:
        if hasattr(frame, "iloc"):
            frame = frame.to_frame() if frame.ndim == 1 else frame
            frame = pa.Table.from_pandas(frame.rename(columns=str), nthreads=1)
        table = frame if isinstance(frame, pa.Table) else pa.table(frame)
    except (ValueError, TypeError) as error:
        raise Refusal(f"The data frame cannot be read: {error}") from None
    return _with_index(table, table.schema, len(table), 0)


def index_names(schema: Any) -> list[str]:
    """Of the columns that hold pandas' index."""
    levels = (schema.pandas_metadata or {}).get("index_columns", [])
    names = (level if isinstance(level, str) else _range_name(level) for level in levels)
    return [name for name in names if name in schema.names]


def _range_name(level: dict[str, Any]) -> str:
    return "__index_level_0__" if level["name"] is None else str(level["name"])


def _with_index(table: Any, schema: Any, count: int, start: int) -> Any:
    """Some of the `count` rows that `schema` describes. An index that is a range is only in its metadata."""
    for level in (schema.pandas_metadata or {}).get("index_columns", []):
        if isinstance(level, dict) and _range_name(level) not in schema.names:
            ids = range(level["start"], level["stop"], level["step"])
            if len(ids) == count and (level["name"] is not None or ids != range(count)):
                ids = ids[start : start + len(table)]
                table = table.append_column(
                    _range_name(level), to_arrow(np.arange(ids.start, ids.stop, ids.step))
                )
    table = table.replace_schema_metadata(schema.metadata)
    first = [table.schema.names.index(name) for name in index_names(table.schema)]
    return (
        table.select([*first, *(n for n in range(table.num_columns) if n not in first)]) if first else table
    )


def open_frame(name: str, frame: Any, reading: Reading, modes: list[str] | None = None) -> OpenedInput:
    table = as_table(frame)
    source = describe(
        name, table.slice(0, TOP_ROWS), len(table), table.nbytes // max(len(table), 1), reading, modes
    )
    source.chunks = partial(_frame_chunks, name, source.setup, table)
    return source


def _frame_chunks(name: str, setup: dict[str, Any], table: Any, size: int) -> Iterator[Chunk]:
    step = _batch_rows(setup, size)
    return _chunks(name, setup, (table.slice(start, step) for start in range(0, len(table), step)), 0, {})


def open_parquet(
    name: str, paths: list[str], reading: Reading, modes: list[str] | None = None
) -> OpenedInput:
    import pyarrow.parquet

    parts: list[dict[str, Any]] = []
    top, names, total, size = None, None, 0, 0
    for path in paths:
        with loading(path, "Parquet") as file:
            parquet, start = pyarrow.parquet.ParquetFile(file, buffer_size=2**16, pre_buffer=False), 0
            schema, count = parquet.schema_arrow, parquet.metadata.num_rows
            if top is None and count:
                batches = (
                    parquet.iter_batches(TOP_ROWS, use_threads=False) if reading.format != "table" else []
                )
                top = _with_index(pa.Table.from_batches(islice(batches, 1), schema), schema, count, 0)
        own = set(schema.names) - set(index_names(schema))
        if own != (names := names or own):
            raise Refusal(f"{path} has other columns than {paths[0]}, so they are not parts of one input.")
        for group in range(parquet.num_row_groups):
            if not group or start - parts[-1]["start"] >= PART_ROWS:
                parts.append({"path": path, "start": start, "groups": [], "keys": keys_of(name, path)})
            parts[-1]["groups"].append(group)
            start += parquet.metadata.row_group(group).num_rows
            size += parquet.metadata.row_group(group).total_byte_size
        total += start
    source = describe(name, top, total, size // max(total, 1), reading, modes, list(keys_of(name, paths[0])))
    source.reader, source.parts = reference(read_part), parts
    return source


def read_part(setup: dict[str, Any], part: dict[str, Any], size: int) -> Iterator[Chunk]:
    import pyarrow.parquet

    with loading(part["path"], "Parquet") as file:
        parquet = pyarrow.parquet.ParquetFile(file, buffer_size=2**16, pre_buffer=False)
        schema, count, start = parquet.schema_arrow, parquet.metadata.num_rows, part["start"]
        stored = set(schema.names)
        names = [name for _, name in setup["used"] if name in stored]
        for batch in parquet.iter_batches(_batch_rows(setup, size), part["groups"], names, use_threads=False):
            batch = batch if len(names) == len(setup["used"]) else _with_index(batch, schema, count, start)
            yield from _chunks(part["path"], setup, [batch], start, part["keys"])
            start += len(batch)


def _batch_rows(setup: dict[str, Any], size: int) -> int:
    return max(size // setup["row_bytes"], 1)


def _is_numeric(kind: Any) -> bool:
    return any(
        test(kind)
        for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    )


def describe(
    name: str,
    top: Any,
    count: int,
    row_bytes: int,
    reading: Reading,
    modes: list[str] | None,
    keys: Iterable[str] = (),
) -> OpenedInput:
    """From the `top` of `count` rows. `keys` are those of the partitions."""
    if not count:
        raise Refusal(f"{name} is empty.")
    schema, header = top.schema, top.schema.names
    indexes = index_names(schema)
    if reading.format == "table":
        ids = list(map(header.index, indexes))
        if not indexes and (reading.index == "yes" or not (reading.index or _is_numeric(schema.types[0]))):
            ids = [0]
        values = table_columns(reading.columns, header, len(header), name)
        values = values or [n for n in range(len(header)) if n not in ids]
        source = OpenedInput(name, "rows", [None, len(values)], count * len(values), complete=True)
        source.axes = {1: Legend.of([header[column] for column in values])}
        source.setup = {"table": {"values": values, "index": ids[0] if ids else None, "further": ids[1:]}}
    else:
        if len(indexes) < 2 or len(header) > len(indexes) + 1:  # as after stack(), levels need no names
            header = [column for column in header if not UNNAMED.fullmatch(column)]
        source, selection = _entries(name, top.select(header), count, reading, modes, list(keys))
        ids, values = selection.ids, [] if selection.value is None else [selection.value]
    used = [column for column in dict.fromkeys([*ids, *values]) if 0 <= column < len(header)]
    for column in set(used) & set(values):
        if not _is_numeric(kind := schema.field(header[column]).type):
            raise Refusal(
                f"The column {header[column]} of {name} holds {kind}, not numbers. Choose with --columns."
            )
    source.setup |= {"used": [[column, header[column]] for column in used], "row_bytes": 8 * len(used)}
    if source.stop_words is not None:
        source.setup["row_bytes"] = max(row_bytes, top.nbytes // len(top), 8)
        source.entries = count * source.setup["row_bytes"] // 8
    return source


def _entries(
    name: str, top: Any, count: int, reading: Reading, modes: list[str] | None, keys: list[str]
) -> tuple[OpenedInput, Selection]:
    header = top.schema.names
    columns = reading.columns or (top.schema.metadata or {}).get(COLUMNS, b"").decode()
    if modes is None and not reading.format:
        firsts = [
            [each for each in column.slice(0, 50).to_pylist() if isinstance(each, str)]
            for column in _texts(top)
        ]
        check_prose(name, columns, header, firsts)
    selection = Selection.of(columns, header, len(header), name, modes, keys, reading)
    source = selection.source(name, header, count)
    if not (columns or reading.format) and modes is None:
        ids = [_plain(top[column]) for column in (0, 1)]
        fractions = (abs(np.modf(numbers(column, True))[0]) > 0 for column in ids)
        if all(_is_numeric(column.type) for column in ids) and any(map(np.any, fractions)):
            raise fractional_ids(name)
        source.could_be_table = _is_numeric(ids[1].type)
    return source, selection


def _texts(top: Any) -> list[Any]:
    """Its columns, with nothing in those that are not text."""
    return [column if "string" in str(column.type) else column.slice(0, 0) for column in top.columns]


def to_chunk(name: str, setup: dict[str, Any], batch: Any, keys: Keys) -> Chunk:
    try:
        return converter(setup, "", keys)({column: _plain(batch[field]) for column, field in setup["used"]})
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
        raise Refusal(
            f"{name} has a column that cannot serve as ids ({error}). A list needs :split."
        ) from None


def _chunks(
    name: str, setup: dict[str, Any], batches: Iterable[Any], start: int, keys: Keys
) -> Iterator[Chunk]:
    for batch in batches:
        try:
            yield to_chunk(name, setup, batch, keys)
        except BadRow as bad:
            raise Refusal(f"{name}, row {start + bad.row + 1:,}: {bad.reason}.") from None
        start += len(batch)


def _plain(column: Any) -> Any:
    """A categorical column would bring along the categories that no row uses."""
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
