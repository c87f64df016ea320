import numpy as np
import pytest
from oracles import counts

from matrixops.algorithms import hals
from matrixops.kernels import dense, entrywise, products
from matrixops.kernels.rows import Sparse, Tile


def tiles(G, cuts):
    return [Tile(start, len(G), G[start:stop]) for start, stop in zip(cuts, cuts[1:], strict=False)]


@pytest.mark.parametrize("cuts", [(0, 70), (0, 1, 33, 70)])
@pytest.mark.parametrize(("rank", "dtype"), [(1, "float64"), (3, "float64"), (47, "float64"), (3, "float32")])
@pytest.mark.parametrize("dense", [False, True])
def test_products_match_numpy(rank, dtype, cuts, dense):
    random, matrix = np.random.default_rng(rank), counts().astype(dtype)
    A = matrix.toarray()
    X = A if dense else Sparse(matrix.indptr.astype(np.int64), matrix.indices, matrix.data)
    F, G = random.random((90, rank), dtype), random.random((70, rank), dtype)
    close = {"rtol": 100 * np.finfo(dtype).eps}

    np.testing.assert_allclose(products.gather(X, tiles(G, cuts)), A @ G, **close)
    out = G.copy()
    for tile in tiles(out, cuts):
        products.scatter(tile, X, F)
    np.testing.assert_allclose(out, G + A.T @ F, **close)
    sampled = products.sample(X, F, tiles(G, cuts))
    expected = F @ G.T
    np.testing.assert_allclose(
        *((sampled, expected) if dense else (sampled.values, expected[A != 0])), **close
    )
    ratio = products.sample(X, F, tiles(G, cuts), under=True)
    np.testing.assert_allclose(
        *((ratio, A / expected) if dense else (ratio.values, (A / expected)[A != 0])), **close
    )


@pytest.mark.parametrize("rows", [256, 301])
@pytest.mark.parametrize(
    ("left", "right", "dtype"), [(3, 3, "float32"), (1, 3, "float64"), (70, 47, "float64")]
)
def test_thin_products_match_numpy(rows, left, right, dtype):
    random = np.random.default_rng(rows)
    A, B, S = (random.random(shape, dtype) for shape in [(rows, left), (rows, right), (left, right)])
    close = {"rtol": 100 * np.finfo(dtype).eps}

    np.testing.assert_allclose(dense.matmul(A, S), A @ S, **close)
    out = S.astype(float)
    dense.add_gram(out, A, B)
    np.testing.assert_allclose(out, S + A.T @ B, **close)


@pytest.mark.parametrize("width", [1, 3])
def test_long_sums_of_float32_do_not_lose_digits(width):
    A = (np.random.default_rng(0).random((300_001, width)) + 50).astype(np.float32)
    exact, gram, inner, columns = A.astype(float), *map(np.zeros, [(width, width), (1, 1), (1, width)])
    dense.add_gram(gram, A, A)
    entrywise.add_inner(inner, A, A)
    entrywise.add_columns(columns, A)
    np.testing.assert_allclose(gram, exact.T @ exact, rtol=3e-8)
    np.testing.assert_allclose(inner, np.vdot(exact, exact), rtol=3e-8)
    np.testing.assert_allclose(columns[0], exact.sum(0), rtol=3e-8)


@pytest.mark.parametrize(("x", "expected"), [(0, 2 * np.log(3)), (1e-320, 2 * np.log(3)), (1, np.inf)])
def test_an_entry_that_is_fitted_by_zero_diverges(x, expected):
    out = np.zeros((1, 1))
    entrywise.add_x_log_y(out, np.array([[x, 2.0]]), np.array([[0, 3.0]]))
    assert out.item() == pytest.approx(expected)


def test_division_by_zero_gives_zero():
    a, b = np.array([[1.0, 0, 6]]), np.array([[0.0, 0, 3]])
    assert entrywise.elementwise(a, b, operation="divide").tolist() == [[0, 0, 2]]
    assert entrywise.elementwise(np.vstack([a, a]), b, operation="divide").tolist() == [[0, 0, 2]] * 2
    assert entrywise.elementwise(a, a, b, operation="update").tolist() == [[0, 0, 12]]


@pytest.mark.parametrize("times", [1, 3])
def test_sweep_matches_a_loop_over_columns(times):
    random = np.random.default_rng(0)
    F, target, G = random.random((75, 5)), random.normal(size=(75, 5)), random.random((9, 5))
    expected, gram = F.copy(), G.T @ G
    for t in [*range(5)] * times:
        expected[:, t] = np.maximum(expected[:, t] + (target[:, t] - expected @ gram[:, t]) / gram[t, t], 0)
    np.testing.assert_allclose(hals.sweep_rows(F, target, gram, times), expected, atol=1e-13)


def test_random_rows_do_not_depend_on_the_blocks():
    whole = entrywise.uniform(range(10), 3, [7], "float64")
    np.testing.assert_array_equal(entrywise.uniform(range(4, 9), 3, [7], "float64"), whole[4:9])
