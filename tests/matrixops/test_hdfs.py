import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import matrixops.storage.hdfs
from matrixops.errors import Failure, Refusal
from matrixops.storage.hdfs import HdfsFiles, connect, contents, lease, site
from matrixops.storage.paths import files_at
from matrixops.store import FileStore

cluster = pytest.mark.cluster


@pytest.fixture(params=["local", pytest.param("hdfs", marks=cluster)])
def root(request, tmp_path):
    root = str(tmp_path) if request.param == "local" else request.getfixturevalue("hdfs")
    files_at(root).mkdir(root)
    return root


@pytest.fixture
def configured(tmp_path, monkeypatch):
    def configure(properties):
        entries = (f"<property><name>{n}</name><value>{v}</value></property>" for n, v in properties.items())
        (tmp_path / "core-site.xml").write_text(f"<configuration>{''.join(entries)}</configuration>")
        monkeypatch.setenv("HADOOP_CONF_DIR", str(tmp_path))

    return configure


@pytest.fixture
def deaf_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]


def write(path, content):
    with files_at(path).create(path) as file:
        file.write(content)


def test_contents_come_back(root):
    files, content = files_at(root), np.random.default_rng(0).bytes(9_000_001)
    write(path := f"{root}/a file, #1 é%20", memoryview(content))
    write(f"{root}/empty", b"")
    assert files.names(root) == ["a file, #1 é%20", "empty"]
    assert files.status(path)[:2] == (False, len(content))
    assert bytes(files.read(path)) == content and bytes(files.read(f"{root}/empty")) == b""
    with files.open(path) as file:
        assert file.readline() == content[: content.index(b"\n") + 1]
        assert file.seek(-5, os.SEEK_END) == len(content) - 5
        assert file.read(99) == content[-5:] and file.read() == b""
    with pytest.raises(FileExistsError):
        write(path, b"")


def test_missing_paths(root):
    files, missing = files_at(root), f"{root}/missing"
    write(f"{root}/file", b"")
    assert not files.exists(missing) and not files.exists(f"{root}/file/below")
    assert files.names(missing) == files.names(f"{root}/file") == []
    files.remove(missing)
    for call in (files.read, files.open, files.status, lambda path: files.rename(path, f"{root}/other")):
        with pytest.raises(FileNotFoundError):
            call(missing)
    with pytest.raises(FileExistsError):
        files.mkdir(f"{root}/file")


def test_a_rename_neither_nests_nor_overwrites(root):
    files = files_at(root)
    for folder in ("source/inside", "empty", "full/inside"):
        files.mkdir(f"{root}/{folder}")
    write(f"{root}/file", b"")
    for taken in ("empty", "full", "file"):
        with pytest.raises(FileExistsError):
            files.rename(f"{root}/source", f"{root}/{taken}")
    files.rename(f"{root}/source", f"{root}/free")
    assert files.names(root) == ["empty", "file", "free", "full"]


@cluster
def test_threads_publish_blocks_that_are_whole_once_they_appear(hdfs):
    store = FileStore(hdfs)
    with ThreadPoolExecutor(8) as pool:
        with store.publish("folder") as put:
            list(pool.map(lambda index: put("A", index, {"values": np.full(9, index)}), range(100)))
        assert all(pool.map(store.has, ["folder"] * 100))
        firsts = pool.map(lambda index: store.read("folder", "A", index)["values"][0], range(100))
        assert list(firsts) == list(range(100))


@cluster
def test_a_file_that_fails_to_close_is_not_published(hdfs):
    files, staged = connect(hdfs), FileStore(hdfs).staging_path()
    with files.create(f"{staged}/file") as file:
        file.write(b"content")
        file.flush()
        files.namespace.remove(f"{staged}/file")
    with pytest.raises(OSError):
        files.rename(staged, f"{hdfs}/published")
    assert not files.exists(f"{hdfs}/published")


@cluster
def test_a_fork_reads_just_after_its_parent(hdfs):
    def copy():
        write(f"{hdfs}/copy", connect(hdfs).read(f"{hdfs}/file"))

    write(f"{hdfs}/file", b"content")
    connect(hdfs).read(f"{hdfs}/file")
    child = multiprocessing.get_context("fork").Process(target=copy, daemon=True)
    child.start()
    child.join(60)
    assert bytes(connect(hdfs).read(f"{hdfs}/copy")) == b"content"


@cluster
def test_bytes_that_rotted_on_the_datanodes_are_never_read(hdfs, monkeypatch):
    write(f"{hdfs}/file", content := os.urandom(4321))
    monkeypatch.setattr(contents, "patiently", partial(contents.patiently, patience=0))
    for replica in Path(os.environ["HADOOP_CLUSTER_DIR"]).glob("data/datanode*/**/blk_*[0-9]"):
        with suppress(FileNotFoundError):  # the blocks of earlier tests are being deleted
            if replica.stat().st_size == len(content) and replica.read_bytes() == content:
                replica.write_bytes(content[::-1])
    with pytest.raises(OSError, match=f"No DataNode gives a sound copy.*{hdfs}/file"):
        connect(hdfs).read(f"{hdfs}/file")


