"""The two kinds of task that every model has: a whole fit, and a given number of its paper's steps."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from typing import Any, ClassVar

import luigi

from matrixops.errors import DamagedBlock, Refusal
from matrixops.phases import Limits
from matrixops.runs.checkpoints import Checkpoints, checkpoint
from matrixops.runs.folder import RESULT
from matrixops.runs.identity import Identity
from matrixops.runs.state import State
from matrixops.storage.paths import on_hdfs
from matrixops.store import FileStore
from pipelines.export import REPORT, is_half_replaced, topic_lines
from pipelines.fitting import Fitting, Progress
from pipelines.loading import answers, has_ids, read_summary, verify_result
from pipelines.model import Model, Setup, check_range
from pipelines.reading import ReadingOptions
from tasks.jobs import TaskSession
from tasks.parameters import Location, Real, Text, Whole
from tasks.root import RootTask
from tasks.targets import target

log = logging.getLogger("factorflow")

TOL = 3e-5
CLUSTERING_TOL = 1e-6  # labels still move when the error, most of which no clustering explains, barely does


class ModelTask(ReadingOptions, RootTask):
    """An option that is left out takes the default of the model's field of the same name."""

    model_class: ClassVar[type[Model]]
    is_base = True

    data = Location(description="a file or folder, local or hdfs://...")
    rank = Whole(description="the number of components")
    seed = Whole(description="of the start; default 0")
    init = Text(description="a method such as random, a folder of <factor>.npy, or an earlier run")
    dtype = Text(description="float64 or float32")
    plan = Text(significant=False, description="stepwise (the paper's jobs) or fused")

    def model(self) -> Model:
        options = {field.name: getattr(self, field.name, None) for field in fields(self.model_class)}
        settings: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        return self.model_class(**settings | {"rank": self.rank})

    def identity(self) -> Identity:
        if self.plan not in ("stepwise", "fused"):
            raise Refusal(f"--plan is stepwise or fused, not {self.plan}.")
        path = self.data_path(self.data)
        return self.model().identity(path, self.reading())

    def fitting(self, runner: TaskSession, cut_for: int, tol: float) -> Fitting:
        limits = Limits(runner.memory, fused=self.plan == "fused")
        setup = Setup(self.data_path(self.data), self.reading(), limits, cut_for, tol)
        return Fitting(runner, self.model(), setup)

    @contextmanager
    def progress(self, steps: int) -> Iterator[Progress]:
        """A bar on the command line, and a message in Luigi's web UI."""
        from tqdm import tqdm
        from tqdm.contrib.logging import logging_redirect_tqdm

        pause = 0.1 if sys.stderr.isatty() else 10  # a log file needs few lines
        bar = tqdm(desc=self.task_family, disable=not self.is_command, mininterval=pause, delay=1e-9)

        def update(state: State, limit: int) -> None:
            objective = f"objective {state.history[-1]:.6g}" if state.history else ""
            bar.total = limit // steps
            bar.set_postfix_str(objective, refresh=False)
            bar.update(state.step // steps - bar.n)
            message = f"iteration {state.step // steps} of {limit // steps}, {objective}"
            self.show(message.removesuffix(", "), state.step / max(limit, 1))

        with bar, logging_redirect_tqdm([log] if self.is_command else []):
            yield update


class Iteration(ModelTask):
    """The factors after --iteration N of the paper's rule."""

    is_base = True

    iteration = Whole(1, description="how many iterations in all; default 1")
    init = Text(
        "random", description="a method (default: random), a folder of <factor>.npy, or an earlier run"
    )
    plan = Text("stepwise", significant=False, description="stepwise (the paper's jobs) or fused")

    def last_step(self) -> int:
        check_range("iteration", self.iteration, 0)
        return self.iteration

    def identity(self) -> Identity:
        with suppress(DamagedBlock):  # is_done() meets it again, where it can be repaired
            self.last_step()
        return super().identity()

    def output(self) -> luigi.Target:
        return target(f"{self.out}/{checkpoint(self.last_step())}")

    def is_done(self, store: FileStore) -> bool:
        if not store.has(checkpoint(self.last_step())):
            return False
        if not on_hdfs(store.root):  # HDFS keeps its own checksums
            return has_ids(store, Checkpoints(store).verify(self.last_step()).modes)
        return True

    def work(self, runner: TaskSession, cut_for: int) -> None:
        with self.fitting(runner, cut_for, tol=0) as fitting, self.progress(fitting.solver.steps) as progress:
            fitting.advance(self.last_step(), progress)

    def announcement(self) -> str:
        return f"Factors: {self.output().path}\nRead them with pipelines.load({self.out!r})."


class Fit(ModelTask):
    """A fit until --tol or --iterations, and its result folder."""

    is_base = True

    iterations = Whole(200, description="the upper limit")
    tol = Real(TOL, description="the relative change of the objective at which to stop; 0 runs them all")
    plan = Text("fused", significant=False, description="fused or stepwise (the paper's jobs)")

    def identity(self) -> Identity:
        check_range("iterations", self.iterations, 1)
        check_range("tol", self.tol, 0)
        return super().identity()

    def output(self) -> luigi.Target:
        return target(f"{self.out}/{RESULT}")

    def is_done(self, store: FileStore) -> bool:
        if (summary := read_summary(store)) is None or not answers(summary, self.iterations, self.tol):
            return False
        if is_half_replaced(store) or summary["files"].keys() - store.names(RESULT):
            return False
        return not _damage(store, summary) and has_ids(store, summary["modes"])

    def work(self, runner: TaskSession, cut_for: int) -> None:
        store = FileStore(self.out)
        if (summary := read_summary(store)) and (damage := _damage(store, summary)):
            log.warning("%s Exporting it again.", damage)
        with self.fitting(runner, cut_for, self.tol) as fitting:
            with self.progress(fitting.solver.steps) as progress:
                state = fitting.advance(self.iterations * fitting.solver.steps, progress)
            fitting.finish(state)

    def announcement(self) -> str:
        summary = read_summary(FileStore(self.out))
        assert summary
        ending = "Converged" if summary["converged"] else "Stopped"
        held_out = f" and held-out RMSE {summary['held_out'][-1]:.5g}" if summary.get("held_out") else ""
        lines = [
            f"{ending} after {summary['iterations']} iterations, "
            f"with relative error {summary['relative_error']:.5g}{held_out}.",
            f"Result: {self.output().path} (open {REPORT})",
            *topic_lines(summary["top"]),
        ]
        return "\n".join(lines)


def _damage(store: FileStore, summary: dict[str, Any]) -> DamagedBlock | None:
    try:
        verify_result(store, summary)
    except DamagedBlock as damage:
        return damage
    return None
