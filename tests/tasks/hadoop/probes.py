"""Mappers and reducers that tell how they were run."""

import os
import sys
import time
from pathlib import Path

import numpy as np

from matrixops.errors import Refusal
from matrixops.storage import blocks

LARGE = 700_000  # numbers: several pieces of the shuffle
UNUSED_KEY = 2


def scatter(context, index):
    print("a stray line on standard output")
    context.write("mapped", index, blocks.from_json(_whereabouts()))
    for number in range(2):
        for key in reversed(range(context.job.keys)):
            if key != UNUSED_KEY:
                size = LARGE if (index, key) == (1, 0) else 3
                values = np.random.default_rng([index, number, key]).random(size)
                yield key, {"from": np.array([index, number]), "values": values}


def gather(context, key, records):
    seen = [[*record["from"].tolist(), record["values"].sum()] for record in records]
    context.write("seen", key, blocks.from_json(seen))
    context.write("reduced", key, blocks.from_json(_whereabouts()))


def _whereabouts():
    return {
        "attempt": os.environ.get("mapreduce_task_attempt_id"),  # noqa: SIM112
        "luigi": "luigi" in sys.modules,
        "code": blocks.__file__,
        "python": sys.executable,
    }


def describe(context, index):
    context.write("mapped", index, blocks.from_json(_whereabouts()))


def use_kernel(context, index):
    from numba.core import event

    from matrixops.kernels import entrywise

    if context.arguments == "cold":  # the node's cache outlasts a test cluster
        for file in Path(os.environ["NUMBA_CACHE_DIR"]).rglob("*divide*.kernel"):
            file.unlink()
    with event.install_recorder("numba:compile") as compiling:
        quotient = entrywise.divide(np.full((2, 2), 6.0), np.full((2, 2), 2.0))
    context.write("kernel", index, blocks.from_json([quotient.sum(), len(compiling.buffer)]))


def _count_call(context):
    with open(Path(context.arguments, "calls"), "a") as file:
        print(os.getpid(), file=file)
    return len(Path(context.arguments, "calls").read_text().split())


def refuse(context, index):
    _count_call(context)
    raise Refusal("Line 7 is not a number.\nCorrect it.")


def read_input(context, index):
    context.read("X", index)


def crash(context, index):
    return {}["no such key"]


def fail_at_first(context, index):
    context.write("block", index, blocks.from_json(_count_call(context)))
    if len(Path(context.arguments, "calls").read_text().split()) == 1:
        context.write("litter", index, blocks.from_json(0))
        raise ConnectionResetError("the network dropped")


def always_drop(context, index):
    _count_call(context)
    raise ConnectionResetError("the network dropped")


def sleep(context, index):
    time.sleep(context.arguments)
    describe(context, index)


def hoard(context, index):
    held = np.ones(context.arguments, np.uint8)
    time.sleep(4)  # YARN samples a container's size
    context.write("size", index, blocks.from_json(len(held)))
