"""JSON lines: an object on each line, whose fields are the columns."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import pyarrow as pa
import pyarrow.json

from matrixops.errors import Refusal, UnchosenColumns
from matrixops.ingest.options import Reading
from matrixops.ingest.readers.columnar import describe, to_chunk
from matrixops.ingest.readers.fields import BadRow, refuse_line
from matrixops.ingest.readers.lines import Text, estimated_entries
from matrixops.ingest.readers.paths import keys_of
from matrixops.ingest.source import Chunk, OpenedInput
from matrixops.job import reference


def open_json(name: str, paths: list[str], reading: Reading, modes: list[str] | None = None) -> OpenedInput:
    """The top of the first file says which fields there are, and whether ids are numbers."""
    texts = [Text(path, reading.encoding, reading.skip_lines) for path in paths]
    objects = next(filter(None, map(_top, texts)), [])
    fields = dict.fromkeys(field for each in objects for field in each)
    top = pa.table({field: _column([each.get(field) for each in objects]) for field in fields})
    is_assumed = not (reading.columns or reading.format) and modes is None
    if is_assumed and len(fields) == 3 and not all(map(pa.types.is_string, top.schema.types[:2])):
        raise UnchosenColumns(
            f"The fields of {name} have no order. Name two ids and then the value with --columns, "
            f"from {', '.join(fields)}."
        )
    count = estimated_entries(paths, 8 * len(fields) or 1) + 1 if objects else 0
    source = describe(name, top, count, 8 * len(fields), reading, modes, list(keys_of(name, paths[0])))
    values = (
        source.setup["table"]["values"] if "table" in source.setup else [source.setup["entries"]["value"]]
    )
    source.setup["types"] = {
        field: _type_name(top[field].type, column in values) for column, field in source.setup["used"]
    }
    source.reader = reference(read_part)
    source.parts = [
        asdict(part) | {"keys": keys_of(name, text.path)} for text in texts for part in text.parts()
    ]
    return source


def _top(text: Text) -> list[dict[str, Any]]:
    objects = []
    for number, line in list(enumerate(text.head(text.skip + 16)[1]))[text.skip :]:
        try:
            objects += [{**json.loads(line)}] if line.strip() else []
        except (ValueError, TypeError):
            raise refuse_line(
                text.path, number, f"JSON lines have an object on each line, not {line[:40]}"
            ) from None
    return objects


def _column(values: list[Any]) -> Any:
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError):  # of several types, which matters only if it is chosen
        return pa.array(map(str, values))


def _type_name(kind: Any, is_value: bool) -> str:
    """A value may be 5 at the top, and 4.5 further down."""
    if pa.types.is_list(kind):
        return f"[{_type_name(kind.value_type, False)}"
    return (
        "double"
        if is_value and kind != pa.bool_()
        else str(kind)
        if pa.types.is_primitive(kind) and kind != pa.null()
        else "string"
    )


def _type(name: str) -> Any:
    return pa.list_(_type(name[1:])) if name.startswith("[") else pa.type_for_alias(name)


def read_part(setup: dict[str, Any], part: dict[str, Any], size: int) -> Iterator[Chunk]:
    text, offset = Text(**{name: value for name, value in part.items() if name != "keys"}), 0
    schema = pa.schema({field: _type(name) for field, name in setup["types"].items()})
    options = pa.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
    for piece in text.pieces(size):
        try:
            reading = pa.json.ReadOptions(use_threads=False, block_size=len(piece) + 1)
            if len(table := pa.json.read_json(pa.py_buffer(piece), reading, options)):
                yield to_chunk(text.path, setup, table, part["keys"])
        except pa.ArrowInvalid as error:
            raise Refusal(f"{text.path}, from line {text.lines_before(offset) + 1:,} on: {error}") from None
        except BadRow as bad:
            filled = [number for number, line in enumerate(piece.split(b"\n")) if line.strip()]
            line = filled[min(bad.row, len(filled) - 1)]
            raise refuse_line(text.path, text.lines_before(offset) + line, bad.reason) from None
        offset += len(piece)
