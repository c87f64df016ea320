"""The log that a run keeps in its own folder.

Appending is dear on HDFS, and a writer that dies there blocks the file. So lines gather in memory, and now
and then a new file takes the place of the old one. A failure to write the log never stops a fit.
"""

import logging
import math
import os
import socket
import threading
import time
import traceback
from collections import deque
from contextlib import suppress
from itertools import count
from typing import Any, Self

from matrixops.errors import Failure, explain
from matrixops.store import FileStore

HEADING = b"# factorflow's log of this run\n\n"  # it tells our file from a user's
MOST_BYTES = 2**18
LONGEST_ENTRY = 2**13  # characters; a traceback keeps its end
PAUSE_SECONDS = 30  # between two saves, unless there is a warning

log = logging.getLogger("factorflow")

_open: list["RunLog"] = []


def note(text: str) -> None:
    """A line for the logs that this thread keeps, and not for the terminal."""
    for each in _open.copy():
        each.filter(logging.makeLogRecord({"msg": text, "levelno": logging.INFO}))


class RunLog(logging.Filter):
    """Use it under the folder's lock. It writes nothing unless work starts or something fails.

    It listens as a filter, because with any handler Python stops printing warnings by itself.
    """

    def __init__(self, store: FileStore, task: str) -> None:
        self.store, self.has_started = store, False
        self._owner = os.getpid(), threading.get_ident()
        self._unsaved: deque[str] = deque()
        self._saved_at, self._is_first, self._lock = -math.inf, True, threading.RLock()
        self._add(f"{task} started on {socket.gethostname()}, as process {os.getpid()}.")

    def __enter__(self) -> Self:
        _open.append(self)
        log.addFilter(self)
        return self

    def start(self) -> None:
        if not self.has_started:
            self.has_started = True
            self._save()

    def filter(self, record: logging.LogRecord) -> bool:
        """Another thread's record is ours unless that thread keeps a log of its own."""
        source = os.getpid(), record.thread
        is_foreign = source[0] != self._owner[0] or any(each._owner == source for each in _open.copy())
        if source == self._owner or not is_foreign:
            self._add(record.getMessage())
            is_due = record.levelno >= logging.WARNING or time.monotonic() > self._saved_at + PAUSE_SECONDS
            if self.has_started and is_due:
                self._save()
        return True

    def __exit__(self, _: Any, error: BaseException | None, __: Any) -> None:
        log.removeFilter(self)
        _open.remove(self)
        if isinstance(error, KeyboardInterrupt):
            self._add("Interrupted.")
        elif error:
            cause = explain(error, self.store.root) or "".join(traceback.format_exception(error))
            self._add(f"Failed: {cause[-LONGEST_ENTRY + 8 :]}")
        else:
            self._add("Finished.")
        self._unsaved.append("\n")  # a command that is killed leaves no empty line
        if error or self.has_started:
            self._save()

    def _add(self, text: str) -> None:
        entry = text[:LONGEST_ENTRY].strip().replace("\n", "\n    ")
        self._unsaved.append(f"{time.strftime('%Y-%m-%d %H:%M:%S %z')}  {entry}\n")

    def _save(self) -> None:
        files = self.store.files
        with self._lock, suppress(OSError, Failure):
            self._saved_at, entries = time.monotonic(), self._unsaved.copy()
            path, text = find_log(self.store)
            if self._is_first and text and not text.endswith(b"\n\n"):
                text += b"That command was killed, or could not write its last lines.\n\n"
            text += "".join(entries).encode(errors="replace")
            if len(text) > (room := MOST_BYTES - len(HEADING)):
                text = text[-room:].partition(b"\n")[2]
            with self.store.staging() as staged:
                with files.create(draft := f"{staged}/log") as file:
                    file.write(HEADING + text)
                files.sync(draft)
                if not files.exchange(draft, path):
                    files.remove(path)
                    files.rename(draft, path)
            self._is_first = False
            for _ in entries:
                self._unsaved.popleft()


def find_log(store: FileStore) -> tuple[str, bytes]:
    """The log's path and its lines so far. It is run.log, or the next of run.1.log... if that is a user's."""
    for number in count():
        if not store.has(path := store.path(f"run.{number}.log" if number else "run.log")):
            break
        with suppress(OSError):
            if not (found := store.files.status(path)).is_folder and found.size:
                with store.files.open(path) as file:
                    if file.read(len(HEADING)) == HEADING:
                        return path, file.read()
    return path, b""
