import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from oracles import counts, distance
from scipy import sparse
from scipy.optimize import nnls
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import pipelines
from pipelines.estimators import CP, NMF, ConvexNMF, FlexiFaCT, TriFactorization, UnknownIdWarning
from pipelines.fitting import loop
from pipelines.fitting.rule_solver import RuleSolver

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

EXAMPLES = Path(__file__).parents[2] / "examples"
MATRIX_ESTIMATORS = [NMF, ConvexNMF, TriFactorization]
each_matrix_estimator = pytest.mark.parametrize("kind", MATRIX_ESTIMATORS)


@pytest.fixture(scope="module")
def ratings():
    return pd.read_csv(EXAMPLES / "ratings.csv")


@pytest.fixture(scope="module")
def documents():
    """Three topics with words of their own, and some that they share."""
    random, topics = np.random.default_rng(0), np.arange(60) % 3
    words = [[f"topic{topic}word{n}" for n in range(10)] + ["the", "and", "of"] for topic in topics]
    return [" ".join(random.choice(each, 20)) for each in words], topics


@each_matrix_estimator
def test_every_check_of_scikit_learn_passes(kind):
    results = check_estimator(kind(2, max_iter=20), on_fail=None, on_skip=None)
    assert {each["check_name"]: each["exception"] for each in results if each["status"] == "failed"} == {}
    assert sum(each["status"] == "passed" for each in results) > 40


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (NMF, {}),
        (NMF, {"loss": "kl", "l1": 0.01}),
        (ConvexNMF, {}),
        (TriFactorization, {}),
        (CP, {}),
        (FlexiFaCT, {}),
    ],
)
def test_the_factors_are_those_of_the_command(fit, kind, options):
    X = counts()
    found = kind(3, max_iter=8, random_state=5, **options).fit(X)
    expected = fit(getattr(pipelines, kind.__name__), X, rank=3, iterations=8, seed=5, **options)
    np.testing.assert_equal(found.factors_, expected.factors)
    assert found.history_ == expected.history and found.n_iter_ == expected.summary["iterations"]


@each_matrix_estimator
def test_transform_is_a_solve_of_each_row_alone(kind):
    X, model = counts(), kind(3, max_iter=10)
    loadings = model.fit_transform(X)
    assert model.components_.shape == (3, 70)
    np.testing.assert_allclose(loadings, [nnls(model.components_.T, x)[0] for x in X.toarray()], atol=1e-9)
    np.testing.assert_array_equal(model.transform(X), loadings)
    np.testing.assert_array_equal(model.transform(X[[7, 3]]), loadings[[7, 3]])
    for dtype in ("float32", "uint8"):
        np.testing.assert_array_equal(model.transform(X.astype(dtype)), loadings)
    assert not model.transform(np.zeros((1, 70))).any()

    error = np.linalg.norm(X - model.inverse_transform(loadings))
    assert 0.9 * model.reconstruction_err_ < error <= model.reconstruction_err_


@each_matrix_estimator
def test_every_form_of_one_matrix_gives_the_same_fit_and_stays_as_it_is(kind):
    X = counts()
    entries, order = X.tocoo(), np.random.default_rng(0).permutation(X.nnz)
    shuffled = sparse.coo_array((entries.data[order], tuple(index[order] for index in entries.coords)))
    backwards = np.lexsort((-entries.col, entries.row))
    unsorted = sparse.csr_array((X.data[backwards], X.indices[backwards], X.indptr))
    expected = kind(3, max_iter=5).fit(X).components_
    for form in (unsorted, X.tocsc(), shuffled, X.toarray(), np.asfortranarray(X.toarray().astype(int))):
        before = pickle.dumps([form.data, getattr(form, "indices", None)] if sparse.issparse(form) else form)
        model = kind(3, max_iter=5).fit(form)
        model.transform(form)
        assert distance(model.components_, expected) <= (0 if sparse.issparse(form) else 1e-9)
        assert before == pickle.dumps(
            [form.data, getattr(form, "indices", None)] if sparse.issparse(form) else form
        )


