"""The one shape of work: a map over blocks, then an optional reduce by key.

    def mapper(context, index):            # once for each index below job.maps
        context.write("F", index, block)   # straight to the job's folder
        yield key, block                   # or through the shuffle; a map-only job's mapper returns None

    def reducer(context, key, records):    # once for each key below job.keys, even with no records
        context.write("G", key, block)

Records arrive in order of map index, then of emission, on every engine. That fixes the order of sums.
Where a job has a combiner, an engine may first add the records in a tree that depends on the maps alone.
"""

import pkgutil
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Protocol, TypeVar

from matrixops.storage.blocks import Block
from matrixops.storage.stores import Store, Write

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    """Plain data, so that it can be printed, hashed and shipped as JSON."""

    kind: str  # names its Luigi task, as in factorflow.MM1
    label: str  # what it computes, for people; the same in every iteration
    folder: str  # its output; a job depends on those whose folders it reads
    mapper: str  # a reference(), as is the reducer
    maps: int
    reducer: str | None = None
    keys: int = 0
    inputs: dict[str, str] = field(default_factory=dict)  # the folder of each name that it reads
    arguments: Any = None
    peak: int = 0  # projected bytes for one map or reduce call
    on_driver: bool = False  # it reads the driver's own files, so the local engine runs it
    combiner: str | None = None  # adds two records; each map must then send one record to each key

    @property
    def work(self) -> str:
        """For a message about it."""
        return f"The job {self.kind} ({self.label})"

    def __str__(self) -> str:
        reduce = f", {self.keys} keys" if self.reducer else ""
        where = "on the driver" if self.on_driver else f"{self.maps} maps{reduce}"
        return f"{self.kind:<13} {self.label}   [{where}]"


class Context:
    """What the calls of one job in one process share."""

    def __init__(self, job: Job, store: Store, write: Write) -> None:
        self.job = job
        self.arguments = job.arguments
        self.store = store
        self.write = write
        self._shared: dict[object, Any] = {}
        self._lock = threading.RLock()

    def read(self, name: str, index: int = 0) -> Block:
        return self.store.read(self.job.inputs[name], name, index)

    def take(self, name: str, index: int = 0) -> Block:
        """A block to change in place and write again. Nothing may read the old one afterwards."""
        return self.store.take(self.job.inputs[name], name, index)

    def shared(self, key: object, make: Callable[[], T]) -> T:
        """`make()`, computed once for all the calls in this process."""
        with self._lock:
            if key not in self._shared:
                self._shared[key] = make()
            return self._shared[key]


class Runner(Protocol):
    """Runs jobs into a store. Work of several jobs is a plain function over a runner."""

    @property
    def store(self) -> Store: ...

    @property
    def memory(self) -> int: ...

    def run(self, jobs: Sequence[Job]) -> None:
        """Run those whose folders are missing. A job comes after the jobs that it reads."""

    def resident(self) -> AbstractContextManager["Runner"]:
        """A runner whose store keeps outputs in the engine's memory, or this one if the engine has none."""

    def within(self, store: Store) -> "Runner":
        """A runner on this process's threads and another store, for work too short to be worth resuming."""


def reference(function: Callable[..., Any]) -> str:
    """The name by which a worker finds a module-level function."""
    return f"{function.__module__}:{function.__qualname__}"


@cache
def resolve(name: str) -> Any:
    return pkgutil.resolve_name(name)
