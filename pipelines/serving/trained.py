"""A finished fit, and the work that every use of it shares."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
import xxhash

from matrixops.errors import DamagedBlock, Refusal
from matrixops.expressions import Axis, Expr, data, stored, walk
from matrixops.ingest import Reading, ids, ingest, mode_names, weighting_of
from matrixops.ingest.indexing import Known
from matrixops.ingest.weighting import Weighting
from matrixops.job import Runner
from matrixops.matrix import Layout, Matrix
from matrixops.phases import Limits
from matrixops.planner import plan
from matrixops.runs.checkpoints import BLOCKS
from matrixops.runs.folder import RESULT, RunFolder
from matrixops.scoring.cells import Side
from matrixops.storage.paths import files_at
from matrixops.storage.stores import Store, Stored
from pipelines.loading import read_summary, run_of, verify_result
from pipelines.model import DATA, Model
from pipelines.serving.forms import Form, form_class

FACTORS = f"{BLOCKS}/factors"
NEW = f"{BLOCKS}/new"


@dataclass(frozen=True)
class Trained:
    """Plain data and arrays. Its methods work in the runner's store, and repeat nothing that they find."""

    model: Model
    matrix: Matrix  # describes the data that it was fitted to
    factors: Mapping[str, Any]  # arrays, or files that slice like them
    cuts: Mapping[str, tuple[int, ...]]  # of each factor that has a row for each id
    summary: Mapping[str, Any]

    @classmethod
    def of(cls, store: Store, model: Model, factors: Mapping[str, Any], summary: Mapping[str, Any]) -> Self:
        cuts = {name: Matrix.open(store, at).cuts[mode] for name, (at, mode) in summary["modes"].items()}
        return cls(model, Matrix.open(store, f"{DATA}/matrix"), factors, cuts, summary)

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
    def form(self) -> Form:
        factors = {}
        for name, rows in self.factors.items():
            height = Axis(self.cuts[name]) if name in self.cuts else rows.shape[0]
            factors[name] = stored(name, (height, rows.shape[1]), rows.dtype.name, varies=False)
        return form_class(self.model)(self.model, data("X", self.matrix), factors, self.summary)

    def sides(self, runner: Runner, sides: list[Expr], folder: str) -> list[Side]:
        sides = [side.astype(self.model.dtype) for side in sides]
        found = self.compute(runner, {f"side{mode}": side for mode, side in enumerate(sides)}, folder)
        return [
            Side(*at.address, side.shape[0].cuts, int(side.shape[1]), side.dtype)  # type: ignore[union-attr]
            for at, side in zip(found.values(), sides, strict=True)
        ]

    def ingest(
        self, runner: Runner, source: Any, reading: Reading, known: Known, weighting: Weighting | None = None
    ) -> Matrix:
        """New data, under the model's rules for values and in its dtype."""
        needs = replace(self.model.needs, model=self.model.name)
        layout = Layout(runner.memory, self.model.rank, self.model.dtype)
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

    def fold(self, runner: Runner, new: Matrix, folder: str) -> Stored:
        """The loadings of each row of `new`, whose further modes are the model's."""
        form = self.form
        bases = form.bases()
        cuts = (new.cuts[0], *(basis.shape[0].cuts for basis in bases))  # type: ignore[union-attr]
        loadings = form.fold(data("new", replace(new, cuts=cuts)), bases)
        inputs = {"new": Stored(new.folder, "X", len(new.cuts[0]) - 1)}
        return self.compute(runner, {"loadings": loadings}, folder, inputs)["loadings"]

    def compute(
        self, runner: Runner, outputs: Mapping[str, Expr], folder: str, inputs: Mapping[str, Stored] = {}
    ) -> dict[str, Stored]:
        used = [node.symbol for node in walk(outputs.values()) if node.kind == "input"]
        inputs = {name: self._cut(runner.store, name) for name in used if name in self.factors} | dict(inputs)
        inputs["X"] = Stored(self.matrix.folder, "X", len(self.matrix.cuts[0]) - 1)
        return plan(outputs, Limits(runner.memory), chores=True).run(runner, folder, inputs)

    def _cut(self, store: Store, name: str) -> Stored:
        rows, folder = self.factors[name], f"{FACTORS}/{name}"
        cuts = self.cuts.get(name, (0, rows.shape[0]))
        if not store.has(folder):
            with store.publish(folder) as write:
                for index, (start, stop) in enumerate(pairwise(cuts)):
                    write(name, index, {"values": np.ascontiguousarray(rows[start:stop])})
        return Stored(folder, name, len(cuts) - 1)


