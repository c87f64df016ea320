"""Delimited text: a list of entries, or a dense table."""

import re
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import takewhile
from typing import Any

import numpy as np

from matrixops.errors import Refusal
from matrixops.ingest.legends import Legend
from matrixops.ingest.options import Reading
from matrixops.ingest.readers.columns import (
    Selection,
    converter,
    fractional_ids,
    is_name,
    table_columns,
    tokens,
)
from matrixops.ingest.readers.fields import GAPS, Dialect, number
from matrixops.ingest.readers.hints import ID_HEADING, check_entries, check_prose, check_table, looks_like_ids
from matrixops.ingest.readers.lines import Text, estimated_entries
from matrixops.ingest.readers.paths import keys_of
from matrixops.ingest.readers.sniffing import GEO_END, GEO_START, Top, is_number, is_word
from matrixops.ingest.source import Chunk, OpenedInput
from matrixops.job import reference


def _first_top(name: str, paths: list[str], reading: Reading, needed: int, prose: bool = False) -> Top:
    for path in paths:
        if (top := Top.of(path, reading, needed, prose=prose)).records:
            return top
        if any(line.count('"') for line in top.lines[reading.skip_lines :]):
            raise Refusal(f"{path} starts with a quote that is not closed.")
    raise Refusal(f"{name} is empty.")


def open_entries(
    name: str, paths: list[str], reading: Reading, modes: list[str] | None = None
) -> OpenedInput:
    """Given the `modes` of a fit, only the ids are read."""
    wanted = [token for token, _ in tokens(reading.columns or "1,2,3")][: None if modes is None else -1]
    keys, prose = list(keys_of(name, paths[0])), ":words" in reading.columns
    names = [token for token in wanted if is_name(token) and token.casefold() not in map(str.casefold, keys)]
    needed = max([2 - prose, len(names), *(int(token) for token in wanted if token.isdecimal())])
    top = _first_top(name, paths, reading, needed, prose)
    sought = names or [mode for mode in modes or [] if mode and mode not in keys]
    named = _place_of(top, sought) if reading.header != "no" else None
    first = top.after_titles() if named is None else named
    fields = _as_header(top, first)
    if not top.fits(fields):
        raise _misfit(top, first)
    plain = all(map(is_word, filter(None, fields))) and any(
        top.is_numeric(n, first + 1) for n in range(top.width)
    )
    header = fields if reading.header == "yes" or named is not None or (plain and not reading.header) else []
    check_entries(top, first + bool(header), bool(reading.columns))
    if modes is None and not reading.format:
        firsts = [top.column(n, first + 1)[:50] for n in range(top.width)]
        is_short = all(is_word(field) and len(field.split()) < 4 for field in fields)
        check_prose(
            top.text.path, reading.columns, header or fields * (is_short and reading.header != "no"), firsts
        )
    selection = Selection.of(reading.columns, header, top.width, top.text.path, modes, keys, reading)
    if (
        re.match(r"% sym\b|# Undirected graph", top.text.head()[1][0])
        and modes is None
        and selection.ids == [0, 1]
    ):
        selection = replace(selection, mirrored=True)  # as KONECT and SNAP mark them
    has_header = (
        reading.header == "yes" if reading.header else named is not None or _is_header(top, first, selection)
    )
    header, start = fields if has_header else [], first + has_header
    if is_assumed := not (reading.columns or reading.format or modes is not None):
        _check_not_a_table(top, start)
    values = [n for n in range(top.width) if n == selection.value]
    types = ["label" if n in selection.ids else "number" if n in values else "" for n in range(top.width)]
    is_chosen = reading.columns or all(top.is_numeric(n, start) for n in values)
    hint = "" if is_chosen else ". Choose the value with --columns, or a constant: --columns 1,2,3,1.0"
    dialect = Dialect(top.delimiter, types, top.decimal(reading, values, start), hint=hint, spare=top.spare)
    if header and not values:  # a value would show a second header, by being no number
        dialect = replace(dialect, header=top.lines[top.records[first][0]])
    source = selection.source(name, header, estimated_entries(paths, 8 if prose else 2 * top.width + 2))
    source.could_be_table = is_assumed and top.is_numeric(1, start) and not selection.mirrored
    source.notes += [f"{name} is an undirected graph, so each edge stands both ways."] * selection.mirrored
    source.setup["dialect"] = asdict(replace(dialect, field_lines=10**5) if prose else dialect)
    return _with_parts(source, paths, reading, top, first, header)


