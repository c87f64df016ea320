import gzip
import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.io
import scipy.sparse as sp

from matrixops.errors import Refusal

X = np.array([[1.5, 0, 0, 2], [0, 0, 0, 0], [0, 3, 0, 4]])
BANNER = "%%MatrixMarket matrix coordinate real general\n"
BODY = "3 4 4\n1 1 1.5\n1 4 2\n3 2 3\n3 4 4\n"


@pytest.mark.parametrize(
    "text",
    [
        BANNER + BODY,
        "\ufeff" + (BANNER + BODY).replace("\n", "\r\n"),
        "\n  %%matrixmarket MATRIX Coordinate REAL General\n%\n\n% x\n" + BODY.replace("\n", "\n\n"),
        BANNER + BODY.replace(" ", " \t ").replace("\n", " \n  ") + "% the end",
        BANNER + "% long\n" * 20_000 + BODY.replace("1.5", "+.15D1"),
        BANNER.replace("real", "integer") + BODY,
    ],
    ids=range(6),
)
def test_matrix_market_as_it_is_found(load, write, text):
    assert load(write("x.MTX", text)).array().tolist() == X.tolist()


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric"])
def test_matrix_market_kinds(load, tmp_path, dense, symmetry):
    A = np.arange(16.0).reshape(4, 4) ** 2
    A = {"general": A, "symmetric": A + A.T, "skew-symmetric": A - A.T}[symmetry]
    scipy.io.mmwrite(tmp_path / "x.mtx", A if dense else sp.coo_array(A), symmetry=symmetry)
    assert np.array_equal(load(tmp_path / "x.mtx", transpose=True).array(), A.T)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("x.mtx", "", "is empty"),
        ("x.mtx", BODY, "line 1: a Matrix Market file starts"),
        ("x.mtx", BANNER + "3 4 0\n", "empty"),
        ("x.mtx", BANNER + BODY.replace("3 2 3", "0 2 3"), "line 5: index 0"),
        ("x.mtx", BANNER + BODY.replace("3 2 3", "3 5 3"), "line 5: an index is past"),
        ("x.mtx", BANNER + BODY.replace("3 2 3", "3 2.5 3"), "line 5: 2.5 is not an index"),
        ("x.mtx", BANNER + BODY.replace("1.5", "1,5"), "line 3: '1,5' is not a number"),
        ("x.mtx", BANNER + BODY.replace("1.5", "1 5"), "line 3: it has 4 fields"),
        ("x.mtx", BANNER + BODY.replace("1.5", "nan"), "NaN at row 1, column 1, counting from 1"),
        ("x.mtx", BANNER + BODY[:-6], "promises 4 entries.*holds 3"),
        ("x.mtx", BANNER + BODY + "2 2 2\n", "promises 4 entries.*holds 5"),
        ("x.mtx", BANNER + "3 99999999999 1\n1 1 1\n", "limit is 2,147,483,647"),
        ("x.mtx", BANNER + "2000000000 3 1\n1 1 1\n", "2,000,000,000 x 3.*Use --memory 60GB"),
        ("x.mtx", BANNER + "9 9 99999999999\n1 1 1\n", "cannot hold"),
        ("x.mtx", BANNER.replace("real", "complex") + "1 1 1\n1 1 1 1\n", "complex"),
        ("x.tns", "sptensor\n3\n2 2 2\n2\n0 1 1 1\n1 2 1 1\n", "one base"),
        ("x.tns", "tensor\n3\n99999 99999 99999\n1\n", "cannot hold"),
        ("x.tns", "1 " * 10, "at most 8"),
        ("x.tns", "# nothing\n", "is empty"),
        ("x.npy", "", "is empty"),
        ("x.npy", "text", "no .npy file"),
        ("x.npz", "text", "no .npz file"),
        ("x.mat", "text", "no MATLAB file"),
        ("x.mat", "MATLAB 7.3 MAT-file", "-v7"),
        ("x.h5ad", "text", "no AnnData file"),
        ("x.parquet", "text", "no Parquet file"),
    ],
)
def test_refusals_name_the_cause(load, write, name, text, message):
    with pytest.raises(Refusal, match=message):
        load(write(name, text))


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("1 1 2 5\n2 3 1 7\n", (2, 3, 2)),
        ("# a\n1 1 2 5 # b\n\n2\t3\t1\t7", (2, 3, 2)),
        ("0 0 1 5\n1 2 0 7\n", (2, 3, 2)),
        ("1.0e0 1.0 2.0 5\n2 3 1 7\n", (2, 3, 2)),
        ("sptensor\n3\n2 3 4\n2\n1 1 2 5\n2 3 1 7\n", (2, 3, 4)),
        ("sptensor\n3\n2 3 4\n2\n0 0 1 5\n1 2 0 7\n", (2, 3, 4)),
    ],
)
def test_tns_dialects(load, write, text, shape):
    loaded = load(write("x.tns", text))
    assert (loaded.matrix.shape, loaded.entries()) == (shape, [(0, 0, 1, 5), (1, 2, 0, 7)])


