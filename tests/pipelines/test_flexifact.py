"""What FlexiFaCT learns with its defaults, its objective and its constraints."""

import numpy as np
import pandas as pd
import pytest
from observations import NOISE, Cells, normal_factors, observe, same_bits

from matrixops.errors import Failure, Refusal
from matrixops.sgd.blocking import patch_in
from matrixops.sgd.problem import Problem
from matrixops.store import FileStore
from pipelines import FlexiFaCT, FlexiFaCTSubepoch


@pytest.fixture
def matrix():
    return observe(normal_factors(60, 50), 2000)


@pytest.mark.parametrize("shape", [(200, 150), (50, 40, 30), (20, 15, 12, 10)], ids=str)
@pytest.mark.parametrize("signs", [np.positive, np.abs], ids=["signed", "positive"])
def test_planted_models_are_recovered(fit, tmp_path, shape, signs):
    cells = observe(list(map(signs, normal_factors(*shape, seed=1))), 20_000)
    model = fit(FlexiFaCT, cells[4000:].tns(tmp_path / "X.tns"), rank=3, blocks=2)
    assert cells[:4000].rmse(model) < 1.1 * NOISE
    assert model.summary["converged"]
    assert model.factors["U"].dtype == np.float32


@pytest.mark.parametrize("side_sizes", [(80,), (15, 10)], ids=["matrix", "tensor"])
def test_coupled_pairs_are_recovered(fit, tmp_path, side_sizes):
    U, V, W, *side = normal_factors(100, 40, 30, *side_sizes)
    X, Y = observe([U, V, W], 16_000), observe([U, *side], 7500, seed=1)
    paths = X[3000:].tns(tmp_path / "X.tns"), Y[1500:].tns(tmp_path / "Y.tns")
    model = fit(FlexiFaCT, paths[0], coupled=paths[1], rank=3, blocks=2)
    assert X[:3000].rmse(model) < 1.1 * NOISE
    model.factors.update(V=model.factors["A"], W=model.factors.get("B"))
    assert Y[:1500].rmse(model) < 1.1 * NOISE


@pytest.mark.parametrize("seed", range(3))
def test_a_sparse_positive_tensor_is_recovered_though_noise_makes_a_value_negative(fit, tmp_path, seed):
    random = np.random.default_rng(seed)
    cells = observe([random.random((size, 6)) for size in (1000, 500, 50)], 150_000, noise=0.04)
    cells.values[-1] = -0.01
    model = fit(FlexiFaCT, cells[15_000:].tns(tmp_path / "X.tns"), rank=6)
    assert cells[:15_000].rmse(model) < 1.1 * 0.04


def test_a_rank_far_too_high_still_finds_a_noisy_tensors_weak_components(fit, tmp_path):
    factors = [np.random.default_rng(size).random((size, 3)) for size in (300, 200, 30)]
    cells = observe(factors, 17_000, noise=0.25)
    assert cells[:2000].rmse(fit(FlexiFaCT, cells[2000:].tns(tmp_path / "X.tns"), rank=32)) < 1.25 * 0.25


def test_the_default_penalty_keeps_pure_noise_from_being_fitted(fit):
    cells = observe([np.zeros((200, 1)), np.zeros((150, 1))], 8000, noise=1)
    default, unpenalised = (fit(FlexiFaCT, cells[3000:].sparse, rank=8, **l2) for l2 in ({}, {"l2": 0.0}))
    assert cells[:3000].rmse(default) < 1.2 < cells[:3000].rmse(unpenalised)


@pytest.mark.parametrize("kind", ["values", "memberships"])
def test_side_data_helps_rows_with_few_entries(fit, tmp_path, kind):
    """The first 100 rows have one entry each, on average."""
    groups = np.arange(300) % 3
    U, (V, A) = np.eye(3)[groups], normal_factors(60, 20)
    cells = observe([U, V], 12_000)
    is_test = (cells.indices[0] < 100) & (np.arange(12_000) > 300)
    Y = observe([U, A], 3000) if kind == "values" else Cells((np.arange(300), groups), np.ones(300), (300, 3))
    alone = fit(FlexiFaCT, cells[~is_test].sparse, rank=3)
    helped = fit(FlexiFaCT, cells[~is_test].sparse, rank=3, coupled=Y.tns(tmp_path / "Y.tns"))
    assert cells[is_test].rmse(helped) < 0.5 * cells[is_test].rmse(alone)
    assert helped.summary["coupled_zeros"] == (kind == "memberships")


