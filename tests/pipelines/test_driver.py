"""What the driver promises commands, estimators and serving alike: nothing stale, and nothing lost."""

import json
import logging
import shutil
import threading

import luigi
import numpy as np
import pytest
from commands import RECIPES, until
from folders import contents
from observations import same_bits
from oracles import counts

import pipelines
from matrixops.errors import Refusal
from matrixops.ingest import pipeline
from matrixops.storage.local import LocalFiles
from pipelines import NMF, FlexiFaCT, Recommend, SelectRank, estimators


@pytest.fixture(autouse=True)
def recipes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copy(RECIPES, tmp_path / "recipes.csv")


def edit(path):
    path.write_text(path.read_text() + "toast,bread,1\n")


def test_an_input_replaced_while_the_command_waits_is_fitted_and_recorded(fit, recipes, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    task = NMF(data=recipes, rank=4, out="run")
    with LocalFiles().lock(str(tmp_path / "run/.lock"), lambda: None):
        (waiting := threading.Thread(target=task.run)).start()
        until(lambda: "Waiting" in caplog.text)
        edit(recipes)
    waiting.join()
    assert task.complete() and "toast" in pipelines.load("run").ids["F"]
    shutil.copy(RECIPES, recipes)
    assert not task.complete()


@pytest.mark.parametrize("kind", [NMF, pipelines.Ingest, SelectRank])
def test_an_input_replaced_just_before_it_is_parsed_is_refused(kind, recipes, tmp_path, monkeypatch):
    options = {NMF: {"rank": 4}, SelectRank: {"ranks": "3,4"}}.get(kind, {})
    task, open_source = kind(data=recipes, out="run", **options), pipeline.open_source
    with monkeypatch.context() as patch, pytest.raises(Refusal, match="changed while it was being read"):
        patch.setattr(pipeline, "open_source", lambda *a, **k: edit(recipes) or open_source(*a, **k))
        task.run()
    assert not (tmp_path / "run").exists()
    task.run()
    assert task.complete()


@pytest.mark.parametrize("name", ["F.parquet", "report.html", "F.npy", "summary.json"])
def test_any_edited_file_outlives_a_new_result(fit, name, tmp_path, monkeypatch):
    monkeypatch.setattr("pipelines.results.export.tables.CSV_VALUES", 0)
    files = fit(NMF, RECIPES, "run", rank=4, tol=0, iterations=1).summary["files"]
    path = tmp_path / "run/result" / name
    edited = path.read_bytes().replace(b"{", b'{"note": 1,', 1) if name == "summary.json" else b"mine"
    path.write_bytes(edited)
    fit(NMF, RECIPES, "run", rank=4, tol=0, iterations=2)
    kept = path.with_suffix(f".1{path.suffix}")
    assert kept.read_bytes() == edited
    assert {each.name for each in path.parent.iterdir()} == {*files, kept.name}


@pytest.mark.parametrize("theirs", [[".lock"], [".staging"], [".lock/a"], [".staging/a", ".lock"]])
@pytest.mark.parametrize("text", ["mine", ""])
def test_a_users_own_lock_or_staging_folder_is_kept(fit, theirs, text, tmp_path):
    for name in theirs:
        (path := tmp_path / "run" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    before = contents(tmp_path / "run")
    with pytest.raises(Refusal):
        fit(NMF, -np.ones((3, 3)), "run", rank=2)
    assert contents(tmp_path / "run") == before


def test_a_warm_start_tells_how_many_ids_it_drops(fit, recipes, caplog):
    fit(NMF, RECIPES, "monday", rank=4)
    recipes.write_text("".join(RECIPES.read_text().splitlines(True)[:100]))
    kept = len(fit(NMF, recipes, rank=4, init="monday").ids["F"])
    assert f"{kept} ids go on, 0 are new, and {96 - kept} are dropped" in caplog.text


class Lists(Recommend):
    out = "lists.csv"

    def requires(self):
        return NMF(data="recipes.csv", rank=4, out="models/x")


class NamedLists(Recommend):
    model, out = "models/x", "named.csv"


def test_lists_are_not_complete_once_the_input_of_their_fit_has_changed(recipes):
    for task in Lists().requires(), Lists():
        task.run()
    assert Lists().complete()
    edit(recipes)
    assert not Lists().complete()
    assert not luigi.build([Lists()], local_scheduler=True, no_lock=True, log_level="CRITICAL")


def test_relative_paths_may_be_plain_attributes(tmp_path):
    for task in Lists().requires(), Lists(), NamedLists():
        task.run()
    assert (tmp_path / "named.csv").read_text() == (tmp_path / "lists.csv").read_text()


def test_recommend_passes_over_a_file_of_only_new_users(recipes, tmp_path):
    Lists().requires().run()
    Lists().run()
    recipes.write_text("recipe,ingredient,amount\ntoast,basil,1\n")
    Recommend(model="models/x", data=recipes, out="new.csv").run()
    assert (tmp_path / "new.csv").read_text() == (tmp_path / "lists.csv").read_text()


@pytest.mark.parametrize("damaged", ["result/F.csv", "blocks/data/ids/ids-00001.block"])
def test_an_estimator_repairs_its_folder(damaged, tmp_path):
    frame = pytest.importorskip("pandas").DataFrame(counts().toarray()).add_prefix("gene")
    estimators.NMF(4, out="run").fit(frame)
    before = (path := tmp_path / "run" / damaged).read_bytes()
    path.unlink() if path.suffix == ".csv" else path.write_bytes(before[:50])
    assert estimators.NMF(4, out="run").fit(frame).ids_["G"][0] == "gene0"
    assert path.read_bytes() == before


def test_select_rank_writes_a_deleted_report_again(tmp_path):
    (task := SelectRank(data="recipes.csv", ranks="3,4", out="run")).run()
    (report := tmp_path / "run/result/report.html").unlink()
    assert not task.complete()
    task.run()
    assert report.exists()


def test_a_refused_select_rank_leaves_room_for_the_corrected_one(tmp_path):
    options = {"task": "FlexiFaCT", "data": RECIPES.with_name("ratings.csv"), "ranks": "2,3", "out": "run"}
    with pytest.raises(Refusal, match="--simplex names Q"):
        SelectRank(**options, columns="user,item,rating", simplex="Q:rows").run()
    assert not (tmp_path / "run").exists()
    SelectRank(**options, columns="user,item,rating", iterations=2).run()


@pytest.mark.parametrize(("first", "then"), [("1MB", "2GB"), ("2GB", "8MB")])
def test_a_resume_with_another_budget_gives_the_same_bits(fit, first, then):
    X, options = counts(300, 40_000, 0.002), {"rank": 4, "tol": 0, "init": "random"}
    fit(NMF, X, "run", memory=first, iterations=2, **options)
    resumed = fit(NMF, X, "run", memory=then, iterations=4, **options)
    assert same_bits(resumed, fit(NMF, X, memory=first, iterations=4, **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"out": "parts"}, "--out and --data are both"), ({"init": "nndsvda"}, "--init is nndsvd, random or a")],
)
def test_a_slip_is_named(options, message, recipes, tmp_path):
    (tmp_path / "parts").mkdir()
    shutil.copy(recipes, "parts")
    with pytest.raises(Refusal, match=message):
        NMF(**{"data": "parts", "rank": 4, "out": "run"} | options).run()
    assert len(list(tmp_path.glob("parts/*"))) == 1