def test_one_base_holds_for_all_modes(load, write):
    assert load(write("x.tns", "1 1 0 5\n")).entries() == [(1, 1, 0, 5)]


@pytest.mark.parametrize("array", [X, np.asfortranarray(X), X.astype(">f4"), X > 0, np.stack([X, X + 1])])
def test_npy(load, tmp_path, array):
    np.save(tmp_path / "x.npy", array)
    assert np.array_equal(load(tmp_path / "x.npy").array(), array)


def test_arrays_that_cannot_be_trusted(load, tmp_path, write):
    np.save(tmp_path / "pickle.npy", np.array([[{}]]))
    with pytest.raises(Refusal, match="type object"):
        load(tmp_path / "pickle.npy")
    np.save(tmp_path / "x.npy", X)
    with pytest.raises(Refusal, match="too short"):
        load(write("short.npy", (tmp_path / "x.npy").read_bytes()[:-1]))
    np.savez(tmp_path / "x.npz", format="csr", shape=[1, 2], indptr=[0, 1], indices=[7], data=[1.0])
    with pytest.raises(Refusal, match="outside its shape"):
        load(tmp_path / "x.npz")


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "bsr", "dia"])
def test_npz(load, tmp_path, format):
    sp.save_npz(tmp_path / "x.npz", sp.coo_array(X).asformat(format))
    assert np.array_equal(load(tmp_path / "x.npz").array(), X)


def test_an_input_imports_only_what_it_needs(write):
    code = """
import sys, numpy
from matrixops.ingest import Needs, Reading, ingest
from matrixops.matrix import Layout
from matrixops.storage.scratch import ScratchStore
from tasks.engines.local import LocalEngine
from tasks.engines.session import Session

def imported(source, **options):
    runner = Session(ScratchStore(2**20), LocalEngine(1, 2**20))
    ingest(runner, source, Reading(**options), Needs(), Layout(2**20, 1, "float64"), "data")
    return {"scipy", "pyarrow", "pyarrow.compute", "pandas", "numba"} & set(sys.modules)

assert not imported(numpy.eye(3))
import scipy.sparse
assert imported(scipy.sparse.eye_array(3).tocsr()) == {"scipy"}
assert imported(sys.argv[1]) == {"scipy", "pyarrow"}
for format in ("entries", "table"):
    assert imported(sys.argv[2], format=format) == {"scipy", "pyarrow", "pyarrow.compute"}
"""
    paths = write("x.mtx", BANNER + BODY + "% the end"), write("x.csv", "u,i,r\na,1,2\n")
    subprocess.run([sys.executable, "-c", code, *paths], check=True)


def test_mat_needs_a_variable_only_among_several_matrices(load, tmp_path):
    scipy.io.savemat(tmp_path / "one.mat", {"A": sp.csc_array(X), "labels": [1, 2, 3], "note": "text"})
    assert np.array_equal(load(tmp_path / "one.mat").array(), X)
    scipy.io.savemat(tmp_path / "two.mat", {"A": X, "B": 2 * X})
    assert np.array_equal(load(tmp_path / "two.mat", variable="B").array(), 2 * X)
    with pytest.raises(Refusal, match="--variable: A, B"):
        load(tmp_path / "two.mat")


@pytest.mark.parametrize("format", ["csr", "csc", "dense"])
def test_h5ad(load, tmp_path, format):
    with h5py.File(tmp_path / "x.h5ad", "w") as file:
        if format == "dense":
            file["X"] = X
        else:
            for name in ("data", "indices", "indptr"):
                file[f"X/{name}"] = getattr(sp.coo_array(X).asformat(format), name)
            file["X"].attrs.update({"encoding-type": f"{format}_matrix", "shape": X.shape})
        file["layers/counts"] = 2 * X
        file["obs/_index"], file["var/_index"], file["var/gene_ids"] = list("pqé"), list("AABC"), list("wxyz")
        file["obs"].attrs["_index"] = file["var"].attrs["_index"] = "_index"
    loaded = load(tmp_path / "x.h5ad")
    assert np.array_equal(loaded.array(), X)
    assert (loaded.ids(0), loaded.ids(1), loaded.names(1)) == (list("pqé"), list("wxyz"), list("AABC"))
    assert np.array_equal(load(tmp_path / "x.h5ad", variable="counts", transpose=True).array(), 2 * X.T)


