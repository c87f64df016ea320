"""Predict: the model's value at each cell that a file lists."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from matrixops.arrow import to_arrow
from matrixops.errors import Refusal
from matrixops.ingest import Reading, id_batches, locate, mode_names
from matrixops.ingest.legends import headings_of
from matrixops.ingest.readers import open_source
from matrixops.runs.checkpoints import BLOCKS
from matrixops.scoring.cells import score_job
from pipelines.commands.serving import TableTask
from pipelines.results.fitted import Fitted
from pipelines.serving.cells import CELLS, Cells, cell_reading
from pipelines.serving.output import Output, Table
from pipelines.serving.reading import reading_for
from tasks.engines.session import Session

log = logging.getLogger("factorflow")

SCORES = f"{BLOCKS}/scores"


class Predict(TableTask):
    """Write the ids on each line of --data, in order, with --model's prediction."""

    def table(self, runner: Session, fitted: Fitted, output: Output) -> Table:
        modes, matrices = mode_names(fitted.matrix), fitted.mode_matrices(runner)
        if self.format == "table":
            raise Refusal("Predict takes a list of cells, one a line, so it has no --format table.")
        reading = reading_for(fitted, self.data_path, self.reading())
        if reading.format == "table" and not self.columns and _is_table(self.data_path, reading, fitted):
            raise Refusal(
                f"{self.data_path} looks like the fit's table, but Predict takes a row's and a column's id "
                "on each line. If it does list those, choose them: --columns 1,2"
            )
        reading = cell_reading(reading, len(modes))
        sought = [""] * len(modes) if self.columns else modes
        cells = Cells.read(
            runner.store, id_batches(self.data_path, reading, sought, fitted.base), fitted.mode_ids
        )
        turn = slice(None, None, -1 if reading.transpose else 1)  # as the file has them
        headings = headings_of(modes[turn])
        if cells.fallbacks:
            counts = (f"{name}: {n:,}" for name, n in zip(headings, cells.unknown[turn], strict=True) if n)
            log.warning(
                f"{cells.fallbacks:,} of {cells.lines:,} lines have an id that the fit never saw "
                f"({', '.join(counts)}). They get the mean over that mode, and a mark under fallback."
            )
        runner.run([score_job(matrices, CELLS, cells.blocks, SCORES, runner.memory)])
        names = [
            f"{h}_name"
            for h, each in zip(headings, fitted.display_names[turn], strict=True)
            if each is not None
        ]
        return [*headings, "prediction", "fallback", *names], _batches(cells, headings, turn, fitted, output)


def _is_table(data: str, reading: Reading, fitted: Fitted) -> bool:
    """Whether it has the columns of the fit's table: by name, or as many, and too many for a list."""
    header = reading.header or fitted.read_as.get("header", "")
    try:
        table = open_source(data, replace(reading, header=header))
    except Refusal:
        return False
    known = fitted.mode_ids[0 if reading.transpose else 1]
    names = table.axes[1].ids if 1 in table.axes else None
    if names is not None and known.dtype.hasobject:
        return bool((locate(known, names) >= 0).sum() > 1)
    return table.shape[1] == len(known) > 3


def _batches(
    cells: Cells, headings: list[str], turn: slice, fitted: Fitted, output: Output
) -> Iterator[list[Any]]:
    import pyarrow as pa

    def column(ids: Any, is_text: bool) -> Any:
        return output.texts(np.array(list(map(str, ids)), object) if is_text else np.asarray(ids, np.int64))

    texts = [
        ids.dtype.hasobject or words > 0 for ids, words in zip(fitted.mode_ids, cells.words, strict=True)
    ][turn]
    known = list(map(column, fitted.mode_ids[turn], texts))
    names = {m: output.texts(each) for m, each in enumerate(fitted.display_names[turn]) if each is not None}
    bits = 1 << np.arange(len(headings))
    marks = ["|".join(compress(headings, mask & bits)) for mask in range(2 ** len(headings))]
    fallbacks = output.texts(np.array(marks, object))
    for block in range(cells.blocks):
        indices, ids = cells.indices(output.store, block)[turn], []
        unknown = map(column, cells.unknown_ids(output.store, block)[turn], texts)
        for index, old, new in zip(indices, known, unknown, strict=True):
            both = pa.concat_arrays([old, new]) if len(new) else old
            ids.append(both.take(to_arrow(np.where(index < 0, len(old) - 1 - index, index))))
        scores = output.store.read(SCORES, "scores", block)["values"]
        shown = (each.take(to_arrow(np.ma.masked_less(indices[mode], 0))) for mode, each in names.items())
        yield [*ids, to_arrow(scores), fallbacks.take(to_arrow(bits @ (indices < 0))), *shown]