class NpyRows:
    """A factor's file, read some rows at a time, since it may be larger than memory and on HDFS."""

    def __init__(self, path: str) -> None:
        self.path = path
        with files_at(path).open(path) as file:
            np.lib.format.read_magic(file)
            self.shape, _, self.dtype = np.lib.format.read_array_header_1_0(file)
            self.offset = file.tell()

    def __getitem__(self, rows: slice) -> np.ndarray:
        size = self.shape[1] * self.dtype.itemsize
        with files_at(self.path).open(self.path) as file:
            file.seek(self.offset + rows.start * size)
            return np.frombuffer(file.read((rows.stop - rows.start) * size), self.dtype).reshape(
                -1, self.shape[1]
            )


class Run:
    """The folder of a finished fit, which is only ever read."""

    def __init__(self, path: str) -> None:
        if not files_at(path).exists(path):
            raise FileNotFoundError(path)
        path = run_of(path)
        folder = RunFolder(path)
        self.path, self.store = path, folder.store
        if not files_at(path).status(path).is_folder or (record := folder.record()) is None:
            raise Refusal(f"--model {path} is not a run folder. Give the --out of a fit.")
        if (summary := read_summary(self.store)) is None or "checksums" not in summary:
            raise Refusal(f"--model {path} has no result. Run a whole fit, such as NMF, there to its end.")
        self.record, self.summary = record, summary

    def fingerprint(self) -> str:
        sources = {name: source["fingerprint"] for name, source in self.record["sources"].items()}
        facts = [self.record["task"], self.record["settings"], sources, self.summary["checksums"]]
        return xxhash.xxh3_128_hexdigest(json.dumps(facts).encode())

    @cached_property
    def trained(self) -> Trained:
        try:
            verify_result(self.store, self.summary)
        except DamagedBlock as damage:
            raise Refusal(f"{damage} Run the fit's command again, which repairs it.") from None
        files = {name: NpyRows(self.store.path(f"{RESULT}/{name}.npy")) for name in self.summary["checksums"]}
        trained = Trained.of(self.store, _model(self.record), files, self.summary)
        return replace(trained, matrix=replace(trained.matrix, folder=self.store.path(trained.matrix.folder)))

    @property
    def weighting(self) -> Weighting | None:
        return weighting_of(self.store, self.trained.matrix)

    @cached_property
    def ids(self) -> list[np.ndarray]:
        return mode_ids(self.store, self.summary)


def mode_ids(store: Store, summary: Mapping[str, Any]) -> list[np.ndarray]:
    """For each mode of the fitted data. Side data may have added some."""
    places = [(f"{DATA}/matrix", mode) for mode in range(len(Matrix.open(store, f"{DATA}/matrix").shape))]
    places = [summary["modes"][name] for name in summary.get("main_factors", ())] or places
    return [ids(store, Matrix.open(store, at), mode) for at, mode in places]


def headings_of(modes: list[str]) -> list[str]:
    """A name for each mode, even where the data gave it none."""
    usual = ["row", "column", *(f"mode{mode + 1}" for mode in range(2, len(modes)))]
    return [name or fallback for name, fallback in zip(modes, usual, strict=True)]


def _model(record: Mapping[str, Any]) -> Model:
    """From the classes that this process has already defined. A stored name never causes an import."""
    settings, name = record["settings"], record["task"]
    own = settings.keys() - {field.name for field in fields(Reading)}
    found = {
        kind.__module__: kind
        for kind in _subclasses(Model)
        if kind.__name__.removesuffix("Model") == name and own == {field.name for field in fields(kind)}
    }
    if len(found) > 1:
        raise Refusal(f"{' and '.join(found)} each define a model {name}. Rename one of them.")
    if not found:
        raise Refusal(
            f"--model is a fit of {name}. Give luigi the --module that defines it, as the fit had it."
        )
    return found.popitem()[1](**{key: settings[key] for key in own})


def _subclasses(kind: type[Any]) -> Iterator[Any]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)
