"""FlexiFaCT (Beutel et al., 2014): stochastic gradient descent on the observed cells of coupled data."""

import logging
import re
from dataclasses import dataclass, replace
from typing import Any

import luigi

from matrixops.errors import Refusal, flag
from matrixops.ingest import Needs, Reading, fingerprint, ids, ingest, input_modes, mode_names
from matrixops.job import Runner
from matrixops.matrix import Layout, Matrix
from matrixops.runs.checkpoints import BLOCKS
from matrixops.runs.identity import Identity, Input
from matrixops.sgd.blocking import blocking_job
from matrixops.sgd.paces import paces_job
from matrixops.sgd.problem import Problem, bias_name
from matrixops.store import FileStore
from pipelines.fit import Fit, Iteration
from pipelines.flexifact_problem import Side, pose, shared_modes
from pipelines.flexifact_solver import FlexiFaCTSolver
from pipelines.model import DATA, Model, Setup, Solver, check_range
from tasks.parameters import Location, Real, Text, Whole

log = logging.getLogger("factorflow")

COUPLED = f"{BLOCKS}/coupled"
SUMMED = f"{BLOCKS}/coupled-summed"
TOL = 1e-4


@dataclass(frozen=True, kw_only=True)
class FlexiFaCTModel(Model):
    """A setting that is None follows the data."""

    dtype: str = "float32"
    blocks: int | None = None
    step: float | None = None
    validation: float | None = None
    l1: float = 0.0
    l2: float | None = None
    nonnegative: bool = False
    simplex: str = ""
    biases: bool = False
    coupled: Any = None  # a path, or data in memory
    coupled_columns: str = ""
    coupled_mode: str = ""
    coupled_weight: float | None = None

    needs = Needs(absent="missing", tensors=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        ranges = {"blocks": (1, 1024), "validation": (0, 0.5), "l1": (0,), "l2": (0,)}
        for name, bounds in (ranges | {"step": (0,), "coupled_weight": (0,)}).items():
            if getattr(self, name) is not None:
                self.check_range(name, *bounds)
        for name in ("step", "coupled_weight"):
            if getattr(self, name) == 0:
                raise Refusal(f"{flag(name)} must be above 0.")
        if self.coupled is None and (self.coupled_columns or self.coupled_mode):
            raise Refusal("--coupled is missing. --coupled-columns and --coupled-mode describe that file.")
        self.simplex_by_factor()

    def simplex_by_factor(self) -> dict[str, str]:
        found = [
            re.fullmatch(r"\s*(\w+):(rows|columns)\s*", item) for item in self.simplex.split(",") if item
        ]
        chosen = {match[1].upper(): match[2] for match in found if match}
        if len(chosen) < len(found):
            raise Refusal(
                f"--simplex takes a list like U:rows,V:columns, each factor once, not {self.simplex}."
            )
        return chosen

    def identity(self, source: Any, reading: Reading) -> Identity:
        if self.coupled is None:
            return super().identity(source, reading)
        identity = Model.identity(replace(self, coupled="given"), source, reading)
        path = self.coupled if isinstance(self.coupled, str) else "(in memory)"
        side = Input.of(path, lambda: fingerprint(self.coupled, self._side_reading(reading)))
        return replace(identity, sources=identity.sources | {"coupled": side})

    def _side_reading(self, reading: Reading) -> Reading:
        return Reading(columns=self.coupled_columns, encoding=reading.encoding)

    def prepare(self, runner: Runner, setup: Setup) -> Solver:
        matrix = self.ingest(runner, setup)
        if matrix.minimum == matrix.maximum:
            raise Refusal(
                f"Every value of --data is {matrix.minimum:g}, and to FlexiFaCT the other cells are missing, "
                "so there is nothing to learn.\nUse CP, to which absent cells are zeros."
            )
        side, side_folder = self._side(runner, setup, matrix) if self.coupled is not None else (None, "")
        if not (problem := Problem.open(runner.store)):
            problem = pose(self, matrix, side, setup.cut_for)
            problem.save(runner.store)
        log.info("Blocks in each mode: %d. Jobs in each epoch: %d.", problem.d, _jobs(problem))
        matrices = [matrix, *([side.matrix] if side else [])]
        runner.run([*(blocking_job(problem, *part) for part in enumerate(matrices)), paces_job(problem)])

        # The side data comes last, since it also has the ids that only it mentions.
        modes: dict[str, tuple[str, int]] = {}
        for part, folder in zip(problem.parts, (DATA, side_folder), strict=False):
            modes |= {name: (f"{folder}/matrix", mode) for mode, name in enumerate(part.factors)}
        modes |= {bias_name(name): modes[name] for name, factor in problem.factors.items() if factor.biased}
        return FlexiFaCTSolver(self, matrix, problem, modes, setup.tol)

    def _side(self, runner: Runner, setup: Setup, main: Matrix) -> tuple[Side, str]:
        """The side data, with the shared mode's ids in the main data's order, and its folder."""
        store, reading = runner.store, self._side_reading(setup.reading)
        if store.has(f"{COUPLED}/matrix"):  # the file may be gone
            names = mode_names(Matrix.open(store, f"{COUPLED}/matrix"))
        else:
            names = input_modes(self.coupled, reading)
        main_mode, mode = shared_modes(mode_names(main), names, self.coupled_mode)

        def read(needs: Needs, folder: str) -> Matrix:
            known: dict[int, Any] = {}
            if not store.has(f"{folder}/matrix"):
                known[mode] = ids(store, main, main_mode), "extend"
            layout = Layout(setup.cut_for, self.rank, self.dtype)
            return ingest(
                runner, self.coupled, reading, replace(needs, model=self.name), layout, folder, known
            )

        matrix, folder = read(self.needs, COUPLED), COUPLED
        shared, name = matrix.details["shared"][mode], mode_names(main)[main_mode] or f"mode {main_mode + 1}"
        if not shared:
            raise Refusal(
                f"--coupled shares no id with {name} of --data. Check --coupled-columns and --coupled-mode."
            )
        log.info("Coupled on %s, with %s ids in both.", name, f"{shared:,}")
        zeros = matrix.minimum == matrix.maximum
        if zeros and matrix.details["repeats"]:
            matrix, folder = read(replace(self.needs, absent="zero"), SUMMED), SUMMED
        return Side(matrix, main_mode, mode, zeros), folder


def _jobs(problem: Problem) -> int:
    return problem.subepochs + 2 * any(factor.simplex == "columns" for factor in problem.factors.values())


class FlexiFaCTOptions:
    dtype = Text(description="float32 (default) or float64")
    blocks = Whole(description="in each mode; default: from the size of the data and --memory")
    step = Real(description="a fixed step; default: one that follows the data and adapts")
    validation = Real(description="the share of entries held out to decide when to stop; 0 for none")
    l1 = Real(description="the weight of a penalty that makes the factors sparse")
    l2 = Real(description="the weight, for each entry, of a penalty on its rows; default: follows the noise")
    nonnegative = luigi.BoolParameter(False, description="keep the factors at or above 0")
    simplex = Text(description="factors whose rows or columns sum to 1, such as U:rows,V:columns")
    biases = luigi.BoolParameter(False, description="add a mean and an offset for each id, as ratings need")
    coupled = Location(description="side data that shares one mode with --data")
    coupled_columns = Text(description="--columns for the side data, such as movieId,genres:split,1.0")
    coupled_mode = Text(
        description="the shared mode of --data, by name or from 1; default: the matching name"
    )
    coupled_weight = Real(description="of the side data's squared error; default: evens out the two scales")


class FlexiFaCT(FlexiFaCTOptions, Fit):
    """Fit the observed cells of a matrix or tensor, alone or with side data."""

    model_class = FlexiFaCTModel

    tol = Real(TOL, description="the relative gain of an epoch at which to stop; 0 runs them all")


class FlexiFaCTSubepoch(FlexiFaCTOptions, Iteration):
    """The factors after --epoch E --subepoch S, with one job for each stratum."""

    model_class = FlexiFaCTModel

    iteration = None  # type: ignore[assignment]
    epoch = Whole(1, description="from 1; default 1")
    subepoch = Whole(1, description="from 1; default 1")
    validation = Real(0.0, description="the share of entries held out; default 0")
    l2 = Real(0.0, description="the weight, for each entry, of a penalty on its rows; default 0")
    coupled_weight = Real(1.0, description="of the side data's squared error; default 1")

    def last_step(self) -> int:
        check_range("epoch", self.epoch, 1)
        check_range("subepoch", self.subepoch, 1)
        problem = Problem.open(FileStore(self.out)) if self.out else None
        if not problem:  # no step is done before the data is blocked, so any will do
            return self.subepoch
        check_range("subepoch", self.subepoch, 1, problem.subepochs)
        return (self.epoch - 1) * problem.subepochs + self.subepoch
