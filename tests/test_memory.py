"""The peak private memory of real commands, against --memory."""

import gzip
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from scipy import sparse

import pipelines
from matrixops.budget import MB, parse_size

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

OVERHEAD = 300 * MB  # the interpreter and the libraries, as docs/memory.md states
LUIGI = [Path(sys.executable).with_name("luigi"), "--module", "pipelines"]


def watch(folder, memory, *arguments):
    """Runs a command, checks its peak, and returns its exit status and what it printed."""
    peak, log = 0, folder / "log"
    words = [*LUIGI, *map(str, arguments), "--memory", memory, "--threads", "4"]
    with log.open("w") as file, subprocess.Popen(words, cwd=folder, stdout=file, stderr=file) as process:
        while process.poll() is None:
            if found := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak = max(peak, 1024 * int(found[1]))
            time.sleep(0.005)
    print(f"PEAK {peak // MB} MB of {memory}, status {process.returncode}:", *arguments)
    assert 0 < peak <= parse_size(memory) + OVERHEAD, log.read_text()
    return process.returncode, log.read_text()


def fits(folder, memory, *arguments):
    status, log = watch(folder, memory, *arguments)
    assert status == 0, log
    return log


def is_refused(folder, memory, *arguments):
    """Returns the size that the refusal asks for."""
    status, log = watch(folder, memory, *arguments)
    assert status != 0 and "Traceback" not in log, log
    return re.search(r"Use --memory (\d+[MG]B)", log)[1]


def write_csv(path, **columns):
    pyarrow.csv.write_csv(pa.table(columns), path)


@pytest.mark.parametrize("millions", [10, pytest.param(50, marks=pytest.mark.long)])
def test_equal_lines_are_summed_within_the_budget(tmp_path, millions):
    (tmp_path / "same.csv.gz").write_bytes(gzip.compress(b"1,1,1\n" * 10**6) * millions)
    log = fits(tmp_path, "64MB", "NMF", "--data", "same.csv.gz", "--rank", 1, "--out", "run")
    assert f"{millions * 10**6 - 1:,} duplicates summed" in log
    F, G = map(pipelines.load(tmp_path / "run").factors.get, "FG")
    assert (F @ G.T).item() == pytest.approx(millions * 10**6)


def test_a_row_that_cannot_fit_is_refused_with_a_size_that_does(tmp_path):
    count = 2 * 10**6
    write_csv(tmp_path / "x.csv", u=np.ones(count, int), i=np.arange(count) % 1000, r=np.ones(count))
    command = "Ingest", "--data", "x.csv", "--out", "data"  # which keeps duplicates
    fits(tmp_path, is_refused(tmp_path, "64MB", *command), *command)


@pytest.mark.parametrize(
    ("count", "memory"), [(10**6, "64MB"), pytest.param(5 * 10**6, "256MB", marks=pytest.mark.long)]
)
def test_too_many_ids_are_refused_with_a_size_that_does(tmp_path, count, memory):
    users = np.char.add("user-", np.arange(count).astype(str))
    write_csv(tmp_path / "x.csv", u=users, i=np.arange(count) % 100, r=np.ones(count))
    command = "NMF", "--data", "x.csv", "--columns", "u,i,r", "--rank", 1, "--iterations", 1, "--out", "run"
    fits(tmp_path, is_refused(tmp_path, memory, *command), *command)
    command = "Predict", "--model", "run", "--data", "x.csv", "--out", "scores.parquet"
    fits(tmp_path, is_refused(tmp_path, memory, *command), *command)


@pytest.mark.parametrize(
    ("rank", "memory"), [(1024, "32MB"), pytest.param(4096, "256MB", marks=pytest.mark.long)]
)
def test_too_high_a_rank_is_refused_with_a_size_that_does(tmp_path, rank, memory):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).random((96, 59)))
    command = "NMF", "--data", "x.npy", "--rank", rank, "--iterations", 1, "--out", "run"
    fits(tmp_path, is_refused(tmp_path, memory, *command), *command)


