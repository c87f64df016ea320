"""A recommender on the cluster, against the local engine."""

import pytest
from tastes import plays

from pipelines import Evaluate, ImplicitALS, Split

pytestmark = [pytest.mark.cluster, pytest.mark.long]

RESIDENT = True


def test_split_fit_and_evaluate(fit, hdfs, yarn, assert_agree, tmp_path):
    plays().to_csv(data := tmp_path / "plays.csv", index=False)
    scores = []
    for root in (hdfs, tmp_path):
        Split(data=data, out=f"{root}/split", engine="local").run()
        fit(ImplicitALS, f"{root}/split/train", f"{root}/run", rank=3, dtype="float64", iterations=3)
        (task := Evaluate(model=f"{root}/run", data=f"{root}/split/test", out=f"{root}/scores.json")).run()
        scores.append(task.scores())
    assert_agree(f"{hdfs}/run", tmp_path / "run")
    assert scores[0] == scores[1]
    assert yarn.applications()
