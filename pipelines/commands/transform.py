"""Transform: the loadings of new rows."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from matrixops.arrow import to_arrow
from matrixops.errors import Refusal
from matrixops.ingest.legends import legend_of
from matrixops.matrix import Matrix
from matrixops.storage.stores import Store, Stored
from pipelines.commands.serving import TableTask
from pipelines.results.fitted import Fitted
from pipelines.results.labels import clusters
from pipelines.serving.newcomers import Stacked
from pipelines.serving.output import Output, Table
from pipelines.serving.reading import new_rows
from tasks.engines.session import Session

BATCH_VALUES = 2**18


class Transform(TableTask):
    """Fold the rows of --data into --model, which stays as it is. Or the new ids of --coupled."""

    @property
    def needs_data(self) -> bool:  # type: ignore[override]
        return not self.coupled

    def table(self, runner: Session, fitted: Fitted, output: Output) -> Table:
        if self.coupled and not self.data:
            return _newcomers(fitted, output)
        store = runner.store
        new = new_rows(fitted, runner, self.data_path, self.reading())
        loadings = fitted.fold(runner, new)

        rank, is_clustered = fitted.model.rank, bool(fitted.model.memberships)
        keys = _keys(store, new, output)
        offsets = next(loadings.pieces(store)).shape[1] - rank
        headings = [*keys, *(f"component_{k}" for k in range(rank)), *["bias"] * offsets]
        return [*headings, *["cluster"] * is_clustered], _batches(store, loadings, keys, fitted)


def _newcomers(fitted: Fitted, output: Output) -> Table:
    names = [name for name in fitted.summary["main_factors"] if isinstance(fitted.factors[name], Stacked)]
    if len(names) != 1:
        raise Refusal(f"Transform writes the new ids of one mode, and --coupled has those of {len(names)}.")
    rows = fitted.factors[names[0]].new
    columns = [output.texts(fitted.ids[names[0]][-len(rows) :]), *map(to_arrow, np.ascontiguousarray(rows.T))]
    return ["id", *(f"component_{k}" for k in range(rows.shape[1]))], [columns]


def _keys(store: Store, new: Matrix, output: Output) -> dict[str, Any]:
    legend = legend_of(store, new, 0)
    keys = {"id": np.arange(new.shape[0]) if legend.ids is None else legend.ids, "name": legend.names}
    return {heading: output.texts(column) for heading, column in keys.items() if column is not None}


def _batches(store: Store, loadings: Stored, keys: dict[str, Any], fitted: Fitted) -> Iterator[list[Any]]:
    first = 0
    for piece in loadings.pieces(store):
        for rows in np.array_split(piece, min(piece.size // BATCH_VALUES + 1, len(piece))):
            labels = [clusters(rows, fitted.summary)] if fitted.model.memberships else []
            values = chain(np.ascontiguousarray(rows.T), labels)
            yield [*(column.slice(first, len(rows)) for column in keys.values()), *map(to_arrow, values)]
            first += len(rows)
