"""Every model and serving task on tall, wide, square and thin data, with factors broadcast or in blocks."""

import numpy as np
import pandas as pd
import pytest
from oracles import counts, distance
from paths import PATHS, paths_of
from scipy import sparse
from scipy.optimize import nnls

from pipelines import CP, NMF, ConvexNMF, FlexiFaCT, Predict, Recommend, Transform, TriFactorization
from tasks.engines.local import LocalEngine

MODELS = {
    "hals": (NMF, {}),
    "mu from random": (NMF, {"solver": "mu", "init": "random"}),
    "kl": (NMF, {"loss": "kl"}),
    "convex": (ConvexNMF, {}),
    "convex by columns": (ConvexNMF, {"cluster": "columns"}),
    "tri": (TriFactorization, {}),
    "cp": (CP, {}),
}
# At rank 3 and 16KB, a side of up to 85 is broadcast. The start is wider, and broadcasts a side of up to 19.
SHAPES = [(200, 12), (12, 200), (100, 100), (1, 120), (120, 1)]
TIGHT = "16KB"


@pytest.fixture
def taken(monkeypatch):
    """The paths of the jobs that have run."""
    paths, run = set(), LocalEngine.run

    def watched(engine, job, *rest):
        paths.update(paths_of([job]))
        return run(engine, job, *rest)

    monkeypatch.setattr(LocalEngine, "run", watched)
    return paths


def sides(name, factors):
    """L and R with X about L R^T."""
    if "S" in factors:
        return factors["F"] @ factors["S"], factors["G"]
    return [factors[key] for key in ("UV" if "U" in factors else "GF" if name == "convex" else "FG")]


def table_of(task, out, **options):
    task(out=out, memory=TIGHT, **options).run()
    return pd.read_parquet(out)


def check_scores(run, X, scores, slack=1e-9):
    rows, columns = np.divmod(np.arange(0, scores.size, 7), scores.shape[1])
    pd.DataFrame({"row": rows, "column": columns}).to_csv(cells := f"{run}-cells.csv", index=False)
    predicted = table_of(Predict, f"{run}-predicted.parquet", model=run, data=cells)
    np.testing.assert_allclose(predicted.prediction, scores[rows, columns], atol=slack)

    best = -np.sort(-np.where(X.toarray() > 0, -np.inf, scores), axis=1)[:, :2]
    lists = table_of(Recommend, f"{run}-lists.parquet", model=run, top=2)
    np.testing.assert_allclose(lists.score, best[best > -np.inf], atol=slack)


@pytest.mark.parametrize("name", MODELS)
def test_a_tight_budget_changes_no_result(fit, tmp_path, taken, name):
    task, options = MODELS[name]
    for number, shape in enumerate(SHAPES):
        X = counts(*shape, density=0.5 if min(shape) < 50 else 0.02, seed=number)
        settings = options | {"rank": 3, "iterations": 2, "tol": 0}
        L, R = sides(name, fit(task, X, **settings).factors)
        for plan in "stepwise", "fused":
            fitted = fit(
                task, X, out=(run := tmp_path / f"{number}{plan}"), memory=TIGHT, plan=plan, **settings
            )
            scores = np.inner(*sides(name, fitted.factors))
            assert distance(scores, L @ R.T) < 1e-8, (shape, plan)
            assert fitted.summary["relative_error"] == pytest.approx(distance(scores, X.toarray()), abs=1e-7)
        check_scores(run, X, scores)
    assert taken == PATHS


@pytest.mark.parametrize("name", ["mu from random", "convex", "tri", "cp"])
def test_new_rows_under_a_tight_budget(fit, tmp_path, taken, name):
    task, options = MODELS[name]
    for number, shape in enumerate(SHAPES[:3]):
        X = counts(*shape, density=0.1, seed=number)
        factors = fit(task, X, out=(run := tmp_path / str(number)), rank=3, iterations=2, **options).factors
        basis = factors["G"] @ factors["S"].T if name == "tri" else sides(name, factors)[1]
        sparse.save_npz(new := f"{run}-new.npz", X)
        table = table_of(Transform, f"{run}-new.parquet", model=run, data=new)
        solver = np.linalg.lstsq if name == "cp" else nnls
        expected = np.array([solver(basis, x)[0] for x in X.toarray()])
        assert distance(table.filter(regex="component_").to_numpy(), expected) < 1e-6, shape
    assert taken >= {"broadcast", "streamed", "transposed"}


@pytest.mark.parametrize("shape", SHAPES[:3])
def test_flexifact_is_served_under_a_tight_budget(fit, tmp_path, shape):
    X = counts(*shape, density=0.1)
    factors = fit(FlexiFaCT, X, out=tmp_path / "run", rank=3, iterations=2, memory=TIGHT).factors
    check_scores(tmp_path / "run", X, factors["U"] @ factors["V"].T, slack=1e-4)


@pytest.mark.parametrize("nonnegative", [False, True])
def test_tensors_whose_long_mode_is_any_of_them(fit, taken, nonnegative):
    for shape in (120, 6, 5), (6, 120, 5), (6, 5, 120), (1, 100, 90), (4, 100, 3, 3):
        random = np.random.default_rng(0)
        X = random.integers(1, 9, shape) * (random.random(shape) < 0.2)
        settings = {"rank": 3, "iterations": 2, "tol": 0, "nonnegative": nonnegative}
        roomy, tight = fit(CP, X, **settings), fit(CP, X, memory=TIGHT, **settings)
        for name, factor in roomy.factors.items():
            assert distance(tight.factors[name], factor) < 1e-8, shape
    assert taken >= {"broadcast", "streamed", "sum held", "sum in parts"}
