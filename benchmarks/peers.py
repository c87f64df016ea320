"""The other libraries, used as their own documentation shows. Each is imported only when it runs."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.inputs import read
from benchmarks.measuring import repeated, timed


def _pace(fit: Callable[[int], object], iterations: int) -> float:
    """The difference from a fit of one iteration leaves out whatever happens only once."""

    def once() -> float:
        return (timed(lambda: fit(1 + iterations)) - timed(lambda: fit(1))) / iterations

    return statistics.median(repeated(once, 3, 5))


def nmf_iteration(path: str, rank: int, options: dict[str, str]) -> float:
    from sklearn.decomposition import non_negative_factorization

    X, random = read(path, options.get("dtype", "float64")), np.random.default_rng(0)
    W, H = random.random((X.shape[0], rank), X.dtype), random.random((rank, X.shape[1]), X.dtype)
    settings = {
        "solver": "cd" if options.get("solver") == "hals" else "mu",
        "beta_loss": "kullback-leibler" if options.get("loss") == "kl" else "frobenius",
    }

    def fit(iterations: int) -> None:
        non_negative_factorization(
            X, W.copy(), H.copy(), init="custom", max_iter=iterations, tol=0, **settings
        )

    return _pace(fit, 2 if rank > 32 else 5)


def convex_iteration(path: str, rank: int, _: object) -> float:
    X, random = read(path).T, np.random.default_rng(0)
    W, G = random.random((2, X.shape[1], rank))

    def iterate() -> None:
        F = X @ W
        XtXW = X.T @ F
        G[:] = G * np.sqrt(XtXW / (G @ (F.T @ F)))
        W[:] = W * np.sqrt((X.T @ (X @ G)) / (XtXW @ (G.T @ G)))

    return statistics.median(timed(iterate) for _ in range(3))


def tri_iteration(path: str, rank: int, _: object) -> float:
    X, random = read(path), np.random.default_rng(0)
    F, S, G = (random.random((rows, rank)) for rows in (X.shape[0], rank, X.shape[1]))

    def iterate() -> None:
        XtFS = X.T @ F @ S
        G[:] = G * np.sqrt(XtFS / (G @ (G.T @ XtFS)))
        XG = X @ G
        XGSt = XG @ S.T
        F[:] = F * np.sqrt(XGSt / (F @ (F.T @ XGSt)))
        S[:] = S * np.sqrt((F.T @ XG) / (F.T @ F @ S @ (G.T @ G)))

    return statistics.median(timed(iterate) for _ in range(3))


def _tensor(path: str) -> Any:
    import pyttb

    X = read(path)
    if isinstance(X, np.ndarray):
        tensor = pyttb.tensor(X)
    else:
        tensor = pyttb.sptensor(np.stack(X.coords, axis=1).astype(int), X.data[:, None], X.shape)
    np.random.seed(0)
    return tensor


def _cp_als(path: str, rank: int) -> Callable[..., Any]:
    import pyttb

    tensor = _tensor(path)
    return lambda **options: pyttb.cp_als(tensor, rank, printitn=0, **options)


def cp_iteration(path: str, rank: int, _: object) -> float:
    fit = _cp_als(path, rank)
    return _pace(lambda iterations: fit(maxiters=iterations, stoptol=0), 1)


def cp_fit(path: str, rank: int) -> Callable[[], float]:
    """A fit to time, which gives its relative error."""
    fit = _cp_als(path, rank)
    return lambda: 1 - fit()[2]["fit"]


def nmf_fit(path: str, rank: int) -> Callable[[], float]:
    from sklearn.decomposition import NMF

    X = read(path)
    norm = np.linalg.norm(X if isinstance(X, np.ndarray) else X.data)
    return lambda: NMF(rank, random_state=0).fit(X).reconstruction_err_ / norm


def kl_fit(model: str, path: str, rank: int) -> tuple[float, float]:
    """The seconds and the divergence of one default fit, which is too slow to repeat."""
    import pyttb
    from sklearn.decomposition import NMF

    X = _tensor(path) if model == "CP" else read(path)
    started = time.perf_counter()
    if model == "CP":
        fit = pyttb.cp_apr(X, rank, printitn=0)[0]
        seconds, P, x = time.perf_counter() - started, fit.full().data, X.vals.ravel()
        return seconds, float((x * np.log(x / P[tuple(X.subs.T)]) - x).sum() + P.sum())
    fit = NMF(rank, beta_loss="kullback-leibler", solver="mu", random_state=0).fit(X)
    return time.perf_counter() - started, float(fit.reconstruction_err_**2 / 2)


def nmf_script(path: str, rank: int, out: str) -> float:
    """What a user would write in place of our command: read, fit and save."""
    from sklearn.decomposition import NMF

    X, model = read(path), NMF(rank, random_state=0)
    np.savez(out, F=model.fit_transform(X), G=model.components_.T)
    return model.reconstruction_err_ / np.linalg.norm(X if isinstance(X, np.ndarray) else X.data)
