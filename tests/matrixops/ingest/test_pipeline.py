import os
import shutil
import uuid

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
from sklearn.feature_extraction.text import TfidfTransformer

from matrixops.errors import Refusal
from matrixops.ingest import Needs, Reading, fingerprint, ingest, locate, weighting_of
from matrixops.ingest.folders import INGESTED
from matrixops.matrix import Layout
from matrixops.storage.paths import files_at
from tasks.engines.session import Session

COUNTS = np.array([[3.0, 0, 1, 0], [0, 0, 0, 0], [1, 0, 4, 2], [0, 0, 9, 0]])


def scattered(shape, count, seed=0):
    """In no order, with repeated cells and stored zeros."""
    random = np.random.default_rng(seed)
    cells = tuple(random.integers(size, size=count) for size in shape)
    return sp.coo_array((random.random(count) * (random.random(count) > 0.1), cells), shape)


@pytest.mark.parametrize("seed", range(12))
def test_blocks_hold_the_entries_in_canonical_order(load, seed):
    random = np.random.default_rng(seed)
    shape = tuple(random.integers(1, 60, 2 + seed % 3).tolist())
    X = scattered(shape, int(random.integers(20, 3000)), seed)
    observed, summed = load(X, "missing", cut_for=2**14), load(X, cut_for=2**14)
    assert observed.entries() == sorted(zip(*(index.tolist() for index in X.coords), X.data, strict=True))
    dense, matrix = X.toarray(), summed.matrix
    np.testing.assert_allclose(summed.array(), dense)
    figures = [matrix.entries, matrix.total, matrix.squares, matrix.minimum, matrix.maximum]
    expected = [np.count_nonzero(dense), dense.sum(), (dense**2).sum(), dense[dense > 0].min(), dense.max()]
    np.testing.assert_allclose(figures, expected)


def test_every_sparse_form_gives_the_same_bits_and_is_left_alone(load):
    X = scattered((300, 200), 5000).tocsr()
    shuffled = np.concatenate([np.arange(a, b)[::-1] for a, b in zip(X.indptr, X.indptr[1:], strict=False)])
    unsorted = sp.csr_array((X.data[shuffled], X.indices[shuffled], X.indptr), X.shape)
    order, coo = np.random.default_rng(0).permutation(X.nnz), X.tocoo()
    forms = [unsorted, X.tocsc(), sp.coo_array((coo.data[order], (coo.row[order], coo.col[order])), X.shape)]
    for form in [*forms, sp.csr_matrix(X), X.toarray()]:
        before = fingerprint(form, Reading())
        assert load(form, cut_for=2**16).bits() == load(X, cut_for=2**16).bits()
        assert fingerprint(form, Reading()) == before
    assert load(X.tolil().T, transpose=True).bits() == load(X).bits()


def test_the_result_shares_nothing_with_the_callers_array(runner):
    for name, X in [("dense", COUNTS), ("sparse", sp.csr_array(COUNTS))]:
        matrix = ingest(runner, X, Reading(), Needs(), Layout(2**30, 1, "float64"), name)
        values = runner.store.read(matrix.folder, "X")["values"]
        assert not np.shares_memory(values, X.data if sp.issparse(X) else X)


@pytest.mark.parametrize(("form", "absent"), [("{}", "zero"), ("u{}", "missing"), ("{}", "missing")])
def test_memory_threads_and_the_order_of_lines_change_no_bit(load, write, form, absent):
    X = scattered((3000, 40), 120_000)
    lines = [f"{form.format(i)},{j},{v}\n" for i, j, v in zip(X.row, X.col, X.data, strict=True)]
    lines.append("-1,last,1\n")  # so that the chunks differ in their kind of label
    roomy = load(write("a.csv", "".join(lines)), absent, cut_for=2**20)
    tight = load(write("b.csv", "".join(sorted(lines))), absent, 2**22, cut_for=2**20, threads=1)
    assert roomy.bits() == tight.bits()
    assert (roomy.ids(0), roomy.ids(1)) == (tight.ids(0), tight.ids(1))
    assert roomy.matrix.total == pytest.approx(X.sum() + 1)


@pytest.mark.parametrize("transpose", [False, True])
def test_large_files_stream(load, tmp_path, transpose):
    X = scattered((900, 300), 150_000)
    scipy.io.mmwrite(tmp_path / "x.mtx", X)
    pd.DataFrame(dense := X.toarray(), index=[f"r{n}" for n in range(900)]).to_csv(tmp_path / "x.csv")
    for name, format in [("x.mtx", ""), ("x.csv", "table")]:
        loaded = load(tmp_path / name, memory=2**21, cut_for=2**21, transpose=transpose, format=format)
        np.testing.assert_allclose(loaded.array(), dense.T if transpose else dense)
        assert set(loaded.store.names("data")) <= {"blocks", "ids", "matrix"}
    assert loaded.ids(int(transpose)) == [f"r{n}" for n in range(900)]


