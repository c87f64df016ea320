import numpy as np
import pandas as pd
import pytest
from oracles import counts, distance
from scipy import io, sparse
from scipy.optimize import nnls
from sklearn.feature_extraction.text import TfidfTransformer

from matrixops.errors import Refusal
from pipelines import CP, NMF, FlexiFaCT, Ingest, Transform


def loadings(table):
    return table.filter(regex="component_|bias").to_numpy()


def non_negative(B, X):
    return np.array([nnls(B, x)[0] for x in X])


@pytest.fixture
def save(tmp_path):
    def write(X, name="new.npy"):
        np.save(tmp_path / name, X.toarray() if sparse.issparse(X) else X)
        return tmp_path / name

    return write


@pytest.mark.parametrize("name", ["hals", "mu", "transposed", "convex", "tri"])
def test_loadings_are_those_of_nnls_with_columns_matched_by_id(served, serve, name):
    model = served(name)
    rows, columns = model.entries.columns[:2]
    some = model.entries[model.entries[columns] > model.ids[1][5]].sample(frac=0.5, random_state=0)
    unknown = pd.DataFrame({rows: ["~empty", model.ids[0][0]], columns: "0 unknown", "rating": 5})
    table = serve(Transform, model.run, pd.concat([some, unknown]))

    X = some.pivot_table("rating", rows, columns, "sum", 0).reindex(table.id, columns=model.ids[1]).fillna(0)
    B = model.factors["F" if name == "convex" else "G"] @ model.factors.get("S", np.eye(3)).T
    expected = non_negative(B, X.to_numpy())
    assert table.id.tolist() == sorted({*some[rows], *unknown[rows]})
    found = loadings(table)  # which are not unique where S is nearly singular
    np.testing.assert_allclose(found @ B.T, expected @ B.T, atol=1e-5 if name == "tri" else 1e-9)
    labels = (found * np.linalg.norm(B, axis=0) if name == "convex" else found).argmax(1)
    assert table.cluster.fillna(-1).tolist() == np.where(expected.any(axis=1), labels, -1).tolist()


@pytest.mark.parametrize("weighting", ["tfidf", "lognorm"])
def test_new_rows_are_weighted_with_what_the_fit_learned(fit, serve, save, tmp_path, weighting):
    X, new = counts().toarray(), counts(8, density=0.5, seed=1).toarray()
    G = fit(NMF, X, tmp_path / "run", rank=3, weighting=weighting, iterations=5).factors["G"]
    if weighting == "tfidf":
        weighted = TfidfTransformer().fit(X).transform(new).toarray()
    else:
        weighted = np.log1p(new / new.sum(axis=1, keepdims=True) * np.median(X.sum(axis=1)))
    found = loadings(serve(Transform, tmp_path / "run", save(new)))
    np.testing.assert_allclose(found, non_negative(G, weighted), atol=1e-9)


def test_kl_loadings_meet_the_conditions_for_a_minimum(served, serve, ratings):
    model = served("kl")
    F, G, X = loadings(serve(Transform, model.run, ratings)), model.factors["G"], model.data
    slope = 1 - np.divide(X, F @ G.T, out=np.zeros_like(X), where=X > 0) @ G / G.sum(axis=0)
    assert (F >= 0).all() and slope.min() > -1e-6 and abs(slope[F > 1e-6]).max() < 1e-6


@pytest.mark.parametrize(
    ("task", "options"),
    [
        (NMF, {}),
        (NMF, {"l1": 0.02, "l2": 0.05}),
        (NMF, {"loss": "kl", "l1": 0.02, "l2": 0.05}),
        (CP, {}),
        (CP, {"nonnegative": True}),
    ],
)
def test_the_rows_of_a_converged_fit_get_their_own_loadings(fit, serve, ratings, tmp_path, task, options):
    run = tmp_path / "run"
    fitted = fit(
        task, ratings, run, rank=3, columns="user,item,rating", tol=1e-13, iterations=1500, **options
    )
    own = fitted.factors["F" if task is NMF else "U"]
    assert distance(loadings(serve(Transform, run, ratings)), own) < 1e-3


def test_a_tensor_s_rows_are_solved_by_least_squares(served, serve, ratings):
    model = served("cp")
    B = np.einsum("jr,kr->jkr", model.factors["V"], model.factors["W"]).reshape(-1, 3)
    expected = np.linalg.lstsq(B, model.data.reshape(100, -1).T)[0].T
    np.testing.assert_allclose(loadings(serve(Transform, model.run, ratings)), expected, atol=1e-9)


