import bz2
import gzip
import logging
import lzma
import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from matrixops.errors import Refusal
from matrixops.ingest import Reading, id_batches, input_modes, mode_names
from matrixops.ingest.readers import lines

LINES = [["user", "item", "rating"], ["ann", "x", "4.5"], ["bob", "y", "3"], ["ann", "y", "1250.25"]]
ENTRIES = [("ann", "x", 4.5), ("ann", "y", 1250.25), ("bob", "y", 3.0)]
TABLE = [["gene", "liver", "lung", "skin"], ["g2", "1.5", "0", "3"], ["g1", "2", "1250.25", "7"]]
VALUES = [[1.5, 0, 3], [2, 1250.25, 7]]


def joined(records, delimiter=",", end="\n"):
    return "".join(delimiter.join(fields) + end for fields in records)


SAVED = {
    "clean": joined,
    "bom": lambda rows: "\ufeff" + joined(rows),
    "crlf": lambda rows: joined(rows, end="\r\n"),
    "cr": lambda rows: joined(rows, end="\r"),
    "cr cr lf": lambda rows: "A title\r\r\n" + joined(rows, end="\r\r\n"),
    "no last newline": lambda rows: joined(rows).rstrip(),
    "tabs": lambda rows: joined(rows, "\t"),
    "pipes": lambda rows: joined(rows, "|"),
    "double colons": lambda rows: joined(rows, "::"),
    "decimal commas": lambda rows: joined(rows, ";").replace(".", ","),
    "grouped digits": lambda rows: joined(rows, ";").replace(".", ",").replace("1250", "1.250"),
    "quoted thousands": lambda rows: joined(rows).replace("1250.25", '"1,250.25"'),
    "runs of spaces": lambda rows: " " + joined(rows, "   ", " \n ").replace("   ", " \t", 1),
    "spaces after commas": lambda rows: joined(rows, ", "),
    "quotes": lambda rows: joined([[f'"{field}"' for field in row] for row in rows]),
    "quotes after spaces": lambda rows: joined([[f'"{field}"' for field in row] for row in rows], ", "),
    "blank lines": lambda rows: "\n" + joined(rows, end="\n\n  \n"),
    "empty rows": lambda rows: joined(rows, end="\n,,\n"),
    "ending delimiters": lambda rows: joined(rows, end=",\n"),
    "title": lambda rows: "Exported on Monday, by hand\n\n" + joined(rows),
    "padded title": lambda rows: "Export,,\n" + joined(rows),
    "title over spaces": lambda rows: "My own data\n" + joined(rows, " "),
    "comments": lambda rows: "# one\n# two\n" + joined(rows),
}


@pytest.mark.parametrize("form", SAVED)
def test_entries_read_alike_however_they_were_saved(load, write, form):
    loaded = load(write("data.CSV", SAVED[form](LINES)))
    assert loaded.entries() == ENTRIES
    assert mode_names(loaded.matrix) == ["user", "item"]
    assert load(write("named.csv", SAVED[form](LINES)), columns="USER,Item,rating").entries() == ENTRIES


@pytest.mark.parametrize("form", [form for form in SAVED if "title" not in form])
def test_a_header_is_not_needed(load, write, form):
    assert load(write("data.txt", SAVED[form](LINES[1:]))).entries() == ENTRIES


@pytest.mark.parametrize("form", SAVED)
def test_tables_read_alike_however_they_were_saved(load, write, form):
    loaded = load(write("data.csv", SAVED[form](TABLE)), format="table")
    assert (loaded.array().tolist(), loaded.ids(0), loaded.ids(1)) == (VALUES, ["g2", "g1"], TABLE[0][1:])