@pytest.mark.parametrize("failing", ["Parse", "Sort", "Block"])
def test_a_resume_runs_only_the_missing_jobs(load, tmp_path, monkeypatch, failing):
    scipy.io.mmwrite(path := tmp_path / "x.mtx", scattered((900, 300), 50_000))
    (tmp_path / "run").mkdir()
    expected, ran, run_job = load(path).bits(), [], Session.run_job

    def fail_once(self, job, monitor):
        ran.append(job.kind)
        if ran.count(failing) == 1 and job.kind == failing:
            raise OSError("No space left on device")
        return run_job(self, job, monitor)

    monkeypatch.setattr(Session, "run_job", fail_once)
    with pytest.raises(OSError, match="No space"):
        load(path, memory=2**20, out=tmp_path / "run")
    (tmp_path / "run").rename(tmp_path / "moved")
    assert load(path, memory=2**19, out=tmp_path / "moved").bits() == expected
    path.unlink()
    assert load(path, out=tmp_path / "moved").bits() == expected
    assert sorted(ran) == sorted(["Parse", "Sort", "Block", failing])


@pytest.mark.parametrize("form", [np.array, sp.csr_array, sp.coo_array])
@pytest.mark.parametrize(
    ("value", "shown"), [(-1, "-1"), (np.nan, "NaN"), (np.inf, "inf"), (1e39, "1e\\+39")]
)
def test_a_bad_value_is_refused_by_its_cell(load, form, value, shown):
    X = COUNTS.copy()
    X[2, 1] = value
    with pytest.raises(Refusal, match=f"holds {shown} at row 2, column 1, counting from 0"):
        load(form(X), nonnegative=True, dtype="float32")


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (np.zeros((3, 3)), {}, "all zero"),
        (sp.coo_array((3, 3)), {}, "all zero"),
        (np.zeros((0, 3)), {}, "is empty"),
        (np.ones(3), {}, "1 modes"),
        (COUNTS * 1j, {}, "complex"),
        (np.ones((2, 2, 2)), {"tensors": False}, "NMF takes a matrix"),
        (np.ones((2, 2, 2)), {"transpose": True}, "for matrices"),
        (COUNTS, {"weighting": "tfidf", "absent": "missing"}, "they are missing"),
        (-COUNTS, {"weighting": "lognorm"}, "lognorm takes no negative"),
        (COUNTS, {"weighting": "bm25"}, "lognorm or variance"),
        (COUNTS, {"columns": "a,b,c"}, "--columns is for"),
        ("/no/such.csv", {}, "does not exist"),
    ],
)
def test_refusals(load, X, options, message):
    with pytest.raises(Refusal, match=message):
        load(X, **options)


@pytest.mark.parametrize("shape", [(100_000, 100_000), (9, 2**24, 2**24), (9, 2**21, 2**21, 2**21)])
def test_cells_past_32_bits(load, shape):
    X = scattered(shape, 20_000)
    expected = sorted(zip(*(index.tolist() for index in X.coords), X.data, strict=True))
    cells, values = load(X, "missing").coordinates()
    assert list(zip(*cells.T.tolist(), values, strict=True)) == expected


def test_tfidf_is_scikit_learns_and_is_remembered(load):
    oracle, new = TfidfTransformer().fit(COUNTS), COUNTS[::-1] + np.eye(4)
    fit = load(sp.csr_array(COUNTS), weighting="tfidf")
    np.testing.assert_allclose(fit.array(), oracle.transform(COUNTS).toarray())
    again = load(new, fitted=weighting_of(fit.store, fit.matrix))
    np.testing.assert_allclose(again.array(), oracle.transform(new).toarray())


def test_lognorm_scales_to_the_median_depth_and_is_remembered(load):
    fit = load(COUNTS.T, weighting="lognorm", transpose=True)
    np.testing.assert_allclose(fit.array(), np.log1p(7 * COUNTS / [[4], [1], [7], [9]]))
    again = load(np.ones((1, 4)), fitted=weighting_of(fit.store, fit.matrix))
    np.testing.assert_allclose(again.array(), np.log1p(7 / 4))