def test_a_fit_that_loses_to_the_mean_says_so_everywhere(command, tmp_path):
    np.save("noise.npy", noise := np.random.default_rng(0).normal(50, 1, (60, 50)))
    done = command("FlexiFaCT", "--data", "noise.npy", "--rank", 3, "--biases", "--out", "run")
    for account in done.stdout, (tmp_path / "run/result/report.html").read_text():
        assert "no better on held-out entries than predicting the mean" in account
    summary = json.loads((tmp_path / "run/result/summary.json").read_text())
    assert summary["baseline_error"] == pytest.approx(noise.std() / np.sqrt(np.mean(noise**2)), rel=1e-3)
    with pytest.warns(UserWarning, match="no better than predicting the mean"):
        estimators.NMF(4, l1=100).fit(noise)


def test_a_useful_fit_beats_the_mean(fit):
    assert fit(NMF, RECIPES, rank=4).summary["beats_baseline"]
    ratings = RECIPES.with_name("ratings.csv")
    assert fit(FlexiFaCT, ratings, columns="user,item,rating", biases=True, rank=3).summary["beats_baseline"]


def test_heavy_tailed_noise_is_not_passed_off_as_better_than_the_mean(fit):
    noise = np.exp(1.5 * np.random.default_rng(0).normal(size=(120, 100)))
    summary = fit(FlexiFaCT, noise, biases=True, rank=3).summary
    assert summary["error_caps"] and not summary["beats_baseline"]
    assert summary["held_out"][-1] == pytest.approx(summary["held_out_baseline"], rel=0.05)
