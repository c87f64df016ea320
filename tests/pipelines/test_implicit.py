import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from tastes import list_scores, plays

from matrixops.errors import Refusal
from matrixops.store import FileStore
from pipelines import Evaluate, ImplicitALS, SelectRank, Transform, estimators
from pipelines.fitting import implicit_solver
from pipelines.results.reading import read_summary

GIVEN = {"rank": 3, "alpha": 2.0, "l2": 1.5, "dtype": "float64"}


@pytest.fixture
def played(tmp_path):
    plays().to_csv(path := tmp_path / "plays.csv", index=False)
    return path


def counts(shape=(40, 30), density=0.1):
    random = np.random.default_rng(0)
    X = (random.random(shape) < density) * np.floor(random.random(shape) ** -0.8)
    X[3] = 0
    return X


def confidence(X, alpha):
    return 1 + alpha * np.log2(1 + X / X[X > 0].mean())


def solved(P, C, V, l2):
    """Hu, Koren and Volinsky's equation 4, with a penalty that follows each row's mean confidence."""
    systems = np.einsum("ij,jr,js->irs", C, V, V) + l2 * C.mean(axis=1)[:, None, None] * np.eye(V.shape[1])
    return np.linalg.solve(systems, ((C * P) @ V)[..., None])[..., 0]


@pytest.mark.parametrize("form", [sparse.csr_array, np.asarray])
@pytest.mark.parametrize("options", [{}, {"plan": "stepwise"}, {"memory": "4KB"}])
def test_iterations_are_the_papers(fit, form, options):
    X, random = counts(density=0.1 if form is sparse.csr_array else 0.5), np.random.default_rng(1)
    U, V = (random.standard_normal((size, 3)) for size in X.shape)
    model = fit(ImplicitALS, form(X), init={"U": U, "V": V}, iterations=2, steps=9, **GIVEN, **options)
    P, C = X > 0, confidence(X, 2)
    for _ in range(2):
        U = solved(P, C, V, 1.5)
        V = solved(P.T, C.T, U, 1.5)
    np.testing.assert_allclose(model.factors["U"], U, atol=1e-9)
    np.testing.assert_allclose(model.factors["V"], V, atol=1e-9)
    error = (C * (P - U @ V.T) ** 2).sum()
    penalty = 1.5 * (C.mean(axis=1) @ (U**2).sum(axis=1) + C.mean(axis=0) @ (V**2).sum(axis=1))
    assert model.history[-1] == pytest.approx(error + penalty)
    assert model.summary["relative_error"] ** 2 == pytest.approx(error / (C * P).sum())
    plain = (C * (P - np.average(P, weights=C)) ** 2).sum()
    assert model.summary["baseline_error"] ** 2 == pytest.approx(plain / (C * P).sum())


def test_rows_too_long_for_a_batch_give_the_same_factors(fit, monkeypatch):
    X, options = sparse.csr_array(counts()), GIVEN | {"iterations": 3, "tol": 0}
    whole = fit(ImplicitALS, X, **options)
    monkeypatch.setattr("matrixops.algorithms.confidence.batch_bytes", lambda _: 150)  # three entries
    tight = fit(ImplicitALS, X, memory="4KB", **options)
    np.testing.assert_allclose(tight.factors["V"], whole.factors["V"], atol=1e-9)
    assert tight.history == pytest.approx(whole.history)


