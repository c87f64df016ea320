"""A fitted model: its factors and ids, and the work that every use of it shares."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np

from matrixops.errors import Refusal
from matrixops.expressions import Axis, Expr, data, stored
from matrixops.graph import walk
from matrixops.ingest import Needs, Reading, ids, ingest, mode_names, weighting_of
from matrixops.ingest.legends import headings_of, legend_of
from matrixops.ingest.matching import Known
from matrixops.ingest.weighting import Weighting
from matrixops.job import Runner
from matrixops.matrix import Layout, Matrix
from matrixops.phases import Limits
from matrixops.planner import plan
from matrixops.runs.checkpoints import BLOCKS
from matrixops.runs.folder import DATA
from matrixops.runs.identity import Record, edition_of
from matrixops.storage.stores import Store, Stored
from matrixops.tiling import StoredFactor
from pipelines.models.base import Model, Solution, model_name
from pipelines.models.options import options_of
from pipelines.results.coverage import as_part, coverage
from pipelines.summary import Modes, Summary

FACTORS = f"{BLOCKS}/factors"
NEW = f"{BLOCKS}/new"
MEASURED = f"{BLOCKS}/measured"


@dataclass(frozen=True)
class Fitted:
    """Plain data and arrays. Its methods work in a runner's store, and repeat nothing that is there."""

    factors: dict[str, Any]  # arrays, or files that slice like them
    ids: dict[str, np.ndarray]  # the user's id for each row of each factor
    history: list[float]  # the objective after each iteration
    summary: Summary  # empty for a checkpoint

    origin: Model | Record = field(repr=False)  # from a record, the model is made only once it is needed
    matrix: Matrix = field(repr=False)  # describes the data that it was fitted to
    weighting: Weighting | None = field(repr=False)
    mode_ids: list[np.ndarray] = field(repr=False)  # by mode of that data; side data may have added some
    cuts: dict[str, tuple[int, ...]] = field(repr=False)  # of each factor that has a row for each id
    display_names: list[np.ndarray | None] = field(repr=False)  # like `mode_ids`, where the data has any

    @classmethod
    def of(
        cls,
        store: Store,
        origin: Model | Record,
        factors: dict[str, Any],
        modes: Modes,
        history: list[float],
        summary: Summary,
    ) -> Self:
        """`store` holds the run's data, and is not needed afterwards."""
        places = {name: (at, mode) for name, (at, mode) in modes.items()}
        matrix = Matrix.open(store, f"{DATA}/matrix")
        of_data = [places[name] for name in summary.get("main_factors", ())]
        of_data = of_data or [(f"{DATA}/matrix", mode) for mode in range(len(matrix.shape))]
        labels = {
            (at, mode): ids(store, Matrix.open(store, at), mode) for at, mode in {*of_data, *places.values()}
        }
        by_factor = {
            name: labels[places[name]] if name in places else np.arange(len(rows))
            for name, rows in factors.items()
        }
        cuts = {name: Matrix.open(store, at).cuts[mode] for name, (at, mode) in places.items()}
        mode_ids = [labels[place] for place in of_data]
        names = [padded(legend_of(store, matrix, mode).names, known) for mode, known in enumerate(mode_ids)]
        weighting = weighting_of(store, matrix)
        return cls(factors, by_factor, history, summary, origin, matrix, weighting, mode_ids, cuts, names)

    @cached_property
    def model(self) -> Model:
        return self.origin if isinstance(self.origin, Model) else _model(self.origin)

    @property
    def read_as(self) -> dict[str, Any]:
        """How its data was read, even if that was by an Ingest task."""
        return self.matrix.details.get("read_as", {})

    @property
    def base(self) -> int | None:
        """A few lines of a .tns file that counts from 0 need not hold the 0 that would show it."""
        return 0 if self.read_as.get("base") == 0 else None

    @property
    def headings(self) -> list[str]:
        return headings_of(mode_names(self.matrix))

    @property
    def solution(self) -> Solution:
        factors = {}
        for name, rows in self.factors.items():
            height = Axis(self.cuts[name]) if name in self.cuts else len(rows)
            factors[name] = stored(name, (height, rows.shape[1]), rows.dtype.name, varies=False)
        return Solution(data("X", self.matrix), factors, self.summary)

    def pieces(self, name: str) -> Iterator[np.ndarray]:
        """A factor's rows, a block at a time."""
        return (self.factors[name][part] for part in block_slices(self.solution.factors[name]))

    def mode_matrices(self, runner: Runner) -> list[StoredFactor]:
        """The model's, stored for the jobs that score cells."""
        return self.stored_factors(runner, self.model.mode_matrices(self.solution), f"{BLOCKS}/sides")

    def stored_factors(self, runner: Runner, matrices: list[Expr], folder: str) -> list[StoredFactor]:
        matrices = [each.astype(self.model.dtype) for each in matrices]
        found = self.compute(runner, {f"side{mode}": m for mode, m in enumerate(matrices)}, folder)
        return [
            StoredFactor(*at.address, each.shape[0].cuts, int(each.shape[1]), each.dtype)  # type: ignore[union-attr]
            for at, each in zip(found.values(), matrices, strict=True)
        ]

    def ingest(
        self,
        runner: Runner,
        source: Any,
        reading: Reading,
        known: Known,
        weighting: Weighting | None = None,
        needs: Needs | None = None,
    ) -> Matrix:
        """New data, in the model's dtype and, unless others are given, under its `needs`."""
        layout = Layout(runner.memory, self.model.rank, self.model.dtype)
        needs = needs or self.model.named_needs
        positions = dict(enumerate(self.matrix.details.get("positions", ())))
        known = {m: (*given, self.display_names[m], positions.get(m, 0)) for m, given in known.items()}
        new = ingest(runner, source, reading, needs, layout, NEW, known, weighting, self.base)
        if len(new.shape) != len(self.matrix.shape):
            raise Refusal(f"The data has {len(new.shape)} modes, and the model {len(self.matrix.shape)}.")
        ours, theirs = ([name.casefold() for name in mode_names(each)] for each in (self.matrix, new))
        if any(name and name != own and name in ours for name, own in zip(theirs, ours, strict=True)):
            raise Refusal(
                f"The data was read as {', '.join(mode_names(new))}, and the model is of "
                f"{', '.join(self.headings)}. Check --columns and --transpose."
            )
        return new

    def fold(self, runner: Runner, new: Matrix) -> Stored:
        """The loadings of each row of `new`, whose further modes are the model's."""
        bases = self.model.bases(solution := self.solution)
        cuts = (new.cuts[0], *(basis.shape[0].cuts for basis in bases))  # type: ignore[union-attr]
        X = data("new", replace(new, cuts=cuts))
        inputs = {"new": Stored(new.folder, "X", len(new.cuts[0]) - 1)}
        if (mask := self._measured(new)) is not None:
            measured = stored("measured", (bases[0].shape[0], 1), bases[0].dtype, varies=False)
            rows = mask[:, None].astype(measured.dtype).__getitem__
            inputs["measured"] = Stored.cut(runner.store, MEASURED, "measured", rows, block_slices(measured))
            share = self.compute(
                runner, {"share": coverage(self.model, solution, measured)}, f"{BLOCKS}/share", inputs
            )
            X = as_part(X, mask, share["share"].array(runner.store).item(), self.weighting)
            bases = [bases[0] * measured]
        loadings = self.model.fold(solution, X, bases)
        return self.compute(runner, {"loadings": loadings}, f"{BLOCKS}/folded", inputs)["loadings"]

    def _measured(self, new: Matrix) -> np.ndarray | None:
        """A mask of the model's columns, if the data is known to lack some that would pass for zeros."""
        lacking, model = new.details.get("unmeasured"), self.model
        if (
            not lacking
            or len(new.shape) > 2
            or model.named_needs.absent != "zero"
            or not model.predicts_values
        ):
            return None
        kept = self.weighting.kept if self.weighting else None
        mask = np.ones(new.shape[1] if kept is None else len(kept), bool)
        mask[lacking] = False
        mask = mask if kept is None else mask[kept]
        return None if mask.all() else mask

    def compute(
        self, runner: Runner, outputs: Mapping[str, Expr], folder: str, given: Mapping[str, Stored] = {}
    ) -> dict[str, Stored]:
        inputs = {"X": Stored(self.matrix.folder, "X", len(self.matrix.cuts[0]) - 1), **given}
        for node in walk(outputs.values()):
            if node.kind == "input" and (name := node.symbol) in self.factors:
                rows = self.factors[name].__getitem__
                inputs[name] = Stored.cut(runner.store, FACTORS, name, rows, block_slices(node))
        return plan(outputs, Limits(runner.memory), use_driver=True).run(runner, folder, inputs)


def padded(names: np.ndarray | None, known: np.ndarray) -> np.ndarray | None:
    """An id that only side data has is its own name."""
    return None if names is None else np.array([*names, *map(str, known[len(names) :])], object)


def block_slices(factor: Expr) -> list[slice]:
    rows = factor.shape[0]
    return [slice(*bounds) for bounds in pairwise(rows.cuts if isinstance(rows, Axis) else (0, rows))]


def _model(record: Record) -> Model:
    """From the classes that this process has already defined. A stored name never causes an import."""
    settings, name = record["settings"], record["task"]
    own = settings.keys() - vars(Reading()).keys()
    found = {
        kind.__module__: kind
        for kind in _subclasses(Model)
        if model_name(kind) == name and own <= options_of(kind).keys()
    }
    if len(found) > 1:
        raise Refusal(f"{' and '.join(found)} each define a model {name}. Rename one of them.")
    if not found:
        raise Refusal(
            f"--model is a fit of {name}. Give luigi the --module that defines it, as the fit had it."
        )
    return found.popitem()[1].of(settings, edition_of(record))


def _subclasses(kind: type[Any]) -> Iterator[Any]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)
