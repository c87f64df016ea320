import re

import numpy as np
import pandas as pd
import pytest
from oracles import distance
from scipy import sparse
from scipy.optimize import linear_sum_assignment, nnls
from sklearn.metrics import adjusted_rand_score

from matrixops.algorithms.consensus import cluster_columns, medians
from matrixops.errors import Refusal
from pipelines import ConsensusNMF, estimators

random = np.random.default_rng(0)
PROGRAMS = random.gamma(0.3, 1, (80, 3))
X = sparse.csr_array(random.poisson(3 * random.gamma(0.3, 1, (120, 3)) @ PROGRAMS.T).astype(float))


def matched(A, B):
    cosines = (A / np.linalg.norm(A, axis=0)).T @ (B / np.linalg.norm(B, axis=0))
    return cosines[linear_sum_assignment(-cosines)]


@pytest.mark.parametrize("options", [{}, {"loss": "kl"}, {"l2": 0.001, "dtype": "float32"}], ids=str)
def test_planted_programs_are_found_and_are_stable(options):
    model = estimators.ConsensusNMF(3, restarts=4, **options).fit(X)
    assert matched(model.components_.T, PROGRAMS).min() > 0.97 and min(model.summary_["stability"]) > 0.99
    assert distance(model.transform(X), model.factors_["F"]) < 1e-4
    np.testing.assert_allclose(model.components_.sum(axis=1), 1, rtol=1e-5)


def test_a_rank_that_is_too_high_shows_in_the_stability():
    assert min(estimators.ConsensusNMF(8, restarts=6).fit(X).summary_["stability"]) < 0.9


def test_an_outlier_is_dropped_and_the_others_give_their_median():
    bases = [PROGRAMS * random.uniform(0.95, 1.05, PROGRAMS.shape) for _ in range(7)]
    bases[0][:, 1] = random.gamma(0.3, 1, 80)
    stack = np.hstack(bases)
    weights = cluster_columns(stack.T @ stack, 3, 0.5, 0)
    assert np.flatnonzero(~weights.any(axis=1)).tolist() == [1]
    units = stack / np.linalg.norm(stack, axis=0)
    expected = np.transpose([np.median(units[:, first::3], axis=1) for first in (0, 4, 2)])
    assert matched(medians(stack, weights), expected).min() == pytest.approx(1, abs=1e-12)


def test_loadings_are_refitted_and_every_column_is_scored(fit):
    fitted = fit(ConsensusNMF, X, rank=3, restarts=3, keep_columns=40)
    F, G, scores = (fitted.factors[name] for name in ("F", "G", "scores"))
    dense = X.toarray()
    np.testing.assert_allclose(F, [nnls(G, x)[0] for x in dense[:, fitted.ids["G"].astype(int)]], atol=1e-7)
    shares, usages = (np.nan_to_num(A / A.sum(axis=1, keepdims=True).clip(1e-300)) for A in (dense, F))
    standard = (shares - shares.mean(axis=0)) / shares.std(axis=0).clip(1e-300)
    np.testing.assert_allclose(scores, np.linalg.lstsq(usages, standard)[0].T, atol=1e-9)


def test_budgets_and_resumes_agree(fit, tmp_path):
    def run(iterations=8, **more):
        return fit(ConsensusNMF, X, rank=3, restarts=3, tol=0, iterations=iterations, **more).factors["F"]

    plain, _ = run(), run(3, out=tmp_path / "run")
    np.testing.assert_array_equal(run(out=tmp_path / "run"), plain)
    assert distance(run(memory="32KB"), plain) < 1e-9


def test_given_factors_are_refused(fit):
    with pytest.raises(Refusal, match="would be alike"):
        fit(ConsensusNMF, X, rank=3, init={"F": np.ones((120, 3)), "G": np.ones((80, 3))})


@pytest.mark.long
def test_two_seeds_agree_on_the_programs_of_pbmc(fit, data):
    folder, options = data / "10x-pbmc-facs", {"rank": 10, "keep_columns": 2000, "weighting": "variance"}
    one, other = (fit(ConsensusNMF, folder / "filtered_feature_bc_matrix", seed=s, **options) for s in (0, 1))
    assert matched(one.factors["G"], other.factors["G"]).min() >= 0.99
    types = pd.read_csv(folder / "cell_labels.tsv", sep="\t").subpop
    assert adjusted_rand_score(types, one.factors["F"].argmax(axis=1)) >= 0.82
    for components in one.summary["top"].values():
        names = [name for top in components for name in top[:10]]
        assert np.mean([bool(re.match(r"RP[LS]\d|RPLP|RPSA|MT-|MALAT1", name)) for name in names]) <= 0.1
