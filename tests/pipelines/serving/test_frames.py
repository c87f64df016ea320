"""Results in pandas, AnnData and scikit-learn's pipelines."""

from types import SimpleNamespace

import h5py
import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline

import pipelines
from matrixops.errors import Refusal
from pipelines import estimators

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


CELLS, GENES = [f"C{n}-1" for n in range(12)], [*"ABCDE", "MT-1"]


def annotated(cells, genes, **obs):
    """The parts of an AnnData that annotate() uses."""
    return SimpleNamespace(obs=pd.DataFrame(obs, cells), var=pd.DataFrame(index=genes), obsm={}, varm={})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, rates = (
        tmp_path_factory.mktemp("samples"),
        np.where(np.arange(12)[:, None] % 2 == np.arange(6) % 2, 30, 1),
    )
    for seed, name in enumerate(("well", "ill")):
        with h5py.File(folder / f"{name}.h5ad", "w") as file:
            file["X"], file["obs/_index"], file["var/_index"] = (
                np.random.default_rng(seed).poisson(rates),
                CELLS,
                GENES,
            )
            file["var/gene_ids"] = [f"E{n}" for n in range(6)]
            file["obs"].attrs["_index"] = file["var"].attrs["_index"] = "_index"
    options = {"drop_columns": "^MT-", "drop_rows": "^ill:C0", "rank": 2}
    pipelines.NMF(data=f"{folder}/*.h5ad", out=str(folder / "run"), **options).run()
    return pipelines.load(folder / "run")


def test_a_frame_has_ids_names_and_samples(model):
    genes, cells = model.frame("G"), model.frame("F")
    assert genes["name"].to_dict() == {f"E{n}": name for n, name in enumerate("ABCDE")}
    assert np.array_equal(genes[["component_0", "component_1"]], model.factors["G"])
    assert cells["sample"].value_counts().to_dict() == {"well": 12, "ill": 11}
    assert cells.loc["well:C3-1", "sample"] == "well"
    with pytest.raises(Refusal, match="factors F, G"):
        model.frame("H")


def test_cells_and_genes_are_annotated_by_id(model):
    samples = ["well"] * 12 + ["ill"] * 12
    both = annotated(
        [f"{cell}-{name}" for cell, name in zip(CELLS * 2, samples, strict=True)], GENES[::-1], sample=samples
    )
    with pytest.warns(UserWarning, match="1 of 24 cells were not in the fit"):
        model.annotate(both)
    cells = model.frame("F").filter(like="component")
    assert np.array_equal(both.obsm["X_nmf"][3], cells.loc["well:C3-1"])
    assert both.obs.loc["C3-1-ill", "nmf_cluster"] == str(cells.loc["ill:C3-1"].argmax())
    assert np.isnan(both.obsm["X_nmf"][12]).all() and both.obs["nmf_cluster"].isna().sum() == 1
    assert np.array_equal(both.varm["nmf"], [[0, 0], *model.factors["G"][::-1]])
    assert both.var["nmf_fitted"].tolist() == [False] + [True] * 5


def test_one_sample_is_annotated_by_its_name(model):
    one = annotated(CELLS, GENES)
    with pytest.raises(Refusal, match="samples ill, well"):
        model.annotate(one)
    model.annotate(one, "programs", sample="well")
    assert np.array_equal(one.obsm["X_programs"], model.factors["F"][11:])
    one.var = pd.DataFrame(index=list("uvwxyz"))
    with pytest.raises(Refusal, match="None of these genes"):
        model.annotate(one, sample="well")


@pytest.mark.parametrize("kind", [estimators.NMF, estimators.ConvexNMF, estimators.TriFactorization])
def test_a_pipeline_knows_its_words_and_predicts_clusters(kind):
    texts = ["oven bread", "bread flour oven", "flour bread", "goal match", "match team goal", "team goal"]
    pipeline = make_pipeline(TfidfVectorizer(), kind(2))
    labels = pipeline.fit_predict(texts, **{f"{kind.__name__.lower()}__feature_names": pipeline[0]})
    assert labels[0] != labels[3]
    assert pipeline.predict(["team", "flour", "unheard"]).tolist() == [labels[3], labels[0], -1]
    words = [pipeline[1].frame(name).index.tolist() for name in pipeline[1].factors_]
    assert ["bread", "flour", "goal", "match", "oven", "team"] in words


def test_integer_labels_are_not_matched_by_position():
    table = pd.DataFrame(np.arange(1.0, 7).reshape(2, 3), columns=[10, 20, 30])
    fitted = estimators.NMF(1).fit(table)
    assert np.array_equal(fitted.transform(table), fitted.transform(table.to_numpy()))
    with pytest.raises(Refusal, match="another order"):
        fitted.transform(table[[30, 10, 20]])