def test_a_frame_s_labels_become_ids_and_its_columns_are_checked():
    frame = pd.DataFrame(counts(5, 4).toarray(), list("edcba"), list("zyxw"))
    model = NMF(3).set_output(transform="pandas").fit(frame)
    assert model.ids_["F"].tolist() == list("edcba") and model.ids_["G"].tolist() == list("zyxw")
    found = model.transform(frame)
    assert found.index.equals(frame.index) and list(found) == ["nmf0", "nmf1", "nmf2"]
    with pytest.raises(ValueError, match="same order"):
        model.transform(frame[list("wxyz")])


def test_labels_find_planted_clusters_and_an_empty_row_has_none():
    rows, columns = np.arange(30) % 3, np.arange(20) % 2
    X = np.array([[9, 0], [0, 9], [5, 5]])[np.ix_(rows, columns)] + np.random.default_rng(0).random((30, 20))
    model = TriFactorization(3, n_column_components=2).fit(X)
    assert len(set(zip(model.column_labels_, columns, strict=True))) == len(set(model.column_labels_)) == 2
    X = np.vstack([np.kron(np.eye(3), np.ones((4, 5))), np.zeros(15)])
    for kind in MATRIX_ESTIMATORS:
        labels = kind(3).fit(X).labels_
        assert sorted(labels[:12:4]) == [0, 1, 2] and labels.tolist() == [*labels[:12:4].repeat(4), -1]


@each_matrix_estimator
def test_in_a_pipeline_under_a_parallel_grid_search(kind, documents):
    pipeline = make_pipeline(TfidfVectorizer(), kind(max_iter=30), LogisticRegression(C=1e4))
    grid = {f"{kind.__name__.lower()}__n_components": np.array([1, 3])}
    search = GridSearchCV(pipeline, grid, n_jobs=2, cv=2, error_score="raise").fit(*documents)
    assert list(search.best_params_.values()) == [3] and search.best_score_ == 1


def test_fits_on_several_threads_at_once_agree_with_one_on_the_main_thread(tmp_path):
    X = counts()
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda out: NMF(3, out=out).fit_transform(X), [None, None, tmp_path / "run"]))
    np.testing.assert_equal(found, [NMF(3).fit_transform(X)] * 3)


HOST = """
import asyncio, json, logging, os, signal, sys
import luigi, numpy as np, threadpoolctl
import sklearn.decomposition

def state():
    loggers = [logging.getLogger(name) for name in (None, "luigi", "luigi-interface", "factorflow")]
    config = luigi.configuration.get_config()
    return repr([
        [(each.level, each.handlers, each.propagate, each.filters) for each in loggers],
        [signal.getsignal(number) for number in sorted(signal.valid_signals())],
        {section: dict(config.items(section)) for section in config.sections()},
        [(each["filepath"], each["num_threads"]) for each in threadpoolctl.threadpool_info()],
        np.random.get_state()[1].tolist(), np.geterr(), sys.excepthook, os.getcwd(),
    ])

async def cell():  # a notebook runs its cells inside an event loop
    from pipelines.estimators import NMF
    X = np.random.default_rng(0).random((3000, 40))
    NMF(3, tol=0, max_iter=3, memory="1MB").fit_transform(X)  # which spills to disk
    NMF(3, tol=0, max_iter=3, out=sys.argv[1]).fit_transform(X)

before = state()
asyncio.run(cell())
print(json.dumps([before, state()]))
"""


def test_the_host_is_left_as_it_was_and_nothing_is_left_behind(tmp_path):
    (home := tmp_path / "home").mkdir()
    environment = os.environ | {"TMPDIR": str(home)}
    arguments = [sys.executable, "-c", HOST, tmp_path / "run"]
    done = subprocess.run(arguments, cwd=home, env=environment, capture_output=True, text=True)
    assert done.stderr == ""
    before, after = json.loads(done.stdout)
    assert before == after and not [path for path in home.rglob("*") if path.is_file()]


