import numpy as np
import pandas as pd
import pytest
from oracles import counts

from matrixops.errors import Refusal
from matrixops.scoring import ranking
from pipelines import NMF, FlexiFaCT, Predict, Recommend, Transform

MONTH = "2024-03"


def assert_brute_force(table, scores, seen, ids, top):
    """Rounding may swap items whose scores are level, so those are compared, and then the items' own."""
    scores = np.where(seen, -np.inf, scores)
    best = -np.sort(-scores, axis=1)[:, :top]
    rows, ranks = np.nonzero(best > -np.inf)
    cells = tuple(pd.Index(ids[mode]).get_indexer(table.iloc[:, mode]) for mode in (0, 1))
    assert cells[0].tolist() == rows.tolist() and table["rank"].tolist() == (ranks + 1).tolist()
    assert not table.iloc[:, :2].duplicated().any()
    tolerance = 1e-5 if table.score.dtype == "float32" else 1e-12
    for found in (table.score, scores[cells]):
        np.testing.assert_allclose(found, best[rows, ranks], atol=tolerance)


def slice_of(model, tensor):
    return tensor[:, :, model.ids[2].get_loc(MONTH)]


def test_lists_equal_a_brute_force_ranking(model, serve):
    scores, seen, at = model.dense, model.data > 0, None
    if scores.ndim == 3:
        scores, seen, at = slice_of(model, scores), seen.any(axis=2), f"month={MONTH}"
    table = serve(Recommend, model.run, top=12, at=at)
    assert list(table) == [*model.entries.columns[:2], "rank", "score"]
    assert_brute_force(table, scores, seen, model.ids, 12)


@pytest.mark.parametrize("name", ["timestamp", "month", "3"])
def test_unseen_at_leaves_out_only_the_items_of_that_slice(served, serve, name):
    model = served("cp")
    table = serve(Recommend, model.run, at=f"{name}={MONTH}", unseen="at")
    assert_brute_force(table, slice_of(model, model.dense), slice_of(model, model.data) > 0, model.ids, 10)


def test_any_mode_after_the_first_can_be_ranked(served, serve):
    model = served("cp")
    table, item = serve(Recommend, model.run, at="item=Red Gravity", unseen="at"), "Red Gravity"
    scores, X = (tensor[:, model.ids[1].get_loc(item)] for tensor in (model.dense, model.data))
    assert_brute_force(table, scores, X > 0, model.ids[::2], 10)


@pytest.mark.parametrize(("name", "at"), [("biases", None), ("biases by month", f"month={MONTH}")])
def test_entries_since_the_fit_count_as_seen(served, serve, name, at):
    run = served(name).run
    before = serve(Recommend, run, top=2, at=at)
    taken = before.loc[before["rank"] == 1, ["user", "item"]].assign(rating=4, timestamp="2031-01-01")
    stranger = pd.DataFrame([["new", "Red Gravity", 1, "2031-01-01"]], columns=taken.columns)
    after = serve(Recommend, run, pd.concat([taken, stranger]), top=1, at=at)
    assert after.item.tolist() == before.item[before["rank"] == 2].tolist()


@pytest.mark.parametrize("task", [NMF, FlexiFaCT])
def test_a_user_who_has_seen_everything_gets_no_lines(fit, serve, tmp_path, caplog, task):
    (data := tmp_path / "data.csv").write_text("u,i,r\na,x,1\nb,x,2\nb,y,3\nb,z,4\nc,y,5\nc,z,1\n")
    fit(task, data, tmp_path / "run", rank=3, iterations=3)
    table = serve(Recommend, tmp_path / "run", top=10**9)
    assert sorted(table.u + table.i) == ["ay", "az", "cx"]
    assert "1 of 3 rows have seen every item" in caplog.text


def test_when_nothing_is_unseen_the_table_is_empty(fit, serve, tmp_path):
    fit(NMF, np.arange(1.0, 13).reshape(4, 3), tmp_path / "run", rank=3)
    assert serve(Recommend, tmp_path / "run").shape == (0, 4)


def test_rows_that_only_side_data_mentions_are_served(fit, serve, ratings, tmp_path):
    (side := tmp_path / "side.csv").write_text("user,club,n\nu001,a,1\nu002,b,3\nnew,b,3\n")
    options = {"columns": "user,item,rating", "coupled": side, "iterations": 3}
    fitted = fit(FlexiFaCT, ratings, tmp_path / "run", rank=3, **options)
    ids = [fitted.ids["U"], fitted.ids["V"]]
    seen = pd.read_csv(ratings).pivot_table("rating", "user", "item").reindex(ids[0]).notna()
    table = serve(Recommend, tmp_path / "run")
    assert_brute_force(table, fitted.factors["U"] @ fitted.factors["V"].T, seen, ids, 10)
    assert (table.user == "new").sum() == 10


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("hals", {"top": 0}, "--top must be at least 1"),
        ("hals", {"at": "month=2024-03"}, "--at is for tensors"),
        ("cp", {}, "as in --at timestamp=2024-"),
        ("cp", {"at": "user=u001"}, "Give the rest an id each"),
        ("cp", {"at": "month=1999-01"}, "The fit has no month '1999-01'"),
        ("cp", {"at": "month=2024-03", "unseen": "never"}, "--unseen is ever or at"),
    ],
)
def test_mistakes_are_refused(served, serve, tmp_path, name, options, message):
    with pytest.raises(Refusal, match=message):
        serve(Recommend, served(name).run, **options)
    assert not list(tmp_path.iterdir())


def test_all_three_tasks_work_in_blocks_when_no_factor_fits_the_budget(fit, serve, tmp_path, monkeypatch):
    monkeypatch.setattr(ranking, "MAPS_IN_A_JOB", 4)
    X, run = counts(1500, 1400, 0.01), tmp_path / "run"
    entries = pd.DataFrame(dict(zip("ijx", (*X.tocoo().coords, X.data), strict=True)))
    entries.to_csv(data := tmp_path / "data.csv", index=False)
    fitted = fit(NMF, data, run, rank=3, iterations=2, init="random", memory="128KB")
    product = fitted.factors["F"] @ fitted.factors["G"].T

    table = serve(Recommend, run, memory="128KB")
    assert_brute_force(table, product, X.toarray() > 0, [range(1500), range(1400)], 10)
    table = serve(Predict, run, data, memory="128KB")
    np.testing.assert_allclose(table.prediction, product[entries.i, entries.j], atol=1e-12)
    small, large = (serve(Transform, run, data, memory=memory) for memory in ("128KB", "1GB"))
    pd.testing.assert_frame_equal(small, large, atol=1e-10)
