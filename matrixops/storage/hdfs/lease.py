"""A lock on HDFS that ends with its holder.

The lock is a folder with one entry: `free`, or `TOKEN.BEAT`. Every change is a rename of that entry, so of
two who try the same change, one fails. The holder raises its beat every few seconds. It counts as dead once
the beat has stood still for a while or, on its own machine, once its local file is no longer locked.
"""

import fcntl
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from matrixops.errors import Failure
from matrixops.storage.hdfs.namespace import Namespace
from matrixops.storage.local import private_folder

FREE = "free"
BEAT_SECONDS = 2.0
EXPIRY_SECONDS = 20.0


class Lease:
    def __init__(self, namespace: Namespace, url: str) -> None:
        self.namespace, self.url = namespace, url
        self.token, self.beat = uuid.uuid4().hex, 0
        self.renewed = 0.0  # by the wall clock, which unlike the monotonic one runs while a laptop sleeps
        self._lock = threading.RLock()
        self._released = threading.Event()

    @property
    def entry(self) -> str:
        return f"{self.token}.{self.beat}"

    @contextmanager
    def held(self, on_wait: Callable[[], None]) -> Iterator[None]:
        sign = private_folder("leases") / self.token
        with open(sign, "xb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                self._acquire(on_wait)
                threading.Thread(target=self._keep, name="lease", daemon=True).start()
                yield
            finally:
                self._release()
                sign.unlink(missing_ok=True)

    def confirm(self) -> None:
        """Raise unless the lock will be ours for some seconds yet."""
        with self._lock:
            if time.time() - self.renewed > EXPIRY_SECONDS / 2 and not self._renew():
                raise Failure(f"Another run took {self.url} while this one was stalled. Let that one finish.")

    def _acquire(self, on_wait: Callable[[], None]) -> None:
        seen, since = None, 0.0
        while True:
            holder = next(iter(self.namespace.names(self.url)), None)
            expired = holder == seen and time.monotonic() - since > EXPIRY_SECONDS
            if holder is None or holder == FREE or expired or _died_here(holder):
                if self._move(holder, self.entry) if holder else self._create():
                    return
                continue
            if seen is None:
                on_wait()
            if holder != seen:
                seen, since = holder, time.monotonic()
            time.sleep(0.25)

    def _create(self) -> bool:
        draft, asked = f"{self.url}-{self.token}", time.time()
        self.namespace.mkdir(f"{draft}/{self.entry}")
        try:
            self.namespace.rename(draft, self.url)
        except FileExistsError:
            self.namespace.remove(draft)
            with suppress(OSError):  # a run copied from a local disk has a file here
                self.namespace.remove(self.url, recursive=False)
            return False
        self.renewed = asked
        return True

    def _move(self, entry: str, target: str) -> bool:
        asked = time.time()
        try:
            self.namespace.rename(f"{self.url}/{entry}", f"{self.url}/{target}")
        except FileNotFoundError:
            if not self.namespace.exists(f"{self.url}/{target}"):  # else only the reply to it was lost
                return False
        self.renewed = asked
        return True

    def _renew(self) -> bool:
        with self._lock:
            if moved := self._move(self.entry, f"{self.token}.{self.beat + 1}"):
                self.beat += 1
            return moved

    def _keep(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            with suppress(OSError):  # confirm() meets it again, where it can be told
                self._renew()

    def _release(self) -> None:
        self._released.set()
        with self._lock, suppress(OSError):  # it then expires
            self._move(self.entry, FREE)


def _died_here(entry: str) -> bool:
    sign = private_folder("leases") / entry.partition(".")[0]
    try:
        with open(sign, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:  # it is locked, or it is another machine's
        return False
    sign.unlink(missing_ok=True)
    return True
