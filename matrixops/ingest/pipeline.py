"""From an input to a published matrix: parse, index, sort, block."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from matrixops.budget import Budget
from matrixops.errors import DamagedBlock, Refusal
from matrixops.ingest.finishing import cuts_for, describe, finish_job
from matrixops.ingest.folders import INGESTED, Ingested, is_ingested, worth_dense
from matrixops.ingest.indexing import Indexer, Indexing, Known, read_indexing
from matrixops.ingest.legends import headings_of, read_legend
from matrixops.ingest.options import Needs, Reading
from matrixops.ingest.parsing import parse
from matrixops.ingest.preview import with_value
from matrixops.ingest.readers import open_source
from matrixops.ingest.sorting import ValuePolicy, sort_job
from matrixops.ingest.source import OpenedInput, check_shape, log, make_room_to_index, shown
from matrixops.ingest.weighting import Weighting, weighting_of
from matrixops.job import Runner
from matrixops.matrix import Details, Layout, Matrix
from matrixops.storage import blocks
from matrixops.storage.paths import files_at
from matrixops.storage.scratch import ScratchStore
from matrixops.storage.stores import Store, Write

MEANINGS = ("columns", "format", "index", "variable")  # the options that say more than how a file is spelt
LARGEST = 1e150  # so that a sum of squares stays finite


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
        _remove(store, f"{folder}/blocks")  # an earlier attempt may have had another layout
        if weighting:
            reading = replace(reading, weighting=weighting.name)
        try:
            reading = with_value(source, reading) if needs.pairs else reading
            opened = open_source(source, reading, base=base).within(Budget(runner.memory).job)
            matrix = Ingestion(opened, reading, needs, layout, folder, known or {}, weighting).run(runner)
            confirm()
        except Refusal:
            store.remove(folder)  # the next attempt will have other data or other options
            raise
        matrix.save(store, f"{folder}/matrix")
        log.info(_account(opened.name, matrix))
    _remove(store, *(f"{folder}/work{step}" for step in ("", "/parsed", "/index", "/sorted")))
    return Matrix.open(store, f"{folder}/matrix")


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


@dataclass
class Ingestion:
    source: OpenedInput
    reading: Reading
    needs: Needs
    layout: Layout
    folder: str
    known: Known
    weighting: Weighting | None

    def run(self, runner: Runner) -> Matrix:
        self._check_request(runner)
        for note in self.source.notes:
            log.info(note)
        if not (self.source.parts and is_ingested(self.source.name)):
            return self._checked(self._convert(runner))
        try:
            return self._checked(self._reuse(runner, Ingested.open(self.source.name)))
        except DamagedBlock as damage:
            if f"{self.source.name}/{INGESTED}/" not in damage.path:
                raise
            raise Refusal(f"{damage} Make {self.source.name} again.") from None

    @property
    def transpose(self) -> bool:
        return self.reading.transpose or self.source.samples_in_columns

    @property
    def policy(self) -> ValuePolicy:
        weighting = self.reading.weighting
        highest = LARGEST if weighting else min(float(np.finfo(self.layout.dtype).max), LARGEST)
        lowest = 0 if self.needs.nonnegative or weighting == "lognorm" else -highest
        return ValuePolicy(
            "zero" if weighting else self.needs.absent, self.source.complete, weighting, lowest, highest
        )

    def _check_request(self, runner: Runner) -> None:
        source, model = self.source, self.needs.model or "This model"
        check_shape(source.name, source.shape)
        if (modes := len(source.shape)) > 2:
            if not self.needs.tensors:
                raise Refusal(
                    f"{source.name} has {modes} modes, and {model} takes a matrix. Use CP or FlexiFaCT."
                )
            if self.transpose or self.reading.weighting:
                raise Refusal(
                    f"--transpose and --weighting are for matrices, and {source.name} has {modes} modes."
                )
        if self.reading.weighting and self.needs.absent == "missing":
            raise Refusal(
                f"--weighting counts absent cells as zeros, but to {model} they are missing. Leave it out."
            )
        if self.known and max(self.known) >= modes:
            raise Refusal(
                f"{source.name} has {modes} modes, and at least {max(self.known) + 1} are expected."
            )
        shape = [size or 0 for size in source.shape][:: -1 if self.transpose != source.turned else 1]
        if all(shape):
            make_room_to_index(runner.store, runner.memory, source.name, shape)
        self.layout.check(shape, source.entries)

    def _reuse(self, runner: Runner, ingested: Ingested) -> Matrix:
        reading, policy, earlier = self.reading, self.policy, weighting_of(ingested.store, ingested.matrix)
        if earlier and (reading.weighting or reading.transpose):
            raise Refusal(
                f"{self.source.name} is already weighted by {earlier.name}, so it cannot be weighted or "
                "transposed again. Give the original data instead."
            )
        changed = reading.transpose or reading.weighting or reading.row_names or reading.column_names
        if changed or self.known or not ingested.meets(self.needs, policy.lowest, policy.highest):
            matrix = self._convert(runner)
        else:
            matrix = ingested.adopt(runner, self.layout, self.folder)
        matrix.details["read_as"] = ingested.matrix.details.get("read_as", {})
        if earlier and not self.known:
            earlier.save(runner.store, self.folder)
            matrix.details["weighting"] = earlier.name
        return matrix

    @contextmanager
    def _worker(self, runner: Runner) -> Iterator[Runner]:
        """Data that fits goes through the same jobs in memory, with no files between them."""
        room = Budget(runner.memory).resident
        remote = self.source.parts and files_at(self.source.name).reaches_cluster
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
                    indexing = indexer.index(write, f"{self.folder}/ids", self.transpose, self.known)
                    write("plan", 0, blocks.from_json(asdict(indexing)))
            indexing = read_indexing(store, index)
            worker.run([sort_job(indexing, self.policy, parsed, index, ordered, worker.memory)])
            _remove(store, parsed)
            return self._block(worker, indexing, ordered)

    def _block(self, runner: Runner, indexing: Indexing, ordered: str) -> Matrix:
        store, policy, shape = runner.store, self.policy, tuple(indexing.shape)
        uses, duplicates, depths = self._tally(store, indexing, ordered)
        dense = policy.complete and len(shape) == 2 and policy.absent != "missing"
        dense = dense and (policy.absent == "undecided" or worth_dense(int(uses[0].sum()), shape))
        if self.weighting:
            self.weighting.save(store, self.folder)
        elif policy.weighting == "tfidf":
            Weighting.tfidf(shape[0], uses[1]).save(store, self.folder)
        elif policy.weighting:
            Weighting.lognorm(depths).save(store, self.folder)
        weighting = (policy.weighting, f"{self.folder}/weights") if policy.weighting else None
        empty = [len(mode) - int(np.count_nonzero(mode)) for mode in uses]
        (cuts, largest), folder = cuts_for(self.layout, shape, uses[0], dense), f"{self.folder}/blocks"
        del uses, depths  # the job needs their room
        runner.run(
            [finish_job(ordered, indexing.buckets, cuts, largest, dense, self.layout, folder, weighting)]
        )
        modes = self.source.modes or [""] * len(shape)
        details: Details = {
            "modes": modes[::-1] if self.transpose else modes,
            "axes": indexing.axes,
            "transposed": self.transpose,
            "weighting": policy.weighting,
            "complete": dense or (policy.complete and policy.absent == "undecided"),
            "duplicates": duplicates,
            "repeats": policy.absent != "zero" and duplicates > 0,
            "empty": empty,
            "dropped": indexing.dropped,
            "shared": indexing.shared,
            "read_as": {name: getattr(self.reading, name) for name in MEANINGS}
            | {"base": indexing.base if self.source.base is None else None},
        }
        return describe(store, folder, cuts, self.layout.dtype, dense, details)

    def _tally(
        self, store: Store, indexing: Indexing, ordered: str
    ) -> tuple[list[np.ndarray], int, np.ndarray]:
        """The entries at each index of each mode, the duplicates, and for lognorm the rows' sums."""
        uses, duplicates, depths = [np.zeros(size, np.int64) for size in indexing.shape], 0, [np.empty(0)]
        for bucket, start in enumerate(indexing.buckets[:-1]):
            tally = store.read(ordered, "tally", bucket)
            if "fault" in tally:
                cell = tally["fault"].tolist()
                raise self._fault(store, indexing, [start + cell[0], *cell[1:]], float(tally["value"][0]))
            uses[0][start : indexing.buckets[bucket + 1]] = tally["counts"]
            for mode in range(1, len(uses)):
                uses[mode][tally[f"used-{mode}"]] += tally[f"uses-{mode}"]
            duplicates += int(tally["duplicates"][0])
            depths.append(tally.get("depths", depths[0]))
        return uses, duplicates, np.concatenate(depths)

    def _fault(self, store: Store, indexing: Indexing, cell: list[int], value: float) -> Refusal:
        places, counted = [], ""
        for mode, index in enumerate(cell):
            ids = read_legend(store, f"{self.folder}/ids", mode, indexing.axes[mode]).ids
            places.append(str(index + indexing.base if ids is None else ids[index]))
            counted = f", counting from {indexing.base}" if ids is None else counted
        modes = headings_of(self.source.modes or [""] * len(cell))
        places = places[::-1] if self.transpose else places  # as the file has them
        where = ", ".join(map(" ".join, zip(modes, places, strict=True)))
        if math.isnan(value):
            remedy = "Fill it in or leave it out" + (
                "; FlexiFaCT takes gaps." if self.source.complete else "."
            )
        elif math.isinf(value):
            remedy = "It is infinite: correct it or leave it out."
        elif value < 0 == self.policy.lowest:
            model = (self.needs.model or "This model") if self.needs.nonnegative else "--weighting lognorm"
            remedy = f"{model} takes no negative values; ConvexNMF, FlexiFaCT and CP do."
        else:
            remedy = f"That is too large for {self.layout.dtype}. Scale the data down."
        shown = "NaN" if math.isnan(value) else f"{value:g}"
        return Refusal(f"{self.source.name} holds {shown} at {where}{counted}. {remedy}")

    def _checked(self, matrix: Matrix) -> Matrix:
        if not math.isfinite(matrix.squares):
            raise Refusal(f"The values of {self.source.name} are too small to weight. Scale the data up.")
        if matrix.squares == 0 and "drop" not in (unknown for _, unknown in self.known.values()):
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
    if details["weighting"]:
        facts.append(f"weighted by {details['weighting']}")
    return f"Read {name}: {', '.join(facts)}."
