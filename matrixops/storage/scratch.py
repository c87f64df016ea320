"""A store for blocks that need not outlive the process: in memory up to a budget, then in spill files."""

import mmap
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Self

import numpy as np

from matrixops import arrays
from matrixops.budget import Budget
from matrixops.storage import blocks
from matrixops.storage.blocks import Block
from matrixops.storage.local import temporary_folder
from matrixops.storage.stores import MAPPED_BLOCKS, Store, Write


class Mapped(dict[str, np.ndarray]):
    """A spilled block mapped for writing, so that storing it again copies nothing."""

    def __init__(self, path: str) -> None:
        with open(path, "r+b") as file:
            super().__init__(blocks.load(mmap.mmap(file.fileno(), 0)))
        self.path = path
        self.arrays = dict(self)

    def is_intact(self) -> bool:
        return self.keys() == self.arrays.keys() and all(self[key] is self.arrays[key] for key in self)


class ScratchStore(Store):
    """Reads of a folder that it does not hold go to `parent`."""

    def __init__(self, budget: int, parent: Store | None = None) -> None:
        self.room = budget
        self.parent = parent
        self._keeps = True
        self._folders: dict[str, dict[tuple[str, int], Block | str]] = {}
        self._maps: dict[str, Mapped] = {}  # a fresh map would fault on every page again
        self._spill: str | None = None
        self._cleanup = ExitStack()
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._folders.clear()
        self._maps.clear()
        self._cleanup.close()

    def holds(self, folder: str) -> bool:
        return folder in self._folders

    def has(self, folder: str) -> bool:
        return self.holds(folder) or (self.parent is not None and self.parent.has(folder))

    def read(self, folder: str, name: str, index: int = 0) -> Block:
        if self.parent and not self.holds(folder):
            return self.parent.read(folder, name, index)
        return self._read_held(folder, name, index)

    def _read_held(self, folder: str, name: str, index: int) -> Block:
        held = self._folders[folder][name, index]
        block = self._cached(self._maps.get(held) or Mapped(held)) if isinstance(held, str) else held
        return {key: arrays.frozen(array) for key, array in block.items()}

    def take(self, folder: str, name: str, index: int = 0) -> Block:
        if self.parent and not self.holds(folder):
            return {key: arrays.copy(array) for key, array in self.parent.read(folder, name, index).items()}
        return self._take_held(folder, name, index)

    def _take_held(self, folder: str, name: str, index: int) -> Block:
        held = self._folders[folder].pop((name, index))
        if isinstance(held, str):
            return self._maps.pop(held, None) or Mapped(held)
        self._release(held)
        return {key: array if array.flags.writeable else arrays.copy(array) for key, array in held.items()}

    def discard(self, folder: str, name: str, index: int) -> None:
        if self.contains(folder, name, index):
            self._release(self._folders[folder].pop((name, index)))

    @contextmanager
    def publish(self, folder: str) -> Iterator[Write]:
        staged: dict[tuple[str, int], Block | str] = {}
        yield lambda name, index, block: staged.__setitem__((name, index), self._keep(block))
        self._folders[folder] = staged

    def contains(self, folder: str, name: str, index: int) -> bool:
        return (name, index) in self._folders.get(folder, ())

    def put(self, folder: str, name: str, index: int, block: Block) -> None:
        """Add one block, for a store that holds only a part of each folder. The first of two stays."""
        held = self._keep(block)
        if self._folders.setdefault(folder, {}).setdefault((name, index), held) is not held:
            self._release(held)

    def remove(self, folder: str) -> None:
        for name in [name for name in self._folders if f"{name}/".startswith(f"{folder}/")]:
            for held in self._folders.pop(name).values():
                self._release(held)

    def keep_only(self, folders: set[str]) -> None:
        for folder in self._folders.keys() - folders:
            self.remove(folder)

    def spill(self) -> None:
        """Hold nothing in memory from now on."""
        self._keeps = False
        for folder in self._folders.values():
            for address, held in folder.items():
                if not isinstance(held, str):
                    folder[address] = self._keep(held)

    def _cached(self, block: Mapped) -> Mapped:
        if len(self._maps) < MAPPED_BLOCKS:
            self._maps[block.path] = block
        return block

    def _keep(self, block: Block) -> Block | str:
        if isinstance(block, Mapped):
            if block.is_intact():
                return self._cached(block).path
            os.remove(block.path)
        with self._lock:
            if self._keeps and blocks.size(block) <= self.room:
                self.room -= blocks.size(block)
                return dict(block)
            self._spill = self._spill or self._cleanup.enter_context(self.spill_folder())
        descriptor, path = tempfile.mkstemp(dir=self._spill)
        with open(descriptor, "wb") as file:  # in full: a map that met a full disk would kill the process
            blocks.dump(block, file.write)
        return path

    def _release(self, held: Block | str) -> None:
        if isinstance(held, str):
            self._maps.pop(held, None)
            os.remove(held)
        else:
            with self._lock:
                self.room += blocks.size(held)

    def spill_folder(self) -> AbstractContextManager[str]:
        return self.parent.spill_folder() if self.parent else temporary_folder()


def make_room(store: Store | None, budget: Budget, need: int, what: str) -> None:
    """Refuse work that exceeds the budget. For work that exceeds a job's share, the stores give way."""
    budget.require(need, what)
    while need > Budget(budget.limit).job and isinstance(store, ScratchStore):
        store.spill()
        store = store.parent
