"""Starts for the ids that an earlier run did not have: each is fitted to what that run knew."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from matrixops.algorithms.folding import least_squares
from matrixops.expressions import Expr, maximum, rewrite
from matrixops.job import reference
from matrixops.kernels import dense
from pipelines.given import FLOOR

if TYPE_CHECKING:
    from pipelines.rule import Rule


def factor_and_basis(side: Expr, other: Expr) -> tuple[Expr, Expr] | None:
    """F and B such that F B^T = side other^T, if `side` is a factor F or F times a small matrix."""
    if side.function == reference(dense.matmul) and side.args[0].kind == "input":
        return side.args[0], other @ side.args[1].T
    return (side, other) if side.kind == "input" else None


def blend(old: Expr, new: Expr, fresh: Expr, floored: bool) -> Expr:
    """`new` in the rows where `fresh` is 1."""
    if floored:
        new = maximum(new, old.sum(0) * (FLOOR / int(old.shape[0])))
    return old * (1 - fresh) + new * fresh


def fit_newcomers(
    model: "Rule", X: Expr, factors: dict[str, Expr], fresh: Mapping[str, Expr]
) -> dict[str, Expr]:
    """First the new rows, to the known columns. Then the new columns, to all rows."""
    names = {factor.key: name for name, factor in factors.items()}
    try:
        L, R = model.approximation(X, *factors.values())
    except NotImplementedError:
        return factors
    pairs = [(X, factor_and_basis(L, R)), (X.T, factor_and_basis(R, L))]
    values = {
        name: factor * (1 - fresh[name]) if name in fresh else factor for name, factor in factors.items()
    }
    result = dict(factors)
    for data, pair in pairs:
        if pair and (name := names.get(pair[0].key, "")) in fresh:
            known = {factors[n].key: value for n, value in values.items()}
            basis = rewrite({"basis": pair[1]}, known)["basis"]
            fitted = least_squares(data, [basis], model.needs_nonnegative_factors)
            values[name] = result[name] = blend(factors[name], fitted, fresh[name], model.is_multiplicative)
    return result
