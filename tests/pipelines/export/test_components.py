import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import normalized_mutual_info_score

from pipelines import NMF
from pipelines.results.export import factors, topic_lines

CUISINES = [{"basil", "pasta"}, {"miso", "nori"}, {"tortilla", "chipotle"}, {"ghee", "turmeric"}]
NEWS = [{"labour", "elect"}, {"team", "match"}, {"growth", "bank"}, {"mobil", "technolog"}, {"film", "oscar"}]


def each_is_in_one(groups, components):
    places = [[k for k, names in enumerate(components) if group <= set(names[:10])] for group in groups]
    return sorted(places) == [[k] for k in range(len(groups))]


@pytest.mark.parametrize(("model", "factor"), [("NMF", "G"), ("ConvexNMF", "F"), ("TriFactorization", "G")])
def test_the_example_falls_into_its_cuisines(example, model, factor):
    top = example(model)[1].summary["top"]
    assert list(top) == [factor]
    assert each_is_in_one(CUISINES, top[factor])


@pytest.mark.parametrize(("model", "names"), [("NMF", "FG"), ("ConvexNMF", "FG"), ("CP", "UVW")])
def test_the_heaviest_component_is_first(example, model, names):
    found = example(model)[1].factors
    weights = np.prod([np.linalg.norm(found[name], axis=0) for name in names], axis=0)
    assert (np.diff(weights) <= 0).all()


def test_a_term_that_is_frequent_everywhere_is_no_top_name(fit):
    topics = np.hstack([np.full((4, 1), 10), np.kron(np.eye(4), np.full(10, 3))])
    run = fit(NMF, np.random.default_rng(0).poisson(np.repeat(topics, 50, axis=0)), rank=4)
    assert (run.factors["G"].argmax(axis=0) == 0).all()
    found = sorted(sorted(map(int, names[:10])) for names in run.summary["top"]["G"])
    assert found == np.arange(1, 41).reshape(4, 10).tolist()


def test_top_names_follow_the_stated_score_across_chunks(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(factors, "CHUNK_VALUES", 64)
    run = fit(NMF, np.random.default_rng(0).random((300, 200)), rank=4, iterations=5, out=tmp_path / "run")
    table = pd.read_csv(tmp_path / "run/result/top.csv")
    assert len(table) == 2 * 4 * 20
    for (name, k), top in table.groupby(["factor", "component"]):
        unit = run.factors[name] / np.linalg.norm(run.factors[name], axis=0)
        share = unit[:, k] / np.maximum(unit.sum(axis=1), 1e-300)
        scores = unit[:, k] * share**3 * (share > 1 / 4)
        assert top["id"].tolist() == np.argsort(-scores)[:20].tolist()
        assert top["place"].tolist() == list(range(1, 21))
        np.testing.assert_allclose(top["score"], scores[top["id"]])
        np.testing.assert_allclose(top["value"], run.factors[name][top["id"], k])


def test_printed_names_cannot_steer_the_terminal():
    lines = topic_lines({"G": [["\x1b[2Jred", "two\nlines", "東京"], []]})
    assert lines == ["Top names in G:", r"  0  \x1b[2Jred, two\nlines, 東京", "  1  (nothing stands out)"]


def test_one_command_prints_the_five_topics_of_bbc(command, data):
    options = ["--row-names", data / "bbc/bbc.terms", "--transpose", "--weighting", "tfidf", "--rank", 5]
    lines = command("NMF", "--data", data / "bbc/bbc.mtx", *options, "--out", "run").stdout.splitlines()
    assert each_is_in_one(NEWS, [line[5:].split(", ") for line in lines[-5:]])


@pytest.mark.parametrize("rank", [5, 8])
def test_components_separate_the_cell_types_of_pbmc(fit, data, tmp_path, rank):
    folder = data / "10x-pbmc-facs"
    run = fit(
        NMF, folder / "filtered_feature_bc_matrix", rank=rank, weighting="lognorm", out=tmp_path / "run"
    )
    labels = pd.read_csv(tmp_path / "run/result/F_labels.csv")
    cells = labels.merge(pd.read_table(folder / "cell_labels.tsv"), left_on="id", right_on="barcode")
    assert len(cells) == 3774
    assert normalized_mutual_info_score(cells["subpop"], cells["cluster"]) > 0.75
    usual = pd.crosstab(cells["subpop"], cells["cluster"]).idxmax(axis=1)
    assert usual.is_unique
    for kind, marker in {"B cell": "CD79A", "NK cell": "GNLY", "CD14+": "LYZ"}.items():
        assert marker in run.summary["top"]["G"][usual[kind]][:10]
