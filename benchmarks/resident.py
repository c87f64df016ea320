"""Resident workers on the real cluster, through the command, beside Spark's ALS and the local engine."""

import re
import shutil
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dask
import numpy as np
from distributed import LocalCluster

import pipelines
from benchmarks import spark
from benchmarks.inputs import Entries, ratings, scattered
from benchmarks.measuring import ROOT, THREADS, Row, Run, call, luigi, run
from benchmarks.ratings import CLOSE, RANK
from matrixops.ingest import Reading
from matrixops.phases import Limits
from matrixops.storage.hdfs import connect
from matrixops.store import FileStore
from pipelines.fitting.loop import Fitting
from pipelines.fitting.solver import Setup
from pipelines.models.nmf import NMFModel
from tasks.engines.dask.engine import DaskEngine
from tasks.engines.hadoop.settings import Settings
from tasks.engines.local import LocalEngine
from tasks.engines.session import Monitor

HDFS = "hdfs:///tmp/factorflow-benchmark"
MU = {"rank": 8, "init": "random", "solver": "mu", "tol": 0}


def _on_hadoop(task: str, folder: Path, workers: int | None = THREADS, **options: Any) -> Run:
    """As many workers as Spark has executors, unless they are left to us."""
    (folder / "luigi.cfg").write_text(f"[hadoop]\nworkers = {workers or ''}\n")
    connect(HDFS).remove(out := f"{HDFS}/run")
    return luigi(task, out, {"LUIGI_CONFIG_PATH": str(folder / "luigi.cfg")}, resumes=True, **options)


def _upload(entries: Entries, folder: Path, name: str) -> tuple[Path, str]:
    path, files = entries.write(folder / name), connect(HDFS)
    files.remove(url := f"{HDFS}/{name}")
    with open(path, "rb") as source, files.create(url) as target:
        shutil.copyfileobj(source, target)
    return path, url


def _paces(work: str, task: str, folder: Path, spark_seconds: float | None = None, **options: Any) -> Row:
    ours, local = _on_hadoop(task, folder, **options).pace(), luigi(task, folder / "run", **options).pace()
    row = {"Work": work, "On Hadoop, s": ours, "Local, s": local, "Hadoop / local": ours / local}
    return row | (
        {"Spark, s": spark_seconds, "Spark / Hadoop": spark_seconds / ours} if spark_seconds else {}
    )


def iterations(folder: Path, size: float) -> Iterator[Row]:
    path, url = _upload(scattered((round(2**20 * size), 2**11), round(2**24 * size)), folder, "tall.txt")
    theirs = call(spark.iteration, url, MU["rank"], False).value
    yield _paces(
        "NMF, 16.7M entries", "NMF", folder, theirs, data=path, columns="1,2,3", iterations=100, **MU
    )

    luigi("Generate", data := folder / "table-3", rows=round(2**22 * size), columns=2**12, density=2**-7)
    yield _paces("NMF, Table III", "NMF", folder, data=data, iterations=40, **MU)

    options = {"data": ratings(size)[0].write(folder / "ratings.txt"), "columns": "1,2,3", "tol": 0}
    yield _paces(
        "FlexiFaCT, 10M ratings", "FlexiFaCT", folder, rank=RANK, biases=True, iterations=50, **options
    )

    shape = round(200_000 * size), round(50_000 * size)
    plays = scattered(shape, round(10**7 * size), skew=2)
    path, url = _upload(plays._replace(values=np.floor(plays.values**-0.7)), folder, "plays.txt")
    theirs, options = (
        call(spark.iteration, url, 32, True).value,
        options | {"data": path, "alpha": 3, "l2": 20},
    )
    yield _paces("ImplicitALS, 10M plays", "ImplicitALS", folder, theirs, rank=32, iterations=20, **options)


