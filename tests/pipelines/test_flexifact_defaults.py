"""FlexiFaCT's defaults on data with offsets, heavy tails and factors whose mean is zero."""

import numpy as np
import pytest
from observations import NOISE, Cells, normal_factors, observe, same_bits
from scipy.special import huber
from watching import watching

import pipelines
from matrixops.errors import Failure
from matrixops.sgd import subspaces
from pipelines import FlexiFaCT, FlexiFaCTSubepoch


def planted(shape, entries, change=np.positive, rank=4, seed=0):
    """Training and test cells. Before the `change`, their standard deviation is about 1."""
    first, *others = normal_factors(*shape, rank=rank, seed=seed)
    cells = observe([first / rank**0.5, *others], entries + 2000, noise=0, seed=seed)
    cells.values = change(cells.values) + np.random.default_rng(seed).normal(0, NOISE, len(cells.values))
    return cells[2000:], cells[:2000]


def error_of_the_mean(training, test):
    return np.sqrt(np.mean((test.values - training.values.mean()) ** 2))


@pytest.mark.parametrize("biases", [False, True])
@pytest.mark.parametrize(("seed", "offset"), list(enumerate([0, 0.8, 3, 20, 50, -50, 5000, -5000])))
def test_an_offset_does_not_hide_the_rest(fit, seed, offset, biases):
    training, test = planted((400, 200), 18_000, lambda x: x + offset, seed=seed)
    model = fit(FlexiFaCT, training.sparse, rank=5, biases=biases)
    assert test.rmse(model) < 1.2 * NOISE
    assert ("U_bias" in model.factors) == biases


@pytest.mark.parametrize(
    "options", [{"rank": 8}, {"dtype": "float64"}, {"l2": 0.001}, {"init": "random"}, {"blocks": 3}], ids=str
)
def test_nor_does_it_with_other_options(fit, options):
    training, test = planted((400, 200), 18_000, lambda x: x + 1000)
    assert test.rmse(fit(FlexiFaCT, training.sparse, **{"rank": 5} | options)) < 1.25 * NOISE


def test_an_offset_costs_little_where_rows_have_few_entries_or_none(fit):
    plain, shifted = (planted((4000, 200), 18_000, lambda x, c=c: x + c) for c in (0, 50))
    errors = [test.rmse(fit(FlexiFaCT, training.sparse, rank=5)) for training, test in (plain, shifted)]
    assert errors[1] < 1.25 * errors[0] < error_of_the_mean(*shifted)


@pytest.mark.parametrize("kind", ["values", "memberships"])
def test_an_offset_beside_side_data(fit, tmp_path, kind):
    groups = np.arange(300) % 3
    U, (V, A) = np.eye(3)[groups], normal_factors(60, 20)
    X = observe([U, V], 12_000)
    X.values += 500
    Y = observe([U, A], 3000) if kind == "values" else Cells((np.arange(300), groups), np.ones(300), (300, 3))
    model = fit(FlexiFaCT, X[2000:].sparse, rank=5, coupled=Y.tns(tmp_path / "Y.tns"))
    assert X[:2000].rmse(model) < 1.2 * NOISE
    side_errors = Y.values - (model.factors["U"] @ model.factors["A"].T)[Y.indices]
    assert np.sqrt(np.mean(side_errors**2)) < 1.2 * NOISE


def test_a_warm_start_keeps_the_offset_apart(fit, tmp_path):
    training, test = planted((400, 200), 18_000, lambda x: x + 1000)
    fit(FlexiFaCT, training[:9000].sparse, rank=5, out=tmp_path / "earlier")
    assert test.rmse(fit(FlexiFaCT, training.sparse, rank=5, init=tmp_path / "earlier")) < 1.2 * NOISE


def test_a_new_row_with_one_entry_stays_near_the_offset(fit, tmp_path):
    training, _ = planted((400, 200), 18_000, lambda x: x + 50)
    model = fit(FlexiFaCT, training.tns(tmp_path / "X.tns"), rank=5, out=tmp_path / "run")
    new = Cells((np.array([0]), np.array([7])), np.array([51.0]), (1, 200)).tns(tmp_path / "new.tns")
    pipelines.Transform(model=str(tmp_path / "run"), data=new, out=str(tmp_path / "new.csv")).run()
    loadings, V = np.loadtxt(tmp_path / "new.csv", delimiter=",", skiprows=1)[1:], model.factors["V"]
    weights = np.array([model.summary["level_l2"]["U"], *[model.summary["l2"]["U"]] * 4])
    centre = np.array([model.summary["levels"]["U"], 0, 0, 0, 0])
    expected = np.linalg.solve(np.outer(V[7], V[7]) + np.diag(weights), 51 * V[7] + weights * centre)
    np.testing.assert_allclose(loadings, expected, atol=1e-3)
    assert np.abs(V @ loadings - 50).max() < 10