def test_very_sparse_memberships_are_never_densified(fit, tmp_path):
    """The side data has 10^10 cells."""
    size, random = 100_000, np.random.default_rng(0)
    cells = observe(list(map(np.abs, normal_factors(100, 80))), 6000)
    friends = Cells(tuple(random.integers(size, size=(2, 3000))), np.ones(3000), (size, size))
    model = fit(FlexiFaCT, cells[1000:].sparse, rank=3, coupled=friends.tns(tmp_path / "Y.tns"))
    assert model.factors["U"].shape == model.factors["A"].shape == (size, 3)
    assert model.summary["rollbacks"] == 0
    assert cells[:1000].rmse(model) < 1.2 * NOISE


@pytest.mark.parametrize("zeros", [False, True])
def test_the_last_objective_is_the_documented_one(fit, tmp_path, matrix, zeros):
    Y = observe(normal_factors(60, 9), 200)
    Y.values = np.full(200, 2.0) if zeros else Y.values
    options = {"l1": 0.3, "l2": 0.02, "coupled_weight": 0.7, "biases": True, "blocks": 3, "iterations": 5}
    model = fit(FlexiFaCT, matrix.sparse, rank=3, coupled=Y.tns(tmp_path / "Y.tns"), **options)
    U, V, A = (model.factors[name].astype(float) for name in "UVA")
    side_errors = Y.sparse.toarray() - U @ A.T
    visited = [U[matrix.indices[0]], V[matrix.indices[1]], U[Y.indices[0]], A[Y.indices[1]]]
    error = np.sum(matrix.errors(model) ** 2)
    expected = (
        error
        + 0.7 * np.sum((side_errors if zeros else side_errors[Y.indices]) ** 2)
        + 0.02 * sum(np.sum(rows**2) for rows in visited)
        + 0.3 * sum(np.abs(factor).sum() for factor in (U, V, A))
        + model.summary["bias_l2"] * sum(np.sum(model.factors[f"{name}_bias"] ** 2) for name in "UV")
    )
    assert model.history[-1] == pytest.approx(expected, rel=1e-5)
    assert model.summary["relative_error"] ** 2 == pytest.approx(error / np.sum(matrix.values**2), rel=1e-5)


def test_the_fit_is_a_stationary_point_of_that_objective(fit, matrix):
    """Rows differ in their numbers of entries, which weigh L2 and must not weigh L1."""
    matrix = matrix[(matrix.indices[0] < 30) | (np.arange(2000) < 700)]
    model = fit(
        FlexiFaCT, matrix.sparse, rank=3, l1=4.0, l2=0.1, validation=0.0, tol=0.0, step=5e-4, iterations=600
    )
    U, V, (i, j) = model.factors["U"], model.factors["V"], matrix.indices
    gradient = np.zeros(U.shape)
    np.add.at(gradient, i, 2 * (0.1 * U[i] - matrix.errors(model)[:, None] * V[j]))
    assert np.abs(gradient + 4 * np.sign(U))[U != 0].mean() < 0.4
    assert np.abs(gradient[U == 0]).max() < 4.2


def test_a_larger_l1_gives_more_exact_zeros(fit, matrix):
    zeros = [
        (fit(FlexiFaCT, matrix.sparse, rank=8, l1=l1).factors["U"] == 0).sum() for l1 in (0.0, 0.1, 10.0)
    ]
    assert 0 == zeros[0] < zeros[1] < zeros[2] < 60 * 8


def test_non_negative_factors(fit):
    cells = observe([np.maximum(factor, 0) for factor in normal_factors(200, 150)], 20_000)
    model = fit(FlexiFaCT, cells[4000:].sparse, rank=3, nonnegative=True)
    assert min(factor.min() for factor in model.factors.values()) == 0
    assert cells[:4000].rmse(model) < 1.1 * NOISE


