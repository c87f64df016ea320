"""Every model on the cluster, against the local engine."""

from itertools import pairwise

import numpy as np
import pytest
import scipy.sparse
from projective import ProjectiveNMF

from matrixops.matrix import Matrix
from matrixops.runs.folder import DATA
from matrixops.storage.hdfs import connect
from matrixops.store import FileStore
from pipelines import (
    CP,
    NMF,
    ConvexNMF,
    ConvexNMFIteration,
    NMFIteration,
    TriFactorization,
    TriFactorizationIteration,
)

pytestmark = pytest.mark.cluster
long = pytest.mark.long


@pytest.fixture
def by_command(command, hdfs, assert_agree):
    def run(*line):
        for out in (hdfs, "local"):
            command(*line, "--out", out)
        assert_agree()

    return run


def test_the_papers_jobs_with_two_workers(by_command, yarn, matrix):
    by_command("NMFIteration", "--data", matrix, "--rank", 3, "--workers", 2)
    assert set(yarn.kinds()) >= {"MM1", "MM2Product", "MM2Summation", "MM3", "Update"}
    assert any(
        second["startedTime"] < first["finishedTime"] for first, second in pairwise(yarn.applications())
    )


@long
def test_two_of_the_papers_iterations_on_real_text(by_command, data):
    by_command("NMFIteration", "--data", data / "bbc/bbc.mtx", "--rank", 5, "--iteration", 2)


def test_a_fused_iteration_is_one_job_with_several_maps_and_reducers(both, settings, yarn, hdfs):
    settings(maps=2, reducers=2)
    both(NMFIteration, scipy.sparse.random_array((400, 9000), density=0.03, rng=0), rank=8, plan="fused")
    assert yarn.kinds() == ["Pass"]
    assert all(len(cuts) > 2 for cuts in Matrix.open(FileStore(hdfs), f"{DATA}/matrix").cuts)


@pytest.fixture
def second_iteration(both, fit, hdfs, yarn):
    """Its Hadoop jobs. The local engine does the first, with the work that a run does only once."""

    def run(task, data, **options):
        fit(task, data, hdfs, plan="fused", engine="local", **options)
        both(task, data, plan="fused", iteration=2, **options)
        return yarn.kinds()

    return run


def test_a_factor_too_large_to_broadcast(second_iteration):
    X = scipy.sparse.random_array((500, 20000), density=0.002, rng=0)
    assert second_iteration(NMFIteration, X, rank=8, memory="4MB") == ["Pass"] * 2


def test_convex_nmf_takes_two_jobs_and_one_for_the_last_objective(second_iteration, matrix):
    assert second_iteration(ConvexNMFIteration, matrix, rank=3) == ["Pass"] * 3


def test_tri_factorization_takes_two_jobs(second_iteration, matrix):
    assert second_iteration(TriFactorizationIteration, matrix, rank=3) == ["Pass"] * 2


@long
@pytest.mark.parametrize("task", ["ConvexNMFIteration", "TriFactorizationIteration"])
def test_the_stepwise_plan(by_command, matrix, task):
    by_command(task, "--data", matrix, "--rank", 3, "--workers", 2)


@pytest.mark.parametrize("options", [{}, pytest.param({"loss": "kl"}, marks=long)], ids=["hals", "kl"])
def test_a_whole_fit_and_its_result_folder(both, matrix, options, hdfs, tmp_path):
    both(NMF, matrix, rank=3, init="random", iterations=1, **options)
    files, local = connect(hdfs), tmp_path / "local/result"
    assert files.names(f"{hdfs}/result") == sorted(path.name for path in local.iterdir())
    for table in local.glob("*.csv"):
        assert bytes(files.read(f"{hdfs}/result/{table.name}")) == table.read_bytes()


@long
@pytest.mark.parametrize("task", [NMF, ConvexNMF, TriFactorization])
def test_the_default_start(both, matrix, task):
    both(task, matrix, rank=3, iterations=1)


def test_cp(both, tmp_path):
    rng = np.random.default_rng(0)
    np.savetxt(tmp_path / "x.tns", np.c_[rng.integers(1, 13, (500, 3)), rng.integers(1, 9, 500)], "%d")
    both(CP, tmp_path / "x.tns", rank=3, init="random", iterations=1)


@long
def test_a_users_own_rule(both, matrix, yarn):
    both(ProjectiveNMF, matrix, rank=3, iterations=1)
    assert yarn.applications()


def test_the_local_engine_in_an_hdfs_folder_and_as_a_start(fit, assert_agree, hdfs, yarn, matrix, tmp_path):
    for name, out in (("hdfs", hdfs), ("local", tmp_path / "local")):
        fit(NMF, matrix, out, rank=3, init="random", iterations=3, engine="local")
        fit(NMFIteration, matrix, tmp_path / f"from-{name}", init=out, rank=3)
    assert_agree()
    assert_agree(tmp_path / "from-hdfs", tmp_path / "from-local")
    assert not yarn.applications()
