"""Random matrices and tensors. Each strip of rows has its own seed, so no entry depends on the blocks."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import reduce

import numpy as np

from matrixops.budget import Budget
from matrixops.ingest import rows
from matrixops.ingest.finishing import describe, measure, summarize
from matrixops.ingest.source import index_bytes, shown
from matrixops.job import Context, Job, Runner, reference
from matrixops.matrix import Details, Layout, Matrix
from matrixops.storage.blocks import Block

STRIP_ENTRIES = 2**16

# The ones of the pattern whose Kronecker powers place the entries in the generator of FlexiFaCT's authors.
KRONECKER_SHAPE = (6, 5, 4)
KRONECKER_CELLS = np.array(
    [
        [0, 0, 1, 1, 2, 2, 3, 3, 3, 4, 4, 5, 5],
        [1, 4, 2, 3, 0, 4, 1, 2, 4, 0, 3, 2, 3],
        [3, 2, 0, 1, 3, 0, 3, 2, 1, 2, 3, 0, 2],
    ]
)


@dataclass(frozen=True)
class Recipe:
    shape: list[int]
    entries: int
    seed: int = 0
    rank: int = 0  # of the planted model; with 0 the values are uniform on (0, 1]
    noise: float = 0.0  # its standard deviation
    levels: int = 0  # of the Kronecker power; with 0 the positions are uniform
    side: bool = False  # side data shares only the first factor with the main data of its seed

    def factor(self, mode: int) -> np.ndarray:
        """Uniform on [0, 0.5)."""
        random = np.random.default_rng([self.seed, 0, mode, self.side and mode > 0])
        return random.uniform(0, 0.5, (self.shape[mode], self.rank))

    @property
    def strip_rows(self) -> int:
        return max(min(STRIP_ENTRIES * self.shape[0] // self.entries, 2**62 // math.prod(self.shape[1:])), 1)

    def indptr(self) -> np.ndarray:
        """Exact for Kronecker positions. For uniform ones, exact at the edges of strips."""
        if self.levels:
            counts = reduce(np.kron, [np.bincount(KRONECKER_CELLS[0])] * self.levels)
            return np.concatenate([[0], np.cumsum(counts)])
        whole, rest = divmod(self.entries, self.shape[0])
        return np.arange(self.shape[0] + 1) * whole + np.arange(self.shape[0] + 1) * rest // self.shape[0]

    def strip(self, number: int, factors: list[np.ndarray]) -> Block:
        start, stop = number * self.strip_rows, min((number + 1) * self.strip_rows, self.shape[0])
        random = np.random.default_rng([self.seed, 1, number, self.side])
        indices = self._kronecker(start, stop) if self.levels else self._uniform(start, stop, random)
        count = len(indices[0])
        if self.rank:
            terms = factors[0][start + indices[0]]
            for factor, index in zip(factors[1:], indices[1:], strict=True):
                terms *= factor[index]
            values = terms.sum(axis=1) + (random.normal(0, self.noise, count) if self.noise else 0)
        else:
            values = 1 - random.random(count)
        return rows.pack([index.astype(np.int32) for index in indices], values, stop - start)

    def _uniform(self, start: int, stop: int, random: np.random.Generator) -> list[np.ndarray]:
        count = self.entries * stop // self.shape[0] - self.entries * start // self.shape[0]
        cells = _distinct(random, (stop - start) * math.prod(self.shape[1:]), count)
        indices = []
        for size in self.shape[:0:-1]:
            above = cells // size
            indices.append(cells - above * size)
            cells = above
        return [cells, *indices[::-1]]

    def _kronecker(self, start: int, stop: int) -> list[np.ndarray]:
        """Each digit of a row, from the highest, picks the pattern's cells that its entries branch into."""
        indices = [np.arange(start, stop), *(np.zeros(stop - start, np.int64) for _ in self.shape[1:])]
        for level in reversed(range(self.levels)):
            digits = indices[0] // KRONECKER_SHAPE[0] ** level % KRONECKER_SHAPE[0]
            parents, cells = np.nonzero(digits[:, None] == KRONECKER_CELLS[0])
            indices = [index[parents] for index in indices]
            for mode in range(1, len(indices)):
                indices[mode] = indices[mode] * KRONECKER_SHAPE[mode] + KRONECKER_CELLS[mode][cells]
        return [indices[0] - start, *indices[1:]]


def _distinct(random: np.random.Generator, cells: int, count: int) -> np.ndarray:
    """So many different numbers below `cells`, in order."""
    if 8 * count > cells:
        return np.sort(random.permutation(cells)[:count])
    drawn = np.empty(0, np.int32 if cells < 2**31 else np.int64)
    while len(drawn) < count:
        more = np.sort(random.integers(cells, size=count - len(drawn), dtype=drawn.dtype))
        more = more[np.diff(more, prepend=-1) > 0]
        places = np.searchsorted(drawn, more)
        fresh = np.append(drawn, -1)[places] != more
        drawn = np.insert(drawn, places[fresh], more[fresh]) if len(drawn) else more
    return drawn


def generate(runner: Runner, recipe: Recipe, layout: Layout, folder: str) -> Matrix:
    """Like ingest(), done once `folder`/matrix exists."""
    store, blocks = runner.store, f"{folder}/blocks"
    if not store.has(f"{folder}/matrix"):
        budget, planted = Budget(runner.memory), 8 * recipe.rank * sum(recipe.shape)
        budget.require(planted + index_bytes(recipe.shape[:1]), f"Generating {shown(recipe.shape)} data")
        cuts = layout.cuts(tuple(recipe.shape), indptr := recipe.indptr())
        job = Job(
            "Generate",
            "side data" if recipe.side else "random data",
            blocks,
            reference(generate_block),
            len(cuts[0]) - 1,
            reference(summarize),
            keys=1,
            arguments={"recipe": asdict(recipe), "cuts": cuts[0], "dtype": layout.dtype},
            peak=planted + int(np.diff(indptr[list(cuts[0])]).max()) * 12 * len(cuts),
        )
        runner.run([job])
        details: Details = {
            "axes": [[] for _ in cuts],
            "transposed": False,
            "weighting": "",
            "complete": False,
        }
        details |= {"duplicates": 0, "repeats": False, "dropped": []}
        describe(store, blocks, cuts, layout.dtype, False, details).save(store, f"{folder}/matrix")
    return Matrix.open(store, f"{folder}/matrix")


def generate_block(context: Context, index: int) -> Iterator[tuple[int, Block]]:
    recipe, (start, stop) = (
        Recipe(**context.arguments["recipe"]),
        context.arguments["cuts"][index : index + 2],
    )
    factors = context.shared("factors", lambda: list(map(recipe.factor, range(len(recipe.shape)))))
    height = recipe.strip_rows
    strips = [
        rows.cut(recipe.strip(number, factors), max(start - number * height, 0), stop - number * height)
        for number in range(start // height, math.ceil(stop / height))
    ]
    block = rows.stack_sparse(strips, context.arguments["dtype"])
    context.write("X", index, block)
    yield 0, measure(block)
