"""What a run needs of a file system."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, BinaryIO, NamedTuple, Protocol

STAGING = ".staging"  # the folder of a run that holds its work in progress


class Status(NamedTuple):
    is_folder: bool
    size: int
    stamp: object  # changes whenever the contents may have


class Files(Protocol):
    """A missing path raises FileNotFoundError unless a method says otherwise."""

    maps: bool  # read() maps a file, which costs no private memory
    checks: bool  # it verifies checksums of its own as it reads
    reaches_cluster: bool  # Hadoop's workers can read it

    def exists(self, path: str) -> bool: ...

    def status(self, path: str) -> Status: ...

    def names(self, folder: str) -> list[str]:
        """The sorted names in a folder; none if it is missing."""

    def read(self, path: str) -> Any:
        """The whole file as a read-only buffer."""

    def open(self, path: str) -> BinaryIO:
        """A seekable binary reader."""

    def create(self, path: str) -> BinaryIO:
        """A binary writer for a new file in an existing folder."""

    def mkdir(self, folder: str) -> None:
        """Make the folder and its parents, if they are missing."""

    def rename(self, source: str, target: str) -> None:
        """Atomic. Never nests or overwrites: a taken target raises FileExistsError."""

    def remove(self, path: str) -> None:
        """Remove a file or a whole folder, if it is there."""

    def sync(self, path: str) -> None:
        """Make a file, or a folder's list of names, survive a power cut."""

    def sync_all(self, root: str, folders: list[str]) -> None:
        """sync() all that is in these folders, and the folders that lead to them from `root`."""

    def link(self, source: str, target: str) -> bool:
        """Give a file a second name. False if it cannot."""

    def exchange(self, one: str, other: str) -> bool:
        """Swap two folders in one step. False if it cannot."""

    def lock(self, path: str, on_wait: Callable[[], None]) -> AbstractContextManager[None]:
        """Wait for an exclusive lock that ends with its holder, however that dies."""
