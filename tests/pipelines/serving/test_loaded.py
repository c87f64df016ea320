"""A loaded model answers as the tasks do, and Similar as NumPy does."""

import numpy as np
import pandas as pd
import pytest

import pipelines
from matrixops.errors import Refusal
from pipelines import ImplicitALS, Predict, Recommend, Similar, Transform
from pipelines.estimators import UnknownIdWarning

SOME = ["hals", "tfidf", "transposed", "tri", "cp", "coupled", "biases by month"]


@pytest.mark.parametrize("name", SOME)
def test_lists_and_predictions_are_those_of_the_tasks(served, serve, name):
    fit, model = served(name), pipelines.load(served(name).run)
    at = {"month": fit.ids[2][1]} if fit.dense.ndim == 3 else {}
    options = {"at": f"month={at['month']}", "unseen": "at"} if at else {}
    lists = serve(Recommend, fit.run, top=4, **options)
    for user, best in list(lists.groupby(lists.columns[0]))[:9]:
        found = model.recommend(user, 4, at=at, unseen=options.get("unseen", "ever"))
        assert [item.id for item in found] == best.iloc[:, 1].tolist()
        np.testing.assert_allclose([item.score for item in found], best.score, atol=1e-5)
    cells = fit.entries.iloc[:20, :-1]
    expected = fit.dense[fit.cells(cells)]
    np.testing.assert_allclose(model.predict(*cells.to_numpy().T), expected, atol=1e-5)
    assert model.predict(*cells.iloc[0]) == pytest.approx(expected[0], abs=1e-5)


def test_an_unknown_id_gets_the_mean_and_a_warning(served):
    fit = served("biases")
    with pytest.warns(UnknownIdWarning, match="2 of 2 cells"):
        found = pipelines.load(fit.run).predict("new", fit.ids[1][:2])
    np.testing.assert_allclose(found, fit.dense.mean(axis=0)[:2], rtol=1e-5)


@pytest.mark.parametrize("name", ["tfidf", "tri", "biases"])
def test_a_history_is_folded_in_as_transform_does(served, serve, name):
    fit, model = served(name), pipelines.load(served(name).run)
    new = fit.entries[fit.entries.user == "u002"].assign(user="new")
    history = dict(zip(new.item, new.rating, strict=True)) | {"No Such Film": 5}
    row = serve(Transform, fit.run, new).filter(regex="component|bias").to_numpy()[0]
    np.testing.assert_allclose(model.transform(history), row, rtol=1e-5)
    ids, rows = model.transform(new, return_ids=True)
    assert ids.tolist() == ["new"] and rows[0] == pytest.approx(row, rel=1e-5)

    factors = fit.factors
    if name == "biases":
        scores = factors["V"] @ row[:3] + row[3] + factors["V_bias"][:, 0] + model.summary["mean"]
    else:
        scores = factors["G"] @ (row @ factors.get("S", np.eye(3)))
    expected = pd.Series(scores, fit.ids[1]).drop(new.item).nlargest(5)
    assert {item.id: item.score for item in model.recommend(history=history, top=5)} == pytest.approx(
        expected.to_dict(), rel=1e-4
    )


def test_exclusions_and_candidates(served):
    fit, model = served("hals"), pipelines.load(served("hals").run)
    best = [item.id for item in model.recommend("u001", 1000)]
    seen = fit.entries.item[fit.entries.user == "u001"].tolist()
    assert sorted(best + seen) == sorted(fit.ids[1])
    assert [item.id for item in model.recommend("u001", 2, exclude={best[0], "other"})] == best[1:3]
    assert [
        item.id for item in model.recommend("u001", candidates=[best[5], seen[0], "other", best[2]])
    ] == best[2:6:3]
    assert model.recommend("u001", candidates=[]) == []


@pytest.mark.parametrize(
    ("name", "mode", "factor"), [("hals", "2", "G"), ("coupled", "item", "V"), ("cp", "user", "U")]
)
def test_neighbours_are_by_cosine(served, serve, name, mode, factor):
    fit, model = served(name), pipelines.load(served(name).run)
    rows = fit.factors[factor] / np.linalg.norm(fit.factors[factor], axis=1, keepdims=True).astype(float)
    ids, cosines = pd.Index(model.ids[factor]), rows @ rows.T - 9 * np.eye(len(rows))
    table = serve(Similar, fit.run, top=3, mode=mode, memory="8KB")
    assert table.columns[1:].tolist() == ["similar", "rank", "score"]
    np.testing.assert_allclose(table.score, -np.sort(-cosines)[:, :3].ravel(), atol=1e-6)
    places = [ids.get_indexer(table[column]) for column in table.columns[:2]]
    np.testing.assert_allclose(table.score, cosines[*places], atol=1e-6)
    assert [item.id for item in model.similar(ids[0], 3, mode=mode)] == table.similar[:3].tolist()


def test_outputs_carry_display_names(fit, serve, tmp_path):
    (tmp_path / "films.tsv").write_text("".join(f"f{n}\tFilm {n}\n" for n in range(12)))
    X, run = np.random.default_rng(0).random((20, 12)) < 0.4, tmp_path / "run"
    model = fit(ImplicitALS, X * 1.0, column_names=str(tmp_path / "films.tsv"), rank=3, l2=1.0, out=run)
    for item in model.recommend(0) + model.similar("f3") + model.recommend(history=["f1"]):
        assert item.name == item.id.replace("f", "Film ")
    tables = serve(Recommend, run), serve(Similar, run), serve(Predict, run, "row,column\n0,f7\n")
    for table, column in zip(tables, ("column", "similar", "column"), strict=True):
        assert table[f"{column}_name"].tolist() == table[column].str.replace("f", "Film ").tolist()
    assert serve(Predict, run, "row,column\n0,new\n").column_name.isna().all()


def test_a_checkpoint_answers_no_questions(fit):
    with pytest.raises(Refusal, match="only a checkpoint"):
        fit(pipelines.NMFIteration, np.eye(5), rank=3).recommend(0)


def test_recommend_says_what_a_ratings_model_ranks_by(served, serve, caplog):
    serve(Recommend, served("biases").run)
    assert "rank by FlexiFaCT's predicted value" in caplog.text and "ImplicitALS" in caplog.text


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda model: model.recommend("nobody"), "no user 'nobody'. For a new one"),
        (lambda model: model.recommend(), "Give either a user"),
        (lambda model: model.recommend("u001", 0), "^top must be"),
        (lambda model: model.recommend(history=["Red Gravity"]), "history needs them too"),
        (lambda model: model.recommend(history={"other": 1}), "nothing to go by"),
        (lambda model: model.similar("other"), "no item 'other'"),
        (lambda model: model.similar("u001", mode="who"), "^mode is user or item"),
        (lambda model: model.predict("u001"), "for each of user, item"),
    ],
)
def test_mistakes_are_refused(served, ask, message):
    with pytest.raises(Refusal, match=message):
        ask(pipelines.load(served("biases").run))
