"""A fit on the cluster meets a fault in its second job, and ends with the bits of an undisturbed one."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from commands import descendants

import pipelines
from matrixops.storage.hdfs import connect

pytestmark = pytest.mark.cluster
long = pytest.mark.long

# The workers' Python. The first worker after the first job waits to be told how to go on.
PYTHON = """#!/bin/sh
[ -e {0}/first ] || echo "$mapreduce_job_id" >{0}/first
if [ "$mapreduce_job_id" != "$(cat {0}/first)" ] && mkdir {0}/held 2>/dev/null; then
  echo "$CONTAINER_ID" >{0}/draft && mv {0}/draft {0}/container
  until [ -e {0}/go ]; do sleep 0.1; done
fi
[ ! -e {0}/fail ] && exec {1} "$@"
"""


class Fit:
    def __init__(self, folder, hdfs, yarn, command, settings):
        self.folder, self.hdfs, self.yarn, self.command = folder, hdfs, yarn, command
        scipy.sparse.save_npz(folder / "x.npz", scipy.sparse.random_array((900, 400), density=0.2, rng=0))
        (folder / "python").write_text(PYTHON.format(folder, sys.executable))
        (folder / "python").chmod(0o755)
        self.options = "NMFIteration --data x.npz --rank 3 --iteration 2 --plan fused".split()  # noqa: SIM905
        self.settings = lambda **more: settings(python_executable=folder / "python", **more)
        self.settings(maps=2)
        self.driver = None

    def start(self, *extra):
        """Returns the container that is held."""
        luigi = Path(sys.executable).with_name("luigi")
        line = [luigi, "--module", "pipelines", *self.options, "--out", self.hdfs, *extra]
        self.driver = subprocess.Popen(line, cwd=self.folder, start_new_session=True)
        self.yarn.until(lambda: (self.folder / "container").exists() or self.driver.poll() is not None)
        return (self.folder / "container").read_text().strip()

    def go_on(self):
        (self.folder / "go").touch()

    def resume(self):
        return self.command(*self.options, "--out", self.hdfs)

    def check(self, endings):
        assert self.yarn.endings() == endings
        self.command(*self.options, "--out", "local")
        for name, factor in pipelines.load(self.folder / "local").factors.items():
            assert np.array_equal(pipelines.load(self.hdfs).factors[name], factor)


@pytest.fixture
def fit(tmp_path, hdfs, yarn, command, settings):
    yield (fit := Fit(tmp_path, hdfs, yarn, command, settings))
    fit.go_on()
    if fit.driver:
        fit.driver.kill()
        fit.driver.wait()


@pytest.mark.parametrize(
    ("name", "workers"),
    [
        ("SIGINT", "2"),
        pytest.param("SIGTERM", "1", marks=long),
        pytest.param("SIGKILL", "2", marks=long),
    ],
)
def test_a_signal_to_the_driver_kills_its_application(fit, yarn, name, workers):
    fit.start("--workers", workers)
    send = os.killpg if name == "SIGINT" else os.kill  # Ctrl-C hits the whole group
    send(fit.driver.pid, signal.Signals[name])
    assert fit.driver.wait() != 0
    assert yarn.endings() == ["SUCCEEDED", "KILLED"]
    assert fit.resume().stderr.count(f" as {yarn.applications()[-1]['id']}.") == 1
    fit.check(["SUCCEEDED", "KILLED", "SUCCEEDED"])


@long
def test_the_resume_kills_the_orphan_of_a_machine_that_went_down(fit, yarn):
    fit.start()
    processes = [fit.driver.pid, *descendants(fit.driver.pid)]
    for stop in (signal.SIGSTOP, signal.SIGKILL):
        for pid in processes:
            os.kill(pid, stop)
    fit.driver.wait()
    orphan = yarn.applications()[-1]
    assert orphan["state"] == "RUNNING"
    assert f"Stopping {orphan['id']}" in fit.resume().stderr
    fit.check(["SUCCEEDED", "KILLED", "SUCCEEDED"])


@long
@pytest.mark.parametrize("maps", [2, 1], ids=["a task's", "the master's"])
def test_a_killed_container_changes_nothing(fit, maps):
    fit.settings(maps=maps)
    subprocess.run(["yarn", "container", "-signal", fit.start(), "FORCEFUL_SHUTDOWN"], check=True)
    assert fit.driver.wait() == 0
    fit.check(["SUCCEEDED", "SUCCEEDED"])


@long
def test_a_failed_job_is_the_only_one_redone(fit):
    fit.settings(maps=2, attempts=1, properties="mapreduce.map.maxattempts=1")
    fit.start()
    (fit.folder / "fail").touch()
    fit.go_on()
    assert fit.driver.wait() != 0
    (fit.folder / "fail").unlink()
    fit.resume()
    fit.check(["SUCCEEDED", "FAILED", "SUCCEEDED"])


@long
def test_an_application_that_someone_killed_is_not_retried(fit, yarn):
    fit.start()
    subprocess.run(["yarn", "application", "-kill", yarn.applications()[-1]["id"]], check=True)
    assert fit.driver.wait() != 0
    assert yarn.endings() == ["SUCCEEDED", "KILLED"]


@long
def test_a_fit_survives_the_loss_of_one_of_two_datanodes(fit, yarn, hdfs):
    if not (datanode := yarn.folder / "datanode2.pid").exists():
        pytest.skip("needs DATANODES=2 scripts/with-hadoop")
    fit.start()
    os.kill(int(datanode.read_text()), signal.SIGKILL)
    datanode.unlink()  # later tests run on the one that is left
    fit.go_on()
    with connect(hdfs).create(f"{hdfs}-large") as file:  # while the NameNode still offers the lost one
        file.write(content := os.urandom(2**24))
    assert connect(hdfs).read(f"{hdfs}-large") == content
    assert fit.driver.wait() == 0
    fit.check(["SUCCEEDED", "SUCCEEDED"])
