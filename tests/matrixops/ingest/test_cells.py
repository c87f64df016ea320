"""Single-cell counts: their files, the filters, the choice of columns and the weightings."""

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

import pipelines
from matrixops.errors import Refusal
from matrixops.ingest import ids, whole_of
from matrixops.matrix import Matrix

GENES = [("E1", "A", "Gene Expression"), ("T1", "CD3", "Antibody Capture"), ("E2", "B", "Gene Expression")]
SMALL = np.array([[1, 900, 0], [2, 800, 5]])  # cells by features


def counts(cells=300, genes=200, seed=0):
    """Three kinds of cell at many depths, which differ in the first 30 genes."""
    rng = np.random.default_rng(seed)
    rates = np.tile(rng.lognormal(0, 1, genes), (3, 1))
    rates[np.arange(30) % 3, np.arange(30)] += 20
    X = rng.poisson(rates[np.arange(cells) % 3] * rng.uniform(0.1, 1, (cells, 1)))
    X[:, -1] = 0
    return X


def tenx_folder(path, X, genes=GENES):
    path.mkdir(parents=True)
    scipy.io.mmwrite(path / "matrix.mtx", sp.coo_array(X.T))
    (path / "features.tsv").write_text("".join("\t".join(gene) + "\n" for gene in genes))
    (path / "barcodes.tsv").write_text("".join(f"C{n}-1\n" for n in range(len(X))))
    return str(path)


def tenx_file(path, X, genes=GENES, version=3):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        group, matrix = file.create_group("matrix" if version == 3 else "GRCh38"), sp.csc_array(X.T)
        group["data"], group["indices"], group["shape"] = matrix.data, matrix.indices, matrix.shape
        group["indptr"] = matrix.indptr.astype(np.uint32)
        group["barcodes"] = np.array([f"C{n}-1" for n in range(len(X))], "S")
        names = (
            ["features/id", "features/name", "features/feature_type"]
            if version == 3
            else ["genes", "gene_names"]
        )
        for name, column in zip(names, np.array(genes, "S").T, strict=False):
            group[name] = column
    return str(path)


@pytest.mark.parametrize("save", [tenx_folder, tenx_file])
def test_only_genes_are_read_unless_more_is_asked_for(load, tmp_path, save, caplog):
    path = save(tmp_path / "sample.h5", SMALL)
    with caplog.at_level("INFO", "factorflow"):
        loaded = load(path)
    assert "1 Antibody Capture" in caplog.text
    assert loaded.array().tolist() == [[1, 0], [2, 5]]
    assert (loaded.ids(0), loaded.ids(1), loaded.names(1)) == (["C0-1", "C1-1"], ["E1", "E2"], ["A", "B"])
    assert load(path, variable="Antibody Capture").array().tolist() == [[900], [800]]
    assert np.array_equal(load(path, variable="all", transpose=True).array(), SMALL)
    with pytest.raises(Refusal, match="--variable: Gene Expression, Antibody Capture, all"):
        load(path, variable="Peaks")


def test_other_hdf5_files(load, tmp_path):
    assert load(tenx_file(tmp_path / "v2.h5", SMALL, version=2)).names(1) == ["A", "CD3", "B"]
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["weights"] = SMALL
    with pytest.raises(Refusal, match="is HDF5, but holds neither"):
        load(tmp_path / "other.h5")