def _as_header(top: Top, place: int) -> list[str]:
    fields = top.records[place][1]
    fields = fields[: top.width] if top.fits(fields) else fields
    return [fields[0].removeprefix("# "), *fields[1:]]  # as NumPy writes one


def _place_of(top: Top, names: list[str]) -> int | None:
    """Of the first record that holds all the names."""
    wanted = {name.casefold() for name in names}
    for place in range(min(len(top.records), 50) if names else 0):
        if top.fits(fields := _as_header(top, place)) and wanted <= {field.casefold() for field in fields}:
            return place
    return None


def _misfit(top: Top, place: int) -> Refusal:
    line, fields = top.records[place]
    if fields[-1].endswith(":") or sum(not top.fits(each) for _, each in top.records[place:]) > 2:
        return top.unexpected("the same number of fields on every line")
    reason = f"it has {len(fields)} fields where {top.width} are expected"
    return top.refuse(place, f"{reason}. If it is not data, add --skip-lines {line + 1}")


def _is_header(top: Top, first: int, selection: Selection) -> bool:
    fields = top.records[first][1]
    value = selection.value if selection.value in range(top.width) else None
    selection = replace(selection, ids=[n for n in selection.ids if 0 <= n < top.width], value=value)
    if any(is_number(fields[n]) for n in selection.ids):
        return False
    others = [row for _, row in top.records[first + 1 :] if top.fits(row) and row != fields]
    recurs = [any(row[n] == fields[n] for row in others) for n in selection.ids]
    unclear = top.refuse(first, "it could be a header or an entry. Add --header yes or --header no")
    columns = range(top.width) if selection.value is None else [selection.value]
    words = [fields[n] for n in columns if is_word(fields[n]) and top.is_numeric(n, first + 1)]
    if words:
        # An id may equal its column's name, but this may also be an entry with a value such as #DIV/0!.
        starts_a_group = any(row[0] == fields[0] for row in others[:1])
        if all(recurs) or starts_a_group or (any(recurs) and not any(word[0].isalpha() for word in words)):
            raise unclear
        return True
    if selection.value is not None:
        return is_word(fields[selection.value]) and not any(recurs)
    if any(recurs) or any(map(is_number, fields)):
        return False
    digits = [[bool(re.search(r"\d", field)) for field in top.column(n, first)] for n in selection.ids]
    if any(len(column) > 1 and all(column[1:]) for column in digits):  # ids such as u17
        return not any(all(column) for column in digits)
    raise unclear


def _check_not_a_table(top: Top, start: int) -> None:
    if all(top.is_numeric(n, start) for n in range(3)):
        fractions = [
            field for n in (0, 1) for field in top.column(n, start) if re.search(r"[.,]\d*[1-9]", field)
        ]
        if any(map(is_number, fractions)):
            raise fractional_ids(top.text.path)


def open_table(name: str, paths: list[str], reading: Reading) -> OpenedInput:
    top = _first_top(name, paths, reading, 2)
    first = top.after_titles()
    fields = _as_header(top, first)
    if (
        len(fields) == top.width - 1
        and reading.header != "no"
        and (reading.header or any(map(is_word, fields)))
    ):
        fields = ["", *fields]  # R leaves out the corner
    if not top.fits(fields):
        raise _misfit(top, first)
    has_header = reading.header == "yes" if reading.header else _is_table_header(top, first, fields)
    header, start = fields if has_header else [], first + has_header
    chosen = table_columns(reading.columns, header, top.width, top.text.path)
    named = (
        reading.index == "yes"
        if reading.index
        else 0 not in chosen and _has_index(top, start, header, chosen)
    )
    texts = list(
        takewhile(lambda n: n not in chosen and _is_text(top, n, start), range(1, top.width * named))
    )
    names = top.column(0, start)
    further = texts if len(set(names)) < len(names) else []  # otherwise they only describe the row
    if not (values := chosen or list(range(named + len(texts), top.width))) or (named and 0 in values):
        raise Refusal(
            f"{top.text.path} has no columns of values beside its row names. Check the --delimiter."
        )
    check_table(top, start, header, values, bool(chosen))
    types = ["label" if n in (0, *further) and named else "" for n in range(top.width)]
    for column in values:
        types[column] = "number"
    hint = ". To leave a column out, choose the others, as in --columns 1-4,6"
    dialect = Dialect(
        top.delimiter, types, top.decimal(reading, values, start), gaps=True, hint=hint, spare=top.spare
    )
    if top.text.head()[1][0].startswith(("!Series_", GEO_START)):
        dialect = replace(dialect, footer=GEO_END)
    source = OpenedInput(name, "rows", [None, len(values)], estimated_entries(paths, 2), complete=True)
    source.axes = {1: Legend.of([header[column] for column in values])} if header else {}
    source.setup = {
        "dialect": asdict(dialect),
        "table": {"values": values, "index": 0 if named else None, "further": further},
    }
    source.notes.append(f"{name} is a table {'with' if named else 'without'} row names.")
    source.notes += [f"Left out column {n + 1}, which holds text." for n in texts if n not in further]
    return _with_parts(source, paths, reading, top, first, header)


