"""Consensus NMF (Kotliar et al., 2019): the components that many restarts of NMF agree on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from matrixops.algorithms.consensus import column_scores, consensus, stability
from matrixops.algorithms.scaling import lengths
from matrixops.errors import Refusal
from matrixops.expressions import Expr, Shape
from pipelines.models.base import Factors
from pipelines.models.nmf import NMFModel
from pipelines.models.options import option

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class ConsensusNMFModel(NMFModel):
    """Fit NMF from several starts at once, and combine the components that recur."""

    init: str = option("mixed", "of the restarts; mixed takes turns")
    restarts: int = option(20, "the number of NMF fits to combine", low=2, high=200)
    outlier_distance: float = option(
        0.5, "drop a restart's component if its mean distance to the nearest others is larger", positive=True
    )

    starts = ("mixed", "random", "nndsvd")
    former = {}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_given:
            raise Refusal(
                "--init is mixed, random or nndsvd here. Restarts from given factors would be alike."
            )

    @property
    def copies(self) -> int:
        return self.restarts * super().copies

    @property
    def width(self) -> int:
        return self.restarts * self._single(0).width

    def _single(self, number: int) -> NMFModel:
        seed = int(np.random.default_rng([self.seed, number]).integers(2**63))
        return NMFModel.of(vars(self) | {"seed": seed, "init": self._init_of(number)})

    def _init_of(self, number: int) -> str:
        """Random starts show what is stable. Spectral ones favour the heavier of rare, rival components."""
        return ("random", "nndsvd")[number % 2] if self.init == "mixed" else self.init

    def _each(self, *named: Factors) -> Iterator[tuple[NMFModel, list[Factors]]]:
        """Each restart with its share of these matrices, under its own names for them."""
        for number in range(self.restarts):
            end = f"_{number}"
            own = [
                {name.removesuffix(end): M for name, M in each.items() if name.endswith(end)}
                for each in named
            ]
            yield self._single(number), own

    def modes(self, X: Expr) -> dict[str, int | None]:
        numbered = {f"{name}_{n}": mode for n in range(self.restarts) for mode, name in enumerate("FG")}
        return super().modes(X) | numbered

    def shapes(self, X: Expr) -> dict[str, Shape]:
        return self._single(0).shapes(X)

    def iterated(self, X: Expr) -> dict[str, Shape]:
        return _joined([self.shapes(X)] * self.restarts)

    def start(self, X: Expr) -> Factors:
        return _joined([single.start(X) for single, _ in self._each()])

    def kept(self, X: Expr, factors: Factors) -> Factors:
        return _joined([single.kept(X, *own) for single, own in self._each(factors)])

    def step(self, X: Expr, factors: Factors, kept: Factors) -> tuple[Factors, Factors]:
        """The planner puts the restarts' steps into the same jobs, so that each block is read once."""
        steps = [single.step(X, *own) for single, own in self._each(factors, kept)]
        return _joined([step[0] for step in steps]), _joined([step[1] for step in steps])

    def objective(self, X: Expr, *factors: Expr) -> Expr:
        """The mean of the restarts'."""
        single = self._single(0)
        first, *others = (
            single.objective(X, *pair) for pair in zip(factors[::2], factors[1::2], strict=True)
        )
        return sum(others, first) / self.restarts

    def _combined(self, X: Expr, factors: Sequence[Expr]) -> tuple[Expr, Expr]:
        """The consensus G, and F refitted to it."""
        G = consensus(factors[1::2], self.outlier_distance, self.seed)
        on_F = self.penalties(X)[0]
        return self.loadings(X, [G], on_F.l1, on_F.l2), G

    def sizes(self, F: Expr, G: Expr) -> Expr:
        """G's columns sum to 1, so F says how much of each row a component explains, as in the paper."""
        return 1 / G.sum(0)

    def finish(self, X: Expr, *factors: Expr) -> Factors:
        return super().finish(X, *self._combined(X, factors))

    def scales(self, X: Expr, *factors: Expr) -> Factors:
        return super().scales(X, *self._combined(X, factors))

    def figures(self, X: Expr, *factors: Expr) -> Factors:
        """Spectral starts resemble each other, so their agreement would prove little."""
        F, G = self._combined(X, factors)
        witnesses = factors[1::4] if self.init == "mixed" else factors[1::2]
        return {"stability": stability(G, witnesses) @ self.order(lengths(F) * lengths(G))}

    def score_columns(self, whole: Expr, finished: Factors) -> Expr | None:
        if self.absent == "missing":
            return None
        return column_scores(whole, finished["F"] / finished["F"].sum(1))


def _joined(each: Sequence[dict[str, T]]) -> dict[str, T]:
    return {f"{name}_{number}": value for number, own in enumerate(each) for name, value in own.items()}
