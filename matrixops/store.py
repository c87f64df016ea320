"""The store of a run: a file for each block."""

import posixpath
import threading
import uuid
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial

from matrixops import arrays
from matrixops.errors import DamagedBlock
from matrixops.storage import blocks
from matrixops.storage.blocks import Block
from matrixops.storage.files import STAGING, Files
from matrixops.storage.local import temporary_folder
from matrixops.storage.paths import files_at
from matrixops.storage.stores import MAPPED_BLOCKS, Store, Write, block_file, write_block


class FileStore(Store):
    """Folders under `root`, on a disk or on HDFS. An absolute path or a URL names a folder elsewhere."""

    def __init__(self, root: str) -> None:
        self.root = root
        self._verified: set[tuple[str, object]] = set()
        self._mapped: OrderedDict[str, Block] = OrderedDict()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return FileStore, (self.root,)

    @property
    def files(self) -> Files:
        return files_at(self.root)

    def path(self, folder: str) -> str:
        return folder if "://" in folder else posixpath.join(self.root, folder)

    def has(self, folder: str) -> bool:
        return files_at(self.path(folder)).exists(self.path(folder))

    def names(self, folder: str) -> list[str]:
        return files_at(self.path(folder)).names(self.path(folder))

    def read(self, folder: str, name: str, index: int = 0) -> Block:
        path = f"{self.path(folder)}/{block_file(name, index)}"
        if (block := self._mapped.get(path)) is None:
            block = self._load(path)
        if files_at(path).maps:  # any other block is private memory, too dear to keep
            with self._lock:
                self._mapped[path] = block
                self._mapped.move_to_end(path)
                if len(self._mapped) > MAPPED_BLOCKS:
                    self._mapped.popitem(last=False)
        return block

    def _load(self, path: str) -> Block:
        files = files_at(path)
        try:
            identity, buffer = (path, files.status(path)), files.read(path)
        except FileNotFoundError:
            raise DamagedBlock(path) from None
        if identity not in self._verified:
            blocks.verify(buffer, path)
            self._verified.add(identity)
        return blocks.load(buffer)

    def take(self, folder: str, name: str, index: int = 0) -> Block:
        return {key: arrays.copy(array) for key, array in self.read(folder, name, index).items()}

    def staging_path(self) -> str:
        """A fresh path for work in progress. Whatever a dead attempt leaves there is cleared on resume."""
        return self.path(f"{STAGING}/{uuid.uuid4().hex}")

    def commit(self, staged: str, folder: str) -> None:
        files, target = files_at(staged), self.path(folder)
        files.mkdir(posixpath.dirname(target))
        with suppress(FileExistsError):  # an orphaned attempt finished the same work first
            files.rename(staged, target)

    @contextmanager
    def staging(self) -> Iterator[str]:
        """An empty folder, removed at the end unless it was committed."""
        staged = self.staging_path()
        files_at(staged).mkdir(staged)
        try:
            yield staged
        finally:
            files_at(staged).remove(staged)

    @contextmanager
    def publish(self, folder: str) -> Iterator[Write]:
        with self.staging() as staged:
            yield partial(write_block, staged)
            self.commit(staged, folder)

    def sync(self, *folders: str) -> None:
        """Make published folders, and all below them, survive a power cut."""
        self.files.sync_all(self.root, list(folders))

    def spill_folder(self) -> AbstractContextManager[str]:
        """Beside the run if its files can be mapped, since that disk has room."""
        return self.staging() if self.files.maps else temporary_folder()

    def remove(self, folder: str) -> None:
        path = self.path(folder)
        with self._lock:  # a map would keep the disk space in use
            self._mapped = OrderedDict(i for i in self._mapped.items() if not i[0].startswith(f"{path}/"))
            self._verified = {seen for seen in self._verified.copy() if not seen[0].startswith(f"{path}/")}
        # Renamed first, so that a kill cannot leave half a folder that looks complete.
        files, trash = files_at(path), self.staging_path()
        files.mkdir(self.path(STAGING))  # and no new folder, for which a full disk would have no room
        with suppress(FileNotFoundError):
            files.rename(path, trash)
        files.remove(trash)
