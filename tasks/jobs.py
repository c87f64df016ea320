"""Each job as a Luigi task with its own target.

The jobs of one step are scheduled in this process, by a worker of their own inside the running task that the
user asked for. Had that task yielded them, Luigi would keep and rescan every finished one, a long fit would
slow down, and no job could start while luigid was away.
"""

import multiprocessing
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import luigi
from luigi.scheduler import Scheduler
from luigi.task_status import DONE, FAILED, RUNNING
from luigi.worker import Worker

from matrixops.errors import Failure, explain
from matrixops.job import Job
from matrixops.store import FileStore
from tasks.display import Display
from tasks.engines.session import Monitor, Session
from tasks.luigi_internals import console
from tasks.targets import target

WINDOW = 64  # jobs scheduled at once; Luigi scans all pending tasks to pick each next one

# The user's [worker] settings are meant for their own worker.
WORKER = {
    "no_install_shutdown_handler": True,
    "keep_alive": False,
    "ping_interval": threading.TIMEOUT_MAX,
    "timeout": 0,
    "task_limit": WINDOW,
    "send_failure_email": False,
    "force_multiprocessing": False,
    "cache_task_completion": False,
}

Tell = Callable[[tuple[str, dict[str, Any]]], None]  # takes a job's folder, and news of it


class JobTask(luigi.Task, Monitor):
    task_namespace = "factorflow"

    computes = luigi.Parameter()
    folder = luigi.Parameter()

    job: Job
    runner: Session
    upstream: list["JobTask"]
    tell: Tell
    command: console.Command | None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle cannot find a class of task_class() by its name."""
        return _new_task, (type(self).__name__, self.computes, self.folder), vars(self)

    def requires(self) -> list["JobTask"]:
        return self.upstream

    def output(self) -> luigi.Target:
        return target(self.folder)

    def run(self) -> None:
        console.start_task(self.command)
        self._report(status=RUNNING)
        self._report(outcome=self.runner.run_job(self.job, self), status=DONE, fraction=None)

    def on_failure(self, error: BaseException) -> str:
        known = explain(error, self.folder)
        explanation = known or super().on_failure(error)
        outcome = error if known else Failure(f"{self} failed: {error!r}")
        self._report(outcome=outcome, status=FAILED, error=explanation)
        return explanation

    def progress(self, fraction: float) -> None:
        self._report(fraction=fraction)

    def link(self, url: str) -> None:
        self._report(link=url)

    def _report(self, **news: Any) -> None:
        self.tell((self.folder, news))


@cache
def task_class(kind: str) -> type[JobTask]:
    """Luigi names a task by its class, so each kind of job has its own: MM1, MM2Product, Update..."""
    return type(kind, (JobTask,), {"__module__": __name__})


def _new_task(kind: str, computes: str, folder: str) -> JobTask:
    """It bypasses Luigi's instance cache, which would keep every task of a long fit."""
    return type.__call__(task_class(kind), computes=computes, folder=folder)


@contextmanager
def _from_workers(hear: Tell) -> Iterator[Tell]:
    """A way for other processes to call `hear` in this process."""
    queue: Any = multiprocessing.SimpleQueue()

    def listen() -> None:
        for message in iter(queue.get, None):
            hear(message)

    listener = threading.Thread(target=listen, name="news", daemon=True)
    listener.start()
    try:
        yield queue.put
    finally:
        queue.put(None)
        listener.join()
        queue.close()


@dataclass
class ShownSession(Session):
    """Runs jobs in an engine's memory, where they are too short to be tasks, and shows them all the same."""

    folder: FileStore = field(kw_only=True)
    display: Display = field(kw_only=True)

    def run(self, jobs: Sequence[Job]) -> None:
        self.display.plan(jobs, self.folder, {job.folder for job in jobs if self.store.has(job.folder)})
        super().run(jobs)

    def run_job(self, job: Job, monitor: Monitor) -> tuple[float, int]:
        self.display.update(path := self.folder.path(job.folder), status=RUNNING)
        cost = super().run_job(job, monitor)
        self.display.update(path, status=DONE)
        return cost


@dataclass
class TaskSession(Session):
    """Runs jobs as Luigi tasks."""

    store: FileStore
    display: Display = field(kw_only=True)
    workers: int = 1

    def run(self, jobs: Sequence[Job]) -> None:
        done = {job.folder for job in jobs if self.store.has(job.folder)}
        self.display.plan(jobs, self.store, done)
        missing = [job for job in jobs if job.folder not in done]
        for start in range(0, len(missing), WINDOW):
            self._run_window(missing[start : start + WINDOW])

    @contextmanager
    def resident(self) -> Iterator[Session]:
        with super().resident() as plain:
            if plain is self or not self.display.is_watched:
                yield plain
            else:
                yield ShownSession(**vars(plain), folder=self.store, display=self.display)

    def _run_window(self, jobs: list[Job]) -> None:
        outcomes: dict[str, Any] = {}

        def hear(message: tuple[str, dict[str, Any]]) -> None:
            folder, news = message
            outcomes[folder] = news.pop("outcome", None)
            self.display.update(folder, **news)

        tasks: dict[str, JobTask] = {}
        with _from_workers(hear) if self.workers > 1 else nullcontext(hear) as tell:
            for job in jobs:
                tasks[job.folder] = self._task(job, tasks, tell)
            required = {upstream.task_id for task in tasks.values() for upstream in task.upstream}
            with Worker(Scheduler(record_task_history=False), "jobs", self.workers, **WORKER) as worker:
                for task in tasks.values():
                    if task.task_id not in required:
                        worker.add(task)
                worker.run()

        for task in tasks.values():
            if isinstance(outcome := outcomes.get(task.folder), BaseException):
                raise outcome
            if outcome:
                self.charge(task.job, *outcome)
        for task in tasks.values():
            if not self.store.has(task.job.folder):
                raise Failure(f"{task} did not finish. The same command continues from it.")

    def _task(self, job: Job, earlier: dict[str, JobTask], tell: Tell) -> JobTask:
        task = _new_task(job.kind, job.label, self.store.path(job.folder))
        task.job, task.tell, task.command = job, tell, console.command
        task.runner = Session(self.store, self.local, self.cluster)
        task.upstream = [
            earlier[folder] for folder in dict.fromkeys(job.inputs.values()) if folder in earlier
        ]
        return task
