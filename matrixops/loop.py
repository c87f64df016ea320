"""Plans a rule as a loop: what runs once, what runs every iteration, and what one hands to the next."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from matrixops.expressions import Expr, label, stored
from matrixops.graph import rewrite, walk
from matrixops.phases import Limits, origin
from matrixops.planner import Plan, lower, plan
from matrixops.planning.schedule import Group, is_placed, schedule

OBJECTIVE = "objective"

Factors = Mapping[str, Expr]


@dataclass(frozen=True)
class Loop:
    """One way to cut the endless chain of updates into iterations."""

    fixed: dict[str, Expr]  # the same in every iteration, such as the transpose of X
    carried: dict[str, Expr]  # sums over the factors that the previous iteration's pass can compute
    outputs: dict[str, Expr]
    lags: bool  # the objective is that of the factors going in, which shares their pass
    limits: Limits
    factors: tuple[str, ...]

    @cached_property
    def plan(self) -> Plan:
        return plan(self.outputs, self.limits, self.factors)

    def cost(self) -> tuple[int, ...]:
        groups = schedule(self.outputs.values(), set())
        return len(groups), sum(map(_reads_data, groups)), self.lags, sum(len(g.members) for g in groups)


def plan_loop(
    factors: Factors, rule: Callable[[Factors], Factors], objective: Callable[[Factors], Expr], limits: Limits
) -> Loop:
    """Of the ways to cut the loop, the one with the fewest jobs, then the fewest passes over the data."""
    updated = dict(rule(factors))
    objectives = [objective(updated), objective(factors)]
    choices = product((False, True), repeat=2) if limits.fused else [(False, False)]
    cuts = (_cut(factors, updated, objectives[lags], lags, carries, limits) for lags, carries in choices)
    return min(cuts, key=Loop.cost)


def _cut(
    factors: Factors, updated: Factors, objective: Expr, lags: bool, carries: bool, limits: Limits
) -> Loop:
    outputs = lower({**updated, OBJECTIVE: objective}, limits)
    # Small results are made last, so their sums can wait for a pass of their own iteration.
    talls = [outputs[name] for name in factors if not outputs[name].is_small]
    carried = _sums_of_old_factors(talls) if carries else {}
    following = rewrite(carried, {factor.key: outputs[name] for name, factor in factors.items()})
    outputs = _read(outputs | following, carried)
    fixed = fixed_parts(outputs)
    return Loop(fixed, _read(carried, fixed), _read(outputs, fixed), lags, limits, tuple(factors))


def _sums_of_old_factors(updated: list[Expr]) -> dict[str, Expr]:
    new = {node.key for node in updated if node.kind != "input"}
    sums = {}
    for node in walk(updated):
        if any(arg.key in new for arg in node.args):
            new.add(node.key)
        elif node.kind == "sum" and node.varies:
            sums[f"sum-{node.key}"] = node
    return sums


def fixed_parts(outputs: Factors) -> dict[str, Expr]:
    """The largest parts that no iteration changes and that take a job to compute."""
    frontier = walk(outputs.values(), lambda node: not node.varies and is_placed(node))
    return {f"fixed-{node.key}": node for node in frontier if not node.varies and is_placed(node)}


def _read(outputs: Factors, known: Factors) -> dict[str, Expr]:
    """The outputs, with the known nodes read from the store instead of computed."""
    return rewrite(outputs, {node.key: _stand_in(name, node) for name, node in known.items()})


def _stand_in(name: str, node: Expr) -> Expr:
    matrix = origin(node) if node.is_data else None
    return replace(
        stored(name, node.shape, node.dtype, node.varies), options={"shown": label(node)}, matrix=matrix
    )


def _reads_data(group: Group) -> bool:
    return any(arg.is_data for node in group.members for arg in node.args)
