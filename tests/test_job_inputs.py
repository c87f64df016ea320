"""Engines order jobs, size containers and free folders by Job.inputs, so a job may read nothing else."""

import json
from pathlib import Path

import pytest

import pipelines
from matrixops.job import Context
from matrixops.store import FileStore

EXAMPLES = Path(__file__).parents[1] / "examples"
RATINGS = str(EXAMPLES / "ratings.csv")
COLUMNS = {"columns": "user,item,rating"}


class Watched:
    """The store as one job sees it."""

    def __init__(self, store, job):
        self.store, self.job = store, job

    def __getattr__(self, method):
        def call(folder, *arguments):
            assert folder in self.job.inputs.values(), f"{self.job.kind} does not declare {folder}"
            return getattr(self.store, method)(folder, *arguments)

        return call if method in ("read", "take") else getattr(self.store, method)


@pytest.fixture
def jobs(monkeypatch):
    """The jobs that ran, each of which could read only what it declared."""
    seen, begin = [], Context.__init__

    def watching(self, job, store, write):
        seen.append(job)
        begin(self, job, Watched(store, job), write)

    monkeypatch.setattr(Context, "__init__", watching)
    return seen


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("NMF", {"weighting": "tfidf"}),
        ("NMF", {"plan": "stepwise", "solver": "mu"}),
        ("CP", {"columns": "user,item,timestamp:month,rating"}),
        ("FlexiFaCT", {"biases": True}),
    ],
)
def test_fitting_and_serving_read_only_what_they_declare(jobs, tmp_path, model, options):
    run = str(tmp_path / "run")
    getattr(pipelines, model)(data=RATINGS, rank=3, out=run, **COLUMNS | options).run()
    pipelines.Predict(model=run, data=RATINGS, out=str(tmp_path / "scores.csv")).run()
    pipelines.Transform(model=run, data=RATINGS, out=str(tmp_path / "rows.csv")).run()
    if model != "CP":
        pipelines.Recommend(model=run, out=str(tmp_path / "lists.csv")).run()
    pipelines.Evaluate(model=run, data=RATINGS, out=str(tmp_path / "scores.json")).run()
    assert {"Parse", "Sort", "Block", "Score"} <= {job.kind for job in jobs}


def test_a_recommender_reads_only_what_it_declares_and_its_jobs_can_be_shipped(jobs, tmp_path):
    pipelines.Split(data=EXAMPLES / "plays.csv", columns="user,item", out=tmp_path / "split").run()
    pipelines.ImplicitALS(data=tmp_path / "split/train", rank=3, out=tmp_path / "run").run()
    pipelines.Evaluate(
        model=tmp_path / "run", data=tmp_path / "split/test", out=tmp_path / "scores.json"
    ).run()
    pipelines.Similar(model=tmp_path / "run", out=tmp_path / "similar.csv").run()
    assert {"Transpose", "Rank"} <= {job.kind for job in jobs}
    assert json.dumps([job.arguments for job in jobs], allow_nan=False)


@pytest.mark.parametrize(("task", "scoring"), [("NMF", "Pass"), ("ConvexNMF", "Score")])
def test_choosing_a_rank_reads_only_what_it_declares(jobs, tmp_path, task, scoring):
    pipelines.SelectRank(task=task, data=RATINGS, ranks="2,3", **COLUMNS, out=str(tmp_path / "ranks")).run()
    assert {"HoldOut", scoring} <= {job.kind for job in jobs}


@pytest.mark.parametrize(
    ("options", "kind"), [({"dtype": "float32"}, "Block"), ({"transpose": True}, "Parse")]
)
def test_the_blocks_of_an_ingested_folder_are_declared(jobs, tmp_path, options, kind):
    pipelines.Ingest(data=RATINGS, **COLUMNS, out=str(tmp_path / "data")).run()
    jobs.clear()
    pipelines.NMF(
        data=str(tmp_path / "data"), rank=3, iterations=1, out=str(tmp_path / "run"), **options
    ).run()
    assert jobs[0].kind == kind
    assert FileStore(jobs[0].inputs["X"]).read(".", "X")["values"].size
