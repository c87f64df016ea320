"""Matches the indices of new data with those that a model, or other data, already has."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from matrixops.errors import Refusal
from matrixops.ingest.legends import Legend, locate
from matrixops.ingest.source import log

MOST_UNSURE = 0.01  # the share of the matched names that may be left out because they repeat


class KnownMode(NamedTuple):
    ids: np.ndarray
    on_unknown: Literal["extend", "drop"]  # what becomes of other ids
    names: np.ndarray | None = None
    positions: int = 0  # if the ids are what filters left of the positions up to this one

    @property
    def is_numbered(self) -> bool:
        return self.ids.dtype.kind == "i" and np.array_equal(self.ids, np.arange(len(self.ids)))


Known = Mapping[int, tuple[Any, ...]]  # the fields of a KnownMode for some modes


def align(
    legend: Legend, size: int, declared: bool, known: KnownMode
) -> tuple[np.ndarray | None, Legend, int]:
    """New positions for a mode's indices (None if they stay, -1 if dropped), and the new legend and size."""
    is_as_before = size == known.positions or (size < known.positions and not declared)
    if is_as_before and not len(legend) and size != len(known.ids):
        legend = Legend(np.arange(size))
    if (positions := _matches(legend, known)) is None:
        return _by_position(size, declared, known)
    unknown = positions < 0
    if known.on_unknown == "drop" or not unknown.any():
        return positions, Legend(known.ids), len(known.ids)
    positions[unknown] = len(known.ids) + np.arange(unknown.sum())
    new = (np.arange(size) if legend.ids is None else legend.ids)[unknown]
    if known.ids.dtype.kind == new.dtype.kind == "i" and legend.ids is not None:
        extended = np.concatenate([known.ids, new])
    else:
        new = new if legend.ids is not None or legend.names is None else legend.names[unknown]
        extended = np.array([*map(str, known.ids), *map(str, new)], object)
    return positions, Legend(extended), len(extended)


def _matches(legend: Legend, known: KnownMode) -> np.ndarray | None:
    """By ids, unless names match far better, as where one side has only the symbols of genes."""
    by_ids = None if legend.ids is None else locate(known.ids, legend.ids)
    found = 0 if by_ids is None else np.count_nonzero(by_ids >= 0)
    is_named = known.names is not None or not known.is_numbered
    if not (len(legend) and is_named) or 2 * found >= min(len(legend), len(known.ids)):
        return by_ids
    pairs: Any = [(known.names, legend.ids), (known.ids, legend.names), (known.names, legend.names)]
    pairs = [(ours, theirs) for ours, theirs in pairs if ours is not None and theirs is not None]
    counts = [np.count_nonzero(locate(*pair) >= 0) for pair in pairs]
    if by_ids is not None and max(counts, default=0) <= 2 * found:
        return by_ids
    return _by_names(*pairs[int(np.argmax(counts))])


def _by_names(ours: Any, theirs: Any) -> np.ndarray:
    """Only the very same order can tell apart names that repeat."""
    positions, ours = locate(ours, theirs), list(map(str, ours))
    names = list(map(str, theirs[matched := np.flatnonzero(positions >= 0)]))
    if names == ours:
        positions[matched] = np.arange(len(ours))
        return positions
    repeated = {name for side in (ours, names) for name, count in Counter(side).items() if count > 1}
    if unsure := [n for n, name in zip(matched, names, strict=True) if name in repeated]:
        what = f"{len(unsure):,} of {len(names):,} names, such as {theirs[unsure[0]]}, are not distinct"
        if len(unsure) > MOST_UNSURE * len(names):
            raise Refusal(f"{what}. Give the names in the order of the fit, or make them distinct.")
        log.warning(f"{what}, so they are left out.")
        positions[unsure] = -1
    return positions


def _by_position(size: int, declared: bool, known: KnownMode) -> tuple[None, Legend, int]:
    count, unnamed = len(known.ids), known.is_numbered
    if size == count or (unnamed and (known.on_unknown == "extend" or (size < count and not declared))):
        return None, Legend() if unnamed else Legend(known.ids), max(size, count)
    raise Refusal(
        f"The data has {size:,} unnamed indices where {count:,} are expected. "
        "To match them, name them with --row-names or --column-names."
    )
