from functools import reduce

import numpy as np
import pytest

from matrixops.ingest import rows
from matrixops.ingest.synthetic import KRONECKER_CELLS, KRONECKER_SHAPE, Recipe, generate
from matrixops.matrix import Layout


def entries(runner, recipe, memory=2**30):
    """The indices by mode, then the values."""
    matrix, found = generate(runner, recipe, Layout(memory, 4, "float64"), f"{recipe}-{memory}"), []
    for index, start in enumerate(matrix.cuts[0][:-1]):
        (first, *further), values = rows.unpack(runner.store.read(matrix.folder, "X", index))
        found.append([first + start, *further, values])
    return [np.concatenate(column) for column in zip(*found, strict=True)]


@pytest.mark.parametrize(("shape", "count"), [([2000, 900], 200_000), ([30, 20, 10], 5000), ([99, 2**30], 7)])
def test_uniform_cells_are_distinct_and_independent_of_the_blocks(runner, shape, count):
    *indices, values = found = entries(runner, Recipe(shape, count))
    assert len(values) == count and values.min() > 0 and values.max() <= 1
    assert (np.diff(np.ravel_multi_index(indices, shape)) > 0).all()
    small = 2**21 if max(shape) < 2**20 else 2**28  # less would be a flood of blocks
    assert all(map(np.array_equal, found, entries(runner, Recipe(shape, count), small)))
    assert not np.array_equal(indices[1], entries(runner, Recipe(shape, count, seed=1))[1])


def test_uniform_cells_spread_evenly(runner):
    for index, size in zip(entries(runner, Recipe([2000, 900], 200_000)), [2000, 900], strict=False):
        counts = np.bincount(index, minlength=size)
        assert counts.var() == pytest.approx(counts.mean() * (1 - 200_000 / 1_800_000), rel=0.15)


@pytest.mark.parametrize("modes", [2, 3])
def test_kronecker_positions_are_powers_of_the_pattern(runner, modes):
    pattern = np.zeros(KRONECKER_SHAPE[:modes], bool)
    pattern[tuple(KRONECKER_CELLS[:modes])] = True
    power = reduce(np.kron, [pattern] * 3)
    *indices, _ = entries(runner, Recipe(list(power.shape), 13**3, levels=3), 2**14)
    assert np.array_equal(indices, np.nonzero(power))


def test_planted_values_follow_the_factors_and_share_the_first(runner):
    main, side = Recipe([40, 30, 20], 9000, rank=3, noise=0.1), Recipe([40, 30], 600, rank=3, side=True)
    *indices, values = entries(runner, main)
    residual = values - np.einsum("ir,jr,kr->ijk", *map(main.factor, range(3)))[tuple(indices)]
    assert residual.std() == pytest.approx(0.1, rel=0.05)
    *indices, values = entries(runner, side)
    np.testing.assert_allclose(values, (main.factor(0) @ side.factor(1).T)[tuple(indices)])
    assert not np.array_equal(side.factor(1), main.factor(1))
