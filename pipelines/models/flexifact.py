"""FlexiFaCT (Beutel et al., 2014): stochastic gradient descent on the observed cells of coupled data."""

import re
from dataclasses import dataclass
from itertools import cycle
from typing import Any, NamedTuple, cast

from matrixops.algorithms.folding import least_observed_squares
from matrixops.errors import Refusal, flag
from matrixops.expressions import Expr, rowwise
from matrixops.ingest import Needs
from matrixops.scoring.cells import with_offsets
from matrixops.sgd.problem import bias_name
from pipelines.models.base import Model, Solution
from pipelines.models.options import each_of, numbered, option
from pipelines.summary import Summary


class FlexiFaCTSummary(Summary, total=False):
    rmse: float
    relative_noise: float
    closing_epochs: int
    rollbacks: int
    blocks: int
    l2: dict[str, float]
    levels: dict[str, float]
    level_l2: dict[str, float]
    error_caps: dict[str, float]
    mean: float
    bias_l2: float
    coupled_factors: list[str]  # a second side data set has coupled_2_factors, and so on
    coupled_weight: float
    coupled_zeros: bool


class Side(NamedTuple):
    """The options of one side data set."""

    name: str  # "coupled", "coupled_2"... Its folder and its keys in the summary are named for it
    mode: str
    weight: float | None


@dataclass(frozen=True, kw_only=True)
class FlexiFaCTModel(Model):
    """Fit the observed cells of a matrix or tensor, alone or with side data."""

    init: str = "spectral"
    dtype: str = "float32"
    loss: str = option(
        "robust", "robust caps the pull of huge errors where tails are heavy", choices=("robust", "squared")
    )
    blocks: int | None = option(None, "in each mode; default: from the data and the memory", low=1, high=1024)
    step: float | None = option(None, "a fixed step; default: one that adapts to the data", positive=True)
    validation: float | None = option(
        None, "the share of entries held out to decide when to stop; 0 for none", low=0, high=0.5
    )
    l1: float = option(0.0, "the weight of a penalty that makes the factors sparse", low=0)
    l2: float | None = option(
        None, "the weight, for each entry, of a penalty on its rows; default: follows the noise", low=0
    )
    nonnegative: bool = option(False, "keep the factors at or above 0")
    simplex: str = option("", "factors whose rows or columns sum to 1, such as U:rows,V:columns")
    biases: bool = option(False, "add a mean and an offset for each id, as ratings need")
    coupled: Any = option(
        None, "side data that shares one mode with the data; repeat it for more", is_path=True, repeats=True
    )
    coupled_columns: str = option(
        "", "the columns of each side data set, such as movieId,genres:split,1.0", repeats=True
    )
    coupled_mode: str = option(
        "", "the mode that each shares, by name or from 1; default: the matching name", repeats=True
    )
    coupled_weight: float | None = option(
        None, "of each one's squared error; default: evens out the scales", positive=True, repeats=True
    )

    needs = Needs(absent="missing", tensors=True)
    starts = ("spectral", "random")
    tol = 1e-4
    paper = {"init": "random", "loss": "squared", "validation": 0.0, "l2": 0.0, "coupled_weight": 1.0}
    former = {1: {"init": "random", "loss": "squared"}}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.coupled is None and (self.coupled_columns or self.coupled_mode):
            raise Refusal("--coupled is missing. --coupled-columns and --coupled-mode describe that file.")
        count = len(each_of(self.coupled))
        if count > 1 and len(self.sides) < count:
            raise Refusal("One --coupled is empty. Name a file or a folder for each.")
        for name in "coupled_columns", "coupled_mode", "coupled_weight":
            # One weight may stand for all, as the poster's 1 does.
            given = each_of(getattr(self, name))
            if len(given) != count and not (
                len(given) == 1 and (given[0] is None or name == "coupled_weight")
            ):
                raise Refusal(
                    f"There are {count} --coupled and {len(given)} {flag(name)}. "
                    "Give one for each, in the same order, and '' where the default will do."
                )
        self.simplex_by_factor()

    @property
    def sides(self) -> list[Side]:
        modes, weights = each_of(self.coupled_mode), each_of(self.coupled_weight)
        given = zip(numbered("coupled", self.coupled), cycle(modes), cycle(weights), strict=False)
        return [Side(name, str(mode or ""), weight) for name, mode, weight in given]

    def simplex_by_factor(self) -> dict[str, str]:
        found = [
            re.fullmatch(r"\s*(\w+):(rows|columns)\s*", item) for item in self.simplex.split(",") if item
        ]
        chosen = {match[1].upper(): match[2] for match in found if match}
        if len(chosen) < len(found):
            raise Refusal(
                f"--simplex takes a list like U:rows,V:columns, each factor once, not {self.simplex}."
            )
        return chosen

    def mode_matrices(self, fit: Solution) -> list[Expr]:
        names, matrices = fit.summary["main_factors"], []
        for mode, name in enumerate(names):
            matrix = fit.factors[name]
            if self.biases:
                mean = 0 if mode else cast(FlexiFaCTSummary, fit.summary)["mean"]
                offsets, shape = (
                    fit.factors[bias_name(name)] + mean,
                    (matrix.shape[0], self.rank + len(names)),
                )
                matrix = rowwise(with_offsets, matrix, offsets, shape=shape, mode=mode, modes=len(names))
            matrices.append(matrix)
        return matrices

    def profiles(self, fit: Solution, mode: int) -> Expr:
        return fit.factors[fit.summary["main_factors"][mode]]

    def fold(self, fit: Solution, new: Expr, bases: list[Expr]) -> Expr:
        summary = cast(FlexiFaCTSummary, fit.summary)
        simplex = self.simplex_by_factor().get(name := summary["main_factors"][0])

        def each(component: Any, offset: Any) -> list[Any]:
            return [component] * self.rank + [offset] * self.biases

        l2_each, centres = each(summary["l2"][name], 0), []
        if "level_l2" in summary:
            centres = each(0, 0)
            l2_each[0], centres[0] = summary["level_l2"][name], summary["levels"][name]
        return least_observed_squares(
            new,
            bases,
            self.rank,
            l1=each(self.l1 / 2, 0),
            l2=each(0, summary.get("bias_l2")),
            l2_each=l2_each,
            centres=centres,
            nonnegative=each(self.nonnegative or bool(simplex), False),
            simplex=each(simplex == "rows", False),
            mean=summary.get("mean", 0),
        )
