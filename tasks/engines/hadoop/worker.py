"""One Hadoop Streaming task: a range of map indices, or a share of the keys. It never imports Luigi."""

import json
import os
import sys
import threading
import time
import traceback
from functools import partial
from typing import Any, BinaryIO

from matrixops.errors import Failure
from matrixops.job import Context, Job, resolve
from matrixops.storage.hdfs import connect, site
from matrixops.storage.stores import write_block
from matrixops.store import FileStore
from tasks.engines.hadoop import shuffle
from tasks.engines.hadoop.reports import Reports
from tasks.engines.local import one_blas_thread

HEARTBEAT_SECONDS = 2

# Names in a container's working folder.
ORDER = "order.json"
USER_CODE = "user-code"


def main(phase: str) -> int:
    shuffled = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Hadoop would read a stray print as the length of a key
    with open(ORDER) as file:
        order = json.load(file)
    site.inherited.update(order["site"])
    threading.Thread(target=_show_life, daemon=True).start()

    reports = Reports(order["reports"])
    if not reports.is_open():
        print("The run that started this job has gone.", file=sys.stderr)
        return 1
    try:
        if not reports.verdict():
            _work(phase, order, shuffled)
    except Exception as error:
        traceback.print_exc()
        reports.add(_property("mapreduce.task.attempt.id"), error)
        # Hadoop retries whatever fails; a verdict stops the driver instead.
        if not isinstance(error, Failure):
            return 1
    while sys.stdin.buffer.read(2**20):  # Hadoop fails a task that leaves input unread
        pass
    shuffled.close()
    return 0


def _property(name: str) -> str:
    return os.environ[name.replace(".", "_")]


def _show_life() -> None:
    """Hadoop kills a task that is silent for long. Kernels release the GIL, so this runs beside them."""
    while True:
        time.sleep(HEARTBEAT_SECONDS)
        os.write(2, b"reporter:status:working\n")


def _work(phase: str, order: dict[str, Any], shuffled: BinaryIO) -> None:
    sys.path.insert(1, os.path.realpath(USER_CODE))
    # This attempt's own folder. Hadoop keeps that of one attempt for each task.
    folder = (
        order["output"] + "/_temporary/" + _property("mapreduce.task.output.dir").split("/_temporary/", 1)[1]
    )
    context = Context(Job(**order["job"]), FileStore(order["root"]), partial(write_block, folder))
    with one_blas_thread():
        if phase == "map":
            _map(context, order["reducers"], shuffled)
        else:
            _reduce(context, order["reducers"])
    connect(folder).settle(folder)


def _map(context: Context, reducers: int, shuffled: BinaryIO) -> None:
    mapper = resolve(context.job.mapper)
    for line in sys.stdin:
        for index in range(*map(int, line.split())):
            records = mapper(context, index)
            for number, (key, record) in enumerate(records if reducers else ()):
                shuffle.send(shuffled, reducers, key, index, number, record)


def _reduce(context: Context, reducers: int) -> None:
    assert context.job.reducer
    reducer = resolve(context.job.reducer)
    keys = range(int(_property("mapreduce.task.partition")), context.job.keys, reducers)
    for key, records in shuffle.receive(sys.stdin.buffer, keys):
        reducer(context, key, records)
