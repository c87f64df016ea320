import io
import subprocess
import sys
import tarfile
import threading
from importlib import import_module

import numpy as np
import pytest

from matrixops.errors import Refusal
from matrixops.job import Job
from matrixops.storage.hdfs import faults
from tasks.engines import code
from tasks.engines.hadoop import shuffle
from tasks.engines.hadoop.settings import Settings
from tasks.engines.hadoop.streaming import Spread


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """The files by which a standard install is recognised. Nothing runs them."""
    for name in ("bin/hadoop", "share/hadoop/tools/lib/hadoop-streaming-3.5.0.jar"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("HADOOP_HOME", raising=False)
    return tmp_path


@pytest.mark.parametrize("reducers", [1, 2, 7, 31, 200, 512, 5000])
def test_each_route_hashes_to_its_reducer(reducers):
    for reducer in range(reducers):
        hashed = 1
        for byte in np.frombuffer(shuffle.route(reducer, reducers), np.int8):  # WritableComparator.hashBytes
            hashed = (31 * hashed + int(byte)) & 0x7FFFFFFF
        assert hashed % reducers == reducer


def test_records_that_a_reducer_leaves_unread_do_not_reach_the_next_key():
    stream = io.BytesIO()
    for key, number in [(0, 0), (0, 1), (4, 0)]:
        shuffle.send(stream, 2, key, 0, number, {"values": np.full(300_000, 10.0 * key + number)})
    stream.seek(0)
    firsts = {key: next(records, None) for key, records in shuffle.receive(stream, range(0, 8, 2))}
    assert firsts[2] is firsts[6] is None
    assert (firsts[0]["values"] == 0).all() and (firsts[4]["values"] == 40).all()


@pytest.mark.parametrize("maps", [1, 3, 10, 99])
def test_map_lines_cover_each_index_once(installed, settings, maps):
    settings(maps=maps)
    job = Job("Probe", "", "out", "m:f", 10)
    lines = Spread.of(job, 0, 2**30, Settings.read()).lines(job).splitlines()
    assert len(lines) == min(maps, 10)
    assert [index for line in lines for index in range(*map(int, line.split()))] == list(range(10))


def test_settings_reach_the_job(installed, settings):
    settings(pool="science", properties="a.mixedCase = x=y\nmapreduce.map.memory.mb=99")
    job, chosen = Job("Probe", "", "out", "m:f", 1), Settings.read()
    properties = Spread.of(job, 0, 2**30, chosen).properties(job, chosen)
    assert chosen.streaming_jar == str(installed / "share/hadoop/tools/lib/hadoop-streaming-3.5.0.jar")
    assert properties["mapreduce.job.queuename"] == "science"
    assert (properties["a.mixedCase"], properties["mapreduce.map.memory.mb"]) == ("x=y", "99")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("command", "no-such-hadoop"),
        ("streaming_jar", "/no/such.jar"),
        ("reducers", "0"),
        ("maps", "many"),
        ("environment", "env.rar"),
        ("code_folder", "/local"),
        ("properties", "lonely"),
    ],
)
def test_a_wrong_setting_is_named(installed, settings, name, value):
    settings(**{name: value})
    with pytest.raises(Refusal, match=rf"\[hadoop\] {name}") as caught:
        Settings.read()
    assert value in str(caught.value) and "\n" not in str(caught.value)


def names_in(archive):
    with tarfile.open(fileobj=io.BytesIO(archive)) as opened:
        return opened.getnames()


def test_a_users_module_is_shipped_with_its_neighbours(tmp_path, monkeypatch):
    (tmp_path / "my_rules").mkdir()
    (tmp_path / "my_rules/__init__.py").touch()
    (tmp_path / "my_rules/clip.py").write_text("import my_constants")
    (tmp_path / "my_constants.py").touch()
    (tmp_path / "never_imported.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    import_module("my_rules.clip")

    def shipped(*functions):
        return code.user_code(Job("Probe", "", "out", "math:sqrt", 1, arguments={"steps": [functions]}))

    assert shipped("numpy:sign", "matrixops.kernels:divide", "text:that looks like nothing") is None
    assert names_in(shipped("my_rules.clip:f")) == [
        "my_constants.py",
        "my_rules/__init__.py",
        "my_rules/clip.py",
    ]


def test_the_worker_does_not_import_luigi():
    check = "import sys, tasks.engines.hadoop.worker; assert not {'luigi', 'snakebite'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_a_write_that_hangs_becomes_an_error():
    never = threading.Event()
    with pytest.raises(OSError, match="No DataNode took the data"):
        faults.bounded(never.wait, 0.1)
    never.set()
