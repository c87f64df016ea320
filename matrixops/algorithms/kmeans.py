"""k-means on the directions of a tall matrix's rows, as an expression."""

import numpy as np

from matrixops.algorithms.svd import randomized_svd
from matrixops.expressions import Expr, maximum, row_numbers, rowwise, sqrt, summed

RESTARTS = 10  # one run ends in a poor optimum for about a quarter of the seeds
SAMPLE = 2048  # rows that the restarts see, or 20 for each cluster if that is more
SAMPLE_ITERATIONS = 30
FULL_ITERATIONS = 2  # over all rows, a job each


def embeddings(X: Expr, clusters: int, seed: int) -> tuple[Expr, Expr]:
    """Points for the rows and for the columns of X.

    In twice as many dimensions as clusters, because a few near-duplicates can take a leading one.
    """
    svd = randomized_svd(X, 2 * clusters, seed)
    return svd.US, svd.V * svd.values


def cluster_indicator(points: Expr, clusters: int, seed: int) -> Expr:
    """H with a 1 in each row, at the cluster of that row of `points` scaled to unit length."""
    points = points / sqrt((points * points).sum(1))
    rows, width = points.shape
    count = min(int(rows), max(SAMPLE, 20 * clusters))
    sample = summed(add_sample, points, row_numbers(rows), shape=(count, width), size=int(rows), seed=seed)
    points, sample = _standardised(points, sample), _standardised(sample, sample)
    centres = rowwise(best_centres, sample, shape=(clusters, width), clusters=clusters, seed=seed)
    for _ in range(FULL_ITERATIONS if count < int(rows) else 0):
        H = rowwise(nearest, points, centres, shape=(rows, clusters))
        centres = H.T @ points / H.sum(0).T
    return rowwise(nearest, points, centres, shape=(rows, clusters))


def _standardised(points: Expr, sample: Expr) -> Expr:
    """Centred and scaled, since an offset in the data makes all directions nearly equal. Zeros stay zeros."""
    mean = sample.sum(0) / (sample * sample).sum()  # each row that is not empty has length 1
    spread = sqrt(maximum(1 - (mean * mean).sum(), 1e-12))
    return (points - mean) * (((points * points).sum(1) > 0) / spread)


def add_sample(out: np.ndarray, points: np.ndarray, rows: range, size: int, seed: int) -> None:
    """One row from each of len(out) equal stretches of the matrix."""
    bounds = np.arange(len(out) + 1) * size // len(out)
    chosen = np.random.default_rng(seed).integers(bounds[:-1], bounds[1:])
    here = (chosen >= rows.start) & (chosen < rows.stop)
    out[here] += points[chosen[here] - rows.start]


def nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return np.eye(len(centres), dtype=points.dtype)[_distances(points, centres).argmin(axis=1)]


def _distances(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Squared. Rounded, so that ties fall the same way whatever the blocks."""
    squares = np.vecdot(points, points)[:, None] + np.vecdot(centres, centres)
    return (squares - 2 * points @ centres.T).round(9)


def best_centres(points: np.ndarray, clusters: int, seed: int) -> np.ndarray:
    random = np.random.default_rng(seed)
    points = points[points.any(axis=1)] if points.any() else points  # empty rows have no direction
    runs = [_lloyd(points, _spread_out(points, clusters, random)) for _ in range(RESTARTS)]
    return min(runs, key=lambda centres: _distances(points, centres).min(axis=1).sum().round(6))


def _spread_out(points: np.ndarray, clusters: int, random: np.random.Generator) -> np.ndarray:
    """The seeding of k-means++ (Arthur and Vassilvitskii, 2007)."""
    centres: list[np.ndarray] = []
    gaps = np.full(len(points), np.inf)
    for _ in range(clusters):
        weights = gaps.clip(min=1e-12) if centres else np.ones(len(points))
        centres.append(points[random.choice(len(points), p=weights / weights.sum())])
        gaps = np.minimum(gaps, _distances(points, centres[-1][None])[:, 0])
    return np.array(centres)


def _lloyd(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    for _ in range(SAMPLE_ITERATIONS):
        H = nearest(points, centres)
        sizes = (np.ones(len(H)) @ H)[:, None]
        centres, before = np.where(sizes > 0, H.T @ points / sizes.clip(min=1), centres), centres
        if np.array_equal(centres, before):
            break
    return centres
