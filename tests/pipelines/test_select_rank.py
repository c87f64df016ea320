import itertools
import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse
from scipy.special import xlogy

import pipelines
from matrixops.algorithms.observed import is_withheld
from matrixops.errors import Refusal
from matrixops.scoring.holdout import is_held
from pipelines import SelectRank
from pipelines.commands.select_rank import suggestion

RECIPES = Path(__file__).parents[2] / "examples/recipes.csv"
RANKS = "2,3,4,5,8"


@pytest.fixture
def select(tmp_path):
    """Runs SelectRank on an array or a file, and gives its summary."""
    numbers = itertools.count()

    def run(data, ranks=RANKS, out=None, **options):
        name = tmp_path / f"select-{next(numbers)}"
        if sparse.issparse(array := data):
            sparse.save_npz(data := f"{name}.npz", array, compressed=False)
        elif isinstance(array, np.ndarray):
            np.save(data := f"{name}.npy", array)
        SelectRank(data=data, ranks=ranks, out=out or name, **options).run()
        return json.loads(((out or name) / "result/summary.json").read_text())

    return run


def errors(summary):
    return [score["held_out_error"] for score in summary["scores"]]


def counts(rank):
    random = np.random.default_rng(rank)
    return random.poisson(2 * random.gamma(0.3, 1, (300, rank)) @ random.gamma(0.3, 1, (rank, 200)))


@pytest.mark.parametrize("rank", [2, 3, 5])
def test_nmf_finds_the_planted_rank(select, rank):
    select = partial(select, stability=False)
    random = np.random.default_rng(rank)
    X = random.random((300, rank)) @ random.random((rank, 200))
    assert select(abs(X + random.normal(0, X.std() / 2, X.shape)))["suggested_rank"] == rank
    assert select(sparse.csr_array(counts(rank)))["suggested_rank"] == rank


@pytest.mark.parametrize("rank", [2, 3, 5])
def test_flexifact_finds_the_planted_rank(select, rank):
    random = np.random.default_rng(rank)
    X = random.normal(size=(300, rank)) @ random.normal(size=(rank, 200))
    observed = (X + random.normal(0, X.std() / 5, X.shape)) * (random.random(X.shape) < 0.3)
    assert select(sparse.coo_array(observed), task="FlexiFaCT")["suggested_rank"] == rank


def test_cp_finds_the_rank_of_amino(select, data):
    """Beside its three compounds it has a little scattered light, which further components pick up."""
    two, three, four = errors(select(data / "amino/amino.npy", "2,3,4", task="CP", stability=False))
    assert two > 0.3 and three < 0.026 and four > 0.02


@pytest.mark.parametrize("task", ["ConvexNMF", "TriFactorization"])
def test_the_example_has_four_clusters(select, task):
    assert select(RECIPES, "3,4,5", task=task)["suggested_rank"] == 4


@pytest.mark.parametrize(("task", "picks"), [("NMF", is_withheld), ("TriFactorization", is_held)])
def test_a_fit_never_sees_the_cells_that_score_it(select, tmp_path, task, picks):
    X = counts(3) + 1.0
    held = picks(np.indices(X.shape), 0)
    assert held.mean() == pytest.approx(0.1, abs=0.005)
    for form in (np.asarray, sparse.csr_array):
        runs = [tmp_path / f"{form.__name__}-{n}" for n in range(2)]
        honest, changed = (
            select(form(Y), "2,3", out, task=task) for Y, out in zip((X, X + 5 * held), runs, strict=True)
        )
        assert np.array_equal(*(pipelines.load(out / "ranks/3").factors["F"] for out in runs))
        assert errors(changed)[1] > errors(honest)[1]


@pytest.mark.parametrize("options", [{}, {"loss": "kl"}, {"absent": "missing"}, {"task": "CP"}], ids=str)
def test_the_score_is_the_fit_s_own_loss_on_the_held_out_cells(select, tmp_path, options):
    X = counts(3)
    found = select(sparse.csr_array(X), "2,3", tmp_path / "run", seed=7, memory="256KB", **options)["scores"][
        1
    ]
    F, G = pipelines.load(tmp_path / "run/ranks/3").factors.values()
    held = is_withheld(np.indices(X.shape), 7) & (X > 0 if "absent" in options else True)
    x, p, slack = X[held], (F @ G.T)[held], X.mean() / 1000
    if "loss" in options:
        ours, plain = ((xlogy(x, x / (q + slack)) - x + q).sum() for q in (p, X.mean()))
    else:
        ours, plain = np.linalg.norm(x - p), np.linalg.norm(x)
    assert found["held_out_error"] == pytest.approx(ours / plain, rel=1e-9)


