"""What each kind of model is to those who use it: its sides, and how it takes in new rows.

The sides are one matrix for each mode of the data; see matrixops.serving.scoring.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from matrixops.algorithms.folding import least_divergence, least_observed_squares, least_squares
from matrixops.errors import Refusal
from matrixops.expressions import Expr, rowwise
from matrixops.scoring.cells import with_offsets
from matrixops.sgd.problem import bias_name
from pipelines.convex import ConvexNMFModel
from pipelines.cp import CPModel
from pipelines.flexifact import FlexiFaCTModel
from pipelines.newcomers import factor_and_basis
from pipelines.nmf import NMFModel


@dataclass(frozen=True)
class Form:
    """Any rule, as far as its `approximation` tells."""

    model: Any
    X: Expr  # the data that it was fitted to
    factors: Mapping[str, Expr]
    summary: Mapping[str, Any]

    def sides(self) -> list[Expr]:
        try:
            L, R = self.model.approximation(self.X, *(self.factors[n] for n in self.model.shapes(self.X)))
        except (NotImplementedError, AttributeError):
            raise Refusal(f"{self.model.name} has no approximation(), so its cells have no scores.") from None
        return [L, R]

    def bases(self) -> list[Expr]:
        """For each further mode, the matrix that the loadings of a row multiply."""
        if not (found := factor_and_basis(*self.sides())):
            raise Refusal(
                f"{self.model.name} cannot take in new rows: the left side of its approximation() "
                "must be a factor, or a factor times a small matrix."
            )
        return [found[1]]

    def fold(self, new: Expr, bases: list[Expr]) -> Expr:
        """The loadings of each row of `new`."""
        return least_squares(new, bases, self.model.needs_nonnegative_factors)


class NMFForm(Form):
    def fold(self, new: Expr, bases: list[Expr]) -> Expr:
        # The penalties were on F as it stood before finish() scaled it.
        on_F = self.model.penalties(self.X)[0]
        scales = np.array(self.summary.get("scales", {}).get("F", 1.0))
        l1, l2 = (on_F.l1 * scales).tolist(), (on_F.l2 * scales**2).tolist()
        if self.model.loss == "kl":
            return least_divergence(new, bases[0], l1, l2)
        return least_squares(new, bases, True, l1, l2)


class ConvexForm(Form):
    def sides(self) -> list[Expr]:
        return [self.factors[name] for name in ("GF" if self.model.cluster == "rows" else "FG")]

    def bases(self) -> list[Expr]:
        if self.model.cluster != "rows":
            raise Refusal(
                "This ConvexNMF clustered the columns, and new samples must be rows. "
                "Fit it with --transpose instead of --cluster columns."
            )
        return super().bases()


class CPForm(Form):
    def sides(self) -> list[Expr]:
        return [self.factors[name] for name in self.model.modes(self.X)]

    def bases(self) -> list[Expr]:
        return self.sides()[1:]

    def fold(self, new: Expr, bases: list[Expr]) -> Expr:
        return least_squares(new, bases, self.model.nonnegative)


class FlexiFaCTForm(Form):
    def sides(self) -> list[Expr]:
        names = self.summary["main_factors"]
        return [self._side(name, mode, len(names)) for mode, name in enumerate(names)]

    def _side(self, name: str, mode: int, modes: int) -> Expr:
        factor = self.factors[name]
        if not self.model.biases:
            return factor
        offsets = self.factors[bias_name(name)] + (0 if mode else self.summary["mean"])
        shape = (factor.shape[0], self.model.rank + modes)
        return rowwise(with_offsets, factor, offsets, shape=shape, mode=mode, modes=modes)

    def bases(self) -> list[Expr]:
        return self.sides()[1:]

    def fold(self, new: Expr, bases: list[Expr]) -> Expr:
        model, summary = self.model, self.summary
        simplex = model.simplex_by_factor().get(name := summary["main_factors"][0])

        def each(component: Any, offset: Any) -> list[Any]:
            return [component] * model.rank + [offset] * model.biases

        return least_observed_squares(
            new,
            bases,
            model.rank,
            l1=each(model.l1 / 2, 0),
            l2=each(0, summary.get("bias_l2")),
            l2_each=each(summary["l2"][name], 0),
            nonnegative=each(model.nonnegative or bool(simplex), False),
            simplex=each(simplex == "rows", False),
            mean=summary.get("mean", 0),
        )


FORMS: dict[type, type[Form]] = {
    NMFModel: NMFForm,
    ConvexNMFModel: ConvexForm,
    CPModel: CPForm,
    FlexiFaCTModel: FlexiFaCTForm,
}


def form_class(model: Any) -> type[Form]:
    """A subclass that writes its own approximation() is taken at its word."""
    for kind in type(model).__mro__:
        if kind in FORMS or "approximation" in vars(kind):
            return FORMS.get(kind, Form)
    return Form
