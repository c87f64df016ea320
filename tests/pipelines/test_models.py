"""What holds for every model whose absent cells are zeros."""

import numpy as np
import pytest
from oracles import counts, distance, start
from scipy import io, sparse
from scipy.optimize import linear_sum_assignment
from sklearn import decomposition
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.metrics.cluster import contingency_matrix, normalized_mutual_info_score

from matrixops.errors import Refusal
from pipelines import CP, NMF, ConvexNMF, TriFactorization

MODELS = {
    "hals": (NMF, {}),
    "mu": (NMF, {"solver": "mu"}),
    "mu from random": (NMF, {"solver": "mu", "init": "random"}),
    "kl": (NMF, {"loss": "kl"}),
    "kl by mu": (NMF, {"loss": "kl", "solver": "mu"}),
    "kl penalised": (NMF, {"loss": "kl", "l1": 0.01, "l2": 0.02}),
    "hals penalised": (NMF, {"l1": 0.01, "l2": 0.02}),
    "mu penalised": (NMF, {"solver": "mu", "l1": 0.01, "l2": 0.02}),
    "convex": (ConvexNMF, {}),
    "convex by columns": (ConvexNMF, {"cluster": "columns"}),
    "tri": (TriFactorization, {}),
    "cp": (CP, {}),
    "cp non-negative": (CP, {"nonnegative": True}),
    "cp kl": (CP, {"loss": "kl", "l2": 0.01}),
}


@pytest.fixture(params=MODELS)
def model(request, fit):
    task, options = MODELS[request.param]

    def run(X, **more):
        return fit(task, X, **{"rank": 3, "iterations": 12, "tol": 0} | options | more)

    run.name = request.param
    return run


def sides(name, factors):
    """L and R with X about L R^T."""
    if "S" in factors:
        return factors["F"] @ factors["S"], factors["G"]
    return [factors[key] for key in ("UV" if "U" in factors else "GF" if name == "convex" else "FG")]


def is_finite(fitted):
    return all(np.isfinite(array).all() for array in [*fitted.factors.values(), fitted.history])


def test_relative_error_is_that_of_the_written_factors(model):
    fitted = model(counts())
    L, R = sides(model.name, fitted.factors)
    assert fitted.summary["relative_error"] == pytest.approx(distance(L @ R.T, counts().toarray()), rel=1e-9)
    assert (fitted.summary["iterations"], len(fitted.history), fitted.summary["converged"]) == (12, 12, False)


def test_empty_lines_keep_their_place_with_zero_loadings(model):
    X = np.array(
        [[1, 0, 2, 3, 1], [0] * 5, [4, 0, 2, 0, 1], [0, 0, 2, 1, 5], [2, 0, 2, 2, 0], [1, 0, 2, 0, 3]]
    )
    fitted = model(sparse.csr_array(X), rank=2)
    L, R = sides(model.name, fitted.factors)
    assert is_finite(fitted) and (len(L), len(R)) == X.shape
    assert not L[1].any() and not R[1].any() and L[0].any()


@pytest.mark.parametrize("rank", [1, 9])
def test_extreme_ranks_give_a_finite_fit(model, rank):
    fitted = model(counts(6, 5), rank=rank)
    assert is_finite(fitted) and fitted.summary["relative_error"] < 1


@pytest.mark.parametrize("rank", [0, -1, 5000, None])
def test_impossible_ranks_are_refused(fit, rank):
    with pytest.raises(Refusal, match="--rank"):
        fit(NMF, counts(), rank=rank)


def test_one_huge_value_and_a_stored_zero(model):
    X = counts()
    X.data[:2] = 1e15, 0
    assert is_finite(model(X))


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_the_scale_of_the_data_changes_only_the_scale_of_the_factors(model, scale):
    plain, scaled = model(counts()), model(counts() * scale)
    assert scaled.summary["relative_error"] == pytest.approx(plain.summary["relative_error"], rel=1e-9)
    for name, factor in plain.factors.items():
        other = scaled.factors[name]
        assert distance(other / np.linalg.norm(other), factor / np.linalg.norm(factor)) < 1e-7


@pytest.mark.parametrize("scale", [1e-14, 1e13])
def test_nor_does_the_scale_matter_in_float32(model, scale):
    plain, scaled = (model(X, dtype="float32").summary for X in (counts(), counts() * scale))
    assert scaled["relative_error"] == pytest.approx(plain["relative_error"], rel=1e-4)


@pytest.mark.parametrize("scale", [1e-140, 1e140])
def test_nor_near_the_ends_of_float64(model, scale):
    plain, scaled = (model(X).summary for X in (counts(), counts() * scale))
    assert scaled["relative_error"] == pytest.approx(plain["relative_error"], rel=1e-9)


