"""Spark's ALS on the same YARN, with two executors of one core. Its other settings are the defaults."""

import math
import os
import sys
from pathlib import Path
from typing import Any

from benchmarks.measuring import THREADS, timed


def _session() -> Any:
    import pyspark
    from pyspark.sql import SparkSession

    os.environ["PYSPARK_PYTHON"] = sys.executable
    settings = {
        "spark.yarn.jars": f"local:{Path(pyspark.__file__).parent}/jars/*",
        "spark.yarn.populateHadoopClasspath": "false",
        "spark.executor.instances": THREADS,
        "spark.executor.cores": 1,
        "spark.executor.memory": "3g",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "ERROR",
    }
    return SparkSession.builder.master("yarn").config(map=settings).getOrCreate()


def _entries(spark: Any, path: str) -> Any:
    return spark.read.csv(path, "user INT, item INT, rating FLOAT", sep=" ")


def iteration(path: str, rank: int, is_implicit: bool) -> float:
    """The difference between fits of one and of three iterations, after a small one that warms the JVMs."""
    from pyspark.ml.recommendation import ALS

    with _session() as spark:
        data = _entries(spark, path).cache()
        data.count()

        def fit(entries: Any, iterations: int) -> float:
            model = ALS(rank=rank, maxIter=iterations, implicitPrefs=is_implicit, seed=0)
            return timed(lambda: model.fit(entries))

        fit(data.sample(0.02, seed=0), 2)
        three = fit(data, 3)
        return (three - fit(data, 1)) / 2


def held_out_error(path: str, held: str, rank: int) -> tuple[float, float]:
    """The RMSE after a default fit, and the seconds that measuring it took."""
    from pyspark.ml.recommendation import ALS

    with _session() as spark:
        model, errors = ALS(rank=rank, seed=0, coldStartStrategy="drop").fit(_entries(spark, path)), []
        squares = model.transform(_entries(spark, held)).selectExpr("avg(pow(prediction - rating, 2))")
        seconds = timed(lambda: errors.append(squares.first()[0]))
        return math.sqrt(errors[0]), seconds
