"""The cells that someone asks about, as blocks of positions in a model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Self

import numpy as np

from matrixops.errors import Refusal
from matrixops.ingest import Reading, locate
from matrixops.ingest.preview import Ids
from matrixops.runs.checkpoints import BLOCKS
from matrixops.storage import blocks
from matrixops.storage.stores import Store, Write

CELLS = f"{BLOCKS}/cells"


@dataclass(frozen=True)
class Cells:
    """In a block's `indices`, -1 - n stands for the n-th of that block's unknown ids in that mode."""

    blocks: int
    lines: int
    fallbacks: int  # lines with any unknown id
    unknown: list[int]  # lines, by mode
    words: list[int]  # unknown ids that are not integers, by mode

    @classmethod
    def read(cls, store: Store, batches: Iterable[list[Ids]], known: Sequence[np.ndarray]) -> Self:
        if not store.has(CELLS):
            with store.publish(CELLS) as write:
                counts = [_write(write, index, batch, known) for index, batch in enumerate(batches)]
                if not any(lines for lines, *_ in counts):
                    raise Refusal("--data is empty: it lists no cells.")
                lines, swapped, fallbacks, *rest = np.sum(counts, axis=0).tolist()
                if lines > 1 and 2 * swapped > lines:
                    raise Refusal(
                        f"The id columns of --data look swapped: {swapped:,} of {lines:,} lines have ids "
                        "that the model knows only in another column. Reorder them, or check --columns."
                    )
                fields = [len(counts), lines, fallbacks, rest[: len(known)], rest[len(known) :]]
                write("counts", 0, blocks.from_json(fields))
        return cls(*blocks.to_json(store.read(CELLS, "counts")))

    def indices(self, store: Store, block: int) -> np.ndarray:
        return store.read(CELLS, "cells", block)["indices"]

    def unknown_ids(self, store: Store, block: int) -> list[list[int | str]]:
        return blocks.to_json(store.read(CELLS, "unknown", block))


def _write(write: Write, index: int, batch: list[Ids], known: Sequence[np.ndarray]) -> list[int]:
    found, unknown = zip(*map(_place, batch, known), strict=True)
    write("cells", index, {"indices": (indices := np.array(found, np.int32))})
    write("unknown", index, blocks.from_json([ids.tolist() for ids in unknown]))
    words = (len(ids) * ids.dtype.hasobject for ids in unknown)
    swapped = _swapped(indices, unknown, known)
    return [indices.shape[1], swapped, (indices < 0).any(axis=0).sum(), *(indices < 0).sum(axis=1), *words]


def _swapped(indices: np.ndarray, unknown: Sequence[np.ndarray], known: Sequence[np.ndarray]) -> int:
    """Lines with two unknown ids that belong in each other's mode."""
    swapped = np.zeros(indices.shape[1], bool)
    for a, b in combinations(range(len(known)), 2):
        if (new := (indices[a] < 0) & (indices[b] < 0)).any():
            x, y = (locate(known[n], unknown[m])[-1 - indices[m][new]] >= 0 for m, n in ((a, b), (b, a)))
            # A number is easily known in the other mode by chance, and a word is not.
            swapped[new] |= (x & y) | (x & known[b].dtype.hasobject) | (y & known[a].dtype.hasobject)
    return int(swapped.sum())


def _place(ids: Ids, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each line's index, and the unknown ids."""
    labels, codes, size = ids
    if labels is None:
        if size == len(known):
            return codes, known[:0]
        if not np.array_equal(known, np.arange(len(known))):
            raise Refusal(
                f"--data has positions, and the model {len(known):,} ids, such as {known[0]}. "
                "List cells by their ids, or name the positions with --row-names and --column-names."
            )
        labels, codes = np.unique(codes, return_inverse=True)
    places = locate(known, labels)
    missing = places < 0
    places[missing] = -1 - np.arange(missing.sum())
    return places.take(codes), labels[missing]


def cell_reading(reading: Reading, modes: int) -> Reading:
    """For a list of cells. Its `columns` end with a value, as a fit's do, which is never read."""
    if reading.format == "table":
        reading = replace(reading, format="", columns="")
    columns = reading.columns or ",".join(str(mode + 1) for mode in range(modes))
    return replace(reading, columns=columns + ",1.0" * (columns.count(",") < modes))
