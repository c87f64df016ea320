"""FlexiFaCT's strata beside the parameter averaging (PSGD) of Zinkevich et al. (2010).

Both have one start, one fixed step and one kernel. Each PSGD worker takes a whole copy of the factors
through its share of the entries, and the copies are averaged after each epoch.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.inputs import Entries, planted, products
from benchmarks.measuring import Row
from benchmarks.sweeps import fitting
from matrixops.kernels.vectors import lanes
from matrixops.sgd import kernels
from matrixops.sgd.subepoch import runs
from pipelines.models.flexifact import FlexiFaCTModel

WORKERS, EPOCHS, STEP = 8, 30, 0.02


def averaging(_: Path, size: float) -> Iterator[Row]:
    shape = (round(2000 * size**0.5),) * 3
    training, test = planted(shape, round(2_000_000 * size)).split(round(100_000 * size))
    model = FlexiFaCTModel(rank=8, blocks=WORKERS, step=STEP, l2=0.0, validation=0)
    with fitting(model, training.sparse()) as fit:
        solver, runner = fit.solver, fit.work
        state = solver.start(runner, "start")
        averaged = [state.factors[name].array(runner.store) for name in "UVW"]
        for epoch in range(1, EPOCHS + 1):
            while state.step < epoch * solver.steps:
                state = solver.step(runner, state, str(state.step))
            ours = [state.factors[name].array(runner.store) for name in "UVW"]
            copies = [_worker(training, averaged, worker) for worker in range(WORKERS)]
            averaged = [np.mean(factor, axis=0) for factor in zip(*copies, strict=True)]
            for line, factors in {"FlexiFaCT": ours, "PSGD": averaged}.items():
                yield {
                    "panel": "epoch",
                    "line": line,
                    "x": epoch,
                    "y": test.rmse(products(factors, test.indices)),
                }


def _worker(data: Entries, start: list[np.ndarray], worker: int) -> tuple[np.ndarray, ...]:
    indices = np.stack([i[worker::WORKERS] for i in data.indices], axis=1).astype(np.uint32)
    values, factors = data.values[worker::WORKERS].astype(np.float32), tuple(map(np.copy, start))
    rates, zeros = tuple(np.ones((len(factor), 4), np.float32) for factor in factors), np.zeros(3, np.float32)
    numbers = np.array(kernels.Numbers(step_size=2 * STEP), np.float32)
    order, width = runs(len(values), [worker]), lanes(factors[0].shape[1])
    kernels.descend(
        indices, values, order, factors, None, rates, zeros, zeros, numbers, None, False, width, None, None
    )
    return factors
