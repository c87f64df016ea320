import itertools
import json
import shutil

import numpy as np
import pytest

from matrixops.storage.local import LocalFiles
from pipelines import NMF
from pipelines.results.export import replacing

THEIRS = {"notes.txt": "mine", ".hidden": "too", "plots/one.svg": "<svg/>"}


class Killed(BaseException):
    pass


@pytest.fixture
def refit(fit, named):
    path = named(list("abcdefgh"))
    return lambda out, iterations: fit(NMF, path, rank=2, tol=0, iterations=iterations, out=out)


def add(result, files):
    for name, text in files.items():
        (result / name).parent.mkdir(exist_ok=True)
        (result / name).write_text(text)


def others(result, run):
    files = {str(path.relative_to(result)): path for path in result.rglob("*") if path.is_file()}
    return {name: path.read_text() for name, path in files.items() if name not in run.summary["files"]}


def test_what_the_user_added_or_edited_outlives_a_new_result(refit, tmp_path, caplog):
    refit(out := tmp_path / "run", 1)
    add(out / "result", THEIRS | {"F_labels.csv": "annotated", "F_labels.1.csv": "a copy"})
    run = refit(out, 2)
    assert run.summary["iterations"] == 2
    assert others(out / "result", run) == THEIRS | {"F_labels.1.csv": "a copy", "F_labels.2.csv": "annotated"}
    assert "F_labels.2.csv" in caplog.text
    assert (out / "result/F_labels.csv").read_text().startswith('"id","cluster"')


def test_the_users_files_outlive_the_loss_of_the_summary(refit, tmp_path):
    refit(out := tmp_path / "run", 1)
    add(out / "result", THEIRS)
    (out / "result/summary.json").unlink()
    kept = others(out / "result", refit(out, 1))
    assert "<html" in kept.pop("report.1.html")  # with its checksum gone, it may be an edited one
    assert kept == THEIRS


@pytest.mark.parametrize("swaps", [True, False], ids=["in one step", "by renames"])
def test_a_kill_at_any_rename_mixes_no_results_and_loses_no_file(refit, tmp_path, monkeypatch, swaps):
    expected = {n: refit(tmp_path / f"after-{n}", n).factors["F"] for n in (1, 2)}
    add(tmp_path / "after-1/result", THEIRS)
    if not swaps:
        monkeypatch.setattr(LocalFiles, "exchange", lambda *_: False)
    rename = LocalFiles.rename

    def dying(survived):
        count = itertools.count()

        def renamed(files, source, target):
            rename(files, source, target)
            if "result" in (source + target).replace(str(tmp_path), "") and next(count) == survived:
                raise Killed

        return renamed

    for survived in itertools.count():
        out = shutil.copytree(tmp_path / "after-1", tmp_path / f"killed-{survived}")
        with monkeypatch.context() as patch:
            patch.setattr(LocalFiles, "rename", dying(survived))
            try:
                refit(out, 2)
                break
            except Killed:
                pass
        if swaps or (out / "result").exists():
            done = json.loads((out / "result/summary.json").read_text())["iterations"]
            assert np.array_equal(np.load(out / "result/F.npy"), expected[done])
        run = refit(out, 2)
        assert np.array_equal(run.factors["F"], expected[2])
        assert others(out / "result", run) == THEIRS
        assert not (out / replacing.ASIDE).exists()
    assert survived > len(THEIRS)
