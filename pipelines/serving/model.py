"""A loaded model that answers questions in this process, with the code of the serving tasks."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from matrixops.budget import Budget, parse_size
from matrixops.errors import Refusal
from matrixops.expressions import Expr
from matrixops.ingest import Reading, ids, rows
from matrixops.ingest.readers import source_of
from matrixops.kernels.rows import CACHED_BATCH_BYTES, Tile
from matrixops.scoring.cells import mean_row, score
from matrixops.scoring.ranking import best_of, parts, scores_of
from matrixops.storage.paths import location
from matrixops.storage.scratch import ScratchStore
from matrixops.storage.stores import Store
from matrixops.store import FileStore
from pipelines.models.base import Solution
from pipelines.models.options import check_range, each_of
from pipelines.results import loading
from pipelines.results.fitted import Fitted
from pipelines.results.reading import run_of
from pipelines.serving import frames
from pipelines.serving.lists import Ranking, directions, mode_named
from pipelines.serving.newcomers import with_newcomers
from pipelines.serving.reading import new_rows
from tasks.engines.local import DEFAULT_MEMORY, LocalEngine
from tasks.engines.session import Session

Array = np.ndarray
History = Iterable[Any] | Mapping[Any, float]  # items, or the count or the rating of each

OPTIONS = {name: name for name in ("top", "at", "unseen", "mode", "data", "coupled", *vars(Reading()))}


class UnknownIdWarning(UserWarning):
    """Some predictions are fallbacks."""


class Item(NamedTuple):
    id: int | str
    score: float
    name: str  # the display name, or else the id


@dataclass(frozen=True)
class Served(Fitted):
    """What a method needs is prepared by its first call. Threads may share a model."""

    store: Store = field(repr=False)  # has the fit's data, which says what each row has seen
    _kept: dict[Any, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def over(cls, fitted: Fitted, store: Store) -> "Served":
        return cls(**{each.name: getattr(fitted, each.name) for each in fields(Fitted)}, store=store)

    @property
    def solution(self) -> Solution:
        if not self.summary:
            raise Refusal(
                "This run has only a checkpoint, which answers no questions. Run its fit to the end."
            )
        return super().solution

    def recommend(
        self, user: Any = None, top: int = 10, *, history: History | None = None, exclude: Iterable[Any] = (),
        candidates: Iterable[Any] | None = None, at: Mapping[str, Any] | None = None, unseen: str = "ever",
    ) -> list[Item]:  # fmt: skip
        """The best items that a user of the fit has not seen, or those for a user with this `history`.

        Items in `exclude` are left out, and so are any that are not among the `candidates`.
        """
        with _in_python_terms():
            ranking = Ranking.of(self, top, [(str(name), str(id)) for name, id in (at or {}).items()], unseen)
            if (user is None) == (history is None):
                raise Refusal("Give either a user of the fit, or the history of a new one.")
            if history is None:
                place = self._place(0, user, " For a new one, give history=[...].")
                row, items = (
                    self._matrices[0][place] * ranking.weights(self._row),
                    self._matrices[ranking.item_mode],
                )
                seen = self._seen(place, ranking)
            else:
                row, items, seen = self._newcomer(history)
        return self._best(ranking.item_mode, scores_of(row, items), ranking.top, seen, exclude, candidates)

    def similar(
        self, item: Any, top: int = 10, *, exclude: Iterable[Any] = (),
        candidates: Iterable[Any] | None = None, mode: int | str = 2,
    ) -> list[Item]:  # fmt: skip
        """The nearest items by cosine. `mode`, a name or a number from 1, chooses other ids than items."""
        with _in_python_terms():
            check_range("top", top, 1)
            place = self._place(which := mode_named(self, str(mode)), item)
        if ("directions", which) not in self._kept:
            (self._kept["directions", which],) = self._arrays([directions(self, which)])
        vectors = self._kept["directions", which]
        found = self._best(
            which, scores_of(vectors[place], vectors), top, np.array([place]), exclude, candidates
        )
        return [each for each in found if each.score]

    def predict(self, *cell: Any) -> Any:
        """The value of a cell, given an id for each mode. Given a sequence for any mode, an array of them.

        An id that the fit never saw gets the mean over its mode, with a warning.
        """
        if len(cell) != len(self.mode_ids):
            raise Refusal(
                f"predict() takes an id, or a sequence of ids, for each of {', '.join(self.headings)}."
            )
        given = [[each] if np.isscalar(each) else each for each in cell]
        places = np.array(np.broadcast_arrays(*map(self._places, range(len(cell)), given)))
        if unknown := int(np.count_nonzero(places.min(axis=0) < 0)):
            warn_of_fallbacks(unknown, places.shape[1])
        values = score(places, *self._scoring, CACHED_BATCH_BYTES) if places.size else np.empty(0)
        return values.item() if all(map(np.isscalar, cell)) else values

    def transform(self, data: Any, return_ids: bool = False, **reading: Any) -> Any:
        """The loadings of new rows, which are an array, a data frame or a file. A dict is one row.

        A model of raw text takes a list of texts, too.

        The further options say how to read them, as the task's do. `return_ids` gives (ids, loadings).
        """
        if isinstance(data, Mapping):
            return self.transform(self._as_row(data), transpose=False)[0]
        if self.read_as.get("stop_words") is not None and isinstance(data, list):
            import pyarrow as pa

            data, reading = pa.table({"text": data}), {"columns": "text:words", "transpose": False}
        options: Any = {"transpose": None, **reading}  # None leaves it to the fit
        with _in_python_terms(), _session() as runner:
            new = new_rows(self, runner, source_of(data), Reading(**options))
            loadings = self.fold(runner, new).array(runner.store)
            return (ids(runner.store, new, 0), loadings) if return_ids else loadings

    def fold_in(self, coupled: Any) -> "Served":
        """This model with the new ids of some side data, which is like the fit's. Several go in a list."""
        sources = [None if each is None else source_of(each) for each in each_of(coupled)]
        with _in_python_terms(), _session() as runner:
            return self.over(with_newcomers(self, runner, sources), self.store)

    def frame(self, factor: str) -> Any:
        """A pandas frame with the ids as its index, and with any names and samples before the components."""
        return frames.frame_of(self, factor)

    def annotate(self, adata: Any, key: str = "nmf", sample: str | None = None) -> None:
        """Put the loadings, labels and programs into an AnnData, matched by id.

        For a fit of several samples, `sample` is the column of `adata.obs` that names them, or one's name.
        """
        if len(self.mode_ids) > 2:
            raise Refusal("annotate() is for a model of cells by genes, and this is of a tensor.")
        frames.annotate(self, self._basis, adata, key, sample)

    def _best(
        self, mode: int, scores: Array, top: int, seen: Array, exclude: Iterable[Any], candidates: Any
    ) -> list[Item]:
        barred = self._places(mode, exclude)
        scores[seen] = scores[barred[barred >= 0]] = -np.inf
        if candidates is not None:
            is_other = np.ones(len(scores) + 1, bool)  # the last place is that of unknown ids
            is_other[self._places(mode, candidates)] = False
            scores[is_other[:-1]] = -np.inf
        best = best_of(scores, top)
        found, names = self.mode_ids[mode][best].tolist(), self.display_names[mode]
        return list(
            map(Item, found, scores[best].tolist(), map(str, found if names is None else names[best]))
        )

    def _places(self, mode: int, labels: Iterable[Any]) -> Array:
        """-1 for an unknown id. 7 and "7" are the same id, as they are in a file."""
        if mode not in self._kept:
            self._kept[mode] = {str(label): n for n, label in enumerate(self.mode_ids[mode].tolist())}
        index = self._kept[mode]
        return np.array([index.get(str(each), -1) for each in _listed(labels)], np.int32)

    def _place(self, mode: int, label: Any, remedy: str = "") -> int:
        if (place := int(self._places(mode, [label])[0])) < 0:
            raise Refusal(f"The fit has no {self.headings[mode]} {label!r}.{remedy}")
        return place

    def _row(self, mode: int, place: int) -> Array:
        return self._matrices[mode][place]

    def _seen(self, place: int, ranking: Ranking) -> Array:
        for _, part in parts(self.store, self.matrix.folder, self.matrix.cuts[0], place, place + 1):
            cells = dict(enumerate(rows.further_indices(part), 1))
            masks = [cells[mode] == index for mode, index in ranking.only_at]
            return cells[ranking.item_mode][np.all(masks, axis=0) if masks else slice(None)]
        return np.empty(0, np.int32)  # only side data has this row

    def _as_row(self, history: History) -> Any:
        from scipy.sparse import csr_array

        if len(self.mode_ids) > 2:
            raise Refusal("A history is for a model of a matrix. For a tensor, give transform() the entries.")
        if not isinstance(history, Mapping) and self.model.named_needs.absent == "missing":
            raise Refusal("This model is of ratings, so a history needs them too: {item: rating, ...}.")
        places = self._places(1, items := _listed(history))
        values = np.array([history[item] if isinstance(history, Mapping) else 1 for item in items], float)
        if not (known := places >= 0).any():
            raise Refusal(f"The fit has no {self.headings[1]} of this history, so it has nothing to go by.")
        return csr_array((values[known], places[known], [0, known.sum()]), (1, len(self.mode_ids[1])))

    def _newcomer(self, history: History) -> tuple[Array, Array, Array]:
        """Its row, the matrix that scores it, and its items."""
        entries = self._as_row(history)
        loadings, basis = self.transform(entries, transpose=False)[0], self._basis
        row = np.ones(basis.shape[1], basis.dtype)  # which adds any offsets of the items
        row[: len(loadings)] = loadings
        row[self.model.rank : len(loadings)] += self.summary.get("mean", 0)
        return row, basis, entries.indices

    @cached_property
    def _basis(self) -> Array:
        return self._arrays(self.model.bases(self.solution))[0]

    @cached_property
    def _matrices(self) -> list[Array]:
        return self._arrays(self.model.mode_matrices(self.solution))

    @cached_property
    def _scoring(self) -> tuple[list[Any], list[Array]]:
        tiles = [[Tile(0, len(matrix), matrix)] for matrix in self._matrices]
        return tiles, list(map(mean_row, tiles))

    def _arrays(self, matrices: list[Expr]) -> list[Array]:
        with _session() as runner:
            found = self.stored_factors(runner, matrices, "arrays")
            return [each.stored.array(runner.store) for each in found]


def load(run: str | os.PathLike[str]) -> Served:
    """The result of a run, or the newest checkpoint of one that is unfinished; local or hdfs://."""
    return Served.over(loading.load(run), FileStore(run_of(location(run))))


def warn_of_fallbacks(unknown: int, cells: int) -> None:
    message = f"{unknown:,} of {cells:,} cells have an id that the fit never saw."
    warnings.warn(f"{message} They get the mean over that mode.", UnknownIdWarning, stacklevel=3)


def _listed(labels: Any) -> list[Any]:
    return [labels] if np.isscalar(labels) else list(labels)


@contextmanager
def _session() -> Iterator[Session]:
    engine = LocalEngine.within(None, parse_size(DEFAULT_MEMORY))
    with ScratchStore(Budget(engine.memory).held_input) as store, engine.session(store) as session:
        yield session


@contextmanager
def _in_python_terms() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise Refusal(refusal.for_python(OPTIONS)) from None
