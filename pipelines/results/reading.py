"""Reads and checks the files of a result."""

import io
import json
import posixpath
from hashlib import file_digest

import numpy as np
import xxhash

from matrixops.errors import DamagedBlock, Refusal
from matrixops.ingest import ids, weighting_of
from matrixops.matrix import Matrix
from matrixops.runs.folder import RESULT, RunFolder
from matrixops.storage.blocks import check_version
from matrixops.storage.paths import files_at
from matrixops.store import FileStore
from pipelines.summary import Modes, Summary

SUMMARY = "summary.json"


def run_of(path: str) -> str:
    """A run's result folder stands for the run. As plain arrays, its factors would lose their ids."""
    parent, name = posixpath.split(path)
    return parent if name == RESULT and RunFolder(parent).record() else path


def has_ids(store: FileStore, modes: Modes) -> bool:
    """False while a repair has yet to read the input again. Damaged ids or weights raise DamagedBlock."""
    if not all(store.has(matrix) for matrix, _ in modes.values()):
        return False
    if not store.files.checks:
        for matrix, mode in modes.values():
            ids(store, opened := Matrix.open(store, matrix), mode)
            weighting_of(store, opened)
    return True


def read_summary(store: FileStore, folder: str = RESULT) -> Summary | None:
    path = store.path(f"{folder}/{SUMMARY}")
    try:
        summary = json.loads(bytes(files_at(path).read(path)))
        version = int(summary["factorflow"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):  # the fit then exports again
        return None
    check_version(path, version)
    return summary


def verify_result(store: FileStore, summary: Summary) -> None:
    if store.files.checks:
        return
    for name, checksum in summary["checksums"].items():
        path = store.path(f"{RESULT}/{name}.npy")
        if not store.files.exists(path) or checksum_of(path) != checksum:
            raise DamagedBlock(path)


def checksum_of(path: str) -> str:
    with files_at(path).open(path) as file:
        return file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[call-overload]


def read_array(path: str) -> np.ndarray:
    """A local file is mapped, so a factor may be larger than memory. Changes to it stay in this process."""
    try:
        if not files_at(path).maps:
            return np.load(io.BytesIO(files_at(path).read(path)))
        return np.asarray(np.load(path, mmap_mode="c"))
    except (ValueError, EOFError) as error:
        raise Refusal(f"{path} is not a NumPy array of numbers: {error}") from None
