"""The two kinds of task that a model can have: a whole fit, and a given number of its paper's steps."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import luigi

from matrixops.errors import Refusal, flag
from matrixops.runs.checkpoints import checkpoint
from matrixops.runs.folder import RESULT, RunFolder
from matrixops.runs.identity import edition_of
from matrixops.runs.state import State
from matrixops.sgd.problem import Problem
from matrixops.store import FileStore
from pipelines.commands.base import GoalTask
from pipelines.commands.progress import Narrator
from pipelines.commands.reading import ReadingOptions
from pipelines.fitting.goals import UpToStep, WholeFit
from pipelines.fitting.loop import Progress
from pipelines.models.base import ITERATIONS, TOL_HELP, Model
from pipelines.models.options import Option, check_range, options_of
from pipelines.results.export import REPORT, topic_lines
from pipelines.results.reading import read_summary
from pipelines.summary import shortcoming
from tasks.parameters import Location, Locations, Parts, Real, Reals, Switch, Text, Texts, Whole
from tasks.targets import target

log = logging.getLogger("factorflow")

PARAMETERS = {bool: Switch, int: Whole, float: Real, str: Text}
REPEATED: dict[Any, type[luigi.Parameter]] = {Location: Locations, Real: Reals, Text: Texts}


def parameter(option: Option, description: str, default: Any = None) -> luigi.Parameter | None:
    """Left at None, it takes the model's default. An option of any other type needs a parameter by hand."""
    kind = Location if option.is_path else PARAMETERS.get(option.type)
    kind = REPEATED[kind] if option.repeats else kind
    return kind(default, description=description.replace("%", "%%")) if kind else None


def add_parameter(task: type[luigi.Task], name: str, made: Any) -> None:
    if made:
        made.is_from_model = True  # so a subclass with another model replaces it, unlike one written by hand
        made.__set_name__(task, name)
        setattr(task, name, made)


