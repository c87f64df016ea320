"""What the top of a delimited file shows: its delimiter, titles, header and decimal mark.

Each guess rests on evidence. Where the evidence fits two readings, the file is refused with the option that
settles it.
"""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from matrixops.errors import Refusal
from matrixops.ingest.options import Reading
from matrixops.ingest.readers.fields import GAPS, SPACES, BadRow, number, records, refuse_line
from matrixops.ingest.readers.lines import Text
from matrixops.ingest.readers.quotes import standard

DELIMITERS = ("\x01", "\t", ";", ",", "::", "|", SPACES)  # the rarer in a field, the earlier
NAMED = {"tab": "\t", "\\t": "\t", "space": SPACES, "comma": ",", "semicolon": ";"}
NAMED |= dict.fromkeys(("\\001", "\\x01", "\\u0001", "^a"), "\x01")  # Hive's
GEO_START, GEO_END = "!series_matrix_table_begin", "!series_matrix_table_end"
RECORDS = 2000

Record = tuple[int, list[str]]


def is_number(field: str) -> bool:
    return number(field, ".") is not None or number(field, ",") is not None


def is_word(field: str) -> bool:
    return field not in GAPS and not is_number(field)


def _preamble(text: Text, lines: list[str]) -> int:
    """The lines above the header, in the formats that say what they are on their first."""
    if lines and re.fullmatch(r"#1\.2\W*", lines[0]):  # GCT
        return 2
    while lines and lines[0].startswith("!Series_"):
        if found := [n for n, line in enumerate(lines) if line.startswith(GEO_START)]:
            return found[0] + 1
        if len(lines) == len(lines := text.head(2 * len(lines))[1]):
            break
    return 0


@dataclass
class Top:
    text: Text
    lines: list[str]
    delimiter: str
    width: int
    records: list[Record]  # after --skip-lines

    @classmethod
    def of(cls, path: str, reading: Reading, needed: int, delimiter: str = "", prose: bool = False) -> "Top":
        text, lines = Text(path, reading.encoding).head(reading.skip_lines + 16)
        skip = max(reading.skip_lines, _preamble(text, lines))
        lines = lines if skip == reading.skip_lines else text.head(skip + 16)[1]
        delimiter = delimiter or NAMED.get(reading.delimiter.lower(), reading.delimiter)
        if delimiter and (not delimiter.isascii() or set(delimiter) & set('"\r\n')):
            raise Refusal(f"--delimiter takes tab, space or ASCII punctuation, not {delimiter!r}.")
        body = [""] * skip + lines[skip:]
        present = [mark for mark in DELIMITERS[:-1] if any(mark in line for line in body)]
        present = present or [","] if prose else [*present, SPACES]
        tops = [cls._split(text, body, mark) for mark in ([delimiter] if delimiter else present)]
        return max(tops, key=lambda top: top._score(needed))

    @classmethod
    def _split(cls, text: Text, lines: list[str], delimiter: str) -> "Top":
        found: list[Record] = []
        with suppress(BadRow):  # the sample may end inside quotes; the parser refuses what is really wrong
            mended = standard("\n".join(lines).encode(), delimiter)[0].decode().split("\n")
            for record in islice(records((f"{line}\n" for line in mended), delimiter), RECORDS):
                found.append(record)
        widths = Counter(len(fields) for _, fields in found)
        width = max(widths, key=lambda n: (n > 1, widths[n], n), default=0)
        while width > 1 and not any(any(fields[width - 1 : width]) for _, fields in found):
            width -= 1  # every line ends in a delimiter
        return cls(text, lines, delimiter, width, found)

    def _score(self, needed: int) -> tuple[bool, bool, float]:
        fitting = [self.fits(fields) for _, fields in self.records if not self._is_comment(fields)]
        share = sum(fitting) / max(len(fitting), 1)
        least = 0.6 if self.delimiter == SPACES else 0.3  # lines of prose often have as many words
        return self.width >= needed and share > least, self.width > 1 and share > 0.3, share

    def fits(self, fields: list[str]) -> bool:
        return len(fields) >= self.width and not any(fields[self.width :])

    def _is_comment(self, fields: list[str]) -> bool:
        """An id may start with # too. Between spaces, a comment could have the right width by chance."""
        is_full = self.fits(fields) and all(fields[: self.width])
        is_bare = self.delimiter == SPACES and not fields[0].strip("#%")
        return fields[0].startswith(("#", "%")) and (is_bare or not is_full)

    @property
    def spare(self) -> int:
        """Empty fields at the end of the lines."""
        return max(len(self.records[-1][1]) - self.width, 0)

    @property
    def multiline(self) -> bool:
        return any("\n" in field for _, fields in self.records for field in fields)

    def after_titles(self) -> int:
        """The first record that is not a title or a comment. Titles are short, and hold words."""
        for place, (_, fields) in enumerate(self.records[:-1]):
            filled = [field for field in fields if field]
            if self._is_comment(fields):
                continue
            if not any(is_word(field.removesuffix(":")) for field in filled):
                return place
            if len(filled) == 1 < self.width - (not fields[0]) or self._is_above_header(place):
                continue
            return place
        return max(len(self.records) - 1, 0)

    def _is_above_header(self, place: int) -> bool:
        fields = self.records[place][1]
        if self.fits(fields) and all(fields[1 : self.width]) and self.delimiter != SPACES:
            return False
        if self.fits(fields) and any(map(is_number, fields)):
            return False
        below = [fields for _, fields in self.records[place + 1 : place + 12]]
        wordy = [
            n for n, row in enumerate(below) if self.fits(row) and all(map(is_word, row[1 : self.width]))
        ]
        return any(any(map(is_number, row)) for n in wordy[:1] for row in below[n + 1 : n + 2])

    def column(self, column: int, start: int) -> list[str]:
        return [fields[column] for _, fields in self.records[start:] if self.fits(fields)]

    def is_numeric(self, column: int, start: int) -> bool:
        filled = [field for field in self.column(column, start)[:50] if field not in GAPS]
        return 2 * sum(map(is_number, filled)) > len(filled)

    def line_after(self, place: int) -> int:
        line, fields = self.records[place]
        return line + 1 + sum(field.count("\n") for field in fields)

    def refuse(self, place: int, reason: str) -> Refusal:
        return refuse_line(self.text.path, self.records[place][0], reason)

    def unexpected(self, expected: str) -> Refusal:
        """For a file about which no hint is sure."""
        first = "".join(f"\n  {line[:100]}" for line in list(filter(None, self.lines))[:3])
        return Refusal(f"{self.text.path} should have {expected}. It starts:{first}")

    def decimal(self, reading: Reading, columns: list[int], start: int) -> str:
        """The mark, if an option or a value shows it."""
        if reading.decimal:
            return "," if reading.decimal == "comma" else "."
        votes: Counter[str] = Counter()
        unclear = None
        for place, (_, fields) in enumerate(self.records[start:], start):
            for field in (fields[n] for n in columns if self.fits(fields) and re.search("[.,]", fields[n])):
                marks = [mark for mark in ".," if number(field, mark) is not None]
                if len(marks) == 1:
                    votes[marks[0]] += 1
                elif marks and ("," in field or self.delimiter == ";"):
                    unclear = unclear or (place, field)
            if votes.total() > 100:
                break
        if unclear and not votes:
            reason = f"{unclear[1]} could be a fraction or thousands. Add --decimal point or --decimal comma"
            raise self.refuse(unclear[0], reason)
        # With both marks about, neither is taken for a thousands separator, and the commas are refused.
        return next(iter(votes)) if len(votes) == 1 else ""
