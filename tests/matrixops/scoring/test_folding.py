"""The solvers of single rows, against SciPy and against the conditions for a minimum."""

import numpy as np
import pytest
from scipy.optimize import nnls

from matrixops.algorithms.quadratic import solve_rows


def problem(seed, cells=30):
    random = np.random.default_rng(seed)
    return random.random((cells, 6)), random.standard_normal((40, cells)) + 0.3


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("likeness", [0, 100])
def test_non_negative_rows_are_those_of_nnls(seed, likeness):
    B, X = problem(seed)
    B += likeness * B[:, :1]  # nearly parallel components, where coordinate descent alone would crawl
    found = solve_rows(X @ B, B.T @ B, l1=0, l2=0, nonnegative=True)
    np.testing.assert_allclose(found, [nnls(B, x)[0] for x in X], atol=1e-8)


def test_repeated_and_empty_components_still_give_the_least_error():
    B, X = problem(0, cells=4)
    B[:, 1], B[:, 2] = B[:, 0], 0
    found = solve_rows(X @ B, B.T @ B, l1=0, l2=0, nonnegative=True)
    assert (found >= 0).all() and not found[:, 2].any()
    errors = np.linalg.norm(X - found @ B.T, axis=1)
    np.testing.assert_allclose(errors, [nnls(B, x)[1] for x in X], atol=1e-8)


@pytest.mark.parametrize("nonnegative", [True, False])
def test_penalised_rows_meet_the_conditions_for_a_minimum(nonnegative):
    B, X = problem(1)
    l1, l2 = np.linspace(0.1, 1, 6), np.linspace(2, 0, 6)
    F = solve_rows(X @ B, B.T @ B, l1=l1.tolist(), l2=l2.tolist(), nonnegative=nonnegative)
    pull = (X - F @ B.T) @ B - l2 * F
    assert (F == 0).any() and (F < 0).any() != nonnegative
    np.testing.assert_allclose(pull[F != 0], (l1 * np.sign(F))[F != 0], atol=1e-8)
    assert ((pull if nonnegative else abs(pull)) <= l1 + 1e-8).all()


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_the_scale_of_the_data_does_not_matter(scale):
    B, X = problem(2)
    one, other = (solve_rows(s * X @ B, B.T @ B, l1=0, l2=0, nonnegative=True) / s for s in (1, scale))
    np.testing.assert_allclose(other, one, atol=1e-10)