@pytest.mark.parametrize("biases", [False, True])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("shape", "power"), [((400, 200), 1), ((400, 200), 1.5), ((60, 50, 40), 1)], ids=str)
def test_heavy_tails_are_fitted_better_than_by_the_mean(fit, shape, power, seed, biases):
    training, test = planted(shape, 18_000, lambda x: np.exp(power * x), seed=seed)
    model = fit(FlexiFaCT, training.sparse, rank=5, biases=biases)
    assert test.rmse(model) < error_of_the_mean(training, test)


def test_heavy_tails_that_are_of_low_rank_are_fitted_in_full(fit):
    cells = observe([factor**3 for factor in normal_factors(60, 50, 40, seed=1)], 17_000)
    model = fit(FlexiFaCT, cells[2000:].sparse, rank=3)
    assert cells.values.max() > 5 * model.summary["error_caps"]["X"]
    assert cells[:2000].rmse(model) < 1.5 * NOISE


def test_the_objective_with_a_level_and_a_cap_is_the_documented_one(fit):
    cells, _ = planted((400, 200), 18_000, lambda x: np.exp(1.5 * x) + 500)
    model = fit(FlexiFaCT, cells.sparse, rank=5)
    summary, errors = model.summary, cells.errors(model)
    expected = 2 * huber(summary["error_caps"]["X"], errors).sum()
    for name, rows in zip("UV", cells.indices, strict=True):
        F = model.factors[name][rows].astype(float)
        expected += summary["level_l2"][name] * np.sum((F[:, 0] - summary["levels"][name]) ** 2)
        expected += summary["l2"][name] * np.sum(F[:, 1:] ** 2)
    assert model.history[-1] == pytest.approx(expected, rel=1e-4)
    assert summary["rmse"] == pytest.approx(cells.rmse(model), rel=1e-4)


def test_the_posters_task_and_light_tails_keep_the_squared_loss(fit):
    heavy, light = (planted((400, 200), 18_000, change)[0].sparse for change in (np.exp, np.positive))
    assert "error_caps" not in fit(FlexiFaCT, heavy, rank=5, loss="squared", iterations=1).summary
    assert same_bits(*(fit(FlexiFaCT, light, rank=5, loss=loss) for loss in ("robust", "squared")))
    tensor = planted((25, 25, 25), 4000, np.exp)[0].sparse
    poster = {"init": "random", "loss": "squared"}
    assert same_bits(*(fit(FlexiFaCTSubepoch, tensor, rank=5, **options) for options in ({}, poster)))


@pytest.mark.parametrize(
    ("offset", "options"),
    [
        (0, {"rank": 4}),
        (0, {"rank": 8}),
        (0, {"rank": 5, "dtype": "float64", "blocks": 2}),
        (-500, {"rank": 5}),
        (50, {"rank": 5, "biases": True}),
    ],
    ids=str,
)
def test_small_tensors_with_mean_zero_factors_are_recovered(fit, offset, options):
    for seed in range(5):
        training, test = planted((25, 25, 25), 4000, lambda x: x + offset, seed=seed)
        assert test.rmse(fit(FlexiFaCT, training.sparse, **options)) < 1.25 * NOISE


def test_a_very_sparse_tensor_is_recovered_that_a_random_start_misses(fit):
    training, test = planted((1000, 1000, 1000), 300_000)
    spectral, random = (fit(FlexiFaCT, training.sparse, rank=4, init=init) for init in ("spectral", "random"))
    assert test.rmse(spectral) < 1.1 * NOISE < 5 * NOISE < test.rmse(random)


@pytest.mark.long
@pytest.mark.parametrize("rank", [3, 6, 10])
def test_two_million_entries_of_eight_billion_cells(fit, rank):
    cells = observe(normal_factors(2000, 2000, 2000, rank=rank), 2_010_000)
    assert cells[:10_000].rmse(fit(FlexiFaCT, cells[10_000:].sparse, rank=rank)) < 1.05 * NOISE


def test_the_spectral_start_has_the_same_bits_on_any_threads_and_holds_only_blocks(fit, monkeypatch):
    read_basis, heights = subspaces.read_basis, set()

    def reading(*arguments):
        heights.add(len(basis := read_basis(*arguments)))
        return basis

    monkeypatch.setattr(subspaces, "read_basis", reading)
    X, options = planted((60, 60, 60), 30_000)[0].sparse, {"rank": 4, "blocks": 3, "iterations": 1}
    one, four = fit(FlexiFaCT, X, **options, threads=1), fit(FlexiFaCT, X, **options, threads=4)
    assert same_bits(one, four)
    assert heights == {20}


def test_a_spectral_start_that_fails_midway_resumes_to_the_same_bits(fit, tmp_path):
    X, out, copies = planted((25, 25, 25), 4000)[0].sparse, tmp_path / "run", []
    options = {"rank": 4, "blocks": 2, "iterations": 1}
    with watching("Subspaces", fail_at=4), pytest.raises(Failure):
        fit(FlexiFaCT, X, **options, plan="stepwise", out=out)
    with watching("Subspaces", each=lambda: copies.append(len(list(out.rglob("bases-*"))))):
        resumed = fit(FlexiFaCT, X, **options, plan="stepwise", out=out)
    assert same_bits(resumed, fit(FlexiFaCT, X, **options))
    assert max(copies) <= 3
