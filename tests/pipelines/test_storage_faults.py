"""What befalls a run folder: damage, an edited input, a second writer, a move, a full disk, a power cut."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from commands import BIN, RECIPES
from folders import contents, flip

import pipelines
from matrixops.errors import Failure, Refusal
from matrixops.runs.checkpoints import Checkpoints
from matrixops.storage.local import LocalFiles, temporary_folder
from matrixops.store import FileStore
from pipelines import CP, NMF, ConvexNMF, FlexiFaCT, FlexiFaCTSubepoch, Ingest, NMFIteration, TriFactorization
from pipelines.fitting.goals import WholeFit
from tests.conftest import unavailable

every_model = pytest.mark.parametrize("task", [NMF, ConvexNMF, TriFactorization, FlexiFaCT, CP])


@pytest.fixture
def X(tmp_path):
    return shutil.copy(RECIPES, tmp_path / "X.csv")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def run(fit, X):
    return lambda task, data=X, iterations=3, **more: fit(
        task, data, rank=3, tol=0, iterations=iterations, **more
    )


def bits(model):
    factors = {name: factor.tobytes() for name, factor in model.factors.items()}
    return factors, {name: ids.tolist() for name, ids in model.ids.items()}, model.history


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def interrupt(monkeypatch, run, task, out):
    """Leave a run as a kill just before its second checkpoint would."""
    save = Checkpoints.save

    def save_once(self, *arguments):
        if self.steps():
            raise KeyboardInterrupt
        save(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoints, "save", save_once)
        run(task, out=out, plan="stepwise")


@every_model
def test_every_damaged_block_is_rebuilt_or_never_read(run, task, out, tmp_path, caplog):
    expected = bits(run(task))
    for iterations in (1, 2):
        run(task, out=out, iterations=iterations)
    for number, block in enumerate(sorted(out.rglob("*.block"))):
        copy = shutil.copytree(out, tmp_path / f"copy-{number}")
        (flip, truncate)[number % 2](damaged := copy / block.relative_to(out))
        left = damaged.read_bytes()
        assert bits(run(task, out=copy)) == expected
        is_rebuilt = damaged.exists() and damaged.read_bytes() != left
        assert f"{damaged} is damaged" in caplog.text or not is_rebuilt
    assert caplog.text.count("is damaged") >= 5


@every_model
def test_an_edited_input_is_refused_and_a_touched_copy_resumes(run, task, X, out, tmp_path, monkeypatch):
    interrupt(monkeypatch, run, task, out)
    copy, before = shutil.copy(X, tmp_path / "copy.csv"), contents(out)
    stamps = X.stat()
    X.write_text(X.read_text().replace(",1\n", ",2\n", 1))
    os.utime(X, ns=(stamps.st_atime_ns, stamps.st_mtime_ns))  # the same size and time
    with pytest.raises(Refusal, match="contents of --data"):
        run(task, out=out, plan="stepwise")
    assert contents(out) == before
    assert bits(run(task, copy, out=out, plan="stepwise")) == bits(run(task, copy, plan="stepwise"))


@every_model
def test_two_writers_make_one_good_result(run, task, X, out):
    expected, together = bits(run(task)), threading.Barrier(2)

    def write(threads):
        together.wait()
        task(data=X, rank=3, tol=0, iterations=3, out=out, threads=threads).run()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, [1, 2]))
    assert bits(pipelines.load(out)) == expected


@every_model
def test_a_moved_run_loads_and_resumes_without_its_input(run, task, X, out, tmp_path, monkeypatch):
    expected = bits(run(task, plan="stepwise"))
    interrupt(monkeypatch, run, task, out)
    X.unlink()
    moved = shutil.move(out, tmp_path / "moved")
    assert pipelines.load(moved).summary == {}
    assert bits(run(task, out=moved, plan="stepwise")) == expected
    assert bits(pipelines.load(shutil.move(moved, out))) == expected


@pytest.mark.parametrize("block", ["blocks/X-00000.block", "ids/*"])
def test_damaged_data_is_kept_until_its_input_is_back(run, X, out, block):
    expected = bits(run(NMF))
    run(NMF, out=out, iterations=2)
    flip(damaged := max(out.glob(f"blocks/data/{block}")))
    before, away = contents(out), X.rename(X.with_name("away.csv"))
    with pytest.raises(Failure, match=f"{damaged.name} is damaged.*X.csv, which no longer exists"):
        run(NMF, out=out)
    assert all(path.read_bytes() == before[path] for path in before if path.is_relative_to(out / "blocks"))
    away.rename(X)
    assert bits(run(NMF, out=out)) == expected


def test_a_repair_does_not_read_an_input_that_changed_during_the_run(run, X, out, monkeypatch):
    run(NMF, out=out, iterations=2)
    flip(out / "blocks/data/blocks/X-00000.block")
    work = WholeFit.work

    def edit_and_work(*arguments):
        X.write_text(X.read_text().replace(",1\n", ",2\n", 1))
        work(*arguments)

    monkeypatch.setattr(WholeFit, "work", edit_and_work)
    with pytest.raises(Failure, match="X.csv, which has changed"):
        run(NMF, out=out)


def test_the_same_command_repairs_the_ids_of_a_finished_run(run, out):
    expected = bits(run(NMF, out=out))
    flip(max(out.glob("blocks/data/ids/*")))
    assert bits(run(NMF, out=out)) == expected


def test_the_same_command_repairs_ingested_data_if_it_has_the_input(X, out):
    (task := Ingest(data=X, out=out)).run()
    before = contents(out)
    flip(out / "blocks/ingested/blocks/X-00000.block")
    away = X.rename(X.with_name("away.csv"))
    assert not task.complete()
    with pytest.raises(Failure, match="no longer exists"):
        task.run()
    assert contents(out).keys() == before.keys()
    away.rename(X)
    task.run()
    assert contents(out) | {out / "run.log": before[out / "run.log"]} == before
    assert "no longer exists" in (out / "run.log").read_text()


def test_a_subepoch_repairs_the_block_that_counts_its_steps(fit, X, out):
    expected = bits(fit(FlexiFaCTSubepoch, X, rank=3, blocks=2, epoch=2, out=out))
    flip(out / "blocks/strata/problem/problem-00000.block")
    assert bits(fit(FlexiFaCTSubepoch, X, rank=3, blocks=2, epoch=2, out=out)) == expected


def test_a_damaged_older_checkpoint_is_dropped(fit, X, out, caplog):
    fit(NMFIteration, X, rank=3, iteration=2, out=out)
    flip(out / "iterations/000001/checkpoint/state-00000.block")
    fit(NMFIteration, X, rank=3, iteration=3, out=out)
    assert sorted(os.listdir(out / "iterations")) == ["000002", "000003"]
    assert "Recomputing" not in caplog.text


@pytest.mark.parametrize("plan", ["stepwise", "fused"])
def test_all_that_a_checkpoint_needs_is_durable_before_an_older_one_goes(run, out, monkeypatch, plan):
    synced, removals, remove = set(), [], FileStore.remove

    def check_and_remove(store, folder):
        if folder.endswith("/checkpoint"):
            newest = Checkpoints(store).steps()[-1]
            needed = [
                "blocks",
                f"iterations/{newest:06d}/checkpoint",
                *Checkpoints(store).read(newest)[0].folders,
            ]
            files = [path for name in needed for path in (out / name).rglob("*.block")]
            folders = [parent for path in files for parent in path.parents if parent.is_relative_to(out)]
            removals.append({str(path) for path in files + folders} - synced)
        remove(store, folder)

    monkeypatch.setattr(LocalFiles, "sync", lambda _, path: synced.add(path))
    monkeypatch.setattr(FileStore, "remove", check_and_remove)
    monkeypatch.setattr("pipelines.fitting.loop.CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr("pipelines.fitting.loop.CHECKPOINT_SHARE", np.inf)
    run(NMF, out=out, plan=plan)
    assert removals == [set(), set()]


def test_ingested_data_is_durable(X, out, monkeypatch):
    synced = set()
    monkeypatch.setattr(LocalFiles, "sync", lambda _, path: synced.add(path))
    Ingest(data=X, out=out).run()
    assert synced >= set(map(str, (out / "blocks").rglob("*"))) != set()


def test_a_command_clears_what_a_kill_left_after_the_result(run, command, X, out):
    run(NMF, out=out)
    before = contents(out)
    for folder in (".staging/dead", "iterations/000003/finish"):
        (out / folder).mkdir(parents=True)
        (out / folder / "F-00000.block").touch()
    command("NMF", "--data", X, "--rank", 3, "--tol", 0, "--iterations", 3, "--out", out)
    assert contents(out) == before


def test_ingest_clears_what_a_kill_left_after_its_matrix(X, out):
    (task := Ingest(data=X, out=out)).run()
    before = set(out.rglob("*"))
    for folder in (".staging", "blocks/ingested/work/sorted"):
        (out / folder).mkdir(parents=True)
    task.run()
    assert set(out.rglob("*")) == before


def test_the_temporary_folder_of_a_dead_process_is_cleared(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    die = "import os, matrixops.storage.local as f\n"
    die += "with f.temporary_folder() as t: print(t, flush=True); os._exit(0)"
    with temporary_folder() as live:
        environment = os.environ | {"TMPDIR": str(tmp_path)}
        dead = subprocess.check_output([sys.executable, "-c", die], env=environment, text=True).strip()
        assert os.path.isdir(dead)
        with temporary_folder():
            assert os.path.isdir(live) and not os.path.exists(dead)
    assert not os.path.exists(live)


def test_a_lock_that_was_removed_while_we_waited_is_taken_anew(tmp_path):
    path, waiting, files = str(tmp_path / "run/.lock"), threading.Event(), LocalFiles()

    def second():
        with files.lock(path, waiting.set):
            return os.path.exists(path)

    with ThreadPoolExecutor(1) as pool:
        with files.lock(path, waiting.set):
            is_there = pool.submit(second)
            waiting.wait()
            shutil.rmtree(tmp_path / "run")
        assert is_there.result()


FILLING = """
import json, logging, shutil, subprocess, sys, traceback, pipelines
from matrixops.errors import explain

