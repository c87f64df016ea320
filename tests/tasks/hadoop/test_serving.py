"""The tasks that use a fit, and SelectRank, on the cluster against the local engine."""

from pathlib import Path

import pandas as pd
import pytest

from matrixops.storage.hdfs import connect
from matrixops.store import FileStore
from pipelines import NMF, FlexiFaCT, Predict, Recommend, SelectRank, Transform
from pipelines.results.reading import read_summary

pytestmark = pytest.mark.cluster
long = pytest.mark.long

RATINGS = Path(__file__).parents[3] / "examples/ratings.csv"
READING = {"columns": "user,item,rating"}


@pytest.mark.parametrize(
    ("model", "task", "kind"),
    [
        (NMF, Transform, "Pass"),
        (NMF, Predict, "Score"),
        (NMF, Recommend, "Rank"),
        pytest.param(FlexiFaCT, Transform, "Pass", marks=long),
        pytest.param(FlexiFaCT, Recommend, "Rank", marks=long),
    ],
)
def test_a_model_on_hdfs_gives_the_same_table(fit, hdfs, yarn, tmp_path, model, task, kind):
    options = READING | {"rank": 3, "init": "random", "iterations": 2, "engine": "local"}
    data = {} if task is Recommend else {"data": RATINGS}
    for root in (hdfs, tmp_path):
        fit(model, RATINGS, f"{root}/run", **options | ({"biases": True} if model is FlexiFaCT else {}))
        task(model=f"{root}/run", out=f"{root}/table.csv", **data).run()
    with connect(hdfs).open(f"{hdfs}/table.csv") as table:
        pd.testing.assert_frame_equal(pd.read_csv(table), pd.read_csv(tmp_path / "table.csv"), rtol=1e-9)
    assert kind in yarn.kinds()


@long
def test_select_rank(hdfs, yarn, matrix, tmp_path):
    scores = []
    for out in (hdfs, str(tmp_path / "local")):
        SelectRank(data=matrix, ranks="2,3", init="random", iterations=1, out=out).run()
        scores.append([score["held_out_error"] for score in read_summary(FileStore(out))["scores"]])
    assert scores[0] == pytest.approx(scores[1], rel=1e-9)
    assert yarn.applications() and connect(hdfs).exists(f"{hdfs}/result/report.html")
