"""What an epoch visits, and that threads, plans, failures and rollbacks change no bit."""

import logging
import math
import os
from collections import Counter

import numpy as np
import pytest
from observations import Cells, normal_factors, observe, same_bits
from watching import watching

from matrixops.errors import Failure, Refusal
from matrixops.sgd import blocking, kernels, subepoch
from matrixops.sgd.strata import rows_of
from pipelines import FlexiFaCT, FlexiFaCTSubepoch
from pipelines.fitting import loop


@pytest.fixture
def coupled(tmp_path):
    U, V, W, A = normal_factors(30, 20, 10, 8)
    X, Y = observe([U, V, W], 1500).tns(tmp_path / "X.tns"), observe([U, A], 150).tns(tmp_path / "Y.tns")
    return {"data": X, "coupled": Y, "rank": 3, "blocks": 2}


@pytest.mark.parametrize("seed", range(12))
def test_an_epoch_visits_every_entry_once(fit, tmp_path, monkeypatch, seed):
    """Values number the entries. Many cells are empty, and so are blocks where d exceeds a size."""
    random = np.random.default_rng(seed)
    order, side_order = 2 + seed % 3, 2 + seed % 2
    d, sizes = int(random.integers(1, 9 - order)), random.integers(2, 9, 6).tolist()
    shapes, parts = [sizes[:order], [sizes[0], *sizes[-side_order + 1 :]]], []
    for shape, first in zip(shapes, (1, 101), strict=True):
        parts.append(Cells(tuple(random.integers(n, size=60) for n in shape), first + np.arange(60.0), shape))
    read_patch, descend, cells, visited = subepoch.read_patch, kernels.descend, [], Counter()

    def reading(context, part, cell):
        cells.append((shapes[part.name == "Y"], cell))
        return read_patch(context, part, cell)

    def descending(indices, values, runs, *rest):
        rows = [rows_of(block, size, d) for size, block in zip(*cells[-1], strict=True)]
        for p in (p for run in runs for p in range(*run)):
            visited[values[p], *(own[i] for own, i in zip(rows, indices[p], strict=True))] += 1
        return descend(indices, values, runs, *rest)

    monkeypatch.setattr(subepoch, "read_patch", reading)
    monkeypatch.setattr(subepoch, "RUN", 4)
    monkeypatch.setattr(kernels, "descend", descending)
    X, Y = parts[0].tns(tmp_path / "X.tns"), parts[1].tns(tmp_path / "Y.tns")
    last = d ** (max(order, side_order) - 1)
    model = fit(FlexiFaCTSubepoch, X, coupled=Y, rank=3, blocks=d, subepoch=last, threads=1, plan="fused")
    assert visited == Counter(e for part in parts for e in zip(part.values, *part.indices, strict=True))
    assert list(model.factors) == ["U", "V", "W", "U4"][:order] + ["A", "B"][: side_order - 1]
    assert len(model.history) == 1


def test_a_subepoch_is_the_posters_update(fit, tmp_path):
    """No two entries share an index, so their order does not matter."""
    start = dict(zip("UVW", normal_factors(5, 5, 5), strict=True))
    (U, V, W), values = start.values(), np.arange(5.0)
    X = Cells((np.arange(5),) * 3, values, (5, 5, 5)).tns(tmp_path / "X.tns")
    model = fit(FlexiFaCTSubepoch, X, rank=3, init=start, step=0.01, blocks=2)
    push = 2 * 0.01 * (values - (U * V * W).sum(axis=1))[:, None]
    for name, expected in {"U": U + push * V * W, "V": V + push * U * W, "W": W + push * U * V}.items():
        np.testing.assert_allclose(model.factors[name], expected, atol=1e-6)


@pytest.mark.long
def test_indices_past_float32_stay_exact(fit):
    cells = Cells((np.array([0, 1]), np.array([2**24 + 1, 0])), np.array([1.0, 2.0]), (2, 2**24 + 2))
    V = fit(FlexiFaCTSubepoch, cells.sparse, rank=1, blocks=1, plan="fused").factors["V"]
    assert np.flatnonzero(V).tolist() == [0, 2**24 + 1]


def test_each_stratum_is_a_task_and_the_log_counts_them(fit, coupled, caplog):
    with watching("Subepoch") as started, caplog.at_level(logging.INFO, "factorflow"):
        fit(FlexiFaCTSubepoch, **coupled | {"blocks": 3}, epoch=2, subepoch=1)
    assert started == [*(f"subepoch-1-{number}" for number in range(1, 10)), "subepoch-2-1"]
    assert "Blocks in each mode: 3. Jobs in each epoch: 9." in caplog.text
    with pytest.raises(Refusal, match="--subepoch must be from 1 to 4, not 5"):
        fit(FlexiFaCTSubepoch, **coupled, subepoch=5)


@pytest.mark.parametrize("resources", [{"threads": 4}, {"plan": "stepwise"}, {"memory": "4KB"}], ids=str)
def test_threads_plans_and_spilling_change_no_bit(fit, coupled, resources):
    options = coupled | {"iterations": 3, "l1": 0.1, "simplex": "A:columns"}
    assert same_bits(fit(FlexiFaCT, **options, **resources), fit(FlexiFaCT, **options, threads=1))


