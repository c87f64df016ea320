"""From an input to a published matrix: parse, index, sort, block."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from matrixops.budget import Budget
from matrixops.errors import DamagedBlock, Refusal
from matrixops.ingest.filtering import Sorted, filtered, mean_and_variance
from matrixops.ingest.finishing import Cuts, cuts_for, describe, finish_job, kept_cuts
from matrixops.ingest.folders import INGESTED, Ingested, worth_dense
from matrixops.ingest.indexing import Indexer, Indexing, read_indexing
from matrixops.ingest.legends import Legend, publish_legends, read_legend
from matrixops.ingest.matching import Known, KnownMode
from matrixops.ingest.options import LIMITS, PATTERNS, Needs, Reading
from matrixops.ingest.parsing import parse
from matrixops.ingest.preview import with_value
from matrixops.ingest.readers import open_source
from matrixops.ingest.request import Request
from matrixops.ingest.sorting import sort_job
from matrixops.ingest.source import OpenedInput, log, shown
from matrixops.ingest.weighting import (
    Weighting,
    common_depth,
    idf,
    is_logged,
    overdispersed,
    unit_variance,
    weighting_of,
)
from matrixops.job import Job, Runner
from matrixops.matrix import Details, Layout, Matrix
from matrixops.storage import blocks
from matrixops.storage.paths import anchor, files_at
from matrixops.storage.scratch import ScratchStore
from matrixops.storage.stores import Store, Write

STEPS = ("parsed", "index", "ids", "sorted", "counted", "chosen", "filtered", "shares", "values")


def ingest(
    runner: Runner,
    source: Any,
    reading: Reading,
    needs: Needs,
    layout: Layout,
    folder: str,
    known: Known | None = None,
    weighting: Weighting | None = None,
    base: int | None = None,
    confirm: Callable[[], None] = lambda: None,
) -> Matrix:
    """Block `source`, a path or data in memory, below `folder`. Done once `folder`/matrix exists.

    `known` maps a mode of the result to the ids that it must start with, and to what becomes of other ids:
    "extend" appends them, and "drop" drops their entries. `weighting`, from weighting_of(), is used instead
    of one learned from this data, and `base` where the format leaves open whether positions count from 0.
    `confirm` is called once the source is read, and refuses one that has changed meanwhile.
    """
    store = runner.store
    if not store.has(f"{folder}/matrix"):
        # An earlier attempt may have had another layout.
        _remove(store, f"{folder}/blocks", f"{folder}/whole/matrix", f"{folder}/whole/blocks")
        if weighting:
            reading = replace(reading, weighting=weighting.name)
        try:
            reading = with_value(source, reading) if needs.pairs else reading
            opened = open_source(source, reading, base=base).within(Budget(runner.memory).job)
            reading = _settled(opened, reading, needs, bool(known))
            known, weighting = _widened(opened, reading, known or {}, weighting)
            matrix = Ingestion(opened, reading, needs, layout, folder, known, weighting).run(runner)
            confirm()
        except Refusal:
            store.remove(folder)  # the next attempt will have other data or other options
            raise
        matrix.save(store, f"{folder}/matrix")
        log.info(_account(opened.name, matrix))
    _remove(store, f"{folder}/work", *(f"{folder}/work/{step}" for step in STEPS))
    return Matrix.open(store, f"{folder}/matrix")


def _settled(source: OpenedInput, reading: Reading, needs: Needs, is_known: bool) -> Reading:
    """Words in one document or in nearly all say nothing of topics, and raw counts favour long documents."""
    is_text = source.stop_words is not None and len(source.shape) == 2
    if is_text and source.modes[0 if reading.transpose else 1] == "word" and not is_known:
        reading = replace(reading, column_entries=reading.column_entries or "2:95%")
        reading = replace(reading, weighting=reading.weighting or "tfidf" * (needs.absent != "missing"))
    return replace(reading, weighting="") if reading.weighting == "none" else reading


def _widened(
    source: OpenedInput, reading: Reading, known: Known, weighting: Weighting | None
) -> tuple[Known, Weighting | None]:
    """New data is read with all the columns that --keep-columns chose from, as the fit's was."""
    if weighting is None or weighting.kept is None or 1 not in known:
        return known, weighting
    columns, among = KnownMode(*known[1]), weighting.among
    mode = 0 if reading.transpose or source.samples_in_columns else 1
    is_unnamed = source.kind != "labels" and mode not in source.axes
    if is_unnamed and source.shape[1 - mode if source.turned else mode] == len(columns.ids):
        return known, replace(weighting, kept=None)  # it has just the kept ones
    ids = np.arange(len(weighting.kept)) if among.ids is None else among.ids
    return {**known, 1: columns._replace(ids=ids, names=among.names)}, weighting


def _remove(store: Store, *folders: str) -> None:
    for folder in folders:
        if store.has(folder):
            store.remove(folder)