def test_with_out_an_interrupted_fit_resumes_and_a_finished_one_is_read(tmp_path, monkeypatch):
    X, steps, step = counts(), [], RuleSolver.step
    expected = NMF(3, max_iter=8, tol=0).fit(X).components_

    def counted(self, runner, state, folder):
        steps.append(state.step)
        if steps == [0, 1, 2, 3, 4, 5]:
            raise KeyboardInterrupt
        return step(self, runner, state, folder)

    monkeypatch.setattr(RuleSolver, "step", counted)
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", -1)
    monkeypatch.setattr(loop, "CHECKPOINT_SHARE", -1)
    model = NMF(3, max_iter=8, tol=0, out=tmp_path / "run")
    with pytest.raises(KeyboardInterrupt):
        model.fit(X)
    for _ in range(2):
        np.testing.assert_array_equal(model.fit(X).components_, expected)
    assert steps == [0, 1, 2, 3, 4, 5, 5, 6, 7]
    np.testing.assert_array_equal(pipelines.load(tmp_path / "run").factors["G"].T, expected)
    assert model.set_params(max_iter=9).fit(X).n_iter_ == 9 and steps[9:] == [8]

    with pytest.raises(ValueError, match="the contents of X"):
        model.fit(2 * X)
    with pytest.raises(ValueError, match="n_components was 3, not 2"):
        model.set_params(n_components=2).fit(X)


@pytest.mark.parametrize(
    ("model", "X", "message"),
    [
        (NMF(0), None, "n_components must be from 1"),
        (NMF(3, loss="l1"), None, "loss is frobenius or kl"),
        (NMF(3, max_iter=0), None, "max_iter must be at least 1"),
        (NMF(3, init="nndsvda"), None, "init is nndsvd, random or a folder"),
        (NMF(3), [[1, 2], [3, -4]], "-4 at row 1, column 1"),
        (NMF(3), [[1, np.nan], [3, 4]], "NaN at row 0, column 1"),
    ],
)
def test_mistakes_are_value_errors_in_the_parameters_names(model, X, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X or counts())


def test_a_refused_fit_does_not_let_the_earlier_one_transform_wider_rows():
    model, wider = NMF(3, max_iter=2).fit(counts()), counts(columns=900)
    with pytest.raises(ValueError, match="Negative values"):
        model.fit(-wider)
    with pytest.raises(ValueError, match="900 unnamed indices where 70"):
        model.transform(wider)


def test_a_fit_that_stops_early_warns():
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        NMF(3, max_iter=2).fit(counts())


def test_flexifact_predicts_the_product_of_its_factors_from_any_form_of_ids(ratings):
    ids, model = ratings[["user", "item"]], FlexiFaCT(3, biases=True, max_iter=10)
    with pytest.raises(NotFittedError):
        model.predict(ids)
    factors = model.fit(ids, ratings.rating).factors_
    i, j = (pd.Index(model.ids_[name]).get_indexer(ids[mode]) for name, mode in zip("UV", ids, strict=True))
    expected = (factors["U"] @ factors["V"].T + factors["U_bias"] + factors["V_bias"].T)[i, j]
    for form in (ids, ratings[["rating", "item", "user"]], ids.to_numpy(), ids.to_numpy().tolist()):
        np.testing.assert_allclose(model.predict(form), expected + model.summary_["mean"], atol=1e-5)
    for entries in (ratings, EXAMPLES / "ratings.csv"):
        other = FlexiFaCT(3, biases=True, max_iter=10, columns="user,item,rating").fit(entries)
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(other)).predict(ids), model.predict(ids))


def test_unknown_ids_get_the_mean_over_their_mode_with_a_warning_or_a_mask(ratings):
    model = FlexiFaCT(3, max_iter=5, columns="user,item,rating").fit(ratings)
    cells = [["new", "Red Gravity"], ["u001", "Red Gravity"]]
    with pytest.warns(UnknownIdWarning, match="1 of 2 cells"):
        found = model.predict(cells)
    assert found[0] == pytest.approx(
        model.predict([[u, "Red Gravity"] for u in model.ids_["U"]]).mean(), 1e-5
    )
    assert model.predict(cells, return_fallback=True)[1].tolist() == [True, False]


