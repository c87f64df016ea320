"""Inputs that would read as entries or as a table without an error, but are something else."""

import re
from statistics import median

from matrixops.errors import Refusal, UnchosenColumns
from matrixops.ingest.readers.columns import spelt, tokens
from matrixops.ingest.readers.fields import GAPS
from matrixops.ingest.readers.sniffing import Top, is_number, is_word

PROSE_WORDS = 12  # more than most titles have
ID_HEADING = re.compile(r"(?i:^index|^row|\bid|_id)$|I[dD]$")


def check_prose(path: str, columns: str, header: list[str], firsts: list[list[str]]) -> None:
    """`firsts` has the first fields of each column."""
    lengths = [median(len(text.split()) for text in texts) if texts else 0 for texts in firsts]
    chosen = {token.casefold(): modifier for token, modifier in tokens(columns)}
    for column in sorted(range(len(firsts)), key=lengths.__getitem__, reverse=True):
        names = {str(column + 1), *(name.casefold() for name in header[column : column + 1])}
        if lengths[column] >= PROSE_WORDS and (not columns or "" in map(chosen.get, names)):
            name = spelt(header, len(firsts))[column]
            raise UnchosenColumns(
                f"The column {name} of {path} holds prose. To count its words, write --columns {name}:words, "
                "with any column of ids before it.\nOtherwise choose other --columns, or add --format entries"
            )


def check_entries(top: Top, start: int, is_chosen: bool) -> None:
    lines = [fields for _, fields in top.records[start:]]
    opening = [re.match(r"[\[({]", fields[0]) and not re.search(r"[])}]", fields[0]) for fields in lines]
    if lines and all(opening):
        raise top.unexpected("ids and a value, parted by a delimiter, and not printed lists or tuples")
    if not is_chosen and top.width > 3 and not any(top.is_numeric(n, start) for n in range(2, top.width)):
        filled = [list(map(bool, fields)) for fields in lines]
        if len(set(map(sum, filled))) > 1 and all(each == sorted(each, reverse=True) for each in filled):
            raise top.unexpected(
                "one entry a line. For lists such as 1,tea|jam write --columns 1,2:split,1.0"
            )


def check_table(top: Top, start: int, header: list[str], values: list[int], is_chosen: bool) -> None:
    """pandas writes a line for each level of the columns, and then one with only the name of the index."""
    for place, (_, fields) in enumerate(top.records[start : start + 3], start):
        is_bare = fields[0] not in GAPS and is_word(fields[0]) and not any(fields[1:])
        if header and is_bare and (not header[0] or place > start) and _is_unlike_ids(top, place, header):
            raise top.refuse(place, "it ends a header of several lines. Save the table with a header of one")
    headings = [header[column] for column in values if header and not is_chosen]
    folded = [re.sub("^chrom", "", heading.casefold()) for heading in headings]
    extra = [each for each in headings[:1] if ID_HEADING.search(each) and values[0]]
    extra += [headings[folded.index("start")]] if {"start", "end"} <= set(folded) else []
    if extra:
        raise Refusal(
            f"The column {extra[0]} of {top.text.path} seems to describe the rows. "
            "Choose the values with --columns, which takes ranges such as 4-20."
        )


def _is_unlike_ids(top: Top, place: int, header: list[str]) -> bool:
    """A row of a table may be all gaps, too."""
    return len(set(header[1:])) < len(header[1:]) or any(map(is_number, top.column(0, place + 1)[:1]))


def looks_like_ids(fields: list[str], has_header: bool) -> bool:
    """Whole numbers that count, or that rise or differ for longer than measurements would."""
    if not all(field.isdecimal() for field in fields) or len(set(fields)) < max(len(fields), 3):
        return False
    numbers = list(map(int, fields))
    if numbers == list(range(numbers[0], numbers[0] + len(numbers))):
        return has_header or len(numbers) >= 8
    return has_header and len(numbers) >= (8 if numbers == sorted(numbers) else 200)
