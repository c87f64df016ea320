"""The papers' scaling experiments: the time of one iteration as one quantity grows."""

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.inputs import planted
from benchmarks.measuring import THREADS, Row, luigi
from matrixops.ingest import Reading
from matrixops.phases import Limits
from matrixops.storage.scratch import ScratchStore
from pipelines.fitting.loop import Fitting
from pipelines.fitting.solver import Setup
from pipelines.models.base import Model
from pipelines.models.convex import ConvexNMFModel
from pipelines.models.flexifact import FlexiFaCTModel
from pipelines.models.nmf import NMFModel
from pipelines.models.tri import TriFactorizationModel
from tasks.engines.local import LocalEngine

MEMORY = 2**32


@contextmanager
def fitting(model: Model, source: Any) -> Iterator[Fitting]:
    with ScratchStore(2 * MEMORY) as store:
        setup = Setup(source, Reading(), Limits(MEMORY), tol=0)
        with LocalEngine(THREADS, MEMORY).session(store) as session, Fitting(session, model, setup) as opened:
            yield opened


def _iteration(model: Model, source: Any) -> float:
    """The median of three, after one that may compile."""
    moments = {}
    with fitting(model, source) as fit:
        steps = fit.solver.steps
        fit.advance(4 * steps + 1, lambda state, _: moments.setdefault(state.step, time.perf_counter()))
    return statistics.median(b - a for a, b in pairwise(moments[n * steps] for n in range(1, 5)))


def matrices(folder: Path, size: float) -> Iterator[Row]:
    usual, data, made = {"m": 2**20, "δ": 2**-7, "k": 8}, folder / "data", None
    varied = {"m": range(12, 25, 2), "δ": range(-10, -4), "k": range(3, 8)}
    for quantity, powers in varied.items():
        for value in (2**power for power in powers):
            rows, density, rank = (usual | {quantity: value}).values()
            if made != (made := (rows, density)):
                luigi("Generate", data, rows=max(round(rows * size), 256), columns=2**11, density=density)
            start = {"rank": rank, "init": "random"}
            for model in (
                NMFModel(solver="mu", **start),
                ConvexNMFModel(cluster="columns", **start),
                TriFactorizationModel(**start),
            ):
                yield {"panel": quantity, "line": model.name, "x": value, "y": _iteration(model, str(data))}


def tensors(_: Path, size: float) -> Iterator[Row]:
    usual = {"rank": 32, "entries": 2 * 10**6, "dimension": 10**4}
    varied = {
        "rank": [8, 16, 32, 64, 128],
        "entries": [10**6, 3 * 10**6, 10**7, 3 * 10**7],
        "dimension": [10**3, 10**4, 10**5, 10**6],
    }
    for quantity, values in varied.items():
        for value in values:
            rank, entries, dimension = (usual | {quantity: value}).values()
            tensor = planted((dimension,) * 3, round(entries * size)).sparse()
            seconds = _iteration(FlexiFaCTModel(rank=rank, validation=0), tensor)
            yield {"panel": quantity, "line": "FlexiFaCT", "x": value, "y": seconds}
