"""Known labels of a model's rows, beside the clusters that it found."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from matrixops.errors import Refusal
from matrixops.ingest import Reading, fingerprint, locate
from matrixops.ingest.legends import typed
from matrixops.ingest.preview import labelled_batches, with_value
from matrixops.ingest.readers import open_source
from matrixops.ingest.readers.names import Names
from matrixops.runs.identity import Input
from pipelines.results.fitted import Fitted
from pipelines.summary import Summary


def labels_input(path: str) -> Input:
    return Input.of(path, partial(fingerprint, path, Reading()))


def clusters(rows: np.ndarray, summary: Summary) -> np.ma.MaskedArray:
    weighted = rows * summary["label_weights"] if "label_weights" in summary else rows
    labels = weighted.argmax(axis=1).astype(np.int32)
    return np.ma.array(labels, mask=rows[np.arange(len(rows)), labels] <= 0)


@dataclass(frozen=True)
class Labelled:
    """The rows of one factor that have a label. Rows of zeros form cluster -1."""

    factor: str
    rows: np.ndarray
    labels: np.ndarray
    clusters: np.ndarray

    @classmethod
    def read(cls, fitted: Fitted, path: str, given: Reading) -> Self:
        """`path` has an id and a label on each line, or just each row's label."""
        try:
            name, places, labels = _by_id(fitted, path, given)
        except Refusal as refusal:
            name = fitted.model.memberships[0]
            places, labels = np.arange(size := len(fitted.ids[name])), _in_order(path, given, size, refusal)
        rows = np.flatnonzero(places >= 0)
        found = np.concatenate([clusters(piece, fitted.summary).filled(-1) for piece in fitted.pieces(name)])
        return cls(name, rows, labels[places[rows]].astype(str), found[rows])

    def scores(self) -> dict[str, Any]:
        """The baseline is the same clusters, shuffled."""
        from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score

        ours, theirs = (
            {
                "nmi": normalized_mutual_info_score(self.labels, each),
                "ari": adjusted_rand_score(self.labels, each),
            }
            for each in (self.clusters, np.random.default_rng(0).permutation(self.clusters))
        )
        return ours | {"labelled": len(self.rows), "baseline": theirs}


def _by_id(fitted: Fitted, path: str, given: Reading) -> tuple[str, np.ndarray, np.ndarray]:
    """The factor that has the most of the ids, each of its rows' line or -1, and the lines' labels."""
    header = given.header or ("" if given.columns else "no")  # a header is one more id that the model lacks
    reading = with_value(path, replace(given, columns=given.columns or "1,2", header=header))
    batches: Iterator[Any] = labelled_batches(open_source(path, reading))
    lines = [[mode.labels[mode.codes] for mode in ids] for ids, _ in batches]
    ids, labels = (
        typed([str(each) for batch in mode for each in batch]) for mode in zip(*lines, strict=True)
    )
    places = {name: locate(ids, fitted.ids[name]) for name in fitted.model.memberships}
    name = max(places, key=lambda name: (places[name] >= 0).sum())
    if (places[name] >= 0).sum() < 2:
        like = ", ".join(map(str, fitted.ids[name][:3]))
        raise Refusal(f"--labels {path} has next to none of the model's ids, which are like {like}.")
    return name, places[name], labels


def _in_order(path: str, given: Reading, size: int, otherwise: Refusal) -> np.ndarray:
    """Lines that never repeat are not labels."""
    with suppress(Refusal):
        if (legend := Names.read(path, given.encoding).of_size(size).in_order()).ids is None:
            return legend.labels
    raise otherwise
