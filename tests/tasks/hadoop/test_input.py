"""Matrices that Hadoop jobs make, against those of the local engine."""

import numpy as np
import pytest

from matrixops.ingest.folders import INGESTED
from matrixops.matrix import Matrix
from matrixops.storage.hdfs import connect
from matrixops.storage.paths import files_at
from matrixops.store import FileStore
from pipelines import Generate, Ingest

pytestmark = pytest.mark.cluster


def stored_blocks(folder):
    store = FileStore(str(folder))
    matrix = Matrix.open(store, f"{INGESTED}/matrix")
    found = [store.read(matrix.folder, "X", index) for index in range(len(matrix.cuts[0]) - 1)]
    return matrix.shape, [{name: array.tolist() for name, array in block.items()} for block in found]


def test_generate(hdfs, yarn, tmp_path):
    for out in (hdfs, tmp_path / "local"):
        Generate(rows=3000, columns=500, delta=0.05, out=out).run()
    assert yarn.kinds() == ["Generate"]
    assert stored_blocks(hdfs) == stored_blocks(tmp_path / "local")


def test_part_files_on_hdfs_are_parsed_by_a_job(hdfs, yarn, tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "parts").mkdir()
    for part in range(3):
        text = "".join(f"user{u}\titem{i}\t{v}\n" for u, i, v in rng.integers(1, 40, (200, 3)))
        (tmp_path / f"parts/part-{part:05d}").write_text(text)
        with connect(hdfs).create(f"{hdfs}/parts/part-{part:05d}") as file:
            file.write(text.encode())
    for root in (hdfs, tmp_path):
        Ingest(data=f"{root}/parts", out=f"{root}/x").run()
    assert yarn.kinds()[0] == "Parse"
    assert stored_blocks(f"{hdfs}/x") == stored_blocks(tmp_path / "x")


def test_raw_text_in_partitions_is_counted_and_filtered_by_jobs(hdfs, yarn, tmp_path):
    rng, words = np.random.default_rng(0), [f"word{n}" for n in range(300)]
    for day in (1, 2, 3):
        text = "body\n" + "".join(f"the {' '.join(rng.choice(words, 9))}\n" for _ in range(40))
        for root in (hdfs, str(tmp_path)):
            files_at(root).mkdir(folder := f"{root}/lake/dt=2024-01-0{day}")
            with files_at(root).create(f"{folder}/part-0.csv") as file:
                file.write(text.encode())
    options = {"columns": "body:words", "partitions": "dt<2024-01-03", "keep_columns": 50}
    for root in (hdfs, tmp_path):
        (task := Ingest(data=f"{root}/la*", out=f"{root}/x", **options)).run()
        assert task.announcement().startswith("80 x 50 ")
    both = [f"{hdfs}/lake/dt=2024-01-0{day}" for day in (1, 2)]
    (task := Ingest(data=both, columns="dt,body:words", column_entries="1", out=f"{tmp_path}/y")).run()
    assert task.announcement().startswith("2 x ")
    assert {"Parse", "Measure", "Filter"} <= set(yarn.kinds())
    assert stored_blocks(f"{hdfs}/x") == stored_blocks(tmp_path / "x")
