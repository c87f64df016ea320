"""What can be asked of a run folder: a whole fit with its result, or a given step of one."""

import logging
import posixpath
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from matrixops.errors import DamagedBlock, Failure, Refusal
from matrixops.ingest import Reading, fingerprint
from matrixops.phases import Limits
from matrixops.runs.checkpoints import Checkpoints, checkpoint
from matrixops.runs.folder import RunFolder
from matrixops.runs.identity import Identity, Input, Record, edition_of
from matrixops.storage.paths import files_at
from matrixops.store import FileStore
from pipelines.fitting.loop import Fitting, Progress
from pipelines.fitting.solver import Setup
from pipelines.fitting.starts import check_given, given_input
from pipelines.models.base import Model
from pipelines.models.options import check_range, each_of
from pipelines.results.export import export, is_whole, show_labels
from pipelines.results.labels import Labelled, labels_input
from pipelines.results.loading import open_result
from pipelines.results.reading import has_ids, read_summary, verify_result
from pipelines.summary import Summary, answers, shortcoming
from tasks.engines.session import Session

log = logging.getLogger("factorflow")

PREPARERS = ("Ingest", "Split", "SelectRank")  # whose folders hold data for other tasks


def identity_of(model: Model, source: Any, reading: Reading, record: Record | None) -> Identity:
    """Files count by their contents, not their paths. `record` is that of the run to continue, if any."""
    inputs = {"data": Input.of(source, partial(fingerprint, source, reading))}
    if model.is_given:
        inputs["init"] = given_input(model)
    for name, (further, how) in model.further_inputs(reading).items():
        inputs[name] = Input.of(further, partial(fingerprint, further, how))
    settings = {name: _given(value) if name in inputs else value for name, value in vars(model).items()}
    settings |= reading.settings
    implied = Reading().settings
    if record and record["settings"].get("task", record["task"]) == model.name:
        implied |= vars(model.of({"rank": model.rank} | record["settings"], edition_of(record)))
    return Identity(model.name, settings, inputs, implied)


def _given(sources: Any) -> str | list[str]:
    return "given" if (count := len(each_of(sources))) == 1 else ["given"] * count


@dataclass(frozen=True)
class _FitGoal:
    out: str
    model: Model
    source: Any
    reading: Reading
    fused: bool = True
    watch: Callable[[int], AbstractContextManager[Progress]] = lambda steps: nullcontext(lambda *_: None)

    def workspace(self) -> RunFolder:
        return RunFolder(self.out)

    def identity(self) -> Identity:
        if not (record := self.workspace().record()):
            check_given(self.model)
        return identity_of(self.model, self.source, self.reading, record)

    def _fitting(self, session: Session, identity: Identity, memory: int, tol: float) -> Fitting:
        setup = Setup(self.source, self.reading, Limits(memory, self.fused), tol, identity.confirm)
        assert isinstance(session.store, FileStore)
        return Fitting(session, self.model, setup, Checkpoints(session.store))


@dataclass(frozen=True, kw_only=True)
class UpToStep(_FitGoal):
    """The checkpoint of one step, and no result."""

    step: Callable[[], int]  # FlexiFaCT's subepochs can be counted only once its data is read

    def is_done(self, store: FileStore) -> bool:
        if not store.has(checkpoint(self.step())):
            return False
        return store.files.checks or has_ids(store, Checkpoints(store).verify(self.step()).modes)

    def work(self, session: Session, identity: Identity, memory: int) -> None:
        with self._fitting(session, identity, memory, 0) as fit, self.watch(fit.solver.steps) as progress:
            fit.advance(self.step(), progress)


@dataclass(frozen=True, kw_only=True)
class WholeFit(_FitGoal):
    iterations: int
    tol: float
    labels: str | None = None
    label_columns: str = ""

    def __post_init__(self) -> None:
        check_stopping(self.iterations, self.tol)
        if self.labels and not self._label_facts["fingerprint"]:
            raise Refusal(f"--labels {self.labels} does not exist.")

    @cached_property
    def _label_facts(self) -> dict[str, Any]:
        assert self.labels
        return {"fingerprint": labels_input(self.labels).fingerprint, "columns": self.label_columns}

    def is_done(self, store: FileStore) -> bool:
        if not (summary := self._whole_result(store)):
            return False
        return not self.labels or self._label_facts.items() <= summary.get("labels", {}).items()

    def _whole_result(self, store: FileStore) -> Summary | None:
        summary = read_summary(store)
        if not (summary and answers(summary, self.iterations, self.tol) and is_whole(store, summary)):
            return None
        return summary if not _damage(store, summary) and has_ids(store, summary["modes"]) else None

    def work(self, session: Session, identity: Identity, memory: int) -> None:
        store = session.store
        assert isinstance(store, FileStore)
        if not (self.labels and self._whole_result(store)):
            self._fit(session, identity, memory)
        if self.labels:
            fitted = replace(open_result(self.out), origin=self.model)
            reading = Reading(columns=self.label_columns, encoding=self.reading.encoding)
            show_labels(store, fitted, Labelled.read(fitted, self.labels, reading), self._label_facts)

    def _fit(self, session: Session, identity: Identity, memory: int) -> None:
        with self._fitting(session, identity, memory, self.tol) as fit:
            checkpoints = fit.checkpoints
            assert checkpoints
            if (earlier := read_summary(checkpoints.store)) and (
                damage := _damage(checkpoints.store, earlier)
            ):
                log.warning("%s Exporting it again.", damage)
            with self.watch(fit.solver.steps) as progress:
                state = fit.advance(self.iterations * fit.solver.steps, progress)
            finished, summary = fit.finish(state)
            summary |= {"newest_checkpoint": checkpoints.steps()[-1], "iteration_limit": self.iterations}
            if isinstance(self.source, str) and (origin := _origin(self.source)) != self.source:
                summary["origin"] = origin
            export(checkpoints.store, fit.work.store, finished, summary, self.model)
            checkpoints.prune(state.step + 1)  # the step that showed convergence leaves a stage too
        if shortcoming(summary):
            log.warning(shortcoming(summary))


def _origin(path: str) -> str:
    """The file behind a folder that Ingest, Split or SelectRank made, by which a reader knows the data."""
    above = posixpath.dirname(path)
    for folder in path, above, posixpath.dirname(above):
        with suppress(Failure, OSError, KeyError):
            record = RunFolder(folder).record()
            if record and record["task"] in PREPARERS and files_at(path).status(path).is_folder:
                return _origin(record["sources"]["data"]["path"])
    return path


def check_stopping(iterations: int, tol: float) -> None:
    check_range("iterations", iterations, 1)
    check_range("tol", tol, 0)


def _damage(store: FileStore, summary: Summary) -> DamagedBlock | None:
    try:
        verify_result(store, summary)
    except DamagedBlock as damage:
        return damage
    return None