@pytest.mark.parametrize("version", [0.6, 0.7])
def test_older_anndata(load, tmp_path, version):
    matrix, categories = sp.csc_array(SMALL), np.array([b"A", b"B"])
    with h5py.File(tmp_path / "old.h5ad", "w") as file:
        for name in ("data", "indices", "indptr"):
            file[f"X/{name}"] = getattr(matrix, name)
        if version == 0.6:
            file["X"].attrs.update(h5sparse_format="csc", h5sparse_shape=SMALL.shape)
            file["obs"] = np.array([(b"p",), (b"q",)], [("index", "S1")])
            file["var"] = np.array(
                [(b"x", 1), (b"y", 0), (b"z", 1)], [("index", "S1"), ("gene_symbols", "i1")]
            )
            file["uns/gene_symbols_categories"] = categories
        else:
            file["X"].attrs.update({"encoding-type": "csc_matrix", "shape": SMALL.shape})
            file["obs/_index"], file["var/_index"], file["var/gene_symbols"] = (
                list("pq"),
                list("xyz"),
                [1, 0, 1],
            )
            file["obs"].attrs["_index"] = file["var"].attrs["_index"] = "_index"
            file["var/__categories/gene_symbols"] = categories
            file["var/gene_symbols"].attrs["categories"] = file["var/__categories/gene_symbols"].ref
    loaded = load(tmp_path / "old.h5ad")
    assert np.array_equal(loaded.array(), SMALL)
    assert (loaded.ids(0), loaded.ids(1), loaded.names(1)) == (list("pq"), list("xyz"), list("BAB"))


def test_samples_are_joined_by_gene(load, tmp_path):
    tenx_file(tmp_path / "samples/left.h5", SMALL)
    tenx_file(
        tmp_path / "samples/right.h5",
        np.array([[7, 1, 8, 9]]),
        [GENES[2], ("E3", "C", GENES[0][2]), *GENES[:2]],
    )
    loaded = load(tmp_path / "samples")
    assert loaded.array().tolist() == [[1, 0], [2, 5], [8, 7]]
    assert (loaded.ids(0), loaded.ids(1)) == (["left:C0-1", "left:C1-1", "right:C0-1"], ["E1", "E2"])


@pytest.mark.parametrize("form", [np.array, sp.csr_array, sp.coo_array])
@pytest.mark.parametrize("memory", [2**18, 2**30])
def test_rows_are_filtered_first_and_then_columns(load, form, memory):
    X = counts()
    rows = np.flatnonzero(((X > 0).sum(axis=1) >= 70) & (X.sum(axis=1) <= 450))
    uses = (X[rows] > 0).sum(axis=0)
    columns = np.flatnonzero((uses >= 20) & (uses <= 0.9 * len(rows)) & (X[rows].sum(axis=0) >= 40))
    loaded = load(
        form(X), memory=memory, row_entries="70", row_sum=":450", column_entries="20:90%", column_sum="40"
    )
    assert 50 < len(rows) < 250 and 50 < len(columns) < 190
    assert (loaded.ids(0), loaded.ids(1)) == (rows.tolist(), columns.tolist())
    assert np.array_equal(loaded.array(), X[np.ix_(rows, columns)])


def test_a_rating_of_zero_counts_as_an_entry(load, write):
    path = write("data.csv", "ann,x,0\nann,y,2\nbob,x,3\n")
    assert load(path, "missing", row_entries="2").entries() == [("ann", "x", 0), ("ann", "y", 2)]
    with pytest.raises(Refusal, match="--row-entries 2 leaves no row"):
        load(path, row_entries="2")


def test_names_are_dropped_by_pattern_before_anything_is_counted(load, tmp_path):
    loaded = load(tenx_folder(tmp_path / "s", SMALL), variable="all", drop_columns="^CD", row_sum="2:10")
    assert loaded.entries() == [("C1-1", "E1", 2), ("C1-1", "E2", 5)]
    assert load(tmp_path / "s", drop_rows="1-1$").ids(0) == ["C0-1"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"row_entries": "many"}, "--row-entries takes LOW"),
        ({"row_sum": "5%"}, "--row-sum takes LOW"),
        ({"drop_rows": "("}, "no regular expression"),
        ({"drop_columns": "^MT-"}, "needs names"),
        ({"keep_columns": 2, "absent": "missing"}, "--keep-columns counts absent cells as zeros"),
    ],
)
def test_a_filter_that_cannot_work_is_refused(load, options, message):
    with pytest.raises(Refusal, match=message):
        load(SMALL, **options)


