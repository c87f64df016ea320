"""Between the sort and the blocks: measure the columns, and leave out the rows and columns outside limits."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from matrixops.errors import Refusal, flag
from matrixops.ingest import rows
from matrixops.ingest.options import LIMITS, Reading, bounds
from matrixops.ingest.sorting import ValuePolicy, entry_bytes, write_bucket
from matrixops.ingest.source import log
from matrixops.job import Context, Job, Runner, reference
from matrixops.storage import blocks
from matrixops.storage.blocks import Block


@dataclass(frozen=True)
class Sorted:
    """A folder with an `X` and a `tally` block for each bucket of rows."""

    folder: str
    shape: list[int]
    buckets: list[int]
    heaviest: int  # the entries of the largest bucket
    taken: tuple[np.ndarray | None, ...]  # for each mode, the indices that a filter has left

    def job(self, kind: str, label: str, folder: str, mapper: Any, **given: Any) -> Job:
        job = Job(kind, label, folder, reference(mapper), len(self.buckets) - 1, arguments=given)
        return replace(job, inputs={"X": self.folder}, peak=entry_bytes(self.shape) * self.heaviest)

    def sums(self, runner: Runner, label: str, folder: str, mapper: Any, **given: Any) -> np.ndarray:
        """What a mapper's by_column() gives, added up over the buckets."""
        job = self.job("Measure", label, folder, mapper, width=self.shape[1], **given)
        runner.run([replace(job, reducer=reference(add_up), keys=1, peak=job.peak + 32 * self.shape[1])])
        return runner.store.read(folder, "sums")["sums"]


def by_column(columns: np.ndarray, *weights: np.ndarray | None) -> Block:
    """Only of the columns in use, since a bucket may hold few of a great many."""
    used = np.flatnonzero(np.bincount(columns))
    return {"used": used, "sums": np.array([np.bincount(columns, each)[used] for each in weights], float)}


def add_up(context: Context, _: int, records: Iterator[Block]) -> None:
    total = None
    for record in records:
        total = np.zeros((len(record["sums"]), context.arguments["width"])) if total is None else total
        total[:, record["used"]] += record["sums"]
    context.write("sums", 0, {"sums": np.asarray(total)})


def moments(context: Context, bucket: int) -> Iterator[tuple[int, Block]]:
    """Sums and sums of squares: of the values, and with `shares`, of each value's share of its row."""
    block = context.read("X", bucket)
    values = block["values"].astype(np.float64)
    if context.arguments["shares"]:
        owners = rows.row_of_each(block)
        values /= np.bincount(owners, values)[owners]
    yield 0, by_column(block["indices"], values, values * values)


def mean_and_variance(runner: Runner, data: Sorted, work: str, shares: bool) -> tuple[np.ndarray, np.ndarray]:
    """Of each column. The variance is the sample's, and 0 where it is lost in rounding."""
    name, count = "shares" if shares else "values", data.shape[0]
    mean, squares = (
        data.sums(runner, f"each column's {name}", f"{work}/{name}", moments, shares=shares) / count
    )
    variance = squares - mean * mean
    return mean, np.where(variance > 1e-13 * squares, variance, 0) * count / max(count - 1, 1)


def filtered(runner: Runner, data: Sorted, reading: Reading, policy: ValuePolicy, work: str) -> Sorted:
    """The rows go first, and each column is judged on those that are left."""
    store, (height, width), buckets = runner.store, data.shape, range(len(data.buckets) - 1)
    limits = [bounds(reading, "row_entries", width), bounds(reading, "row_sum", 0)]
    counted, chosen, folder = (f"{work}/{step}" for step in ("counted", "chosen", "filtered"))
    entries, sums = data.sums(runner, "rows and columns", counted, count, limits=limits, absent=policy.absent)
    kept = [store.read(counted, "rows", bucket)["kept"] for bucket in buckets]
    cuts = np.cumsum([0, *map(np.count_nonzero, kept)]).tolist()
    columns = _within(entries, bounds(reading, "column_entries", cuts[-1]))
    columns &= _within(sums, bounds(reading, "column_sum", 0))
    shape = [cuts[-1], int(columns.sum())]
    given = " ".join(f"{flag(name)} {getattr(reading, name)}" for name in LIMITS if getattr(reading, name))
    if not all(shape):
        raise Refusal(f"{given} leaves no {'column' if shape[0] else 'row'}. Widen the limits.")
    log.info(f"{given} leaves {shape[0]:,} of {height:,} rows and {shape[1]:,} of {width:,} columns.")
    if not store.has(chosen):
        with store.publish(chosen) as write:
            write("columns", 0, {"kept": columns})
            write("plan", 0, blocks.from_json({"shape": shape, "policy": asdict(policy)}))
    job = data.job("Filter", "rows and columns", folder, thin)
    runner.run([replace(job, inputs=job.inputs | {"rows": counted, "columns": chosen})])
    taken = np.flatnonzero(np.concatenate(kept)), np.flatnonzero(columns)
    return Sorted(folder, shape, cuts, data.heaviest, taken)


def _within(figures: np.ndarray, limits: tuple[float | None, float | None]) -> np.ndarray:
    low, high = limits
    return (figures >= (-np.inf if low is None else low)) & (figures <= (np.inf if high is None else high))


def count(context: Context, bucket: int) -> Iterator[tuple[int, Block]]:
    block = context.read("X", bucket)
    (owners, columns), values = rows.unpack(block)
    is_entry = ~np.isnan(values) & ((values != 0) | (context.arguments["absent"] == "missing"))
    values = np.where(is_entry, values, 0)
    entries, sums = (np.bincount(owners, each, rows.height(block)) for each in (is_entry, values))
    kept = _within(entries, context.arguments["limits"][0]) & _within(sums, context.arguments["limits"][1])
    context.write("rows", bucket, {"kept": kept})
    yield 0, by_column(columns, is_entry & kept[owners], values * kept[owners])


def thin(context: Context, bucket: int) -> None:
    plan = blocks.to_json(context.store.read(context.job.inputs["columns"], "plan"))
    columns = context.shared("columns", lambda: context.read("columns")["kept"])
    block = rows.subset(context.read("X", bucket), columns, context.read("rows", bucket)["kept"])
    write_bucket(context, bucket, block, plan["shape"], ValuePolicy(**plan["policy"]), 0)
