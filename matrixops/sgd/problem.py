"""What every job of a fit knows about it: plain data that no epoch changes."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from matrixops.job import Context
from matrixops.runs.checkpoints import BLOCKS
from matrixops.sgd import strata
from matrixops.storage import blocks
from matrixops.storage.stores import Store

FOLDER = f"{BLOCKS}/strata"
PROBLEM = f"{FOLDER}/problem"
PACES = f"{FOLDER}/paces"


@dataclass(frozen=True)
class Factor:
    size: int
    unit: float  # the magnitude that the data suggests for its entries
    simplex: str  # "rows", "columns" or ""
    biased: bool
    centre: float  # where the L2 penalty pulls its entries


@dataclass(frozen=True)
class Part:
    """A data set: the main one, X, or the coupled one, Y."""

    name: str
    factors: list[str]  # one for each mode
    shared: int  # the mode that it has in common with the other part
    entries: int
    squares: float  # of its values less `mean`
    mean: float  # the constant in its predictions
    weight: float
    zeros: bool  # its absent cells are zeros, not missing
    held: float  # the share of its entries in the validation sample
    cells_per_file: int

    @property
    def order(self) -> int:
        return len(self.factors)

    @property
    def folder(self) -> str:
        return f"{FOLDER}/{self.name}"

    @property
    def power(self) -> float:
        """The weighted mean square of what there is to explain."""
        return self.weight * self.squares / self.entries


@dataclass(frozen=True)
class Problem:
    d: int
    rank: int
    dtype: str
    seed: int
    factors: dict[str, Factor]
    parts: list[Part]
    nonnegative: bool
    positive_start: bool
    fixed_step: bool
    l1: float

    @property
    def main(self) -> Part:
        return self.parts[0]

    @property
    def scale(self) -> float:
        """The root mean square of what there is to explain in the main data."""
        return self.main.power**0.5

    @cached_property
    def subepochs(self) -> int:
        return strata.subepochs([part.order for part in self.parts], self.d)

    def visits(self, subepoch: int) -> list[list[strata.Cell | None]]:
        orders, shared = zip(*((part.order, part.shared) for part in self.parts), strict=True)
        return strata.visits(subepoch, list(orders), list(shared), self.d)

    def files(self, part: Part) -> int:
        return -(-(self.d**part.order) // part.cells_per_file)

    def stored_names(self, factors: Any) -> list[str]:
        """Those factors, and the offsets of the ones that have them."""
        return [*factors, *(bias_name(name) for name in factors if self.factors[name].biased)]

    @cached_property
    def block_bytes(self) -> int:
        """Of one block of every factor."""
        rows = sum(-(-factor.size // self.d) for factor in self.factors.values())
        return rows * row_bytes(self.rank, self.dtype)

    @cached_property
    def inputs(self) -> dict[str, str]:
        """The folders of the entries and paces, by the names of their blocks."""
        paces = {pace_name(name): PACES for name in self.factors}
        return {part.name: part.folder for part in self.parts} | paces

    @cached_property
    def json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        factors = {name: Factor(**factor) for name, factor in fields["factors"].items()}
        fields = fields | {"factors": factors, "parts": [Part(**part) for part in fields["parts"]]}
        return cls(**fields)

    @classmethod
    def of(cls, context: Context) -> Self:
        return context.shared("problem", lambda: cls.from_json(context.arguments["problem"]))

    def save(self, store: Store) -> None:
        with store.publish(PROBLEM) as write:
            write("problem", 0, blocks.from_json(self.json))

    @classmethod
    def open(cls, store: Store) -> Self | None:
        if not store.has(PROBLEM):
            return None
        return cls.from_json(blocks.to_json(store.read(PROBLEM, "problem")))


def bias_name(factor: str) -> str:
    return f"{factor}_bias"


def pace_name(factor: str) -> str:
    return f"{factor}_pace"


def row_bytes(rank: int, dtype: str) -> int:
    """Of a factor's row, with its number, its offset and its paces."""
    return (rank + 8) * np.dtype(dtype).itemsize


def entry_bytes(order: int, dtype: str) -> int:
    return 4 * order + np.dtype(dtype).itemsize