@pytest.mark.parametrize("weighting", ["", "variance", "lognorm", "tfidf"])
def test_the_overdispersed_columns_are_kept_and_weighted(load, weighting):
    from sklearn.feature_extraction.text import TfidfTransformer

    X = counts()
    loaded = load(sp.csr_array(X), memory=2**18, cut_for=2**17, keep_columns=30, weighting=weighting)
    assert loaded.ids(1) == list(range(30))
    depths, kept = X.sum(axis=1, keepdims=True), X[:, :30]
    expected = {
        "": kept,
        "variance": kept / kept.std(axis=0, ddof=1),
        "lognorm": np.log1p(kept / depths * np.median(depths)),
        "tfidf": TfidfTransformer().fit_transform(kept).toarray(),
    }
    np.testing.assert_allclose(loaded.array(), expected[weighting], rtol=1e-12)
    whole = whole_of(loaded.store, loaded.matrix)
    assert whole.cuts[0] == loaded.matrix.cuts[0] and len(whole.cuts[0]) > 2
    assert np.array_equal(type(loaded)(loaded.store, whole).array(), X)


def test_variance_leaves_constant_columns_and_signs_alone(load):
    loaded = load(np.array([[0.1, -1, 0], [0.1, 3, 0], [0.1, 7, 0]]), weighting="variance")
    np.testing.assert_allclose(loaded.array(), [[0.1, -0.25, 0], [0.1, 0.75, 0], [0.1, 1.75, 0]])


@pytest.mark.parametrize("log", [np.log1p, lambda X: np.log2(1 + X)])
def test_lognorm_refuses_logarithms(load, log):
    X = counts()
    scaled = X / X.sum(axis=1, keepdims=True)
    for logged in (log(X), log(scaled * 1e4).astype(np.float32)[:, 20:]):
        with pytest.raises(Refusal, match="holds logarithms already"):
            load(logged, weighting="lognorm")
    for plain in (X, scaled, scaled * 100, np.random.default_rng(0).uniform(0, 9, X.shape)):
        assert load(plain, weighting="lognorm").matrix.shape == X.shape


@pytest.mark.parametrize("weighting", ["", "variance", "lognorm"])
@pytest.mark.parametrize("named", [False, True])
def test_a_model_reads_new_cells_as_it_read_its_own(tmp_path, weighting, named):
    X, run = counts(), str(tmp_path / "run")
    genes = [(f"E{n}", f"G{n}", "Gene Expression") for n in range(X.shape[1])]
    np.save(data := str(tmp_path / "X.npy"), X)
    data = tenx_folder(tmp_path / "cells", X, genes) if named else data
    options = {"column_entries": "30", "keep_columns": 40, "weighting": weighting}
    pipelines.Ingest(data=data, out=str(tmp_path / "read"), **options).run()
    pipelines.NMF(data=str(tmp_path / "read"), rank=3, tol=1e-9, out=run).run()
    model = pipelines.load(run)
    whole = whole_of(model.store, Matrix.open(model.store, "blocks/data/matrix"))
    assert len(ids(model.store, whole, 1)) == ((X > 0).sum(axis=0) >= 30).sum() < X.shape[1]
    new = [data]
    if named:  # a file that has only symbols, in another order
        symbols = [(name, name, kind) for _, name, kind in genes[::-1]]
        new.append(tenx_folder(tmp_path / "symbols", X[:, ::-1], symbols))
    for each in new:
        np.testing.assert_allclose(
            model.transform(each), model.factors["F"], atol=0.01 * model.factors["F"].max()
        )
    assert len(model.recommend(history=model.ids["G"][:3], top=2)) == 2


def test_a_damaged_choice_of_columns_is_made_again(tmp_path):
    np.save(data := str(tmp_path / "X.npy"), counts())
    task = pipelines.NMF(data=data, keep_columns=30, rank=3, out=str(tmp_path / "run"))
    task.run()
    next((tmp_path / "run/blocks/data/weights").glob("weights*")).write_bytes(b"lost")
    assert not task.complete()
    task.run()
    assert pipelines.load(task.out).weighting.kept.sum() == 30
