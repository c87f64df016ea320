"""Whole fits with default settings: through the estimators in a warm process, and through the command."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.inputs import documents, public, read, save
from benchmarks.measuring import (
    THREADS,
    Row,
    Unavailable,
    call,
    luigi,
    median_run,
    median_seconds,
    run,
    summary,
)

PBMC = "10x-pbmc-facs/filtered_feature_bc_matrix"
CNMF = """import sys
from cnmf import cNMF
fit = cNMF(sys.argv[2], "cnmf")
fit.prepare(sys.argv[1], [10], n_iter=20, seed=0, num_highvar_genes=2000)
fit.factorize()
fit.combine()
fit.consensus(10, show_clustering=False, close_clustergram_fig=True)"""


def _measure(fit: Callable[[], float]) -> tuple[float, float]:
    errors = []
    return median_seconds(lambda: errors.append(fit())), errors[-1]


def fit_ours(model: str, path: str, rank: int, folder: str) -> tuple[float, float, float]:
    from pipelines import estimators

    X, make = read(path), partial(getattr(estimators, model), rank, threads=THREADS)
    make().fit(X)
    in_folder = median_seconds(lambda: make(out=tempfile.mkdtemp(dir=folder)).fit(X))
    return in_folder, *_measure(lambda: make().fit(X).relative_error_)


def fit_peer(model: str, path: str, rank: int) -> tuple[float, float]:
    return _measure((peers.cp_fit if model == "CP" else peers.nmf_fit)(path, rank))


def estimators(folder: Path, size: float) -> Iterator[Row]:
    cases = [
        ("NMF", "tiny", save(folder / "tiny", documents(200, 500, 4, 30)), 4),
        ("NMF", "all_aml", save(folder / "aml", np.loadtxt(public("all_aml/ALL_AML_data.txt")).T), 3),
        ("NMF", "bbc", public("bbc/bbc.mtx"), 5),
        ("NMF", "classic3", public("classic3/classic3.mat"), 3),
        ("NMF", "20news train", public("20news/train_bow.npz"), 20),
        ("NMF", "20news test", public("20news/test_bow.npz"), 13),
        ("NMF", "pbmc", public(PBMC), 10),
        ("NMF", "documents", save(folder / "documents", documents(round(100_000 * size))), 25),
        ("ConvexNMF", "classic3", public("classic3/classic3.mat"), 3),
        ("TriFactorization", "classic3", public("classic3/classic3.mat"), 3),
        ("CP", "amino", public("amino/amino.npy"), 3),
        ("CP", "enron", public("enron/enron.tns"), 10),
        ("CP", "kinship", public("kinship/kinship.tns"), 20),
    ]
    for model, name, path, rank in cases:
        ours = call(fit_ours, model, path, rank, folder)
        in_folder, seconds, error = ours.value
        row = {"Model": model, "Input": name, "k": rank, "Ours, s": seconds, "With `out=`": in_folder}
        row["Error"] = f"{error:.5f}"
        if model in ("NMF", "CP"):
            peer = call(fit_peer, model, path, rank)
            row |= {"Peer, s": peer.value[0], "Its error": f"{peer.value[1]:.5f}"}
            row |= {
                "Ratio": peer.value[0] / seconds,
                "MB, ours / its": f"{ours.megabytes} / {peer.megabytes}",
            }
        yield row


def kl_ours(model: str, path: str, rank: int, folder: str) -> tuple[float, float]:
    from pipelines import estimators

    X, make = read(path), partial(getattr(estimators, model), rank, loss="kl", threads=THREADS)
    make(max_iter=2, tol=0).fit(X)
    return _measure(lambda: make(out=tempfile.mkdtemp(dir=folder)).fit(X).history_[-1])


def divergences(folder: Path, size: float) -> Iterator[Row]:
    for model, name, path in ("CP", "enron", public("enron/enron.tns")), ("NMF", "pbmc", public(PBMC)):
        ours, peer = call(kl_ours, model, path, 10, folder).value, call(peers.kl_fit, model, path, 10).value
        row = {"Model": model, "Input": name, "k": 10, "Ours, s": ours[0], "Divergence": ours[1]}
        yield row | {"Peer, s": peer[0], "Its divergence": peer[1], "Ratio": peer[0] / ours[0]}


def consensus(folder: Path, _: float) -> Iterator[Row]:
    """cNMF is best kept in an environment of its own, so its command on PATH says which Python to use."""
    if not (cnmf := shutil.which("cnmf")):
        raise Unavailable("cnmf is not on PATH.")
    data, options = public(PBMC), {"keep_columns": 2000, "weighting": "variance", "restarts": 20}
    ours = median_run(partial(luigi, "ConsensusNMF", folder / "run", data=data, rank=10, **options))
    peer = run(Path(cnmf).resolve().with_name("python"), "-c", CNMF, data / "matrix.mtx.gz", folder)
    yield {"Ours, s": ours.seconds, "cNMF, s": peer.seconds, "Ratio": peer.seconds / ours.seconds}


def commands(folder: Path, size: float) -> Iterator[Row]:
    cases = [
        ("tiny", save(folder / "tiny", documents(200, 500, 4, 30)), 4, {}),
        ("bbc", public("bbc/bbc.mtx"), 5, {"transpose": True}),
        ("20news train", public("20news/train_bow.npz"), 20, {}),
        ("pbmc", public(PBMC), 10, {}),
        ("documents", save(folder / "documents", documents(round(100_000 * size))), 25, {}),
    ]
    for name, path, rank, options in cases:
        fit = partial(luigi, "NMF", folder / "run", data=path, rank=rank, **options)
        kernels = {"NUMBA_CACHE_DIR": tempfile.mkdtemp(dir=folder)}
        cold, warm = fit(env=kernels), median_run(partial(fit, env=kernels))
        peer = median_run(partial(call, peers.nmf_script, path, rank, folder / "factors.npz"))
        yield {
            "Input": name,
            "k": rank,
            "Cold, s": cold.seconds,
            "Warm, s": warm.seconds,
            "Of it export, s": warm.seconds - max(warm.ticks().values()),
            "Error": f"{summary(folder / 'run')['relative_error']:.5f}",
            "scikit-learn, s": peer.seconds,
            "Its error": f"{peer.value:.5f}",
            "Ratio": peer.seconds / warm.seconds,
            "MB, ours / its": f"{warm.megabytes} / {peer.megabytes}",
        }
