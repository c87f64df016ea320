"""Transform: the loadings of new rows."""

import logging
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from matrixops.arrow import to_arrow
from matrixops.errors import Refusal
from matrixops.ingest.axes import axis_of, locate
from matrixops.matrix import Matrix
from matrixops.runs.checkpoints import BLOCKS
from matrixops.storage.stores import Store, Stored
from pipelines.export.tables import clusters
from pipelines.serving.output import Output
from pipelines.serving.task import ServingTask, Table
from pipelines.serving.trained import Run
from tasks.jobs import TaskSession

log = logging.getLogger("factorflow")

BATCH_VALUES = 2**18


class Transform(ServingTask):
    """Fold the rows of --data into --model, which stays as it is."""

    def table(self, runner: TaskSession, run: Run, output: Output) -> Table:
        trained, store = run.trained, runner.store
        trained.form.bases()  # which refuses a model that cannot take rows, before any data is read
        known: Any = {mode: (ids, "drop") for mode, ids in enumerate(run.ids) if mode}
        new = trained.ingest(runner, self.data, self.reading_for(run), known, run.weighting)
        self.check_shared(run, new, known)
        if self.transpose is None:
            _check_not_turned(axis_of(store, new, 0).ids, new.details["shared"][1], run)
        if empty := new.details["empty"][0]:
            log.warning(
                "%s of %s rows have no entry that the model knows.", f"{empty:,}", f"{new.shape[0]:,}"
            )
        loadings = trained.fold(runner, new, f"{BLOCKS}/folded")

        rank, is_clustered = trained.model.rank, bool(trained.model.memberships)
        keys = _keys(store, new, output)
        offsets = next(loadings.pieces(store)).shape[1] - rank
        headings = [*keys, *(f"component_{k}" for k in range(rank)), *["bias"] * offsets]
        return [*headings, *["cluster"] * is_clustered], _batches(store, loadings, keys, is_clustered)


def _check_not_turned(rows: np.ndarray | None, shared: int, run: Run) -> None:
    """A short file that is the wrong way round can pass check_shared() with one id that matches by chance."""
    if rows is None or not (rows.dtype.hasobject and len(run.ids) == 2):
        return
    among_columns = (locate(run.ids[1], rows) >= 0).sum()
    if among_columns > max(shared, len(rows) / 2) and (locate(run.ids[1], run.ids[0]) < 0).mean() > 0.5:
        raise Refusal(
            f"The rows of --data, such as {rows[0]}, are mostly the model's columns. "
            "Say which way to read it: --transpose true or --transpose false."
        )


def _keys(store: Store, new: Matrix, output: Output) -> dict[str, Any]:
    axis = axis_of(store, new, 0)
    keys = {"id": np.arange(new.shape[0]) if axis.ids is None else axis.ids, "name": axis.names}
    return {heading: output.texts(column) for heading, column in keys.items() if column is not None}


def _batches(store: Store, loadings: Stored, keys: dict[str, Any], is_clustered: bool) -> Iterator[list[Any]]:
    first = 0
    for piece in loadings.pieces(store):
        for rows in np.array_split(piece, min(piece.size // BATCH_VALUES + 1, len(piece))):
            values = chain(np.ascontiguousarray(rows.T), [clusters(rows)] if is_clustered else [])
            yield [*(column.slice(first, len(rows)) for column in keys.values()), *map(to_arrow, values)]
            first += len(rows)
