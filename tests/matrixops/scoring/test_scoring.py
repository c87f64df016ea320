import numpy as np
import pytest

from matrixops.kernels.rows import Tile
from matrixops.scoring.cells import mean_row, score, with_offsets


@pytest.mark.parametrize("tile", [4, 100])
def test_scores_are_cells_of_the_tensor_or_their_means_over_unknown_modes(tile):
    random = np.random.default_rng(0)
    factors = [random.standard_normal((size, 18)) for size in (9, 7, 5)]
    offsets = [random.standard_normal((len(factor), 1)) for factor in factors]
    tensor = np.einsum("ir,jr,kr->ijk", *factors) + sum(np.ix_(*(each[:, 0] for each in offsets)))
    for mode in range(3):  # where an index of -1 finds it
        tensor = np.concatenate([tensor, tensor.mean(axis=mode, keepdims=True)], axis=mode)
    sides = [with_offsets(*pair, mode, 3) for mode, pair in enumerate(zip(factors, offsets, strict=True))]
    tiles = [[Tile(n, len(side), side[n : n + tile]) for n in range(0, len(side), tile)] for side in sides]
    cells = [random.integers(-1, len(factor), 500) for factor in factors]

    found = score(cells, tiles, list(map(mean_row, tiles)), batch=1000)

    np.testing.assert_allclose(found, tensor[tuple(cells)], atol=1e-12)
