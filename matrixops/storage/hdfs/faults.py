"""Turns what the two clients raise into OSError, and waits out the faults that pass."""

import errno
import itertools
import os
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

PATIENCE = 60  # seconds: enough for a failover, or for the NameNode to stop offering a lost DataNode

# Faults that will not pass, by the words in the NameNode's answer.
LASTING = {
    "FileNotFoundException": errno.ENOENT,
    "FileAlreadyExistsException": errno.EEXIST,
    "must both be directories": errno.EEXIST,
    "ParentNotDirectoryException": errno.ENOTDIR,
    "AccessControlException": errno.EACCES,
    "QuotaExceededException": errno.EDQUOT,
    "DirectoryException": errno.EISDIR,
    "Rename destination": errno.EINVAL,
    "InvalidPathException": errno.EINVAL,
    "PathComponentTooLongException": errno.ENAMETOOLONG,
    "MaxDirectoryItemsExceededException": errno.EMLINK,
    "NotImplementedError": errno.ENOTSUP,
}
TYPED = {FileNotFoundError: errno.ENOENT, FileExistsError: errno.EEXIST, IsADirectoryError: errno.EISDIR}


def translated(error: Exception, url: str) -> OSError:
    """EIO stands for every fault that may pass."""
    if code := TYPED.get(type(error)):  # type: ignore[arg-type]
        return OSError(code, os.strerror(code), url)
    text = " ".join(re.split(r"\\n\\tat |\n\tat ", str(error))[0].split())  # without Java's stack
    named = (code for name, code in LASTING.items() if name in f"{type(error).__name__} {text}")
    return OSError(next(named, errno.EIO), text, url)


def bounded(call: Callable[[], T], seconds: float) -> T:
    """hdfs-native can hang for good as it tries to write around a lost DataNode."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="hdfs-write", daemon=True).start()  # a pool would wait for it at exit
    try:
        return outcome.result(seconds)
    except TimeoutError:
        raise OSError(f"No DataNode took the data for {seconds} s") from None


def patiently(call: Callable[[], T], url: str, patience: float = PATIENCE) -> T:
    deadline = time.monotonic() + patience
    for tries in itertools.count():
        try:
            return call()
        except (OSError, RuntimeError) as error:  # the second is hdfs-native's for most faults
            fault = error if getattr(error, "filename", None) == url else translated(error, url)
            if getattr(fault, "errno", None) != errno.EIO or time.monotonic() >= deadline:
                raise fault from None
        time.sleep(min(0.05 * 2**tries, 2))
    raise AssertionError
