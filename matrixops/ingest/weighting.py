"""Weightings of rows that are samples, the choice of columns, and what a model remembers of both."""

import posixpath
from dataclasses import dataclass, field

import numpy as np

from matrixops.ingest import rows
from matrixops.ingest.legends import Legend, read_legend, write_legend
from matrixops.matrix import Matrix
from matrixops.storage import blocks
from matrixops.storage.blocks import Block
from matrixops.storage.stores import Store


@dataclass(frozen=True)
class Weighting:
    name: str  # empty if it only chooses columns
    weights: np.ndarray  # of each kept column; for lognorm one number, the common depth
    kept: np.ndarray | None = None  # a mask of the columns that --keep-columns chose
    among: Legend = field(default_factory=Legend)  # all that it chose from

    def save(self, store: Store, folder: str) -> None:
        """Below the folder given to ingest()."""
        if not store.has(f"{folder}/weights"):
            with store.publish(f"{folder}/weights") as write:
                write(
                    "weights",
                    0,
                    {"weights": self.weights} | ({} if self.kept is None else {"kept": self.kept}),
                )
                if self.kept is not None:
                    write("among", 0, blocks.from_json(write_legend(write, 1, self.among)))

    def apply(self, block: Block) -> Block:
        """To sparse rows with no zeros, which are at least zero for lognorm."""
        block = block | {"values": block["values"].astype(np.float64)}
        if self.name == "lognorm":  # a row's depth includes the columns that are not kept
            owners, values = rows.row_of_each(block), block["values"]
            block["values"] = np.log1p(values / np.bincount(owners, values)[owners] * self.weights[0])
        if self.kept is not None:
            block = rows.subset(block, self.kept)
        if self.name in ("tfidf", "variance"):
            block["values"] *= self.weights[block["indices"]]
        if self.name == "tfidf":
            owners, values = rows.row_of_each(block), block["values"]
            values /= np.sqrt(np.bincount(owners, values * values))[owners]
        return block


def idf(documents: int, frequencies: np.ndarray) -> np.ndarray:
    """Smoothed as in scikit-learn, as if one more document held every term."""
    return np.log((1 + documents) / (1.0 + frequencies)) + 1


def common_depth(depths: np.ndarray) -> np.ndarray:
    return np.array([np.median(depths[depths > 0]) if depths.any() else 1.0])


def unit_variance(variance: np.ndarray) -> np.ndarray:
    """A constant column stays as it is."""
    return 1 / np.sqrt(np.where(variance > 0, variance, 1))


def overdispersed(mean: np.ndarray, variance: np.ndarray, count: int) -> np.ndarray:
    """A mask of the columns with the highest v-scores, as Kotliar et al. (2019) choose genes.

    Noise alone gives a Fano factor of a * mean + b. The largest columns show a, and the typical ones b.
    """
    used = np.flatnonzero(mean > 0)
    kept = np.zeros(len(mean), bool)
    mean, fano = mean[used], variance[used] / mean[used]
    if len(used) <= count:
        kept[used] = True
        return kept
    a = (fano / mean)[np.argsort(-mean, kind="stable")[:20]].min()
    is_typical = _is_central(mean) & _is_central(fano)
    b = np.median(fano[is_typical] if is_typical.any() else fano)
    scores = fano / np.maximum(a * mean + b, np.finfo(float).tiny ** 0.5)
    kept[used[np.argsort(-scores, kind="stable")[:count]]] = True
    return kept


def _is_central(values: np.ndarray) -> np.ndarray:
    low, high = np.quantile(values, [0.1, 0.9])
    return (low < values) & (values < high)


def is_logged(block: Block) -> bool:
    """Whether undoing a logarithm turns these sparse rows into multiples of counts, or gives them one sum."""
    block = rows.cut(block, 0, min(rows.height(block), 200))
    values, bounds = block["values"].astype(np.float64), np.unique(block["indptr"])
    if not len(values) or values.max() > 30:
        return False

    def is_plain(values: np.ndarray) -> bool:
        sums = np.add.reduceat(values, bounds[:-1])
        steps = values / np.repeat(np.minimum.reduceat(values, bounds[:-1]), np.diff(bounds))
        are_whole = (np.mean(abs(each - np.rint(each)) < 0.01) > 0.95 for each in (values, steps))
        return any(are_whole) or (len(sums) > 2 and np.ptp(sums) < 1e-3 * sums.min())

    return not is_plain(values) and any(is_plain(np.expm1(values * np.log(base))) for base in (np.e, 2, 10))


def weighting_of(store: Store, matrix: Matrix) -> Weighting | None:
    """What to pass to ingest() so that new data is weighted as this matrix was."""
    name, folder = matrix.details.get("weighting", ""), f"{posixpath.dirname(matrix.folder)}/weights"
    if not (name or (matrix.details.get("chosen_from") and store.has(folder))):
        return None
    arrays = {key: array.copy() for key, array in store.read(folder, "weights").items()}
    present = blocks.to_json(store.read(folder, "among")) if "kept" in arrays else []
    return Weighting(name, arrays["weights"], arrays.get("kept"), read_legend(store, folder, 1, present))


def whole_of(store: Store, matrix: Matrix) -> Matrix | None:
    """What --keep-columns chose from: the same rows, cut alike, with every column and no weighting."""
    folder = f"{posixpath.dirname(matrix.folder)}/whole/matrix"
    return Matrix.open(store, folder) if store.has(folder) else None
