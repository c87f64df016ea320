"""Random expressions and rules, planned both ways on random shapes and budgets, against NumPy."""

import operator
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest
from oracles import counts
from paths import PATHS, paths_of
from scipy import sparse

from matrixops.errors import Refusal
from matrixops.expressions import Expr, at_entries, data, lift, maximum, sqrt, stored, transposed, uniform
from matrixops.ingest import Needs, Reading, ingest
from matrixops.loop import OBJECTIVE, plan_loop
from matrixops.matrix import Layout
from matrixops.phases import Limits
from matrixops.planner import plan
from matrixops.storage.stores import Stored

SHAPES = [(300, 7), (7, 300), (40, 40), (1, 50), (50, 1), (60, 45)]
FACTORS = [("float64", 3), ("float64", 3), ("float64", 1), ("float32", 3)]
BUDGETS = [2**10, 2**12, 2**14, 2**30]


class Pair(NamedTuple):
    """One matrix as an expression and as an array. `size` bounds the terms that were added up to make it."""

    lazy: Expr
    eager: np.ndarray
    size: np.ndarray


def both(function):
    return lambda *pairs: Pair(*(function(*sides) for sides in zip(*pairs, strict=True)))


def quotient(a, b):
    return np.divide(a, b, out=np.zeros(np.broadcast_shapes(a.shape, b.shape)), where=b != 0)


def positive(a):
    """Far from zero, so that dividing by it magnifies no rounding."""
    return Pair(abs(a.lazy) + 1, abs(a.eager) + 1, a.size + 1)


def divided(a, b):
    b = positive(b)
    return Pair(a.lazy / b.lazy, a.eager / b.eager, a.size * b.size / b.eager**2)


def root_update(a, b, c):
    b, c = positive(b), positive(c)
    lazy, root = a.lazy * sqrt(-b.lazy / -c.lazy), np.sqrt(b.eager / c.eager)
    return Pair(lazy, a.eager * root, a.size * root * b.size / b.eager * c.size / c.eager)


def total(axis):
    return lambda a: Pair(a.lazy.sum(axis), *(side.sum(axis, keepdims=True) for side in a[1:]))


OPERATIONS = [
    *[(2, both(operator.matmul))] * 6,
    *[(1, both(lambda a: a.T))] * 2,
    (2, both(operator.add)),
    (2, both(operator.mul)),
    (3, lambda a, b, c: both(operator.matmul)(a, both(operator.matmul)(b, c))),
    (2, lambda a, b: both(operator.matmul)(both(lambda a: a.T)(a), b)),
    (2, lambda a, b: Pair(a.lazy - b.lazy, a.eager - b.eager, a.size + b.size)),
    (2, lambda a, b: Pair(maximum(a.lazy, b.lazy), np.maximum(a.eager, b.eager), a.size + b.size)),
    (1, lambda a: Pair(maximum(-a.lazy, 0), np.maximum(-a.eager, 0), a.size)),
    (1, both(lambda a: a**2)),
    (1, lambda a: Pair(transposed(a.lazy), a.eager.T, a.size.T)),
    (1, lambda a: a._replace(lazy=a.lazy.astype("float64"))),
    (2, divided),
    (3, lambda a, b, c: divided(both(operator.mul)(a, b), c)),
    (3, root_update),
    *[(1, total(axis)) for axis in (None, 0, 1, -1, -2)],
]