def test_new_data_is_aligned_to_known_ids(load, write):
    path, known = write("x.csv", "a,7,1\na,x,2\nb,5,3\n"), np.array([9, 7, 5])
    extended = load(path, known={1: (known, "extend")})
    assert (extended.ids(1), extended.array().tolist()) == (list("975x"), [[0, 1, 0, 2], [0, 0, 3, 0]])
    dropped = load(path, transpose=True, known={0: (known, "drop")})
    assert (dropped.ids(0), dropped.array().tolist()) == ([9, 7, 5], [[0, 0], [1, 0], [0, 3]])
    assert dropped.matrix.details["dropped"] == [1, 0]
    table = load(write("t.csv", ",5,8,9\np,1,2,3\n"), format="table", known={1: (known, "drop")})
    assert table.array().tolist() == [[3, 0, 1]]
    assert locate(known, np.array(["5", "05"], object)).tolist() == [2, -1]


def test_unnamed_data_is_aligned_by_position(load):
    assert load(COUNTS, known={1: (np.array(list("dcba"), object), "drop")}).ids(1) == list("dcba")
    longer = load(COUNTS, known={0: (np.arange(5), "extend"), 1: (np.arange(6), "extend")})
    assert np.array_equal(longer.array(), np.pad(COUNTS, [(0, 1), (0, 2)]))
    with pytest.raises(Refusal, match="4 unnamed indices where 5"):
        load(COUNTS, known={1: (np.arange(5), "drop")})


@pytest.mark.parametrize("absent", ["zero", "missing"])
@pytest.mark.parametrize("options", [{}, {"cut_for": 2**14}, {"dtype": "float32"}, {"transpose": True}])
def test_an_ingested_folder_serves_every_model(load, tmp_path, absent, options):
    messy = scattered((50, 40), 3000)
    sources = [messy, sp.csr_array(messy.toarray()), messy.toarray(), np.eye(20)]
    for source in sources + [np.where(COUNTS == 1, np.nan, COUNTS)] * (absent == "missing"):
        load(source, "undecided", out=tmp_path / "kept", folder=INGESTED)
        loaded = load(tmp_path / "kept", absent, **options)
        shutil.rmtree(tmp_path / "kept")
        assert loaded.bits() == load(source, absent, **options).bits()


def test_suitable_blocks_are_linked_with_their_ids_and_weighting(load, write, tmp_path):
    kept = load(write("x.csv", "a,x,1\nb,y,2\n"), weighting="tfidf", out=tmp_path / "kept", folder=INGESTED)
    loaded = load(tmp_path / "kept")
    assert os.stat(loaded.store.path("data/blocks/X-00000.block")).st_nlink == 2
    assert (loaded.entries(), weighting_of(loaded.store, loaded.matrix).name) == (kept.entries(), "tfidf")
    with pytest.raises(Refusal, match="already weighted"):
        load(tmp_path / "kept", weighting="tfidf")
    (tmp_path / "kept" / INGESTED / "blocks/X-00000.block").write_bytes(b"cut")
    with pytest.raises(Refusal, match="X-00000.block is damaged"):
        load(tmp_path / "kept")


def test_fingerprints_follow_the_contents(write):
    def of(source, **options):
        return fingerprint(source, Reading(**options))

    path = write("a.csv", "a,x,1\n")
    first = of(path)
    os.utime(path)
    assert first == of(path) == of(write("copy.csv", "a,x,1\n"))
    others = [of(write("a.csv", "a,x,22\n")), of(path, row_names=write("names", "n\n"))]
    others += [
        of(path, row_names=write("names", "other\n")),
        of(COUNTS),
        of(COUNTS.T),
        of(COUNTS.reshape(2, 8)),
    ]
    others += [of(pd.DataFrame({"u": [user], "i": [1], "r": [1.0]})) for user in "ab"]
    assert len({first, *others}) == 1 + len(others)
    assert of(COUNTS) == of(np.asfortranarray(COUNTS))
    with pytest.raises(FileNotFoundError):
        of(f"{path}.missing")


@pytest.mark.cluster
def test_parts_on_hdfs_are_parsed_by_hadoop(load, write, tmp_path, command):
    X, root = scattered((200, 30), 4000), f"hdfs:///tests/{uuid.uuid4().hex}"
    lines = [f"u{i},{j},{v}\n" for i, j, v in zip(X.row, X.col, X.data, strict=True)]
    files_at(root).mkdir(f"{root}/parts")
    for part in range(2):
        write(f"parts/part-{part}", text := "user,item,count\n" + "".join(lines[part::2]))
        with files_at(root).create(f"{root}/parts/part-{part}") as file:
            file.write(text.encode())
    done = command("Ingest", "--data", f"{root}/parts", "--out", f"{root}/kept")
    assert "4,000 entries" in done.stdout
    assert load(f"{root}/kept").bits() == load(tmp_path / "parts").bits()
