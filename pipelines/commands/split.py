"""Split: an input's entries as two Parquet folders, one to train on and one to test on."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import luigi

from matrixops.arrow import to_arrow
from matrixops.errors import Refusal, flag
from matrixops.ingest import Needs, Reading, fingerprint, ingest, mode_names
from matrixops.ingest.legends import headings_of
from matrixops.ingest.options import LIMITS, PATTERNS
from matrixops.ingest.preview import with_value
from matrixops.ingest.splitting import Batch, by_chance, by_time, with_time
from matrixops.matrix import Layout
from matrixops.runs.checkpoints import BLOCKS
from matrixops.runs.folder import DATA, RunFolder
from matrixops.runs.identity import Identity, Input
from matrixops.storage.paths import files_at
from matrixops.store import FileStore
from pipelines.commands.base import GoalTask
from pipelines.commands.ingest import USUAL_RANK
from pipelines.commands.reading import ReadingOptions
from pipelines.models.options import check_range
from pipelines.results.export.replacing import durable
from tasks.engines.session import Session
from tasks.parameters import Parts, Real, Text, Whole
from tasks.targets import target

PARTS = ("train", "test")
FILE = "part-00000.parquet"


class Split(ReadingOptions, GoalTask):
    """Divide the entries of --data between OUT/train and OUT/test, which serve as any --data."""

    data = Parts(description="a file, folder or pattern, local or hdfs://...; may be repeated")
    by = Text("random", description="random (default), user for a share of each row, or time for the newest")
    test = Real(0.2, description="the share of the entries to test on; default 0.2")
    time = Text(description="for --by time, the column of times; default: one named timestamp, time or date")
    seed = Whole(0, description="default 0")
    weighting = keep_columns = None  # a fit learns its own, from the training entries

    def output(self) -> luigi.Target:
        return target(self.place)

    def workspace(self) -> RunFolder:
        return RunFolder(self.place, further=PARTS)

    def identity(self) -> Identity:
        if self.by not in ("random", "user", "time"):
            raise Refusal(f"--by is random, user or time, not {self.by}.")
        if self.test is None or not 0 < self.test < 1:
            raise Refusal(f"--test is a share between 0 and 1, such as 0.2, not {self.test}.")
        if self.time and self.by != "time":
            raise Refusal("--time names the column for --by time. Add that, or leave it out.")
        check_range("seed", self.seed, 0, 2**63 - 1)
        path, reading = self.path_of("data"), self.reading()
        filters = [flag(name) for name in (*LIMITS, *PATTERNS, "keep_columns") if getattr(reading, name)]
        if filters and self.by == "time":
            raise Refusal(f"--by time takes every line, so it has no {filters[0]}. Give that to the fit.")
        settings = reading.settings | {name: getattr(self, name) for name in ("by", "test", "time", "seed")}
        source = Input.of(path, partial(fingerprint, path, reading))
        return Identity("Split", settings, {"data": source}, Reading().settings)

    def reading(self) -> Reading:
        return replace(super().reading(), weighting="none")

    def is_done(self, store: FileStore) -> bool:
        return all(store.has(f"{part}/{FILE}") for part in PARTS) and not store.has(BLOCKS)

    def work(self, runner: Session, identity: Identity, memory: int) -> None:
        path, store = self.path_of("data"), FileStore(self.place)
        reading, turn = self.reading(), slice(None)
        if self.by == "time":
            opened = with_time(path, with_value(path, reading) if reading.columns else reading, self.time)
            modes, batches = opened.modes[:-1], by_time(opened, self.test)
            turn = slice(None, None, -1 if reading.transpose else 1)
        else:
            needs = Needs("Split", absent="undecided", tensors=True, pairs=True)
            matrix = ingest(runner, path, reading, needs, Layout(memory, USUAL_RANK, "float64"), DATA)
            modes = mode_names(matrix)
            batches = by_chance(runner.store, matrix, self.test, self.seed, self.by == "user")
        with store.staging() as staged:
            _write(staged, _headings(modes[turn], reading), (b._replace(ids=b.ids[turn]) for b in batches))
            identity.confirm("data")
            for part in PARTS:
                store.commit(f"{staged}/{part}", part)
        store.sync(*PARTS)
        store.remove(BLOCKS)

    def announcement(self) -> str:
        return f"Fit to --data {self.place}/train, and Evaluate on --data {self.place}/test"


def _headings(modes: list[str], reading: Reading) -> list[str]:
    """The input's own where they can be, so that the same --columns reads the parts."""
    from matrixops.ingest.readers.columns import is_name

    value = reading.columns.split(",")[-1].strip() if reading.columns.count(",") >= len(modes) else ""
    names = [*headings_of(modes), value if value and is_name(value) else "value"]
    return [name if name not in names[:n] else f"{name}_{n + 1}" for n, name in enumerate(names)]


def _write(folder: str, headings: list[str], batches: Iterable[Batch]) -> None:
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    from matrixops.ingest.readers.columnar import COLUMNS

    metadata = {COLUMNS: ",".join(str(n + 1) for n in range(len(headings)))}
    writers: dict[str, ParquetWriter] = {}
    with ExitStack() as stack:
        for ids, values, is_test in batches:
            table = pa.Table.from_arrays([*ids, to_arrow(values)], headings, metadata=metadata)
            for part, chosen in zip(PARTS, (~is_test, is_test), strict=True):
                if chosen.any() and part not in writers:
                    files_at(folder).mkdir(f"{folder}/{part}")
                    file = stack.enter_context(durable(f"{folder}/{part}/{FILE}"))
                    writers[part] = stack.enter_context(ParquetWriter(file, table.schema))
                if chosen.any():
                    writers[part].write_table(table.take(to_arrow(chosen.nonzero()[0])))
    if empty := [part for part in PARTS if part not in writers]:
        raise Refusal(f"No entry is left to {empty[0]} on. Give more data, or another --test or --by.")
