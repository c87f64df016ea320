"""What jobs cost on a real cluster, by the clock and by Hadoop's own counters."""

import statistics
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.copying import copy
from benchmarks.measuring import THREADS, Row, timed
from matrixops.ingest import Reading
from matrixops.ingest.synthetic import Recipe, generate
from matrixops.job import Job, reference
from matrixops.matrix import Layout
from matrixops.phases import Limits
from matrixops.runs.folder import DATA
from matrixops.runs.state import State
from matrixops.storage.hdfs import connect
from matrixops.store import FileStore
from pipelines.fitting.loop import solver_for
from pipelines.fitting.solver import Setup, Solver
from pipelines.models.base import Model
from pipelines.models.convex import ConvexNMFModel
from pipelines.models.cp import CPModel
from pipelines.models.flexifact import FlexiFaCTModel
from pipelines.models.nmf import NMFModel
from pipelines.models.tri import TriFactorizationModel
from tasks.engines.hadoop.engine import HadoopEngine
from tasks.engines.local import LocalEngine
from tasks.engines.session import Session

MEMORY = 2**31
START: dict[str, Any] = {"rank": 8, "init": "random"}
MU = NMFModel(solver="mu", **START)


class Bench:
    """Generated data in an HDFS folder, and an engine that notes what each job costs."""

    def __init__(self, folder: str, recipe: Recipe) -> None:
        self.local = LocalEngine(THREADS, MEMORY)
        self.engine = HadoopEngine.configured(self.local)
        self.jobs: list[tuple[Job, float, int]] = []
        self.runner = Session(FileStore(folder), self.local, self)
        self.driver = Session(self.runner.store, self.local)  # for what is not measured
        generate(self.driver, recipe, Layout(MEMORY, START["rank"], "float64"), DATA)

    def run(self, job: Job, store: Any, monitor: Any) -> int:
        started = time.perf_counter()
        shuffled = self.engine.run(job, store, monitor)
        self.jobs.append((job, time.perf_counter() - started, shuffled))
        return shuffled

    def solver(self, model: Model, fused: bool = True) -> Solver:
        return solver_for(model, self.driver, Setup("generated", Reading(), Limits(MEMORY, fused), 0))

    def step(self, solver: Solver, state: State) -> tuple[State, float]:
        """With the driver's own work. `jobs` then holds this step's."""
        self.jobs, started = [], time.perf_counter()
        return solver.step(self.runner, state, uuid.uuid4().hex), time.perf_counter() - started

    def warm(self, solver: Solver) -> State:
        """The state after a first step, which compiles the workers' kernels."""
        return self.step(solver, solver.start(self.driver, uuid.uuid4().hex))[0]

    @property
    def megabytes(self) -> float:
        return sum(shuffled for *_, shuffled in self.jobs) / 1e6


@contextmanager
def bench(shape: list[int], entries: float, **planted: Any) -> Iterator[Bench]:
    folder = f"hdfs:///tmp/factorflow-benchmark-{uuid.uuid4().hex}"
    try:
        yield Bench(folder, Recipe(shape, round(entries), **planted))
    finally:
        connect(folder).remove(folder)


def table_3(_: Path, size: float) -> Iterator[Row]:
    """At the size of Table III in Sun, Li and Rishe (2010): 2^22 x 2^12, density 2^-7, rank 8."""

    def row(plan: str, job: str, seconds: float, megabytes: float) -> Row:
        return {"Plan": plan, "Job": job, "Seconds": seconds, "Shuffled MB": megabytes}

    with bench([round(2**22 * size), 2**12], 2**27 * size) as on:
        state = on.warm(on.solver(MU))
        for plan, times in {"stepwise": 1, "fused": 3}.items():
            solver = on.solver(MU, plan == "fused")
            seconds = statistics.median(on.step(solver, state)[1] for _ in range(times))
            for job, job_seconds, shuffled in on.jobs if plan == "stepwise" else ():
                yield row(plan, f"`{job.kind}: {job.label}`", job_seconds, shuffled / 1e6)
            yield row(plan, "**the iteration**", seconds, on.megabytes)
        fused, F = on.jobs[-1][0], state.factors["F"]
        inputs = {"X": solver.matrix.folder, F.name: F.folder}
        job = Job(
            "Copy", "", "copy", reference(copy), fused.maps, inputs=inputs, arguments=F.name, peak=fused.peak
        )
        copies = (timed(partial(on.runner.run, [replace(job, folder=f"copy-{n}")])) for n in range(3))
        yield row("none", "only read X and F, and write F", statistics.median(copies), 0.0)


def models(_: Path, size: float) -> Iterator[Row]:
    on_matrix = {
        "NMF mu": MU,
        "NMF mu, stepwise": MU,
        "NMF hals": NMFModel(**START),
        "NMF kl": NMFModel(loss="kl", **START),
        "ConvexNMF": ConvexNMFModel(cluster="columns", **START),
        "TriFactorization": TriFactorizationModel(**START),
    }
    on_tensor = {
        "CP": CPModel(**START),
        "FlexiFaCT subepoch": FlexiFaCTModel(blocks=2, validation=0, **START),
    }
    for shape, chosen in [([2**18, 2**11], on_matrix), ([2**14, 2**11, 2**6], on_tensor)]:
        with bench(shape, 2**22 * size, rank=8) as on:
            for name, model in chosen.items():
                state = on.warm(on.solver(model))
                seconds = on.step(on.solver(model, fused="stepwise" not in name), state)[1]
                yield {"Model": name, "Jobs": len(on.jobs), "Seconds": seconds, "Shuffled MB": on.megabytes}


def reducers(_: Path, size: float) -> Iterator[Row]:
    """The matrix is wide, because at Table III's width G is one block, for one reducer."""
    with bench([2**15, 2**15 + 1], 2**23 * size) as on:
        state = on.warm(solver := on.solver(MU))
        for count in (1, 2, 4, 8):
            # With one map, one reducer would share its JVM, and the counts would not compare.
            on.engine = replace(on.engine, settings=replace(on.engine.settings, maps=2, reducers=count))
            yield {"panel": "reducers", "line": "NMF", "x": count, "y": on.step(solver, state)[1]}
