"""FlexiFaCT on the cluster, against the local engine."""

import sys

import numpy as np
import pytest
from observations import normal_factors, observe

import pipelines
from matrixops.errors import Failure
from pipelines import FlexiFaCT, FlexiFaCTSubepoch

pytestmark = pytest.mark.cluster


def entries(path, headings, seed):
    rng = np.random.default_rng(seed)
    cells = np.unique(rng.integers(1, 25, (400, len(headings))), axis=0)
    table = np.c_[cells, rng.integers(1, 6, len(cells))]
    np.savetxt(path, table, "%d", ",", header=",".join([*headings, "value"]), comments="")
    return path


@pytest.fixture
def coupled(tmp_path):
    return {
        "data": entries(tmp_path / "x.csv", ["user", "item", "month"], 0),
        "columns": "user,item,month,value",
        "coupled": entries(tmp_path / "y.csv", ["item", "genre"], 1),
        "rank": 3,
        "blocks": 2,
        "dtype": "float64",
    }


def test_a_whole_fit_with_columns_on_the_simplex(both, yarn, hdfs, tmp_path):
    ratings = entries(tmp_path / "x.csv", ["user", "item"], 0)
    options = {"rank": 3, "blocks": 1, "dtype": "float64", "validation": 0}
    both(FlexiFaCT, ratings, simplex="V:columns", iterations=1, **options)
    assert set(yarn.kinds()) >= {"Stratify", "Start", "Subepoch", "SimplexShift", "Simplex", "Gather"}
    assert pipelines.load(hdfs).factors["V"].sum(0) == pytest.approx([1, 1, 1])


@pytest.mark.long
def test_a_coupled_tensors_epoch_resumes_after_a_failed_subepoch(both, coupled, settings, yarn, tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\n! grep -q subepoch-1-3 order.json && exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    settings(maps=2, python_executable=python, attempts=1, properties="mapreduce.map.maxattempts=1")
    options = coupled | {"subepoch": 4, "simplex": "V:columns,W:rows"}
    with pytest.raises(Failure, match="Subepoch .* failed as application_"):
        both(FlexiFaCTSubepoch, **options)
    before = len(yarn.applications())
    assert yarn.kinds().count("Subepoch") == 3

    settings(python_executable=sys.executable)
    both(FlexiFaCTSubepoch, **options)
    assert yarn.kinds()[before:] == ["Subepoch", "Subepoch", "SimplexShift", "Simplex"]


@pytest.mark.long
def test_a_tensors_spectral_start(both, yarn, tmp_path):
    tensor = observe(normal_factors(7, 7, 7), 300).tns(tmp_path / "x.tns")
    both(FlexiFaCTSubepoch, tensor, rank=3, blocks=1, dtype="float64", init="spectral")
    assert set(yarn.kinds()) >= {"Pairs", "Subspaces", "Core"}
