"""Each rule against an independent implementation, from the same start."""

import numpy as np
import oracles
import pytest
from oracles import counts, distance, iterate, start
from projective import ProjectiveNMF
from scipy import io, sparse
from sklearn.decomposition import non_negative_factorization

import pipelines
from matrixops.errors import Refusal
from pipelines import NMF, ConvexNMFIteration, NMFIteration, TriFactorizationIteration

# 12KB cuts the small inputs into blocks, and neither factor can be broadcast.
PLANS = pytest.mark.parametrize(
    "resources",
    [{"plan": plan, "memory": memory} for plan in ("stepwise", "fused") for memory in ("2GB", "12KB")],
    ids=str,
)

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def scikit_learn(X, F, G, **options):
    W, H, _ = non_negative_factorization(
        X, F.copy(), G.T.copy(), F.shape[1], init="custom", max_iter=10, tol=0, **options
    )
    return {"F": W, "G": H.T}


def assert_close(model, expected, limit=1e-9):
    for name, factor in expected.items():
        assert distance(model.factors[name], factor) < limit, name


@pytest.mark.parametrize("plan", ["stepwise", "fused"])
@pytest.mark.parametrize("memory", ["2GB", "1MB", "640KB"], ids=["broadcast", "many blocks", "G in blocks"])
def test_nmf_matches_scikit_learn_on_real_data(fit, data, plan, memory):
    X = io.mmread(data / "bbc/bbc.mtx").tocsr().astype(float)[:600]
    X = X[:, X.getnnz(axis=0) > 0]
    assert X.shape[1] * 5 * 8 > 640 * 1024 / 8
    init = start(F=(X.shape[0], 5), G=(X.shape[1], 5))
    model = fit(NMFIteration, X, rank=5, init=init, iteration=10, plan=plan, memory=memory)
    assert_close(model, scikit_learn(X, **init, solver="mu"))


@PLANS
@pytest.mark.parametrize(
    ("ours", "theirs", "limit"),
    [
        ({}, {"solver": "mu"}, 1e-9),
        ({"solver": "hals"}, {"solver": "cd"}, 1e-6),
        ({"loss": "kl"}, {"solver": "mu", "beta_loss": "kullback-leibler"}, 1e-6),
    ],
    ids=["mu", "hals", "kl"],
)
def test_nmf_solvers_match_scikit_learn(fit, resources, ours, theirs, limit):
    X, init = counts(), start(F=(90, 3), G=(70, 3))
    model = fit(NMFIteration, X, rank=3, init=init, iteration=10, **ours, **resources)
    assert_close(model, scikit_learn(X, **init, **theirs), limit)


@PLANS
@pytest.mark.parametrize(("cluster", "signed"), [("columns", False), ("rows", False), ("columns", True)])
def test_convex_matches_the_paper(fit, resources, cluster, signed):
    X = sparse.csr_array(counts().toarray() * (np.where(np.arange(70) % 3, 1, -1) if signed else 1))
    samples = X.T if cluster == "rows" else X
    init = start(W=(samples.shape[1], 3), G=(samples.shape[1], 3))
    model = fit(ConvexNMFIteration, X, rank=3, init=init, iteration=10, cluster=cluster, **resources)
    W, G = (expected := iterate(oracles.convex, samples, init, 10)).values()
    assert_close(model, expected)
    assert len(model.history) == 10
    assert model.history[-1] == pytest.approx(np.square(samples - samples @ W @ G.T).sum(), rel=1e-9)


@PLANS
def test_tri_factorization_matches_the_paper(fit, resources):
    X, init = counts(), start(F=(90, 3), S=(3, 1), G=(70, 1))
    model = fit(TriFactorizationIteration, X, rank=3, column_rank=1, init=init, iteration=10, **resources)
    F, S, G = (expected := iterate(oracles.tri, X, init, 10)).values()
    assert_close(model, expected)
    assert model.history[-1] == pytest.approx(np.square(X - F @ S @ G.T).sum(), rel=1e-9)


@PLANS
def test_a_users_rule_matches_numpy(fit, resources):
    X, init = counts(), start(W=(70, 3))
    model = fit(ProjectiveNMF, X, rank=3, init=init, iterations=10, tol=0, **resources)
    W = iterate(oracles.projective, X, init, 10)["W"]
    assert_close(model, {"W": W})
    assert model.summary["relative_error"] == pytest.approx(distance(X @ W @ W.T, X.toarray()))


def test_one_factor_can_stand_on_both_sides_of_a_square_matrix(fit, tmp_path):
    class Symmetric(pipelines.Rule):
        factors = {"F": "rows"}

        def update(self, X, F):
            return F * (0.5 + 0.5 * (X @ F) / (F @ (F.T @ F)))

        def approximation(self, X, F):
            return F, F

    task = type("SymmetricNMF", (pipelines.Fit,), {"model_class": Symmetric})
    X, init = counts(70, 70) + counts(70, 70).T, start(F=(70, 3))
    model = fit(task, X, rank=3, init=init, iterations=5, tol=0, memory="8KB")
    assert_close(model, iterate(lambda X, F: {"F": F * (0.5 + 0.5 * X @ F / (F @ F.T @ F))}, X, init, 5))

    (edges := tmp_path / "edges.csv").write_text("from,to,weight\na,b,1\nb,c,2\n")
    assert fit(NMF, edges, rank=1).ids["G"].tolist() == ["b", "c"]
    with pytest.raises(Refusal, match="their ids differ"):
        fit(task, edges, rank=1)


@pytest.mark.parametrize("memory", ["2GB", "8KB"])
@pytest.mark.parametrize("loss", ["frobenius", "kl"])
def test_dense_input_gives_the_sparse_result(fit, memory, loss):
    options = {"rank": 3, "iterations": 5, "tol": 0, "memory": memory, "loss": loss}
    assert_close(fit(NMF, counts().toarray(), **options), fit(NMF, counts(), **options).factors)


def test_float32_stays_float32_and_reports_its_true_error(fit):
    F, G = start(F=(90, 3), G=(70, 3)).values()
    X = (F @ G.T).astype(np.float32)
    model = fit(NMF, X, rank=3, dtype="float32", solver="hals", iterations=60, tol=0)
    F, G = model.factors["F"], model.factors["G"]
    assert F.dtype == G.dtype == np.float32
    assert model.summary["relative_error"] == pytest.approx(distance(F @ G.T.astype(float), X), rel=1e-3)


def test_kl_history_is_the_divergence(fit):
    X = counts().toarray()
    model = fit(NMFIteration, counts(), rank=3, loss="kl", iteration=4, plan="fused")
    P = model.factors["F"] @ model.factors["G"].T
    assert len(model.history) == 4
    assert model.history[-1] == pytest.approx(
        (X[X > 0] * np.log(X[X > 0] / P[X > 0])).sum() - X.sum() + P.sum()
    )
