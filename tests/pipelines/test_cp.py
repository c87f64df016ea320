import numpy as np
import pytest
import pyttb
from oracles import distance, start

from pipelines import CP


def whole(factors):
    letters = "ijkl"[: len(factors)]
    return np.einsum(f"{','.join(f'{letter}r' for letter in letters)}->{letters}", *factors.values())


@pytest.mark.parametrize("shape", [(60, 50, 45), (9, 8, 7, 6)])
@pytest.mark.parametrize("resources", [{}, {"memory": "8KB"}, {"plan": "stepwise"}], ids=str)
def test_als_matches_pyttb(fit, shape, resources):
    random = np.random.default_rng(0)
    X = random.normal(size=shape) * (random.random(shape) < 3000 / np.prod(shape))
    init = start(**{name: (size, 3) for name, size in zip(["U", "V", "W", "U4"], shape, strict=False)})
    model = fit(CP, X, rank=3, init=init, iterations=5, tol=0, **resources)
    guess = pyttb.ktensor([np.asfortranarray(factor) for factor in init.values()])
    expected = pyttb.cp_als(pyttb.tensor(X), 3, init=guess, maxiters=5, stoptol=0, printitn=0)[0].full().data
    assert distance(whole(model.factors), expected) < 1e-9
    assert model.summary["relative_error"] == pytest.approx(distance(expected, X))


def test_non_negative_cp_recovers_planted_factors(fit):
    X = whole({name: factor**4 for name, factor in start(U=(20, 3), V=(15, 3), W=(10, 3)).items()})
    model = fit(CP, X, rank=3, nonnegative=True)
    assert min(factor.min() for factor in model.factors.values()) >= 0
    assert distance(whole(model.factors), X) < 1e-3


@pytest.mark.parametrize(
    ("name", "rank", "limit"),
    [
        ("amino/amino.npy", 3, 0.0251),
        ("enron/enron.tns", 10, 1.01 * 0.408),
        ("kinship/kinship.tns", 20, 1.01 * 0.698),
    ],
)
def test_errors_on_real_tensors(fit, data, name, rank, limit):
    """The limits for enron and kinship are 1% above what pyttb's cp_als typically reaches."""
    assert fit(CP, data / name, rank=rank).summary["relative_error"] <= limit


def test_kl_reaches_the_divergence_of_cp_apr_on_enron(fit, data):
    """pyttb's ends between 204,000 and 209,000."""
    model = fit(CP, data / "enron/enron.tns", rank=10, loss="kl")
    *cells, x = np.loadtxt(data / "enron/enron.tns").T
    P = whole(model.factors)
    divergence = (x * np.log(x / P[tuple(index.astype(int) - 1 for index in cells)]) - x).sum() + P.sum()
    assert model.summary["converged"] and model.history[-1] == pytest.approx(divergence)
    assert divergence <= 209_000


def test_components_that_cancel_are_told_and_l2_prevents_them(fit, caplog):
    """This tensor of rank 3 has no best approximation of rank 2 (de Silva and Lim, 2008)."""
    a, b = np.linalg.qr(np.random.default_rng(0).normal(size=(6, 2)))[0].T
    X = sum(np.einsum("i,j,k", *vectors) for vectors in [(a, a, b), (a, b, a), (b, a, a)])
    assert (
        min(fit(CP, X, rank=2, l2=0.1).summary["lowest_congruence"]) > -0.85 and "cancel" not in caplog.text
    )
    fit(CP, X, rank=2, init="random")
    assert "Components 0 and 1 largely cancel each other" in caplog.text


@pytest.mark.parametrize("loss", ["frobenius", "kl"])
def test_penalised_rows_fold_in_to_their_own_loadings(fit, loss):
    X = np.random.default_rng(0).poisson(20 * whole(start(U=(20, 2), V=(15, 2), W=(10, 2))) ** 2)
    model = fit(CP, X, rank=2, loss=loss, l2=0.01, tol=1e-12, iterations=2000)
    assert distance(model.transform(X), model.factors["U"]) < 1e-4
