"""What we make on HDFS has the permissions that Hadoop's own client would give it."""

import os
import shutil
import subprocess

import pytest

import pipelines
from matrixops.errors import Refusal
from matrixops.storage.hdfs import site

UMASKS = {
    "": 0o022,
    "077": 0o077,
    "0002": 0o002,
    "u=rwx,g=rx,o=": 0o027,
    "ug=rwx": 0o007,
    "a+rx, u=rwx": 0o022,
    "a=rwx,o-w": 0o007,  # to Hadoop, a later clause replaces an earlier one
}


@pytest.fixture
def umask(tmp_path, monkeypatch):
    """Sets the umask for the driver alone. The nodes keep their configuration."""
    cluster = os.environ.get("HADOOP_CONF_DIR")

    def choose(text):
        folder = tmp_path / f"conf-{os.urandom(4).hex()}"
        shutil.copytree(cluster, folder) if cluster else folder.mkdir()
        path, end = folder / "core-site.xml", "</configuration>"
        before = path.read_text() if cluster else f"<configuration>{end}"
        entry = f"<property><name>{site.UMASK}</name><value>{text}</value></property>"
        path.write_text(before.replace(end, entry + end))
        monkeypatch.setenv("HADOOP_CONF_DIR", str(folder))

    return choose


def hadoop_fs(*arguments):
    return subprocess.run(["hadoop", "fs", *arguments], capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("text", UMASKS)
def test_octal_and_symbolic_umasks_are_read(umask, text):
    umask(text)
    assert site.umask() == UMASKS[text]


@pytest.mark.parametrize("text", ["77", "099", "private"])
def test_an_invalid_umask_is_refused(umask, text):
    umask(text)
    with pytest.raises(Refusal, match=f"umask-mode is '{text}'"):
        site.umask()


@pytest.mark.cluster
@pytest.mark.long
def test_hadoop_reads_these_umasks_as_we_do(umask, hdfs):
    for number, text in enumerate(filter(None, UMASKS)):
        hadoop_fs(f"-D{site.UMASK}={text}", "-mkdir", "-p", f"{hdfs}/{number}")
    modes = [int(mode, 8) for mode in hadoop_fs("-stat", "%a", f"{hdfs}/*").split()]
    assert modes == [0o777 & ~mask for text, mask in UMASKS.items() if text]


@pytest.mark.cluster
def test_all_that_a_task_makes_obeys_the_umask(umask, hdfs, settings, yarn):
    hadoop_fs("-mkdir", "-p", hdfs)
    umask("u=rwx,g=rx,o=")
    settings(code_folder=f"{hdfs}/new/code")
    pipelines.Generate(rows=20, columns=10, entries=50, out=f"{hdfs}/also/new/run").run()
    listed = {line.split()[-1]: line[:10] for line in hadoop_fs("-ls", "-R", hdfs).splitlines()}
    assert yarn.applications()
    for part in ("code.tar", ".lock/", ".block", "run.json"):
        assert any(part in path for path in listed), part
    assert set(listed.values()) == {"drwxr-x---", "-rw-r-----"}, listed