@pytest.mark.parametrize("options", [{}, {"biases": True}, {"biases": True, "tensor": True}])
def test_flexifact_solves_a_ridge_regression_on_each_row_s_entries(fit, serve, tmp_path, save, options):
    random, biases = np.random.default_rng(0), options.get("biases", False)
    X = random.integers(0, 6, (30, 20, 4)[: 2 + ("tensor" in options)]).astype(float)
    X[random.random(X.shape) < 0.5] = np.nan
    fitted = fit(FlexiFaCT, X, tmp_path / "run", rank=3, iterations=5, l2=0.1, biases=biases)
    factors, summary = fitted.factors, fitted.summary
    for x, found in zip(X, loadings(serve(Transform, tmp_path / "run", save(X))), strict=True):
        cells = dict(zip("VW", np.nonzero(~np.isnan(x)), strict=False))
        A, y = np.prod([factors[name][at] for name, at in cells.items()], axis=0), x[~np.isnan(x)]
        ridge = [0.1 * len(y)] * 3
        if biases:
            y = y - summary["mean"] - sum(factors[f"{name}_bias"][at, 0] for name, at in cells.items())
            A, ridge = np.c_[A, np.ones(len(y))], [*ridge, summary["bias_l2"]]
        np.testing.assert_allclose(found, np.linalg.solve(A.T @ A + np.diag(ridge), A.T @ y), atol=1e-5)


@pytest.mark.parametrize("options", [{"nonnegative": True}, {"simplex": "U:rows"}])
def test_flexifact_s_rows_keep_its_constraints_and_fit_no_worse_than_its_own(
    fit, serve, served, ratings, tmp_path, options
):
    run, X = tmp_path / "run", served("hals").data
    factors = fit(FlexiFaCT, ratings, run, rank=3, columns="user,item,rating", l2=0.05, **options).factors
    found = loadings(serve(Transform, run, ratings))

    def objective(U):
        return ((X > 0) * ((X - U @ factors["V"].T) ** 2 + 0.05 * (U * U).sum(1, keepdims=True))).sum(axis=1)

    assert (objective(found) <= objective(factors["U"]) + 1e-4).all() and (found >= 0).all()
    assert np.allclose(found.sum(axis=1), 1) == ("simplex" in options)


def test_unnamed_input_matches_by_position_if_it_is_as_wide(served, serve, save, ratings):
    model = served("hals")
    named, unnamed = (loadings(serve(Transform, model.run, data)) for data in (ratings, save(model.data)))
    np.testing.assert_allclose(unnamed, named, atol=1e-12)
    with pytest.raises(Refusal, match="39 unnamed indices where 40 are expected"):
        serve(Transform, model.run, save(model.data[:, 1:], "narrow.npy"))


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_other_types_are_converted_at_the_boundary(served, serve, save, dtype):
    model = served("hals")
    wide, narrow = (
        serve(Transform, model.run, save(model.data.astype(d), f"{d}.npy")) for d in ("f8", dtype)
    )
    pd.testing.assert_frame_equal(wide, narrow, check_exact=True)


def test_a_table_s_columns_match_by_name_in_any_order(fit, serve, tmp_path):
    frame = pd.DataFrame(counts(12, 6).toarray(), list("abcdefghijkl"), list("uvwxyz")).reset_index(
        names="id"
    )
    frame.to_csv(data := tmp_path / "table.csv", index=False)
    G = fit(NMF, data, tmp_path / "run", rank=3, format="table").factors["G"]
    table = serve(Transform, tmp_path / "run", frame[["id", *"zyxwvu"]][::-1])
    assert table.id.tolist() == frame.id[::-1].tolist()
    np.testing.assert_allclose(
        loadings(table), non_negative(G, frame[[*"uvwxyz"]].to_numpy())[::-1], atol=1e-9
    )


@pytest.mark.parametrize("fitted_to", ["file", "folder"])
@pytest.mark.parametrize("given", ["file", "folder"])
def test_data_is_transposed_as_the_fit_s_was_and_only_once(fit, serve, tmp_path, fitted_to, given):
    paths, X = {"file": tmp_path / "square.mtx", "folder": tmp_path / "blocks"}, counts(20, 20)
    io.mmwrite(paths["file"], X)
    Ingest(data=paths["file"], transpose=True, out=paths["folder"]).run()
    G = fit(NMF, paths[fitted_to], tmp_path / "run", rank=3, transpose=fitted_to == "file").factors["G"]
    found = loadings(serve(Transform, tmp_path / "run", paths[given]))
    np.testing.assert_allclose(found, non_negative(G, X.T.toarray()), atol=1e-9)


