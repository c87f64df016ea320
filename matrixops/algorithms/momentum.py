"""Nesterov's extrapolation, restarted whenever the objective rises (O'Donoghue and Candes, 2015).

The pace is a small matrix that one iteration hands to the next, so the driver takes no part in it.
"""

import numpy as np

from matrixops.expressions import Expr, lift, rowwise

Array = np.ndarray

RISE = 1e-13  # of the objective's scale; a smaller one may be rounding
BOLDEST, MOST_CAREFUL = 2.0, 1e4  # the damping of a Newton step
LARGEST_CHANGE = 1 / 3  # of (new - old) / (new + old), so that a value is at most doubled or halved
STEPS, OBJECTIVE, DAMPING = range(3)


def first_pace(wait: int) -> Expr:
    """There is no momentum in the first `wait` iterations."""
    return lift(np.array([-wait, np.finfo(float).max, BOLDEST]))


def next_pace(pace: Expr, objective: Expr, scale: float) -> Expr:
    return rowwise(adapt, pace, objective, shape=pace.shape, symbol="pace", rounding=RISE * scale)


def adapt(pace: Array, objective: Array, rounding: float) -> Array:
    steps, before, damping = pace[0]
    if objective.item() - rounding > before:
        return np.array([[min(steps + 1, 0), objective.item(), min(damping * 1.5, MOST_CAREFUL)]])
    return np.array([[steps + 1, objective.item(), max(damping * 0.98, BOLDEST)]])


def damping_of(pace: Expr) -> Expr:
    return pace @ np.eye(3)[:, [DAMPING]]


def extrapolated(new: Expr, old: Expr, pace: Expr, geometric: bool, nonnegative: bool) -> Expr:
    """A step beyond `new`, away from `old`. A geometric one repeats their ratio, and so makes no zero."""
    weight = rowwise(nesterov_weight, pace, shape=(1, 1), symbol="beta")
    if geometric:
        return rowwise(by_ratio, new, old, weight, shape=new.shape, symbol="beyond({})")
    return rowwise(by_difference, new, old, weight, shape=new.shape, symbol="beyond({})", clip=nonnegative)


def nesterov_weight(pace: Array) -> Array:
    steps = max(pace[0, STEPS], 0)
    return np.array([[steps / (steps + 3)]])


def by_difference(new: Array, old: Array, weight: Array, clip: bool) -> Array:
    out = new - old
    out *= weight[0, 0]
    out += new
    return np.maximum(out, 0, out=out) if clip else out


def by_ratio(new: Array, old: Array, weight: Array) -> Array:
    """Close to new (new / old)^weight, at a fraction of the cost of a power."""
    change = (new - old) / (new + old + np.finfo(new.dtype).tiny)
    change = change.clip(-LARGEST_CHANGE, LARGEST_CHANGE, out=change) * weight[0, 0]
    return new * (1 + change) / (1 - change)