@pytest.mark.parametrize(
    ("text", "rows", "columns"),
    [
        ("1.5,0,3\n2,1250.25,7\n", [0, 1], [0, 1, 2]),
        ("1.5,0,3\n,,\n2,1250.25,7\n", [0, 1], [0, 1, 2]),
        ("a,b,c\n1.5,0,3\n2,1250.25,7\n", [0, 1], list("abc")),
        ("a,b,total\n1.5,0,3\n2,1250.25,7\n", [0, 1], ["a", "b", "total"]),
        ("p,1.5,0,3\nq,2,1250.25,7\n", list("pq"), [0, 1, 2]),
        ('"a" "b" "c"\n"7" 1.5 0 3\n"5" 2 1250.25 7\n', [7, 5], list("abc")),
        ("# Exported: today\n# Rows: 2\n1.5\t0\t3\n2\t1250.25\t7\n", [0, 1], [0, 1, 2]),
        ("# Rows: 2\n1.5 0 3\n2 1250.25 7\n", [0, 1], [0, 1, 2]),
        (",10,30,20\n7,1.5,0,3\n5,2,1250.25,7\n", [7, 5], [10, 30, 20]),
    ],
)
def test_a_table_may_lack_header_or_row_names(load, write, text, rows, columns):
    loaded = load(write("data.csv", text), format="table")
    assert (loaded.array().tolist(), loaded.ids(0), loaded.ids(1)) == (VALUES, rows, columns)


def test_the_gaps_of_a_table_are_missing_and_not_zero(load, write):
    path = write("data.csv", "who,a,b\nann,0,\nbob,NA,2\n")
    assert load(path, "missing", format="table").entries() == [("ann", "a", 0), ("bob", "b", 2)]
    with pytest.raises(Refusal, match="NaN at row ann, column b"):
        load(path, format="table")


@pytest.mark.parametrize("suffix", ["gz", "BZ2", "xz", "zst"])
def test_compressed_text(load, write, suffix):
    packers = {"gz": gzip.compress, "BZ2": bz2.compress, "xz": lzma.compress}
    packed = packers.get(suffix, lambda text: pa.compress(text, "zstd", asbytes=True))(joined(LINES).encode())
    assert load(write(f"data.csv.{suffix}", packed)).entries() == ENTRIES
    with pytest.raises(Refusal, match="cut short"):
        load(write(f"short.csv.{suffix}", packed[:-9]))


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["10", "9", "9223372036854775807"], [9, 10, 2**63 - 1]),
        (["10", "-3", "0"], [-3, 0, 10]),
        (["7", "007"], ["007", "7"]),
        (["1", "9223372036854775808"], ["1", "9223372036854775808"]),
        (["1", "1.5", "0x1", "NA"], ["0x1", "1", "1.5", "NA"]),
        (["東京", "Ωμέγα", "#tag"], ["#tag", "Ωμέγα", "東京"]),
    ],
)
def test_ids_survive_exactly(load, write, labels, expected):
    assert load(write("data.csv", joined([label, "x", "1"] for label in labels))).ids(0) == expected


def test_no_line_vanishes_unreported(load, write, caplog):
    assert load(write("two.txt", "1  2 3\n4 5   6\n")).entries() == [(1, 2, 3), (4, 5, 6)]
    with caplog.at_level(logging.INFO, "factorflow"):
        load(write("titled.csv", "Ratings\n" + joined(LINES + LINES[1:2])))
    assert "line 1 of" in caplog.text and "as a title: Ratings" in caplog.text
    assert "2 x 2, 3 entries, 1 duplicates summed, 0 empty rows" in caplog.text


def test_a_comment_is_no_entry_but_an_id_may_look_like_one(load, write):
    assert load(write("spaces.txt", "# Rows: 2\na x 1\n")).entries() == [("a", "x", 1)]
    for text in ("#,x,2\na,x,1\n", "#\tx\t2\na\tx\t1\n"):
        assert load(write("data.txt", text)).entries() == [("#", "x", 2), ("a", "x", 1)]