logging.disable()
luigi_command, options, places = sys.argv[1], json.loads(sys.argv[2]), set()
def room(kilobytes):
    subprocess.run(["mount", "-o", f"remount,size={kilobytes}k", "disk"], check=True)

subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40k", "none", "disk"], check=True)
words = [word for name, value in options.items() for word in (f"--{name}", str(value))]
subprocess.run([luigi_command, "--module", "pipelines", "NMF", "--out", "disk/run", *words])
for kilobytes in (round(40 * 1.1**step) for step in range(60)):
    room(kilobytes)
    try:
        pipelines.NMF(out="disk/run", **options).run()
        break
    except Exception as error:
        assert "No room" in (explain(error) or ""), traceback.format_exc()
        places |= {frame.name for frame in traceback.extract_tb(error.__traceback__)}
shutil.copytree("disk/run", "run")
print(*places)
"""


@pytest.mark.parametrize(("plan", "place"), [("fused", "_keep"), ("stepwise", "step")])
def test_a_full_disk_is_told_and_the_run_resumes_once_there_is_room(fit, tmp_path, out, plan, place):
    """On a small disk of its own, which grows after each failure. The fused plan spills to it."""
    private = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        unavailable("needs a private mount namespace")
    cells = np.random.default_rng(0).integers(0, [12_000, 50], (12_000, 2))
    np.savetxt(data := tmp_path / "tall.csv", np.c_[cells, np.arange(12_000) % 5 + 1], "%d", ",")
    options = {"data": str(data), "rank": 4, "iterations": 3, "plan": plan, "memory": "1MB", "init": "random"}
    expected = bits(fit(NMF, **options))
    (tmp_path / "disk").mkdir()
    fill = [*private, sys.executable, "-c", FILLING, BIN / "luigi", json.dumps(options)]
    done = subprocess.run(fill, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    assert f"error: No room to write {tmp_path}/disk/run" in done.stderr
    assert {"ingest", place, "finish"} <= set(done.stdout.split())
    assert bits(pipelines.load(out)) == expected
