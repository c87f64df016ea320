"""Decides which job, and which phase of it, computes each node of an expression.

Only a few nodes need a place: sums, outputs, and what another node needs whole. Each takes the earliest phase
that walks its axis and has its arguments, and brings along the row-wise work below it that has no place yet.
Small row-wise nodes have no place at all; whoever needs one computes it.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from matrixops.expressions import Axis, Expr
from matrixops.graph import walk
from matrixops.phases import aligned_args, small_sources

MAP, REDUCE = 0, 1

Place = tuple[int, int]  # a job's number, and MAP or REDUCE


@dataclass
class Group:
    """The nodes of one job."""

    axes: list[Axis | None]  # for each phase
    shared: bool  # whether further nodes may join
    nodes: tuple[list[Expr], list[Expr]] = field(default_factory=lambda: ([], []))

    @property
    def members(self) -> list[Expr]:
        return [*self.nodes[MAP], *self.nodes[REDUCE]]


def is_placed(node: Expr) -> bool:
    return node.kind in ("sum", "transpose") or (node.kind == "apply" and not node.is_small)


def walked_axis(node: Expr) -> Axis:
    axis = next(arg for arg in aligned_args(node)).shape[0]
    assert isinstance(axis, Axis)
    return axis


def schedule(outputs: Iterable[Expr], alone: set[str]) -> list[Group]:
    """Jobs in an order that can run. Each node whose key is in `alone` gets a job to itself."""
    outputs = list(outputs)
    nodes = walk(outputs)
    wanted = alone | {node.key for node in outputs} | {node.args[i].key for node in nodes for i in node.whole}
    wanted |= {node.args[0].key for node in nodes if node.kind == "transpose"}
    roots = [node for node in nodes if is_placed(node) and (node.kind != "apply" or node.key in wanted)]
    rounds = _rounds(nodes)
    groups: list[Group] = []
    places: dict[str, Place] = {}
    # Within a round, sums to an axis go first: they bring reducers that the others can use.
    fused = sorted(roots, key=lambda node: (rounds[node.key], not _shuffles(node)))
    for root in [*(node for node in roots if node.key in alone), *fused]:
        if root.key in places:
            continue
        members = _unplaced(root, places)
        shared = root.key not in alone and root.kind != "transpose"
        place = _first_fit(members, places, groups) if shared else None
        if place is None:
            groups.append(Group([walked_axis(root), None], shared))
            place = (len(groups) - 1, MAP)
        group = groups[place[0]]
        group.nodes[place[1]].extend(members)
        if root.kind != "apply" and isinstance(root.shape[0], Axis):
            group.axes[REDUCE] = root.shape[0]
        places |= dict.fromkeys((member.key for member in members), place)
    return groups


def _shuffles(node: Expr) -> bool:
    return node.kind == "sum" and not node.is_small


def _rounds(nodes: list[Expr]) -> dict[str, int]:
    """How many sums, transposes and broadcasts lie below each node. Nodes are placed in this order."""
    rounds: dict[str, int] = {}
    for node in nodes:
        below = (rounds[arg.key] + _waits(arg, i in node.whole) for i, arg in enumerate(node.args))
        rounds[node.key] = max(below, default=0)
    return rounds


def _waits(arg: Expr, whole: bool) -> bool:
    return arg.kind in ("sum", "transpose") or (whole and arg.kind != "input")


def _unplaced(root: Expr, places: dict[str, Place]) -> list[Expr]:
    below = walk([root], lambda node: node is not root and (node.key in places or node.is_small))
    return [node for node in below if is_placed(node) and node.key not in places]


def _earliest(members: list[Expr], places: dict[str, Place]) -> Place:
    bounds = [(0, MAP)]
    uses = [(arg, i in node.whole) for node in members for i, arg in enumerate(node.args)]
    for arg, whole in [*uses, *((small, False) for small in small_sources(members))]:
        if arg.key not in places:
            continue
        job, phase = places[arg.key]
        if whole or (arg.kind == "sum" and phase == REDUCE):
            bounds.append((job + 1, MAP))
        else:
            bounds.append((job, REDUCE if arg.kind == "sum" else phase))
    return max(bounds)


def _first_fit(members: list[Expr], places: dict[str, Place], groups: list[Group]) -> Place | None:
    root, earliest = members[-1], _earliest(members, places)
    shuffles = _shuffles(root)
    written = {places.get(arg.key) for node in members for arg in node.args if arg.kind == "apply"}
    for job in range(earliest[0], len(groups)):
        axes = groups[job].axes
        if not groups[job].shared:
            continue
        room = not shuffles or axes[REDUCE] in (None, root.shape[0])
        if (job, MAP) >= earliest and axes[MAP] == walked_axis(root) and room:
            return job, MAP
        # A reducer cannot shuffle again, nor see the blocks that its own job's maps write.
        if axes[REDUCE] == walked_axis(root) and not shuffles and (job, MAP) not in written:
            return job, REDUCE
    return None