class Case:
    """Stored data and factors, drawn from a seed."""

    def __init__(self, runner, seed):
        self.runner, self.random = runner, np.random.default_rng(seed)
        shape, self.memory = SHAPES[seed % len(SHAPES)], int(self.random.choice(BUDGETS))
        self.dtype, self.rank = FACTORS[seed // len(SHAPES) % len(FACTORS)]
        A = counts(*shape, density=self.random.choice([0.02, 0.3]), seed=seed).toarray() / 8
        A[:, 1::3] *= -1
        A[5:25] = 0  # whole blocks can be empty
        source = A if self.random.random() < 0.3 else sparse.csr_array(A)
        layout = Layout(self.memory, self.rank, self.dtype)
        matrix = ingest(runner, source, Reading(), Needs(), layout, f"{seed}/data")
        self.folder, self.entries = str(seed), np.ones(shape) if matrix.dense else A != 0
        self.X = Pair(data("X", matrix), A, abs(A))
        shapes = dict(
            zip("FGS", [(rows, self.rank) for rows in (*self.X.lazy.shape, self.rank)], strict=True)
        )
        starts = {name: uniform(shapes[name], self.dtype, seed, i) + 0.5 for i, name in enumerate(shapes)}
        self.inputs = plan(starts, Limits(self.memory)).run(runner, f"{seed}/start", {})
        self.factors = {name: stored(name, shapes[name], self.dtype) for name in shapes}
        self.start = {name: self.array(value) for name, value in self.inputs.items()}
        self.inputs["X"] = Stored(matrix.folder, "X", len(matrix.cuts[0]) - 1)

    def array(self, value):
        return value.array(self.runner.store).astype(float)

    def leaves(self, factors, arrays):
        F, G, S = (Pair(factors[name], arrays[name], abs(arrays[name])) for name in "FGS")
        sampled, ratio = F.eager @ G.eager.T * self.entries, quotient(self.X.eager, F.eager @ G.eager.T)
        constant = np.arange(1.0, self.rank + 1)[None]
        return [
            *[self.X, F, G, both(lambda a: a.T)(self.X)] * 2,
            S,
            Pair(lift(constant), constant, constant),
            Pair(at_entries(self.X.lazy, F.lazy, G.lazy), sampled, sampled),
            Pair(self.X.lazy / (F.lazy @ G.lazy.T), ratio, abs(ratio)),
        ]

    def draw_recipe(self, length):
        """Operations that the expressions accept, each with the positions of its operands."""
        pool, recipe = self.leaves(self.factors, self.start), []
        while len(recipe) < length:
            count, operation = OPERATIONS[self.random.integers(len(OPERATIONS))]
            places = (len(pool) * self.random.random(count) ** 0.7).astype(int)  # later ones nest deeper
            try:
                made = operation(*(pool[place] for place in places))
            except Refusal:
                continue
            if made.size.max() < 1e8:
                pool.append(made)
                recipe.append((operation, places))
        return recipe

    def follow(self, recipe, factors, arrays):
        pool = self.leaves(factors, arrays)
        for operation, places in recipe:
            pool.append(operation(*(pool[place] for place in places)))
        return pool

    def check(self, value, expected):
        slack = (1e-12 if self.dtype == "float64" else 1e-4) * expected.size.max()
        np.testing.assert_allclose(self.array(value), expected.eager, rtol=0, atol=slack, strict=True)


def is_storable(pair):
    return not pair.lazy.is_data and pair.lazy.kind != "view"


def check_expressions(case):
    pool = case.follow(case.draw_recipe(40), case.factors, case.start)
    F, G = pool[1:3]
    for pair in pool[-20:]:  # data is seen through a product
        if pair.lazy.is_data and pair.lazy.kind != "outer":
            pool.append(both(operator.matmul)(pair, G if pair.lazy.shape[1] == G.lazy.shape[0] else F))
    wanted = {
        f"Y{i}": pair for i, pair in enumerate([*filter(is_storable, pool)][-case.random.integers(1, 9) :])
    }
    for fused in (True, False):
        outputs = {name: pair.lazy for name, pair in wanted.items()}
        planned = plan(outputs, Limits(case.memory, fused), steps=[*wanted][::2])
        results = planned.run(case.runner, f"{case.folder}/{fused}", case.inputs)
        for name, pair in wanted.items():
            case.check(results[name], pair)
        yield from paths_of(planned.jobs)


def check_rule(case):
    """Three iterations, with fixed parts, carried sums, and new factors written over spent ones."""
    recipe = case.draw_recipe(25)

    def rule(factors, arrays):
        pool, new = case.follow(recipe, factors, arrays), {}
        for name, old in factors.items():
            last = [pair for pair in pool if is_storable(pair) and pair.lazy.shape == old.shape][-1]
            size = positive(total(None)(both(operator.mul)(last, last)))
            scaled = divided(both(abs)(last), size)  # so that the factors stay near 1
            new[name] = Pair((scaled.lazy + 0.5).astype(old.dtype), scaled.eager + 0.5, scaled.size + 1)
        return new

    def objective(X, F, G, S):
        return ((X.T @ F) * G).sum() + (F.T @ F * S).sum()

    for fused in (True, False):
        limits, folder = Limits(case.memory, fused), f"{case.folder}/rule-{fused}"
        loop = plan_loop(
            case.factors,
            lambda old: {name: pair.lazy for name, pair in rule(old, case.start).items()},
            lambda factors: objective(case.X.lazy, **factors),
            limits,
        )
        values = case.inputs | plan(loop.fixed, limits).run(case.runner, f"{folder}/fixed", case.inputs)
        values |= plan(loop.carried, limits).run(case.runner, f"{folder}/carried", values)
        for number in range(3):
            old = {name: case.array(values[name]) for name in case.factors}
            spent = [*case.factors] if number else []
            values |= loop.plan.run(case.runner, f"{folder}/{number}", values, spent)
            for name, pair in rule(case.factors, old).items():
                case.check(values[name], pair)
            judged = old if loop.lags else {name: case.array(values[name]) for name in old}
            found = case.array(values[OBJECTIVE]).item()
            assert found == pytest.approx(objective(case.X.eager, **judged), rel=1e-3, abs=1e-3)
        yield from paths_of(loop.plan.jobs)


@pytest.mark.parametrize("check", [check_expressions, check_rule])
@pytest.mark.parametrize("seeds", [range(72), pytest.param(range(72, 600), marks=pytest.mark.long)], ids=str)
def test_both_plans_match_numpy(runner, check, seeds):
    taken = Counter()
    for seed in seeds:
        print("seed", seed)
        taken.update(check(Case(runner, seed)))
        runner.store.remove(str(seed))
    assert taken.keys() >= PATHS