def test_threads_change_no_bit_where_cells_have_many_runs(fit):
    X = observe(normal_factors(600, 500), 10 * blocking.RUN).sparse
    one, two = (fit(FlexiFaCT, X, rank=3, blocks=2, iterations=2, threads=threads) for threads in (1, 2))
    assert same_bits(one, two)


def test_more_iterations_continue_from_before_the_closing_epochs(fit, coupled, tmp_path):
    assert fit(FlexiFaCT, **coupled, iterations=2, out=tmp_path / "run").summary["closing_epochs"] == 1
    os.rename(coupled["coupled"], tmp_path / "moved.tns")
    continued = fit(FlexiFaCT, **coupled, out=tmp_path / "run")
    assert same_bits(continued, fit(FlexiFaCT, **coupled | {"coupled": tmp_path / "moved.tns"}))


@pytest.mark.parametrize("number", [0, 2, 4, 6, 7])
def test_after_a_failure_only_the_missing_subepochs_run(fit, coupled, tmp_path, number):
    """The second epoch is a closing one."""
    options = coupled | {"iterations": 1, "plan": "stepwise", "out": tmp_path / "run"}
    with watching("Subepoch", fail_at=number) as first, pytest.raises(Failure, match="ZeroDivisionError"):
        fit(FlexiFaCT, **options)
    with watching("Subepoch") as second:
        model = fit(FlexiFaCT, **options)
    assert first[:-1] + second == [f"subepoch-{e}-{s}" for e in (1, 2) for s in (1, 2, 3, 4)]
    assert same_bits(model, fit(FlexiFaCT, **coupled, iterations=1))


def test_a_damaged_block_of_a_closing_epoch_is_recomputed(fit, coupled, tmp_path):
    options = coupled | {"iterations": 1, "plan": "stepwise", "out": tmp_path / "run"}
    with watching("Subepoch", fail_at=7), pytest.raises(Failure):
        fit(FlexiFaCT, **options)
    next(options["out"].rglob("subepoch-2-3/U-00000.block")).write_bytes(b"damaged")
    assert same_bits(fit(FlexiFaCT, **options), fit(FlexiFaCT, **coupled, iterations=1))


def test_few_copies_of_the_factors_are_on_disk_at_any_time(fit, coupled, tmp_path):
    copies, out = [], tmp_path / "run"
    with watching("Subepoch", each=lambda: copies.append(len(list(out.rglob("U-00000.block"))))):
        fit(FlexiFaCT, **coupled | {"blocks": 4}, iterations=1, plan="stepwise", out=out)
    assert len(copies) == 32
    assert max(copies) <= 6


@pytest.mark.parametrize("plan", ["fused", "stepwise"])
def test_a_rollback_after_a_resume_goes_back_to_the_start_of_the_epoch(fit, tmp_path, caplog, plan):
    """Only the second stratum holds the entry that makes this step diverge."""
    cells = Cells((np.array([0, 1, 0]), np.array([0, 1, 1])), np.array([2.0, 2.0, 20.0]), (2, 2)).sparse
    start = {"U": np.array([[1.0, 0, 0], [1, 0, 0]]) * [[0.1], [1]], "V": np.array([[0.1, 0, 0], [6, 0, 0]])}
    options = {"rank": 3, "blocks": 2, "init": start, "plan": plan}
    fit(FlexiFaCTSubepoch, cells, **options, step=0.05, out=tmp_path / "run")
    assert "diverged" not in caplog.text
    resumed = fit(FlexiFaCTSubepoch, cells, **options, step=0.05, subepoch=2, out=tmp_path / "run")
    assert caplog.text.count("Epoch 1 diverged") == 1
    assert same_bits(resumed, fit(FlexiFaCTSubepoch, cells, **options, step=0.05 / 4, subepoch=2))


def test_a_fused_fit_resumes_within_an_epoch(fit, coupled, tmp_path, monkeypatch):
    descend, calls = kernels.descend, iter(range(10**6))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "CHECKPOINT_SECONDS", -1)
        patch.setattr(loop, "CHECKPOINT_SHARE", -math.inf)

        def interrupted(*arguments):
            if next(calls) == 31:
                raise KeyboardInterrupt
            return descend(*arguments)

        patch.setattr(kernels, "descend", interrupted)
        fit(FlexiFaCT, **coupled, threads=1, out=tmp_path / "run")
    assert max(os.listdir(tmp_path / "run/iterations")) == "000010"
    assert same_bits(fit(FlexiFaCT, **coupled, out=tmp_path / "run"), fit(FlexiFaCT, **coupled))


def test_blocks_follow_the_memory_budget_and_a_worker_holds_only_its_own(fit, monkeypatch):
    X, descend, held = observe(normal_factors(4000, 3000), 5000).sparse, kernels.descend, []
    assert fit(FlexiFaCT, X, rank=3, iterations=1).summary["blocks"] == 1

    def descending(*arguments):
        held.append(sum(factor.nbytes for factor in arguments[3]))
        return descend(*arguments)

    monkeypatch.setattr(kernels, "descend", descending)
    d = fit(FlexiFaCT, X, rank=3, iterations=1, memory="256KB").summary["blocks"]
    assert d > 1
    assert max(held) <= (7000 / d + 2) * 3 * 4
