"""Reads FlexiFaCT's data and its side data, and sorts their entries for the subepochs."""

import logging
from dataclasses import replace
from typing import Any

from matrixops.errors import Refusal, UnchosenColumns
from matrixops.ingest import Needs, ids, ingest, input_modes, mode_names
from matrixops.ingest.legends import headings_of
from matrixops.ingest.readers import path_of
from matrixops.job import Runner
from matrixops.matrix import Matrix
from matrixops.runs.checkpoints import BLOCKS
from matrixops.runs.folder import DATA
from matrixops.sgd.blocking import blocking_job
from matrixops.sgd.problem import Problem, bias_name
from matrixops.sgd.rates import rates_job
from pipelines.fitting.sgd_problem import SideData, pose, shared_modes
from pipelines.fitting.sgd_solver import FlexiFaCTSolver
from pipelines.fitting.solver import Setup
from pipelines.models.flexifact import FlexiFaCTModel, Side
from pipelines.summary import Modes

log = logging.getLogger("factorflow")


def prepare(model: FlexiFaCTModel, runner: Runner, setup: Setup) -> FlexiFaCTSolver:
    matrix = setup.ingest(runner, model)
    if matrix.minimum == matrix.maximum:
        raise Refusal(
            f"Every value of --data is {matrix.minimum:g}, and to FlexiFaCT the other cells are missing, "
            "so there is nothing to learn.\nUse CP, to which absent cells are zeros."
        )
    sides: list[SideData] = []
    for options in model.sides:
        sides.append(_side(model, options, runner, setup, matrix, sides))
    if not (problem := Problem.open(runner.store)):
        problem = pose(runner, model, matrix, sides, setup.limits.memory)
        problem.save(runner.store)
    log.info("Blocks in each mode: %d. Jobs in each epoch: %d.", problem.d, _jobs(problem))
    matrices = [matrix, *(side.matrix for side in sides)]
    runner.run([*(blocking_job(problem, *data) for data in enumerate(matrices)), rates_job(problem)])

    # The last data set that has a mode wins, since each adds the ids that only it mentions.
    modes: Modes = {}
    for data, folder in zip(problem.data_sets, [DATA, *(side.folder for side in sides)], strict=True):
        modes |= {name: (f"{folder}/matrix", mode) for mode, name in enumerate(data.factors)}
    modes |= {bias_name(name): modes[name] for name, factor in problem.factors.items() if factor.biased}
    return FlexiFaCTSolver(model, matrix, problem, modes, setup)


def _side(
    model: FlexiFaCTModel, side: Side, runner: Runner, setup: Setup, main: Matrix, earlier: list[SideData]
) -> SideData:
    """Its shared mode starts with the ids of the main data, and then those of earlier side data."""
    store, folder = runner.store, f"{BLOCKS}/{side.name}"
    source, reading = model.further_inputs(setup.reading)[side.name]
    option = "--coupled" + f" {path_of(source) or len(earlier) + 1}" * (len(model.sides) > 1)
    if store.has(f"{folder}/matrix"):  # the file may be gone
        names = mode_names(Matrix.open(store, f"{folder}/matrix"))
    else:
        try:
            names = input_modes(source, reading)
        except UnchosenColumns:  # whose own hints are for --data
            raise Refusal(
                f"{option} is no list of two ids and a value. Choose those with --coupled-columns, or if it "
                "is a pivoted table, list its entries first, as with coupled.stack().dropna().reset_index()."
            ) from None
    main_mode, mode = shared_modes(mode_names(main), names, side.mode)
    latest = [(main, main_mode), *((s.matrix, s.mode) for s in earlier if s.main_mode == main_mode)][-1]

    def read(needs: Needs, folder: str) -> Matrix:
        known: dict[int, Any] = {}
        if not store.has(f"{folder}/matrix"):
            known[mode] = ids(store, *latest), "extend"
        return ingest(
            runner,
            source,
            reading,
            needs,
            setup.layout(model),
            folder,
            known,
            confirm=lambda: setup.confirm(side.name),
        )

    matrix = read(model.named_needs, folder)
    shared, name = matrix.details["shared"][mode], headings_of(mode_names(main))[main_mode]
    if not shared:
        raise Refusal(
            f"{option} shares no id with {name} of --data. Check --coupled-columns and --coupled-mode."
        )
    log.info("Coupled on %s, with %s ids in both.", name, f"{shared:,}")
    zeros = matrix.minimum == matrix.maximum
    if zeros and matrix.details["repeats"]:
        matrix = read(replace(model.named_needs, absent="zero"), folder := f"{folder}-summed")
    return SideData(matrix, folder, main_mode, mode, zeros, side.weight)


def _jobs(problem: Problem) -> int:
    return problem.subepochs + 2 * any(factor.simplex == "columns" for factor in problem.factors.values())
