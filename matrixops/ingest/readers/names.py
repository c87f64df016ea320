"""Files that name the indices of a mode: a list in their order, or a table of ids and names."""

import csv
import re
from dataclasses import dataclass

import numpy as np

from matrixops.errors import Refusal
from matrixops.ingest.legends import Legend, locate, typed
from matrixops.ingest.readers.lines import MARK, Text, not_text
from matrixops.ingest.readers.paths import plain_extension
from matrixops.ingest.source import log

HEADINGS = "id|name|term|word|gene|barcode|label|symbol|feature|sample"
HEADER = re.compile(rf"(|x|0|.*({HEADINGS})s?)", re.IGNORECASE)


@dataclass(frozen=True)
class Names:
    path: str
    lines: list[list[str]]  # the fields of each

    @classmethod
    def read(cls, path: str, encoding: str) -> "Names":
        with Text(path, encoding or "utf-8").open() as file:
            text = file.read().removeprefix(MARK).rstrip("\0").rstrip()
        if "\0" in text:
            raise not_text(path, encoding)
        if not text:
            raise Refusal(f"{path} is empty. It should hold one name a line.")
        lines = [[field.strip() for field in fields] or [""] for fields in _split(path, text)]
        if plain_extension(path) == "bed":
            lines = [[f"{f[0]}:{f[1]}-{f[2]}"] for f in lines if len(f) > 2 and f[1].isdecimal()] or lines
        return cls(path, lines)

    def column(self, number: int) -> list[str]:
        return [fields[number] if number < len(fields) else "" for fields in self.lines]

    def of_size(self, size: int | None, or_more: bool = False) -> "Names":
        """Without a header or blank lines, if it is too long with them."""
        names = self if size is None else self._trimmed(size)
        if len(names.lines) == len(self.lines) - 1 and any(self.lines[0]) and names.lines[0] != self.lines[0]:
            log.info(f"Skipped the first line of {self.path} as a header: {self.lines[0][0]}")
        if size is not None and len(names.lines) != size and not (or_more and len(names.lines) > size):
            raise Refusal(
                f"{self.path} has {len(names.lines):,} names where {size:,} are expected. "
                "--row-names and --column-names describe the file before any --transpose."
            )
        return names

    def _trimmed(self, size: int) -> "Names":
        lines = [fields for fields in self.lines if any(fields)] if len(self.lines) > size else self.lines
        return Names(self.path, lines[len(lines) == size + 1 and bool(HEADER.fullmatch(lines[0][0])) :])

    def in_order(self) -> Legend:
        """A line for each index. It has the id, and perhaps then a name to show."""
        ids, second = self.column(0), self.column(1)
        if not all(map(str.isdecimal, second)):
            if any(second) and (places := _places(ids)) and places != sorted(places):
                raise Refusal(
                    f"{self.path} numbers its lines out of order, from {ids[0]} on. If those numbers are "
                    "positions, sort the lines by them. If they are ids, leave out the other columns."
                )
            return Legend.of(ids, [name or label for label, name in zip(ids, second, strict=True)])
        if places := _places(second):  # as in a vocabulary that maps each word to its column
            return Legend.of([label for _, label in sorted(zip(places, ids, strict=True))])
        return Legend.of(ids)

    def legend(self, own: Legend, size: int | None, kind: str = "") -> tuple[Legend, np.ndarray | None]:
        """For a mode that may have ids of its `own`. Returns new positions too, if its indices need them.

        `kind` is "labels" for the ids of entries, and "positions" where the last ones may have no entry.
        """
        if own.ids is None:
            return self.of_size(size, kind == "positions").in_order(), None
        listed = locate(np.array(self.column(0), object), own.ids)
        is_table = any(second := self.column(1)) and not all(map(str.isdecimal, second))
        is_counting = any(np.array_equal(own.ids, np.arange(len(own)) + base) for base in (0, 1))
        fits = len(self._trimmed(len(own)).lines) == len(own)
        if (listed >= 0).all() or ((listed >= 0).mean() > 0.5 and not (is_counting and fits)):
            return self._joined(own.ids, listed) if is_table else own, None
        if kind == "labels" and not (is_counting and fits):
            return self._indexed(own.ids)
        return self.of_size(size).in_order(), None

    def _joined(self, ids: np.ndarray, listed: np.ndarray) -> Legend:
        if missing := np.count_nonzero(listed < 0):
            log.warning(f"{self.path} has no name for {missing:,} ids, such as {ids[listed < 0][0]}.")
        names = np.array([*self.column(1), ""], object)[listed]
        return Legend(
            ids, np.array([name or str(label) for label, name in zip(ids, names, strict=True)], object)
        )

    def _indexed(self, ids: np.ndarray) -> tuple[Legend, np.ndarray]:
        """Integers that count the lines of a list, of which some are unused."""
        has_header = re.fullmatch(f"({HEADINGS})s?", self.lines[0][0], re.IGNORECASE)
        if ids.dtype.kind == "i" and not has_header and not self.lines[0][0].isdecimal():
            base, count = min(ids[0], 1), len(self.lines)
            # Only the first or the last index shows where the count starts.
            if (base == 0 and ids[-1] < count) or (base == 1 and ids[-1] == count):
                return self.in_order(), ids - base
        raise Refusal(
            f"The data has ids of its own, such as {ids[0]}, and {self.path} does not list them. "
            "Give an id and its name on each line."
        )


def _places(fields: list[str]) -> list[int]:
    """The numbers, if they count the lines from 0 or 1 in some order."""
    numbers = typed(fields)
    is_count = numbers.dtype.kind == "i" and len(set(fields)) == len(fields) == np.ptp(numbers) + 1 > 1
    return numbers.tolist() if is_count and numbers.min() in (0, 1) else []


def _split(path: str, text: str) -> list[list[str]]:
    """A name may hold a comma. So only a tab always parts fields, and other marks need a sign of a table."""
    lines = text.split("\n")
    for mark in ("\t", "::", "|", ";", ","):
        starts = [line.partition(mark)[0].strip('" ') for line in lines if mark in line]
        if 2 * len(starts) <= len(list(filter(None, lines))):
            continue
        if mark == "\t":
            break
        is_csv, is_numbered = (
            plain_extension(path) == "csv" and mark in ";,",
            sum(map(str.isdecimal, starts)) > len(starts) / 2,
        )
        if is_csv or is_numbered or (mark in lines[0] and HEADER.fullmatch(starts[0])):
            if mark in ";,":
                return list(csv.reader(text.splitlines(keepends=True), delimiter=mark, skipinitialspace=True))
            return [line.split(mark) for line in lines]
    return [[_unquoted(field.strip()) for field in line.split("\t")] for line in lines]


def _unquoted(field: str) -> str:
    return field[1:-1].replace('""', '"') if len(field) > 2 and field[0] == field[-1] == '"' else field