class Overlay(ScratchStore):
    """Holds the folders below `work` itself, and lets the others through to its parent."""

    def __init__(self, budget: int, parent: Store, work: str) -> None:
        super().__init__(budget, parent)
        self.below, self.work = parent, work

    def _owns(self, folder: str) -> bool:
        return folder.startswith(f"{self.work}/")

    def has(self, folder: str) -> bool:
        return self.holds(folder) if self._owns(folder) else self.below.has(folder)

    def publish(self, folder: str) -> AbstractContextManager[Write]:  # type: ignore[override]
        return super().publish(folder) if self._owns(folder) else self.below.publish(folder)

    def remove(self, folder: str) -> None:
        if self._owns(folder):
            super().remove(folder)
        else:
            self.below.remove(folder)


class Ingestion(Request):
    def run(self, runner: Runner) -> Matrix:
        self.check(runner)
        for note in self.source.notes:
            log.info(note)
        if not self.source.blocks:
            return self._checked(self._convert(runner))
        try:
            return self._checked(self._reuse(runner, Ingested.open(self.source.name)))
        except DamagedBlock as damage:
            if f"{self.source.name}/{INGESTED}/" not in damage.path:
                raise
            raise Refusal(f"{damage} Make {self.source.name} again.") from None

    def _reuse(self, runner: Runner, ingested: Ingested) -> Matrix:
        policy, earlier = self.policy, weighting_of(ingested.store, ingested.matrix)
        reshaped = self.given("weighting", "transpose", "keep_columns", *LIMITS, *PATTERNS)
        if earlier and earlier.name and reshaped:
            raise Refusal(
                f"{self.source.name} is already weighted by {earlier.name}, so it cannot take {reshaped}. "
                "Give the original data instead."
            )
        changed = reshaped or self.given("row_names", "column_names", "names")
        if earlier and earlier.kept is not None and changed:
            raise Refusal(f"{self.source.name} has only some of its columns. Give {changed} to Ingest.")
        if changed or self.known or not ingested.meets(self.needs, policy.lowest, policy.highest):
            matrix = self._convert(runner)
        else:
            matrix = ingested.adopt(runner, self.layout, self.folder)
        matrix.details["read_as"] = ingested.matrix.details.get("read_as", {})
        if earlier and not self.known:
            earlier.save(runner.store, self.folder)
            matrix.details["weighting"] = earlier.name
            matrix.details["chosen_from"] = ingested.matrix.details.get("chosen_from", 0)
        matrix.details["samples"] = ingested.matrix.details.get("samples", [])
        return matrix

    @contextmanager
    def _worker(self, runner: Runner) -> Iterator[Runner]:
        """Data that fits goes through the same jobs in memory, with no files between them."""
        room = Budget(runner.memory).resident
        remote = self.source.parts and files_at(anchor(self.source.name)).reaches_cluster
        if remote or self.source.entries * (8 + 4 * len(self.source.shape)) > room:
            yield runner
        else:
            with Overlay(room, runner.store, f"{self.folder}/work") as store:
                yield runner.within(store)

    def _convert(self, runner: Runner) -> Matrix:
        parsed, index, ordered = (f"{self.folder}/work/{step}" for step in ("parsed", "index", "sorted"))
        with self._worker(runner) as worker:
            store = worker.store
            if not store.has(index):
                indexer = Indexer(
                    store, self.source, parse(worker, self.source, parsed), parsed, worker.memory
                )
                with store.publish(index) as write:
                    indexing = indexer.index(write, self.ids_folder, self.reading, self.known)
                    write("plan", 0, blocks.from_json(asdict(indexing)))
            indexing = read_indexing(store, index)
            worker.run([sort_job(indexing, self.policy, parsed, index, ordered, worker.memory)])
            _remove(store, parsed)
            return self._block(worker, indexing, ordered)

    def _block(self, runner: Runner, indexing: Indexing, ordered: str) -> Matrix:
        store, policy, layout = runner.store, self.policy, self.layout
        data = Sorted(ordered, indexing.shape, indexing.buckets, indexing.heaviest, (None, None))
        uses, duplicates, depths = self._tally(store, indexing, data)
        if policy.weighting == "lognorm" and is_logged(store.read(ordered, "X", 0)):
            raise Refusal(
                f"{self.source.name} holds logarithms already, and --weighting lognorm takes counts. "
                "Give the counts, which --variable may name, or fit without --weighting."
            )
        if self.reading.has_limits:
            data = filtered(runner, data, self.reading, policy, f"{self.folder}/work")
            uses, _, depths = self._tally(store, indexing, data)
        shape, details = tuple(data.shape), self.details(indexing, duplicates)
        dense = policy.complete and len(shape) == 2 and policy.absent != "missing"
        dense = dense and (policy.absent == "undecided" or worth_dense(int(uses[0].sum()), shape))
        details["complete"] = dense or (policy.complete and policy.absent == "undecided")
        details["empty"] = [len(mode) - int(np.count_nonzero(mode)) for mode in uses]
        weighting = self.weighting or self._learn(runner, data, uses[1], depths)
        cuts, largest = cuts_for(layout, shape, uses[0], dense)
        job = partial(finish_job, data.folder, data.buckets, largest=largest, dense=dense, layout=layout)
        if self.ids_folder != f"{self.folder}/ids":
            axes = [
                read_legend(store, self.ids_folder, m, indexing.axes[m]).take(data.taken[m]) for m in (0, 1)
            ]
            details["positions"] = [0 if indexing.axes[mode] else indexing.shape[mode] for mode in (0, 1)]
            if weighting and weighting.kept is not None:
                if not self.weighting:
                    self._keep_whole(
                        runner, job(cuts, folder=f"{self.folder}/whole/blocks"), cuts, axes, details
                    )
                kept, weighting = np.flatnonzero(weighting.kept), replace(weighting, among=axes[1])
                axes[1], cuts = (
                    axes[1].take(kept),
                    kept_cuts(layout, cuts, len(kept), int(uses[1][kept].sum())),
                )
                details["chosen_from"], details["empty"][1] = shape[1], int((uses[1][kept] == 0).sum())
            details["axes"] = publish_legends(store, f"{self.folder}/ids", axes)
        del uses, depths  # the job needs their room
        folder = f"{self.folder}/blocks"
        if weighting:
            weighting.save(store, self.folder)
            job = partial(job, weighting=(weighting.name, f"{self.folder}/weights"))
        runner.run([job(cuts, folder=folder)])
        if self.chooses and not dense:
            details["empty"][0] = int((store.read(folder, "summary")["counts"] == 0).sum())
        return describe(store, folder, cuts, layout.dtype, dense, details)

    def _keep_whole(self, runner: Runner, job: Job, cuts: Cuts, axes: list[Legend], details: Details) -> None:
        """For a model that goes on to score the columns which it did not fit."""
        runner.run([job])
        details = details | {
            "axes": publish_legends(runner.store, f"{self.folder}/whole/ids", axes),
            "weighting": "",
        }
        whole = describe(runner.store, job.folder, cuts, self.layout.dtype, job.arguments["dense"], details)
        whole.save(runner.store, f"{self.folder}/whole/matrix")

    def _learn(self, runner: Runner, data: Sorted, uses: np.ndarray, depths: np.ndarray) -> Weighting | None:
        name, work, kept = self.reading.weighting, f"{self.folder}/work", None
        if count := self.reading.keep_columns:
            kept = overdispersed(*mean_and_variance(runner, data, work, shares=True), count)
            if not kept.any():
                raise Refusal(f"{self.source.name} holds nothing to factorize: its values are all zero.")
        if name == "lognorm":
            return Weighting(name, common_depth(depths), kept)
        if not name:
            return None if kept is None else Weighting(name, np.ones(1), kept)
        if name == "tfidf":
            weights = idf(data.shape[0], uses)
        else:
            weights = unit_variance(mean_and_variance(runner, data, work, shares=False)[1])
        return Weighting(name, weights if kept is None else weights[kept], kept)

    def _tally(
        self, store: Store, indexing: Indexing, data: Sorted
    ) -> tuple[list[np.ndarray], int, np.ndarray]:
        """The entries at each index of each mode, the duplicates, and for lognorm the rows' sums."""
        uses, duplicates, depths = [np.zeros(size, np.int64) for size in data.shape], 0, [np.empty(0)]
        for bucket, start in enumerate(data.buckets[:-1]):
            tally = store.read(data.folder, "tally", bucket)
            if "fault" in tally:
                cell = tally["fault"].tolist()
                raise self.fault(store, indexing, [start + cell[0], *cell[1:]], float(tally["value"][0]))
            uses[0][start : data.buckets[bucket + 1]] = tally["counts"]
            for mode in range(1, len(uses)):
                uses[mode][tally[f"used-{mode}"]] += tally[f"uses-{mode}"]
            duplicates += int(tally["duplicates"][0])
            depths.append(tally.get("depths", depths[0]))
        return uses, duplicates, np.concatenate(depths)

    def _checked(self, matrix: Matrix) -> Matrix:
        if not math.isfinite(matrix.squares):
            raise Refusal(f"The values of {self.source.name} are too small to weight. Scale the data up.")
        if matrix.squares == 0 and "drop" not in (mode[1] for mode in self.known.values()):
            raise Refusal(
                f"{self.source.name} holds nothing to factorize: it is empty, or its values are all zero "
                f"(or too small to square in {matrix.dtype})."
            )
        return matrix


def _account(name: str, matrix: Matrix) -> str:
    details = matrix.details
    facts = [shown(matrix.shape), f"{matrix.entries:,} entries"]
    facts.append(f"{details['duplicates']:,} duplicates" + (" kept" if details["repeats"] else " summed"))
    if "empty" in details:
        facts.append("{:,} empty rows, {:,} empty columns".format(*details["empty"]))
    if any(details["dropped"]):
        facts.append(f"{sum(details['dropped']):,} unknown ids dropped")
    if details["transposed"]:
        facts.append("transposed so that rows are samples")
    if details.get("chosen_from"):
        facts.append(f"the most overdispersed of {details['chosen_from']:,} columns")
    if details["weighting"]:
        facts.append(f"weighted by {details['weighting']}")
    return f"Read {name}: {', '.join(facts)}."
