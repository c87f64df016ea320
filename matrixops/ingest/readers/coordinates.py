"""Text in which entries have positions: Matrix Market, and both dialects of .tns."""

import math
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from matrixops.errors import Refusal
from matrixops.ingest import rows
from matrixops.ingest.options import Reading
from matrixops.ingest.readers.arrays import from_array
from matrixops.ingest.readers.fields import SPACES, BadRow, Dialect, refuse_line, require
from matrixops.ingest.readers.lines import Text, estimated_entries
from matrixops.ingest.readers.paths import compression
from matrixops.ingest.source import Chunk, OpenedInput, check_shape
from matrixops.job import reference
from matrixops.storage.paths import files_at

MIRRORS = {"general": 0, "symmetric": 1, "hermitian": 1, "skew-symmetric": -1}


@dataclass(frozen=True)
class Header:
    shape: list[int | None]
    base: int | None = None
    dense: bool = False  # one value a line, the first index running fastest
    valued: bool = True
    mirror: int = 0  # the sign with which an entry also stands across the diagonal
    by_rows: bool = False  # a dense matrix whose last index runs fastest


class Preamble:
    """The lines of a file's header, one by one, without blank lines and comments."""

    def __init__(self, path: str, reading: Reading) -> None:
        self.path, self.line = path, reading.skip_lines
        self.text, self.lines = Text(path, reading.encoding).head()

    def words(self, comments: str = "%#") -> list[str]:
        while True:
            if self.line >= len(self.lines):
                self.lines = self.text.head(2 * self.line + 1)[1]
                if self.line >= len(self.lines):
                    return []
            line, self.line = self.lines[self.line], self.line + 1
            if words := (re.split(f"[{comments}]", line)[0] if comments else line).lower().split():
                return words

    def sizes(self, count: int, what: str) -> list[Any]:
        words = self.words()
        if len(words) != count or not all(word.isdecimal() and len(word) < 40 for word in words):
            raise self.refuse(f"{what} should be here")
        return list(map(int, words))

    def refuse(self, reason: str) -> Refusal:
        return refuse_line(self.path, self.line - 1, reason)


def _matrix_market(top: Preamble) -> tuple[Header, int | None]:
    if not (banner := top.words(comments="")):
        raise Refusal(f"{top.path} is empty.")
    if len(banner) != 5 or banner[0].lstrip("%") != "matrixmarket" or banner[1] != "matrix":
        raise top.refuse("a Matrix Market file starts like %%MatrixMarket matrix coordinate real general")
    layout, field, symmetry = banner[2:]
    if field == "complex":
        raise Refusal(f"{top.path} holds complex numbers. Only real matrices can be factorized.")
    if layout not in ("coordinate", "array") or symmetry not in MIRRORS:
        raise top.refuse(f"Matrix Market has no kind {layout} {symmetry}")
    if field not in ("real", "double", "integer", "unsigned-integer", "pattern"):
        raise top.refuse(f"Matrix Market has no field {field}")
    dense, mirror = layout == "array", MIRRORS[symmetry]
    m, n, *count = top.sizes(3 - dense, "the numbers of rows and columns" + ("" if dense else " and entries"))
    if mirror and m != n:
        raise top.refuse(f"a {symmetry} matrix must be square")
    lines = count[0] if count else m * (m + mirror) // 2 if mirror else m * n
    return Header([m, n], 1, dense, field != "pattern", mirror), lines


def _tensor(top: Preamble) -> tuple[Header, int | None]:
    words = top.words()
    if words not in (["sptensor"], ["tensor"], ["matrix"]):
        top.line -= bool(words)
        if 0 < len(words) < 3:
            raise refuse_line(top.path, top.line, "a line of a .tns file has two or more indices and a value")
        return Header([None] * (len(words) - 1)), None
    (modes,) = top.sizes(1, "the number of modes")
    shape = top.sizes(modes, f"the sizes of {modes} modes")
    if words == ["sptensor"]:
        return Header(shape), top.sizes(1, "the number of entries")[0]
    return Header(shape, dense=True, by_rows=words == ["matrix"]), math.prod(shape)


def open_coordinates(name: str, paths: list[str], reading: Reading, format: str) -> OpenedInput:
    """Each of several parts is a whole file of the format, and their entries are added together."""
    tops = [Preamble(path, reading) for path in paths]
    found = [(top, *(_matrix_market if format == "mtx" else _tensor)(top)) for top in tops]
    if not (found := [(top, header, lines) for top, header, lines in found if header.shape]):
        raise Refusal(f"{name} is empty.")
    header = found[0][1]
    check_shape(name, header.shape)
    for top, other, lines in found:
        if other != header or (header.dense and len(found) > 1):
            raise Refusal(f"{top.path} and {found[0][0].path} are not parts of one sparse matrix or tensor.")
        size = files_at(top.path).status(top.path).size
        if (lines or 0) > max(size * (10**6 if compression(top.path) else 1), 2**20):
            raise Refusal(f"{top.path} claims {lines:,} entries, which its {size:,} bytes cannot hold.")
    declared = None if found[0][2] is None else sum(lines or 0 for *_, lines in found)
    entries = estimated_entries(paths, 8) if declared is None else declared * (1 + abs(header.mirror))
    source = OpenedInput(name, "positions", header.shape, entries, base=header.base, declared=declared)
    source.reader, source.setup = reference(read_part), asdict(header)
    source.parts = [asdict(part) for top, *_ in found for part in replace(top.text, skip=top.line).parts()]
    return from_array(name, _dense(source, header), reading.transpose) if header.dense else source


def _dense(source: OpenedInput, header: Header) -> np.ndarray:
    dialect = Dialect(SPACES, ["number"], quoted=False, comments="%#")
    pieces = (piece[0] for part in source.parts for piece in dialect.read(Text(**part), 2**22, dict))
    values, shape = np.concatenate([[], *map(np.from_dlpack, pieces)]), [size or 0 for size in header.shape]
    if len(values) != source.declared:
        raise Refusal(
            f"{source.name} promises {source.declared:,} values in its header, but holds {len(values):,}."
        )
    if not header.mirror:
        return values.reshape(shape, order="C" if header.by_rows else "F")
    matrix, upper = np.zeros(shape), np.triu_indices(shape[0], header.mirror < 0)
    matrix[upper], matrix.T[upper] = header.mirror * values, values
    return matrix


def read_part(setup: dict[str, Any], part: dict[str, Any], size: int) -> Iterator[Chunk]:
    header = Header(**setup)
    types = ["index"] * len(header.shape) + ["number"] * header.valued
    return Dialect(SPACES, types, quoted=False, comments="%#").read(
        Text(**part), size, partial(_chunk, header)
    )


def _chunk(header: Header, columns: dict[int, Any]) -> Chunk:
    # Not to_numpy(), which imports pandas if that is installed.
    indices = [np.from_dlpack(columns[mode]) for mode in range(len(header.shape))]
    lines, low = len(indices[0]), header.base or 0
    values = np.from_dlpack(columns[len(indices)]) if header.valued else np.ones(lines)
    for index, size in zip(indices, header.shape, strict=True):
        if lines and index.min() < low:
            raise BadRow(
                int((index < low).argmax()), f"index {index[index < low][0]} is below the first, {low}"
            )
        if lines and size and index.max() > size:
            require(index <= size, f"an index is past the declared size of {size:,}")
    if header.mirror:
        i, j = indices
        off = i != j
        indices = [np.concatenate([i, j[off]]), np.concatenate([j, i[off]])]
        values = np.concatenate([values, header.mirror * values[off]])
    return Chunk(rows.entries(indices, values), lines=lines)
