"""What the loop asks of a solver, and what it gives one."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from matrixops.errors import Refusal
from matrixops.ingest import Reading, ingest
from matrixops.job import Runner
from matrixops.matrix import Layout, Matrix
from matrixops.phases import Limits
from matrixops.runs.folder import DATA
from matrixops.runs.state import State
from pipelines.models.base import Model
from pipelines.summary import Summary


@dataclass(frozen=True)
class Setup:
    """A model's data, and the choices that do not change its mathematics."""

    source: Any  # a path, or data in memory
    reading: Reading
    limits: Limits  # with the budget that the run began with, which fixes the blocks and the order of sums
    tol: float
    confirm: Callable[[str], None] = lambda name: None  # see Identity.confirm

    def layout(self, model: Model) -> Layout:
        return Layout(self.limits.memory, model.width, model.dtype)

    def ingest(self, runner: Runner, model: Model, folder: str = DATA) -> Matrix:
        choices = self.reading, model.named_needs, self.layout(model)
        matrix = ingest(runner, self.source, *choices, folder, confirm=lambda: self.confirm("data"))
        check_scale(matrix)
        return matrix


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

    def finish(self, runner: Runner, state: State, folder: str) -> tuple[State, Summary]:
        """The factors as users get them, and the solver's part of the summary, with `relative_error`."""


def check_scale(matrix: Matrix) -> None:
    """Every fit sums squares in the dtype, and needs room on both sides of them."""
    limits, remedy = np.finfo(matrix.dtype), ", or use --dtype float64" * (matrix.dtype == "float32")
    mean = matrix.squares / matrix.entries
    if matrix.squares > float(limits.max) / 1e4 or mean < float(limits.tiny) * 1e8:
        raise Refusal(
            f"The values of --data, around {math.sqrt(mean):.0e}, are too {'large' if mean > 1 else 'small'} "
            f"to square in {matrix.dtype}. Rescale them{remedy}."
        )