def test_a_pipe_is_refused(load, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(Refusal, match="is a pipe"):
        load(tmp_path / "pipe")


def test_a_field_may_run_over_lines(load, write):
    text = "u,i,r,review\n" + "".join(f'{n},1,2,"good,\n1,2,3\n""really"""\n' for n in range(9000))
    assert load(write("data.csv", text), memory=2**20, columns="u,i,r").ids(0) == list(range(9000))


@pytest.mark.parametrize(
    "late", ['"' + "word " * 400 + '\nmore"', '3" nail'], ids=["two lines", "stray quote"]
)
def test_a_split_file_may_have_its_first_quote_far_down(load, write, late):
    reviews = ["fine"] * 10_000 + [late] * 201 + ["fine"] * 80_000
    text = "u,i,r,review\n" + "".join(f"{n},1,2,{review}\n" for n, review in enumerate(reviews))
    loaded = load(write("data.csv", text), memory=2**22, columns="u,i,r")
    assert (loaded.matrix.entries, loaded.matrix.total) == (len(reviews), 2 * len(reviews))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "is empty"),
        ("u,i,r\n", {}, "is empty"),
        ("a,x,0\n", {}, "all zero"),
        ("a,x,1,2\n", {}, "--columns 1,2,3\n.*--format table"),
        ("a,x\nb,y\n", {}, "--columns 1,2,1.0"),
        ("0.5,1.5,2\n1.5,2.5,3\n", {}, "--format table"),
        ("u,i,r\na,x,1\n\nb,y\nc,y,1\n", {}, "data.csv, line 4: it has 2 fields"),
        ("u,i,r\na,x,1\nb,y,1,2\nc,y,1\n", {}, "line 3: it has 4 fields"),
        ("u,i,r\na,x,oops\nb,y,1\n", {}, "line 2: 'oops' is not a number"),
        ("a,x,oops\nb,x,1\na,y,1\n", {}, "line 1.*--header"),
        ("a,x,oops\na,y,1\n", {}, "line 1.*--header"),
        ("a,x,#DIV/0!\nb,x,1\n", {}, "line 1.*--header"),
        ("u,i,r\na,x,1\nb,y,1\n" * 2, {}, r"line 4: 'r' is not a number\.$"),
        ("u,i,r\na,x,1\nb,y,1\n" * 2, {"columns": "1,2,1.0"}, "line 4: it repeats the header"),
        (",u,i,r\n0,a,x,1\n", {}, r"\(unnamed, u, i, r\).*--columns u,i,r\n"),
        ("Unnamed: 0,u,i,r\n0,a,x,1\n", {}, "--columns u,i,r\n"),
        (",u,i\n0,a,7\n", {}, "--columns u,i,1.0\n"),
        ("u,i,r\na,x,\nb,y,1\n", {}, "line 2: its value is missing"),
        ("u,i,r\na,x,1\n,y,1\n", {}, "line 3: an id is missing"),
        ('u,i,r\na,x,1\nb,"y,1\nc,z,1\nd,"w,1\n', {}, "line 3: a quote"),
        ("2,2\n0,0,1\n1,1,1\n", {}, "line 1.*--skip-lines 1"),
        ("a;x;1,250\nb;y;2\n", {}, "line 1.*--decimal"),
        ("a;x;1.250\nb;y;2\n", {}, "line 1.*--decimal"),
        ("user,item\nann,x\n", {"columns": "1,2,1.0"}, "--header"),
        ("0,1,2\n5,6,9\n", {"format": "table"}, "--header"),
        ("#DIV/0!,0,3\n2,1,7\n", {"format": "table"}, "line 1.*--header"),
        ("2,#DIV/0!,3\n2,1,7\n", {"format": "table"}, "line 1.*--header"),
        (",0,3\n2.5,1,7\n", {"format": "table"}, "line 1.*--header"),
        ("nm,400,410,425,430,455,470\np,3,1,4,1,5,9\n", {"format": "table"}, "line 1.*--header"),
        ("u,i,r\na,x,1\n\0\0\0", {}, "not UTF-8 text"),
        ("u,i,r\na,x,1\n", {"encoding": "base64"}, "--encoding base64 is unknown"),
        ("id,a,b\n5,6,9\n", {"format": "table"}, "--index"),
        ("u,i,r\na,x,1\n", {"columns": "u,film,r"}, "no column 'film'. Its columns are u, i, r"),
        ("u,i,r\na,x,1\n", {"columns": "u,i"}, "u,i,1.0"),
        ("u,i,r\na,x,1\n", {"columns": "u,i,1"}, "twice"),
        ("u,i,r\na,x,1\n", {"columns": "0,1,2"}, "from 1 to 3"),
        ("u,t,r\na,soon,1\n", {"columns": "u,t:month,r"}, "line 2: a time"),
        ("u,t,r\na,20240131,1\n", {"columns": "u,t:month,r"}, "could be a date"),
        ("u,t,r\na,45322,1\n", {"columns": "u,t:month,r"}, "could be a date"),
        (",a,b\np,1,2\nq,3,4\nTotal,4,6\n", {"format": "table"}, "last row.*adds up"),
        (",a,b,Sum\np,1,2,3\nq,3,4,7\n", {"format": "table"}, "last column.*adds up"),
        ("u,i,r\na,x,-1\n", {"nonnegative": True, "transpose": True}, "-1 at u a, i x. NMF"),
        ("u,i,r\né,x,1\n".encode("cp1252"), {}, "--encoding"),
        ("u,i,r\na,x,1\n".encode("utf-16"), {}, "--encoding"),
        ("u,i,r\na,x,1\n".encode("utf-16-le"), {}, "--encoding"),
    ],
)
def test_refusals_name_the_cause(load, write, text, options, message):
    with pytest.raises(Refusal, match=message):
        load(write("data.csv", text), **options)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a;x;1,250\n", {"decimal": "comma"}, ("a", "x", 1.25)),
        ("a;x;1,250\n", {"decimal": "point"}, ("a", "x", 1250)),
        ("user,item\nann,x\n", {"columns": "1,2,2.5", "header": "yes"}, ("ann", "x", 2.5)),
        ("user,item\n7,x\n", {"columns": "2,1,1.0"}, ("x", 7, 1)),
        ("2,2\n0,0,1\n", {"skip_lines": 1}, (0, 0, 1)),
        ("a b~x~1\n", {"delimiter": "~"}, ("a b", "x", 1)),
        ("u,i,r\né,x,1\n".encode("cp1252"), {"encoding": "cp1252"}, ("é", "x", 1)),
        ("u,i,r\né,x,1\n".encode("utf-16"), {"encoding": "utf-16"}, ("é", "x", 1)),
    ],
)
def test_an_option_settles_it(load, write, text, options, expected):
    assert load(write("data.csv", text), **options).entries() == [expected]


