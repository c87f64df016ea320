"""Compiled kernels are kept wherever they can be, and are used again only while they are sound."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import numba
import pytest

from matrixops.kernels import compiling

SOURCES = {
    "__init__": "",
    "constants": "NAMED = 1",
    "settings": "DOTTED = 10",
    "plain": "def unrelated(): pass",
    "far": """
from numba.extending import register_jitable
@register_jitable
def far(): return 100
""",
    "near": """
from matrixops.kernels.compiling import bare_kernel
from sample.far import far
@bare_kernel
def near(): return far() + 1000
""",
    "top": """
from matrixops.kernels.compiling import kernel
from sample import settings
from sample.constants import NAMED
from sample.near import near
from sample.plain import unrelated
@kernel
def top(x): return x + NAMED + settings.DOTTED + near() + 10000
""",
}


@pytest.fixture
def sample(tmp_path, monkeypatch):
    """A package of kernels, with a home and a temporary folder of its own."""
    (tmp_path / "sample").mkdir()
    for name, text in SOURCES.items():
        (tmp_path / f"sample/{name}.py").write_text(text)
    (tmp_path / "tmp").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("XDG_CACHE_HOME", "NUMBA_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    numba.core.config.reload_config()
    return tmp_path / "sample"


def imported():
    """The kernel, as a new process would find it."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "sample"]:
        del sys.modules[name]
    return importlib.import_module("sample.top").top


def called():
    """The result, and whether the kernel was compiled for it."""
    top = imported()
    return top(0), bool(top.stats.cache_misses)


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("power", range(5))
def test_an_edit_of_anything_that_a_kernel_reaches_is_seen(sample, power):
    assert called() == (11111, True)
    name = ["constants", "settings", "far", "near", "top"][power]
    edit(sample / f"{name}.py", f" {10**power}", f" {2 * 10**power}")
    assert called() == (11111 + 10**power, True)


def test_an_edit_of_plain_python_compiles_nothing(sample):
    called()
    edit(sample / "plain.py", "pass", "return 1")
    assert called() == (11111, False)


def test_a_process_that_outlives_an_upgrade_leaves_no_stale_kernel(sample):
    old = imported()
    edit(sample / "far.py", "100", "200")
    assert old(0) == 11111
    assert called() == (11211, True)


def test_our_kernels_depend_on_the_vectors(monkeypatch):
    from matrixops.kernels import products, vectors

    before = compiling._digest_afresh(products)
    monkeypatch.setattr(vectors.__spec__, "__digest__", b"edited")
    assert compiling._digest_afresh(products) != before


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda code: code[:-99], lambda code: code[:999] + bytes(999) + code[1998:]]
)
def test_a_damaged_file_is_replaced(sample, damage):
    called()
    for path in sample.glob("__pycache__/*"):
        path.write_bytes(damage(path.read_bytes()))
    assert [called(), called()] == [(11111, True), (11111, False)]


@pytest.mark.parametrize("blocked", range(4))
def test_kernels_go_to_the_first_folder_that_takes_them(sample, tmp_path, blocked):
    places = [sample / "__pycache__", tmp_path / "home", tmp_path / f"tmp/factorflow-{os.getuid()}"]
    for place in places[:blocked]:
        place.touch()  # a file in the folder's place stops even root
    assert [called(), called()] == [(11111, True), (11111, blocked == 3)]
    assert [place for place in places if any(place.rglob("*.kernel"))] == places[blocked : blocked + 1]


def test_numbas_setting_is_obeyed_and_left_alone(sample, tmp_path, monkeypatch):
    called()
    assert numba.config.CACHE_DIR == "" and "NUMBA_CACHE_DIR" not in os.environ
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "chosen"))
    numba.core.config.reload_config()
    assert called() == (11111, True) and any((tmp_path / "chosen").rglob("top-*"))


def test_processes_that_save_at_once_keep_each_others_kernels(sample):
    script = "from sample.top import top; print(flush=True); input(); top({})"
    paths = os.pathsep.join([str(sample.parent), str(Path(compiling.__file__).parents[2])])
    options = {"env": os.environ | {"PYTHONPATH": paths}, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", script.format(x)], **options) for x in (1, 0.5)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        os.write(process.stdin.fileno(), b"\n")
    for process in processes:
        process.communicate()
    top = imported()
    assert (top(1), top(0.5)) == (11112, 11111.5) and not top.stats.cache_misses
