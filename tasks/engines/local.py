"""The local engine: maps and reduces on threads."""

import os
import threading
from collections.abc import Callable, Iterator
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
from matrixops.storage import blocks
from matrixops.storage.blocks import Block
from matrixops.storage.scratch import ScratchStore, make_room
from matrixops.storage.stores import Store
from tasks.engines.session import Monitor, Session

DEFAULT_MEMORY = "2GB"  # a constant, because a run's blocks depend on it


@dataclass(frozen=True)
class LocalEngine:
    threads: int
    memory: int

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
        make_room(store, self.budget, job.peak, job.work)
        with one_blas_thread(), store.publish(job.folder) as write:
            context = Context(job, store, write)
            if not job.reducer:
                self._each(job, job.maps, lambda index: resolve(job.mapper)(context, index))
                return 0
            running = job.peak * self._width(job, max(job.maps, job.keys))
            with ScratchStore(self.budget.shuffle(running), store) as shuffle:
                return self._map_reduce(context, resolve(job.mapper), resolve(job.reducer), shuffle)

    def _map_reduce(self, context: Context, mapper: Any, reducer: Any, shuffle: ScratchStore) -> int:
        job = context.job
        sent: list[list[tuple[int, int]]] = [[] for _ in range(job.keys)]
        sizes = [0] * job.maps

        def map_one(index: int) -> None:
            with shuffle.publish(str(index)) as send:
                for number, (key, record) in enumerate(mapper(context, index)):
                    send("record", number, record)
                    sent[key].append((index, number))
                    sizes[index] += blocks.size(record)

        def records(key: int) -> Iterator[Block]:
            for index, number in sorted(sent[key]):
                yield shuffle.read(str(index), "record", number)
                shuffle.discard(str(index), "record", number)

        self._each(job, job.maps, map_one)
        self._each(job, job.keys, lambda key: reducer(context, key, records(key)))
        return sum(sizes)

    def _width(self, job: Job, count: int) -> int:
        return min(self.threads, count, self.budget.threads(job.peak))

    def _each(self, job: Job, count: int, call: Callable[[int], None]) -> None:
        """Call for every index, on as many threads as the budget has room for."""
        width = self._width(job, count)
        waiting = list(reversed(range(count)))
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
