import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

import pipelines
from matrixops.storage.scratch import ScratchStore
from tasks.engines.local import LocalEngine
from tasks.engines.session import Session


def unavailable(reason):
    """CI has everything, so a test that it cannot run is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cluster") and not (shutil.which("hadoop") and os.getenv("HADOOP_CONF_DIR")):
        unavailable("needs a cluster: run under scripts/with-hadoop")


@pytest.fixture(scope="session")
def data():
    """The folder of public data sets."""
    if not os.path.isdir(os.environ.get("FACTORFLOW_DATA", "")):
        unavailable("needs the public data sets: set FACTORFLOW_DATA")
    return Path(os.environ["FACTORFLOW_DATA"]).resolve()


@pytest.fixture
def runner():
    with ScratchStore(2**28) as store:
        yield Session(store, LocalEngine(threads=2, memory=2**30))


@pytest.fixture
def command(tmp_path):
    """Runs `luigi --module pipelines ...` in an empty folder, and checks whether it succeeds."""

    def run(*arguments, succeeds=True, module="pipelines", env=None):
        luigi = Path(sys.executable).with_name("luigi")
        done = subprocess.run(
            [luigi, "--module", module, *map(str, arguments)],
            cwd=tmp_path,
            env=os.environ | (env or {}),
            capture_output=True,
            text=True,
        )
        assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def hdfs():
    """The URL of a folder that does not exist yet."""
    from matrixops.storage.hdfs import connect

    url = f"hdfs:///tests/{os.urandom(6).hex()}"
    yield url
    connect(url).remove(url)


@pytest.fixture
def fit(tmp_path):
    """Runs a task in this process and loads its run. Data and a start may be given as arrays."""
    numbers = itertools.count()

    def run(task, data, out=None, init=None, **options):
        name = tmp_path / f"fit-{next(numbers)}"
        if sparse.issparse(data):
            sparse.save_npz(path := f"{name}.npz", data, compressed=False)
        elif isinstance(data, np.ndarray):
            np.save(path := f"{name}.npy", data)
        else:
            path = data
        if isinstance(init, dict):
            os.mkdir(f"{name}-init")
            for factor, array in init.items():
                np.save(f"{name}-init/{factor}.npy", array)
            init = f"{name}-init"
        instance = task(data=path, out=out or name, **options, **({"init": str(init)} if init else {}))
        if not instance.complete():
            instance.run()
        return pipelines.load(out or name)

    return run
