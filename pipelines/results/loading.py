"""From a run folder to a fitted model."""

import json
import os
from dataclasses import replace

import xxhash

from matrixops.budget import Budget
from matrixops.errors import DamagedBlock, Refusal
from matrixops.ingest.legends import stored_id_bytes
from matrixops.matrix import Matrix
from matrixops.runs.checkpoints import Checkpoints
from matrixops.runs.folder import RESULT, RunFolder
from matrixops.runs.identity import Record
from matrixops.storage.npy import NpyFile
from matrixops.storage.paths import files_at, location
from matrixops.store import FileStore
from pipelines.results.fitted import Fitted
from pipelines.results.reading import read_array, read_summary, run_of, verify_result
from pipelines.summary import Summary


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
            fitted = _load(folder.store, record, *before)
            if read_summary(folder.store) == before[0]:  # otherwise the factors may be of two results
                return fitted
        except (DamagedBlock, FileNotFoundError):
            if _progress(folder.store) == before:  # otherwise a running fit moved on while we read
                raise


def _progress(store: FileStore) -> tuple[Summary | None, int]:
    return read_summary(store), max(Checkpoints(store).steps(), default=-1)


def _load(store: FileStore, record: Record, summary: Summary | None, newest: int) -> Fitted:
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
    return Fitted.of(store, record, factors, modes, history, summary)


def open_result(path: str, budget: Budget | None = None) -> Fitted:
    """A finished fit, for serving. Its factors stay in their files, and its data's folder is absolute."""
    store, record, summary = _result(path)
    try:
        if budget:
            matrices = [Matrix.open(store, at) for at in {at for at, _ in summary["modes"].values()}]
            need = sum(stored_id_bytes(store, matrix) for matrix in matrices)
            budget.require(need * 3 // 2, f"Holding the ids of {path}")  # and a table to look them up in
        verify_result(store, summary)
        files = {name: NpyFile(store.path(f"{RESULT}/{name}.npy")) for name in summary["checksums"]}
        fitted = Fitted.of(store, record, files, summary["modes"], summary["history"], summary)
    except DamagedBlock as damage:
        raise Refusal(f"{damage} Run the fit's command again, which repairs it.") from None
    return replace(fitted, matrix=replace(fitted.matrix, folder=store.path(fitted.matrix.folder)))


def result_fingerprint(path: str) -> str:
    _, record, summary = _result(path)
    sources = {name: source["fingerprint"] for name, source in record["sources"].items()}
    facts = [record["task"], record["settings"], sources, summary["checksums"]]
    return xxhash.xxh3_128_hexdigest(json.dumps(facts).encode())


def _result(path: str) -> tuple[FileStore, Record, Summary]:
    folder = RunFolder(run_of(path))
    if not files_at(path).status(path).is_folder or (record := folder.record()) is None:
        raise Refusal(f"--model {folder.path} is not a run folder. Give the --out of a fit.")
    if (summary := read_summary(folder.store)) is None or "checksums" not in summary:
        raise Refusal(f"--model {folder.path} has no result. Run a whole fit, such as NMF, there to its end.")
    return folder.store, record, summary
