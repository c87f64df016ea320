"""The seam between jobs and what runs them. An engine knows no algebra."""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from matrixops.job import Job
from matrixops.storage.stores import Store

Costs = dict[str, dict[str, float]]


class Monitor:
    """Hears how a running job, or an engine, is doing. This one tells nobody."""

    def progress(self, fraction: float) -> None:
        pass

    def link(self, url: str) -> None:
        pass

    def workers(self, count: int) -> None:
        pass


class Engine(Protocol):
    @property
    def forks(self) -> bool:
        """Whether Luigi's --workers should run its jobs side by side, each from a process of its own."""

    @property
    def memory(self) -> int: ...

    def session(self, store: Store) -> AbstractContextManager["Session"]:
        """Start whatever runs the jobs, and stop it when the context ends. The calls below need that."""

    def run(self, job: Job, store: Store, monitor: Monitor) -> int:
        """Publish the job's folder, or raise and leave none. Returns the bytes shuffled."""

    def resident(self, store: Store) -> AbstractContextManager[Store]:
        """A store in the engine's memory that also reads `store`; `store` itself if the engine has none."""


@dataclass
class Session:
    """An open engine and a store. It runs jobs one after another, and keeps account of what they cost."""

    store: Store
    local: Engine  # this process's threads
    cluster: Engine | None = None
    costs: Costs = field(default_factory=dict)

    @property
    def memory(self) -> int:
        return self.local.memory

    def run(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            if not self.store.has(job.folder):
                self.charge(job, *self.run_job(job, Monitor()))

    @contextmanager
    def resident(self) -> Iterator["Session"]:
        with (self.cluster or self.local).resident(self.store) as store:
            yield self if store is self.store else Session(store, self.local, self.cluster, self.costs)

    def within(self, store: Store) -> "Session":
        return Session(store, self.local)

    def run_job(self, job: Job, monitor: Monitor) -> tuple[float, int]:
        """Seconds taken and bytes shuffled."""
        engine = self.cluster if self.cluster and not job.on_driver else self.local
        started = time.perf_counter()
        shuffled = engine.run(job, self.store, monitor)
        return time.perf_counter() - started, shuffled

    def charge(self, job: Job, seconds: float, shuffled: int) -> None:
        cost = self.costs.setdefault(f"{job.kind}: {job.label}", {"jobs": 0, "seconds": 0, "shuffled": 0})
        cost["jobs"] += 1
        cost["seconds"] += seconds
        cost["shuffled"] += shuffled
