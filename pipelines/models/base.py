"""What every model says about itself: its options, what it needs of the data, and how it is used."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

from matrixops.errors import Refusal
from matrixops.expressions import Expr
from matrixops.ingest import Needs, Reading
from matrixops.runs.identity import EDITION
from pipelines.models.options import each_of, numbered, option, options_of
from pipelines.summary import Summary

MAX_RANK = 4096  # every process holds a few rank-by-rank matrices
ITERATIONS = 200
TOL_HELP = "stop once this share of the objective is left to gain; 0 runs them all"
CLUSTERING_TOL = 1e-6  # no clustering explains most of the error, so labels still move when it barely does

Factors = dict[str, Expr]


class Solution(NamedTuple):
    """A finished fit, as expressions."""

    X: Expr
    factors: Factors
    summary: Summary


@dataclass(frozen=True, kw_only=True)
class Model:
    """Its fields are the settings that define a run. Its docstring is the help of its task."""

    rank: int = option(None, "the number of components", low=1, high=MAX_RANK)
    seed: int = option(0, "of the start", low=0, high=2**63 - 1)
    init: str = option("random", "or a folder of <factor>.npy, or an earlier run")
    dtype: str = option("float64", "of the data and the factors", choices=("float64", "float32"))

    starts: ClassVar[tuple[str, ...]] = ("random",)  # the methods that `init` may name
    tol: ClassVar[float] = 3e-5  # the default
    needs: ClassVar[Needs] = Needs(nonnegative=True)
    memberships: ClassVar[tuple[str, ...]] = ()  # factors whose largest entry in a row is that row's cluster
    predicts_values: ClassVar[bool] = True  # or else its scores serve only to rank
    paper: ClassVar[dict[str, Any]] = {"init": "random"}  # the defaults of the task that follows the paper
    # By edition, what an option that was left out meant up to then, if that is not today's default.
    # After a default is changed, {1: {"init": "random"}} keeps the runs of edition 1 going.
    former: ClassVar[dict[int, dict[str, Any]]] = {}

    def __init_subclass__(cls) -> None:
        options_of(cls.__mro__[1])  # its fields must exist before @dataclass looks for them

    def __new__(cls, **_: Any) -> Self:
        options_of(cls)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        if self.rank is None:
            raise Refusal("--rank is missing. Give the number of components, such as --rank 10.")
        for name, declared in options_of(type(self)).items():
            for value in each_of(getattr(self, name)) if declared.repeats else [getattr(self, name)]:
                declared.check(name, value)

    @classmethod
    def of(cls, given: Mapping[str, Any], edition: int = EDITION) -> Self:
        """Options that are left out or None take the defaults of that edition."""
        own = {name: given[name] for name in options_of(cls) if given.get(name) is not None}
        return cls(**cls.defaults_in(edition) | own)

    @classmethod
    def defaults_in(cls, edition: int) -> dict[str, Any]:
        """Those that have changed since."""
        changes = [cls.former[last] for last in sorted(cls.former, reverse=True) if last >= edition]
        return {name: value for change in changes for name, value in change.items()}

    @classmethod
    def help(cls, name: str, default: Any) -> str:
        declared = options_of(cls)[name]
        choices = cls.starts if name == "init" else declared.choices
        text = declared.help if default in (None, "") else declared.help.partition("; default")[0]
        is_told = default not in (None, "") and default is not False
        return "; ".join(filter(None, [" or ".join(choices), text, f"default {default}" * is_told]))

    @property
    def name(self) -> str:
        return model_name(type(self))

    @property
    def is_given(self) -> bool:
        """Whether `init` names factors on disk, not a method."""
        return self.init not in self.starts

    @property
    def copies(self) -> int:
        """How many matrices the size of a factor share the room that a job has for one."""
        return 1

    @property
    def width(self) -> int:
        """The values in a row of the widest factor, for which the blocks are cut."""
        return self.rank * self.copies

    @property
    def named_needs(self) -> Needs:
        return replace(self.needs, model=self.name)

    def further_inputs(self, main: Reading) -> dict[str, tuple[Any, Reading]]:
        """Each source that an option gives, and how to read it. Option NAME_columns chooses its columns."""
        found = {}
        for name in (name for name, declared in options_of(type(self)).items() if declared.is_path):
            columns = numbered(name, getattr(self, f"{name}_columns", None))
            for key, source in numbered(name, getattr(self, name)).items():
                found[key] = source, Reading(columns=columns.get(key, ""), encoding=main.encoding)
        return found

    def mode_matrices(self, fit: Solution) -> list[Expr]:
        """One for each mode of X. A cell's prediction is the product of its rows, summed over columns."""
        raise NotImplementedError

    def profiles(self, fit: Solution, mode: int) -> Expr:
        """The rows by which the ids of one mode are alike."""
        return self.mode_matrices(fit)[mode]

    def bases(self, fit: Solution) -> list[Expr]:
        """For each mode but the first, the matrix that the loadings of a row multiply."""
        return self.mode_matrices(fit)[1:]

    def fold(self, fit: Solution, new: Expr, bases: list[Expr]) -> Expr:
        """The loadings of each row of `new`."""
        raise NotImplementedError


def model_name(kind: type[Model]) -> str:
    return kind.__name__.removesuffix("Model")


def factor_names(order: int) -> list[str]:
    """A tensor's, one for each mode."""
    return [*"UVW", *(f"U{mode + 1}" for mode in range(3, order))][:order]