@pytest.mark.parametrize(("loss", "weights"), [("frobenius", [20, 20, 5, 4, 3]), ("kl", [20, 20, 3, 1, 0.5])])
def test_light_components_beside_heavy_ones_are_found(select, loss, weights):
    random = np.random.default_rng(1)
    F, G = random.gamma(0.3, 1, (400, 5)) * weights, random.gamma(0.3, 1, (300, 5))
    summary = select(sparse.csr_array(random.poisson(F @ G.T)), "4,5,8", loss=loss)
    assert summary["suggested_rank"] == 5
    assert summary["scores"][1]["stability"] > summary["scores"][2]["stability"]


@pytest.mark.long
def test_pbmc_has_more_than_five_programs(select, data):
    source = data / "10x-pbmc-facs/filtered_feature_bc_matrix"
    summary = select(source, "5,10", weighting="lognorm", stability=False)
    assert summary["suggested_rank"] == 10 and errors(summary)[1] <= 0.556


def test_a_rule_that_cannot_skip_cells_is_corrected_for_their_zeros(select, tmp_path):
    X, options = counts(3), {"task": "ConvexNMF", "seed": 7, "memory": "256KB"}
    found = errors(select(sparse.csr_array(X), "2,3", tmp_path / "run", **options))[1]
    _, F, G = pipelines.load(tmp_path / "run/ranks/3").factors.values()
    held, squares = is_held(np.indices(X.shape), 7), (X - F @ G.T / 0.9) ** 2
    missed = squares[held & (X > 0)].sum() + 0.1 * squares[X == 0].sum()
    assert found == pytest.approx(np.sqrt(missed / (X[held] ** 2).sum()), rel=1e-9)


def test_a_larger_rank_must_be_clearly_better():
    assert suggestion({2: 0.5, 4: 0.3001, 8: 0.3}) == 4
    assert suggestion({2: 0.5, 4: 0.31, 8: 0.3}) == 8
    assert suggestion({2: 0.992, 4: 0.991, 8: 0.99}) == 8


def test_a_failed_comparison_resumes_and_takes_more_ranks(select, tmp_path, monkeypatch):
    (copy := tmp_path / "recipes.csv").write_bytes(RECIPES.read_bytes())
    out, fitted, finish = tmp_path / "run", [], pipelines.fitting.loop.Fitting.finish

    def failing_once(fitting, state):
        fitted.append(fitting.model.rank)
        if fitted == [2, 2, 3]:
            raise OSError("disk full")
        return finish(fitting, state)

    expected = errors(select(copy, "2,3,4", weighting="tfidf"))
    monkeypatch.setattr(pipelines.fitting.loop.Fitting, "finish", failing_once)
    with pytest.raises(OSError, match="disk full"):
        select(copy, "2,3", out, weighting="tfidf")
    copy.unlink()
    assert errors(select(copy, "4,3,2", out, weighting="tfidf")) == pytest.approx(expected, rel=1e-9)
    assert fitted == [2, 2, 3, 3, 3, 4, 4]
    with pytest.raises(Refusal, match="--weighting was tfidf"):
        select(copy, "2,3", out)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": "4"}, "two or more whole numbers"),
        ({"ranks": "2,x"}, "two or more whole numbers"),
        ({"ranks": "0,2"}, "--ranks must be from 1"),
        ({"task": "Ingest"}, "--task is NMF"),
        ({"biases": True}, "NMF has no --biases"),
        ({"init": str(RECIPES.parent)}, "only one rank"),
        ({"task": "FlexiFaCT", "validation": 0.0}, "--validation must be above 0"),
    ],
)
def test_refusals_leave_nothing_behind(select, tmp_path, options, message):
    with pytest.raises(Refusal, match=message):
        select(RECIPES, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("task", ["NMF", "FlexiFaCT"])
def test_too_few_entries_are_refused(select, task):
    with pytest.raises(Refusal, match="too few entries"):
        select(sparse.csr_array([[1.0, 0], [0, 2]]), "2,3", task=task)


def test_the_command_prints_and_plots_the_scores(command, tmp_path):
    printed = command("SelectRank", "--data", RECIPES, "--ranks", "2,3", "--out", "run").stdout
    assert "still falling at the largest rank" in printed and printed.endswith("Suggested rank: 3\n")
    assert 'aria-label="held-out error by rank"' in (tmp_path / "run/result/report.html").read_text("utf-8")
