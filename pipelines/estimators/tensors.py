"""FlexiFaCT and CP as regressors, which predict a cell's value from its ids."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import check_consistent_length, check_scalar
from sklearn.utils.validation import check_is_fitted

from matrixops.errors import Refusal
from matrixops.ingest import Reading, id_batches, mode_names, rows
from matrixops.ingest.readers import is_frame, source_of
from matrixops.scoring.cells import score_job
from matrixops.storage.blocks import Block
from matrixops.storage.stores import Store
from pipelines.estimators.base import Estimator, check_unmasked
from pipelines.models.options import Option
from pipelines.results.fitted import Fitted
from pipelines.serving.cells import CELLS, Cells, cell_reading
from pipelines.serving.lists import Ranking
from pipelines.serving.model import warn_of_fallbacks


class TensorEstimator(RegressorMixin, Estimator):
    further = {
        "columns": Option('for a frame of entries, the ids and then the value, such as "user,item,rating"'),
        "format": Option('"table" for a frame that is a dense matrix'),
    }

    def fit(self, X: Any, y: Any = None) -> Self:
        """With `y`, X holds a column of ids for each mode, and y the values.

        Without it, X is the data itself: a dense or sparse array, a frame of entries, or a file.
        """
        with self._in_python_terms():
            source, reading = self._input(X, y)
        self._fit(source, reading, getattr(source if y is None else np.asarray(y), "dtype", None))
        self._reading = reading
        return self

    def _input(self, X: Any, y: Any) -> tuple[Any, Reading]:
        reading = Reading(columns=self.columns or "", format=self.format or "")
        if y is not None:
            return _entries(X, y, reading)
        if not self._takes_gaps():
            check_unmasked("X", X)
        return source_of(X), reading

    def predict(self, X: Any, return_fallback: bool = False) -> Any:
        """The value of each cell in X, which holds a column of ids, or of positions, for each mode.

        An id that the fit never saw gets the mean over its mode, with a warning. `return_fallback` returns
        a mask of those cells as well, instead of warning.
        """
        check_is_fitted(self)
        fitted, modes = self._fitted, mode_names(self._fitted.matrix)
        with self._in_python_terms(), self._session() as runner:
            table, reading = _table(X, modes), cell_reading(self._reading, len(modes))
            if table.num_columns == len(modes) and not set(modes) <= set(table.column_names):
                reading = _by_position(reading)
            cells = Cells.read(runner.store, id_batches(table, reading, modes), fitted.mode_ids)
            sides = fitted.mode_matrices(runner)
            runner.run([score_job(sides, CELLS, cells.blocks, "scores", runner.memory)])
            blocks = range(cells.blocks)
            scores = np.concatenate([runner.store.read("scores", "scores", n)["values"] for n in blocks])
            unknown = np.concatenate([(cells.indices(runner.store, n) < 0).any(axis=0) for n in blocks])
        if return_fallback:
            return scores, unknown
        if unknown.any():
            warn_of_fallbacks(unknown.sum(), len(unknown))
        return scores

    def recommend(
        self, top: int = 10, at: Mapping[str, Any] | None = None, unseen: str = "ever"
    ) -> dict[str, np.ndarray]:
        """The columns that the Recommend command writes, for each row's best items that the fit did not see.

        For a tensor, `at` gives an id to each mode that is not ranked, such as {"month": "2024-03"}.
        """
        check_is_fitted(self)
        check_scalar(top, "top", Integral)
        fitted, places = self._fitted, [(str(name), str(id)) for name, id in (at or {}).items()]
        with self._in_python_terms(), self._session() as runner:
            self._restore_seen(runner.store)
            ranking = Ranking.of(fitted, int(top), places, unseen)
            best = rows.join(list(ranking.run(runner, [fitted.matrix])))
        users, items = fitted.mode_ids[0][best["rows"]], fitted.mode_ids[ranking.item_mode][best["items"]]
        return dict(zip(ranking.headings, (users, items, best["ranks"], best["scores"]), strict=True))

    def _restore_seen(self, store: Store) -> None:
        with store.publish(self._fitted.matrix.folder) as write:
            for index, block in enumerate(self._seen):
                write("X", index, block)

    def _keep(self, store: Store, fitted: Fitted) -> None:
        super()._keep(store, fitted)
        matrix = fitted.matrix
        self._seen = [_pattern(store.read(matrix.folder, "X", n)) for n in range(len(matrix.cuts[0]) - 1)]


def _pattern(block: Block) -> Block:
    """Which cells have entries, without their values."""
    block = rows.sparse(block, keep_zeros=False)
    return block | {"values": np.ones(len(block["values"]), bool)}


def _table(X: Any, named: list[str]) -> Any:
    """A frame's index is no mode, unless it is `named` as one."""
    import pyarrow as pa

    from matrixops.ingest.readers.columnar import as_table, index_names

    if is_frame(X):
        table = as_table(X)
        return table.drop_columns(
            [n for n in index_names(table.schema) if n not in named]
        ).replace_schema_metadata()
    check_unmasked("X", X)
    cells = X if isinstance(X, np.ndarray) else np.array(X, object)
    if cells.ndim != 2:
        raise Refusal(
            f"X needs a row for each cell and a column of ids for each mode, not shape {cells.shape}."
        )
    return pa.table(
        {f"mode{mode + 1}": pa.array(_of_one_type(column)) for mode, column in enumerate(cells.T)}
    )


def _of_one_type(ids: np.ndarray) -> Any:
    """One word makes text of all the ids of its mode, as in a file."""
    if not (ids.dtype.hasobject and any(isinstance(each, str) for each in ids)):
        return ids
    return [None if each is None or each != each else str(each) for each in ids]


def _by_position(reading: Reading) -> Reading:
    from matrixops.ingest.readers.columns import tokens

    places = (
        f"{n}:{kind}" if kind else str(n) for n, (_, kind) in enumerate(tokens(reading.columns)[:-1], 1)
    )
    return replace(reading, columns=",".join([*places, "1.0"]))


def _entries(X: Any, y: Any, reading: Reading) -> tuple[Any, Reading]:
    """One table of ids and values. `columns` then chooses among the ids only."""
    import pyarrow as pa

    check_consistent_length(X, y)
    check_unmasked("y", y)
    table = _table(X, [part.partition(":")[0].strip() for part in reading.columns.split(",")])
    chosen = reading.columns or ",".join(str(n + 1) for n in range(table.num_columns))
    table = table.append_column("(y)", pa.array(np.asarray(y).reshape(len(table))))
    return table, Reading(columns=f"{chosen},{table.num_columns}")
