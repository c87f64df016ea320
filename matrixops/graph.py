"""Walking and rewriting the graph of an expression."""

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from matrixops.expressions import Expr


def walk(roots: Iterable[Expr], stop: Callable[[Expr], bool] = lambda node: False) -> list[Expr]:
    """Each distinct node once, after its arguments. It does not look below a node where `stop` holds."""
    done: dict[str, Expr] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            done.setdefault(node.key, node)
        elif node.key not in done:
            stack += [(node, True), *((arg, False) for arg in reversed(() if stop(node) else node.args))]
    return list(done.values())


def rewrite(
    outputs: Mapping[str, Expr], swap: Mapping[str, Expr], change: Callable[[Expr], Expr] = lambda node: node
) -> dict[str, Expr]:
    """Replace the nodes whose keys are in `swap`, and pass the others through `change`, leaves first."""
    new = dict(swap)
    for node in walk(outputs.values(), lambda node: node.key in swap):
        if node.key not in swap:
            args = tuple(new[arg.key] for arg in node.args)
            is_same = all(map(operator.is_, args, node.args))
            new[node.key] = change(node if is_same else replace(node, args=args))
    return {name: new[node.key] for name, node in outputs.items()}
