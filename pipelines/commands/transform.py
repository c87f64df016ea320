"""Transform: the loadings of new rows."""

import logging
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from matrixops.arrow import to_arrow
from matrixops.errors import Refusal
from matrixops.ingest.legends import legend_of, locate
from matrixops.matrix import Matrix
from matrixops.storage.stores import Store, Stored
from pipelines.commands.serving import ServingTask, Table
from pipelines.results.export.tables import clusters
from pipelines.results.fitted import Fitted
from pipelines.serving.output import Output
from tasks.engines.session import Session

log = logging.getLogger("factorflow")

BATCH_VALUES = 2**18


class Transform(ServingTask):
    """Fold the rows of --data into --model, which stays as it is."""

    def table(self, runner: Session, fitted: Fitted, output: Output) -> Table:
        store = runner.store
        fitted.model.bases(
            fitted.solution
        )  # which refuses a model that cannot take rows, before any data is read
        known: Any = {mode: (ids, "drop") for mode, ids in enumerate(fitted.mode_ids) if mode}
        new = fitted.ingest(runner, self.data_path, self.reading_for(fitted), known, fitted.weighting)
        if fault := next(filter(None, (self.unshared(fitted, new, mode) for mode in known)), None):
            raise Refusal(fault)
        if self.transpose is None:
            _check_not_turned(legend_of(store, new, 0).ids, new.details["shared"][1], fitted)
        if empty := new.details["empty"][0]:
            log.warning(
                "%s of %s rows have no entry that the model knows.", f"{empty:,}", f"{new.shape[0]:,}"
            )
        loadings = fitted.fold(runner, new)

        rank, is_clustered = fitted.model.rank, bool(fitted.model.memberships)
        keys = _keys(store, new, output)
        offsets = next(loadings.pieces(store)).shape[1] - rank
        headings = [*keys, *(f"component_{k}" for k in range(rank)), *["bias"] * offsets]
        return [*headings, *["cluster"] * is_clustered], _batches(store, loadings, keys, is_clustered)


def _check_not_turned(rows: np.ndarray | None, shared: int, fitted: Fitted) -> None:
    """A short file that is the wrong way round can pass unshared() with one id that matches by chance."""
    if rows is None or not (rows.dtype.hasobject and len(fitted.mode_ids) == 2):
        return
    among_columns = (locate(fitted.mode_ids[1], rows) >= 0).sum()
    if (
        among_columns > max(shared, len(rows) / 2)
        and (locate(fitted.mode_ids[1], fitted.mode_ids[0]) < 0).mean() > 0.5
    ):
        raise Refusal(
            f"The rows of --data, such as {rows[0]}, are mostly the model's columns. "
            "Say which way to read it: --transpose true or --transpose false."
        )


def _keys(store: Store, new: Matrix, output: Output) -> dict[str, Any]:
    legend = legend_of(store, new, 0)
    keys = {"id": np.arange(new.shape[0]) if legend.ids is None else legend.ids, "name": legend.names}
    return {heading: output.texts(column) for heading, column in keys.items() if column is not None}


def _batches(store: Store, loadings: Stored, keys: dict[str, Any], is_clustered: bool) -> Iterator[list[Any]]:
    first = 0
    for piece in loadings.pieces(store):
        for rows in np.array_split(piece, min(piece.size // BATCH_VALUES + 1, len(piece))):
            values = chain(np.ascontiguousarray(rows.T), [clusters(rows)] if is_clustered else [])
            yield [*(column.slice(first, len(rows)) for column in keys.values()), *map(to_arrow, values)]
            first += len(rows)
