"""A model declares its options once, and every interface gets them."""

import inspect
import json
from dataclasses import dataclass

import luigi
import numpy as np
import pyarrow.csv
import pytest
from observations import observe
from oracles import counts, distance
from scipy import sparse
from sklearn.base import clone

import pipelines
from matrixops.errors import Refusal
from matrixops.expressions import at_entries
from matrixops.ingest import Needs
from pipelines import estimators
from pipelines.estimators.matrices import MatrixEstimator
from pipelines.models.nmf import NMFModel
from pipelines.models.options import option, options_of


class Damped(pipelines.Rule):
    """Not decorated."""

    power: float = 1.0

    factors: dict = {"F": "rows", "G": "columns"}
    memberships = ("F",)

    def update(self, X, F, G):
        return F * (X @ G / (F @ (G.T @ G))) ** self.power, G

    def approximation(self, X, F, G):
        return F, G


@dataclass(frozen=True, kw_only=True)
class Limited(Damped):
    most: int = option(3, "a number with 100% of a limit", low=1, high=5)


class DampedByHand(pipelines.Fit):
    model_class = Damped
    power = luigi.FloatParameter(1.0)


class LimitedFit(pipelines.Fit):
    model_class = Limited


class LimitedEstimator(MatrixEstimator):
    model_class = Limited


@pytest.mark.parametrize("task", [DampedByHand, LimitedFit])
def test_an_option_reaches_a_rule_that_is_not_decorated(fit, task, tmp_path):
    still, moved = (fit(task, counts(), rank=3, iterations=3, tol=0, power=power) for power in (0.0, 1.0))
    assert still.history[0] == still.history[2] > moved.history[0] > moved.history[2]
    fit(task, counts(), tmp_path / "run", rank=3, iterations=1)
    with pytest.raises(Refusal, match="--power was 1.0, not 0.5"):
        fit(task, counts(), tmp_path / "run", rank=3, power=0.5)


def test_an_option_without_a_type_is_refused(fit):
    class Untyped(Damped):
        shift = 0.0

    class UntypedFit(pipelines.Fit):
        model_class = Untyped
        shift = luigi.FloatParameter(0.0)

    with pytest.raises(Refusal, match="`shift: float = 0.0`"):
        fit(UntypedFit, counts(), rank=3, shift=1.0)


def test_one_declaration_gives_the_task_the_estimator_and_select_rank_an_option(tmp_path):
    assert LimitedFit.most.description == "a number with 100%% of a limit; default 3"
    assert inspect.signature(LimitedEstimator).parameters["most"].default == 3
    assert "most\n    a number" in LimitedEstimator.__doc__
    with pytest.raises(Refusal, match="^most must be from 1 to 5, not 6"):
        clone(LimitedEstimator(3, most=6)).fit(counts())
    sparse.save_npz(tmp_path / "X.npz", counts())
    options = {"task": "LimitedFit", "ranks": "2,3", "iterations": 2, "most": 4}
    pipelines.SelectRank(data=tmp_path / "X.npz", out=tmp_path / "run", **options).run()
    assert pipelines.load(tmp_path / "run/ranks/3").summary["settings"]["most"] == 4


def test_the_nmf_estimator_has_every_option_of_its_model():
    assert options_of(NMFModel).keys() - estimators.NMF().get_params().keys() == {"rank", "seed"}
    assert estimators.NMF(3, sweeps=1).fit(counts()).summary_["settings"]["sweeps"] == 1
    with pytest.raises(TypeError, match="sweep"):
        estimators.NMF(sweep=1)


class Masked(pipelines.Rule):
    factors = {"F": "rows", "G": "columns"}
    needs = Needs(nonnegative=True, absent="missing")

    def update(self, X, F, G):
        F = F * (X @ G) / (at_entries(X, F, G) @ G)
        return F, G * (X.T @ F) / (at_entries(X, F, G).T @ F)

    def approximation(self, X, F, G):
        return F, G


class MaskedNMF(pipelines.Fit):
    model_class = Masked


def test_a_rule_with_missing_cells_is_fitted_served_and_scored_on_its_entries(fit, tmp_path):
    random = np.random.default_rng(0)
    cells = observe([random.random((size, 3)) ** 3 + 0.1 for size in (120, 100)], 4000, noise=0.001)
    model = fit(MaskedNMF, data := cells.tns(tmp_path / "X.tns"), tmp_path / "run", rank=3, iterations=600)
    (rows, columns), F, G = cells.indices, model.factors["F"], model.factors["G"]
    error = np.linalg.norm((F[rows] * G[columns]).sum(axis=1) - cells.values) / np.linalg.norm(cells.values)
    assert model.summary["relative_error"] == pytest.approx(error) and error < 0.03

    pipelines.Transform(model=tmp_path / "run", data=data, out=tmp_path / "F.csv").run()
    assert distance(np.column_stack(pyarrow.csv.read_csv(tmp_path / "F.csv").columns[1:]), F) < 0.02

    options = {"task": "MaskedNMF", "ranks": "2,3", "iterations": 600}
    pipelines.SelectRank(data=data, out=tmp_path / "ranks", **options).run()
    two, three = json.loads((tmp_path / "ranks/result/summary.json").read_text())["scores"]
    assert three["held_out_error"] < 0.04 < two["held_out_error"]