def commands(folder: Path, size: float) -> Iterator[Row]:
    def row(work: str, fit: Run, peer: str, seconds: float) -> Row:
        applications = len(re.findall(r" as application_", fit.text))
        figures = {"Ours, s": fit.seconds, "Applications": applications, "Beside": peer, "Its s": seconds}
        return {"Work": work} | figures | {"Ours / its": fit.seconds / seconds}

    def median(runs: list[Run]) -> Run:
        return sorted(runs, key=lambda each: each.seconds)[len(runs) // 2]

    (line := folder / "line.txt").write_text("line\n")
    job = ["hadoop", "jar", Settings.read().streaming_jar, "-D", "mapreduce.job.maps=1", "-numReduceTasks", 0]
    run("hadoop", "fs", "-put", "-f", line, "/line.txt")
    idle = median(
        [run(*job, "-input", "/line.txt", "-output", f"{HDFS}/{n}", "-mapper", "cat") for n in range(3)]
    )
    fits = [_on_hadoop("NMF", folder, None, data=ROOT / "examples/recipes.csv", rank=4) for _ in range(3)]
    yield row("Default NMF of the recipes", median(fits), "a job that does nothing", idle.seconds)

    training, test = ratings(size)
    (path, url), (_, held) = _upload(training, folder, "training.txt"), _upload(test, folder, "test.txt")
    theirs = call(spark.held_out_error, url, held, RANK)
    (target, scoring), options = theirs.value, {"columns": "1,2,3", "rank": RANK, "biases": True}

    def error(out: Any) -> float:
        return test.rmse(pipelines.load(out).predict(*test.indices))

    for epochs in range(1, 30):
        luigi("FlexiFaCT", folder / "run", resumes=epochs > 1, data=path, iterations=epochs, **options)
        if error(folder / "run") <= target * CLOSE:
            break
    fit = median([_on_hadoop("FlexiFaCT", folder, data=url, iterations=epochs, **options) for _ in range(3)])
    work = f"FlexiFaCT to RMSE {error(f'{HDFS}/run'):.4f}"
    yield row(work, fit, f"Spark's ALS to {target:.4f}", theirs.seconds - scoring)


def rounds(folder: Path, size: float) -> Iterator[Row]:
    """On a Dask cluster of this machine, since its YARN has no room for 32 JVMs. Blocks follow the budget."""
    luigi("Generate", data := folder / "tall", rows=round(2**20 * size), columns=2**11, density=2**-7)
    options = dict.fromkeys(("dashboard_address", "worker_dashboard_address"), "127.0.0.1:0")
    options |= {"host": "127.0.0.1", "local_directory": str(folder)}
    with LocalCluster(n_workers=0, threads_per_worker=1, memory_limit=0, **options) as cluster:
        for workers in 2, 8, 32:
            cluster.scale(workers)
            cluster.wait_for_workers(workers)
            for memory in 2**31, 2**24:
                with dask.config.set({"scheduler-address": cluster.scheduler_address}):
                    yield {"Workers": workers} | _round(data, folder / f"{workers}-{memory}", memory)


def _round(data: Path, out: Path, memory: int) -> Row:
    """The scheduler is in this process, as it is on Hadoop, so its time counts as the driver's."""
    out.mkdir()
    engine, marks = DaskEngine(LocalEngine(1, 2**31), Monitor()), []
    setup = Setup(str(data), Reading(), Limits(memory), 0)

    def mark(*_: object) -> None:
        moved = sum(cost["shuffled"] for cost in session.costs.values())
        marks.append((time.perf_counter(), time.process_time(), moved))

    with engine.session(FileStore(str(out))) as session, Fitting(session, NMFModel.of(MU), setup) as fit:
        fit.advance(13, mark)
    seconds, driver, moved = map(statistics.median, np.diff(marks[2:-1], axis=0).T)
    figures = {"Round, ms": 1000 * seconds, "Driver's CPU, ms": 1000 * driver, "Moved, MB": moved / 1e6}
    return {"Blocks": len(fit.solver.matrix.cuts[0]) - 1} | figures
