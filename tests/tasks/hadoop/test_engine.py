import re
import shlex
import sys
import tarfile

import pytest

from matrixops.errors import DamagedBlock, Failure, Refusal
from matrixops.job import Job, reference
from matrixops.storage import blocks
from matrixops.storage.files import STAGING
from matrixops.storage.hdfs import connect
from matrixops.store import FileStore
from tasks.engines.hadoop.engine import HadoopEngine
from tasks.engines.local import LocalEngine
from tasks.engines.session import Monitor

pytestmark = pytest.mark.cluster

MEMORY = 2**28
ONE_TRY = "mapreduce.map.maxattempts=1"


class Listener(Monitor):
    def __init__(self):
        self.fractions, self.links = [], []

    def progress(self, fraction):
        self.fractions.append(fraction)

    def link(self, url):
        self.links.append(url)


@pytest.fixture
def store(hdfs):
    return FileStore(hdfs)


def run(store, mapper, folder="out", maps=1, monitor=None, **fields):
    job = Job("Probe", "a test", folder, reference(mapper), maps, **fields)
    return HadoopEngine.configured(LocalEngine(1, MEMORY)).run(job, store, monitor or Monitor())


def told(store, name, index=0, folder="out"):
    return blocks.to_json(store.read(folder, name, index))


def calls(tmp_path):
    return len((tmp_path / "calls").read_text().split())


def test_records_arrive_as_on_the_local_engine(store, probes, settings, yarn, tmp_path):
    settings(maps=2, reducers=3)
    fields, listener = {"maps": 5, "reducer": reference(probes.gather), "keys": 6}, Listener()
    shuffled = run(store, probes.scatter, monitor=listener, **fields)

    local = FileStore(str(tmp_path))
    job = Job("Probe", "a test", "out", reference(probes.scatter), **fields)
    sent = LocalEngine(2, MEMORY).run(job, local, Monitor())
    assert store.names("out") == local.names("out")
    assert [told(store, "seen", key) for key in range(6)] == [told(local, "seen", key) for key in range(6)]
    assert told(store, "seen", probes.UNUSED_KEY) == []
    assert sent < shuffled < 1.01 * sent

    maps = [told(store, "mapped", index) for index in range(5)]
    reducers = [told(store, "reduced", key)["attempt"] for key in range(6)]
    assert len({found["attempt"] for found in maps}) == 2
    assert [reducers.count(attempt) for attempt in set(reducers)] == [2, 2, 2]
    assert not any(found["luigi"] for found in maps)
    assert maps[0]["code"] != blocks.__file__

    assert yarn.applications()[0]["id"] in listener.links[0]
    assert listener.fractions == sorted(listener.fractions) and listener.fractions[-1] == 1
    assert store.names(STAGING) == store.names(".applications") == []


def test_code_is_shipped_and_kernels_are_compiled_once(store, probes, settings):
    settings(code_folder=store.path("code"))

    def shipped():
        return {name: connect(store.root).status(store.path(f"code/{name}")) for name in store.names("code")}

    run(store, probes.use_kernel, "first", arguments="cold")
    before = shipped()
    run(store, probes.use_kernel, "second")
    assert before and shipped() == before
    assert told(store, "kernel", folder="first")[1] > 0
    assert told(store, "kernel", folder="second") == [12, 0]


def test_a_refusal_comes_back_as_itself_and_is_not_retried(store, probes, settings, yarn, tmp_path):
    with pytest.raises(Refusal, match=r"^Line 7 is not a number\.\nCorrect it\.$"):
        run(store, probes.refuse, arguments=str(tmp_path))
    assert calls(tmp_path) == len(yarn.applications()) == 1
    assert not store.has("out")


@pytest.mark.long
def test_a_damaged_block_is_named(store, probes):
    files, path = connect(store.root), store.path("in/X-00000.block")
    with files.create(path) as file:
        file.write(blocks.MAGIC + b"cut short")
    with pytest.raises(DamagedBlock) as caught:
        run(store, probes.read_input, inputs={"X": "in"})
    assert caught.value.path == path


def test_a_crash_shows_its_traceback_and_application(store, probes, settings, yarn):
    settings(properties=ONE_TRY)
    with pytest.raises(Failure) as caught:
        run(store, probes.crash)
    (application,) = yarn.applications()
    assert application["id"] in str(caught.value)
    assert re.search(r"Traceback.*probes\.py.*in crash.*KeyError: 'no such key'", str(caught.value), re.S)
    assert not store.has("out") and store.names(STAGING) == []


def test_a_failed_attempt_leaves_nothing_behind(store, probes, tmp_path):
    run(store, probes.fail_at_first, arguments=str(tmp_path))
    assert store.names("out") == ["block-00000.block"]
    assert told(store, "block") == 2


@pytest.mark.long
def test_a_transient_failure_is_retried_a_bounded_number_of_times(store, probes, settings, yarn, tmp_path):
    settings(attempts=2, properties=ONE_TRY)
    with pytest.raises(Failure, match="ConnectionResetError: the network dropped"):
        run(store, probes.always_drop, arguments=str(tmp_path))
    assert calls(tmp_path) == 2
    assert yarn.endings() == ["FAILED", "FAILED"]


@pytest.mark.long
def test_a_long_call_does_not_time_out(store, probes, settings, yarn):
    properties = ["mapreduce.task.timeout=18000", "mapreduce.task.timeout.check-interval-ms=1000", ONE_TRY]
    settings(attempts=1, maps=2, properties="\n".join(properties))
    run(store, probes.sleep, maps=2, arguments=40)
    assert yarn.endings() == ["SUCCEEDED"]


@pytest.mark.long
def test_a_container_that_is_too_small_is_enlarged(store, probes, settings, yarn):
    settings(maps=2, properties="mapreduce.map.maxattempts=2")  # the client shows no last attempt
    run(store, probes.hoard, maps=2, arguments=1100 * 2**20, peak=1)
    assert told(store, "size") == 1100 * 2**20
    assert yarn.endings()[0] == "FAILED"


@pytest.mark.long
def test_workers_run_the_python_of_an_environment_archive(store, probes, settings, tmp_path):
    (tmp_path / "bin").mkdir()
    python = tmp_path / "bin/python"
    python.write_text(f'#!/bin/sh\necho "$0" >{tmp_path}/ran\nexec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    with tarfile.open(tmp_path / "env.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "bin", "bin")
    settings(environment=tmp_path / "env.tar.gz")
    run(store, probes.describe)
    assert (tmp_path / "ran").read_text().strip().endswith("environment/bin/python")


@pytest.mark.long
def test_a_missing_python_names_the_setting(store, probes, settings):
    settings(python_executable="/no/such/python", attempts=1, properties=ONE_TRY)
    with pytest.raises(Failure, match=r"(?s)/no/such/python.*\[hadoop\] python_executable"):
        run(store, probes.describe)


@pytest.mark.long
def test_an_unknown_queue_is_named_and_not_retried(store, probes, settings, caplog):
    settings(pool="nowhere")
    with pytest.raises(Failure, match="unknown queue: nowhere"):
        run(store, probes.describe)
    assert "again" not in caplog.text


def test_a_missing_resource_manager_gets_one_line(store, probes, settings):
    settings(properties="yarn.resourcemanager.address=localhost:1")
    with pytest.raises(Failure, match=r"^No ResourceManager answers at localhost\S*:1\. .*$"):
        run(store, probes.describe)
