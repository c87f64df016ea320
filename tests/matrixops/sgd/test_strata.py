from collections import Counter
from itertools import product

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from matrixops.sgd.strata import rows_of, subepochs, visits

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
data_sets = st.integers(2, 4).flatmap(lambda order: st.tuples(st.just(order), st.integers(0, order - 1)))


@quick
@given(st.integers(1, 300), st.integers(1, 40))
def test_each_index_is_in_one_block(size, d):
    blocks = [rows_of(block, size, d) for block in range(d)]
    assert sorted(np.concatenate(blocks)) == list(range(size))
    assert max(map(len, blocks)) - min(map(len, blocks)) <= 1


@quick
@given(st.lists(data_sets, min_size=1, max_size=4), st.integers(1, 5), st.randoms())
def test_an_epoch_has_each_cell_once_and_no_stratum_shares_a_block(parts, d, random):
    orders, shared = map(list, zip(*parts, strict=True))
    meets, seen = [shared[0], *(random.randrange(orders[0]) for _ in parts[1:])], Counter()
    for subepoch in range(subepochs(orders, d)):
        held = []
        for worker in visits(subepoch, orders, shared, d, meets):
            cells = [(part, cell) for part, cell in enumerate(worker) if cell]
            seen.update(cells)
            blocks = {
                ((0, meets[part]) if mode == shared[part] else (part, mode), block)
                for part, cell in cells
                for mode, block in enumerate(cell)
            }
            assert len(dict(blocks)) == len(blocks)
            held += blocks
        assert len(held) == len(set(held))
    every = [(part, cell) for part, order in enumerate(orders) for cell in product(range(d), repeat=order)]
    assert seen == Counter(every)


def test_a_coupled_matrix_is_spread_over_a_tensors_epoch():
    assert [s for s in range(subepochs([3, 2], 3)) if visits(s, [3, 2], [0, 0], 3, [0, 0])[0][1]] == [2, 5, 8]


def test_skewed_and_periodic_ids_give_balanced_blocks():
    ids = np.arange(20_000)
    for entries in (1 / (ids + 50), ids % 8 == 0):
        loads = np.array([entries[rows_of(block, len(ids), 8)].sum() for block in range(8)])
        assert loads.max() < 1.15 * loads.mean()
