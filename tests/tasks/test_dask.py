"""The Dask engine, on a real cluster of worker processes."""

import os
import signal
import sys
from functools import reduce
from itertools import pairwise

import dask
import numpy as np
import pyarrow.csv
import pytest
from commands import RECIPES, started, until
from dask_cluster import cluster
from distributed import Client
from folders import flip
from observations import same_bits
from oracles import counts, distance

import pipelines
from matrixops.errors import Failure, Refusal
from matrixops.planning.evaluation import combine
from pipelines import CP, NMF, ConsensusNMF, ConvexNMF, FlexiFaCT, ImplicitALS, NMFIteration, TriFactorization
from pipelines.fitting import loop
from pipelines.fitting.rule_solver import RuleSolver
from tasks.engines.dask import roster
from tasks.engines.shuffle import Share, combined

RATINGS = RECIPES.with_name("ratings.csv")
SHORT = {"rank": 4, "iterations": 5, "tol": 0}
MONTHS = {"columns": "user,item,timestamp:month,rating", "memory": "64KB"}
GENRES = {"coupled": RECIPES.with_name("items.csv"), "coupled_columns": "item,genres:split,1.0"}
CASES = {
    "tall": (NMF, counts(3000, 60), {"memory": "256KB"}),
    "too wide to broadcast": (NMF, counts(1500, 1400, 0.01), {"memory": "256KB"}),
    "kl": (NMF, counts(1500, 1400, 0.01), {"memory": "256KB", "loss": "kl", "init": "random"}),
    "missing": (NMF, counts(900, 60), {"memory": "256KB", "absent": "missing"}),
    "consensus": (ConsensusNMF, counts(900, 60), {"memory": "1MB", "restarts": 3, "keep_columns": 40}),
    "convex": (ConvexNMF, counts(900, 60), {"memory": "256KB"}),
    "tri": (TriFactorization, counts(900, 60), {"memory": "256KB"}),
    "implicit": (ImplicitALS, counts(900, 700, 0.02), {"memory": "128KB", "dtype": "float64", "alpha": 3.0}),
    "cp": (CP, RATINGS, MONTHS),
    "flexifact": (FlexiFaCT, RATINGS, MONTHS | GENRES | {"blocks": 3, "biases": True, "iterations": 2}),
}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with cluster(3, tmp_path_factory.mktemp("workers")) as client:
        yield client


@pytest.fixture
def client(running):
    running.wait_for_workers(3)
    with dask.config.set({"scheduler-address": running.scheduler.address}):
        yield running


def only(count, monkeypatch):
    present = roster.Roster.present
    monkeypatch.setattr(roster.Roster, "present", lambda self: set(sorted(present(self))[:count]))


def assert_agree(model, expected):
    assert model.history == pytest.approx(expected.history, rel=1e-9)
    assert all(distance(model.factors[name], factor) < 1e-9 for name, factor in expected.factors.items())


@pytest.mark.parametrize("case", CASES)
def test_any_number_of_workers_gives_the_same_bits_and_the_local_result(client, fit, case, monkeypatch):
    task, data, options = CASES[case]
    three = fit(task, data, engine="dask", **SHORT | options)
    assert_agree(three, fit(task, data, **SHORT | options))
    assert sum(cost["shuffled"] for cost in three.summary["costs"].values()) > 0
    only(1 + len(case) % 2, monkeypatch)
    assert same_bits(fit(task, data, engine="dask", **SHORT | options), three)


def test_engines_and_plans_continue_each_others_runs(client, fit, tmp_path):
    _, X, options = CASES["tall"]
    steps = [
        ("dask", "fused"),
        ("local", "stepwise"),
        ("dask", "stepwise"),
        ("dask", "fused"),
        ("local", "fused"),
    ]
    for number, (engine, plan) in enumerate(steps, 1):
        model = fit(
            NMFIteration, X, tmp_path / "run", rank=4, iteration=number, engine=engine, plan=plan, **options
        )
    assert_agree(model, fit(NMFIteration, X, rank=4, iteration=5, plan="fused", **options))


def test_warm_starts_serving_and_select_rank_agree_with_the_local_engine(client, fit, tmp_path):
    _, X, options = CASES["tall"]
    fit(NMF, X, run := tmp_path / "run", **SHORT)
    assert_agree(*(fit(NMF, X, init=run, engine=engine, **SHORT | options) for engine in ("dask", "local")))
    data, found = next(tmp_path.glob("*.npz")), {}
    for engine in "dask", "local":
        pipelines.SelectRank(data=data, ranks="3,4", iterations=3, engine=engine, out=tmp_path / engine).run()
        found[engine] = [(tmp_path / engine / "result/report.html").read_text()]
        for task in pipelines.Predict, pipelines.Recommend, pipelines.Transform:
            (cells := tmp_path / "cells.csv").write_text("1,2\n3,4\n")
            given = {"data": cells, "header": "no"} if task is pipelines.Predict else {"data": data}
            task(
                model=run, engine=engine, out=(out := tmp_path / f"{engine}-{task.__name__}.csv"), **given
            ).run()
            found[engine].append(pyarrow.csv.read_csv(out))
    assert found["dask"] == found["local"]


