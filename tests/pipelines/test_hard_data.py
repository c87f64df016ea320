"""Default fits of offsets, heavy tails, mean-zero factors and too high a rank, in both dtypes."""

from functools import reduce

import numpy as np
import pytest
from oracles import counts, distance, start
from scipy import sparse
from sklearn.datasets import load_iris
from sklearn.metrics import adjusted_rand_score

from pipelines import NMF, estimators

LABELS = np.arange(400) % 4
MODELS = {
    "hals": (estimators.NMF, {}),
    "mu": (estimators.NMF, {"solver": "mu"}),
    "kl": (estimators.NMF, {"loss": "kl"}),
    "convex": (estimators.ConvexNMF, {}),
    "tri": (estimators.TriFactorization, {}),
}
CHANGES = {
    "plain": lambda X, random: X,
    "offset": lambda X, random: X + 290,
    "large offset": lambda X, random: X + 1e4,
    "offsets by column": lambda X, random: X + 300 * random.random(40),
    "heavy tails": lambda X, random: np.exp(1.5 * X),
    "rows of any size": lambda X, random: X * random.lognormal(0, 2, (400, 1)),
}


def clusters(change):
    random = np.random.default_rng(0)
    X = 3 * (LABELS[:, None] == np.arange(40) % 4) + random.normal(0, 0.5, (400, 40))
    return CHANGES[change](X.clip(min=0), random).astype(np.float32)


def planted(shape, rank, seed, noise=0.1, draw="standard_normal"):
    """A tensor, and the relative error of its true factors."""
    random = np.random.default_rng(seed)
    factors = [getattr(random, draw)(size=(size, rank)) for size in shape]
    clean = sum(reduce(np.multiply.outer, [U[:, t] for U in factors]) for t in range(rank))
    X = clean + random.normal(0, noise, shape)
    return X, distance(clean, X)


def error_of(model, X):
    return model.fit(X).summary_["relative_error"]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", MODELS)
def test_both_dtypes_find_the_clusters_and_the_same_error(name, change):
    (kind, options), X = MODELS[name], clusters(change)
    single, double = kind(4, **options), kind(4, **options)
    loadings, expected = single.fit_transform(X), double.fit_transform(X.astype(float))
    assert loadings.dtype == np.float32 and np.mean(loadings.argmax(axis=1) == expected.argmax(axis=1)) > 0.98
    if kind is estimators.NMF:
        assert adjusted_rand_score(LABELS, loadings.argmax(axis=1)) > 0.95
    else:
        assert adjusted_rand_score(LABELS, single.labels_) > 0.95
    assert double.summary_["relative_error"] < distance(X.mean(axis=0), X)
    assert single.summary_["relative_error"] == pytest.approx(double.summary_["relative_error"], rel=2e-3)


@pytest.mark.parametrize("nonnegative", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("init", ["spectral", "random"])
def test_cp_at_too_high_a_rank_and_on_an_offset(dtype, init, nonnegative):
    exact, _ = planted((20, 15, 10), 3, 0, noise=0, draw="random")
    for X, rank, limit in (load_iris().data, 6, 5e-3), (exact, 10, 5e-3), (exact + 50, 4, 3e-3):
        assert error_of(estimators.CP(rank, init=init, nonnegative=nonnegative), X.astype(dtype)) < limit


@pytest.mark.parametrize(
    ("shape", "rank", "count"),
    [
        ((25, 25, 25), 4, 15),
        ((10, 9, 8, 7), 4, 5),
        pytest.param((25, 25, 25), 4, 100, marks=pytest.mark.long),
        pytest.param((25, 25, 25), 10, 40, marks=pytest.mark.long),
        pytest.param((60, 40, 10), 6, 40, marks=pytest.mark.long),
    ],
)
def test_cp_recovers_mean_zero_factors(shape, rank, count):
    tensors = (planted(shape, rank, seed) for seed in range(count))
    assert sum(error_of(estimators.CP(rank), X) < 1.02 * floor for X, floor in tensors) >= 0.97 * count


@pytest.mark.parametrize(("draw", "nonnegative"), [("standard_cauchy", False), ("lognormal", True)])
def test_cp_mostly_recovers_heavy_tailed_factors(draw, nonnegative):
    """A random start recovers about one in ten of the Cauchy tensors."""
    model = estimators.CP(4, nonnegative=nonnegative)
    tensors = (planted((16, 16, 16), 4, seed, draw=draw) for seed in range(8))
    assert sum(error_of(model, X) < 1.02 * floor for X, floor in tensors) >= 6


def test_cp_recovers_sparse_factors_of_either_sign():
    for seed in range(5):
        random = np.random.default_rng(seed)
        factors = [random.normal(size=(60, 4)) * (random.random((60, 4)) < 0.2) for _ in range(3)]
        assert error_of(estimators.CP(4), np.einsum("ir,jr,kr", *factors)) < 1e-4


def test_a_flat_stretch_does_not_stop_cp():
    X, floor = planted((25, 25, 25), 4, seed=38)
    summary = estimators.CP(4, init="random", extrapolate=False).fit(X).summary_
    history = np.array(summary["history"])
    assert np.sum((-np.diff(history) < 3e-5 * history[1:]) & (history[1:] > 2 * history[-1])) > 3
    assert summary["converged"] and summary["relative_error"] < floor


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
def test_float32_continues_to_the_same_bits_where_it_turns_to_float64(fit, tmp_path, form):
    F, G = start(F=(90, 3), G=(70, 3)).values()
    X, options = form(F**3 @ G.T**3), {"rank": 3, "dtype": "float32", "init": "random", "tol": 0}
    for iterations in [*range(1, 9), 300]:
        continued = fit(NMF, X, out=tmp_path / "run", iterations=iterations, **options)
    straight = fit(NMF, X, iterations=300, **options)
    assert straight.history[0] > 0.02 * np.square(X).sum() and straight.summary["relative_error"] < 1e-4
    assert straight.factors["F"].dtype == np.float32
    np.testing.assert_array_equal(continued.factors["F"], straight.factors["F"])


@pytest.mark.parametrize("form", [sparse.csr_array, sparse.csr_array.toarray])
def test_kl_from_a_start_that_predicts_zero_for_entries(fit, form):
    X, init = counts(), start(F=(90, 3), G=(70, 3))
    healthy = fit(NMF, form(X), rank=3, loss="kl", init=init)
    init["F"][:30] = 0
    fitted = fit(NMF, form(X), rank=3, loss="kl", init=init)
    x, P = X.data, fitted.factors["F"] @ fitted.factors["G"].T
    assert fitted.history[-1] == pytest.approx((x * np.log(x / P[X.nonzero()]) - x).sum() + P.sum())
    assert fitted.history[-1] == pytest.approx(healthy.history[-1], rel=0.02)
