"""Lines of text as columns.

Arrow reads a piece that is regular. Any other piece goes through the csv module, which forgives more and
knows its line numbers. Neither is allowed to pass over a line that holds anything.
"""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from operator import methodcaller
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.csv

from matrixops.arrow import to_arrow
from matrixops.errors import Refusal
from matrixops.ingest.readers.lines import MARK, MAX_LINE, Text, not_text
from matrixops.ingest.readers.quotes import standard

T = TypeVar("T")

SPACES = " "  # as a delimiter, any run of spaces and tabs
STAND_IN = "\x1f"  # for a delimiter of several characters
GAPS = ("", "NA", "N/A", "#N/A", "na", "n/a", "NaN", "nan", "null", "NULL", "None", "?")
COMMA_HINT = ". If the decimal mark is a comma, add --decimal comma"
TYPES = {"label": pa.string(), "index": pa.int32(), "number": pa.float64()}
GROUPED = r"[-+]?[1-9]\d{0,2}(?:[%s' \u00a0\u202f\u2019]\d{3})+(?:[%s]\d*)?"
NUMBER = re.compile(
    r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[ed][-+]?\d+)?|nan|inf|infinity)", re.ASCII | re.IGNORECASE
)


class BadRow(Exception):
    def __init__(self, row: int, reason: str) -> None:
        self.row, self.reason = row, reason


def require(good: np.ndarray, reason: str) -> None:
    if not good.all():
        raise BadRow(int(good.argmin()), reason)


def number(text: str, decimal: str) -> float | None:
    """Digits may be grouped only where the decimal mark is known."""
    text = text.replace("\u2212", "-")
    if decimal and re.fullmatch(GROUPED % ("," if decimal == "." else ".", decimal), text):
        text = re.sub(rf"[^-\d{decimal}]", "", text)
    if decimal == ",":
        text = "" if "." in text else text.replace(",", ".")
    return float(text.replace("D", "e").replace("d", "e")) if NUMBER.fullmatch(text) else None


