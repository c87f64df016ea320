"""Names on HDFS, through snakebite: one connection to whichever NameNode is active."""

import errno
import posixpath
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from matrixops.errors import Failure
from matrixops.storage.hdfs import site
from matrixops.storage.hdfs.faults import PATIENCE, patiently, translated

T = TypeVar("T")

CONNECT_MILLISECONDS = 3_000
ANSWER_MILLISECONDS = 10_000


class Namespace:
    def __init__(self, service: str) -> None:
        self.namenodes = deque(site.namenodes(service))
        self.has_answered = False
        self._client: Any = None
        self._lock = threading.Lock()  # snakebite does not match replies to calls

    def exists(self, url: str) -> bool:
        try:
            return self._call(url, lambda client, path: client.test(path, exists=True))
        except PermissionError as error:
            if "is not a directory" in str(error):  # how HDFS tells of a path below a file
                return False
            raise

    def names(self, url: str) -> list[str]:
        def listing(client: Any, path: str) -> list[str]:
            paths = [entry["path"] for entry in client.ls([path])]
            return sorted(posixpath.basename(found) for found in paths if found != posixpath.normpath(path))

        with suppress(FileNotFoundError):
            return self._call(url, listing)
        return []

    def mkdir(self, url: str) -> None:
        def make(client: Any, path: str) -> None:
            error = next(client.mkdir([path], create_parent=True, mode=0o777 & ~site.umask())).get("error")
            if error and not client.test(path, exists=True, directory=True):
                raise translated(FileExistsError() if error.endswith("File exists") else OSError(error), url)

        self._call(url, make)

    def rename(self, source: str, target: str) -> None:
        """rename2, because the plain rename moves a folder into a target that exists."""
        destination = site.plain(target)
        self._call(source, lambda client, path: client.rename2(path, destination))

    def remove(self, url: str, recursive: bool = True) -> None:
        with suppress(FileNotFoundError):
            self._call(url, lambda client, path: list(client.delete([path], recurse=recursive)))

    def _call(self, url: str, call: Callable[[Any, str], T]) -> T:
        # A NameNode that has never answered is a wrong address, and one that stops may be restarting.
        patience = PATIENCE if self.has_answered else 0
        return patiently(lambda: self._on_active(url, call), url, patience)

    def _on_active(self, url: str, call: Callable[[Any, str], T]) -> T:
        from snakebite.errors import SnakebiteException

        path = site.plain(url)
        with self._lock:
            for _ in range(len(self.namenodes)):
                # The client is put back only after a whole reply. After Ctrl-C, it would hold a stale one.
                client, self._client = self._client or self._connect(), None
                try:
                    answer = call(client, path)
                    self._client, self.has_answered = client, True
                    return answer
                except (SnakebiteException, OSError) as error:
                    fault = error if getattr(error, "filename", None) else translated(error, url)
                    if fault.errno != errno.EIO:
                        self._client, self.has_answered = client, True
                        raise fault from None
                    self.namenodes.rotate()
        if self.has_answered:
            raise fault
        tried = ", ".join(f"{host}:{port}" for host, port in self.namenodes)
        raise Failure(
            f"No active NameNode answers at {tried} ({fault.strerror}). "
            "Start HDFS, or correct the URL or HADOOP_CONF_DIR."
        )

    def _connect(self) -> Any:
        from snakebite.client import Client

        known = site.properties()
        secured = known.get("hadoop.security.authentication") == "kerberos"
        return Client(
            *self.namenodes[0],
            effective_user=None if secured else site.user(),
            use_sasl=secured,
            hdfs_namenode_principal=known.get("dfs.namenode.kerberos.principal"),
            sock_connect_timeout=CONNECT_MILLISECONDS,
            sock_request_timeout=ANSWER_MILLISECONDS,
        )
