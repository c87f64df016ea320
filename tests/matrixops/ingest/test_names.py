"""Files of names, and matching new data by name."""

import numpy as np
import pytest

from matrixops.errors import Refusal

X = np.array([[2.0, 0, 1], [0, 3, 4]])
RATINGS = "user,film,tag,n\nann,30,7,1\nann,12,8,2\nbob,99,7,3\nbob,12,7,4\n"
FILMS = [("12", "Heat, The"), ("5", "Unseen"), ("30", "Up")]


@pytest.mark.parametrize(
    ("name", "text", "ids", "names"),
    [
        (
            "genes.csv",
            "gene_id,gene_name,genome\nE1,A,toy\nE2,B,toy\nE3,C,toy\n",
            ["E1", "E2", "E3"],
            list("ABC"),
        ),
        ("genes.csv", "E1;A\nE2;B\nE3;C\n", ["E1", "E2", "E3"], list("ABC")),
        ("genes.csv", '"","x"\n"1","A"\n"2","B"\n"3","C"\n', [1, 2, 3], list("ABC")),
        ("people.txt", "Lee, A\nRoe, B\nDoe, C\n", ["Lee, A", "Roe, B", "Doe, C"], None),
        ("genes.txt", "TP53|7157\nA|1\nB|2\n", ["TP53|7157", "A|1", "B|2"], None),
        (
            "peaks.bed",
            "# by hand\nchr1\t10\t50\nchr1\t60\t90\nchr2\t5\t9\n",
            ["chr1:10-50", "chr1:60-90", "chr2:5-9"],
            None,
        ),
        ("vocabulary.tsv", "ant\t2\nbee\t0\ncat\t1\n", ["bee", "cat", "ant"], None),
        ("counts.tsv", "ant\t20\nbee\t7\ncat\t7\n", ["ant", "bee", "cat"], None),
    ],
)
def test_files_of_names_as_tools_write_them(load, write, name, text, ids, names):
    loaded = load(X, column_names=write(name, text))
    assert loaded.ids(1) == ids
    assert loaded.names(1) == names if names else loaded.matrix.details["axes"][1] == ["ids"]


def test_names_with_an_index_of_their_own_are_not_taken_in_order(load, write):
    with pytest.raises(Refusal, match="numbers its lines out of order"):
        load(X, column_names=write("words.txt", "1\tant\t4\n2\tbee\t4\n0\tcat\t9\n"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("films.csv", "film,title,year\n" + "".join(f'{n},"{title}",1999\n' for n, title in FILMS)),
        ("films.dat", "".join(f"{n}::{title}::War|Drama\n" for n, title in FILMS)),
        ("films.csv", "Exported\ttoday\n" + "".join(f'{n},"{title}"\n' for n, title in FILMS)),
        ("u.item", "".join(f"{n}|{title}|1999\n" for n, title in FILMS)),
    ],
)
def test_a_table_names_ids_of_the_data(load, write, name, text, caplog):
    data, films = write("data.csv", RATINGS), write(name, text)
    for options in ({"column_names": films}, {"names": f"film={films}"}, {"names": f"2={films}"}):
        loaded = load(data, columns="user,film,n", **options)
        assert (loaded.ids(1), loaded.names(1)) == ([12, 30, 99], ["Heat, The", "Up", "99"])
    assert "no name for 1 ids, such as 99" in caplog.text


def test_any_mode_can_be_named(load, write):
    data, tags = write("data.csv", RATINGS), write("tags.csv", "tag,label\n8,sad\n7,fun\n")
    assert load(data, columns="user,film,tag,n", names=tags).names(2) == ["fun", "sad"]
    with pytest.raises(Refusal, match="Say which of user, film"):
        load(data, columns="user,film,n", names=tags)


def test_a_table_that_has_ids_is_named_by_them(load, write):
    data = write("data.csv", "gene,a,b\nE2,1,2\nE1,3,4\n")
    assert load(data, format="table", row_names=write("g.tsv", "E1\tA\nE2\tB\n")).names(0) == ["B", "A"]
    assert load(data, format="table", row_names=write("g.txt", "E1\nE2\n")).ids(0) == ["E2", "E1"]


def test_a_vocabulary_may_have_unused_words(load, write):
    words = write("vocabulary.txt", "ant\nbee\ncat\ndog\n")
    for text in ("1 1 2\n1 4 1\n2 2 3\n", "1 0 2\n1 3 1\n2 1 3\n"):
        loaded = load(write("docword.txt", text), column_names=words)
        assert loaded.entries() == [(1, "ant", 2), (1, "dog", 1), (2, "bee", 3)]
        assert loaded.matrix.shape == (2, 4)
    with pytest.raises(Refusal, match="ids of its own"):  # they could count from 0 or from 1
        load(write("docword.txt", "1 1 2\n1 3 1\n"), column_names=words)


def test_names_that_repeat_match_in_their_order_or_not_at_all(load, write):
    known = {1: (np.arange(3), "drop", np.array(["A", "1-Mar", "1-Mar"], object))}
    same = load(X, column_names=write("same.txt", "A\n1-Mar\n1-Mar\n"), known=known)
    assert np.array_equal(same.array(), X)
    with pytest.raises(Refusal, match="such as 1-Mar, are not distinct"):
        load(X, column_names=write("other.txt", "1-Mar\n1-Mar\nA\n"), known=known)


def test_a_few_repeated_symbols_are_left_out(load, write, caplog):
    symbols = [f"G{n}" for n in range(300)] + ["twin", "twin"]
    known = {1: (np.array([f"E{n}" for n in range(302)], object), "drop", np.array(symbols, object))}
    loaded = load(
        np.arange(1.0, 303)[None], column_names=write("n.txt", "\n".join(symbols[::-1])), known=known
    )
    assert loaded.array().tolist() == [[*range(302, 2, -1), 0, 0]]
    assert "left out" in caplog.text
