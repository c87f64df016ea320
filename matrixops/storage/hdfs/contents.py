"""The bytes of files on HDFS, through hdfs-native."""

import errno
import io
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from matrixops.storage.hdfs import site
from matrixops.storage.hdfs.faults import PATIENCE, bounded, patiently

PIECE_BYTES = 2**22
FIRST_BYTES = 512  # one checksum's worth
POOLED_SECONDS = 3.1
UNREADABLE = "No DataNode gives a sound copy. If none is down, delete this file, and a fit computes it again"

_last_reads: dict[int, float] = {}  # by process


def _await_inherited_connections() -> None:
    """hdfs-native pools DataNode connections for 3 s. One that came through a fork would hang a read."""
    for pid, last in _last_reads.copy().items():
        if pid != os.getpid():
            time.sleep(max(last + POOLED_SECONDS - time.time(), 0))
            _last_reads.pop(pid, None)


class Reader(io.RawIOBase):
    def __init__(self, client: Any, url: str) -> None:
        self.client, self.url, self.position = client, url, 0
        self.file = patiently(lambda: client.read(site.plain(url)), url)
        self.size = len(self.file)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(self.size - self.position, 0)]
        if view:
            patiently(lambda: self._fill(view), self.url)
        self.position += len(view)
        return len(view)

    def _fill(self, view: memoryview) -> None:
        _await_inherited_connections()
        try:
            if self.file is None:
                self.file = self.client.read(site.plain(self.url))
            for packet in self.file.read_range_stream(self.position, len(view)):
                view[: len(packet)] = packet
                view = view[len(packet) :]
            if view:
                raise OSError(f"{len(view):,} bytes did not arrive")
        except (OSError, RuntimeError) as error:
            self.file = None  # its replicas may have moved
            # hdfs-native words an outage and a corrupt file alike. DamagedBlock would get the file deleted.
            if "All DataNodes failed" in str(error):
                raise OSError(errno.EIO, UNREADABLE, self.url) from None
            raise
        finally:
            _last_reads[os.getpid()] = time.time()


class Writer(io.RawIOBase):
    """`finish` is given the call that closes the file, to make now or later."""

    def __init__(self, client: Any, url: str, finish: Callable[[Callable[[], None]], None]) -> None:
        self.client, self.url, self.finish, self.written = client, url, finish, 0
        self.started = time.monotonic()
        self.file: Any = None
        self.file = patiently(self._create, url)

    def _create(self) -> Any:
        from hdfs_native import WriteOptions

        return self.client.create(site.plain(self.url), WriteOptions(permission=0o666 & ~site.umask()))

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.written

    def write(self, buffer: Any) -> int:
        size = PIECE_BYTES if self.written else FIRST_BYTES
        piece = bytes(memoryview(buffer).cast("B")[:size])  # hdfs-native is slow with any other type
        if self.written:
            patiently(lambda: self._or_abandon(partial(self.file.write, piece)), self.url, 0)
        else:
            patiently(lambda: self._begin(piece), self.url)
        self.written += len(piece)
        return len(piece)

    def _begin(self, piece: bytes) -> None:
        """Write and sync a few bytes, so that a lost DataNode shows while the file can still start again."""
        if self.file is None:
            self.file = self._create()
        self._or_abandon(partial(self.file.write, piece))
        # The sync may hang instead of failing. A busy disk is slow too, so later tries get longer.
        self._or_abandon(self.file.hsync, min(2 + int(time.monotonic() - self.started), PATIENCE))

    def _or_abandon(self, call: Callable[[], object], seconds: float = PATIENCE) -> None:
        try:
            bounded(call, seconds)
        except (OSError, RuntimeError):
            self.file.close = lambda: None  # its finaliser would close it, and hang
            self.file = None
            self.client.delete(site.plain(self.url))
            raise

    def close(self) -> None:
        is_open = not self.closed and self.file is not None
        super().close()
        if is_open:
            self.finish(lambda: patiently(lambda: self._or_abandon(self.file.close), self.url, 0))