def _is_text(top: Top, column: int, start: int) -> bool:
    fields = top.column(column, start)
    return any(map(is_word, fields)) and not any(map(is_number, fields))


def _is_table_header(top: Top, first: int, fields: list[str]) -> bool:
    """A row with one broken cell is no header, and a row of years or wavelengths is no data."""
    below, (corner, *rest) = first + 1, fields
    over_numbers = [field for n, field in enumerate(fields) if field not in GAPS and top.is_numeric(n, below)]
    words = sum(map(is_word, over_numbers or rest))
    if 2 * words > len(over_numbers):
        return True
    if unclear := not corner and all(rest):  # as pandas writes one
        ids = top.column(0, below)
        are_ids = all(name.lstrip("-").isdecimal() for name in ids) and len(set(ids)) == len(ids)
        if not top.is_numeric(0, below) or (are_ids and len(set(rest)) == len(rest)):
            return True
    if unclear or words or _could_number_columns(top, below, fields):
        raise top.refuse(first, "it could name the columns or be data. Add --header yes or --header no")
    return False


def _could_number_columns(top: Top, below: int, fields: list[str]) -> bool:
    def steps(row: list[str]) -> np.ndarray:
        return np.diff(np.array([number(field.replace(",", "."), "") for field in row], float))

    numbers = fields if is_number(fields[0]) else fields[1:]
    if len(numbers) > 2 and (numbers is not fields or numbers[0] == "0") and (steps(numbers) == 1).all():
        return True
    rising = [(steps(row[1 : top.width]) > 0).all() for _, row in top.records[below - 1 : below + 1]]
    return top.width > 6 and rising == [True, False]


def _has_index(top: Top, start: int, header: list[str], chosen: list[int]) -> bool:
    if top.width == 1 or header[:1] == [""] or not top.is_numeric(0, start):
        return top.width > 1
    if chosen:
        return False
    if header and is_word(header[0]) and all(map(is_number, header[1:])):  # as a pivot has its ids
        return True
    if (header and ID_HEADING.search(header[0])) or looks_like_ids(top.column(0, start), bool(header)):
        raise Refusal(
            f"The column {header[0] if header else 1} of {top.text.path} could name the rows or be data. "
            "Add --index yes or --index no."
        )
    return False


def _with_parts(
    source: OpenedInput, paths: list[str], reading: Reading, top: Top, first: int, header: list[str]
) -> OpenedInput:
    source.reader = reference(read_part)
    for line, _ in top.records[:first]:
        source.notes.append(f"Skipped line {line + 1} of {top.text.path} as a title: {top.lines[line][:80]}")
    if header:
        source.notes.append(f"The header of {top.text.path} is: {', '.join(header)[:200]}")
    for path in paths:
        if path == top.text.path:
            skip = top.line_after(first) if header else top.records[first][0]
        else:
            skip = _lines_to_skip(Top.of(path, reading, 0, top.delimiter), top, first) if header else 0
        text = replace(top.text, path=path, skip=skip or reading.skip_lines)
        # Prose is likely to have a line break somewhere, even if there is none at the top.
        parts = text.parts(not top.multiline) if source.stop_words is None else text.parts(quoted=True)
        source.parts += (asdict(part) | {"keys": keys_of(source.name, path)} for part in parts)
    return source


def _lines_to_skip(part: Top, top: Top, first: int) -> int:
    """A further part may or may not repeat the header."""
    header = [field.casefold() for field in top.records[first][1]]
    for place, (_, fields) in enumerate(part.records[: first + 1]):
        if (folded := [field.casefold() for field in fields]) == header:
            return part.line_after(place)
        if len(set(folded) & set(header) - {""}) and all(map(is_word, filter(None, fields))):
            raise part.refuse(place, f"its header differs from that of {top.text.path}")
    return 0


def read_part(setup: dict[str, Any], part: dict[str, Any], size: int) -> Iterator[Chunk]:
    dialect, text = (
        Dialect(**setup["dialect"]),
        Text(**{name: v for name, v in part.items() if name != "keys"}),
    )
    return dialect.read(text, size, converter(setup, dialect.delimiter, part["keys"]))
