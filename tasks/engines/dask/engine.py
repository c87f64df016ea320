"""The Dask engine: jobs run in workers that stay up, and keep their blocks from one job to the next."""

import logging
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

import dask
from distributed import Client, default_client

from matrixops.errors import Failure, Refusal
from matrixops.job import Job
from matrixops.storage.stores import Store
from matrixops.store import FileStore
from tasks.engines.dask.roster import Roster
from tasks.engines.dask.store import ClusterStore
from tasks.engines.local import LocalEngine, one_blas_thread
from tasks.engines.session import Monitor, Session

log = logging.getLogger("factorflow")

PATIENT_SECONDS = 30  # before a wait for workers is worth a line


class DaskEngine:
    """On the cluster of Dask's default client or configuration. It connects when the first job needs it."""

    forks = False

    def __init__(self, local: LocalEngine, monitor: Monitor) -> None:
        self.local, self.monitor = local, monitor
        self.closing = ExitStack()
        self.home: FileStore | None = None  # the store of the outermost session
        self.roster: Roster | None = None

    @property
    def memory(self) -> int:
        return self.local.memory

    @contextmanager
    def session(self, store: Store) -> Iterator[Session]:
        """A session inside another shares its workers."""
        assert isinstance(store, FileStore)
        with one_blas_thread(), ExitStack() if self.home else self.closing:
            self.home = self.home or store
            yield Session(store, self.local, self)

    def resident(self, store: Store) -> AbstractContextManager[Store]:
        assert isinstance(store, FileStore)
        return ClusterStore(self, store)

    def run(self, job: Job, store: Store, monitor: Monitor) -> int:
        """Returns the bytes that passed between workers."""
        if isinstance(store, ClusterStore):
            return store.run(job)
        assert isinstance(store, FileStore)
        with store.staging() as staged:
            with ClusterStore(self, store) as passing:
                moved = passing.run(job, staged)
            store.commit(staged, job.folder)
        return moved

    def workers(self, job: Job | None, store: FileStore) -> Roster:
        """With at least one worker. The first job may decide how many are started."""
        assert self.home
        if not self.roster:
            self.roster = Roster(self.connect(), self.home.root, self.memory)
            self.closing.callback(self.roster.close)
        started, is_told = time.monotonic(), False
        while not self.roster.refresh():
            self.while_waiting(job, store)
            if not is_told and (is_told := time.monotonic() > started + PATIENT_SECONDS):
                log.info("Waiting for the cluster to give us a worker.")
            time.sleep(0.05)
        self.monitor.workers(len(self.roster.actors))
        return self.roster

    def connect(self) -> Client:
        """A client of our own, also inside one of the user's, so that all we leave goes when it closes."""
        address, security = dask.config.get("scheduler-address", None), None
        with suppress(ValueError):  # there is none
            address, security = default_client().scheduler.address, default_client().security
        if not address:
            raise Refusal("--engine dask needs a cluster. Name its scheduler in DASK_SCHEDULER_ADDRESS.")
        try:
            return self.closing.enter_context(Client(address, security=security, set_as_default=False))
        except (OSError, ValueError) as error:
            raise Failure(f"No Dask scheduler answers at {address}: {error}") from None

    def while_waiting(self, job: Job | None, store: FileStore) -> None:
        """A cluster of the user's may be waiting in a queue of its own."""
