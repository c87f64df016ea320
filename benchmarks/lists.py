"""ImplicitALS beside the implicit library, and how soon a loaded model answers one question."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import pipelines
from benchmarks.inputs import read, save, scattered
from benchmarks.measuring import THREADS, Row, call, luigi, timed

SETTINGS = {"alpha": 3, "l2": 20, "tol": 0}


def _plays(folder: Path, users: int, items: int, entries: int) -> Path:
    """Users and items are both of uneven activity, and the counts have a heavy tail."""
    X = scattered((users, items), entries, skew=2).sparse().tocsr()
    X.data = np.floor(X.data**-0.7)
    return save(folder / "plays", X)


def implicit_iteration(path: str, rank: int) -> float:
    import scipy.sparse
    from implicit.cpu.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    X, seconds = scipy.sparse.csr_matrix(read(path, "float32")), []
    with threadpool_limits(1, "blas"):  # as implicit asks
        model = AlternatingLeastSquares(rank, iterations=3, num_threads=THREADS, random_state=0)
        model.fit(X, show_progress=False, callback=lambda _, elapsed, loss: seconds.append(elapsed))
    return statistics.median(seconds)


def iterations(folder: Path, size: float) -> Iterator[Row]:
    data = _plays(folder, *(round(count * size) for count in (200_000, 50_000, 10_000_000)))
    for rank in 32, 64:
        peer = call(implicit_iteration, data, rank)
        ours = luigi("ImplicitALS", folder / "run", data=data, rank=rank, iterations=20, **SETTINGS)
        yield {
            "k": rank,
            "Ours, s": ours.pace(),
            "implicit, s": peer.value,
            "Ratio": peer.value / ours.pace(),
            "MB, ours / its": f"{ours.megabytes:,} / {peer.megabytes:,}",
        }


def latency(folder: Path, _: float) -> Iterator[Row]:
    data = _plays(folder, 5_000, 10_000, 500_000)
    for rank in 32, 64:
        luigi("ImplicitALS", folder / "run", data=data, rank=rank, iterations=5, **SETTINGS)
        model = pipelines.load(folder / "run")
        questions: dict[str, Callable[[int], object]] = {
            "Top 10 of 10,000, ms": model.recommend,
            "One prediction, ms": lambda n, model=model: model.predict(n, n),
            "10 similar, ms": model.similar,
            "Top 10 for a history, ms": lambda n, model=model: model.recommend(history=range(n, n + 20)),
        }
        yield {"k": rank} | {
            heading: 1000 * statistics.median(timed(partial(ask, n)) for n in range(200))
            for heading, ask in questions.items()
        }
