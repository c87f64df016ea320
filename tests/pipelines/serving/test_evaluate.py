import luigi
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score
from tastes import list_scores, plays

import pipelines
from matrixops.errors import Refusal
from matrixops.store import FileStore
from pipelines import NMF, Evaluate, ImplicitALS, Predict, SelectRank
from pipelines.results.reading import read_summary


@pytest.fixture
def evaluate(tmp_path):
    def run(model, data=None, **options):
        if data is not None:
            data.to_csv(options.setdefault("data", tmp_path / "test.csv"), index=False)
        (tmp_path / "scores.json").unlink(missing_ok=True)
        (task := Evaluate(model=model, out=tmp_path / "scores.json", **options)).run()
        return task.scores()

    return run


@pytest.fixture(scope="module")
def liked(tmp_path_factory):
    """A run, its data, and held-out plays with a repeat, a seen item, a new user and a new item."""
    folder, frame = tmp_path_factory.mktemp("liked"), plays()
    frame[400:].to_csv(folder / "train.csv", index=False)
    ImplicitALS(data=folder / "train.csv", rank=3, l2=5.0, out=folder / "run").run()
    NMF(data=folder / "train.csv", rank=3, weighting="tfidf", out=folder / "topics").run()
    strangers = pd.DataFrame([("new", 10, 1), ("u1", 7, 5), ("newer", 7, 9)], columns=frame.columns)
    return folder / "run", frame[400:], pd.concat([frame[:401], frame[:5], strangers])


@pytest.mark.parametrize("options", [{"top": 10}, {"top": 200}, {"top": 4, "memory": "8KB", "relevant": 2.0}])
def test_lists_score_as_with_sets(evaluate, liked, options):
    (run, train, test), least = liked, options.get("relevant", 0)
    found, model = evaluate(run, test, **options), pipelines.load(run)
    (U, V), users, items = model.factors.values(), list(model.ids["U"]), model.ids["V"]
    popularity = train[train.plays >= least].item.value_counts().reindex(items, fill_value=0).to_numpy()
    for scores, score in (
        (found, lambda user: V @ U[users.index(user)]),
        (found["baseline"], lambda _: popularity),
    ):
        expected = list_scores(score, items, train, test[test.plays >= least], options["top"])
        assert {name: scores[name] for name in expected} == pytest.approx(expected)
    assert "rmse" not in found and found["users"] == test[test.plays >= least].user.nunique()


@pytest.mark.parametrize("name", ["hals", "transposed", "biases", "biases by month", "coupled"])
def test_the_rmse_is_that_of_predict(evaluate, served, serve, ratings, name, caplog):
    test = pd.read_csv(ratings)[::7].replace({"user": {"u003": "new"}, "item": {"Red Gravity": "Sequel"}})
    found, run = evaluate(served(name).run, test, memory="16KB"), served(name).run
    errors = serve(Predict, run, test).prediction - test.rating.to_numpy()
    assert found["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-5)
    plain = np.sqrt(np.mean((test.rating - pd.read_csv(ratings).rating.mean()) ** 2))
    assert found["baseline"]["rmse"] == pytest.approx(plain)
    assert ("ndcg" in found) == (name != "biases by month")
    assert ("loses to the mean" in caplog.text) == (found["rmse"] > plain) == (name in ("hals", "transposed"))


@pytest.mark.parametrize("form", ["pairs", "chosen columns", "in order"])
def test_clusters_are_compared_with_labels(evaluate, liked, tmp_path, form):
    model = pipelines.load(run := liked[0].with_name("topics"))
    truth = pd.DataFrame(
        {"user": model.ids["F"], "kind": [f"group {int(u[1:]) % 6 // 2}" for u in model.ids["F"]]}
    )
    found, options = model.factors["F"].argmax(axis=1), {}
    if form == "in order":
        truth.kind.to_csv(tmp_path / "labels.csv", index=False, header=False)
    else:
        truth, found = truth[10:], found[10:]
        options = {"columns": "user,kind"} if form == "chosen columns" else {}
        truth[::-1][truth.columns[:: -1 if options else 1]].to_csv(tmp_path / "labels.csv", index=False)
    scores = evaluate(run, labels=tmp_path / "labels.csv", **options)
    assert scores["nmi"] == pytest.approx(normalized_mutual_info_score(truth.kind, found))
    assert scores["ari"] == pytest.approx(adjusted_rand_score(truth.kind, found))
    assert scores["baseline"]["nmi"] < 0.1 < scores["nmi"]


def test_select_rank_chooses_by_labels(liked, tmp_path):
    (tmp_path / "labels.csv").write_text("".join(f"u{n},{n % 3}\n" for n in range(150)))
    options = {"score": "ari", "labels": tmp_path / "labels.csv", "weighting": "tfidf"}
    SelectRank(data=liked[0].with_name("train.csv"), ranks="2,3,8", out=tmp_path / "ranks", **options).run()
    assert read_summary(FileStore(str(tmp_path / "ranks")))["suggested_rank"] == 3


@pytest.mark.parametrize(("threshold", "passes"), [("ndcg=baseline,recall=0.1", True), ("ndcg=0.9", False)])
def test_a_threshold_holds_back_the_task_that_requires_it(liked, tmp_path, threshold, passes):
    liked[2].to_csv(tmp_path / "test.csv", index=False)
    check = Evaluate(model=liked[0], data=tmp_path / "test.csv", threshold=threshold, out=tmp_path / "s.json")

    class Announce(luigi.Task):
        def requires(self):
            return check

        def output(self):
            return luigi.LocalTarget(tmp_path / "news")

        def run(self):
            (tmp_path / "news").touch()

    assert luigi.build([Announce()], local_scheduler=True) == passes
    assert (tmp_path / "news").exists() == (tmp_path / "s.json").exists() == passes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": "ndcg>0.2"}, "--threshold takes a list"),
        ({"threshold": "rmse=1"}, "--threshold names rmse"),
        ({"labels": "labels.csv"}, "Give either --data"),
        ({"relevant": 1e9}, "no value of 1e"),
        ({"columns": "item,user,plays"}, "Check --columns"),
    ],
)
def test_mistakes_are_refused(evaluate, liked, options, message):
    with pytest.raises(Refusal, match=message):
        evaluate(liked[0], liked[2], **options)
