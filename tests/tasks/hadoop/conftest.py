import json
import os
import time
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import luigi
import numpy as np
import pytest
import scipy.io
import scipy.sparse

import pipelines

HERE = Path(__file__).parent


class Yarn:
    """The ResourceManager of scripts/with-hadoop, and the applications that it has been given since."""

    def __init__(self):
        self.folder = Path(os.environ["HADOOP_CLUSTER_DIR"])
        self.earlier = set()
        self.earlier = {application["id"] for application in self.applications()}

    def get(self, path):
        with build_opener(ProxyHandler({})).open(f"http://localhost:8088/ws/v1/cluster/{path}") as answer:
            return json.load(answer)

    def applications(self):
        listed = (self.get("apps?applicationTags=factorflow")["apps"] or {}).get("app", [])
        return sorted((found for found in listed if found["id"] not in self.earlier), key=lambda a: a["id"])

    def kinds(self):
        return [found["name"].removeprefix("factorflow ").partition(":")[0] for found in self.applications()]

    def endings(self):
        self.until(lambda: all(found["finalStatus"] != "UNDEFINED" for found in self.applications()))
        return [found["finalStatus"] for found in self.applications()]

    @staticmethod
    def until(condition):
        deadline = time.monotonic() + 240
        while not (found := condition()):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        return found


@pytest.fixture
def yarn():
    return Yarn()


@pytest.fixture(autouse=True)
def settings(request, tmp_path):
    """Sets [hadoop] options, for this process and for commands run in the test's folder.

    Unless its module says RESIDENT, a test is of the engine that runs a Hadoop job for each round.
    """
    config = luigi.configuration.get_config()

    def choose(**options):
        options = ({} if hasattr(request.module, "RESIDENT") else {"resident": "false"}) | options
        for name, value in options.items():
            config.set("hadoop", name, str(value))
        lines = [f"{name} = {value}".replace("\n", "\n  ") for name, value in options.items()]
        (tmp_path / "luigi.cfg").write_text("\n".join(["[hadoop]", *lines]))

    choose()
    yield choose
    config.remove_section("hadoop")


@pytest.fixture
def probes(monkeypatch):
    """Mappers and reducers in a module that, like a user's, is not installed on the nodes."""
    monkeypatch.syspath_prepend(HERE)
    import probes

    return probes


@pytest.fixture
def matrix(tmp_path):
    scipy.io.mmwrite(tmp_path / "x.mtx", scipy.sparse.random_array((300, 200), density=0.1, rng=0))
    return tmp_path / "x.mtx"


@pytest.fixture
def assert_agree(hdfs, tmp_path):
    """Compares two runs, by default that in the HDFS folder with that in `local`."""

    def check(first=hdfs, second=tmp_path / "local"):
        first, second = pipelines.load(first), pipelines.load(second)
        assert first.factors.keys() == second.factors.keys()
        for name, factor in second.factors.items():
            assert np.linalg.norm(first.factors[name] - factor) <= 1e-9 * np.linalg.norm(factor)
            assert np.array_equal(first.ids[name], second.ids[name])
        assert first.history == pytest.approx(second.history, rel=1e-9)

    return check


@pytest.fixture
def both(fit, hdfs, tmp_path, assert_agree):
    """Runs a task on the cluster and on the local engine, and checks that their factors agree."""

    def run(task, data, **options):
        for out in (hdfs, tmp_path / "local"):
            fit(task, data, out, **options)
        assert_agree()

    return run
