"""Where blocks live. A block's address is a folder, a name and an index.

A folder is published whole or not at all, so one that exists is complete.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np

from matrixops.storage import blocks
from matrixops.storage.blocks import Block
from matrixops.storage.paths import files_at

Write = Callable[[str, int, Block], None]

MAPPED_BLOCKS = 128  # each map holds a file descriptor


def block_file(name: str, index: int) -> str:
    return f"{name}-{index:05d}.block"


def write_block(folder: str, name: str, index: int, block: Block) -> None:
    with files_at(folder).create(f"{folder}/{block_file(name, index)}") as file:
        blocks.dump(block, file.write)


class Store(Protocol):
    def has(self, folder: str) -> bool: ...

    def read(self, folder: str, name: str, index: int = 0) -> Block:
        """A read-only block."""

    def take(self, folder: str, name: str, index: int = 0) -> Block:
        """A block to change in place. The caller is its last reader."""

    def publish(self, folder: str) -> AbstractContextManager[Write]:
        """Write blocks, from any thread. They appear together when the context ends without an error."""

    def remove(self, folder: str) -> None:
        """Remove a folder and those below it."""

    def names(self, folder: str) -> list[str]:
        """The lasting folders and files in a folder."""
        return []

    def holds(self, folder: str) -> bool:
        """Whether the folder ends with this store, so that a checkpoint must copy it."""
        return False

    def write_out(self, values: Mapping[str, "Stored"], path: str) -> None:
        """Write the blocks of these matrices as files, under new names, in the folder at `path`."""
        for name, stored in values.items():
            for index in range(stored.blocks):
                write_block(path, name, index, self.read(*stored.address, index))

    def discard(self, folder: str, name: str, index: int) -> None:
        """Nothing will read this block again, so a store that holds it may free it."""
        return None

    def keep_only(self, folders: set[str]) -> None:
        """Free the other folders that it holds."""
        return None

    def spill_folder(self) -> AbstractContextManager[str]:
        """A local folder for what exceeds the budget. It is removed when the context ends."""


@dataclass(frozen=True)
class Stored:
    """A matrix in a store. The `values` of its blocks are its rows in order, unless they also hold `rows`."""

    folder: str
    name: str
    blocks: int

    @property
    def address(self) -> tuple[str, str]:
        return self.folder, self.name

    def at(self, folder: str) -> Self:
        return replace(self, folder=folder)

    @classmethod
    def cut(
        cls, store: Store, folder: str, name: str, rows: Callable[[Any], np.ndarray], parts: Sequence[Any]
    ) -> Self:
        """Store a block of `rows(part)` for each part, which is a slice or an array of row numbers."""
        if not store.has(folder := f"{folder}/{name}"):
            with store.publish(folder) as write:
                for index, part in enumerate(parts):
                    numbers = {} if isinstance(part, slice) else {"rows": part}
                    write(name, index, {"values": np.ascontiguousarray(rows(part))} | numbers)
        return cls(folder, name, len(parts))

    def pieces(self, store: Store) -> Iterator[np.ndarray]:
        for index in range(self.blocks):
            yield store.read(self.folder, self.name, index)["values"]

    def array(self, store: Store) -> np.ndarray:
        blocks = [store.read(self.folder, self.name, index) for index in range(self.blocks)]
        values = np.concatenate([block["values"] for block in blocks])
        if "rows" not in blocks[0]:
            return values
        return values[np.argsort(np.concatenate([block["rows"] for block in blocks]))]
