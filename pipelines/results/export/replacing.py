"""Puts a new result folder in the place of the old one, and keeps what the user added or edited."""

import json
import logging
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, count
from typing import BinaryIO

import xxhash

from matrixops.runs.folder import RESULT
from matrixops.storage.paths import files_at
from matrixops.store import FileStore
from pipelines.results.reading import SUMMARY, checksum_of, read_summary
from pipelines.summary import Summary

log = logging.getLogger("factorflow")

# The result that is on its way in or out. Not in the staging area, since a resume clears that unseen.
ASIDE = ".other-result"


@contextmanager
def durable(path: str) -> Iterator[BinaryIO]:
    """A new file, which survives a power cut once the context has ended."""
    with files_at(path).create(path) as file:
        yield file
    files_at(path).sync(path)


def is_whole(store: FileStore, summary: Summary) -> bool:
    """Whether the result has all its files, and no replacement was cut short."""
    return not (store.has(ASIDE) or summary["files"].keys() - store.names(RESULT))


def replace_result(store: FileStore, staged: str) -> None:
    """Whichever step a kill interrupts, the next call finds the user's files and brings them back."""
    files, result, aside = files_at(staged), store.path(RESULT), store.path(ASIDE)
    files.sync(staged)
    if store.has(RESULT):
        _clear_aside(store)
        files.rename(staged, aside)
        if not files.exchange(aside, result):
            files.rename(aside, staged)
            files.rename(result, aside)
    if not store.has(RESULT):
        files.rename(staged, result)
    files.sync(store.root)
    _clear_aside(store)


def replace_file(store: FileStore, name: str, content: bytes, summary: Summary) -> None:
    """One file of the result, and the summary that lists it. After a kill, both are written again."""
    files, result, old = files_at(store.root), store.path(RESULT), read_summary(store) or {}
    changed = {name: xxhash.xxh3_64_hexdigest(content), SUMMARY: _summary_checksum(summary)}
    listing = json.dumps(summary | {"files": summary["files"] | changed}, indent=1).encode()
    with store.staging() as staged:
        for each, new in (name, content), (SUMMARY, listing):
            with durable(f"{staged}/{each}") as file:
                file.write(new)
            if _is_ours(path := f"{result}/{each}", old):
                files.remove(path)
            else:
                files.rename(path, f"{result}/{_free_name(result, each)}")
            files.rename(f"{staged}/{each}", path)
    files.sync(result)


def _clear_aside(store: FileStore) -> None:
    if not store.has(ASIDE):
        return
    files, result, aside = files_at(store.root), store.path(RESULT), store.path(ASIDE)
    summary = read_summary(store, ASIDE) or read_summary(store) or {}
    if theirs := [n for n in files.names(aside) if not _is_ours(f"{aside}/{n}", summary)]:
        for name in theirs:
            files.rename(f"{aside}/{name}", f"{result}/{_free_name(result, name)}")
        files.sync(result)
    store.remove(ASIDE)


def with_inventory(folder: str, summary: Summary) -> Summary:
    """The checksums by which the next export tells our files from those that the user has added or edited."""
    known = {f"{name}.npy": checksum for name, checksum in summary.get("checksums", {}).items()}
    files = {
        name: known.get(name) or checksum_of(f"{folder}/{name}") for name in files_at(folder).names(folder)
    }
    return summary | {"files": {**files, SUMMARY: _summary_checksum(summary)}}


def _summary_checksum(summary: Summary) -> str:
    """It cannot cover the list that holds it."""
    return xxhash.xxh3_64_hexdigest(json.dumps(summary | {"files": {}}).encode())


def _is_ours(path: str, summary: Summary) -> bool:
    """Edition 1 kept few checksums. A file that has none may have been edited, so it counts as the user's."""
    name = posixpath.basename(path)
    if name not in summary.get("files", ()) or files_at(path).status(path).is_folder:
        return False
    if name == SUMMARY:
        return summary["files"][name] in (None, _summary_checksum(summary))
    return checksum_of(path) in (summary["files"][name], summary.get("checksums", {}).get(name[:-4]))


def _free_name(folder: str, name: str) -> str:
    (stem, suffix), taken = posixpath.splitext(name), files_at(folder).names(folder)
    free = next(new for new in chain([name], (f"{stem}.{n}{suffix}" for n in count(1))) if new not in taken)
    if free != name:
        log.warning(
            "The new result has a %s of its own, so the earlier one is now %s/%s.", name, folder, free
        )
    return free
