"""Dask's scheduler and workers as we run them: over mutual TLS, and with no other port."""

import asyncio
import json
import logging
import os
from typing import Any
from urllib.parse import urlsplit

from matrixops.job import Context
from matrixops.storage.hdfs import connect

KEYS = "keys"
EXCUSE = "excuse-"  # begins the name of a file in which a worker says why it cannot take part
CONNECT_SECONDS = 20
CONFIGURATION = {
    "distributed.scheduler.worker-ttl": "60s",
    "distributed.scheduler.work-stealing": False,
    "distributed.scheduler.active-memory-manager.start": False,
    "distributed.scheduler.idle-timeout": None,
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.tick.interval": "500ms",
}


def without_http(server: type[Any]) -> type[Any]:
    """Dask has no setting for this: even without a dashboard, each server opens a plain HTTP port."""
    return type(server.__name__, (server,), {"start_http_server": lambda *_, **__: None})


def host_worker(context: Context, _: int) -> None:
    """The mapper of the job that hosts the workers. The driver removes the keys once it needs none."""
    given, files = context.arguments, connect(context.arguments["folder"])
    try:
        keys = json.loads(bytes(files.read(f"{given['folder']}/{KEYS}")))
    except FileNotFoundError:
        return
    try:
        asyncio.run(_serve(given["scheduler"], given["threads"], keys))
    except ImportError as error:
        _excuse(given["folder"], f"The workers' Python cannot host them ({error}); see docs/hadoop.md")
        raise
    except TimeoutError:
        _excuse(given["folder"], f"The workers cannot reach this machine at {given['scheduler']}")
        raise
    try:
        files.status(f"{given['folder']}/{KEYS}")
    except FileNotFoundError:
        return
    raise ConnectionError("The scheduler has dropped this worker.")  # so Hadoop starts another


async def _serve(scheduler: str, threads: int, keys: dict[str, str]) -> None:
    import dask
    from distributed import Security, Worker
    from distributed.utils import get_ip

    import tasks.engines.dask.host  # noqa: F401  Before it joins, so that it is ready when it does.

    dask.config.set(CONFIGURATION)
    logging.getLogger("distributed").setLevel(logging.WARNING)
    worker = without_http(Worker)(
        scheduler,
        host=get_ip(urlsplit(scheduler).hostname),  # and not every interface
        protocol="tls",
        nthreads=threads,
        security=Security(require_encryption=True, **keys),
        local_directory=os.getcwd(),
        memory_limit=0,  # the budget and YARN see to that
        death_timeout=CONNECT_SECONDS,
    )
    await worker
    await worker.finished()


def _excuse(folder: str, reason: str) -> None:
    files, name = connect(folder), os.environ["mapreduce_task_attempt_id"]  # noqa: SIM112
    with files.create(f"{folder}/{EXCUSE}{name}") as file:
        file.write(reason.encode())
    files.sync(folder)