def test_a_bad_line_deep_in_a_split_file_has_its_number(load, write):
    records = [f"{n},{n % 7},1.5\n" for n in range(200_000)]
    records[187_654] = "1,2,x\n"
    with pytest.raises(Refusal, match="line 187,656: 'x'"):
        load(write("data.csv", "u,i,r\n" + "".join(records)), memory=2**23)


def test_a_line_past_the_limit_is_refused(load, write, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE", 2**10)
    with pytest.raises(Refusal, match="longer than the limit"):
        load(write("data.csv", "a,x,1\n" + "b" * 2**11))


@pytest.mark.parametrize("time", ["1704672000", "1704672000000", "2024-01-08", "2024-01-07T23:30:00-01:00"])
def test_times_fall_into_buckets(load, write, time):
    path = write("data.csv", f"u,t,r\na,{time},1\nb,2023-12-31 23:59:59,1\n")
    found = [load(path, columns=f"u,t:{unit},r").ids(1) for unit in ("day", "week", "month", "year")]
    assert found == [
        ["2023-12-31", "2024-01-08"],
        ["2023-12-25", "2024-01-08"],
        ["2023-12", "2024-01"],
        [2023, 2024],
    ]


def test_lists_are_split(load, write):
    path = write("data.csv", 'film,title,genres\n1,"A, B",War|Drama\n2,C,\n3,D,Drama\n')
    expected = [(1, "Drama", 1), (1, "War", 1), (3, "Drama", 1)]
    assert load(path, columns="film,genres:split,1.0").entries() == expected


def test_a_cell_in_two_parts_is_summed_or_observed_twice(load, write, tmp_path):
    write("parts/part-0", "")
    write("parts/part-1", "u,i,r\na,x,3\n")
    write("parts/part-2.gz", gzip.compress(b"U,I,R\nb,x,1\n"))
    write("parts/part-3", "a,x,2\n")
    write("parts/_SUCCESS", "not data")
    write("parts/.part-1.crc", b"\xff")
    summed = load(tmp_path / "parts")
    assert (summed.entries(), summed.matrix.squares) == ([("a", "x", 5), ("b", "x", 1)], 26)
    assert load(tmp_path / "parts", "missing").entries() == [("a", "x", 2), ("a", "x", 3), ("b", "x", 1)]

    write("parts/part-4", "i,u,r\nx,a,2\n")
    with pytest.raises(Refusal, match="header differs"):
        load(tmp_path / "parts")
    (tmp_path / "parts/_temporary").mkdir()
    with pytest.raises(Refusal, match="still being written"):
        load(tmp_path / "parts")


def test_modes_are_named_before_ingesting(write):
    path = write("data.csv", "u,i,r,t\na,x,1,0\n")
    assert input_modes(path, Reading("i,t:month,u,r")) == ["i", "t", "u"]
    assert input_modes(path, Reading("u,i,r", transpose=True)) == ["i", "u"]


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("t,u\n1704672000,9\n0,7\n", "u,t:month,r"),
        ("t,u\n1704672000,9\n0,7\n", "1,2:month,3"),
        ("9,1704672000\n7,0\n", "1,2:month,3"),
        ("9,1704672000,\n7,0,4\n", "1,2:month,3"),
    ],
)
def test_ids_stream_in_order_without_values(write, text, columns):
    batches = id_batches(write("data.csv", text), Reading(columns), ["u", "t"])
    found = [[id for ids in mode for id in ids.labels[ids.codes]] for mode in zip(*batches, strict=True)]
    assert found == [[9, 7], ["2024-01", "1970-01"]]


