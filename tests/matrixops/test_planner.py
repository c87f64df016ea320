import operator
import subprocess
import sys

import numpy as np
import pytest
from oracles import counts, distance

from matrixops.errors import Refusal
from matrixops.expressions import Axis, at_entries, data, maximum, sqrt, stored, transposed, uniform
from matrixops.ingest import Needs, Reading, ingest
from matrixops.loop import plan_loop
from matrixops.matrix import Layout, Matrix
from matrixops.phases import Limits
from matrixops.planner import plan
from matrixops.storage.stores import Stored
from pipelines.models.consensus import ConsensusNMFModel
from pipelines.models.convex import ConvexNMFModel
from pipelines.models.cp import CPModel
from pipelines.models.nmf import NMFModel
from pipelines.models.tri import TriFactorizationModel


def described(rows, columns, entries, minimum=1.0):
    cuts = tuple(tuple(range(0, size + 1, size // 4)) for size in (rows, columns))
    return data("X", Matrix("", (rows, columns), cuts, "float64", False, entries, 1.0, 1.0, minimum, 1.0, {}))


def iteration(model, X, limits):
    factors = {name: stored(name, shape, "float64") for name, shape in model.iterated(X).items()}
    kept = {name: stored(name, each.shape, each.dtype) for name, each in model.kept(X, factors).items()}
    return plan_loop(
        factors | kept,
        lambda _: operator.or_(*model.step(X, factors, kept)),
        lambda new: model.objective(X, *(new[name] for name in factors)),
        limits,
    )


def test_stepwise_nmf_is_the_papers_jobs():
    planned = iteration(
        NMFModel(rank=8, solver="mu"), described(4000, 400, 10**5), Limits(2**30, fused=False)
    )
    assert [(job.kind, job.label) for job in planned.plan.jobs][:10] == [
        ("MM2Product", "X G"),
        ("MM2Summation", "X G"),
        ("MM3", "G^T G"),
        ("MM1", "F (G^T G)"),
        ("Update", "F"),
        ("MM2Product", "X^T F"),
        ("MM2Summation", "X^T F"),
        ("MM3", "F^T F"),
        ("MM1", "G (F^T F)"),
        ("Update", "G"),
    ]
    assert not any("X" in job.inputs.values() for job in planned.plan.jobs[10:])  # the objective
    assert [job.kind for job in plan(planned.fixed, planned.limits).jobs] == ["Transpose"]
    assert str(planned.plan).splitlines()[2].split() == ["3", "MM3", "G^T", "G", "[4", "maps,", "1", "keys]"]


@pytest.mark.parametrize(
    ("model", "minimum", "memory", "most"),
    [
        (NMFModel(rank=8, solver="mu"), 1, 2**30, 1),
        (NMFModel(rank=8, l1=0.1, l2=0.1), 1, 2**30, 1),
        (NMFModel(rank=8, loss="kl", solver="mu"), 1, 2**30, 1),
        (NMFModel(rank=8, loss="kl"), 1, 2**30, 2),
        (ConsensusNMFModel(rank=8, restarts=5), 1, 2**30, 1),
        (NMFModel(rank=8, solver="mu"), 1, 2**16, 2),
        (ConvexNMFModel(rank=8, cluster="rows"), 1, 2**30, 2),
        (ConvexNMFModel(rank=8, cluster="columns"), 1, 2**30, 2),
        (ConvexNMFModel(rank=8, cluster="rows"), -1, 2**30, 2),
        (ConvexNMFModel(rank=8, cluster="columns"), -1, 2**30, 2),
        (TriFactorizationModel(rank=8), 1, 2**30, 2),
        (CPModel(rank=8), 1, 2**30, 1),
    ],
)
def test_cluster_jobs_in_a_fused_iteration(model, minimum, memory, most):
    jobs = iteration(model, described(4000, 400, 10**5, minimum), Limits(memory)).plan.jobs
    assert sum(not job.on_driver for job in jobs) == most


EXPRESSIONS = {
    "chain": lambda X, F, G, xp: X @ (X.T @ (F * 2 + 1)) @ (G.T @ G),
    "wide": lambda X, F, G, xp: ((F.T @ X) * G.T / ((F.T @ F) @ G.T)).T,
    "sampled": lambda X, F, G, xp: (X / (F @ G.T)).T @ F + (X.T * (G @ F.T)) @ F,
    "on entries": lambda X, F, G, xp: xp.maximum(-X, 0) @ G + xp.sqrt(abs(X) ** 3) @ G,
    "small": lambda X, F, G, xp: (F.T @ X @ G) / (F.T @ F) - np.eye(3),
    "sums": lambda X, F, G, xp: F / xp.sum(F, 0) * xp.sum(X, 1) * xp.sum(F, 1) - xp.sum(X * X, None),
    "last axis": lambda X, F, G, xp: F * xp.sum(F, -1) * xp.sum(G, -2) * xp.sum(X, -1),
    "comparisons": lambda X, F, G, xp: F + 0.1 * (xp.maximum(F, 0.5) == 0.5) - (F < 0.2) + (X > 2) @ G,
    "more comparisons": lambda X, F, G, xp: 2**F * (F >= 0.3) * (F <= 0.9) + (X != 0) @ G,
    "negative roots": lambda X, F, G, xp: F * xp.sqrt(-F / (-1 - F)),
    "column sums": lambda X, F, G, xp: G * xp.sum(X, 0).T * xp.sum(G, None),
}


class Lazy:
    maximum, sqrt = maximum, sqrt

    def sum(matrix, axis):
        return matrix.sum(axis)


class Eager:
    maximum, sqrt = np.maximum, np.sqrt

    def sum(matrix, axis):
        return matrix.sum(axis, keepdims=True)


@pytest.mark.parametrize("name", EXPRESSIONS)
@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("limits", [Limits(2**30), Limits(2**13), Limits(2**13, fused=False)], ids=str)
def test_planned_result_matches_numpy(runner, name, dense, limits):
    A = counts().toarray() * np.where(np.arange(70) % 3, 1, -1)
    source = A if dense else counts().multiply(np.sign(A)).tocsr()
    matrix = ingest(runner, source, Reading(), Needs(), Layout(limits.memory, 3, "float64"), "data")
    X = data("X", matrix)
    starts = {key: uniform((X.shape[mode], 3), "float64", mode) for mode, key in enumerate("FG")}
    inputs = plan(starts, limits).run(runner, "start", {})
    inputs["X"] = Stored(matrix.folder, "X", len(matrix.cuts[0]) - 1)
    factors = [stored(key, start.shape, "float64") for key, start in starts.items()]

    planned = plan({"Y": EXPRESSIONS[name](X, *factors, Lazy)}, limits, steps=["Y"])
    found = planned.run(runner, "step", inputs)["Y"].array(runner.store)
    expected = EXPRESSIONS[name](A, *(inputs[key].array(runner.store) for key in "FG"), Eager)
    assert distance(found, expected) < 1e-12


@pytest.mark.parametrize(
    "write",
    [
        lambda X, F, G: (F @ G.T) @ G,
        lambda X, F, G: X - F @ G.T,
        lambda X, F, G: F @ G.T * 2,
        lambda X, F, G: X + 1,
        lambda X, F, G: X == 0,
        lambda X, F, G: F.sum() < X,
        lambda X, F, G: (F @ G.T).sum(),
    ],
)
def test_a_dense_product_is_refused_with_its_size(write):
    X = described(2_000_000, 500_000, 10**7)
    F, G = (stored(name, (X.shape[mode], 8), "float64") for mode, name in enumerate("FG"))
    with pytest.raises(Refusal, match=r"dense 2,000,000 x 500,000 matrix \(7.276 TB\).*G.T @ G"):
        write(X, F, G)


def test_shapes_are_checked():
    F, G = stored("F", (Axis((0, 9)), 2), "float64"), stored("G", (Axis((0, 7)), 2), "float64")
    with pytest.raises(Refusal, match=r"multiply F\^T \(2 x 9\) by G \(7 x 2\)"):
        F.T @ G
    with pytest.raises(Refusal, match="entry by entry"):
        F * G


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda X, F: F.sum(2), "over axis 2"),
        (lambda X, F: F.sum((0, 1)), "over axis"),
        (lambda X, F: max(F, 0), "cannot branch"),
        (lambda X, F: F if F.sum() else -F, "cannot branch"),
        (lambda X, F: np.dot(F, F), "rowwise"),
        (lambda X, F: np.where(F > 0, F, 1), "rowwise"),
        (lambda X, F: F * np.ones((1, 2, 2)), "number or a matrix"),
        (lambda X, F: X + transposed(X), "different cells"),
        (lambda X, F: transposed(F), "Only data"),
        (lambda X, F: at_entries(X, F, F.sum(1)), "Cannot multiply"),
        (lambda X, F: at_entries(X, F, F.T @ F), "factors for its rows and columns"),
    ],
)
def test_what_would_differ_from_numpy_is_refused(write, cause):
    X = described(400, 400, 1000)
    with pytest.raises(Refusal, match=cause):
        write(X, stored("F", (X.shape[0], 2), "float64"))


def test_a_transpose_comes_before_the_scatter_that_reads_it():
    X = described(1000, 2**20, 10**5)
    G = uniform((X.shape[1], 35), "float64", 0)
    assert [job.kind for job in plan({"Z": X @ G}, Limits(2**31)).jobs] == ["Transpose", "Pass"]


def test_job_folders_are_the_same_in_another_process():
    code = (
        "from matrixops.expressions import *; from matrixops.planner import *\n"
        "F = stored('F', (Axis((0, 4, 9)), 2), 'float64')\n"
        "print([job.folder for job in plan({'F': F @ (F.T @ F)}, Limits(2**20)).jobs])"
    )
    first, second = (subprocess.check_output([sys.executable, "-c", code]) for _ in range(2))
    assert first == second and b"Pass-F-" in first