class ModelTask(ReadingOptions, GoalTask):
    """A subclass that names a `model_class` gets a parameter for each of its options."""

    model_class: ClassVar[type[Model]]
    is_base = True
    shown_stages: ClassVar[tuple[str, ...]] = ("Prepare", "Start", "Iterate")
    follows_paper: ClassVar[bool] = False
    models: ClassVar[list[type[Model]]] = []  # of all subclasses

    data = Parts(description="a file, folder or pattern, local or hdfs://...; may be repeated")

    def __init_subclass__(cls) -> None:
        if model := vars(cls).get("model_class"):
            cls.models.append(model)
            cls.__doc__ = cls.__doc__ or model.__doc__
            for name, made in cls.parameters_for(model).items():
                if not hasattr(cls, name) or hasattr(getattr(cls, name), "is_from_model"):
                    add_parameter(cls, name, made)

    @classmethod
    def parameters_for(cls, model: type[Model]) -> dict[str, luigi.Parameter | None]:
        fixed = model.paper if cls.follows_paper else {}
        return {
            name: parameter(option, model.help(name, fixed.get(name, option.default)), fixed.get(name))
            for name, option in options_of(model).items()
        }

    def model(self) -> Model:
        """A run that is there already keeps the defaults of the release that made it."""
        options = options_of(self.model_class)
        for name in self.get_param_names(include_significant=True):
            is_setting = isinstance(
                vars(self.model_class).get(name, ()), int | float | str | None
            )  # no method
            if is_setting and name not in options and name not in vars(Model):
                raise Refusal(
                    f"{flag(name)} would not reach {self.model_class.__name__}. "
                    f"Give its field a type, as in `{name}: float = {getattr(self.model_class, name)}`."
                )
        given: dict[str, Any] = {name: getattr(self, name, None) for name in options}
        for name in (
            name for name in options if options[name].is_path
        ):  # a subclass may give plain attributes
            given[name] = Locations().normalize(given[name])
        return self.model_class.of(given, edition_of(RunFolder(self.place).record()))

    def _request(self) -> tuple[Any, ...]:
        """The fields that both kinds of goal begin with."""
        if self.plan not in ("stepwise", "fused"):
            raise Refusal(f"--plan is stepwise or fused, not {self.plan}.")
        source = self.path_of("data")
        return self.place, self.model(), source, self.reading(), self.plan == "fused", self.progress

    @contextmanager
    def progress(self, steps: int) -> Iterator[Progress]:
        """A bar on the command line, and a message in Luigi's web UI."""
        from tqdm import tqdm
        from tqdm.contrib.logging import logging_redirect_tqdm

        pause = 0.1 if sys.stderr.isatty() else 10  # a log file needs few lines
        bar = tqdm(desc=self.task_family, disable=not self.is_command, mininterval=pause, delay=1e-9)
        narrator = Narrator(steps, may_converge=bool(getattr(self, "tol", 0)))

        def update(state: State, limit: int) -> None:
            objective = f"objective {state.history[-1]:.6g}" if state.history else ""
            bar.total = limit // steps
            bar.set_postfix_str(objective, refresh=False)
            bar.update(state.step // steps - bar.n)
            self.show_stage("Iterate")
            self.show(narrator.tell(state, limit), state.step / max(limit, 1))

        self.show_stage("Start")
        with bar, logging_redirect_tqdm([log] if self.is_command else []):
            yield update
        self.show_stage("Export")


class Iteration(ModelTask):
    """The factors after --iteration N of the paper's rule."""

    is_base = follows_paper = True

    iteration = Whole(1, description="how many iterations in all; default 1")
    plan = Text("stepwise", significant=False, description="stepwise (the paper's jobs) or fused")

    def last_step(self) -> int:
        check_range("iteration", self.iteration, 0)
        return self.iteration

    def goal(self) -> UpToStep:
        return UpToStep(*self._request(), step=self.last_step)

    def output(self) -> luigi.Target:
        return target(f"{self.place}/{checkpoint(self.last_step())}")

    def announcement(self) -> str:
        return f"Factors: {self.output().path}\nRead them with pipelines.load({self.place!r})."


class Subepoch(Iteration):
    """The factors after --epoch E --subepoch S, with one job for each stratum."""

    is_base = True

    iteration = None  # type: ignore[assignment]
    epoch = Whole(1, description="from 1; default 1")
    subepoch = Whole(1, description="from 1; default 1")

    def last_step(self) -> int:
        check_range("epoch", self.epoch, 1)
        check_range("subepoch", self.subepoch, 1)
        if not (problem := Problem.open(FileStore(self.place))):
            return self.subepoch  # no step is done before the data is blocked, so any will do
        check_range("subepoch", self.subepoch, 1, problem.subepochs)
        return (self.epoch - 1) * problem.subepochs + self.subepoch


class Fit(ModelTask):
    """A fit until --tol or --iterations, and its result folder."""

    is_base = True
    shown_stages = (*ModelTask.shown_stages, "Export")

    iterations = Whole(ITERATIONS, description=f"the upper limit; default {ITERATIONS}")
    plan = Text("fused", significant=False, description="fused or stepwise (the paper's jobs)")

    @classmethod
    def parameters_for(cls, model: type[Model]) -> dict[str, luigi.Parameter | None]:
        tol = Real(model.tol, description=f"{TOL_HELP}; default {model.tol:g}")
        known = {
            "labels": Location(
                description="ids and their known labels, to compare with the clusters in the report"
            ),
            "label_columns": Text(
                description="the columns of --labels with the id and the label; default 1,2"
            ),
        }
        return super().parameters_for(model) | {"tol": tol} | (known if model.memberships else {})

    def goal(self) -> WholeFit:
        labels = self.path_of("labels") if self.model_class.memberships and self.labels else None
        known: Any = {"labels": labels, "label_columns": getattr(self, "label_columns", None) or ""}
        return WholeFit(*self._request(), iterations=self.iterations, tol=self.tol, **known)

    def output(self) -> luigi.Target:
        return target(f"{self.place}/{RESULT}")

    def announcement(self) -> str:
        summary = read_summary(FileStore(self.place))
        assert summary
        ending = "Converged" if summary["converged"] else "Stopped"
        held_out = f" and held-out RMSE {summary['held_out'][-1]:.5g}" if summary.get("held_out") else ""
        lines = [
            f"{ending} after {summary['iterations']} iterations, "
            f"with relative error {summary['relative_error']:.5g}{held_out}.",
            shortcoming(summary),
            f"Result: {self.output().path} (open {REPORT})",
            *topic_lines(summary["top"]),
        ]
        return "\n".join(filter(None, lines))
