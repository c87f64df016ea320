"""Resident workers on Hadoop: one Streaming job whose maps each run a Dask worker for the whole command."""

import json
import logging
import math
import threading
import time
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from dataclasses import replace

import dask
from distributed import Client, Scheduler, Security, SpecCluster
from distributed.utils import get_ip

from matrixops.budget import MB, Budget
from matrixops.errors import Failure, WorkLost
from matrixops.job import Job, reference
from matrixops.storage.hdfs import connect, site
from matrixops.storage.stores import Store
from matrixops.store import FileStore
from tasks.engines.dask.engine import DaskEngine
from tasks.engines.dask.roster import Roster
from tasks.engines.hadoop.engine import HadoopEngine, Transient, input_bytes
from tasks.engines.hadoop.hosting import CONFIGURATION, EXCUSE, KEYS, host_worker, without_http
from tasks.engines.hadoop.streaming import BYTES_PER_TASK, PYTHON_MB, Spread
from tasks.engines.session import Monitor

log = logging.getLogger("factorflow")

BYTES_PER_WORKER = 128 * MB  # of data; with less, a round would be mostly messages
MOST_WORKERS = 64  # unless more are asked for
LEAST_MEMORY = 512 * MB
DASK_MB = 128
GATHERING_SECONDS = 3  # that the first worker waits for the others, so that no blocks need move later
ENDING_SECONDS = 10


class Ended(Failure):
    """The driver no longer needs the job that hosts the workers."""


class ResidentEngine(DaskEngine):
    """Where workers cannot stay up, it says so and runs a Hadoop job for each round instead."""

    def __init__(self, hadoop: HadoopEngine, monitor: Monitor) -> None:
        super().__init__(hadoop.local, monitor)
        self.hadoop, self.settings = hadoop, hadoop.settings
        self.is_resident = True
        self.hosting: Future[int] | None = None
        self.ending = threading.Event()
        self.wanted = self.worker_memory = self.failures = self.most_present = 0

    def resident(self, store: Store) -> AbstractContextManager[Store]:
        return super().resident(store) if self.is_resident else self.hadoop.resident(store)

    def run(self, job: Job, store: Store, monitor: Monitor) -> int:
        return super().run(job, store, monitor) if self.is_resident else self.hadoop.run(job, store, monitor)

    def workers(self, job: Job | None, store: FileStore) -> Roster:
        if (
            self.roster
            and job
            and self.worker_memory < self.memory
            and job.peak > Budget(self.worker_memory).job
        ):
            self._restart(self.memory)
            raise WorkLost(f"{job.work} needs larger workers.")
        if not self.roster:
            self._size(job, store)
            self.roster = Roster(self.connect(), store.root, self.worker_memory)
        roster = super().workers(job, store)
        if not self.most_present:
            deadline = time.monotonic() + GATHERING_SECONDS
            while len(roster.refresh()) < self.wanted and time.monotonic() < deadline:
                time.sleep(0.05)
        self.most_present, self.failures = max(self.most_present, len(roster.actors)), 0
        return roster

    def _size(self, job: Job | None, store: FileStore) -> None:
        """The number and the budget of the workers, from the run's data and from the first job."""
        data = max(connect(store.root).total_size(store.root), input_bytes(job, store) if job else 0)
        peak, maps = (job.peak, job.maps) if job else (0, 0)
        useful = max(
            math.ceil(data / BYTES_PER_WORKER), min(math.ceil(peak * maps / BYTES_PER_TASK), maps), 1
        )
        self.wanted = self.settings.workers or min(useful, MOST_WORKERS)
        enough = max(4 * max(data, peak * maps) // self.wanted, 2 * peak, LEAST_MEMORY, self.worker_memory)
        self.worker_memory = min(enough, self.memory)

    def connect(self) -> Client:
        """Starts the scheduler, in this process, with keys that are made for it."""
        assert self.home
        self.closing.enter_context(dask.config.set(CONFIGURATION))
        chatter = logging.getLogger("distributed")
        self.closing.callback(chatter.setLevel, chatter.level)
        chatter.setLevel(logging.CRITICAL)  # we tell of a lost worker ourselves

        security, files = Security.temporary(), connect(self.home.root)
        keys = {
            name: getattr(security, name) for name in ("tls_ca_file", "tls_worker_cert", "tls_worker_key")
        }
        self.closing.callback(self.hadoop.tidy, self.home)
        self.folder = self.closing.enter_context(self.home.staging())
        files.keep_secret(self.folder, KEYS, json.dumps(keys).encode())
        self.closing.callback(self._await_end)

        host = self.settings.driver_host or get_ip(*site.namenodes(site.service(self.home.root))[0])
        options = {
            "host": host,
            "port": self.settings.driver_port or 0,
            "protocol": "tls",
            "security": security,
        }
        scheduler = {"cls": without_http(Scheduler), "options": options | {"dashboard": False}}
        try:
            cluster = self.closing.enter_context(SpecCluster({}, scheduler, security=security))
        except RuntimeError as error:
            raise Failure(
                f"Cannot listen at {host}: {error.__cause__}. Check [hadoop] driver_host and driver_port."
            ) from None
        self.closing.callback(files.remove, f"{self.folder}/{KEYS}")
        self.address = cluster.scheduler_address
        return self.closing.enter_context(
            Client(cluster, security=security, set_as_default=False, direct_to_workers=True)
        )

    def while_waiting(self, job: Job | None, store: FileStore) -> None:
        files = connect(self.folder)
        excuses = [name for name in files.names(self.folder) if name.startswith(EXCUSE)]
        if excuses and not self.most_present and (reason := bytes(files.read(f"{self.folder}/{excuses[0]}"))):
            self.is_resident = False
            self._restart(0)
            raise WorkLost(f"{reason.decode()}, so each round will be a Hadoop job.")
        if self.hosting and self.hosting.done():
            try:
                self.hosting.result()
            except Transient as error:
                self.failures += 1
                if self.failures >= self.settings.attempts:
                    raise
                log.warning("%s\nTrying it again.", error)
        if not self.hosting or self.hosting.done():
            self.hosting = self._host()

    def _host(self) -> Future[int]:
        home = self.home
        assert home
        threads = self.settings.worker_threads or 1
        arguments = {"folder": self.folder, "scheduler": self.address, "threads": threads}
        label = f"{self.wanted} resident"
        job = Job(
            "Workers", label, f"{self.folder}/ended", reference(host_worker), self.wanted, arguments=arguments
        )
        properties = {"mapreduce.map.speculative": "false", "mapreduce.map.cpu.vcores": str(threads)}
        hadoop = replace(
            self.hadoop, settings=replace(self.settings, properties=properties | self.settings.properties)
        )
        spread = Spread(self.wanted, 0, PYTHON_MB + DASK_MB + math.ceil(self.worker_memory / MB))
        outcome: Future[int] = Future()

        def check() -> None:
            if self.ending.is_set():
                raise Ended

        def run() -> None:
            try:
                outcome.set_result(hadoop.submit(job, home, spread, self.monitor, check))
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=run, name="hosting", daemon=True).start()
        return outcome

    def _await_end(self) -> None:
        """Workers end by themselves once the scheduler has gone. Maps that have no container yet do not."""
        if self.hosting:
            wait([self.hosting], ENDING_SECONDS if self.most_present >= self.wanted else 0)
            self.ending.set()
            wait([self.hosting])

    def _restart(self, memory: int) -> None:
        self.closing.close()
        self.ending.clear()
        self.roster, self.hosting, self.most_present, self.worker_memory = None, None, 0, memory