@pytest.mark.parametrize("simplex", ["U:rows", "V:columns", "U:rows,V:columns"])
def test_simplex_constraints_hold_and_the_model_is_recovered(fit, simplex):
    random = np.random.default_rng(0)
    topics = [random.dirichlet([0.5] * 3, 150), random.dirichlet([1] * 100, 3).T]
    cells = observe(topics, 12_000, noise=1e-3)
    model = fit(FlexiFaCT, cells[2000:].sparse, rank=3, simplex=simplex, blocks=2)
    for name, along in (item.split(":") for item in simplex.split(",")):
        assert model.factors[name].min() >= 0
        np.testing.assert_allclose(model.factors[name].sum(axis=int(along == "rows")), 1, atol=1e-6)
    assert cells[:2000].rmse(model) < 1.1e-3


@pytest.mark.parametrize("blocks", [1, 2, 7])
def test_columns_get_their_euclidean_projection_across_blocks(fit, matrix, blocks):
    """A step too small to move float32 leaves only the projection."""
    start = dict(zip("UV", (factor / 5 for factor in normal_factors(60, 50)), strict=True))
    options = {"simplex": "U:columns", "step": 1e-30, "blocks": blocks, "subepoch": blocks}
    model = fit(FlexiFaCTSubepoch, matrix.sparse, rank=3, init=start, **options)
    means = (np.cumsum(-np.sort(-start["U"], axis=0), axis=0) - 1) / np.arange(1, 61)[:, None]
    np.testing.assert_allclose(model.factors["U"], np.maximum(start["U"] - means.max(axis=0), 0), atol=1e-6)


def test_constraints_that_forbid_a_good_fit_are_not_taken_for_divergence(fit, matrix):
    model = fit(FlexiFaCT, matrix.sparse * 1e-3, rank=3, simplex="U:rows,V:rows")
    assert model.history[-1] < model.history[0]


def test_biases_take_the_mean_and_the_offsets(fit):
    cells, (rows, columns) = (
        observe(normal_factors(200, 150), 20_000),
        normal_factors(200, 150, rank=1, seed=1),
    )
    cells.values += 50 + rows[cells.indices[0], 0] + columns[cells.indices[1], 0]
    model = fit(FlexiFaCT, cells[4000:].sparse, rank=3, biases=True)
    assert cells[:4000].rmse(model) < 1.1 * NOISE
    assert model.summary["mean"] == pytest.approx(cells[4000:].values.mean())


def test_the_validation_sample_is_held_out_and_then_learned(fit, tmp_path):
    cells, store = observe(normal_factors(300, 200), 6000, noise=1), FileStore(str(tmp_path / "run"))
    model = fit(FlexiFaCT, cells.sparse, rank=8, validation=0.2, blocks=1, out=store.root)
    entries = patch_in(store.read(Problem.open(store).main.folder, "X"), 0)
    indices, values = entries.span(entries.training, None)
    assert len(values) == pytest.approx(1200, rel=0.1)
    held_out = model.summary["held_out"][-1]
    assert held_out > 1.5 * model.summary["rmse"]
    learned = Cells(tuple(indices.T), values, cells.shape).rmse(model)
    assert learned < (held_out + model.summary["rmse"]) / 2
    without = fit(FlexiFaCT, cells.sparse, rank=8, validation=0.0, iterations=3).summary
    assert (without["held_out"], without["closing_epochs"]) == ([], 0)


def test_a_warm_start_begins_where_the_earlier_run_ended(fit, matrix, tmp_path):
    fit(FlexiFaCT, matrix.sparse, rank=3, biases=True, out=tmp_path / "earlier")
    options = {"rank": 3, "biases": True, "iterations": 1}
    warm = fit(FlexiFaCT, matrix.sparse, init=tmp_path / "earlier", **options)
    assert matrix.rmse(warm) < 1.5 * NOISE < matrix.rmse(fit(FlexiFaCT, matrix.sparse, **options))


def test_a_rank_of_a_thousand(fit, matrix):
    model = fit(FlexiFaCT, matrix.sparse, rank=1024, l2=0.0, validation=0.0, iterations=30)
    assert matrix.rmse(model) == pytest.approx(model.summary["rmse"], rel=1e-3)
    assert model.summary["rmse"] < NOISE


def test_a_stored_zero_is_an_observation(fit):
    values = np.array([0, 0, 0, 4, 5, 3, 5, 4, 2.0])
    cells = Cells(tuple(np.indices((3, 3)).reshape(2, -1)), values, (3, 3))
    model = fit(FlexiFaCT, cells.sparse, rank=3, biases=True)
    assert model.summary["entries"] == 9
    assert np.abs(cells[:3].errors(model)).max() < 1


