"""Partitions, patterns, several paths and JSON lines."""

import gzip
import json

import luigi
import pandas as pd
import pytest

import pipelines
from matrixops.errors import Refusal
from matrixops.ingest import Reading, fingerprint

PLAYS = pd.DataFrame(
    [("ann", "x", 1, "2024-01-31", 9), ("bob", "y", 2, "2024-01-31", 10), ("ann", "y", 4, "2024-02-01", 9)],
    columns=["user", "song", "n", "dt", "hour"],
)
WRITERS = {
    "part-0.parquet": lambda part, path: part.to_parquet(path, index=False),
    "part-0.csv": lambda part, path: part.to_csv(path, index=False),
    "part-0.json.gz": lambda part, path: part.to_json(path, orient="records", lines=True),
    "part-00000": lambda part, path: part.to_json(path, orient="records", lines=True),
}


def save(root, plays=PLAYS, name="part-0.parquet"):
    for (day, hour), part in plays.groupby(["dt", "hour"]):
        (folder := root / f"dt={day}/hour={hour}").mkdir(parents=True)
        WRITERS[name](part.drop(columns=["dt", "hour"]), folder / name)
    (root / "_SUCCESS").touch()
    return str(root)


@pytest.mark.parametrize("name", WRITERS)
def test_the_keys_of_partitions_are_columns(load, tmp_path, name):
    lake = save(tmp_path / "lake", name=name)
    assert load(lake).entries() == [("ann", "x", 1), ("ann", "y", 4), ("bob", "y", 2)]
    expected = [("ann", "2024-01", 9, 1), ("ann", "2024-02", 9, 4), ("bob", "2024-01", 10, 2)]
    for source in (lake, f"{lake}/dt=*", f"{lake}/**/part*", f"{lake}/dt=2024-01-31, {lake}/dt=2024-0?-*"):
        assert load(source, columns="user,dt:month,hour,n").entries() == expected


def test_hive_tables_have_no_header_and_escape_their_keys(load, write, tmp_path):
    write("table/city=S%C3%A3o%20Paulo/000000_0", "1\x01a\x012\n")
    assert load(tmp_path / "table", columns="1,city,3").entries() == [(1, "São Paulo", 2)]
    write("table/city=__HIVE_DEFAULT_PARTITION__/000000_0", "1\x01a\x012\n")
    with pytest.raises(Refusal, match="its partition has no city"):
        load(tmp_path / "table", columns="1,city,3")


@pytest.mark.parametrize(
    ("partitions", "total"), [("dt<=2024-01-31", 3), ("hour<10", 5), ("dt=2024-01-31, hour!=9", 2)]
)
def test_partitions_are_filtered(load, tmp_path, partitions, total):
    assert load(save(tmp_path / "lake"), partitions=partitions).matrix.total == total


@pytest.mark.parametrize(
    ("partitions", "message"),
    [("day=1", "in no folder day="), ("dt>2030", "no part files with dt>2030"), ("dt", "takes conditions")],
)
def test_a_filter_that_cannot_work_is_refused(load, tmp_path, partitions, message):
    with pytest.raises(Refusal, match=message):
        load(save(tmp_path / "lake"), partitions=partitions)


def test_tomorrow_does_not_change_today(tmp_path):
    lake, today = save(tmp_path / "lake"), Reading(partitions="dt<=2024-02-01")
    before = fingerprint(lake, today), fingerprint(lake, Reading())
    save(tmp_path / "lake", PLAYS.assign(dt="2024-02-02"))
    (tmp_path / "lake/_temporary").mkdir()
    assert fingerprint(lake, today) == before[0]
    with pytest.raises(Refusal, match="still being written"):
        fingerprint(lake, Reading())
    (tmp_path / "lake/_temporary").rmdir()
    assert fingerprint(lake, Reading()) != before[1]
    (tmp_path / "lake/dt=2024-01-31").rename(tmp_path / "lake/dt=2024-01-30")
    assert fingerprint(lake, today) != before[0]


@pytest.mark.parametrize(
    "log", ["_delta_log/0.json", ".hoodie/hoodie.properties", "metadata/v1.metadata.json"]
)
def test_a_table_with_a_log_is_refused(load, write, tmp_path, log):
    lake = save(tmp_path / "lake")
    write(f"lake/{log}", "{}")
    for source in (lake, f"{lake}/dt=2024-02-01", f"{lake}/dt=*/*/*.parquet"):
        with pytest.raises(Refusal, match=f"it holds {log.split('/')[0]}"):
            load(source)


def test_nothing_counts_twice(load, write, tmp_path):
    for name in ("x.csv", "x.csv~", "x.csv.bak", "odd[1].csv"):
        path = write(f"parts/{name}", "a,x,1\n")
    assert load(tmp_path / "parts").matrix.total == 2
    assert load(path).matrix.total == 1
    with pytest.raises(Refusal, match="nowhere does not exist"):
        load(f"{path}, {tmp_path}/nowhere")
    write("parts/x.csv.gz", gzip.compress(b"a,x,1\n"))
    with pytest.raises(Refusal, match="compressed twin"):
        load(tmp_path / "parts")


def test_json_lines_need_only_agree_on_the_chosen_fields(load, write):
    lines = [{"u": 1, "day": "2024-01-31", "tags": ["a", "b"], "n": 5, "more": 1}] * 3000
    lines += [{"n": 0.5, "tags": ["b"], "day": "2024-02-01", "u": 2, "more": {"x": []}}]
    text = "".join(json.dumps(line) + "\n" for line in lines)
    expected = [(1, "a", "2024-01-31", 15000), (1, "b", "2024-01-31", 15000), (2, "b", "2024-02-01", 0.5)]
    assert load(write("x.jsonl", text), columns="u,tags:split,day,n").entries() == expected
    with pytest.raises(Refusal, match="line 3,003: an id is missing"):
        load(write("x.jsonl", text + '\n{"n": 1, "day": "x"}\n'), columns="u,day,n")
    with pytest.raises(Refusal, match="have no order.*from item, n, user"):
        load(write("x.jsonl", '{"item": 1, "n": 5, "user": 2}\n'))
    with pytest.raises(Refusal, match="line 1: JSON lines have an object on each line"):
        load(write("x.json", json.dumps(lines[:2], indent=1)))


class Day(luigi.ExternalTask):
    path = luigi.Parameter()

    def output(self):
        return luigi.LocalTarget(self.path)


class Week(pipelines.Ingest):
    days = luigi.ListParameter()

    def requires(self):
        return [Day(day) for day in self.days]


def test_several_paths_are_one_input(command, tmp_path):
    lake = save(tmp_path / "lake")
    days = [f"{lake}/dt=2024-01-31", f"{lake}/dt=2024-02-01"]
    done = command(
        "Ingest", "--data", days[0], "--data", "lake/dt=2024-02-*", "--columns", "user,dt,n", "--out", "a"
    )
    assert "2 x 2 with 3 entries" in done.stdout
    for task in (
        pipelines.Ingest(data=days, out=str(tmp_path / "b")),
        Week(days=days, out=str(tmp_path / "c")),
    ):
        task.run()
        assert task.complete() and "2 x 2 with 3 entries" in task.announcement()


def test_what_is_missing_is_named(tmp_path):
    lake, out = save(tmp_path / "lake"), str(tmp_path / "out")
    with pytest.raises(Refusal, match=r"lake/x\* does not exist"):
        pipelines.Ingest(data=f"{lake}/x*", out=out).run()
    with pytest.raises(Refusal, match="^/nowhere.csv does not exist"):
        pipelines.Ingest(data=f"{lake}/dt*", names="/nowhere.csv", out=out).run()
