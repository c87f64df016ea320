import numpy as np
import pytest
from scipy.optimize import brentq

from matrixops.arrays import frozen
from matrixops.kernels.vectors import lanes
from matrixops.sgd import kernels

RANK = 3


def projected(values):
    """Onto the simplex, by finding the root of its optimality condition."""
    shift = brentq(lambda t: np.maximum(values - t, 0).sum() - 1, values.min() - 1, values.max(), xtol=1e-15)
    return np.maximum(values - shift, 0)


def plain_descent(entries, factors, biases, rates, decays, centres, numbers, simplex, nonnegative):
    errors = 0
    for cell, value in entries:
        modes = range(len(cell))
        rows = np.array([factors[m][cell[m]] for m in modes])
        others = [np.delete(rows, m, axis=0).prod(axis=0) for m in modes]
        own, bias_rates, shares, _ = np.array([rates[m][cell[m]] for m in modes]).T
        error = value - numbers.mean - rows.prod(axis=0).sum()
        gain = sum(own[m] * others[m] @ others[m] for m in modes)
        if biases:
            error -= sum(biases[m][cell[m], 0] for m in modes)
            gain += bias_rates.sum()
        errors += error**2
        push = numbers.weight * error / max(1, numbers.limit * numbers.step_size * numbers.weight * gain)
        for m in modes:
            row = rows[m] + numbers.step_size * own[m] * (
                push * others[m] - decays[m] * (rows[m] - centres[m])
            )
            row = np.maximum(row, 0) if nonnegative else row
            factors[m][cell[m]] = projected(row) if (simplex or 0) >> m & 1 else row
            if biases:
                bias = biases[m][cell[m]]
                bias += numbers.step_size * bias_rates[m] * (push - numbers.bias_decay * shares[m] * bias)
    return errors


@pytest.mark.parametrize(("order", "biased", "simplex"), [(2, True, None), (3, False, 0b101)])
@pytest.mark.parametrize("nonnegative", [False, True])
@pytest.mark.parametrize("limit", [0, 1])
def test_descent_matches_a_plain_update(order, biased, simplex, nonnegative, limit):
    random = np.random.default_rng(0)
    indices, values = frozen(random.integers(6, size=(60, order), dtype=np.uint32)), frozen(random.random(60))
    factors = tuple(random.normal(0, 0.6, (order, 6, RANK)))
    biases = tuple(random.normal(0, 0.1, (order, 6, 1))) if biased else None
    rates = tuple(map(frozen, random.random((order, 6, 4))))
    decays, centres = random.random((2, order)) / 4
    numbers = kernels.Numbers(step_size=0.3, mean=0.4, weight=1.5, bias_decay=0.7, limit=limit)
    ours, theirs = (factors, biases), (tuple(map(np.copy, factors)), biases and tuple(map(np.copy, biases)))

    entries = [(indices[p], values[p]) for p in [*range(25, 55), *range(25)]]
    expected = plain_descent(entries, *theirs, rates, decays, centres, numbers, simplex, nonnegative)
    settings = rates, decays, centres, np.array(numbers, float), simplex, nonnegative, lanes(RANK), None, None
    errors, _ = kernels.descend(indices, values, np.array([[25, 55], [0, 25]]), *ours, *settings)
    assert errors == pytest.approx(expected, rel=1e-9)
    np.testing.assert_allclose(ours[0], theirs[0], atol=1e-10)
    if biased:
        np.testing.assert_allclose(ours[1], theirs[1], atol=1e-10)


def test_components_have_their_own_steps_and_centres_and_a_huge_error_pulls_like_the_cap():
    random = np.random.default_rng(0)
    (U, V), components = random.normal(size=(2, 1, RANK)), tuple(random.random((2, 3, RANK)))
    expected = [
        own + 0.01 * share * (2 * other - 0.5 * multiple * (own - centre))
        for own, other, (share, multiple, centre) in zip((U, V), (V, U), components, strict=True)
    ]
    error, numbers = 100 - np.sum(U * V), np.array(kernels.Numbers(step_size=0.01), float)
    entry = frozen(np.zeros((1, 2), np.uint32)), frozen(np.array([100.0])), np.array([[0, 1]])
    settings = (frozen(np.ones((1, 4))),) * 2, np.full(2, 0.5), np.zeros(2), numbers, None, False
    loss, _ = kernels.descend(*entry, (U, V), None, *settings, lanes(RANK), np.vstack(components), 2.0)
    assert loss == pytest.approx(2 * 2 * error - 2**2)
    np.testing.assert_allclose([U, V], expected)


@pytest.mark.parametrize("scale", [1e-6, 0.3, 1e3])
def test_rows_are_projected_onto_the_simplex(scale):
    rows = np.random.default_rng(0).normal(0, scale, (40, 7))
    rows[0], rows[1, :3] = 0, rows[1].max()
    expected = list(map(projected, rows))
    kernels.rows_onto_simplex(rows)
    np.testing.assert_allclose(rows, expected, atol=1e-11)