def test_rows_with_no_entries_are_zero(fit, matrix):
    model = fit(
        FlexiFaCT, matrix[(matrix.indices[0] != 7) & (matrix.indices[1] != 49)].sparse, rank=3, blocks=4
    )
    assert [np.flatnonzero(~model.factors[name].any(axis=1)).tolist() for name in "UV"] == [[7], [49]]


@pytest.mark.parametrize("options", [{}, {"biases": True}, {"step": 1.0}], ids=str)
def test_a_few_huge_ratings_do_not_make_it_diverge(fit, options):
    cells = observe(normal_factors(20, 20), 200)
    cells.values = np.concatenate([np.arange(100.0, 1000, 90), np.ones(190)])
    model = fit(FlexiFaCT, cells.sparse, rank=3, **options)
    assert cells.rmse(model) < 0.8 * cells.values.std()
    assert bool(model.summary["rollbacks"]) == ("step" in options)


def test_a_model_that_is_not_finite_is_never_published(fit, matrix, tmp_path):
    with pytest.raises(Failure, match="diverges at any step"):
        fit(FlexiFaCT, matrix.sparse, rank=3, step=1e30, out=tmp_path / "run")
    assert not (tmp_path / "run/result").exists()


@pytest.mark.parametrize("biases", [False, True])
@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_the_scale_of_the_data_changes_only_the_scale_of_the_fit(fit, matrix, scale, biases):
    plain, scaled = (
        fit(FlexiFaCT, matrix.sparse * s, rank=3, biases=biases, iterations=9) for s in (1, scale)
    )
    np.testing.assert_allclose(scaled.factors["U"] / scale**0.5, plain.factors["U"], atol=1e-3)
    assert scaled.summary["relative_error"] == pytest.approx(plain.summary["relative_error"], rel=1e-3)


