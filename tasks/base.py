"""What every task that users call has in common: resources, an engine, and manners on the command line."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import wraps
from importlib.util import find_spec
from typing import Any, ClassVar

import luigi

from matrixops.budget import parse_size
from matrixops.errors import Refusal, explain
from matrixops.storage.paths import check_location, files_at
from matrixops.store import FileStore
from tasks.display import Display, display_for
from tasks.engines.local import DEFAULT_MEMORY, LocalEngine
from tasks.engines.session import Engine, Monitor, Session
from tasks.jobs import JobTask, TaskSession
from tasks.luigi_internals import console
from tasks.luigi_internals.luigid import is_default
from tasks.parameters import Location, Text, Whole

log = logging.getLogger("factorflow")

_display: ContextVar[Display | None] = ContextVar("display", default=None)
_engine: ContextVar[Engine | None] = ContextVar("engine", default=None)


@contextmanager
def _session(engine: Engine, store: FileStore, display: Display) -> Iterator[Session]:
    token, workers = _engine.set(engine), console.core().workers if engine.forks else 1
    display.claim()
    try:
        with engine.session(store) as opened:
            yield TaskSession(store, opened.local, opened.cluster, workers=workers, display=display)
    finally:
        _engine.reset(token)


def require_dask(use: str) -> None:
    if not (find_spec("distributed") and find_spec("cryptography")):
        raise Refusal(f"{use} needs Dask. Install it: pip install 'factorflow[dask]'")


def displayed(run: Callable[[Any], None]) -> Callable[[Any], None]:
    """For a task's run(): shows it and its jobs in Luigi's web UI, with those of any task that it runs."""

    @wraps(run)
    def wrapped(task: "CommandTask") -> None:
        if _display.get():
            return run(task)
        console.start_task(task.command)
        display = display_for(task, task.shown_stages)
        token, cause, is_interrupted = _display.set(display), None, False
        try:
            return run(task)
        except BaseException as error:
            is_interrupted = isinstance(error, KeyboardInterrupt)
            cause = "Interrupted." if is_interrupted else explain(error, task.out) or repr(error)
            raise
        finally:
            _display.reset(token)
            display.close(cause, is_reported=not is_interrupted)

    return wrapped


class CommandTask(luigi.Task):
    out = Location(description="where the output goes: a local path or hdfs://...")
    memory = Text(DEFAULT_MEMORY, significant=False, description="the budget for each process, such as 1GB")
    threads = Whole(significant=False, description="default: the usable cores")
    engine = Text(significant=False, description="local, dask, or hadoop, the default for an hdfs:// --out")

    is_base = True
    shown_stages: ClassVar[tuple[str, ...]] = ()  # of its work, in order, for Luigi's web UI

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.command = console.take_over(self, (CommandTask, JobTask))

    @classmethod
    def get_task_family(cls) -> str:
        """Our abstract tasks stay out of the way of a user's task with the same name."""
        return f"factorflow.{cls.__name__}" if vars(cls).get("is_base") else super().get_task_family()

    def to_str_params(self, only_significant: bool = False, only_public: bool = False) -> dict[str, str]:
        """luigid lists these, so defaults are left out. The id is made from all the significant ones."""
        given = super().to_str_params(only_significant, only_public)
        return {name: text for name, text in given.items() if only_significant or not is_default(self, name)}

    @property
    def is_command(self) -> bool:
        return self.command is not None and self.command.task_id == self.task_id

    @property
    def place(self) -> str:
        """--out, resolved even where a subclass gives it as a plain attribute."""
        return check_location("out", self.out)

    def default_engine(self) -> str:
        return "hadoop" if files_at(self.place).reaches_cluster else "local"

    @property
    def is_stepwise(self) -> bool:
        return getattr(self, "plan", None) == "stepwise"

    def session(self, store: FileStore) -> AbstractContextManager[Session]:
        """Each job is a Luigi task. A task that another one runs shares its engine, and so its workers."""
        display = _display.get() or Display(self)
        return _session(_engine.get() or self._new_engine(display), store, display)

    def _new_engine(self, monitor: Monitor) -> Engine:
        local = LocalEngine.within(self.threads, parse_size(self.memory))
        if (name := self.engine or self.default_engine()) == "local":
            return local
        if name == "dask":
            require_dask("--engine dask")
            from tasks.engines.dask.engine import DaskEngine

            return DaskEngine(local, monitor)
        if name != "hadoop":
            raise Refusal(f"--engine is local, hadoop or dask, not {name}.")
        if not files_at(self.place).reaches_cluster:
            raise Refusal("--engine hadoop needs an hdfs:// --out, where the cluster can reach the blocks.")
        from tasks.engines.hadoop.engine import HadoopEngine

        hadoop = HadoopEngine.configured(local)
        if self.is_stepwise or not hadoop.settings.resident:
            return hadoop
        require_dask("Keeping workers on Hadoop")
        from tasks.engines.hadoop.resident import ResidentEngine

        return ResidentEngine(hadoop, monitor)

    def show(self, message: str, fraction: float | None = None) -> None:
        """Tell Luigi's web UI how far the task is."""
        if not (display := _display.get()):
            return
        if display.task is self:
            display.show(message, fraction)
        else:  # the fraction is that of the task that runs this one
            inner = str(self.out).removeprefix(f"{display.out}/")
            display.show(f"{inner}: {message}", display.root.fraction)

    def show_stage(self, stage: str) -> None:
        """Tell Luigi's web UI which of its `shown_stages` the task is in."""
        if display := _display.get():
            display.enter(stage)

    def announcement(self) -> str:
        """What the command prints at its end."""
        return f"Output: {self.out}"

    def on_failure(self, error: BaseException) -> str:
        if not (explanation := explain(error, self.out)):
            return super().on_failure(error)
        log.error("error: %s", explanation)
        return explanation


@CommandTask.event_handler(luigi.Event.PROCESS_FAILURE)
def _tell_death(task: CommandTask, message: str) -> None:
    if task.is_command:  # Luigi logs this below the level that a command shows
        log.error("error: %s. The same command continues the run.", message)


@CommandTask.event_handler(luigi.Event.SUCCESS)
@CommandTask.event_handler(luigi.Event.DEPENDENCY_PRESENT)
def _announce(task: CommandTask) -> None:
    if task.is_command:
        print(task.announcement(), flush=True)
