"""FlexiFaCT on ratings: how soon it reaches its peers' held-out error, and its error on MovieLens."""

import math
import re
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.csv
import scipy.sparse

from benchmarks.inputs import public, ratings
from benchmarks.measuring import THREADS, Row, call, luigi, median_run, run, summary, timed

RANK = 48
LIBMF_PENALTIES = (0.1, 0.05)  # its default, and one that suits these ratings better
LIBMF_EPOCH = r"(?m)^ +(\d+) +\d\.\d+ "
CLOSE = 1.001  # an error within this of a target has reached it


def _rmse(folder: Path, test: Path, values: np.ndarray, **options: Any) -> float:
    luigi("Predict", out := folder / "predicted.csv", model=folder / "run", data=test, **options)
    return math.sqrt(np.mean((pyarrow.csv.read_csv(out)["prediction"].to_numpy() - values) ** 2))


def _row(program: str, epochs: int, rmse: float, fitting: float, whole: float, megabytes: int) -> Row:
    figures = {"Epochs": epochs, "RMSE": f"{rmse:.4f}", "Epochs, s": fitting, "Whole command, s": whole}
    return {"Program": program} | figures | {"MB": megabytes}


def against_peers(folder: Path, size: float) -> Iterator[Row]:
    training, test = ratings(size)
    data, held = training.write(folder / "training.txt"), test.write(folder / "test.txt")
    scipy.sparse.save_npz(folder / "training.npz", training.sparse(), compressed=False)
    options = {"data": data, "columns": "1,2,3", "rank": RANK, "biases": True}

    def ours(name: str, **limit: int) -> tuple[float, Row]:
        fit = median_run(partial(luigi, "FlexiFaCT", folder / "run", **options, **limit))
        done, rmse = summary(folder / "run"), _rmse(folder, held, test.values)
        fitting = sum(cost["seconds"] for job, cost in done["costs"].items() if job.startswith("Subepoch"))
        return rmse, _row(
            name, done["iterations"] + done["closing_epochs"], rmse, fitting, fit.seconds, fit.megabytes
        )

    best, converged = ours("FlexiFaCT, to its own end")
    yield converged
    rivals = [_libmf(data, held, l2) for l2 in LIBMF_PENALTIES if shutil.which("mf-train")]
    errors = [math.inf]  # after each number of epochs
    for rival in sorted([*rivals, _cmfrec(folder, held)], key=lambda row: row["RMSE"], reverse=True):
        yield rival
        if (target := float(rival["RMSE"]) * CLOSE) < best:
            continue
        while errors[-1] > target:
            luigi("FlexiFaCT", folder / "run", resumes=len(errors) > 1, iterations=len(errors), **options)
            errors.append(_rmse(folder, held, test.values))
        row = ours("FlexiFaCT, to that error", iterations=len(errors) - 1)[1]
        yield row | {
            "Ratios": " and ".join(
                f"{rival[key] / row[key]:.1f}" for key in ("Epochs, s", "Whole command, s")
            )
        }


def _libmf(data: Path, held: Path, l2: float) -> Row:
    """Timed without validation, up to the first of 20 epochs that comes close to its best held-out error."""
    train = partial(run, "mf-train", "-k", RANK, "-s", THREADS, "-l2", l2)
    model = data.with_name("libmf.model")
    errors = list(map(float, re.findall(r"(?m)^ +\d+ +\S+ +(\S+) ", train("-p", held, data, model).text)))
    epochs = max(next(n for n, error in enumerate(errors, 1) if error <= min(errors) * CLOSE), 4)
    fit = median_run(partial(train, "-t", epochs, data, model))
    return _row(
        f"LIBMF, l2 {l2}", epochs, min(errors), epochs * fit.pace(LIBMF_EPOCH), fit.seconds, fit.megabytes
    )


def fit_cmfrec(data: str, held: str) -> tuple[int, float, float]:
    from cmfrec import CMF

    model, X = (
        CMF(k=RANK, nthreads=THREADS, verbose=False),
        scipy.sparse.coo_matrix(scipy.sparse.load_npz(data)),
    )
    seconds, (*cells, values) = timed(lambda: model.fit(X)), np.loadtxt(held).T
    return model.niter, math.sqrt(np.mean((model.predict(*np.array(cells, int)) - values) ** 2)), seconds


def _cmfrec(folder: Path, held: Path) -> Row:
    fit = call(fit_cmfrec, folder / "training.npz", held)
    return _row("cmfrec", *fit.value, fit.seconds, fit.megabytes)


def movielens(folder: Path, _: float) -> Iterator[Row]:
    """Every tenth row of ml-latest-small is held out."""
    heading, *lines = public("ml-latest-small/ratings.csv").read_text().splitlines(keepends=True)
    (data := folder / "training.csv").write_text("".join([heading, *np.delete(lines, np.s_[9::10])]))
    (held := folder / "test.csv").write_text("".join([heading, *lines[9::10]]))
    values = np.loadtxt(held, delimiter=",", skiprows=1)[:, 2]
    genres = {"coupled": public("ml-latest-small/movies.csv"), "coupled_columns": "movieId,genres:split,1.0"}
    movies = pyarrow.csv.read_csv(genres["coupled"]).to_pylist()
    decades = [(movie["movieId"], *re.findall(r"\((\d{3})\d\)\s*$", movie["title"])) for movie in movies]
    lines = [f"{id},{decade[0]}0\n" for id, *decade in decades if decade]
    (folder / "decades.csv").write_text("".join(["movieId,decade\n", *lines]))
    three = {
        "coupled": [genres["coupled"], folder / "decades.csv", public("ml-latest-small/tags.csv")],
        "coupled_columns": [genres["coupled_columns"], "movieId,decade,1.0", "userId,tag,1.0"],
    }
    sides = {"RMSE alone": {}, "Coupled with genres": genres, "With genres, decades and users' tags": three}
    for name, month in {"user × movie": "", "user × movie × month": "timestamp:month,"}.items():
        row: Row = {"Data": name}
        for heading, side in sides.items():
            luigi(
                "FlexiFaCT",
                folder / "run",
                data=data,
                columns=f"userId,movieId,{month}rating",
                rank=32,
                biases=True,
                **side,
            )
            row[heading] = f"{_rmse(folder, held, values):.4f}"
        yield row