@pytest.mark.parametrize("line", ["2000000000 1 1", "1 2000000000 1", "1 1 2000000000 1"])
def test_a_huge_index_is_refused_in_any_mode(tmp_path, line):
    (tmp_path / "x.tns").write_text(f"{line.replace('2000000000', '1')}\n{line}\n")
    assert parse_size(is_refused(tmp_path, "128MB", "Ingest", "--data", "x.tns", "--out", "data")) > 2**34


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Inputs and factors of several times the budget."""
    folder, random = tmp_path_factory.mktemp("large"), np.random.default_rng(0)
    count = 12 * 10**6
    u, i = random.integers(600_000, size=count), (300_000 * random.random(count) ** 2).astype(int)
    t, r = random.integers(50, size=count), random.integers(1, 6, size=count)
    write_csv(folder / "x.csv", u=u, i=i, t=t, r=r)
    for name, columns in {"matrix": "u,i,r", "tensor": "u,i,t,r"}.items():
        fits(folder, "128MB", "Ingest", "--data", "x.csv", "--columns", columns, "--out", name)
    X = sparse.csr_array((r.astype(float), (u, i)))
    for format in ("csr", "csc", "coo"):
        sparse.save_npz(folder / f"{format}.npz", X.asformat(format), compressed=False)
    np.save(folder / "dense.npy", random.random((40_000, 1000)))
    return folder


@pytest.mark.long
@pytest.mark.parametrize(
    "command",
    [
        "Ingest --data csr.npz",
        "Ingest --data csc.npz",
        "Ingest --data coo.npz --weighting tfidf",
        "Ingest --data dense.npy --transpose",
        "Generate --rows 1000000 --columns 100000 --entries 30000000 --rank 4",
        "NMF --data matrix --rank 32 --iterations 2",
        "NMF --data matrix --rank 32 --iterations 2 --loss kl --init random",
        "NMF --data matrix --rank 8 --iterations 1 --solver mu --plan stepwise --init random",
        "NMF --data dense.npy --rank 32 --iterations 2",
        "NMF --data matrix --rank 8 --iterations 2 --absent missing --init random",
        "ConsensusNMF --data matrix --rank 4 --restarts 4 --iterations 2",
        "CP --data tensor --rank 8 --iterations 2 --loss kl --init random",
        "ConvexNMF --data matrix --rank 8 --iterations 2",
        "TriFactorization --data matrix --rank 8 --iterations 2",
        "CP --data tensor --rank 8 --iterations 2",
        "FlexiFaCT --data tensor --rank 32 --iterations 2",
        "SelectRank --data matrix --ranks 4,8 --iterations 2",
    ],
)
def test_a_command_keeps_to_the_budget(large, tmp_path, command):
    fits(large, "128MB", *command.split(), "--out", tmp_path / "run")


@pytest.mark.long
@pytest.mark.parametrize("model", ["NMF", "FlexiFaCT"])
def test_serving_keeps_to_the_budget(large, tmp_path, model):
    run, data = tmp_path / "run", ("--data", "x.csv", "--columns", "u,i,r")
    fits(large, "128MB", model, *data, "--rank", 8, "--iterations", 1, "--out", run)
    for task in ("Predict", "Transform"):
        fits(large, "128MB", task, "--model", run, *data, "--out", tmp_path / f"{task}.parquet")


@pytest.mark.long
@pytest.mark.parametrize(("columns", "top"), [("u,t,r", 20), ("t,i,r", 50_000)])
def test_recommending_keeps_to_the_budget(large, tmp_path, columns, top):
    run, data = tmp_path / "run", ("--data", "x.csv", "--columns", columns)
    fits(large, "128MB", "NMF", *data, "--rank", 8, "--iterations", 1, "--out", run)
    fits(large, "128MB", "Recommend", "--model", run, "--top", top, "--out", tmp_path / "lists.parquet")
