"""What a reader makes of an input: a description, and a way to get at its chunks."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from matrixops.budget import format_size
from matrixops.errors import Refusal
from matrixops.ingest.axes import Legend
from matrixops.matrix import MAX_SIZE
from matrixops.storage.blocks import Block

log = logging.getLogger("factorflow")

MAX_MODES = 8
BYTES_PER_ROW = 16  # the driver holds every row's count of entries


@dataclass
class Chunk:
    """A block of entries, or of the next rows; see matrixops.ingest.rows."""

    block: Block
    labels: dict[int, Any] = field(default_factory=dict)  # by mode: the int64 or Arrow strings indexed
    lines: int = 0  # of the input, where that is not the number of entries
    unlisted: int = 0  # lines whose list of ids is empty


@dataclass
class Input:
    name: str
    kind: Literal["rows", "positions", "labels"]  # whole rows in order, or entries by position or by label
    shape: list[int | None]  # of the chunks; None where only reading them will tell
    entries: int  # a generous estimate

    # Either the driver holds the data: chunks(bytes in a chunk). Or any worker can read it, in parts, with
    # the function that `reader` refers to: reader(setup, part, bytes in a chunk).
    chunks: Callable[[int], Iterator[Chunk]] | None = None
    reader: str = ""
    setup: Any = None
    parts: list[Any] = field(default_factory=list)
    blocks: str = ""  # the folder that the reader reads, if the input is already blocked

    modes: list[str] = field(default_factory=list)
    axes: dict[int, Legend] = field(default_factory=dict)  # by the file's own modes
    unsized: dict[int, Callable[..., Legend]] = field(default_factory=dict)  # read once sizes are known
    base: int | None = 0  # of positions; None is 0 if there is a 0, or else 1
    declared: int | None = None  # the number of lines that a header promises
    complete: bool = False  # it lists every cell, so NaN is its way to say "missing"
    turned: bool = False  # the chunks hold the transpose of the file
    samples_in_columns: bool = False
    notes: list[str] = field(default_factory=list)  # for the log


def check_shape(name: str, shape: list[int | None]) -> None:
    if not 2 <= len(shape) <= MAX_MODES:
        raise Refusal(f"{name} has {len(shape)} modes. A matrix has 2, and a tensor at most {MAX_MODES}.")
    for size in shape:
        if size == 0:
            raise Refusal(f"{name} is empty.")
        if size is not None and not 0 < size <= MAX_SIZE:
            raise Refusal(f"{name} claims a dimension of {size:,}. The limit is {MAX_SIZE:,}.")


def check_rows(name: str, rows: int, memory: int) -> None:
    if rows * BYTES_PER_ROW > max(memory, 2**30):
        need = format_size(rows * BYTES_PER_ROW)
        raise Refusal(
            f"{name} has {rows:,} rows, which take {need} to index. If that is right, raise --memory."
        )