@cluster
def test_a_name_service_finds_the_namenode_that_answers(hdfs, configured, deaf_port):
    live = site.service(hdfs)
    configured(
        {
            "fs.defaultFS": "hdfs://pair",
            "dfs.ha.namenodes.pair": "one, two",
            "dfs.namenode.rpc-address.pair.one": f"127.0.0.1:{deaf_port}",
            "dfs.namenode.rpc-address.pair.two": live,
        }
    )
    write(f"{hdfs}/file", b"content")
    for service in ("pair", live):
        url = f"hdfs://{service}{site.plain(hdfs)}"
        assert connect(url).names(url) == ["file"] and bytes(connect(url).read(f"{url}/file")) == b"content"


@cluster
def test_another_user_is_denied_at_once(hdfs, monkeypatch):
    connect(hdfs).mkdir(hdfs)
    monkeypatch.setenv("HADOOP_USER_NAME", "guest")
    guest = HdfsFiles(site.service(hdfs))
    for call in (guest.mkdir, guest.create):
        with pytest.raises(PermissionError, match="user=guest"):
            call(f"{hdfs}/new")
    monkeypatch.undo()


def test_a_missing_namenode_gets_one_line(command, deaf_port, tmp_path):
    np.save(tmp_path / "x.npy", np.ones((3, 3)))
    out = f"hdfs://127.0.0.1:{deaf_port}/run"
    line = ["NMF", "--data", "x.npy", "--rank", 1, "--engine", "local", "--out", out]
    errors = command(*line, succeeds=False).stderr
    assert f"No active NameNode answers at 127.0.0.1:{deaf_port}" in errors and "Traceback" not in errors


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(matrixops.storage.hdfs, "_connections", {})
    monkeypatch.setitem(sys.modules, "hdfs_native", None)
    with pytest.raises(Refusal, match=r"pip install 'factorflow\[hdfs\]'"):
        connect("hdfs://localhost/run")


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("hdfs://localhost/run[1]", r"has '\[' in it"),
        ("hdfs://localhost/run*", r"has '\*' in it"),
        ("hdfs://localhost/12:30", "has ':' in it"),
        ("hdfs://localhost:port/run", "not the address of a NameNode"),
        ("hdfs:///run", "fs.defaultFS is file:///"),
    ],
)
def test_a_bad_url_is_refused(configured, url, message):
    configured({"fs.defaultFS": "file:///"})
    with pytest.raises(Refusal, match=message):
        connect(url)


HOLDER = """
import sys, time
from matrixops.storage.hdfs import connect
with connect(sys.argv[1]).lock(sys.argv[1], print):
    print("held", flush=True)
    time.sleep(600)
"""


@pytest.fixture
def brief_leases(monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.1)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 2)


@cluster
@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_lock_ends_with_its_holder(hdfs, tmp_path, brief_leases, elsewhere):
    env = os.environ | ({"TMPDIR": str(tmp_path)} if elsewhere else {})  # all that holders on a machine share
    with subprocess.Popen([sys.executable, "-c", HOLDER, f"{hdfs}/.lock"], env=env, stdout=-1) as holder:
        assert holder.stdout.readline() == b"held\n"
        holder.send_signal(signal.SIGKILL)
    waits = []
    with connect(hdfs).lock(f"{hdfs}/.lock", lambda: waits.append(True)):
        assert waits == [True] * elsewhere


@cluster
def test_living_holders_take_turns(hdfs, brief_leases):
    events, ready = [], threading.Barrier(3)

    def hold(seconds):
        ready.wait()
        with connect(hdfs).lock(f"{hdfs}/.lock", lambda: None):
            events.append("in")
            time.sleep(seconds)
            events.append("out")

    write(f"{hdfs}/.lock", b"")  # as in a run copied from a local disk
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(hold, [1.2 * lease.EXPIRY_SECONDS] * 3))
    assert events == ["in", "out"] * 3


@cluster
def test_a_stalled_holder_stops_writing_once_its_lock_is_taken(hdfs, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 600)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.5)
    stalled, other = HdfsFiles(site.service(hdfs)), HdfsFiles(site.service(hdfs))
    other.mkdir(f"{hdfs}/folder")
    with (
        stalled.lock(f"{hdfs}/.lock", print),
        other.lock(f"{hdfs}/.lock", print),
        pytest.raises(Failure, match="Another run took"),
    ):
        stalled.remove(f"{hdfs}/folder")
    assert other.exists(f"{hdfs}/folder")