@pytest.mark.parametrize("kind", [CP, FlexiFaCT])
def test_a_planted_tensor_is_predicted_by_position(kind):
    random = np.random.default_rng(0)
    tensor = np.einsum("ir,jr,kr->ijk", *(random.standard_normal((size, 3)) for size in (20, 15, 10)))
    asked = random.random(tensor.shape) < 0.2
    model = kind(3).fit(tensor if kind is CP else np.where(asked, np.nan, tensor))
    assert model.score(np.argwhere(asked), tensor[asked]) > 0.99


def test_flexifact_under_a_grid_search_with_side_data(ratings):
    model = FlexiFaCT(3, biases=True, coupled=pd.read_csv(EXAMPLES / "items.csv"), max_iter=30)
    model.set_params(coupled_columns="item,genres:split,1.0")
    folds = KFold(2, shuffle=True, random_state=0)
    search = GridSearchCV(model, {"l2": [0.05, 50]}, cv=folds, error_score="raise")
    search.fit(ratings[["user", "item"]], ratings.rating)
    assert search.best_params_ == {"l2": 0.05} and search.best_score_ > 0.5
    assert "comedy" in search.best_estimator_.ids_["A"]


@pytest.mark.parametrize(("kind", "at"), [(FlexiFaCT, {}), (CP, {}), (CP, {"month": "2024-03"})])
def test_recommend_gives_the_table_of_the_command(ratings, tmp_path, kind, at):
    columns = "user,item,timestamp:month,rating" if at else "user,item,rating"
    saved, model = (
        kind(3, max_iter=5, columns=columns, out=out).fit(ratings) for out in (tmp_path / "run", None)
    )
    places = ",".join(map("=".join, at.items()))
    pipelines.Recommend(model=tmp_path / "run", top=4, at=places, out=tmp_path / "out.parquet").run()
    for each in (model, saved, pickle.loads(pickle.dumps(saved))):
        pd.testing.assert_frame_equal(
            pd.DataFrame(each.recommend(4, at)), pd.read_parquet(tmp_path / "out.parquet")
        )


def test_a_frame_that_is_a_table_is_refused_with_a_hint_that_works(ratings):
    floats = pd.DataFrame(np.random.default_rng(0).random((30, 3)))
    for frame in (floats, ratings.pivot_table("rating", "user", "item")):
        with pytest.raises(ValueError, match='format="table"') as refusal:
            FlexiFaCT(2).fit(frame)
        assert 'columns="' in str(refusal.value)
        assert set(FlexiFaCT(2, format="table", max_iter=2).fit(frame).ids_["U"]) == set(frame.index)


@pytest.mark.parametrize("kind", [*MATRIX_ESTIMATORS, CP])
def test_masked_cells_are_refused_where_none_can_be_missing(kind):
    X = np.random.default_rng(0).random((8, 5))
    with pytest.raises(ValueError, match="X has 1 masked cells"):
        kind(2).fit(np.ma.masked_equal(X, X[0, 0]))
    kind(2, max_iter=2).fit(np.ma.masked_array(X, False))


@pytest.mark.parametrize("kind", [CP, FlexiFaCT])
def test_masked_values_of_entries_are_refused(kind):
    with pytest.raises(ValueError, match="y has 1 masked cells"):
        kind(1).fit([[0, 0], [1, 1]], np.ma.masked_equal([1, -999], -999))


def test_pivoted_side_data_is_refused_with_a_hint_that_works(ratings):
    coupled = ratings.assign(day=ratings.timestamp % 7).pivot_table("rating", "item", "day")
    model = FlexiFaCT(2, columns="user,item,rating", max_iter=2, coupled=coupled)
    with pytest.raises(ValueError, match=r"coupled.stack\(\).dropna\(\).reset_index\(\)"):
        model.fit(ratings)
    assert len(model.set_params(coupled=coupled.stack().dropna().reset_index()).fit(ratings).ids_["A"]) == 7
