"""Starts that the user gives: a folder of <factor>.npy, or an earlier run aligned by id."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import xxhash

from matrixops.errors import Refusal
from matrixops.expressions import Expr
from matrixops.ingest import ids, locate
from matrixops.matrix import Matrix
from matrixops.runs.folder import RunFolder
from matrixops.runs.identity import Input
from matrixops.storage.paths import files_at, location
from matrixops.storage.stores import Store
from pipelines.models.base import Model
from pipelines.models.rule import FLOOR
from pipelines.results.fitted import Fitted
from pipelines.results.loading import load
from pipelines.results.reading import read_array, read_summary, run_of
from pipelines.summary import Modes, Summary

log = logging.getLogger("factorflow")


@dataclass(frozen=True)
class Wanted:
    factors: Mapping[str, Expr]  # for their shapes and dtypes
    modes: Modes
    nonnegative: bool
    fill_zeros: bool
    optional: tuple[str, ...] = ()


def given_input(model: Model) -> Input:
    path = location(model.init)

    def fingerprint() -> str:
        files, digest = files_at(path), xxhash.xxh3_128()
        if not files.status(path).is_folder:
            raise Refusal(f"--init {path} is a file. Name a folder of <factor>.npy, or an earlier run.")
        if RunFolder(run := run_of(path)).record():
            for factor in load(run).factors.values():
                digest.update(np.ascontiguousarray(factor).data)
        else:
            for name in (name for name in files.names(path) if name.endswith(".npy")):
                digest.update(files.read(f"{path}/{name}"))
        return digest.hexdigest()

    return Input.of(path, fingerprint)


def check_given(model: Model) -> None:
    if model.is_given and not files_at(path := location(model.init)).exists(path):
        methods = ", ".join(model.starts)
        raise Refusal(f"--init is {methods} or a folder of factors, and {model.init} does not exist.")


def earlier_summary(init: str) -> Summary:
    """Empty unless `init` is a finished run."""
    folder = RunFolder(run_of(location(init)))
    return (folder.record() and read_summary(folder.store)) or {}


@dataclass
class Start:
    """One factor. A new id starts as the mean row."""

    name: str
    array: np.ndarray
    wanted: Wanted
    is_earlier: bool = False  # an earlier run made it; a user's own numbers are taken as they are
    positions: np.ndarray | None = None  # the row of `array` for each row wanted, or -1 for a new id
    scale: np.ndarray | float = 1.0

    def __post_init__(self) -> None:
        name, array = self.name, self.array
        self.dtype, shape = self.wanted.factors[name].dtype, tuple(map(int, self.wanted.factors[name].shape))
        if array.shape[1:] != shape[1:] or (self.positions is None and array.shape != shape):
            raise Refusal(f"--init has a {name} of shape {array.shape}, and this fit needs {shape}.")
        if array.dtype.kind not in "fiub":
            raise Refusal(f"--init has a {name} of {array.dtype}, and this fit needs real numbers.")
        self.mean = array.mean(axis=0, dtype=np.float64)
        self.is_dead = ~array.any(axis=0) & (self.is_earlier and name not in self.wanted.optional)
        if self.is_dead.all():
            raise Refusal(f"--init has a {name} of only zeros, so it cannot start this fit.")
        self.new_ids = 0 if self.positions is None else int((self.positions < 0).sum())

    def rows(self, which: slice | np.ndarray) -> np.ndarray:
        if self.positions is None:
            rows = self.array[which]
        else:
            rows = np.where(self.is_new(which), self.mean, self.array[self.positions[which]])
        if not np.isfinite(rows).all() or (self.wanted.nonnegative and (rows < 0).any()):
            raise Refusal(f"--init has a negative, NaN or infinite value in {self.name}.")
        if self.is_earlier and self.wanted.fill_zeros:
            rows = np.maximum(rows, FLOOR * self.mean)
        rows = rows * self.scale
        if self.is_dead.any():  # no rule revives a component of zeros, so it starts as a mix of the others
            mix = np.random.default_rng(0).random((rows.shape[1], self.is_dead.sum()))
            rows[:, self.is_dead] = rows @ (mix * FLOOR / len(mix))
        return np.ascontiguousarray(rows, self.dtype)

    def is_new(self, which: slice | np.ndarray) -> np.ndarray:
        assert self.positions is not None
        return (self.positions[which, None] < 0).astype(self.dtype)


def given_starts(store: Store, init: str, wanted: Wanted, confirm: Callable[[str], None]) -> dict[str, Start]:
    path = run_of(location(init))
    earlier = load(path) if RunFolder(path).record() else None
    present = []
    for name in wanted.factors:
        if name in earlier.factors if earlier else files_at(path).exists(f"{path}/{name}.npy"):
            present.append(name)
        elif name not in wanted.optional:
            needed = ", ".join(name for name in wanted.factors if name not in wanted.optional)
            raise Refusal(f"--init {path} has no {name}.npy. This model needs {needed}.")
    starts = {
        name: _aligned(store, earlier, name, wanted)
        if earlier
        else Start(name, read_array(f"{path}/{name}.npy"), wanted)
        for name in present
    }
    confirm("init")
    if not earlier:
        return starts
    named = {name: start for name, start in starts.items() if start.positions is not None}
    if all(start.new_ids == int(wanted.factors[name].shape[0]) for name, start in named.items()):
        raise Refusal(
            f"--init {path} shares no ids of {' or '.join(named)} with --data, so it cannot start this fit."
        )
    for name, start in named.items():
        known, kept = len(start.array), int(wanted.factors[name].shape[0]) - start.new_ids
        level = logging.WARNING if 2 * kept < known else logging.INFO
        counts = f"{kept:,} ids go on, {start.new_ids:,} are new, and {known - kept:,} are dropped"
        log.log(level, "%s from %s: %s%s.", name, path, counts, ", as the data lacks them" * (kept < known))
    return starts


def _aligned(store: Store, earlier: Fitted, name: str, wanted: Wanted) -> Start:
    positions = None
    if name in wanted.modes:
        matrix, mode = wanted.modes[name]
        positions = locate(earlier.ids[name], ids(store, Matrix.open(store, matrix), mode))
    scale = np.array(earlier.summary.get("scales", {}).get(name, 1.0))  # penalties mind the balance
    return Start(name, earlier.factors[name], wanted, True, positions, scale)
