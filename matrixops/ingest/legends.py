"""The ids and names along each mode: how they are stored, and matched with those of other data."""

import posixpath
import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from matrixops.arrow import to_arrow
from matrixops.matrix import Matrix
from matrixops.storage import blocks
from matrixops.storage.stores import Store, Write

SAMPLE_MARK = ":"  # between the sample and the barcode in the id of a cell

INTEGER = r"0|-?[1-9][0-9]{0,18}"  # as an int64 prints, so 007 and +7 are not

# At the height of indexing, when an id is in Arrow's tables, in a Python string and in a stored block.
INTEGER_BYTES = 40
STRING_BYTES = 190
TEXT_COPIES = 5


@dataclass(frozen=True)
class Legend:
    ids: np.ndarray | None = None  # unique; None stands for 0, 1, 2...
    names: np.ndarray | None = None  # what to show, where that is not the id

    @classmethod
    def of(cls, labels: list[str], names: list[str] | None = None) -> "Legend":
        """Labels that repeat cannot be ids, so they are only shown."""
        shown = None if names is None or names == labels else np.array(names, object)
        if len(set(labels)) < len(labels):
            return cls(None, np.array(names or labels, object))
        return cls(typed(labels), shown)

    @property
    def labels(self) -> np.ndarray:
        """The ids, or else the names."""
        return next((each for each in (self.ids, self.names) if each is not None), np.empty(0, object))

    def take(self, indices: np.ndarray | None) -> "Legend":
        """Without ids, the indices themselves become the ids."""
        if indices is None:
            return self
        ids = indices.astype(np.int64) if self.ids is None else self.ids[indices]
        return Legend(ids, None if self.names is None else self.names[indices])

    def __len__(self) -> int:
        return max((len(labels) for labels in (self.ids, self.names) if labels is not None), default=0)


def typed(labels: list[str]) -> np.ndarray:
    """int64 if that loses nothing, or else Python strings."""
    if all(map(re.compile(INTEGER).fullmatch, labels)):
        numbers = list(map(int, labels))
        if all(-(2**63) <= number < 2**63 for number in numbers):
            return np.array(numbers, np.int64)
    return np.array(labels, object)


def write_legend(write: Write, mode: int, legend: Legend) -> list[str]:
    """Returns the names of the blocks written."""
    present = {name: labels for name, labels in vars(legend).items() if labels is not None}
    for name, labels in present.items():
        write(
            name, mode, {"numbers": labels} if labels.dtype.kind == "i" else blocks.from_json(labels.tolist())
        )
    return list(present)


def publish_legends(store: Store, folder: str, axes: list[Legend]) -> list[list[str]]:
    """Returns the names of the blocks that each mode has."""
    if not any(map(len, axes)):
        return [[] for _ in axes]
    if store.has(folder):
        store.remove(folder)
    with store.publish(folder) as write:
        return [write_legend(write, mode, legend) for mode, legend in enumerate(axes)]


def read_legend(store: Store, folder: str, mode: int, present: list[str]) -> Legend:
    found = {name: store.read(folder, name, mode) for name in present}
    return Legend(
        **{
            name: block["numbers"].copy() if "numbers" in block else np.array(blocks.to_json(block), object)
            for name, block in found.items()
        }
    )


def legend_of(store: Store, matrix: Matrix, mode: int) -> Legend:
    present = matrix.details["axes"][mode] if "axes" in matrix.details else []
    return read_legend(store, f"{posixpath.dirname(matrix.folder)}/ids", mode, present)


def id_bytes(count: int, text: int | None) -> int:
    """Of so many ids, with so many bytes of text unless they are integers."""
    return count * INTEGER_BYTES if text is None else count * STRING_BYTES + TEXT_COPIES * text


def stored_id_bytes(store: Store, matrix: Matrix) -> int:
    """What id_bytes() says of all its ids and names, without decoding them."""
    folder, total = f"{posixpath.dirname(matrix.folder)}/ids", 0
    for mode, present in enumerate(matrix.details["axes"]):
        for block in (store.read(folder, name, mode) for name in present):
            count = matrix.shape[mode]
            text = max(blocks.size(block) - 4 * count, 0)  # without JSON's quotes and commas
            total += id_bytes(count, None if "numbers" in block else text)
    return total


def ids(store: Store, matrix: Matrix, mode: int) -> np.ndarray:
    """The user's id for each index: int64, or an object array of strings."""
    found = legend_of(store, matrix, mode).ids
    return np.arange(matrix.shape[mode], dtype=np.int64) if found is None else found


def copy_legends(source: Store, matrix: Matrix, store: Store, folder: str) -> None:
    """Give the matrix below `folder` the ids and names of this one."""
    if any(matrix.details["axes"]) and not store.has(f"{folder}/ids"):
        with store.publish(f"{folder}/ids") as write:
            for mode in range(len(matrix.shape)):
                write_legend(write, mode, legend_of(source, matrix, mode))


def mode_names(matrix: Matrix) -> list[str]:
    """The header's name for each mode, or an empty string."""
    return list(matrix.details.get("modes") or [""] * len(matrix.shape))


def headings_of(modes: list[str]) -> list[str]:
    """A name for each mode, even where the data gave it none."""
    usual = ["row", "column", *(f"mode{mode + 1}" for mode in range(2, len(modes)))]
    return [name or fallback for name, fallback in zip(modes, usual, strict=True)]


def respelt(labels: Any) -> Any:
    """Arrow strings with integers for 7.0 and R's 1e+05, and accents composed; or else the same array."""
    import pyarrow.compute as pc

    is_odd = pc.match_substring_regex(labels, rf"^(({INTEGER})\.0+|[1-9]e\+[01]\d)$|[^\x00-\x7f]")
    odd = labels.filter(is_odd).to_pylist()
    plain = [
        str(int(Decimal(each))) if each.isascii() else unicodedata.normalize("NFC", each) for each in odd
    ]
    return labels if plain == odd else pc.replace_with_mask(labels, is_odd, to_arrow(np.array(plain, object)))


def locate(known: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The position of each label among the known ids, or -1."""
    import pyarrow as pa
    import pyarrow.compute as pc

    kind = pa.int64() if known.dtype.kind == labels.dtype.kind == "i" else pa.large_string()
    ours, theirs = (pa.array(each).cast(kind) for each in (known, labels))
    found = pc.index_in(theirs, value_set=ours)
    if found.null_count and kind != pa.int64():
        found = pc.coalesce(found, pc.index_in(respelt(theirs), value_set=respelt(ours)))
    return found.fill_null(-1).to_numpy(zero_copy_only=False, writable=True)
