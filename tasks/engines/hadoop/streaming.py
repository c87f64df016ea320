"""How a job is spread over containers, and the Hadoop Streaming properties that say so."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from matrixops.budget import Budget
from matrixops.job import Job
from tasks.engines.hadoop.settings import Settings
from tasks.engines.hadoop.shuffle import ROUTE_BYTES

MB = 2**20
BYTES_PER_TASK = 256 * MB  # with less, starting a JVM and a Python would be most of a task's time
PYTHON_MB = 384  # NumPy, numba and LLVM at work
HEAP_MB = 384
SORT_MB = 100
JVM_MB = HEAP_MB + 192
MASTER_HEAP_MB = 256

FIXED = {
    "stream.map.input.ignoreKey": "true",
    "stream.map.output": "rawbytes",
    "stream.reduce.input": "rawbytes",
    "stream.reduce.output": "rawbytes",
    "stream.non.zero.exit.is.failure": "true",
    "mapreduce.input.lineinputformat.linespermap": "1",
    "mapreduce.partition.binarypartitioner.left.offset": "0",
    "mapreduce.partition.binarypartitioner.right.offset": str(ROUTE_BYTES - 1),
    "mapreduce.fileoutputcommitter.algorithm.version": "1",  # 2 can keep files of a failed attempt
    "mapreduce.fileoutputcommitter.marksuccessfuljobs": "false",
    "mapreduce.map.failures.maxpercent": "0",
    "mapreduce.reduce.failures.maxpercent": "0",
}


@dataclass(frozen=True)
class Spread:
    """The number and size of a job's containers. They change its time, never its result."""

    maps: int
    reducers: int
    python_mb: int

    @classmethod
    def of(cls, job: Job, input_bytes: int, memory: int, settings: Settings) -> Self:
        wanted = math.ceil(max(input_bytes, job.peak * job.maps, 1) / BYTES_PER_TASK)
        maps = max(min(settings.maps or wanted, job.maps), 1)
        reducers = max(min(settings.reducers or wanted, job.keys), 1) if job.reducer else 0
        # job.peak counts neither the input, which HDFS cannot map, nor the shuffle's copy of a record.
        held = 2 * job.peak + min(input_bytes, Budget(memory).calls) if job.peak else memory
        return cls(maps, reducers, PYTHON_MB + math.ceil(held / MB))

    def lines(self, job: Job) -> bytes:
        """The job's input: a range of map indices for each task."""
        cuts = [job.maps * task // self.maps for task in range(self.maps + 1)]
        return "".join(f"{start} {stop}\n" for start, stop in pairwise(cuts)).encode()

    def properties(self, job: Job, settings: Settings) -> dict[str, str]:
        container = self.python_mb + JVM_MB  # YARN counts the whole process tree
        chosen: dict[str, object] = {
            "mapreduce.framework.name": "yarn",  # the default runs in the client, and does not say so
            "mapreduce.job.name": f"factorflow {job.kind}: {job.label}".replace("${", "$ {"),
            "mapreduce.job.tags": "factorflow",
            "mapreduce.task.io.sort.mb": SORT_MB,
            "mapreduce.reduce.shuffle.input.buffer.percent": 0.5,
            "mapreduce.client.progressmonitor.pollinterval": 200,
        }
        for phase in ("map", "reduce"):
            chosen[f"mapreduce.{phase}.memory.mb"] = container
            chosen[f"mapreduce.{phase}.java.opts"] = f"-Xmx{HEAP_MB}m"
        if settings.pool:
            chosen["mapreduce.job.queuename"] = settings.pool
        if self.maps == 1 and self.reducers <= 1:  # nothing runs side by side, so one JVM can do it all
            chosen["mapreduce.job.ubertask.enable"] = "true"
            chosen["yarn.app.mapreduce.am.resource.mb"] = container + MASTER_HEAP_MB
            chosen["yarn.app.mapreduce.am.command-opts"] = f"-Xmx{HEAP_MB + MASTER_HEAP_MB}m"
        fixed = FIXED | {"mapreduce.job.reduces": str(self.reducers)}
        return {name: str(value) for name, value in chosen.items()} | settings.properties | fixed
