"""Files on this machine."""

import ctypes
import errno
import fcntl
import mmap
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from matrixops.storage.files import Status

SYNCS = 16  # at once, so that the disk serves them with one flush
AT_FDCWD, RENAME_EXCHANGE = -100, 2


class LocalFiles:
    maps, checks, reaches_cluster = True, False, False

    def exists(self, path: str) -> bool:
        return os.path.lexists(path)

    def status(self, path: str) -> Status:
        found = os.stat(path)
        return Status(os.path.isdir(path), found.st_size, (found.st_ino, found.st_ctime_ns))

    def names(self, folder: str) -> list[str]:
        return sorted(os.listdir(folder)) if os.path.isdir(folder) else []

    def read(self, path: str) -> Any:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size == 0:  # an empty file cannot be mapped
                return b""
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def open(self, path: str) -> BinaryIO:
        return open(path, "rb")

    def create(self, path: str) -> BinaryIO:
        return open(path, "xb")

    def mkdir(self, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)

    def rename(self, source: str, target: str) -> None:
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, "File exists", target)
        try:
            os.rename(source, target)
        except OSError as error:
            if error.errno == errno.ENOTEMPTY:  # another writer won the race
                raise FileExistsError(errno.EEXIST, "File exists", target) from error
            raise

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            if os.path.isdir(path) and not os.path.islink(path):
                shutil.rmtree(path)
            else:
                os.remove(path)

    def sync(self, path: str) -> None:
        with _opened(path) as descriptor:
            os.fsync(descriptor)

    def sync_all(self, root: str, folders: list[str]) -> None:
        paths = {root}
        for folder in folders:
            for below, _, names in os.walk(os.path.join(root, folder)):
                paths.update([below], (f"{below}/{name}" for name in names))
                paths.update(os.path.join(root, parent) for parent in Path(folder).parents[:-1])
        with ThreadPoolExecutor(SYNCS, "sync") as pool:
            list(pool.map(self.sync, paths))

    def link(self, source: str, target: str) -> bool:
        with suppress(OSError):  # another disk, or one without hard links
            os.link(source, target)
            return True
        return False

    def exchange(self, one: str, other: str) -> bool:
        """Linux can, on most of its file systems."""
        rename = getattr(ctypes.CDLL(None), "renameat2", None)
        paths = AT_FDCWD, os.fsencode(one), AT_FDCWD, os.fsencode(other)
        return bool(rename and not rename(*paths, RENAME_EXCHANGE))

    @contextmanager
    def lock(self, path: str, on_wait: Callable[[], None]) -> Iterator[None]:
        if os.path.isdir(path):  # in a run copied from HDFS
            self.remove(path)
        while True:
            self.mkdir(os.path.dirname(path))
            with open(path, "ab") as file:
                if not _try_lock(file.fileno()):
                    on_wait()
                    fcntl.flock(file, fcntl.LOCK_EX)
                if os.fstat(file.fileno()).st_nlink:  # otherwise its holder was refused, and removed it
                    yield
                    return


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def _opened(path: str | Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def temporary_folder() -> Iterator[str]:
    """An empty local folder. It is removed at the end or, after a kill, by the next call in any process."""
    top = private_folder("temporary")
    with ExitStack() as stack:
        with _opened(top) as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)  # so that nobody finds ours before it is locked
            for other in top.iterdir():
                with suppress(FileNotFoundError), _opened(other) as descriptor:
                    if _try_lock(descriptor):
                        shutil.rmtree(other, ignore_errors=True)
            folder = tempfile.mkdtemp(dir=top)
            fcntl.flock(stack.enter_context(_opened(folder)), fcntl.LOCK_EX)
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


def private_folder(name: str, below: str | None = None) -> Path:
    """A folder that outlasts this process, and that no other user of the machine can read or change."""
    top = Path(below or tempfile.gettempdir(), f"factorflow-{os.getuid()}")
    top.mkdir(0o700, exist_ok=True)
    found = top.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o077:
        raise PermissionError(errno.EACCES, "Not a private folder of this user; remove it", str(top))
    (top / name).mkdir(exist_ok=True)
    return top / name