@pytest.mark.parametrize("saves", [True, False], ids=["after a checkpoint", "before any"])
def test_a_lost_worker_costs_only_the_work_since_the_last_checkpoint(client, fit, monkeypatch, caplog, saves):
    task, X, options = CASES["too wide to broadcast"]
    expected, steps, step = fit(task, X, engine="dask", **SHORT | options), [], RuleSolver.step

    def killing(solver, runner, state, folder):
        steps.append(state.step)
        if len(steps) == 4:
            os.kill(min(client.run(os.getpid).values()), signal.SIGKILL)
        return step(solver, runner, state, folder)

    monkeypatch.setattr(RuleSolver, "step", killing)
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0 if saves else 1e9)
    monkeypatch.setattr(loop, "CHECKPOINT_SHARE", np.inf)
    assert same_bits(fit(task, X, engine="dask", **SHORT | options), expected)
    assert steps[:5] == [0, 1, 2, 3, 3 if saves else 0]
    assert "Going on from what was saved" in caplog.text


def test_a_worker_tells_of_a_damaged_block_which_is_then_repaired(client, fit, tmp_path):
    task, X, options = CASES["tall"]
    expected = fit(task, X, engine="dask", **SHORT | options)
    fit(task, X, run := tmp_path / "run", engine="dask", **SHORT | options | {"iterations": 2})
    flip(run / "blocks/data/blocks/X-00001.block")
    assert same_bits(fit(task, X, run, engine="dask", **SHORT | options), expected)


RULE = """
import pipelines
from matrixops.expressions import rowwise

def halve(rows):
    return rows / {}

class Halving(pipelines.Rule):
    factors = {{"F": "rows", "G": "columns"}}
    def update(self, X, F, G):
        return rowwise(halve, F, shape=F.shape), G
    def approximation(self, X, F, G):
        return F, G

class Halve(pipelines.Fit):
    model_class = Halving
"""


def traces(dask_worker):
    files = [name for _, _, names in os.walk(dask_worker.local_directory) for name in names]
    return list(dask_worker.state.actors), files, "mine" in sys.modules, sys.path


def test_a_users_functions_reach_the_workers_and_nothing_stays_there(client, command, tmp_path):
    before, env = client.run(traces), {"DASK_SCHEDULER_ADDRESS": client.scheduler.address, "PYTHONPATH": "."}
    words = [
        "Halve",
        "--data",
        RECIPES,
        "--rank",
        4,
        "--iterations",
        2,
        "--engine",
        "dask",
        "--memory",
        "8KB",
    ]
    (tmp_path / "mine.py").write_text(RULE.format("missing"))
    done = command(*words, "--out", "run", module="mine", env=env, succeeds=False)
    assert "NameError: name 'missing'" in done.stderr and "in halve" in done.stderr
    (tmp_path / "mine.py").write_text(RULE.format(2))
    command(*words, "--out", "run", module="mine", env=env)
    until(lambda: client.run(traces) == before, 20)


def test_a_killed_driver_leaves_nothing_on_the_workers(client, tmp_path, monkeypatch):
    before = client.run(traces)
    monkeypatch.setenv("DASK_SCHEDULER_ADDRESS", client.scheduler.address)
    words = ["--data", RECIPES, "--rank", 4, "--tol", 0, "--iterations", 10**6, "--memory", "8KB"]
    with started(tmp_path, "NMF", *words, "--engine", "dask", "--out", "run"):
        until(lambda: any(files for _, files, *_ in client.run(traces).values()))
    until(lambda: client.run(traces) == before, 20)


def test_a_fit_inside_a_users_client_takes_its_cluster_and_keys(fit, tmp_path):
    with cluster(1, tmp_path / "workers", security=True) as secured, Client(secured.cluster) as own:
        assert_agree(*(fit(NMF, RECIPES, engine=engine, **SHORT) for engine in ("dask", "local")))
        assert own.scheduler.address.startswith("tls://") and own.submit(abs, -1).result() == 1


def test_a_missing_or_unsuitable_cluster_is_named(client, fit, monkeypatch):
    with dask.config.set({"scheduler-address": None}), pytest.raises(Refusal, match="DASK_SCHEDULER_ADDRESS"):
        fit(NMF, RECIPES, engine="dask", rank=4)
    nowhere = {"scheduler-address": "tcp://127.0.0.1:1", "distributed.comm.timeouts.connect": "200ms"}
    with dask.config.set(nowhere), pytest.raises(Failure, match="No Dask scheduler answers"):
        fit(NMF, RECIPES, engine="dask", rank=4)
    monkeypatch.setattr(roster, "code_digest", lambda: "another")
    with pytest.raises(Refusal, match="has another factorflow"):
        fit(NMF, RECIPES, engine="dask", rank=4)


@pytest.mark.parametrize("seed", range(20))
def test_sums_have_the_same_bits_however_the_maps_are_spread(seed):
    random = np.random.default_rng(seed)
    dense = random.normal(size=(random.integers(1, 40), 6, 2)) * (random.random((1, 6, 1)) < 0.7)
    records = []
    for each in dense:
        each[random.random(6) < 0.5] = 0
        rows = np.flatnonzero(each.any(axis=1))
        records.append({"G": each} if random.random() < 0.3 else {"G": each[rows], "G rows": rows})

    def total(cuts):
        own = ([Share(n, 1, records[n]) for n in range(*bounds)] for bounds in pairwise(cuts))
        sent = [share for shares in own for share in combined(shares, combine)]
        assert len(sent) <= 2 * len(cuts) * np.log2(len(dense) + 1)
        return reduce(combine, (share.record for share in combined(sent, combine)), {"G": np.zeros((6, 2))})[
            "G"
        ]

    together = total([0, len(dense)])
    assert together == pytest.approx(dense.sum(axis=0))
    assert np.array_equal(total(sorted({0, len(dense), *random.integers(0, len(dense), 4)})), together)
