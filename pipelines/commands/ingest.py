"""Tasks that leave a blocked matrix in --out, which any --data then accepts."""

import math
import re
from dataclasses import replace
from functools import partial

import luigi

from matrixops.errors import Refusal
from matrixops.ingest import Needs, Reading, fingerprint, ingest
from matrixops.ingest.folders import INGESTED, Ingested
from matrixops.ingest.source import check_shape
from matrixops.ingest.synthetic import KRONECKER_CELLS, KRONECKER_SHAPE, Recipe, generate
from matrixops.matrix import MAX_SIZE, Layout, Matrix
from matrixops.runs.identity import Identity, Input
from matrixops.store import FileStore
from pipelines.commands.base import GoalTask
from pipelines.commands.reading import ReadingOptions
from pipelines.models.options import check_range
from tasks.engines.session import Session
from tasks.parameters import Parts, Real, Text, Whole
from tasks.targets import target

USUAL_RANK = 8  # what the blocks are cut for; a fit that they do not suit cuts them again
SIDE = "coupled"


class BlocksTask(GoalTask):
    is_base = True

    def output(self) -> luigi.Target:
        """The whole folder, so that a fit which requires this task can take it as its data."""
        return target(self.place)

    def is_done(self, store: FileStore) -> bool:
        if (is_there := store.has(f"{INGESTED}/matrix")) and not store.files.checks:
            Ingested.open(store.root).verify()
        return is_there and not store.has(f"{INGESTED}/work")  # which a kill may have left

    def announcement(self) -> str:
        matrix = Matrix.open(FileStore(self.place), f"{INGESTED}/matrix")
        shape = " x ".join(f"{size:,}" for size in matrix.shape)
        return f"{shape} with {matrix.entries:,} entries. Use it as --data {self.out}"


class Ingest(ReadingOptions, BlocksTask):
    """Reads --data once for many fits. Duplicates, zeros and negatives stay for each model to judge."""

    data = Parts(description="a file, folder or pattern, local or hdfs://...; may be repeated")

    def identity(self) -> Identity:
        path, reading = self.path_of("data"), self.reading()
        source = Input.of(path, lambda: fingerprint(path, reading))
        return Identity("Ingest", reading.settings, {"data": source}, Reading().settings)

    def work(self, runner: Session, identity: Identity, memory: int) -> None:
        needs = Needs("Ingest", absent="undecided", tensors=True)
        layout = Layout(memory, USUAL_RANK, "float64")
        ingest(
            runner,
            self.path_of("data"),
            self.reading(),
            needs,
            layout,
            INGESTED,
            confirm=partial(identity.confirm, "data"),
        )


class Generate(BlocksTask):
    """Random data: the NMF paper's m x n matrix of density delta, or a planted model of low rank."""

    # Not --m and --n: Luigi reads --m as short for --module, before it has loaded any task.
    rows = Whole(description="the paper's m")
    columns = Whole(description="the paper's n")
    shape = Text(description="instead of --rows and --columns; a tensor has more sizes, as in 1000,500,20")
    density = Real(description="the share of cells that have an entry")
    delta = Real(description="the paper's name for --density")
    entries = Whole(description="instead of --density")
    rank = Whole(description="plant a model of this rank; without it the values are uniform on (0, 1]")
    noise = Real(0.0, description="the standard deviation of the noise on planted values")
    positions = Text("uniform", description="uniform or kronecker")
    coupled_size = Whole(
        description="also plant a matrix with the same rows and so many columns in OUT/coupled"
    )
    coupled_entries = Whole(description="its entries; by default it is as dense as the main data")
    seed = Whole(0, description="default 0")

    def identity(self) -> Identity:
        main, side = self.recipes()
        coupled = {"coupled_size": side.shape[1], "coupled_entries": side.entries} if side else {}
        settings = {name: getattr(main, name) for name in ("shape", "entries", "rank", "noise", "seed")}
        return Identity("Generate", settings | coupled | {"positions": self.positions}, {})

    def work(self, runner: Session, identity: Identity, memory: int) -> None:
        main, side = self.recipes()
        layout = Layout(memory, main.rank or USUAL_RANK, "float64")
        if side:  # first, because the main data marks the task as done
            generate(runner, side, layout, f"{SIDE}/{INGESTED}")
        generate(runner, main, layout, INGESTED)

    def announcement(self) -> str:
        return super().announcement() + (f" --coupled {self.out}/{SIDE}" if self.coupled_size else "")

    def recipes(self) -> tuple[Recipe, Recipe | None]:
        shape = self._shape()
        check_range("seed", self.seed, 0)
        check_range("noise", self.noise, 0)
        if self.rank is not None or self.noise or self.coupled_size is not None:
            check_range("rank", self.rank, 1)
        levels = self._levels(shape)
        entries = KRONECKER_CELLS.shape[1] ** levels if levels else self._entries(math.prod(shape))
        main = Recipe(shape, entries, self.seed, self.rank or 0, self.noise, levels)
        if self.coupled_size is None and self.coupled_entries is None:
            return main, None
        check_range("coupled_size", self.coupled_size, 1, MAX_SIZE)
        cells = shape[0] * self.coupled_size
        entries = (
            max(entries * cells // math.prod(shape), 1)
            if self.coupled_entries is None
            else self.coupled_entries
        )
        check_range("coupled_entries", entries, 1, cells)
        return main, replace(main, shape=[shape[0], self.coupled_size], entries=entries, levels=0, side=True)

    def _shape(self) -> list[int]:
        if (self.rows is None, self.columns is None) != (bool(self.shape),) * 2:
            raise Refusal("Give either --rows and --columns, or --shape.")
        sizes = (
            re.split(r"\s*[,x]\s*", self.shape.strip()) if self.shape else [str(self.rows), str(self.columns)]
        )
        if not all(map(str.isdecimal, sizes)):
            raise Refusal(
                f"The sizes must be whole numbers, as in --shape 1000,500,20, not {','.join(sizes)}."
            )
        check_shape("--shape", list(map(int, sizes)))
        if math.prod(map(int, sizes[1:])) > 2**62:
            raise Refusal("--shape is too large: the sizes after the first may multiply to 2^62 at most.")
        return list(map(int, sizes))

    def _entries(self, cells: int) -> int:
        given = [name for name in ("density", "delta", "entries") if getattr(self, name) is not None]
        if len(given) != 1:
            raise Refusal("Give either --density (or --delta), or --entries.")
        check_range(given[0], amount := getattr(self, given[0]), 0, cells if self.entries else 1)
        if not (entries := self.entries or min(round(amount * cells), cells)):
            raise Refusal(f"--{given[0]} {amount} leaves no entry among {cells:,} cells.")
        return entries

    def _levels(self, shape: list[int]) -> int:
        if self.positions not in ("uniform", "kronecker"):
            raise Refusal(f"--positions is uniform or kronecker, not {self.positions}.")
        if self.positions == "uniform":
            return 0
        levels = max(round(math.log(shape[0], KRONECKER_SHAPE[0])), 1)
        nearest = [size**levels for size in KRONECKER_SHAPE[: len(shape)]]
        if shape != nearest or self.entries or self.density or self.delta:
            raise Refusal(
                "Kronecker positions fill 13^L cells of a 6^L x 5^L (x 4^L) shape. "
                f"Give --shape {','.join(map(str, nearest))} and no --entries or --density."
            )
        return levels
