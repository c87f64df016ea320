"""The Hadoop engine: each job is a Hadoop Streaming job on YARN."""

import json
import logging
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self
from urllib.parse import quote

from matrixops.errors import Failure, Refusal
from matrixops.job import Job
from matrixops.storage.hdfs import connect, site
from matrixops.storage.paths import files_at
from matrixops.storage.stores import Store
from matrixops.store import FileStore
from tasks.engines import code
from tasks.engines.hadoop import shipping
from tasks.engines.hadoop.application import Application, kill
from tasks.engines.hadoop.reports import Reports
from tasks.engines.hadoop.settings import ENVIRONMENT, Settings
from tasks.engines.hadoop.streaming import Spread
from tasks.engines.hadoop.worker import ORDER, USER_CODE
from tasks.engines.local import LocalEngine, one_blas_thread
from tasks.engines.session import Monitor, Session

log = logging.getLogger("factorflow")

RUNNING = ".applications"  # in the run folder: an entry for each one that may be running
OUR_CODE = "code"
LIBRARY = "org.apache.hadoop.mapred.lib"


class Transient(Failure):
    """Another attempt may succeed."""


class OutOfMemory(Transient):
    """YARN killed a container that outgrew its size."""


@dataclass(frozen=True)
class HadoopEngine:
    settings: Settings
    local: LocalEngine
    driver: str = field(default_factory=lambda: uuid.uuid4().hex[:12])  # shared by the forks of --workers

    forks = True

    @classmethod
    def configured(cls, local: LocalEngine) -> Self:
        return cls(Settings.read(), local)

    @property
    def memory(self) -> int:
        return self.local.memory

    @contextmanager
    def session(self, store: Store) -> Iterator[Session]:
        with one_blas_thread(), ExitStack() as closing:
            closing.callback(self.tidy, store)
            yield Session(store, self.local, self)

    def tidy(self, store: Store) -> None:
        assert isinstance(store, FileStore)
        if not store.names(RUNNING):
            store.files.remove(store.path(RUNNING))

    def resident(self, store: Store) -> AbstractContextManager[Store]:
        return nullcontext(store)

    def run(self, job: Job, store: Store, monitor: Monitor) -> int:
        assert isinstance(store, FileStore)
        spread = Spread.of(job, input_bytes(job, store), self.memory, self.settings)
        for _ in range(self.settings.attempts - 1):
            try:
                return self.submit(job, store, spread, monitor)
            except Transient as error:
                log.warning("%s\nTrying it again.", error)
                if isinstance(error, OutOfMemory):
                    spread = replace(spread, python_mb=2 * spread.python_mb)
        return self.submit(job, store, spread, monitor)

    def _kill_orphans(self, store: FileStore) -> None:
        """Kill the applications of an earlier driver whose machine went down before it could."""
        for entry in store.names(RUNNING):
            driver, _, application = entry.partition(".")
            if driver != self.driver:
                log.info("Stopping %s, which an earlier command left behind.", application)
                kill(self.settings.command, application)
                connect(store.root).remove(store.path(f"{RUNNING}/{entry}"))

    def submit(
        self,
        job: Job,
        store: FileStore,
        spread: Spread,
        monitor: Monitor,
        watch: Callable[[], None] = lambda: None,
    ) -> int:
        """Run the job once. `watch` is called as it runs, and stops it by raising."""
        self._kill_orphans(store)
        files = connect(store.root)
        application = Application(self.settings.command, monitor, bool(job.reducer))

        def entry() -> str:
            return store.path(f"{RUNNING}/{self.driver}.{application.id}")

        def submitting() -> None:
            files.mkdir(entry())
            log.info("Running %s (%s) as %s.", job.kind, job.label, application.id)

        def check() -> None:
            watch()
            if verdict := reports.verdict():
                raise verdict

        with store.staging() as staged, tempfile.TemporaryDirectory(prefix="factorflow-") as local:
            output, reports = f"{staged}/output", Reports(f"{staged}/reports")
            files.mkdir(reports.folder)
            order = Path(local, ORDER)
            order.write_text(json.dumps(self._order(job, store, spread, output, reports)))
            try:
                arguments = self._arguments(job, spread, order, output)
                succeeded = application.run(arguments, submitting, check)
            finally:
                files.remove(entry())
            check()
            # If the reports are gone, the staging folder was cleared, and finished blocks with it.
            if not succeeded or not reports.is_open():
                raise _failure(job, application, reports, self.settings.python)
            store.commit(output, job.folder)
        return int(application.find(r"Map output materialized bytes=(\d+)") or 0)

    def _order(self, job: Job, store: FileStore, spread: Spread, output: str, reports: Reports) -> object:
        return {
            "job": json.loads(code.as_shipped(job)),
            "root": store.root,
            "output": output,
            "reports": reports.folder,
            "reducers": spread.reducers,
            "site": site.for_workers(),
        }

    def _arguments(self, job: Job, spread: Spread, order: Path, output: str) -> list[str]:
        settings = self.settings
        folder = settings.code_folder or f"hdfs://{site.service(output)}/user/{site.user()}/.factorflow"
        archives = {OUR_CODE: shipping.ship(folder, "code.tar", code.our_code())}
        if theirs := code.user_code(job):
            archives[USER_CODE] = shipping.ship(folder, "user-code.tar", theirs)
        if settings.environment:
            archives[ENVIRONMENT] = shipping.ship_environment(folder, settings.environment)

        worker = f'"{settings.python}" {OUR_CODE}'
        options = [("-D", f"{name}={value}") for name, value in spread.properties(job, settings).items()]
        options += [
            ("-files", order.as_uri()),
            ("-archives", ",".join(f"{quote(_in_full(url), '/:')}#{name}" for name, url in archives.items())),
            ("-input", _in_full(shipping.ship(folder, "maps.txt", spread.lines(job)))),
            ("-inputformat", f"{LIBRARY}.NLineInputFormat"),
            ("-output", _in_full(output)),
            ("-outputformat", f"{LIBRARY}.NullOutputFormat"),
            ("-cmdenv", f"HADOOP_USER_NAME={site.user()}"),  # a container may run as YARN's own user
            ("-cmdenv", "OPENBLAS_NUM_THREADS=1"),
            ("-mapper", f"{worker} map"),
        ]
        if spread.reducers:
            options += [("-reducer", f"{worker} reduce"), ("-partitioner", f"{LIBRARY}.BinaryPartitioner")]
        return ["jar", settings.streaming_jar, *(word for option in options for word in option)]