def test_a_cell_listed_twice_is_two_observations(fit, tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/part-0").write_text("a,x,2\na,y,1\n")
    (tmp_path / "parts/part-1").write_text("a,x,3\nb,y,4\n")
    model = fit(FlexiFaCT, tmp_path / "parts", rank=3, l2=0.0)
    assert model.summary["entries"] == 4
    assert model.factors["U"][0] @ model.factors["V"][0] == pytest.approx(2.5, abs=0.1)


def test_the_dialects_of_tns_give_one_fit(fit, tmp_path):
    cells = observe(normal_factors(6, 5, 4), 100)
    for name, base, comment in [("bare", 1, ""), ("commented", 1, "by hand"), ("from-zero", 0, "")]:
        table = np.column_stack([*(index + base for index in cells.indices), cells.values])
        np.savetxt(tmp_path / f"{name}.tns", table, "%.17g", header=comment)
    cells.tns(tmp_path / "header.tns")
    first, *others = (fit(FlexiFaCT, path, rank=3, iterations=3) for path in tmp_path.glob("*.tns"))
    assert [same_bits(first, other) for other in others] == [True] * 3
    cells.shape = (6, 5, 5)
    W = fit(FlexiFaCT, cells.tns(tmp_path / "wider.tns"), rank=3, iterations=3).factors["W"]
    assert W.any(axis=1).tolist() == [True] * 4 + [False]


@pytest.fixture
def ratings(tmp_path):
    """Every user's id is a film's too."""
    (tmp_path / "X.csv").write_text("user,film,stars\n1,1,5\n1,2,3\n2,2,4\n2,3,1\n")
    return tmp_path / "X.csv"


@pytest.mark.parametrize(
    ("header", "mode", "factors"),
    [
        ("Film,tag,weight\n", None, ["V", "A"]),
        ("tag,film,weight\n", None, ["A", "V"]),
        ("movie,tag,weight\n", "film", ["V", "A"]),
        ("", "2", ["V", "A"]),
        ("", None, ["U", "A"]),
    ],
)
def test_the_shared_mode_keeps_the_ids_of_both(fit, ratings, tmp_path, header, mode, factors):
    (tmp_path / "Y.csv").write_text(f"{header}2,2,1\n0,0,3\n")
    model = fit(FlexiFaCT, ratings, rank=3, iterations=2, coupled=tmp_path / "Y.csv", coupled_mode=mode)
    assert model.summary["coupled_factors"] == factors
    shared = max(factors)
    assert model.ids[shared].tolist() == {"U": [1, 2, 0], "V": [1, 2, 3, 0]}[shared]
    assert model.factors[shared][-1].any()


@pytest.mark.parametrize(
    ("side", "options", "message"),
    [
        ("movie,tag,weight\n1,a,1\n2,b,2\n", {}, "not clear which mode they share"),
        ("film,user,weight\n1,1,1\n2,2,2\n", {}, "not clear which mode they share"),
        ("film,tag,weight\nAlien,a,1\nBrazil,b,2\n", {}, "shares no id"),
        ("film,tag,weight\n1,a,1\n2,b,2\n", {"coupled_mode": "3"}, "--coupled-mode takes"),
        ("film,tag,weight\n1,a,1\n2,b,2\n", {"coupled_weight": 0.0}, "--coupled-weight must be above 0"),
        (None, {"coupled_mode": "film"}, "--coupled is missing"),
        (None, {"columns": "user,film,1.0"}, "Use CP"),
        (None, {"simplex": "W:rows"}, "the factors of this fit are U, V"),
        (None, {"simplex": "U"}, "--simplex takes a list"),
        (None, {"blocks": 0}, "--blocks must be from 1"),
        (None, {"validation": 0.9}, "--validation must be from 0 to 0.5"),
        (None, {"l1": -1.0}, "--l1 must be at least 0"),
    ],
)
def test_mistakes_are_refused_and_leave_no_run(fit, ratings, tmp_path, side, options, message):
    if side:
        (tmp_path / "Y.csv").write_text(side)
        options = options | {"coupled": tmp_path / "Y.csv"}
    with pytest.raises(Refusal, match=message):
        fit(FlexiFaCT, ratings, rank=3, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_other_side_data_is_another_run(fit, ratings, tmp_path):
    options = {"rank": 3, "iterations": 1, "coupled": tmp_path / "Y.csv", "out": tmp_path / "run"}
    options["coupled"].write_text("film,tag,weight\n1,a,1\n2,b,2\n")
    fit(FlexiFaCT, ratings, **options)
    options["coupled"].write_text("film,tag,weight\n1,a,1\n2,b,3\n")
    with pytest.raises(Refusal, match="contents of --coupled"):
        fit(FlexiFaCT, ratings, **options)


@pytest.mark.parametrize("seed", range(4))
def test_a_real_tensor_is_completed_from_a_tenth_of_its_cells(fit, data, seed):
    X = np.load(data / "amino/amino.npy")
    is_known = np.random.default_rng(seed).random(X.shape) < 0.1
    model = fit(FlexiFaCT, np.where(is_known, X, np.nan), rank=8, seed=seed)
    unknown = Cells(np.nonzero(~is_known), X[~is_known], X.shape)
    assert unknown.rmse(model) < 0.05 * np.sqrt(np.mean(X**2))


def test_movielens_with_and_without_genres(fit, data, tmp_path):
    ratings = pd.read_csv(data / "ml-latest-small/ratings.csv")
    ratings["month"] = pd.to_datetime(ratings.timestamp, unit="s").dt.strftime("%Y-%m")
    training, test = ratings[ratings.index % 10 != 9], ratings[ratings.index % 10 == 9]
    training.to_csv(tmp_path / "training.csv", index=False)

    def rmse(columns, **options):
        model = fit(FlexiFaCT, tmp_path / "training.csv", columns=columns, rank=32, biases=True, **options)
        product, offsets = 1, model.summary["mean"]
        for name, column in zip(model.summary["main_factors"], ["userId", "movieId", "month"], strict=False):
            rows = pd.DataFrame(
                np.hstack([model.factors[name], model.factors[f"{name}_bias"]]), model.ids[name]
            )
            rows = rows.reindex(test[column], fill_value=0).to_numpy()
            product, offsets = product * rows[:, :-1], offsets + rows[:, -1]
        return np.sqrt(np.mean((offsets + product.sum(axis=1) - test.rating) ** 2))

    genres = {"coupled": data / "ml-latest-small/movies.csv", "coupled_columns": "movieId,genres:split,1.0"}
    by_month = "userId,movieId,timestamp:month,rating"
    assert rmse("userId,movieId,rating") <= 0.845
    assert rmse(by_month, **genres) + 0.005 < rmse(by_month) <= 0.845