def test_the_defaults_find_the_tastes_whatever_the_unit_of_the_counts():
    frame = plays()
    train, test = frame[300:], frame[:300]
    model, seconds = (estimators.ImplicitALS(3).fit(train.assign(plays=train.plays * n)) for n in (1, 256))
    np.testing.assert_array_equal(model.factors_["V"], seconds.factors_["V"])
    assert model.summary_["converged"] and model.summary_["beats_baseline"]
    assert (np.diff(model.history_) < 0).all()
    lists = pickle.loads(pickle.dumps(model)).recommend(5)
    assert (
        np.mean([int(u[1:]) % 3 == i // 10 % 3 for u, i in zip(lists["user"], lists["item"], strict=True)])
        > 0.98
    )
    (U, V), users = model.factors_.values(), list(model.ids_["U"])
    expected = list_scores(lambda user: V @ U[users.index(user)], model.ids_["V"], train, test, 10)
    assert model.score(test) == pytest.approx(expected["ndcg"])


def test_budgets_agree_and_threads_change_no_bit(fit, played):
    options = {"rank": 3, "dtype": "float64", "iterations": 10, "tol": 0}
    one, two, tight = (
        fit(ImplicitALS, played, **options, **more)
        for more in ({"threads": 1}, {"threads": 2}, {"memory": "16KB"})
    )
    np.testing.assert_array_equal(one.factors["V"], two.factors["V"])
    assert tight.summary["validation"] == [pytest.approx(trial) for trial in one.summary["validation"]]
    np.testing.assert_allclose(tight.factors["V"], one.factors["V"], atol=1e-9)


@pytest.mark.parametrize(
    ("peak", "alphas"), [((3, -2), range(-2, 7)), ((0, 2), range(1)), ((0, 0), range(-2, 7))]
)
def test_the_search_climbs_to_the_best_settings(peak, alphas):
    assert (
        implicit_solver._climb(lambda point: 0.9 ** np.abs(np.subtract(point, peak)).sum(), alphas, 1.02)
        == peak
    )


def test_a_resumed_run_repeats_no_trial(fit, played, tmp_path, monkeypatch):
    tried, short_fit = [], implicit_solver._short_fit

    def failing(model, *rest):
        tried.append((model.alpha, model.l2))
        if len(tried) == 3:
            raise OSError("The power is out.")
        return short_fit(model, *rest)

    monkeypatch.setattr(implicit_solver, "_short_fit", failing)
    with pytest.raises(OSError, match="power"):
        fit(ImplicitALS, played, rank=3, out=tmp_path / "run")
    resumed = fit(ImplicitALS, played, rank=3, out=tmp_path / "run")
    assert len(tried) == len(set(tried)) + 1 == len(resumed.summary["validation"]) + 1
    np.testing.assert_array_equal(resumed.factors["V"], fit(ImplicitALS, played, rank=3).factors["V"])


@pytest.mark.parametrize("columns", ["", "user,item"])
def test_bare_pairs_count_once_for_each_line(fit, tmp_path, columns):
    frame = plays().assign(plays=lambda frame: frame.plays.clip(upper=3))
    frame.to_csv(tmp_path / "counts.csv", index=False)
    frame.loc[frame.index.repeat(frame.plays), ["user", "item"]].to_csv(tmp_path / "lines.csv", index=False)
    lines, summed = (
        fit(ImplicitALS, tmp_path / "lines.csv", columns=columns, **GIVEN),
        fit(ImplicitALS, tmp_path / "counts.csv", **GIVEN),
    )
    np.testing.assert_array_equal(lines.factors["V"], summed.factors["V"])


def test_transform_solves_each_new_row_exactly(fit, tmp_path):
    X = counts()
    V = fit(ImplicitALS, sparse.csr_array(X), out=tmp_path / "run", **GIVEN).factors["V"]
    np.save(tmp_path / "new.npy", new := 3 * X[::-4])
    Transform(model=tmp_path / "run", data=tmp_path / "new.npy", out=tmp_path / "rows.csv").run()
    expected = solved(new > 0, 1 + 2 * np.log2(1 + new / X[X > 0].mean()), V, 1.5)
    np.testing.assert_allclose(pd.read_csv(tmp_path / "rows.csv").iloc[:, 1:], expected, atol=1e-9)
    estimator = estimators.ImplicitALS(3, alpha=2, l2=1.5, dtype="float64").fit(sparse.csr_array(X))
    np.testing.assert_allclose(estimator.transform(new), expected, atol=1e-9)


def test_a_warm_start_places_new_ids_and_keeps_the_choice(fit, played, tmp_path):
    frame = plays()
    frame[(frame.user != "u7") & (frame.item != 70)].to_csv(tmp_path / "old.csv", index=False)
    earlier = fit(ImplicitALS, tmp_path / "old.csv", rank=3, out=tmp_path / "old")
    warm, cold = fit(ImplicitALS, played, rank=3, init=tmp_path / "old"), fit(ImplicitALS, played, rank=3)
    assert "validation" not in warm.summary and warm.summary["l2_ratio"] == earlier.summary["l2_ratio"]
    assert warm.history[0] < 1.01 * warm.history[-1] and cold.history[0] > 1.1 * cold.history[-1]
    assert {item.id // 10 % 3 for item in [*warm.recommend("u7", 5), *warm.similar(70, 5)]} == {1}


@pytest.mark.parametrize(
    "X", [np.ones((1, 1)), np.eye(4), np.ones((3, 50)), np.kron(np.eye(2), np.ones((2, 2)))]
)
@pytest.mark.filterwarnings("ignore:This fit is no better")
def test_tiny_data_is_not_penalised_to_nothing(X):
    U, V = estimators.ImplicitALS(3).fit(X).factors_.values()
    assert (U @ V.T)[X > 0].mean() > 0.3


@pytest.mark.parametrize(
    ("values", "options", "message"), [(-1, {}, "negative"), (1, {"alpha": -1.0}, "--alpha must be")]
)
def test_mistakes_are_refused(fit, values, options, message):
    with pytest.raises(Refusal, match=message):
        fit(ImplicitALS, values * counts(), rank=3, **options)


def test_select_rank_chooses_by_the_lists(played, tmp_path):
    SelectRank(task="ImplicitALS", data=played, ranks="1,3", out=tmp_path / "ranks").run()
    summary = read_summary(FileStore(str(tmp_path / "ranks")))
    assert (summary["suggested_rank"], summary["settings"]["score"]) == (3, "ndcg")
    assert summary["scores"][1]["score"] > 2 * summary["scores"][1]["baseline"]


def test_movielens_lists_beat_the_most_popular_films_by_far(fit, data, tmp_path):
    liked = pd.read_csv(data / "ml-latest-small/ratings.csv").query("rating >= 4")[["userId", "movieId"]]
    held = np.arange(len(liked)) % 5 == 4
    liked[~held].to_csv(tmp_path / "train.csv", index=False)
    liked[held].to_csv(tmp_path / "test.csv", index=False)
    model = fit(ImplicitALS, tmp_path / "train.csv", rank=32, out=tmp_path / "run")
    (task := Evaluate(model=tmp_path / "run", data=tmp_path / "test.csv", out=tmp_path / "scores.json")).run()
    (U, V), users = model.factors.values(), list(model.ids["U"])
    expected = list_scores(
        lambda user: V @ U[users.index(user)], model.ids["V"], liked[~held], liked[held], 10
    )
    assert {name: task.scores()[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert expected["ndcg"] >= 0.25
    assert task.scores()["baseline"]["ndcg"] == pytest.approx(0.14, abs=0.002)