@pytest.mark.parametrize(("scale", "cause"), [(1e-20, "too small"), (1e20, "too large")])
def test_values_whose_squares_do_not_fit_the_dtype_are_refused(fit, scale, cause):
    with pytest.raises(Refusal, match=f"{cause} to square in float32"):
        fit(NMF, counts() * scale, rank=3, dtype="float32")


@pytest.mark.parametrize("memory", ["2GB", "8KB"])
@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
def test_a_small_error_is_exact_in_float32_too(model, memory, form):
    X = (counts().toarray() + 1e4).astype(np.float32)
    fitted = model(form(X), dtype="float32", memory=memory, iterations=3)
    L, R = sides(model.name, fitted.factors)
    assert fitted.summary["relative_error"] == pytest.approx(distance(L @ R.T.astype(float), X), rel=1e-3)


def test_budgets_plans_and_threads_agree(model):
    plain = model(counts(), iterations=10)
    blocked = model(counts(), iterations=10, memory="32KB", threads=1)
    threaded = model(counts(), iterations=10, memory="32KB", threads=3)
    stepwise = model(counts(), iterations=10, plan="stepwise")
    for name, factor in plain.factors.items():
        np.testing.assert_array_equal(threaded.factors[name], blocked.factors[name])
        assert distance(blocked.factors[name], factor) < 1e-9
        assert distance(stepwise.factors[name], factor) < 1e-9


def test_more_iterations_continue_to_the_same_bits(model, tmp_path):
    model(counts(), iterations=5, out=tmp_path / "run")
    continued, straight = model(counts(), out=tmp_path / "run"), model(counts())
    assert continued.history == pytest.approx(straight.history, rel=1e-12)
    for name, factor in straight.factors.items():
        np.testing.assert_array_equal(continued.factors[name], factor)


@pytest.mark.parametrize("model", [name for name in MODELS if name != "tri"], indirect=True)
@pytest.mark.parametrize("seed", range(3))
def test_without_extrapolation_the_objective_never_rises(model, seed):
    random = np.random.default_rng(seed)
    X = counts(*random.integers(5, 60, 2), density=random.uniform(0.05, 0.9), seed=seed)
    if model.name.startswith(("convex", "cp")) and "kl" not in model.name and seed:
        X.data *= random.choice([-1, 1], X.nnz)
    history = model(X, seed=seed, iterations=40, extrapolate=False).history
    assert np.diff(history).max() <= 1e-12 * np.square(X.data).sum()


@pytest.mark.parametrize("loss", ["frobenius", "kl"])
def test_both_plans_stop_where_less_than_tol_is_left_to_gain(fit, loss):
    fused, stepwise = (fit(NMF, counts(), rank=3, loss=loss, tol=1e-5, plan=p) for p in ("fused", "stepwise"))
    end = fit(NMF, counts(), rank=3, loss=loss, tol=0).history[-1]
    assert fused.summary["converged"] and fused.history[-1] < (1 + 1e-5) * end and len(fused.history) < 150
    assert fused.summary["iterations"] == stepwise.summary["iterations"] == len(fused.history)


def test_l1_makes_factors_sparse_alike_on_small_and_large_data(fit):
    def zeros(X, l1):
        return np.mean(fit(NMF, X, rank=3, l1=l1, iterations=30, tol=0).factors["F"] == 0)

    larger = sparse.csr_array(np.tile(counts().toarray(), (3, 4)))
    assert zeros(counts(), 0.15) > zeros(counts(), 0) + 0.05
    assert zeros(larger, 0.15) == pytest.approx(zeros(counts(), 0.15), abs=0.1)


@pytest.mark.parametrize("solver", ["hals", "mu"])
def test_components_of_zeros_are_told_and_a_warm_start_revives_them(fit, tmp_path, caplog, solver):
    X, init = counts(), start(F=(90, 3), G=(70, 3))
    init["F"][:, 1:] = 0
    fit(NMF, X, rank=3, solver="mu", init=init, out=tmp_path / "dead")
    assert "all zeros: 2" in caplog.text
    warm, cold = (fit(NMF, X, rank=3, solver=solver, init=i, tol=0) for i in (tmp_path / "dead", None))
    assert warm.summary["relative_error"] < 1.01 * cold.summary["relative_error"]

    fit(NMF, X, rank=3, l1=100, out=tmp_path / "zeros")
    with pytest.raises(Refusal, match="only zeros"):
        fit(NMF, X, rank=3, solver=solver, init=tmp_path / "zeros")


def test_nmf_orders_components_by_weight(fit):
    F, G = fit(NMF, counts(), rank=3).factors.values()
    np.testing.assert_allclose(F.mean(axis=0), 1)
    assert (np.diff(np.linalg.norm(F, axis=0) * np.linalg.norm(G, axis=0)) <= 0).all()


