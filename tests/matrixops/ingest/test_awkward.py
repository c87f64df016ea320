"""Ordinary files that could be misread without an error. Each is read rightly, or refused by its cause."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import dump_svmlight_file

from matrixops.errors import Refusal
from pipelines import estimators

FILLER = "".join(f"u{n % 9}\tsong\t1\n" for n in range(20_000))


@pytest.mark.parametrize("above", ["", FILLER], ids=["top", "deep"])
@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (['"Lost', "Plain", 'Found"'], ['"Lost', "Plain", 'Found"']),
        (['"Big" Bill', '7" single', '"a ""b"""'], ['"Big" Bill', '7" single', 'a "b"']),
        (['"7\\" single"', '"\\"x\\""', '"y"'], ['7" single', '"x"', "y"]),
    ],
)
def test_quotes_among_tabs_swallow_nothing(load, write, above, written, meant):
    path = write("plays.tsv", above + "".join(f"me\t{song}\t{n}\n" for n, song in enumerate(written, 1)))
    assert [entry for entry in load(path, memory=2**22).entries() if entry[0] == "me"] == sorted(
        ("me", song, n) for n, song in enumerate(meant, 1)
    )


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ('u,i,n\na,"7\\" single",2\na,"\\"x\\"",1\n', {}, [("a", '"x"', 1), ("a", '7" single', 2)]),
        ("1\x01a b\x012\n1\x01c,d\x013\n", {}, [(1, "a b", 2), (1, "c,d", 3)]),
        ("1\x01a\x012\n", {"delimiter": "\\001"}, [(1, "a", 2)]),
        ("7,a,1\n7.0,a,2\n8.0,a,4\n", {}, [(7, "a", 3), (8, "a", 4)]),
        ("x,Zo\u00eb,1\nx,Zoe\u0308,2\n", {}, [("x", "Zo\u00eb", 3)]),
        ("1e+05,a,1\n100000,a,2\n", {}, [(100000, "a", 3)]),
        (
            "# Undirected graph: x\n# From\tTo\n1\t2\n",
            {"columns": "1,2,1.0", "skip_lines": 2},
            [(1, 2, 1), (2, 1, 1)],
        ),
        ("NA,a,1\nDE,a,2\n", {}, [("DE", "a", 2), ("NA", "a", 1)]),
        (
            "% sym weighted\n1 2 5\n2 3 7\n3 3 1\n",
            {},
            [(1, 2, 5), (2, 1, 5), (2, 3, 7), (3, 2, 7), (3, 3, 1)],
        ),
    ],
)
def test_entries(load, write, text, options, expected):
    assert load(write("data", text), **options).entries() == expected


def test_an_id_is_known_in_either_spelling(load, write):
    known = {0: (np.array([7, 8]), "drop"), 1: (np.array(["Zoe\u0308"], object), "drop")}
    assert load(write("new.csv", "8.0,Zo\u00eb,2\n"), known=known).array().tolist() == [[0], [2]]


GEO = '!Series_title\t"A "b" c"\n' + '!Sample_title\t"p"\t"q"\n' * 4000 + "!series_matrix_table_begin\n"


@pytest.mark.parametrize(
    ("text", "options", "rows", "columns"),
    [
        ("user,10,20\n9,1,2\n4,3,4\n", {"header": "yes"}, [9, 4], [10, 20]),
        (
            "#1.2\t\t\t\n2\t2\t\t\nName\tDescription\ta\tb\ng\tone\t1\t2\nh\ttwo\t3\t4\n",
            {},
            list("gh"),
            list("ab"),
        ),
        (
            GEO + '"ID_REF"\t"a"\t"b"\n"g"\t1\t2\n"h"\t3\t4\n!series_matrix_table_end\n',
            {},
            list("gh"),
            list("ab"),
        ),
        ("type,site,a,b\nC>A,x,1,2\nC>A,y,3,4\n", {"columns": "3-4"}, ["C>A x", "C>A y"], list("ab")),
        ("type,site,a,b\nC>A,x,1,2\nC>A,y,3,4\n", {}, ["C>A x", "C>A y"], list("ab")),
        ("gene,a,b\nN_unmapped,90,80\ng,1,2\nh,3,4\n__no_feature,70,60\n", {}, list("gh"), list("ab")),
    ],
    ids=["pivot", "gct", "geo", "chosen", "two labels", "counters"],
)
def test_what_stands_around_the_numbers_of_a_table_is_not_fitted(load, write, text, options, rows, columns):
    loaded = load(write("data.txt", text), format="table", **options)
    assert (loaded.array().tolist(), loaded.ids(0), loaded.ids(1)) == ([[1, 2], [3, 4]], rows, columns)


