"""What the three tasks promise about their --out, and as Luigi tasks and commands."""

import shutil

import luigi
import pandas as pd
import pytest
from folders import contents

from matrixops.errors import Refusal
from matrixops.scoring import ranking
from pipelines import NMF, NMFIteration, Predict, Recommend, Transform
from pipelines.serving.output import Output

READING = {"columns": "user,item,rating", "rank": 3}


@pytest.fixture(params=[Transform, Predict, Recommend])
def task(request, served, ratings, tmp_path):
    """With its own copies of a model and of data."""
    shutil.copytree(served("hals").run, tmp_path / "run")
    (tmp_path / "data.csv").write_text("".join(ratings.read_text().splitlines(True)[:200]))
    return request.param(model=tmp_path / "run", data=tmp_path / "data.csv", out=tmp_path / "out.csv")


def test_the_model_is_only_read_and_a_second_call_does_nothing(task, tmp_path):
    before = contents(tmp_path / "run")
    assert not task.complete()
    task.run()
    made = (tmp_path / "out.csv").stat()
    task.run()
    assert task.complete() and (tmp_path / "out.csv").stat().st_mtime_ns == made.st_mtime_ns
    assert contents(tmp_path / "run") == before
    assert sum(map(len, contents(tmp_path / ".out.csv.factorflow").values())) < 4096


@pytest.mark.parametrize("changed", ["model", "data"])
def test_a_stale_output_is_refused_until_it_is_deleted(task, fit, ratings, tmp_path, changed):
    task.run()
    old = (out := tmp_path / "out.csv").read_text()
    if changed == "model":
        fit(NMF, ratings, tmp_path / "run", iterations=30, tol=0, **READING)
    else:
        user, item = pd.read_csv(out).iloc[0, :2] if isinstance(task, Recommend) else ("u001", "Red Gravity")
        with open(task.data, "a") as file:
            file.write(f"{user},{item},5,0\n")
    assert not task.complete()
    with pytest.raises(Refusal, match=f"the contents of --{changed}"):
        task.run()
    assert out.read_text() == old
    out.unlink()
    task.run()
    assert out.read_text() != old


@pytest.mark.parametrize("ours", [False, True])
def test_a_file_that_the_user_wrote_or_edited_is_never_overwritten(task, tmp_path, ours):
    if ours:
        task.run()
    (out := tmp_path / "out.csv").write_text("mine")
    assert not task.complete()
    with pytest.raises(Refusal, match="is not as factorflow wrote it"):
        task.run()
    assert out.read_text() == "mine"


def test_other_options_are_another_request(served, tmp_path):
    options = {"model": served("hals").run, "out": tmp_path / "out.csv"}
    Recommend(top=2, **options).run()
    with pytest.raises(Refusal, match="--top was 2, not 3"):
        Recommend(top=3, **options).run()


@pytest.mark.parametrize("top", [2, 3])
def test_interrupted_work_serves_only_the_same_request(served, tmp_path, monkeypatch, top):
    def interrupt(*_):
        raise KeyboardInterrupt

    options, ranked, rank = (
        {"model": served("hals").run, "out": tmp_path / "out.csv"},
        [],
        ranking.best_unseen,
    )
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Output, "write", interrupt)
        Recommend(top=2, **options).run()
    assert not (tmp_path / "out.csv").exists()
    monkeypatch.setattr(ranking, "best_unseen", lambda *given: ranked.append(1) or rank(*given))
    Recommend(top=top, **options).run()
    assert len(pd.read_csv(tmp_path / "out.csv")) == 100 * top and bool(ranked) == (top == 3)


def test_ids_stay_text_in_a_spreadsheet_and_are_exact_in_parquet(fit, serve, tmp_path):
    (data := tmp_path / "data.csv").write_text("=u,i,r\n=1+1,@x,1\nb,@x,2\nb,+y,3\n")
    fit(NMF, data, run := tmp_path / "run", rank=2)
    for task in (Transform, Predict, Recommend):
        task(model=run, data=data, out=(out := tmp_path / f"{task.__name__}.csv")).run()
        fields = pd.read_csv(out, header=None, dtype=str).stack().dropna()
        assert "'=1+1" in fields.tolist() and not fields.str.match("[=@+]").any()
        assert "=1+1" in serve(task, run, data).iloc[:, 0].tolist()


def test_a_model_that_cannot_serve_is_refused(fit, served, ratings, tmp_path):
    fit(NMFIteration, ratings, tmp_path / "unfinished", **READING)
    shutil.copytree(served("hals").run, tmp_path / "damaged")
    with open(tmp_path / "damaged/result/G.npy", "r+b") as file:
        file.seek(200)
        file.write(b"damage")
    messages = {"missing": "does not exist", ".": "not a run folder", "unfinished": "has no result"}
    for name, message in (messages | {"damaged": "G.npy is damaged"}).items():
        with pytest.raises(Refusal, match=message):
            Recommend(model=tmp_path / name, out=tmp_path / "out.csv").run()
    with pytest.raises(Refusal, match="ends in .csv or .parquet"):
        Recommend(model=served("hals").run, out=tmp_path / "out").run()
    assert not list(tmp_path.glob("*out*"))


def test_a_subclass_may_require_its_model(ratings, tmp_path):
    class Nightly(Recommend):
        def requires(self):
            return NMF(data=ratings, out=tmp_path / "run", iterations=2, **READING)

    assert luigi.build([Nightly(top=1, out=tmp_path / "out.csv")], local_scheduler=True)
    assert len(pd.read_csv(tmp_path / "out.csv")) == 100


def test_the_command_counts_fallbacks_and_tells_a_refusal_briefly(command, served, tmp_path):
    (tmp_path / "cells.csv").write_text("user,item\nnew,Red Gravity\n")
    arguments = "Predict", "--model", served("hals").run, "--data", "cells.csv", "--out"
    done = command(*arguments, "out.csv")
    assert "1 of 1 lines" in done.stderr and done.stdout == f"Output: {tmp_path}/out.csv\n"
    refused = command(*arguments, "cells.csv", succeeds=False)
    assert len(refused.stderr.splitlines()) == 1 and "Choose another --out" in refused.stderr