def _in_full(url: str) -> str:
    return f"hdfs://{site.service(url)}{site.plain(url)}"


def input_bytes(job: Job, store: FileStore) -> int:
    total = 0
    for folder in map(store.path, set(job.inputs.values())):
        if not files_at(folder).reaches_cluster:
            raise Refusal(f"Hadoop cannot read {folder}. Copy it to HDFS, or use --engine local.")
        with suppress(FileNotFoundError):  # the worker names the block that is missing
            total += connect(folder).total_size(folder)
    return total


def _failure(job: Job, application: Application, reports: Reports, python: str) -> Failure:
    name = f"{job.kind} ({job.label})"
    if not application.find(r"Submitted application (\S+)"):
        return Failure(f"Hadoop did not accept {name}:\n{application.complaints()}")
    heading = f"{name} failed as {application.id}"
    if application.find(r"(Application \S+ was killed by user|Kill job \S+ received from)"):
        return Failure(f"{name} was killed as {application.id}. The same command continues from it.")
    if application.find(r"(running (\S+ )?beyond)"):
        return OutOfMemory(f"{heading}, for lack of memory:\n{application.complaints()}")
    if crash := reports.crash(application.find(r"Task failed (task_\w+)")):
        return (Transient if crash["transient"] else Failure)(f"{heading}:\n{crash['traceback'].rstrip()}")
    return Transient(
        f"{heading}:\n{application.complaints()}\n"
        f"If no worker could start {python}, set [hadoop] python_executable or environment. "
        f"Their logs: yarn logs -applicationId {application.id}"
    )
