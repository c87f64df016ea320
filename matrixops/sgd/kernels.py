"""The loops over a patch's entries. `factors`, `biases` and `rates` hold one block for each mode."""

from typing import NamedTuple

import numpy as np

from matrixops.kernels.compiling import bare_kernel as kernel
from matrixops.kernels.vectors import Lanes, load, maximum, prefetch, store, total, zero

RATE, BIAS_RATE, BIAS_SHARE, COUNT = range(4)  # the columns of a block of rates
SHARE, DECAY, CENTRE = range(3)  # a component's share of the step, multiple of the L2 weight, and centre
AHEAD = np.uint64(12)

Array = np.ndarray
Blocks = tuple[Array, ...]


class Numbers(NamedTuple):
    """They reach descend() as an array of the factors' dtype, which keeps its arithmetic in that dtype."""

    step_size: float  # with the factor 2 of the gradient
    mean: float = 0
    weight: float = 1
    bias_decay: float = 0
    limit: float = 0  # 1 cuts a step that would overshoot its entry
    one: float = 1


@kernel
def descend(
    indices: Array, values: Array, runs: Array, factors: Blocks, biases: Blocks | None, rates: Blocks,
    decays: Array, centres: Array, numbers: Array, simplex: int | None, nonnegative: bool, width: Lanes,
    components: Array | None, cap: float | None,
) -> tuple[float, float]:  # fmt: skip
    """One step for each entry of `runs`. Bit m of `simplex` keeps the rows of mode m on the simplex.

    Where components differ, `components` has for each mode the rows SHARE, DECAY and CENTRE.
    An error beyond `cap` pulls as one of that size. Options that are None are left out of the compiled code.
    Returns the sums of the losses before each step, and of how far each step moved its prediction.
    """
    step, mean, weight = numbers[0], numbers[1], numbers[2]
    bias_decay, limit, one = numbers[3], numbers[4], numbers[5]
    modes, ones = len(factors), zero(factors[0], width) + 1
    errors = moves = 0.0
    for run in range(len(runs)):
        stop = np.uint64(runs[run, 1])
        for p in range(np.uint64(runs[run, 0]), stop):
            ahead = min(p + AHEAD, stop - np.uint64(1))
            error, gain, before, gains = values[p] - mean, one - one, ones, zero(factors[0], width)
            for m in range(modes):
                prefetch(factors[m], indices[ahead, m], 0, width)
                row = load(factors[m], indices[p, m], 0, width)
                added = before * before * rates[m][indices[p, m], RATE]
                if components is not None:
                    added = added * load(components, 3 * m + SHARE, 0, width)
                gains = gains * row * row + added if m else added
                before = before * row
                if biases is not None:
                    error -= biases[m][indices[p, m], 0]
                    gain += rates[m][indices[p, m], BIAS_RATE]
            error -= total(before)
            gain = (gain + total(gains)) * step * weight  # the share of the error that the step would remove
            push = weight * error
            if cap is not None and abs(error) > cap:
                push = weight * cap if error > 0 else -weight * cap
                errors -= (abs(np.float64(error)) - cap) ** 2
            if gain * limit > one:
                push /= gain
            errors += np.float64(error) ** 2
            moves += np.float64(push * gain) ** 2

            before = ones
            for m in range(modes):
                i = indices[p, m]
                row, others, rate = load(factors[m], i, 0, width), before, step * rates[m][i, RATE]
                for later in range(m + 1, modes):
                    others = others * load(factors[later], indices[p, later], 0, width)
                before = before * row
                lost = min(rate * decays[m], one)
                if components is None:
                    row = row * (one - lost) + lost * centres[m] + others * rate * push
                else:
                    away = load(components, 3 * m + CENTRE, 0, width) + row * -one
                    change = away * load(components, 3 * m + DECAY, 0, width) * lost + others * (rate * push)
                    row = row + change * load(components, 3 * m + SHARE, 0, width)
                store(factors[m], i, 0, maximum(0, row) if nonnegative else row)
                if biases is not None:
                    rate = step * rates[m][i, BIAS_RATE]
                    kept = max(one - rate * bias_decay * rates[m][i, BIAS_SHARE], one - one)
                    biases[m][i, 0] = biases[m][i, 0] * kept + rate * push
            if simplex is not None:
                for m in range(modes):
                    if simplex >> m & 1:
                        onto_simplex(factors[m][indices[p, m]])
    return errors, moves


@kernel
def squared_errors(
    indices: Array,
    values: Array,
    factors: Blocks,
    biases: Blocks | None,
    mean: float,
    cap: float,
    width: Lanes,
) -> tuple[float, float, float]:
    """The sums of the squares of the errors, of their data_sets beyond `cap`, and of the products."""
    errors = excess = products = 0.0
    for p in range(np.uint64(len(values))):
        ahead = min(p + AHEAD, np.uint64(len(values) - 1))
        error, product = values[p] - mean, zero(factors[0], width) + 1
        for m in range(len(factors)):
            prefetch(factors[m], indices[ahead, m], 0, width)
            product = product * load(factors[m], indices[p, m], 0, width)
            if biases is not None:
                error -= biases[m][indices[p, m], 0]
        explained = np.float64(total(product))
        errors += (error - explained) ** 2
        excess += max(abs(error - explained) - cap, 0) ** 2
        products += explained**2
    return errors, excess, products


@kernel
def add_pull(indices: Array, values: Array, factors: Blocks, mode: int, out: Array, width: Lanes) -> None:
    """To each entry's row of `out`, add its value times the product of the other modes' rows."""
    for p in range(np.uint64(len(values))):
        term = zero(out, width) + values[p]
        for m in range(len(factors)):
            if m != mode:
                term = term * load(factors[m], indices[p, m], 0, width)
        store(out, indices[p, mode], 0, load(out, indices[p, mode], 0, width) + term)


@kernel
def simplex_shift(values: Array) -> float:
    """The t for which max(values - t, 0) sums to 1, by Michelot's (1986) method."""
    shift, above = -np.inf, len(values) + 1
    while True:
        mass, count = -1.0, 0
        for i in range(len(values)):
            if values[i] > shift:
                mass, count = mass + values[i], count + 1
        if not 0 < count < above:
            return shift
        shift, above = mass / count, count


@kernel
def onto_simplex(row: Array) -> None:
    shift = simplex_shift(row)
    for r in range(len(row)):
        row[r] = max(row[r] - shift, 0)


@kernel
def rows_onto_simplex(factor: Array) -> None:
    for i in range(len(factor)):
        onto_simplex(factor[i])
