"""--columns, and the step from chosen columns to a chunk. Text, Parquet and frames share both."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from matrixops.arrow import to_arrow
from matrixops.errors import NoValueColumn, Refusal, UnchosenColumns
from matrixops.ingest import rows
from matrixops.ingest.labels import absent_ids
from matrixops.ingest.options import Reading
from matrixops.ingest.readers.fields import BadRow, require
from matrixops.ingest.readers.paths import Keys
from matrixops.ingest.readers.words import count_words, stop_words
from matrixops.ingest.source import Chunk, OpenedInput

MODIFIERS = ("day", "week", "month", "year", "split", "words")
LINE = -1  # as a column, the number of the line
# Years, a spreadsheet's day numbers, and dates like 202401 and 20240131.
DATE_LIKE = ((1900, 2100), (20_000, 75_000), (190001, 210012), (19000101, 21001231))
CONSTANT = re.compile(r"[-+]?(\d+\.\d*|\.\d+)([eE][-+]?\d+)?")


def tokens(columns: str) -> list[tuple[str, str]]:
    """The name, position or constant, and the modifier, of each part of --columns."""
    parts = [part.strip() for part in columns.split(",")] if columns else []
    parts += ["1.0"] * columns.strip().endswith(":words")
    split = [part.rpartition(":") for part in parts]
    return [
        (a.strip(), b) if a and b in MODIFIERS else (part, "")
        for part, (a, _, b) in zip(parts, split, strict=True)
    ]


def is_name(token: str) -> bool:
    return not (re.fullmatch(r"\d+(-\d+)?", token) or CONSTANT.fullmatch(token))


def find(token: str, header: list[str], width: int, path: str) -> int:
    if token.isdecimal():
        if not 1 <= int(token) <= width:
            raise Refusal(f"--columns asks for column {token}, but those of {path} count from 1 to {width}.")
        return int(token) - 1
    found = [n for n, name in enumerate(header) if name == token]
    found = found or [n for n, name in enumerate(header) if name.casefold() == token.casefold()]
    if len(found) > 1:
        raise Refusal(f"{path} has {len(found)} columns named {token}. Give --columns a position from 1.")
    if not found:
        has = f"Its columns are {', '.join(header[:20])}" if header else "It has no header, so count from 1"
        after = f" A colon is followed by {', '.join(MODIFIERS)}." if ":" in token else ""
        raise Refusal(f"{path} has no column {token!r}. {has}.{after}")
    return found[0]


@dataclass(frozen=True)
class Selection:
    """The columns of a list of entries."""

    ids: list[int]
    modifiers: list[str]
    value: int | None
    constant: float = 1.0
    keys: list[tuple[int, str]] = field(default_factory=list)  # the columns that are keys of partitions
    stop_words: list[str] | None = None  # if a column is text
    pairs: bool = False
    mirrored: bool = False  # each line is an edge that goes both ways

    @classmethod
    def of(
        cls, columns: str, header: list[str], width: int, path: str, modes: list[str] | None,
        keys: list[str], reading: Reading,
    ) -> "Selection":  # fmt: skip
        """The `keys` of partitions are further columns, which only their names choose."""
        keys = [key for key in keys if key.casefold() not in map(str.casefold, header)]
        named = [*(header or [""] * width), *keys] if keys and (columns or modes) else header
        found = cls._choose(columns, named, width, path, modes)
        used = {*found.ids, found.value}
        if not used & set(range(width)):
            raise Refusal(f"--columns {columns} names only partitions of {path}. Add a column of its files.")
        found = replace(
            found, keys=[(column, key) for column, key in enumerate(keys, width) if column in used]
        )
        if "words" not in found.modifiers:
            return found
        if len(found.ids) == 1:
            found = replace(found, ids=[LINE, *found.ids], modifiers=["", "words"])
        return replace(found, stop_words=stop_words(reading), pairs=bool(reading.word_pairs))

    @classmethod
    def _choose(
        cls, columns: str, header: list[str], width: int, path: str, modes: list[str] | None
    ) -> "Selection":
        """Given the `modes` of a fit, only its ids, which are found by name where the header has them."""
        *ids, (value, modifier) = tokens(columns or "1,2,3")
        names, kinds = [name for name, _ in ids], [kind for _, kind in ids]
        if modes is not None:
            if len(modes) == len(ids) and all(mode and header.count(mode) == 1 for mode in modes):
                return cls(list(map(header.index, modes)), kinds, None)
            return cls([find(name, header, width, path) for name in names], kinds, None)
        if not columns and (width != 3 or _has_row_numbers(header)):
            raise _unchosen(header, width, path)
        if (len(ids) < 2 and kinds != ["words"]) or modifier:
            raise Refusal(
                f"--columns {columns} needs two or more ids and then the value. "
                f"To give every line the value 1, write --columns {columns},1.0\n"
                f"For raw text, write --columns {columns}:words"
            )
        constant = CONSTANT.fullmatch(value)
        places = [find(name, header, width, path) for name in names]
        place = None if constant else find(value, header, width, path)
        if place in places or len(set(zip(places, kinds, strict=True))) < len(places):
            raise Refusal(
                f"--columns {columns} names a column twice. A constant value has a point, as in 1.0."
            )
        return cls(places, kinds, place, float(value) if constant else 1.0)

    def source(self, name: str, header: list[str], entries: int) -> OpenedInput:
        names = dict(enumerate(header)) | dict(self.keys) | {LINE: "document"}
        modes = [
            "word" if kind == "words" else names.get(n, "")
            for n, kind in zip(self.ids, self.modifiers, strict=True)
        ]
        source = OpenedInput(
            name, "labels", [None] * len(modes), entries, modes=modes, setup={"entries": asdict(self)}
        )
        return replace(source, numbered=LINE in self.ids, stop_words=self.stop_words)

    def chunk(self, columns: dict[int, Any], delimiter: str, keys: Keys | None = None) -> Chunk:
        """`delimiter` is that of the text that the columns come from, if they do."""
        lines = len(next(iter(columns.values())))
        for column, key in self.keys:
            require(np.array([bool(label := (keys or {}).get(key))]), f"its partition has no {key}")
            columns[column] = to_arrow(np.array([label], object)).take(to_arrow(np.zeros(lines, np.int32)))
        values = np.full(lines, self.constant) if self.value is None else numbers(columns[self.value], False)
        indices: list[np.ndarray] = []
        labels = {}
        origin = None  # the line of each entry, once a line can have several
        for mode, (column, modifier) in enumerate(zip(self.ids, self.modifiers, strict=True)):
            array = to_arrow(np.arange(lines)) if column == LINE else columns[column]
            array = array if origin is None else array.take(to_arrow(origin))
            parents, counts = None, np.ones(1)
            try:
                if modifier == "words":
                    parents, codes, counts, labels[mode] = count_words(
                        array, self.stop_words or [], self.pairs
                    )
                else:
                    array, parents = _split(array) if modifier == "split" else (array, None)
                    codes, labels[mode] = encode(array, modifier, delimiter)
            except BadRow as bad:
                row = bad.row if parents is None else parents[bad.row]
                raise BadRow(int(row if origin is None else origin[row]), bad.reason) from None
            if parents is not None:
                origin = parents if origin is None else origin[parents]
                indices, values = [index[parents] for index in indices], values[parents] * counts
            indices.append(codes)
        unlisted = 0 if origin is None else lines - int(np.count_nonzero(np.bincount(origin)))
        chunk = Chunk(rows.entries(indices, values), labels, lines, unlisted)
        return _mirrored(chunk) if self.mirrored else chunk


def _mirrored(chunk: Chunk) -> Chunk:
    """Both modes get the ids of both."""
    (i, j), values = rows.unpack(chunk.block)
    ends = [to_arrow(each) if isinstance(each, np.ndarray) else each for each in chunk.labels.values()]
    codes, labels = encode(pa.concat_arrays([each.cast(pa.string()) for each in ends]), "", "")
    i, j = codes[i], codes[len(ends[0]) + j]
    indices = [np.append(i, j[i != j]), np.append(j, i[i != j])]
    return Chunk(
        rows.entries(indices, np.append(values, values[i != j])), {0: labels, 1: labels}, chunk.lines
    )


def spelt(header: list[str], width: int) -> list[str]:
    """What to call each column in --columns."""
    names = enumerate(header or [""] * width, 1)
    return [name if re.fullmatch(r"[^\W\d]\w*", name) else str(n) for n, name in names]


def _unchosen(header: list[str], width: int, path: str) -> Refusal:
    example = ",".join([*spelt(header, width)[_has_row_numbers(header) :], "1.0"][:3])
    listed = ", ".join([name or "unnamed" for name in header[:8]] + ["..."] * (len(header) > 8))
    if width < 2:
        return Refusal(f"{path} has one column. If its lines have several fields, name the --delimiter.")
    return (NoValueColumn if width == 2 else UnchosenColumns)(
        f"{path} has {width} columns{listed and f' ({listed})'}. "
        f"If its lines are entries, choose the ids and then the value: --columns {example}\n"
        "If it is a dense table, say so: --format table"
    )


def _has_row_numbers(header: list[str]) -> bool:
    """As pandas and R write them by default, and as pandas reads them back."""
    return len(header) > 2 and header[0] in ("", "Unnamed: 0")


def fractional_ids(path: str) -> Refusal:
    return UnchosenColumns(
        f"{path} has fractions where ids are expected. If it is a dense table, add --format table\n"
        "If its lines are entries, add --columns 1,2,3"
    )


def table_columns(columns: str, header: list[str], width: int, path: str) -> list[int]:
    """For a table --columns chooses among the values, and takes ranges such as 2-35."""
    chosen: list[int] = []
    for token, _ in tokens(columns):
        ends = token.split("-") if re.fullmatch(r"\d+-\d+", token) and token not in header else [token]
        chosen += range(find(ends[0], header, width, path), find(ends[-1], header, width, path) + 1)
    return chosen


def converter(setup: dict[str, Any], delimiter: str, keys: Keys) -> Callable[[dict[int, Any]], Chunk]:
    if "table" in setup:
        return partial(_table_chunk, delimiter=delimiter, **setup["table"])
    return partial(Selection(**setup["entries"]).chunk, delimiter=delimiter, keys=keys)


def _table_chunk(
    columns: dict[int, Any], values: list[int], index: int | None, further: list[int], delimiter: str
) -> Chunk:
    """A row's name is in the column `index`, and goes on in the `further` ones."""
    table = np.stack([numbers(columns[column], True) for column in values], axis=1)
    if index is None:
        return Chunk({"values": table})
    parts = []
    for column in (index, *further):
        _require_filled(columns[column], "an id is missing")
        codes, labels = _encode_strings(columns[column], True, delimiter)
        parts.append(labels.take(to_arrow(codes)))
    space = to_arrow(np.array([" "], object))[0]
    return Chunk({"values": table}, {0: pc.binary_join_element_wise(*parts, space)})


