"""Reads a run back."""

import io
import json
import os
import posixpath
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from matrixops.errors import DamagedBlock, Refusal
from matrixops.ingest import ids
from matrixops.matrix import Matrix
from matrixops.runs.checkpoints import Checkpoints
from matrixops.runs.folder import RESULT, RunFolder
from matrixops.storage.blocks import check_version
from matrixops.storage.paths import files_at, location, on_hdfs
from matrixops.storage.stores import Store
from matrixops.store import FileStore

SUMMARY = "summary.json"


@dataclass(frozen=True)
class Fitted:
    factors: dict[str, np.ndarray]
    ids: dict[str, np.ndarray]  # the user's id for each row of each factor
    history: list[float]  # the objective after each iteration
    summary: dict[str, Any]  # empty for a checkpoint


def run_of(path: str) -> str:
    """A run's result folder stands for the run. As plain arrays, its factors would lose their ids."""
    parent, name = posixpath.split(path)
    return parent if name == RESULT and RunFolder(parent).record() else path


def load(run: str | os.PathLike[str]) -> Fitted:
    """The result of a run, or the newest checkpoint of one that is unfinished; local or hdfs://."""
    folder = RunFolder(run_of(location(run)))
    if (record := folder.record()) is None:
        raise Refusal(f"{folder.path} is not a run folder: it has no run.json.")
    if record["task"] == "SelectRank":
        raise Refusal(f"{folder.path} compares ranks. The run of each is in {folder.path}/ranks.")
    while True:
        before = _progress(folder.store)
        try:
            fitted = _load(folder.store, *before)
            if read_summary(folder.store) == before[0]:  # otherwise the factors may be of two results
                return fitted
        except (DamagedBlock, FileNotFoundError):
            if _progress(folder.store) == before:  # otherwise a running fit moved on while we read
                raise


def _progress(store: FileStore) -> tuple[dict[str, Any] | None, int]:
    return read_summary(store), max(Checkpoints(store).steps(), default=-1)


def _load(store: FileStore, summary: dict[str, Any] | None, newest: int) -> Fitted:
    if summary and summary["newest_checkpoint"] >= newest:
        verify_result(store, summary)
        factors = {name: read_array(store.path(f"{RESULT}/{name}.npy")) for name in summary["checksums"]}
        modes, history = summary["modes"], summary["history"]
    elif newest >= 0:
        state, summary = Checkpoints(store).read(newest)[0], {}
        factors = {name: stored.array(store) for name, stored in state.factors.items()}
        modes, history = state.modes, list(state.history)
    else:
        raise Refusal(f"{store.root} has no factors yet. Run its fit again to continue it.")
    labels = read_ids(store, modes)
    numbered = {name: np.arange(len(factor)) for name, factor in factors.items() if name not in labels}
    return Fitted(factors, labels | numbered, history, summary)


def read_ids(store: Store, modes: dict[str, Any]) -> dict[str, np.ndarray]:
    return {name: ids(store, Matrix.open(store, matrix), mode) for name, (matrix, mode) in modes.items()}


def has_ids(store: FileStore, modes: dict[str, Any]) -> bool:
    """False while a repair has yet to read the input again. Damaged ids raise DamagedBlock."""
    if not all(store.has(matrix) for matrix, _ in modes.values()):
        return False
    if not on_hdfs(store.root):
        read_ids(store, modes)
    return True


def read_summary(store: FileStore) -> dict[str, Any] | None:
    path = store.path(f"{RESULT}/{SUMMARY}")
    try:
        summary = json.loads(bytes(files_at(path).read(path)))
        version = int(summary["factorflow"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):  # the fit then exports again
        return None
    check_version(path, version)
    return summary


def answers(summary: dict[str, Any], iterations: int, tol: float) -> bool:
    """Whether a fit with this limit and tolerance would end at that result."""
    stopped = summary["converged"] and summary["tol"] <= tol and summary["iterations"] < iterations
    return stopped or summary["iterations"] == iterations


def verify_result(store: FileStore, summary: dict[str, Any]) -> None:
    if on_hdfs(store.root):  # HDFS checks its own checksums as it reads
        return
    for name, checksum in summary["checksums"].items():
        path = store.path(f"{RESULT}/{name}.npy")
        if not os.path.exists(path) or xxhash.xxh3_64_hexdigest(files_at(path).read(path)) != checksum:
            raise DamagedBlock(path)


def read_array(path: str) -> np.ndarray:
    """A local file is mapped, so a factor may be larger than memory. Changes to it stay in this process."""
    try:
        if on_hdfs(path):
            return np.load(io.BytesIO(files_at(path).read(path)))
        return np.asarray(np.load(path, mmap_mode="c"))
    except (ValueError, EOFError) as error:
        raise Refusal(f"{path} is not a NumPy array of numbers: {error}") from None