def records(lines: Iterable[str], delimiter: str, quoted: bool = True) -> Iterator[tuple[int, list[str]]]:
    """The first line, counting from 0, and the fields of each record that is not blank."""
    if delimiter == SPACES:
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    elif len(delimiter) > 1:
        lines, delimiter = map(methodcaller("replace", delimiter, STAND_IN), lines), STAND_IN
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    line = 0
    try:
        for record in reader:
            if any(fields := [field.strip() for field in record]):
                yield line, fields
            line = reader.line_num
    except csv.Error:
        raise BadRow(
            line, 'a quote is not closed. Put the field in quotes, and double its own: """a"" b"'
        ) from None


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    types: list[str]  # of each column: a key of TYPES, or "" to leave it unread
    decimal: str = ""  # "." or ",", if known
    quoted: bool = True
    comments: str = ""  # the characters that start one
    gaps: bool = False  # whether a number may be missing
    hint: str = ""  # for a field that is not a number
    spare: int = 0  # empty fields that usually end a line
    header: str = ""  # a line to refuse, since it shows that files were joined
    footer: str = ""  # a line to pass over
    field_lines: int = 1000  # the most that a quoted field is sure to run over

    def read(self, text: Text, size: int, convert: Callable[[dict[int, Any]], T]) -> Iterator[T]:
        """`convert` takes Arrow arrays by column. It may raise BadRow, which becomes a Refusal."""
        offset = 0
        for piece in text.pieces(size, self.field_lines * self.quoted):
            if (line := self._second_header(piece)) is not None:
                raise refuse_line(text.path, text.lines_before(offset) + line, "it repeats the header")
            length, piece = len(piece), piece.replace(self.footer.encode(), b"") if self.footer else piece
            tabs = len(self.types) + self.spare - 1
            piece, is_regular = standard(piece, self.delimiter, tabs) if self.quoted else (piece, True)
            try:
                if not is_regular:  # Arrow would drop a stray quote, or let it swallow lines
                    raise BadRow(0, "")
                yield convert(self._quickly(piece))
            except (pa.ArrowInvalid, BadRow):
                try:
                    yield from self._carefully(piece, convert)
                except BadRow as bad:
                    raise refuse_line(text.path, text.lines_before(offset) + bad.row, bad.reason) from None
                except UnicodeError:
                    raise not_text(text.path, text.encoding) from None
            offset += length

    def _second_header(self, piece: bytes) -> int | None:
        if not (header := self.header.encode()) or header not in piece:
            return None
        lines = (line.removeprefix(MARK.encode()) for line in piece.splitlines())
        return next((n for n, line in enumerate(lines) if line == header), None)

    def _quickly(self, piece: bytes) -> dict[int, Any]:
        if len(self.delimiter) > 1:
            return self._arrow(piece.replace(self.delimiter.encode(), STAND_IN.encode()), STAND_IN)
        if self.delimiter == SPACES and b'"' not in piece:
            with suppress(pa.ArrowInvalid):
                return self._arrow(piece, " ")
            piece = _squeeze(piece)
        return self._arrow(piece, self.delimiter)

    def _arrow(self, piece: bytes, delimiter: str) -> dict[int, Any]:
        types = {str(column): TYPES[kind] for column, kind in enumerate(self.types) if kind}
        spare = {str(len(self.types) + column): pa.null() for column in range(self.spare)}
        quotes = self.quoted and b'"' in piece
        table = pa.csv.read_csv(
            pa.py_buffer(piece),
            pa.csv.ReadOptions(
                use_threads=False,
                block_size=len(piece) + 1,
                column_names=list(map(str, range(len(self.types) + self.spare))),
            ),
            pa.csv.ParseOptions(delimiter=delimiter, quote_char=quotes and '"', newlines_in_values=quotes),
            pa.csv.ConvertOptions(
                column_types=types | spare,
                include_columns=list(types | spare),
                null_values=[] if self.delimiter == SPACES else GAPS if self.gaps else [""],
                decimal_point=self.decimal or ".",
            ),
        )
        # Arrow keeps the quotes of a field that starts with a space.
        if quotes and f'{delimiter} "'.encode() in piece:
            raise BadRow(0, "")
        columns = {int(name): table[name] for name in types}
        if all(column.null_count for column in columns.values()):  # perhaps a spreadsheet's empty row
            raise BadRow(0, "")
        return {n: c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for n, c in columns.items()}

    def _carefully(self, piece: bytes, convert: Callable[[dict[int, Any]], T]) -> Iterator[T]:
        lines: Iterable[str] = map(bytes.decode, piece.splitlines(keepends=True))
        if self.comments:
            lines = (re.split(f"[{self.comments}]", line, maxsplit=1)[0] for line in lines)
        found = records(lines, self.delimiter, self.quoted)
        while batch := list(islice(found, max(2**18 // len(self.types), 1))):
            values = zip(*(self._values(line, fields) for line, fields in batch), strict=True)
            used = [(column, kind) for column, kind in enumerate(self.types) if kind]
            try:
                yield convert({n: _column(v, kind) for (n, kind), v in zip(used, values, strict=True)})
            except BadRow as bad:
                raise BadRow(batch[bad.row][0], bad.reason) from None

    def _values(self, line: int, fields: list[str]) -> list[Any]:
        width = len(self.types)
        if len(fields) < width or any(fields[width:]):
            raise BadRow(line, f"it has {len(fields)} fields where {width} are expected")
        return [
            self._value(line, field, kind) for field, kind in zip(fields, self.types, strict=False) if kind
        ]

    def _value(self, line: int, field: str, kind: str) -> Any:
        if kind == "label":
            return field
        if (value := number(field, self.decimal)) is None and not (self.gaps and field in GAPS):
            if not field:
                raise BadRow(line, "its value is missing")
            hint = COMMA_HINT if "," in field and self.quoted else self.hint
            raise BadRow(line, f"{field[:40]!r} is not a number{hint}")
        if kind == "index":
            if value is None or not value.is_integer() or abs(value) >= 2**31:
                raise BadRow(line, f"{field[:40]} is not an index: a whole number below 2^31")
            return int(value)
        return value


def _column(values: Iterable[Any], kind: str) -> Any:
    """A gap becomes NaN."""
    if kind == "label":
        return to_arrow(np.array(values, object)).cast(TYPES[kind])
    return to_arrow(np.array(values, np.int32 if kind == "index" else np.float64))


def refuse_line(path: str, line: int, reason: str) -> Refusal:
    return Refusal(f"{path}, line {line + 1:,}: {reason}.")


def _squeeze(piece: bytes) -> bytes:
    """With single spaces between fields, and none around them."""
    text = np.frombuffer(piece.translate(bytes.maketrans(b"\t\r", b" \n")) + b"\n", np.uint8)
    text = text[(text != 32) | (np.roll(text, -1) > 32)]
    return text[(text != 32) | (np.roll(text, 1) != 10)].tobytes()
