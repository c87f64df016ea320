"""What a reader makes of an input: a description, and a way to get at its chunks."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from matrixops.budget import Budget
from matrixops.errors import Refusal
from matrixops.ingest.legends import Legend
from matrixops.job import resolve
from matrixops.matrix import MAX_SIZE
from matrixops.storage.blocks import Block
from matrixops.storage.scratch import make_room
from matrixops.storage.stores import Store

log = logging.getLogger("factorflow")

MAX_MODES = 8


@dataclass
class Chunk:
    """A block of entries, or of the next rows; see matrixops.ingest.rows."""

    block: Block
    labels: dict[int, Any] = field(default_factory=dict)  # by mode: the int64 or Arrow strings indexed
    lines: int = 0  # of the input, where that is not the number of entries
    unlisted: int = 0  # lines whose list of ids is empty


@dataclass
class OpenedInput:
    name: str
    kind: Literal["rows", "positions", "labels"]  # whole rows in order, or entries by position or by label
    shape: list[int | None]  # of the chunks; None where only reading them will tell
    entries: int  # a generous estimate

    # Either the driver holds the data: chunks(bytes in a chunk). Or any worker can read it, in parts, with
    # the function that `reader` refers to: reader(setup, part, bytes in a chunk).
    chunks: Callable[[int], Iterator[Chunk]] | None = None
    column_chunks: Callable[[int], Iterator[Chunk]] | None = None  # if `chunks` has to copy all of the data
    reader: str = ""
    setup: Any = None
    parts: list[Any] = field(default_factory=list)
    blocks: str = ""  # the folder that the reader reads, if the input is already blocked

    modes: list[str] = field(default_factory=list)
    axes: dict[int, Legend] = field(default_factory=dict)  # by the file's own modes
    unsized: dict[int, Callable[..., Any]] = field(default_factory=dict)  # Names.legend, for later
    extras: dict[int, tuple[np.ndarray, str]] = field(default_factory=dict)  # what is no data, and why
    samples: list[str] = field(default_factory=list)  # the names of those that were joined
    numbered: bool = False  # the labels of its first mode count the lines of each chunk
    stop_words: list[str] | None = None  # if it is raw text
    could_be_table: bool = False  # nothing says that its three columns are entries
    base: int | None = 0  # of positions; None is 0 if there is a 0, or else 1
    declared: int | None = None  # the number of lines that a header promises
    complete: bool = False  # it lists every cell, so NaN is its way to say "missing"
    declares: bool = False  # it names every column that was measured, so any other is unknown, not zero
    turned: bool = False  # the chunks hold the transpose of the file
    samples_in_columns: bool = False
    notes: list[str] = field(default_factory=list)  # for the log

    def read(self, size: int) -> Iterator[Chunk]:
        """All its chunks in order, in this process."""
        if self.chunks:
            yield from self.chunks(size)
        for part in self.parts:
            yield from resolve(self.reader)(self.setup, part, size)

    def within(self, room: int) -> "OpenedInput":
        """Data that is held by columns is quickest turned in a copy, but the sort needs no room for that."""
        if not self.column_chunks or 16 * self.entries <= room:
            return self
        return replace(self, chunks=self.column_chunks, shape=self.shape[::-1], turned=not self.turned)


def check_promise(source: OpenedInput, lines: int) -> None:
    if source.declared is not None and source.declared != lines:
        raise Refusal(
            f"{source.name} promises {source.declared:,} entries in its header, but holds {lines:,}. "
            "It may have been cut short."
        )


def check_shape(name: str, shape: list[int | None]) -> None:
    if not 2 <= len(shape) <= MAX_MODES:
        raise Refusal(f"{name} has {len(shape)} modes. A matrix has 2, and a tensor at most {MAX_MODES}.")
    for size in shape:
        if size == 0:
            raise Refusal(f"{name} is empty.")
        if size is not None and not 0 < size <= MAX_SIZE:
            raise Refusal(f"{name} claims a dimension of {size:,}. The limit is {MAX_SIZE:,}.")


def index_bytes(shape: Sequence[int]) -> int:
    """The driver counts the entries at every index, and for rows also keeps their running sum."""
    return 8 * (shape[0] + sum(shape))


def shown(shape: Sequence[int]) -> str:
    return " x ".join(f"{size:,}" for size in shape)


def make_room_to_index(store: Store, memory: int, name: str, shape: Sequence[int]) -> None:
    make_room(store, Budget(memory), index_bytes(shape), f"Indexing {name}, which is {shown(shape)},")
