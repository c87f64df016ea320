import numpy as np
import pytest
from scipy import sparse

from matrixops.kernels.rows import Tile
from matrixops.scoring import ranking


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("users", "items", "top", "tile"), [(1, 1, 1, 1), (7, 5, 5, 5), (1030, 333, 10, 333), (50, 700, 200, 90)]
)
def test_lists_equal_a_stable_sort_of_the_product(users, items, top, tile, dtype):
    random = np.random.default_rng(users)
    # Small integers make every score exact, and many of them equal.
    U, V = (random.integers(-3, 4, (size, 5)).astype(dtype) for size in (users, items))
    seen = random.random((users, items)) < random.random((users, 1))
    seen[users // 2] = users > 1
    pattern = sparse.csr_array(seen)
    tiles = [Tile(start, items, V[start : start + tile]) for start in range(0, items, tile)]

    best, scores = ranking.best_unseen(U, tiles, (pattern.indptr.astype(np.int64), pattern.indices), top)

    product = np.where(seen, -np.inf, U @ V.T)
    order = np.argsort(-product, axis=1, kind="stable")[:, :top]
    expected = np.take_along_axis(product, order, axis=1)
    np.testing.assert_array_equal(scores, expected)
    np.testing.assert_array_equal(best, np.where(expected > -np.inf, order, -1))
