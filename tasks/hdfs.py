"""Luigi's HdfsTarget, on clients that start no JVM."""

import posixpath
import shutil
from collections.abc import Iterator
from typing import Any

from luigi.contrib.hdfs.target import HdfsTarget
from luigi.format import FileWrapper, get_default_format
from luigi.target import AtomicLocalFile, FileAlreadyExists, FileSystem, MissingParentDirectory

from matrixops.storage.hdfs import connect


class NativeHdfs(FileSystem):
    """It holds no client, so a target can cross a fork. Nothing goes to the trash."""

    def exists(self, path: str) -> bool:
        return connect(path).exists(path)

    def isdir(self, path: str) -> bool:
        return self.exists(path) and connect(path).status(path).is_folder

    def listdir(self, path: str) -> Iterator[str]:
        return (posixpath.join(path, name) for name in connect(path).names(path))

    def mkdir(self, path: str, parents: bool = True, raise_if_exists: bool = False) -> None:
        if raise_if_exists and self.exists(path):
            raise FileAlreadyExists(path)
        if not parents and not self.exists(_parent(path)):
            raise MissingParentDirectory(path)
        connect(path).mkdir(path)

    def remove(self, path: str, recursive: bool = True, skip_trash: bool = True) -> None:
        connect(path).namespace.remove(path, recursive)

    def move(self, path: str, dest: str) -> None:
        """Atomic. It never nests or overwrites."""
        self.mkdir(_parent(dest))
        try:
            connect(path).rename(path, dest)
        except FileExistsError:
            raise FileAlreadyExists(dest) from None

    rename_dont_move = move


def _parent(url: str) -> str:
    return url.rstrip("/").rpartition("/")[0] + "/"


class HdfsFolderTarget(HdfsTarget):
    """A folder, or a file, that is published whole: if it exists, it is complete."""

    def __init__(self, path: str, format: Any = None) -> None:
        super().__init__(path, fs=NativeHdfs())
        self.format = format or get_default_format()

    def open(self, mode: str = "r") -> Any:
        """HdfsTarget's own would run `hadoop fs`, whatever its file system."""
        if mode == "r":
            return self.format.pipe_reader(FileWrapper(connect(self.path).open(self.path)))
        if mode == "w":
            return self.format.pipe_writer(_Upload(self.path))
        raise ValueError(f"Unsupported open mode {mode!r}")


class _Upload(AtomicLocalFile):
    def move_to_final_destination(self) -> None:
        with (
            HdfsFolderTarget(self.path).temporary_path() as staged,
            open(self.tmp_path, "rb") as source,
            connect(staged).create(staged) as file,
        ):
            shutil.copyfileobj(source, file)
