"""Weightings of rows that are samples, and what a model remembers of them."""

import posixpath
from dataclasses import dataclass

import numpy as np

from matrixops.ingest import rows
from matrixops.matrix import Matrix
from matrixops.storage.blocks import Block
from matrixops.storage.stores import Store


@dataclass(frozen=True)
class Weighting:
    name: str
    weights: np.ndarray  # for tfidf each column's idf; for lognorm one number, the common depth

    @classmethod
    def tfidf(cls, documents: int, frequencies: np.ndarray) -> "Weighting":
        """Smoothed as in scikit-learn, as if one more document held every term."""
        return cls("tfidf", np.log((1 + documents) / (1.0 + frequencies)) + 1)

    @classmethod
    def lognorm(cls, depths: np.ndarray) -> "Weighting":
        return cls("lognorm", np.array([np.median(depths[depths > 0]) if depths.any() else 1.0]))

    def save(self, store: Store, folder: str) -> None:
        """Below the folder given to ingest()."""
        if not store.has(f"{folder}/weights"):
            with store.publish(f"{folder}/weights") as write:
                write("weights", 0, {"weights": self.weights})

    def apply(self, block: Block) -> Block:
        """To sparse rows with no zeros, which are at least zero for lognorm."""
        owners, values = rows.row_of_each(block), block["values"].astype(np.float64)
        if self.name == "tfidf":
            values *= self.weights[block["indices"]]
            values /= np.sqrt(np.bincount(owners, values * values))[owners]
        else:
            values = np.log1p(values / np.bincount(owners, values)[owners] * self.weights[0])
        return block | {"values": values}


def weighting_of(store: Store, matrix: Matrix) -> Weighting | None:
    """What to pass to ingest() so that new data is weighted as this matrix was."""
    if not (name := matrix.details.get("weighting")):
        return None
    return Weighting(
        name, store.read(f"{posixpath.dirname(matrix.folder)}/weights", "weights")["weights"].copy()
    )