@pytest.mark.parametrize(("genes", "suffix"), [("genes.tsv", ""), ("features.tsv", ".gz")])
def test_10x_folders_are_turned(load, write, tmp_path, genes, suffix):
    files = {"matrix.mtx": BANNER + BODY, genes: "E1\tA\nE2\tA\nE3\tB\n", "barcodes.tsv": "w\nx\ny\nz\n"}
    for name, text in files.items():
        write(f"cells/{name}{suffix}", gzip.compress(text.encode()) if suffix else text)
    loaded = load(tmp_path / "cells")
    assert np.array_equal(loaded.array(), X.T)
    assert (loaded.ids(0), loaded.ids(1), loaded.names(1)) == (list("wxyz"), ["E1", "E2", "E3"], list("AAB"))
    (tmp_path / f"cells/barcodes.tsv{suffix}").unlink()
    with pytest.raises(Refusal, match="barcodes.tsv"):
        load(tmp_path / "cells")


@pytest.mark.parametrize(
    "text", ["b\na\nc", "\ufeffb\r\na\r\nc\r\n\r\n", "term\nb\na\nc\n", '"b"\n"a"\n"c"\n\0\0']
)
def test_names_describe_the_file_before_it_is_turned(load, write, text):
    for source in (X, write("x.mtx", BANNER + BODY)):
        assert load(source, row_names=write("names", text), transpose=True).ids(1) == list("bac")


def test_names_must_fit_and_ids_must_not_repeat(load, write):
    loaded = load(X, row_names=write("names", "a\na\nb\n"))
    assert (loaded.ids(0), loaded.names(0)) == ([0, 1, 2], list("aab"))
    with pytest.raises(Refusal, match="4 names where 3"):
        load(X, row_names=write("names", "a\nb\nc\nd\n"))
    with pytest.raises(Refusal, match="ids of its own"):
        load(write("x.csv", "q,x,1\np,x,1\n"), row_names=write("names", "a\nb\n"))


def test_frames_and_parquet_hold_entries(load, tmp_path):
    frame = pd.DataFrame(
        {
            "user": [2**62 + 1, 5, 5],
            "item": pd.Categorical(["007", "7", "007"], ["7", "unused", "007"]),
            "rating": [1, 2, 3],
            "time": pd.to_datetime(["2024-01-31 23:30", "2024-03-01 00:00", "2024-03-02 00:00"], utc=True),
        },
        index=[9, 4, 6],
    )
    frame["time"] = frame["time"].dt.tz_convert("Asia/Tokyo")
    frame.to_parquet(tmp_path / "x.parquet", row_group_size=2)
    (tmp_path / "parts").mkdir()
    frame[:1].to_parquet(tmp_path / "parts/part-0")
    frame[1:].to_parquet(tmp_path / "parts/part-1")
    expected = [(5, "007", "2024-03", 3), (5, "7", "2024-03", 2), (2**62 + 1, "007", "2024-01", 1)]
    for source in (frame, pa.table(frame), tmp_path / "x.parquet", tmp_path / "parts"):
        loaded = load(source, columns="user,item,time:month,rating")
        assert (loaded.entries(), loaded.matrix.shape) == (expected, (2, 2, 2))
    assert load(frame[["user", "item", "rating"]]).matrix.entries == 3
    with pytest.raises(Refusal, match="--columns user,item,rating"):
        load(frame)
    with pytest.raises(Refusal, match="row 2: its value is missing"):
        load(frame.assign(rating=[1, None, 3]), columns="user,item,rating")


def test_frames_and_parquet_hold_tables(load, tmp_path):
    frame = pd.DataFrame(X, index=list("qpr"), columns=[10, 30, 20, 40])
    frame.rename(columns=str).to_parquet(tmp_path / "x.parquet")
    for source in (frame, frame.reset_index(), tmp_path / "x.parquet"):
        loaded = load(source, format="table")
        assert np.array_equal(loaded.array(), X)
        assert (loaded.ids(0), loaded.ids(1)) == (list("qpr"), [10, 30, 20, 40])
