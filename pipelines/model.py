"""What a model must say about itself for its tasks and its estimator to fit it."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Protocol

import numpy as np

from matrixops.errors import Refusal, flag
from matrixops.ingest import Needs, Reading, fingerprint, ingest
from matrixops.job import Runner
from matrixops.matrix import Layout, Matrix
from matrixops.phases import Limits
from matrixops.runs.checkpoints import BLOCKS
from matrixops.runs.identity import Identity, Input
from matrixops.runs.state import State
from pipelines import given

DATA = f"{BLOCKS}/data"
MAX_RANK = 4096  # every process holds a few rank-by-rank matrices


class Solver(Protocol):
    """A model on its data. Each method works below `folder`, and repeats nothing that it finds there."""

    @property
    def steps(self) -> int:
        """In an iteration."""

    @property
    def matrix(self) -> Matrix: ...

    def start(self, runner: Runner, folder: str) -> State: ...

    def step(self, runner: Runner, state: State, folder: str) -> State:
        """The next state, or this one if the step shows that it had converged."""

    def converged(self, state: State) -> bool: ...

    def settle(self, runner: Runner, state: State, folder: str) -> State:
        """The same state with its whole history."""

    def finish(self, runner: Runner, state: State, folder: str) -> State:
        """The factors as users get them. Its notes, with `relative_error`, go into the summary."""


@dataclass(frozen=True)
class Setup:
    """A model's data, and the choices that do not change its mathematics."""

    source: Any  # a path, or data in memory
    reading: Reading
    limits: Limits
    cut_for: int  # the memory budget that fixes the blocks
    tol: float


@dataclass(frozen=True, kw_only=True)
class Model:
    """Its fields are the settings that define a run. A task has an flag of the same name for each."""

    rank: int
    seed: int = 0
    init: str = "random"
    dtype: str = "float64"

    starts: ClassVar[tuple[str, ...]] = ("random",)
    memberships: ClassVar[tuple[str, ...]] = ()  # factors whose largest entry in a row is that row's cluster
    needs: ClassVar[Needs] = Needs(nonnegative=True)

    def __post_init__(self) -> None:
        if self.rank is None:
            raise Refusal("--rank is missing. Give the number of components, such as --rank 10.")
        self.check_range("rank", 1, MAX_RANK)
        self.check_range("seed", 0, 2**63 - 1)
        self.check_choice("dtype", "float64", "float32")

    def check_range(self, name: str, low: float, high: float = math.inf) -> None:
        check_range(name, getattr(self, name), low, high)

    def check_choice(self, name: str, *choices: str) -> None:
        if getattr(self, name) not in choices:
            raise Refusal(f"{flag(name)} is {' or '.join(choices)}, not {getattr(self, name)}.")

    @property
    def name(self) -> str:
        return type(self).__name__.removesuffix("Model")

    @property
    def is_given(self) -> bool:
        """Whether `init` names factors on disk, not a method."""
        return self.init not in self.starts

    def identity(self, source: Any, reading: Reading) -> Identity:
        settings = asdict(self) | reading.settings
        path = source if isinstance(source, str) else "(in memory)"
        sources = {"data": Input.of(path, lambda: fingerprint(source, reading))}
        if self.is_given:  # files count by their contents, not their paths
            settings["init"], sources["init"] = "given", given.source(self.init)
        return Identity(self.name, settings, sources)

    def ingest(self, runner: Runner, setup: Setup) -> Matrix:
        layout = Layout(setup.cut_for, self.rank, self.dtype)
        needs = replace(self.needs, model=self.name)
        matrix = ingest(runner, setup.source, setup.reading, needs, layout, DATA)
        check_scale(matrix)
        return matrix

    def prepare(self, runner: Runner, setup: Setup) -> Solver:
        """Ingest, and compute whatever else the whole run shares."""
        raise NotImplementedError


def factor_names(order: int) -> list[str]:
    """A tensor's, one for each mode."""
    return [*"UVW", *(f"U{mode + 1}" for mode in range(3, order))][:order]


def check_scale(matrix: Matrix) -> None:
    """Every fit sums squares in the dtype, and needs room on both sides of them."""
    limits, remedy = np.finfo(matrix.dtype), ", or use --dtype float64" * (matrix.dtype == "float32")
    mean = matrix.squares / matrix.entries
    if matrix.squares > float(limits.max) / 1e4 or mean < float(limits.tiny) * 1e8:
        raise Refusal(
            f"The values of --data, around {math.sqrt(mean):.0e}, are too {'large' if mean > 1 else 'small'} "
            f"to square in {matrix.dtype}. Rescale them{remedy}."
        )


def check_range(name: str, value: float | None, low: float, high: float = math.inf) -> None:
    if value is None or not (low <= value <= high and math.isfinite(value)):
        bounds = f"at least {low}" if high == math.inf else f"from {low} to {high:,}"
        raise Refusal(f"{flag(name)} must be {bounds}, not {value}.")