@pytest.mark.parametrize("columns", ["", "1,2,1.0"])
def test_an_id_may_equal_the_name_of_its_column(load, write, columns):
    path = write("data.csv", "doc,word,count\nd1,apple,1\nd1,word,1\n")
    assert load(path, columns=columns).entries() == [("d1", "apple", 1), ("d1", "word", 1)]


def test_an_archive_is_to_be_unzipped(load, write, tmp_path):
    archive = shutil.make_archive(tmp_path / "data.csv", "zip", os.path.dirname(write("in/a.csv", "a,x,1")))
    with pytest.raises(Refusal, match="Unzip it"):
        load(archive)


def test_a_run_inside_a_folder_of_parts_is_told_to_go_elsewhere(load, write, tmp_path):
    write("parts/part-0", "a,x,1\n")
    (tmp_path / "parts/run").mkdir()
    with pytest.raises(Refusal, match="--out, choose one outside"):
        load(tmp_path / "parts")


def test_fractions_are_no_ids_in_parquet_either(load, tmp_path):
    pq.write_table(pa.table({"a": [1, 2], "b": [-0.5, 2], "c": [1, 2]}), path := tmp_path / "data.parquet")
    with pytest.raises(Refusal, match="fractions where ids"):
        load(path)
    assert load(path, columns="1,2,3").matrix.entries == 2
