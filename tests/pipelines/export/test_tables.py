import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from pipelines import NMF
from pipelines.fitting import goals
from pipelines.results.export import tables
from pipelines.results.export.tables import as_text

MEMBERSHIPS = {"NMF": "F", "ConvexNMF": "G", "TriFactorization": "FG", "FlexiFaCT": "", "CP": ""}


def read(path, **options):
    if path.suffix == ".parquet":
        return pd.read_parquet(path)
    return pd.read_csv(path, float_precision="round_trip", **options)


def counts(rows, columns, density=0.2):
    return sparse.random_array((rows, columns), density=density, rng=0, format="csr")


@pytest.mark.parametrize("model", MEMBERSHIPS)
def test_tables_hold_the_ids_and_exactly_the_arrays(example, model):
    result, run = example(model)
    for name, factor in run.factors.items():
        table = read(result / f"{name}.csv")
        headings = ["bias"] if name.endswith("_bias") else [f"component_{k}" for k in range(4)]
        assert list(table) == ["id", *headings]
        assert table["id"].tolist() == run.ids[name].tolist()
        assert np.array_equal(table[headings].to_numpy(factor.dtype), np.load(result / f"{name}.npy"))
    assert sorted(path.name for path in result.iterdir()) == sorted(run.summary["files"])


@pytest.mark.parametrize("model", MEMBERSHIPS)
def test_a_label_is_the_largest_entry_of_its_row(example, model):
    result, run = example(model)
    assert {path.name[0] for path in result.glob("*_labels.csv")} == set(MEMBERSHIPS[model])
    for name in MEMBERSHIPS[model]:
        labels, expected = read(result / f"{name}_labels.csv"), run.factors[name].argmax(axis=1)
        assert labels.to_dict("list") == {"id": run.ids[name].tolist(), "cluster": expected.tolist()}
        assert run.summary["clusters"][name] == np.bincount(expected).tolist()


def test_an_empty_row_keeps_its_place_and_has_no_label(fit, tmp_path):
    X = counts(30, 20, 0.5).toarray()
    X[7] = 0
    run = fit(NMF, X, rank=4, out=tmp_path / "run")
    labels = read(tmp_path / "run/result/F_labels.csv")
    assert labels["id"][labels["cluster"].isna()].tolist() == [7]
    assert sum(run.summary["clusters"]["F"]) == 29


@pytest.mark.parametrize(("rows", "suffix"), [(25_000, "csv"), (25_001, "parquet")])
def test_a_table_of_over_100_000_values_is_parquet(fit, tmp_path, rows, suffix):
    (names := tmp_path / "names").write_text("".join(f"r{n}\tRow {n}\n" for n in range(rows)))
    options = {"rank": 4, "iterations": 2, "memory": "4MB", "row_names": str(names)}
    run = fit(NMF, counts(rows, 20), out=tmp_path / "run", **options)
    assert {path.name for path in tmp_path.glob("run/result/F.*")} == {"F.npy", f"F.{suffix}"}
    table = read(tmp_path / f"run/result/F.{suffix}")
    assert table["id"].tolist() == [f"r{n}" for n in range(rows)]
    assert table["name"].tolist() == [f"Row {n}" for n in range(rows)]
    assert np.array_equal(table.iloc[:, 2:], run.factors["F"])


def test_a_huge_factor_gets_a_table_only_if_it_has_ids(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "COPIED_VALUES", 50)
    (names := tmp_path / "names").write_text("\n".join("abcdefghijklmnopqrst"))
    fit(NMF, counts(30, 20), rank=4, column_names=str(names), out=tmp_path / "run")
    assert {path.name for path in tmp_path.glob("run/result/?.*")} == {"F.npy", "G.npy", "G.csv"}


def test_ids_that_look_like_formulas_stay_text_and_are_kept_exactly(fit, named, tmp_path):
    formulas, plain = ["=1+1", "+A1", "-A1*2", "@SUM(A1)", "＝1+1"], ["-5", "007", 'a,"b"', "x=1", "東京"]
    run = fit(NMF, named(formulas + plain), rank=2, out=tmp_path / "run")
    for table, columns in {"F": ["id"], "G": ["id"], "F_labels": ["id"], "top": ["id", "name"]}.items():
        shown = read(tmp_path / f"run/result/{table}.csv", dtype=str)
        exact = read(tmp_path / f"run/result/{table}.parquet")
        for column in columns:
            assert set(shown[column]) == {*plain, *(f"'{text}" for text in formulas)}
            assert set(exact[column]) == set(run.ids["F"]) == {*plain, *formulas}


def test_leading_blanks_do_not_hide_a_formula():
    texts = np.array([" =1", "\t1", "\r1", "-1.5e3", "+7", "", "a-b"], object)
    assert as_text(texts).tolist() == ["' =1", "'\t1", "'\r1", *texts[3:]]


def test_export_never_holds_a_whole_factor(fit, tmp_path, monkeypatch):
    export, peaks = goals.export, []

    def traced(*arguments):
        tracemalloc.start()
        export(*arguments)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()

    options = {"rank": 4, "iterations": 1, "init": "random", "memory": "8MB"}
    fit(NMF, counts(30_000, 20), **options)  # so that imports and compiling are not counted
    monkeypatch.setattr(goals, "export", traced)
    F = fit(NMF, counts(400_000, 20, 0.05), out=tmp_path / "run", **options).factors["F"]
    assert peaks[0] < F.nbytes / 4
    assert np.array_equal(read(tmp_path / "run/result/F.parquet").iloc[:, 1:], F)
