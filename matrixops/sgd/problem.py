"""What every job of a fit knows about it: plain data that no epoch changes.

A field with a default was added after the first release, whose runs lack it and behave as that default says.
"""

import math
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from matrixops.job import Context
from matrixops.runs.checkpoints import BLOCKS
from matrixops.sgd import strata
from matrixops.sgd.kernels import CENTRE, DECAY, SHARE
from matrixops.storage import blocks
from matrixops.storage.stores import Store

FOLDER = f"{BLOCKS}/strata"
PROBLEM = f"{FOLDER}/problem"
RATES = f"{FOLDER}/paces"  # this and rates_name() keep the word that the first release stored

RENAMED = {"parts": "data_sets", "cells_per_file": "patches_per_file", "step": "step_size"}


@dataclass(frozen=True)
class FactorSpec:
    """A factor's size, scale and constraints."""

    size: int
    unit: float  # the magnitude that the data suggests for its entries
    simplex: str  # "rows", "columns" or ""
    biased: bool
    centre: float  # where the L2 penalty pulls its entries
    level: float = 0.0  # where its first component starts, if that component carries the data's mean


@dataclass(frozen=True)
class DataSet:
    """The main data, X, or side data: Y, Y2, Y3..."""

    name: str
    factors: list[str]  # one for each mode
    shared: int  # the mode that it has in common with X; of X, that which it has in common with Y
    entries: int
    squares: float  # of its values less `mean`
    mean: float  # the constant in its predictions
    weight: float
    zeros: bool  # its absent cells are zeros, not missing
    held: float  # the share of its entries in the validation sample
    patches_per_file: int
    average: float = 0.0  # of its values, with heavy tails capped
    deviation: float = 0.0  # likewise
    explained: float = 0.0  # the mean square that the steps are sized for; 0 means that of `squares`
    error_cap: float | None = None  # the loss of a larger error grows linearly (Huber, 1964)

    @property
    def order(self) -> int:
        return len(self.factors)

    @property
    def folder(self) -> str:
        return f"{FOLDER}/{self.name}"

    @property
    def mean_square(self) -> float:
        """The weighted mean square of what there is to explain."""
        return self.weight * self.explained or self.weight * self.squares / self.entries


@dataclass(frozen=True)
class Problem:
    d: int
    rank: int
    dtype: str
    seed: int
    factors: dict[str, FactorSpec]
    data_sets: list[DataSet]
    nonnegative: bool
    positive_start: bool
    fixed_step: bool
    l1: float
    anchored: bool = False  # the L2 penalty pulls the first component to its level

    @property
    def main(self) -> DataSet:
        return self.data_sets[0]

    @property
    def scale(self) -> float:
        """The root mean square of what there is to explain in the main data."""
        return self.main.mean_square**0.5

    @property
    def has_level(self) -> bool:
        return any(factor.level for factor in self.factors.values())

    def first_share(self, name: str) -> float:
        """The share of the step size that a factor's first component takes.

        A change of that component is multiplied by the other factors' levels, which dwarf their units.
        """
        gains = {key: max(abs(factor.level) / factor.unit, 1) ** 2 for key, factor in self.factors.items()}
        data_sets = (data for data in self.data_sets if name in data.factors)
        return gains[name] / max(math.prod(gains[key] for key in data.factors) for data in data_sets)

    @cached_property
    def components(self) -> dict[str, np.ndarray]:
        """For each factor, the rows SHARE, DECAY and CENTRE that the kernels name."""
        tables = {}
        for name, factor in self.factors.items():
            tables[name] = table = np.ones((3, self.rank), self.dtype)
            table[SHARE, 0], table[CENTRE] = self.first_share(name), factor.centre
            if self.anchored:  # straying from the level then costs what any component of that effect would
                table[DECAY, 0], table[CENTRE, 0] = 1 / table[SHARE, 0], factor.level or factor.centre
        return tables

    @cached_property
    def subepochs(self) -> int:
        return strata.subepochs([data.order for data in self.data_sets], self.d)

    def visits(self, subepoch: int) -> list[list[strata.Patch | None]]:
        orders, shared = zip(*((data.order, data.shared) for data in self.data_sets), strict=True)
        meets = [self.main.factors.index(data.factors[data.shared]) for data in self.data_sets]
        return strata.visits(subepoch, list(orders), list(shared), self.d, meets)

    def files(self, data: DataSet) -> int:
        return -(-(self.d**data.order) // data.patches_per_file)

    def stored_names(self, factors: Any) -> list[str]:
        """Those factors, and the offsets of the ones that have them."""
        return [*factors, *(bias_name(name) for name in factors if self.factors[name].biased)]

    @cached_property
    def block_bytes(self) -> int:
        """Of one block of every factor."""
        rows = sum(-(-factor.size // self.d) for factor in self.factors.values())
        return rows * row_bytes(self.rank, self.dtype)

    @cached_property
    def file_bytes(self) -> int:
        """Of one file of entries of each data set."""
        return sum(
            data.entries // self.files(data) * entry_bytes(data.order, self.dtype) for data in self.data_sets
        )

    @cached_property
    def inputs(self) -> dict[str, str]:
        """The folders of the entries and rates, by the names of their blocks."""
        rates = {rates_name(name): RATES for name in self.factors}
        return {data.name: data.folder for data in self.data_sets} | rates

    @cached_property
    def json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        fields = with_current_names(fields)
        factors = {name: FactorSpec(**factor) for name, factor in fields["factors"].items()}
        data_sets = [DataSet(**with_current_names(data)) for data in fields["data_sets"]]
        fields.update(factors=factors, data_sets=data_sets)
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


def with_current_names(fields: dict[str, Any]) -> dict[str, Any]:
    """Stored runs may have the first release's names for their fields."""
    return {RENAMED.get(name, name): value for name, value in fields.items()}


def bias_name(factor: str) -> str:
    return f"{factor}_bias"


def rates_name(factor: str) -> str:
    return f"{factor}_pace"


def row_bytes(rank: int, dtype: str) -> int:
    """Of a factor's row, with its number, its offset and its rates."""
    return (rank + 8) * np.dtype(dtype).itemsize


def entry_bytes(order: int, dtype: str) -> int:
    return 4 * order + np.dtype(dtype).itemsize
