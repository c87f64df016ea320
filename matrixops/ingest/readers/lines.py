"""Text files as pieces of whole lines, in UTF-8."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from matrixops.budget import format_size
from matrixops.errors import Refusal
from matrixops.ingest.readers.paths import compression
from matrixops.storage.paths import files_at

MAX_LINE = 2**26
HEAD_BYTES = 2**16
MARK = "\ufeff"  # the byte order mark


def _unzstd(file: Any) -> Any:
    import pyarrow as pa

    return io.BufferedReader(pa.CompressedInputStream(file, "zstd"))


DECOMPRESS: dict[str, Any] = {"gz": gzip.open, "bz2": bz2.open, "xz": lzma.open, "zst": _unzstd}


def not_text(path: str, encoding: str) -> Refusal:
    if re.search(r"\.(zip|7z|rar|tgz|tar(\.\w+)?)$", path, re.IGNORECASE):
        return Refusal(f"{path} is an archive. Unzip it, and give the file that it holds.")
    return Refusal(
        f"{path} is not {encoding or 'UTF-8'} text. Name its encoding, as in --encoding cp1252 or "
        "--encoding utf-16, or its kind with --format. Save a spreadsheet as CSV."
    )


@dataclass(frozen=True)
class Text:
    """The lines of a file after the first `skip`, or those among them that start in a range of bytes."""

    path: str
    encoding: str = ""  # if given, the text is decoded, which also mends line ends
    skip: int = 0
    start: int = 0
    stop: int | None = None

    @property
    def _is_plain(self) -> bool:
        return not (self.encoding or compression(self.path))

    @contextmanager
    def open(self) -> Iterator[Any]:
        """A binary reader, or a text reader if there is an encoding."""
        packing = compression(self.path)
        with files_at(self.path).open(self.path) as raw:
            try:
                file = DECOMPRESS[packing](raw) if packing else raw
                yield io.TextIOWrapper(file, self.encoding) if self.encoding else file
            except UnicodeError:
                raise not_text(self.path, self.encoding) from None
            except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
                if not packing or getattr(error, "errno", None):
                    raise
                raise Refusal(f"{self.path} is cut short or is no .{packing} file ({error}).") from None

    def head(self, lines: int = 1) -> tuple["Text", list[str]]:
        """This text, to be decoded if its lines end in a lone CR, and at least so many lines from its top."""
        with replace(self, encoding=self.encoding or "utf-8").open() as file:
            found: list[str] = []
            size = 0
            while (
                (size < HEAD_BYTES or len(found) < lines) and size < MAX_LINE and (line := self._line(file))
            ):
                found.append(line.rstrip("\n"))
                size += len(line)
            lone_returns = "\r" in (file.newlines if isinstance(file.newlines, tuple) else [file.newlines])
        if any("\0" in line for line in found):  # UTF-16 is valid UTF-8 but for these
            raise not_text(self.path, self.encoding)
        found[:1] = [line.removeprefix(MARK) for line in found[:1]]
        return replace(self, encoding=self.encoding or ("utf-8" if lone_returns else "")), found

    def _line(self, file: Any) -> Any:
        if len(line := file.readline(MAX_LINE + 1)) > MAX_LINE:
            raise Refusal(f"{self.path} has a line longer than the limit of {format_size(MAX_LINE)}.")
        return line

    def parts(self, splittable: bool = True, quoted: bool = False) -> list["Text"]:
        """Ranges that can be read side by side. They depend on the file alone, so that a resume agrees.

        With `quoted`, it goes through the file to cut only where no quote is open.
        """
        size = files_at(self.path).status(self.path).size
        if not (self._is_plain and splittable):
            return [self]
        with self.open() as file:
            top = sum(len(self._line(file)) for _ in range(self.skip))
            starts = list(range(top, size, min(max(size // 8 + 1, 2**20), 2**27)))[1:]
            if quoted:
                starts = sorted({self._outside_quotes(file, start) for start in starts} - {size})
        return [replace(self, start=a, stop=b) for a, b in zip([0, *starts], [*starts, None], strict=True)]

    def _outside_quotes(self, file: Any, start: int) -> int:
        """The first line's start from `start` on at which no quote is open, given that none is now."""
        quotes = 0
        while (left := start - file.tell()) > 0:
            quotes += (file.read(min(left, 2**22)) + self._line(file)).count(b'"')
        while quotes % 2 and (line := self._line(file)):
            quotes += line.count(b'"')
        return file.tell()

    def pieces(self, size: int, quoted: int = 0) -> Iterator[bytes]:
        """A piece grows by up to `quoted` lines to close a quote."""
        with self.open() as file:
            if self.start:
                file.seek(self.start - 1)
            for _ in range(1 if self.start else self.skip):
                self._line(file)
            mark = b"" if self.start or self.skip else MARK.encode()
            while piece := self._piece(file, size, quoted):
                yield piece.removeprefix(mark)
                mark = b""

    def _piece(self, file: Any, size: int, quoted: int) -> bytes:
        size = size if self.stop is None else max(min(size, self.stop - file.tell()), 0)
        if size and self._is_plain:  # finding the line's end first saves a copy
            start = file.tell()
            file.seek(start + size - 1)
            size += max(len(self._line(file)) - 1, 0)
            file.seek(start)
        piece = file.read(size)
        newline, quote = ("\n", '"') if self.encoding else (b"\n", b'"')
        if piece and not piece.endswith(newline):
            piece += self._line(file)
        if quoted and quote in piece and piece.count(quote) % 2:
            rest: list[Any] = []  # a field that runs over several lines stays in one piece
            while (
                len(rest) < quoted
                and (self.stop is None or file.tell() < self.stop)
                and (line := self._line(file))
            ):
                rest.append(line)
                if line.count(quote) % 2:
                    break
            piece = piece[:0].join([piece, *rest])
        return piece.encode() if self.encoding else piece

    def lines_before(self, offset: int) -> int:
        """Before a piece, given the bytes of the pieces before it. Only a message needs this."""
        count = self.skip
        if self.start:
            count += sum(
                piece.count(b"\n") for piece in replace(self, start=0, stop=self.start).pieces(2**22)
            )
        for piece in self.pieces(2**22):
            count += piece.count(b"\n", 0, offset)
            if (offset := offset - len(piece)) <= 0:
                break
        return count


def estimated_entries(paths: list[str], bytes_each: int) -> int:
    sizes = (files_at(path).status(path).size * (5 if compression(path) else 1) for path in paths)
    return sum(sizes) // bytes_each
