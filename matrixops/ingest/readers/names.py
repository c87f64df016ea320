"""Files that name the rows or the columns, one a line."""

import re

from matrixops.errors import Refusal
from matrixops.ingest.legends import Legend
from matrixops.ingest.readers.lines import MARK, Text, not_text
from matrixops.ingest.source import log

HEADER = re.compile(r"(|x|0|.*(id|name|term|word|gene|barcode|label|symbol|feature|sample)s?)", re.IGNORECASE)


def read_names(path: str, encoding: str, size: int | None, or_more: bool = False) -> Legend:
    """After a tab, a line may go on with the name to show, as in a 10x list of genes."""
    with Text(path, encoding or "utf-8").open() as file:
        text = file.read().removeprefix(MARK).rstrip("\0").rstrip()
    if "\0" in text:
        raise not_text(path, encoding)
    if not text:
        raise Refusal(f"{path} is empty. It should hold one name a line.")
    lines = [[_unquoted(field.strip()) for field in line.split("\t")] for line in text.split("\n")]
    if size is not None and len(lines) > size:
        lines = [fields for fields in lines if any(fields)]
    if size is not None and len(lines) == size + 1 and HEADER.fullmatch(lines[0][0]):
        log.info(f"Skipped the first line of {path} as a header: {lines.pop(0)[0]}")
    if size is not None and len(lines) != size and not (or_more and len(lines) > size):
        raise Refusal(
            f"{path} has {len(lines):,} names where {size:,} are expected. "
            "--row-names and --column-names describe the file before any --transpose."
        )
    ids, shown = [fields[0] for fields in lines], [[*fields, ""][1] or fields[0] for fields in lines]
    return Legend.of(ids, None if all(map(str.isdecimal, shown)) else shown)


def _unquoted(field: str) -> str:
    return field[1:-1].replace('""', '"') if len(field) > 2 and field[0] == field[-1] == '"' else field