def test_nmf_reaches_the_known_error_on_bbc(fit, data):
    for solver in ("hals", "mu"):
        options = {"rank": 5, "tol": 1e-6, "iterations": 300, "solver": solver}
        errors = [
            fit(NMF, data / "bbc/bbc.mtx", seed=s, **options).summary["relative_error"] for s in range(3)
        ]
        assert max(errors) <= 0.9215 and min(errors) <= 0.9205


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_default_nmf_is_as_good_as_scikit_learn(fit, data):
    X = sparse.load_npz(data / "20news/train_bow.npz").astype(float)
    theirs = decomposition.NMF(20, random_state=0).fit(X).reconstruction_err_ / sparse.linalg.norm(X)
    assert fit(NMF, X, rank=20).summary["relative_error"] <= 1.001 * theirs


@pytest.mark.parametrize(("task", "factor"), [(ConvexNMF, "G"), (TriFactorization, "F")])
def test_clusters_of_classic3(fit, data, task, factor):
    classic3 = io.loadmat(data / "classic3/classic3.mat")
    X = TfidfTransformer().fit_transform(classic3["A"])
    for seed in range(5):
        labels = fit(task, X, rank=3, seed=seed).factors[factor].argmax(axis=1)
        table = contingency_matrix(classic3["labels"].ravel(), labels)
        assert table[linear_sum_assignment(-table)].sum() / len(labels) >= 0.97


def test_convex_clusters_the_mixed_sign_example_of_ding_li_and_jordan(fit):
    X = np.array([
        [1.3, 1.8, 4.8, 7.1, 5.0, 5.2, 8.0],
        [1.5, 6.9, 3.9, -5.5, -8.5, -3.9, -5.5],
        [6.5, 1.6, 8.2, -7.2, -8.7, -7.9, -5.2],
        [3.8, 8.3, 4.7, 6.4, 7.5, 3.2, 7.4],
        [-7.3, -1.8, -2.1, 2.7, 6.8, 4.8, 6.2],
    ])  # fmt: skip
    fitted = fit(ConvexNMF, X, rank=2, cluster="columns")
    W, G, F = (fitted.factors[name] for name in "WGF")
    assert G.argmax(axis=1).tolist() == [1, 1, 1, 0, 0, 0, 0]
    assert 0.265357 < fitted.summary["relative_error"] < 0.321643  # between the SVD and k-means
    np.testing.assert_allclose(W.sum(axis=0), 1)
    np.testing.assert_allclose(F, X @ W)


def test_convex_fits_ionosphere(fit, data):
    fitted = fit(
        ConvexNMF, np.loadtxt(data / "ionosphere/ionosphere.data", delimiter=",", usecols=range(34)), rank=2
    )
    assert is_finite(fitted) and fitted.summary["relative_error"] < 0.8


def test_a_rise_does_not_stop_tri_factorization(fit):
    init = {"F": np.array([[2.0]]), "S": np.array([[1.0]]), "G": np.array([[2.0]])}
    fitted = fit(TriFactorization, np.array([[4.0]]), rank=1, init=init)
    assert fitted.history[0] == pytest.approx(4) and fitted.summary["relative_error"] < 1e-3


@pytest.mark.parametrize(("task", "options"), [(NMF, {}), (NMF, {"loss": "kl"}), (ConvexNMF, {}), (CP, {})])
def test_extrapolation_saves_iterations(fit, task, options):
    fast, plain = (
        fit(task, counts(), rank=5, iterations=n, tol=0, extrapolate=way, **options).history[-1]
        for n, way in [(40, True), (60, False)]
    )
    assert fast < plain


def test_a_named_rule_is_not_extrapolated_unless_asked():
    given = [{}, {"loss": "kl"}, {"solver": "hals"}, {"sweeps": 1}, {"solver": "mu", "extrapolate": True}]
    assert [NMF.model_class(rank=2, **options).extrapolate for options in given] == [1, 1, 0, 0, 1]


def test_small_gains_stop_a_fit_only_once_they_shrink():
    model, steps = NMF.model_class(rank=2), np.arange(40)
    assert model.has_converged(1 + 0.5**steps, 1e-4)
    assert not model.has_converged(1 - 1e-6 * steps, 1e-4)
    assert not model.has_converged(1 + 1e-3 * 0.995**steps, 1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_default_nmf_finds_the_classes_of_classic3(fit, data, seed):
    """scikit-learn's labels have an NMI of 0.909."""
    classic3 = io.loadmat(data / "classic3/classic3.mat")
    F = fit(NMF, TfidfTransformer().fit_transform(classic3["A"]), rank=3, seed=seed).factors["F"]
    assert normalized_mutual_info_score(classic3["labels"].ravel(), F.argmax(axis=1)) > 0.899


@pytest.mark.long
def test_kl_converges_on_pbmc(fit, data):
    fitted = fit(NMF, data / "10x-pbmc-facs/filtered_feature_bc_matrix", rank=10, loss="kl")
    assert fitted.summary["converged"] and fitted.history[-1] <= 5_315_000
