"""The local engine: maps and reduces on threads."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from matrixops.budget import Budget
from matrixops.errors import Refusal
from matrixops.job import Context, Job, resolve
from matrixops.storage.scratch import ScratchStore, make_room
from matrixops.storage.stores import Store
from tasks.engines.session import Monitor, Session
from tasks.engines.shuffle import Share, Shuffle

DEFAULT_MEMORY = "2GB"  # a constant, because a run's blocks depend on it


@dataclass(frozen=True)
class LocalEngine:
    threads: int
    memory: int

    forks = False

    @classmethod
    def within(cls, threads: int | None, memory: int) -> "LocalEngine":
        if threads is not None and threads < 1:
            raise Refusal(f"--threads must be at least 1, not {threads}.")
        return cls(threads or usable_cores(), memory)

    @property
    def budget(self) -> Budget:
        return Budget(self.memory)

    @contextmanager
    def session(self, store: Store) -> Iterator[Session]:
        with one_blas_thread():
            yield Session(store, self)

    def resident(self, store: Store) -> ScratchStore:
        return ScratchStore(self.budget.resident, store)

    def run(self, job: Job, store: Store, monitor: Monitor) -> int:
        with self.shuffle_for(job, store) as shuffle, store.publish(job.folder) as write:
            context = Context(job, store, write)
            self.map(context, range(job.maps), shuffle)
            self.reduce(context, range(job.keys), shuffle.shares)
            return sum(shuffle.sizes)

    def shuffle_for(self, job: Job, store: Store) -> Shuffle:
        """Refuses a job that the budget has no room for."""
        make_room(store, self.budget, job.peak, job.work)
        return Shuffle(self.budget.shuffle(job.peak * self._width(job, max(job.maps, job.keys))), store)

    def map(self, context: Context, indices: range, shuffle: Shuffle) -> None:
        def map_one(index: int) -> None:
            for number, (key, record) in enumerate(resolve(context.job.mapper)(context, index) or ()):
                shuffle.send(key, Share(index, 1, record), number)

        self._each(context.job, indices, map_one)

    def reduce(self, context: Context, keys: range, shares: Callable[[int], Iterable[Share]]) -> None:
        if context.job.reducer:
            reducer = resolve(context.job.reducer)
            self._each(context.job, keys, lambda key: reducer(context, key, (s.record for s in shares(key))))

    def _width(self, job: Job, count: int) -> int:
        return min(self.threads, count, self.budget.threads(job.peak))

    def _each(self, job: Job, indices: range, call: Callable[[int], None]) -> None:
        """Call for every index, on as many threads as the budget has room for."""
        width, waiting = self._width(job, len(indices)), list(reversed(indices))
        errors: dict[int, BaseException] = {}

        def work() -> None:
            while True:
                try:
                    index = waiting.pop()
                except IndexError:
                    return
                try:
                    call(index)
                except BaseException as error:
                    errors[index] = error
                    waiting.clear()

        with one_blas_thread():
            helpers = [_pool(os.getpid(), self.threads).submit(work) for _ in range(width - 1)]
            try:
                work()
            finally:
                waiting.clear()
                wait([helper for helper in helpers if not helper.cancel()])
        if errors:
            raise errors[min(errors)]  # the first in order, whichever thread was faster


@cache
def _pool(pid: int, threads: int) -> ThreadPoolExecutor:
    """Keyed by process, because threads do not survive Luigi's fork."""
    return ThreadPoolExecutor(threads - 1, "factorflow")


class _BlasLimit:
    """One BLAS thread for each of ours is faster, and gives the same bits for any number of cores."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users = 0
        self.libraries: Any = None
        self.limit: Any = None

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self.lock:  # counted, so that fits on several threads restore the host's setting only once
            if not self.libraries:
                self.libraries = ThreadpoolController().select(user_api="blas")
                # Freeing one large array makes glibc reuse chunk-sized ones instead of unmapping each.
                np.empty(2**25 - 2**16, np.uint8)
            if not self.users:
                self.limit = self.libraries.limit(limits=1)
            self.users += 1
        try:
            yield
        finally:
            with self.lock:
                self.users -= 1
                if not self.users:
                    self.limit.restore_original_limits()


one_blas_thread = _BlasLimit()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
