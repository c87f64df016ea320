"""The program of one phase of a job, as the plain data that `evaluation` runs."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from matrixops.budget import Budget
from matrixops.expressions import Axis, Expr
from matrixops.graph import walk
from matrixops.job import reference
from matrixops.kernels import entrywise
from matrixops.matrix import Matrix

WHOLE = "whole "  # before a key: all of its rows, as Tiles
CHUNK_BYTES = 2**19  # of a tall matrix at a time, so that a pass works in the cache
SHARED_CACHE_BYTES = 2**22  # what else may be walked again and again at no great cost
WORKSPACE = 3  # copies of a small matrix that LAPACK or a product makes on the way


@dataclass(frozen=True)
class Limits:
    memory: int
    fused: bool = True

    def broadcasts(self, tall: Expr) -> bool:
        return tall.nbytes <= Budget(self.memory).broadcast


@dataclass(frozen=True)
class Phase:
    axis: Axis | None
    nodes: list[Expr]
    received: list[Expr]  # the sums that the shuffle brings
    kept: Collection[str]  # keys of the nodes that later jobs read
    limits: Limits

    @cached_property
    def _here(self) -> set[str]:
        return {node.key for node in [*self.placed, *self.received]}

    @cached_property
    def placed(self) -> list[Expr]:
        return self.nodes if self.axis else []

    @cached_property
    def smalls(self) -> list[Expr]:
        """With no axis to walk, the nodes themselves are small."""
        smalls = small_sources(self.nodes) if self.axis else walk(self.nodes, lambda node: node.kind == "sum")
        return [node for node in smalls if node.key not in self._here]

    @cached_property
    def aligned(self) -> list[Expr]:
        return _distinct(
            [arg for node in self.placed for arg in aligned_args(node) if arg.key not in self._here]
        )

    @cached_property
    def blocks(self) -> list[Expr]:
        return [node for node in self.aligned if node.kind != "rows"]

    @cached_property
    def wholes(self) -> list[Expr]:
        return _distinct([node.args[position] for node in self.placed for position in node.whole])

    @cached_property
    def sums(self) -> list[Expr]:
        return [node for node in self.placed if node.kind == "sum"]

    @cached_property
    def reads(self) -> list[Expr]:
        return [*self.blocks, *self.wholes, *(node for node in self.smalls if node.kind in ("input", "sum"))]

    @cached_property
    def _walked(self) -> list[Expr]:
        computed = [node for node in self.placed if node.kind == "apply"]
        return [*computed, *self.blocks, *(node for node in self.received if not node.is_small)]

    @cached_property
    def _far(self) -> list[Expr]:
        """Tall matrices of another axis, whose rows are met in no order."""
        return [*self.wholes, *(node for node in self.sums if not node.is_small)]

    @cached_property
    def rows(self) -> int:
        return max(np.diff(self.axis.cuts).tolist()) if self.axis else 1

    @cached_property
    def chunk(self) -> int:
        """Each chunk walks the far matrices again, which is worth it only while they stay in the cache."""
        far_stay = all(self.limits.broadcasts(n) and n.nbytes <= SHARED_CACHE_BYTES // 2 for n in self._far)
        if not far_stay or any(node.is_data and node.key in self.kept for node in self.placed):
            return self.rows
        fitting = [(SHARED_CACHE_BYTES if n.is_data else CHUNK_BYTES) // _row_bytes(n) for n in self._walked]
        return min(max(min(fitting, default=self.rows), 64), self.rows)

    @cached_property
    def peak(self) -> int:
        """The bytes that one call holds, with those that it shares with the other calls."""
        held = {*self.kept, *(node.key for node in [*self.blocks, *self.received])}
        near = sum(_bytes(n, self.rows if n.key in held else self.chunk) for n in self._walked)
        # Of a streamed matrix there is one block, and a batch of rows gathered from it.
        far = sum(n.nbytes if self.limits.broadcasts(n) else 2 * _bytes(n, _longest(n)) for n in self._far)
        smalls = [node.nbytes for node in [*self.smalls, *self.sums, *self.received] if node.is_small]
        return near + far + sum(smalls) + WORKSPACE * max(smalls, default=0)

    def program(self, names: Mapping[str, str], shares: Mapping[str, int]) -> dict[str, Any]:
        """`names` are those of the outputs. A small sum that reducers made is stored as several `shares`."""
        steps = [node for node in self.placed if node.kind == "apply"]
        olds = {(old.symbol, old.shape, old.dtype): old.key for old in self.blocks if old.kind == "input"}
        news = {(names.get(new.key, ""), new.shape, new.dtype): new.key for new in steps}
        return {
            "cuts": self.axis.cuts if self.axis else None,
            "chunk": self.chunk,
            "received": [self._layout(node) for node in self.received],
            "small_reads": {node.key: shares.get(node.key, 1) for node in self.reads if node.is_small},
            "small_steps": [_step(node) for node in self.smalls if node.kind in ("apply", "rows")],
            "numbers": [node.key for node in self.aligned if node.kind == "rows"],
            "blocks": [node.key for node in self.blocks],
            "wholes": [self._layout(node) for node in self.wholes],
            "steps": [_step(node) for node in steps],
            "sums": [_step(node) | self._layout(node) for node in self.sums],
            "replaces": {news[factor]: old for factor, old in olds.items() if factor in news},
            "writes": [node.key for node in [*self.received, *self.nodes] if node.key in self.kept],
        }

    def _layout(self, node: Expr) -> dict[str, Any]:
        rows = node.shape[0]
        return {
            "key": node.key,
            "shape": [int(rows), int(node.shape[1])],
            "dtype": node.dtype,
            "cuts": rows.cuts if isinstance(rows, Axis) else None,
            "fits": node.is_small or self.limits.broadcasts(node),
        }


def aligned_args(node: Expr) -> list[Expr]:
    return [arg for position, arg in enumerate(node.args) if not arg.is_small and position not in node.whole]


def small_sources(nodes: Iterable[Expr]) -> list[Expr]:
    """The small nodes that these are computed from, down to sums and inputs."""
    return walk((arg for node in nodes for arg in node.args if arg.is_small), lambda node: node.kind == "sum")


def origin(data: Expr) -> Matrix:
    """The input that this data derives from, which has as many entries."""
    return next(node.matrix for node in walk([data], lambda node: bool(node.matrix)) if node.matrix)


def _row_bytes(node: Expr) -> int:
    width = math.ceil(origin(node).entries / int(node.shape[0])) if node.is_data else int(node.shape[1])
    return max(width, 1) * np.dtype(node.dtype).itemsize


def _bytes(node: Expr, rows: int) -> int:
    """Of so many rows. A block of data that has many rows has short ones."""
    if not node.is_data:
        return _row_bytes(node) * rows
    assert isinstance(node.shape[0], Axis)
    return min(_row_bytes(node) * rows, origin(node).block_entries(node.shape[0].blocks) * 8)


def _longest(node: Expr) -> int:
    assert isinstance(node.shape[0], Axis)
    return max(np.diff(node.shape[0].cuts).tolist())


def _distinct(nodes: list[Expr]) -> list[Expr]:
    return list({node.key: node for node in nodes}.values())


def _step(node: Expr) -> dict[str, Any]:
    if node.kind == "rows":
        options = {"size": node.shape[0]}
        return {"key": node.key, "function": reference(entrywise.numbers), "args": [], "options": options}
    args = [WHOLE + arg.key if i in node.whole else arg.key for i, arg in enumerate(node.args)]
    return {"key": node.key, "function": node.function, "args": args, "options": dict(node.options)}
