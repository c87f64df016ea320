"""Quotes as tools write them, brought to the one form that the parsers take."""

import re

import pyarrow as pa

QUOTED = re.compile(rb'"(?:[^"]|"")*" *')
OPENS_A_FIELD = re.compile(rb'"(?<![^\t\n]")[^\t\r\n]*')


def standard(piece: bytes, delimiter: str, tabs: int | None = None) -> tuple[bytes, bool]:
    """The same fields with RFC 4180's quotes, and whether that worked. A whole line has so many `tabs`."""
    if b'"' not in piece or _is_standard(piece, delimiter, across_lines=delimiter != "\t"):
        return piece, True
    if b'\\"' in piece:  # as Spark, MySQL and R write them
        mended = re.sub(rb'(\\\\)|\\"', lambda found: found[1] or b'""', piece)
        if _is_standard(mended, delimiter):
            return mended, True
    if delimiter != "\t":
        return piece, False
    lines = piece.splitlines()
    tabs = max(line.count(b"\t") for line in lines) if tabs is None else tabs
    if all(line.count(b"\t") == tabs for line in lines if b'"' in line):
        # No field runs over lines. Most writers of tabs quote nothing, so a stray quote is only text.
        return OPENS_A_FIELD.sub(lambda found: _quoted(found[0]), piece), True
    return piece, _is_standard(piece, delimiter)


def _quoted(field: bytes) -> bytes:
    return field if QUOTED.fullmatch(field) else b'"%s"' % field.replace(b'"', b'""')


def _is_standard(piece: bytes, delimiter: str, across_lines: bool = True) -> bool:
    import pyarrow.compute as pc

    ends = r"\r\n" + "".join(rf"\x{ord(mark):02x}" for mark in delimiter)
    inside = '[^"]' if across_lines else r'[^"\n]'
    field = f'(?:"(?:{inside}|"")*" *|[^"{ends}][^{ends}]*|)'
    offsets = pa.py_buffer(bytes(8) + len(piece).to_bytes(8, "little"))
    text = pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(piece)])
    return pc.match_substring_regex(text, f"^{field}(?:[{ends}]{field})*$")[0].as_py()