TABLE = {"format": "table", "absent": "missing"}


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ('u,i,n\na,"Lost,1\nb,Plain,2\nc,Found",3\na,x,1\n', {}, "line 2: a quote is not closed"),
        ("u,i,n\n" + "a,x,1\n" * 20_000 + 'a,"Big" Bill,1\n', {}, "line 20,002: a quote"),
        (('"1";"a";"5"\n' * 9000 + '"2";"\u00e9";"1"\n').encode("cp1252"), {}, "--encoding cp1252"),
        ("u,i,n\n1,a,5\nNA,b,3\n", {}, "line 3: an id is missing"),
        ("ann\ta\t5\n\\N\tb\t3\n", {}, "line 2: an id is missing"),
        ("[1, 7]\t2\n[2, 7]\t1\n", {}, r"not printed lists or tuples. It starts:\n  \[1, 7\]"),
        ("gene,a,b\nx,5,7\ny,0,3\nz,12,9\n", {}, "--format table"),
        ("8:\n11,3,2020-01-06\n12,5,2020-02-13\n9:\n11,4,2020-01-07\n", {}, "same number of fields.*\n  8:"),
        ("1,a,b,c\n2,b,,\n3,c,a,\n", {}, "one entry a line.*:split"),
        (",n,n\nitem,10,20\nuser,,\n7,1,2\n8,3,4\n", TABLE, "line 3: it ends a header of several lines"),
        ("who,a,b\n1,5,5\n2,3,3\n3,1,9\n", TABLE, "--index"),
        ("chr,start,end,a\nchr1,10,50,3\nchr1,60,90,4\n", TABLE, "start of .* describe the rows"),
        ("symbol,Entrez_Gene_Id,a\nA,7157,3\nB,672,4\n", TABLE, "Entrez_Gene_Id of .* describe the rows"),
    ],
    ids=range(13),
)
def test_refusals_name_the_cause(load, write, text, options, message):
    with pytest.raises(Refusal, match=message):
        load(write("data.csv", text), **options)


def test_a_part_with_only_missing_ids_is_noticed(load, write, tmp_path):
    write("parts/0.csv", "1,a,5\n2,a,1\n")
    write("parts/1.csv", "NULL,a,5\n")
    with pytest.raises(Refusal, match="NULL among integer ids"):
        load(tmp_path / "parts")


def test_tensor_toolbox_writes_a_matrix_by_rows(load, tmp_path):
    import pyttb

    X = np.arange(1.0, 7).reshape(2, 3)
    for written in (X, pyttb.tensor(X)):
        pyttb.export_data(written, path := str(tmp_path / "x.tns"))
        assert np.array_equal(load(path).array(), X)


@pytest.mark.parametrize("name", ["docs.svm", "a9a"])
@pytest.mark.parametrize("zero_based", [False, True])
def test_svmlight(load, tmp_path, name, zero_based):
    X = np.random.default_rng(0).poisson(1.0, (9000, 6))
    X[0], X[5], X[:, 3] = 1, 0, 0
    dump_svmlight_file(X, np.ones(len(X)), str(tmp_path / name), zero_based=zero_based)
    loaded = load(tmp_path / name, memory=2**20)
    assert np.array_equal(loaded.array(), X) and loaded.ids(1)[0] == 1 - zero_based


RATINGS = pd.DataFrame({"user": [7, 7, 8], "item": [10, 20, 10], "n": [5.0, 3, 4]})


@pytest.mark.parametrize(
    "frame",
    [
        RATINGS.groupby(["user", "item"]).sum(),
        RATINGS.set_index("user"),
        RATINGS.set_index(["user", "item"]).rename_axis([None, None]),
        RATINGS.set_axis([4, 2, 9]),
    ],
)
def test_an_index_means_what_it_does_to_pandas(load, tmp_path, frame):
    frame.to_parquet(tmp_path / "x.parquet")
    for source in (frame, tmp_path / "x.parquet", *([frame["n"]] if frame.shape[1] == 1 else [])):
        assert load(source).entries() == [(7, 10, 5), (7, 20, 3), (8, 10, 4)]


@pytest.mark.parametrize("name", ["user", None])
def test_an_index_that_is_a_range_holds_ids_too(load, tmp_path, name):
    frame = pd.DataFrame({"a": [1.0, 2, 3], "b": [4, 5, 6]}, pd.RangeIndex(1, 7, 2, name=name))
    frame.to_parquet(tmp_path / "x.parquet", row_group_size=2)
    for source in (frame, tmp_path / "x.parquet"):
        assert load(source, format="table").ids(0) == [1, 3, 5]
        assert not name or load(source, columns="user,b,a").entries() == [(1, 4, 1), (3, 5, 2), (5, 6, 3)]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_with_y_the_index_is_no_mode_and_ids_may_be_of_mixed_types():
    X = RATINGS[["user", "item"]].set_axis(pd.Index([4, 2, 9], name="line"))
    model = estimators.CP(1, max_iter=2).fit(X, RATINGS["n"])
    assert [ids.tolist() for ids in model.ids_.values()][:2] == [[7, 8], [10, 20]]
    assert np.array_equal(model.predict(X), model.predict(X.set_index(["user", "item"])))
    mixed = estimators.CP(1, max_iter=2).fit([[9, 1], ["guest", 2]], [3, 4])
    assert next(iter(mixed.ids_.values())).tolist() == ["9", "guest"]
