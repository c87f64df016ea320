"""Puts a new result folder in the place of the old one, and keeps what the user added or edited."""

import ctypes
import json
import logging
import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, count
from typing import BinaryIO

import xxhash

from matrixops.runs.folder import RESULT
from matrixops.storage.paths import files_at, on_hdfs
from matrixops.store import FileStore
from pipelines.loading import SUMMARY

log = logging.getLogger("factorflow")

# The result that is on its way in or out. Not in the staging area, since a resume clears that unseen.
ASIDE = ".other-result"
AT_FDCWD, RENAME_EXCHANGE = -100, 2


@contextmanager
def durable(path: str) -> Iterator[BinaryIO]:
    """A new file, which survives a power cut once the context has ended."""
    with files_at(path).create(path) as file:
        yield file
    files_at(path).sync(path)


def is_half_replaced(store: FileStore) -> bool:
    return store.has(ASIDE)


def replace_result(store: FileStore, staged: str) -> None:
    """Whichever step a kill interrupts, the next call finds the user's files and brings them back."""
    files, result, aside = files_at(staged), store.path(RESULT), store.path(ASIDE)
    files.sync(staged)
    if store.has(RESULT):
        _clear_aside(store)
        files.rename(staged, aside)
        if not exchange(aside, result):
            files.rename(aside, staged)
            files.rename(result, aside)
    if not store.has(RESULT):
        files.rename(staged, result)
    files.sync(store.root)
    _clear_aside(store)


def exchange(one: str, other: str) -> bool:
    """Swap two folders in one step. Linux can, on most of its file systems."""
    rename = None if on_hdfs(one) else getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(
        rename and not rename(AT_FDCWD, os.fsencode(one), AT_FDCWD, os.fsencode(other), RENAME_EXCHANGE)
    )


def _clear_aside(store: FileStore) -> None:
    if not store.has(ASIDE):
        return
    files, result, aside = files_at(store.root), store.path(RESULT), store.path(ASIDE)
    ours = _listed(aside) or _listed(result)
    if theirs := [n for n in files.names(aside) if n not in ours or ours[n] != _checksum(f"{aside}/{n}")]:
        for name in theirs:
            files.rename(f"{aside}/{name}", f"{result}/{_free_name(result, name)}")
        files.sync(result)
    store.remove(ASIDE)


def inventory(folder: str) -> dict[str, str | None]:
    return {name: _checksum(f"{folder}/{name}") for name in files_at(folder).names(folder)}


def _checksum(path: str) -> str | None:
    """Of a CSV file only: those get edited in a spreadsheet, and are then the user's."""
    return xxhash.xxh3_64_hexdigest(files_at(path).read(path)) if path.endswith(".csv") else None


def _listed(folder: str) -> dict[str, str | None]:
    """The files that a result's summary calls its own; none if that is missing or damaged."""
    try:
        return json.loads(bytes(files_at(folder).read(f"{folder}/{SUMMARY}")))["files"]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return {}


def _free_name(folder: str, name: str) -> str:
    (stem, suffix), taken = posixpath.splitext(name), files_at(folder).names(folder)
    free = next(new for new in chain([name], (f"{stem}.{n}{suffix}" for n in count(1))) if new not in taken)
    if free != name:
        log.warning("The new result has a %s of its own, so yours is now %s/%s.", name, folder, free)
    return free
