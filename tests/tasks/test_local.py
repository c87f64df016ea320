import time

import numpy as np
import pytest
from threadpoolctl import threadpool_info

from matrixops.job import Job, reference
from matrixops.store import FileStore
from tasks.engines.local import LocalEngine
from tasks.engines.session import Monitor


def send(context, index):
    time.sleep(0.01 * (index % 2 == 0))  # so that the maps end out of order
    if index == context.arguments:
        raise ArithmeticError
    for number in range(2):
        yield 1, {"values": np.array([2 * index + number])}


def gather(context, key, records):
    threads = max(library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas")
    context.write(
        "seen", key, {"values": np.array([r["values"][0] for r in records]), "blas": np.array([threads])}
    )


def job(fails_at=None):
    return Job("Pass", "", "out", reference(send), 5, reference(gather), 2, arguments=fails_at)


@pytest.mark.parametrize("memory", [1, 2**20], ids=["spilled", "in memory"])
def test_records_arrive_in_order_and_every_key_is_reduced(tmp_path, memory):
    store, before = FileStore(str(tmp_path)), threadpool_info()
    assert LocalEngine(3, memory).run(job(), store, Monitor()) == 80
    assert [store.read("out", "seen", key)["values"].tolist() for key in (0, 1)] == [[], [*range(10)]]
    assert store.read("out", "seen")["blas"] == 1 and threadpool_info() == before


def test_a_failed_job_leaves_no_output(tmp_path):
    with pytest.raises(ArithmeticError):
        LocalEngine(3, 1).run(job(fails_at=3), FileStore(str(tmp_path)), Monitor())
    assert not any(path.is_file() for path in tmp_path.rglob("*"))
