"""Files on HDFS with no JVM: snakebite for names, hdfs-native for contents."""

import io
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any, BinaryIO

import numpy as np

from matrixops import arrays
from matrixops.errors import Refusal
from matrixops.storage.files import STAGING, Status
from matrixops.storage.hdfs import site
from matrixops.storage.hdfs.contents import PIECE_BYTES, Reader, Writer
from matrixops.storage.hdfs.faults import patiently
from matrixops.storage.hdfs.lease import Lease
from matrixops.storage.hdfs.namespace import Namespace

CLOSING_AT_ONCE = 64


class HdfsFiles:
    """Closing a file often takes 0.5 s: hdfs-native sleeps that long if the DataNode has yet to report it.

    So files in a staging folder close in the background. Whatever next touches one, above all the rename that
    publishes it, waits for that and raises if it failed.
    """

    maps, checks, reaches_cluster = False, True, True

    def __init__(self, service: str) -> None:
        self.service = service
        self.namespace = Namespace(service)
        self._leases: list[Lease] = []
        self._client: Any = None
        self._closer = ThreadPoolExecutor(CLOSING_AT_ONCE, "hdfs-close")
        self._room = threading.Semaphore(CLOSING_AT_ONCE)
        self._closing: dict[str, Future[None]] = {}
        self._lock = threading.Lock()

    def exists(self, path: str) -> bool:
        return self.namespace.exists(path)

    def names(self, folder: str) -> list[str]:
        return self.namespace.names(folder)

    def mkdir(self, folder: str) -> None:
        self.namespace.mkdir(folder)

    def rename(self, source: str, target: str) -> None:
        self.settle(source)
        self._confirm_leases(source)
        self.namespace.rename(source, target)

    def remove(self, path: str) -> None:
        wait(self._take_closing(path))
        self._confirm_leases(path)
        self.namespace.remove(path)

    def status(self, path: str) -> Status:
        self.settle(path)
        client = self._native()
        found = patiently(lambda: client.get_file_info(site.plain(path)), path)
        return Status(found.isdir, found.length, (found.length, found.modification_time))

    def total_size(self, folder: str) -> int:
        client = self._native()
        return patiently(lambda: client.get_content_summary(site.plain(folder)), folder).length

    def read(self, path: str) -> Any:
        self.settle(path)
        reader = Reader(self._native(), path)
        content = arrays.empty((reader.size,), np.uint8)
        reader.readinto(content)
        return arrays.frozen(content).data

    def open(self, path: str) -> BinaryIO:
        self.settle(path)
        return io.BufferedReader(Reader(self._native(), path), PIECE_BYTES // 4)

    def create(self, path: str) -> BinaryIO:
        finish = partial(self._close_later, path) if f"/{STAGING}/" in path else lambda close: close()
        return io.BufferedWriter(Writer(self._native(), path, finish), PIECE_BYTES // 4)

    def keep_secret(self, folder: str, name: str, content: bytes) -> None:
        """Make a folder that only its owner may enter, with this file in it."""
        self.mkdir(folder)
        self._native().set_permission(site.plain(folder), 0o700)
        with self.create(f"{folder}/{name}") as file:
            file.write(content)
        self._native().set_permission(site.plain(f"{folder}/{name}"), 0o600)

    def sync(self, path: str) -> None:
        """A closed file is on its replicas, and the NameNode logs a change before it answers."""
        self.settle(path)

    def sync_all(self, root: str, folders: list[str]) -> None:
        pass

    def link(self, source: str, target: str) -> bool:
        return False

    def exchange(self, one: str, other: str) -> bool:
        return False

    @contextmanager
    def lock(self, path: str, on_wait: Callable[[], None]) -> Iterator[None]:
        lease = Lease(self.namespace, path)
        with lease.held(on_wait):
            self._leases.append(lease)
            try:
                yield
            finally:
                self._leases.remove(lease)

    def settle(self, path: str) -> None:
        """Wait until the files at or below `path` are closed."""
        for closing in self._closing_below(path).values():
            closing.result()

    def _closing_below(self, path: str) -> dict[str, Future[None]]:
        return {url: closing for url, closing in self._closing.copy().items() if _within(url, path)}

    def _take_closing(self, path: str) -> list[Future[None]]:
        return [self._closing.pop(url, closing) for url, closing in self._closing_below(path).items()]

    def _close_later(self, path: str, close: Callable[[], None]) -> None:
        def closed(closing: Future[None]) -> None:
            if not closing.exception():  # a failure stays until the file is removed
                self._closing.pop(path, None)
            self._room.release()

        self._room.acquire()
        self._closing[path] = closing = self._closer.submit(close)
        closing.add_done_callback(closed)

    def _confirm_leases(self, path: str) -> None:
        for lease in self._leases.copy():
            if _within(path, os.path.dirname(lease.url)):
                lease.confirm()

    def _native(self) -> Any:
        from hdfs_native import Client

        with self._lock:
            if self._client is None:
                if not site.inherited and not self.namespace.has_answered:
                    self.exists(f"hdfs://{self.service}/")  # snakebite is quicker to tell of a wrong address
                (host, port), known = self.namespace.namenodes[0], site.addresses()
                address = self.service if f"dfs.ha.namenodes.{self.service}" in known else f"{host}:{port}"
                self._client = Client(f"hdfs://{address}", known, site.folder())
            return self._client


def _within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


# Each process has its own clients. None is removed, because a fork hangs if it uses or frees its parent's.
_connections: dict[tuple[int, str], HdfsFiles] = {}


def connect(path: str) -> HdfsFiles:
    site.plain(path)
    if not _connections and not (find_spec("snakebite") and find_spec("hdfs_native")):
        raise Refusal(f"{path} needs the HDFS clients. Install them: pip install 'factorflow[hdfs]'")
    key = os.getpid(), site.service(path)
    return _connections.get(key) or _connections.setdefault(key, HdfsFiles(key[1]))
