"""Last step: cut the sorted rows into the blocks that a layout asks for, weight them, and sum them up."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator

import numpy as np

from matrixops.ingest import rows
from matrixops.ingest.weighting import Weighting
from matrixops.job import Context, Job, reference
from matrixops.matrix import Details, Layout, Matrix
from matrixops.storage.blocks import Block
from matrixops.storage.paths import files_at
from matrixops.storage.stores import Store
from matrixops.store import FileStore

Cuts = tuple[tuple[int, ...], ...]


def cuts_for(layout: Layout, shape: tuple[int, ...], counts: np.ndarray, dense: bool) -> tuple[Cuts, int]:
    """The cuts, and the entries of the largest block."""
    indptr = np.zeros(shape[0] + 1, np.int64)
    indptr[1:] = shape[1] if dense else counts
    cuts = layout.cuts(shape, np.cumsum(indptr, out=indptr))
    return cuts, int(np.diff(indptr[list(cuts[0])]).max())


def kept_cuts(layout: Layout, whole: Cuts, columns: int, entries: int) -> Cuts:
    """For some of the columns. The rows stay cut as they are, so that one factor suits both matrices."""
    height = whole[0][-1]
    return whole[0], whole[0] if columns == height else layout.even_cuts(columns, entries)


def finish_job(
    sorted_in: str,
    buckets: list[int],
    cuts: Cuts,
    largest: int,
    dense: bool,
    layout: Layout,
    folder: str,
    weighting: tuple[str, str] | None = None,
    root: str = "",
) -> Job:
    """Writes `X` blocks and a `summary`.

    The `largest` block has so many entries. `weighting` is its name and the folder of its `weights`.
    A `root` is that of another store to read from.
    """
    arguments = {"buckets": buckets, "cuts": cuts[0], "columns": cuts[1][-1], "dense": dense, "root": root}
    arguments |= {"dtype": layout.dtype, "weighting": weighting and weighting[0]}
    return Job(
        "Block",
        "the sorted rows",
        folder,
        reference(finish),
        len(cuts[0]) - 1,
        reference(summarize),
        keys=1,
        inputs={"X": sorted_in} | ({"weights": weighting[1]} if weighting else {}),
        arguments=arguments,
        peak=largest * (12 + (0 if dense else 8 * len(cuts)) + (20 if weighting else 0)),
        on_driver=bool(root) and not files_at(root).reaches_cluster,
    )


def finish(context: Context, index: int) -> Iterator[tuple[int, Block]]:
    given = context.arguments
    store = context.shared("store", lambda: FileStore(given["root"])) if given["root"] else context.store
    buckets, (start, stop) = given["buckets"], given["cuts"][index : index + 2]
    parts = [
        rows.cut(store.read(context.job.inputs["X"], "X", n), max(start - buckets[n], 0), stop - buckets[n])
        for n in range(bisect_right(buckets, start) - 1, bisect_left(buckets, stop))
    ]
    if given["weighting"] is not None:
        learnt = context.shared("weights", lambda: context.read("weights"))
        parts = list(map(Weighting(given["weighting"], learnt["weights"], learnt.get("kept")).apply, parts))
    dtype = given["dtype"]
    block = (
        rows.stack_dense(parts, dtype, given["columns"])
        if given["dense"]
        else rows.stack_sparse(parts, dtype)
    )
    context.write("X", index, block)
    yield 0, measure(block)


def measure(block: Block) -> Block:
    """A block's share of the summary."""
    values = block["values"].ravel()
    counts = np.full(rows.height(block), block["values"].shape[-1]) if rows.is_dense(block) else None
    total, stored = values.sum(dtype=np.float64), len(values)
    if np.isnan(total):  # the gaps of a table, kept until a model says what they mean
        values = values[~np.isnan(values)]
        total = values.sum(dtype=np.float64)
    squares = np.einsum("i,i", values, values, dtype=np.float64)
    extremes = values.min(initial=np.inf), values.max(initial=-np.inf)
    return {
        "counts": np.diff(block["indptr"]) if counts is None else counts,
        "figures": np.array(
            [[total, squares, *extremes, np.count_nonzero(values == 0), stored - len(values)]]
        ),
    }


def summarize(context: Context, _: int, records: Iterator[Block]) -> None:
    context.write("summary", 0, rows.join(list(records)))


def describe(store: Store, folder: str, cuts: Cuts, dtype: str, dense: bool, details: Details) -> Matrix:
    summary = store.read(folder, "summary")
    total, squares, _, _, zeros, gaps = summary["figures"].sum(axis=0).tolist()
    entries = int(summary["counts"].sum())
    low, high = summary["figures"][:, 2].min(), summary["figures"][:, 3].max()
    low, high = (float(low), float(high)) if low <= high else (0.0, 0.0)
    shape = tuple(mode[-1] for mode in cuts)
    details = details | {"zeros": int(zeros), "gaps": int(gaps)}
    return Matrix(folder, shape, cuts, dtype, dense, entries, total, squares, low, high, details)