def test_columns_in_another_order_are_refused_though_their_ids_overlap(fit, serve, tmp_path):
    (data := tmp_path / "data.csv").write_text("user,item,n\n1,1,1\n1,2,2\n2,2,3\n")
    fit(NMF, data, tmp_path / "run", rank=2)
    with pytest.raises(Refusal, match="read as item, user, and the model is of user, item"):
        serve(Transform, tmp_path / "run", "item,user,n\n1,2,1\n")


@pytest.mark.parametrize(
    ("name", "lines", "message"),
    [
        (
            "hals",
            [f"a,other {n},1" for n in range(50)] + ["a,Red Gravity,1"],
            "shares only 1 of its 51 item ids",
        ),
        ("hals", ["Dust Colony,Red Gravity,1", "Comet Freight,Red Gravity,1"], "mostly the model's columns"),
        ("hals", ["a,Red Gravity,-1"], "no negative values"),
        ("convex by columns", ["a,Red Gravity,1"], "clustered the columns"),
        ("own rule", ["a,Red Gravity,1"], "cannot take in new rows"),
    ],
)
def test_what_cannot_be_folded_in_is_refused(served, serve, name, lines, message):
    with pytest.raises(Refusal, match=message):
        serve(Transform, served(name).run, "\n".join(["user,item,rating", *lines]))


@pytest.mark.parametrize("loss", ["frobenius", "kl"])
def test_columns_that_a_table_lacks_were_not_measured(fit, serve, tmp_path, loss):
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.random((30, 3)) @ random.random((3, 40)) ** 4).add_prefix("gene")
    X.to_parquet(tmp_path / "all.parquet")
    F = fit(NMF, tmp_path / "all.parquet", tmp_path / "run", rank=3, loss=loss, format="table").factors["F"]
    X.iloc[:, ::-2].to_parquet(tmp_path / "half.parquet")
    assert distance(loadings(serve(Transform, tmp_path / "run", tmp_path / "half.parquet")), F) < 1e-2
    X.iloc[:, :2].to_parquet(tmp_path / "few.parquet")
    with pytest.raises(Refusal, match="has 2 of the model's 40 columns"):
        serve(Transform, tmp_path / "run", tmp_path / "few.parquet")


def test_measured_columns_are_told_among_those_that_were_kept(fit, serve, tmp_path):
    X = pd.DataFrame(counts(density=0.5).toarray()).add_prefix("gene")
    X.to_parquet(tmp_path / "all.parquet")
    model = fit(NMF, tmp_path / "all.parquet", tmp_path / "run", rank=3, format="table", keep_columns=30)
    (half := X.iloc[:, ::2]).to_parquet(tmp_path / "half.parquet")
    shared = np.isin(model.ids["G"], half.columns)
    expected = non_negative(model.factors["G"][shared], half[model.ids["G"][shared]].to_numpy())
    assert distance(loadings(serve(Transform, tmp_path / "run", tmp_path / "half.parquet")), expected) < 1e-9


@pytest.mark.long
def test_cells_keep_their_labels_with_half_of_the_genes(fit, serve, data, tmp_path):
    source, half = data / "10x-pbmc-facs/filtered_feature_bc_matrix", tmp_path / "half"
    F = fit(NMF, source, tmp_path / "run", rank=10, weighting="lognorm").factors["F"]
    genes = pd.read_csv(source / "features.tsv.gz", sep="\t", header=None)
    kept = np.random.default_rng(0).random(len(genes)) < 0.5
    half.mkdir()
    io.mmwrite(half / "matrix.mtx", io.mmread(source / "matrix.mtx.gz").tocsr()[kept])
    genes[kept].to_csv(half / "features.tsv", sep="\t", header=False, index=False)
    (half / "barcodes.tsv.gz").write_bytes((source / "barcodes.tsv.gz").read_bytes())
    table = serve(Transform, tmp_path / "run", half)
    assert np.mean(table.cluster == F.argmax(axis=1)) >= 0.94
    assert loadings(table).mean() == pytest.approx(1, abs=0.1)