def _require_filled(array: Any, reason: str) -> None:
    if array.null_count:
        require(array.is_valid().to_numpy(zero_copy_only=False), reason)


def numbers(array: Any, gaps: bool) -> np.ndarray:
    if not gaps:
        _require_filled(array, "its value is missing")
    array = array if array.type == pa.float64() else array.cast(pa.float64(), safe=False)
    return array.to_numpy(zero_copy_only=False) if array.null_count else np.from_dlpack(array)


def encode(array: Any, modifier: str, delimiter: str) -> tuple[np.ndarray, Any]:
    """Codes, and their labels: sorted int64 in NumPy, or Arrow strings, which may repeat."""
    _require_filled(array, "an id is missing")
    if (integers := _integers(array)) is None:
        codes, labels = _encode_strings(array, bool(delimiter), delimiter)
    else:  # several times faster than hashing their digits
        labels, codes = _distinct(integers)
    if modifier not in ("", "split"):
        moments = times(labels) if integers is None else _since_1970(labels)
        require(~np.isnat(moments)[codes], "a time is neither seconds since 1970 nor like 2024-01-31T12:00")
        places, labels = _buckets(moments, modifier)
        codes = places[codes]
    return codes.astype(np.int32, copy=False), labels


def _distinct(integers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sorted labels, and codes. Ids that are small numbers go through a table, which saves the sort."""
    if not len(integers) or integers.min() < 0 or integers.max() > 8 * len(integers):
        return np.unique(integers, return_inverse=True)
    is_used = np.zeros(integers.max() + 1, bool)
    is_used[integers] = True
    return np.flatnonzero(is_used), (np.cumsum(is_used, dtype=np.int32) - 1).take(integers)


def _integers(array: Any) -> np.ndarray | None:
    """If the labels are integers, or strings that integers print as."""
    if array.type == pa.string() and len(array):
        _, offsets, text = array.buffers()
        offsets = np.frombuffer(offsets, np.int32)[array.offset : array.offset + len(array) + 1]
        text, lengths = np.frombuffer(text, np.uint8, offsets[-1]), np.diff(offsets)
        if not lengths.all() or text.min() < ord("0") or text.max() > ord("9"):
            return None
        if ((text.take(offsets[:-1]) == ord("0")) & (lengths > 1)).any():
            return None
    elif not pa.types.is_integer(array.type):
        return None
    try:
        return np.from_dlpack(array.cast(pa.int64()))
    except pa.ArrowInvalid:  # past 63 bits
        return None


def _encode_strings(array: Any, trim: bool, delimiter: str) -> tuple[np.ndarray, Any]:
    encoded = array.dictionary_encode()
    codes, labels = np.from_dlpack(encoded.indices).view(np.int32), encoded.dictionary
    if pa.types.is_floating(labels.type):  # as pandas makes of integers that once had a gap
        require(~np.isnan(numbers(labels, True))[codes], "an id is missing")
        with suppress(pa.ArrowInvalid):
            labels = labels.cast(pa.int64())
    labels = labels.cast(pa.large_string())
    labels = pc.utf8_trim_whitespace(labels) if trim else labels
    if (absent := absent_ids(labels)).any():
        require(~absent[codes], "an id is missing")
    if delimiter and (broken := pc.match_substring(labels, "\n")).true_count:
        swallows = pc.and_(broken, pc.match_substring(labels, delimiter)).to_numpy(zero_copy_only=False)
        require(
            ~swallows[codes], "a quote is not closed on it, so the lines below would become part of an id"
        )
    return codes, labels


def _buckets(times: np.ndarray, unit: str) -> tuple[np.ndarray, Any]:
    if unit == "week":  # NumPy's weeks start on Thursdays
        times = (times + np.timedelta64(3, "D")).astype("M8[W]").astype("M8[D]") - np.timedelta64(3, "D")
    times = times.astype({"month": "M8[M]", "year": "M8[Y]"}.get(unit, "M8[D]"))
    buckets, places = np.unique(times, return_inverse=True)
    return places, to_arrow(buckets.astype(str).astype(object))


def _split(array: Any) -> tuple[Any, np.ndarray]:
    if not (pa.types.is_list(array.type) or pa.types.is_large_list(array.type)):
        array = pc.split_pattern(array.cast(pa.string()), "|")
    items, parents = pc.utf8_trim_whitespace(array.flatten().cast(pa.string())), pc.list_parent_indices(array)
    filled = pc.not_equal(items, "")
    return items.filter(filled), parents.filter(filled).to_numpy()


def times(labels: Any) -> np.ndarray:
    """In UTC; NaT for a label that is no time."""
    with suppress(pa.ArrowInvalid):
        return _since_1970(labels.cast(pa.float64()).to_numpy())
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            return labels.cast(pa.timestamp("us", zone)).to_numpy()
    return np.array(list(_each_time(labels.to_pylist())), "M8[s]")


def _since_1970(counts: np.ndarray) -> np.ndarray:
    if len(counts) and any(low <= counts.min() and counts.max() <= high for low, high in DATE_LIKE):
        raise BadRow(
            0, f"{counts[0]:.0f} could be a date, or seconds since 1970. Write dates like 2024-01-31"
        )
    for _ in range(3):  # 1e11 seconds reach the year 5138, so a larger count is in ms, µs or ns
        counts = np.where(abs(counts) >= 1e11, counts / 1000, counts)
    return np.where(abs(counts) < 1e11, np.floor(counts), np.nan).astype("M8[s]")


def _each_time(labels: list[str]) -> Iterable[Any]:
    for label in labels:
        try:
            if re.fullmatch(r"-?\d+\.?\d*", label):
                yield _since_1970(np.array([float(label), 0]))[0]
            else:
                time = datetime.fromisoformat(label.replace("/", "-").removesuffix(" UTC"))
                yield time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time
        except ValueError:
            yield None
