"""NMF and CP over the cells that are not missing, against dense NumPy with a mask."""

from functools import reduce

import numpy as np
import pytest
from oracles import distance, start
from scipy import sparse
from scipy.special import xlogy

import pipelines
from matrixops.algorithms.observed import is_withheld
from matrixops.errors import Refusal
from pipelines import CP, NMF, SelectRank, estimators

MATRIX, TENSOR = (60, 45), (30, 12, 11)
FITS = {
    "hals": (NMF, MATRIX, {}),
    "kl": (NMF, MATRIX, {"loss": "kl"}),
    "kl by mu": (NMF, MATRIX, {"loss": "kl", "solver": "mu", "extrapolate": True}),
    "cp": (CP, TENSOR, {}),
    "cp non-negative": (CP, TENSOR, {"nonnegative": True}),
    "cp kl": (CP, TENSOR, {"loss": "kl"}),
}


def whole(factors):
    return sum(reduce(np.multiply.outer, columns) for columns in zip(*(U.T for U in factors), strict=True))


def planted(shape, share=0.3):
    """Counts, and a mask of the observed ones."""
    random = np.random.default_rng(0)
    X = random.poisson(5 * whole([random.gamma(0.7, 1, (size, 3)) for size in shape])).astype(float)
    return X, random.random(shape) > share


def assert_is_a_minimum(X, mask, factors, loss):
    """Scaling any one value gains nothing: the gradient is zero wherever the value is not."""
    P = whole(factors)
    ups, downs = (1, X / np.maximum(P, 1e-300)) if loss == "kl" else (P, X)
    for mode, U in enumerate(factors):
        for t in range(U.shape[1]):
            term, others = mask * whole([V[:, [t]] for V in factors]), tuple({*range(X.ndim)} - {mode})
            assert distance((term * ups).sum(others), (term * downs).sum(others)) < 1e-4


def masked_hals(X, mask, F, G):
    for A, B, Y, M in (F, G, X, mask), (G, F, X.T, mask.T):
        for t in range(A.shape[1]):
            A[:, t] = np.maximum(A[:, t] + (M * (Y - A @ B.T)) @ B[:, t] / (M @ B[:, t] ** 2), 0)


def masked_mu(X, mask, F, G):
    for A, B, Y, M in (F, G, X, mask), (G, F, X.T, mask.T):
        A *= (M * Y) @ B / ((M * (A @ B.T)) @ B)


@pytest.mark.parametrize(("solver", "oracle"), [("hals", masked_hals), ("mu", masked_mu)])
def test_all_aml_with_a_tenth_blank_matches_numpy(fit, data, solver, oracle):
    X = np.loadtxt(data / "all_aml/ALL_AML_data.txt")
    mask, init = np.random.default_rng(0).random(X.shape) > 0.1, start(F=(5000, 3), G=(38, 3))
    options = {"rank": 3, "absent": "missing", "solver": solver, "iterations": 10, "tol": 0}
    fitted = fit(NMF, np.where(mask, X, np.nan), init=init, **options)
    for _ in range(10):
        oracle(X, mask, *init.values())
    expected = whole(init.values())
    assert distance(whole(fitted.factors.values()), expected) < 1e-9
    assert fitted.summary["relative_error"] == pytest.approx(distance(expected[mask], X[mask]))


@pytest.mark.parametrize("name", FITS)
def test_a_fit_minimises_its_loss_over_the_listed_cells(fit, name):
    task, shape, options = FITS[name]
    X, mask = planted(shape)
    fitted = fit(
        task, np.where(mask, X, np.nan), rank=3, absent="missing", tol=1e-11, iterations=900, **options
    )
    factors, loss = list(fitted.factors.values()), options.get("loss")
    assert_is_a_minimum(X, mask, factors, loss)
    x, p = X[mask], whole(factors)[mask]
    assert fitted.history[-1] == pytest.approx((xlogy(x, x / p) - x + p if loss else (x - p) ** 2).sum())
    assert distance(whole(factors)[~mask], X[~mask]) < 1.6 * fitted.summary["relative_error"]


@pytest.mark.parametrize("name", FITS)
def test_select_rank_s_fits_minimise_it_over_the_cells_that_are_not_held_out(tmp_path, name):
    task, shape, options = FITS[name]
    np.save(path := tmp_path / "X.npy", X := planted(shape)[0])
    options = options | {"ranks": "1,3", "tol": 1e-11, "iterations": 900, "stability": False}
    SelectRank(task=task.__name__, data=path, out=tmp_path / "run", **options).run()
    factors = list(pipelines.load(tmp_path / "run/ranks/3").factors.values())
    assert_is_a_minimum(X, ~is_withheld(np.indices(shape), 0), factors, options.get("loss"))


@pytest.mark.parametrize("name", FITS)
def test_budgets_plans_resumes_and_dtypes_agree(fit, tmp_path, name):
    task, shape, options = FITS[name]
    X, mask = planted(tuple(2 * size for size in shape), share=0.7)
    X, options = np.where(mask, X, np.nan), options | {"rank": 3, "absent": "missing", "tol": 0}

    def run(iterations=6, **more):
        return whole(fit(task, X, iterations=iterations, **options, **more).factors.values())

    plain, _ = run(), run(3, out=tmp_path / "run")
    np.testing.assert_array_equal(run(out=tmp_path / "run"), plain)
    assert distance(run(memory="4KB" if task is CP else "16KB"), plain) < 1e-9
    assert distance(run(plan="stepwise"), plain) < 1e-9
    assert distance(run(dtype="float32"), plain) < 1e-3


@pytest.mark.parametrize("loss", ["frobenius", "kl"])
def test_an_estimator_places_rows_with_blanks_as_it_fitted_them(loss):
    X, mask = planted(MATRIX)
    mask[0] = False
    model = estimators.NMF(3, loss=loss, absent="missing", tol=1e-10, max_iter=900)
    loadings = model.fit_transform(np.ma.array(X, mask=~mask))
    assert distance(loadings, model.factors_["F"]) < 1e-3 and not model.factors_["F"][0].any()


def test_a_blank_is_refused_until_it_is_said_what_it_means(fit):
    X, mask = planted(MATRIX)
    with pytest.raises(Refusal, match="--absent zero or --absent missing"):
        fit(NMF, np.where(mask, X, np.nan), rank=3)
    zeros = fit(NMF, np.where(mask, X, np.nan), rank=3, absent="zero")
    assert zeros.history == pytest.approx(fit(NMF, sparse.csr_array(X * mask), rank=3).history)
