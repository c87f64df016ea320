"""Reads FlexiFaCT's data and its side data, and sorts their entries for the subepochs."""

import logging
from dataclasses import replace
from typing import Any

from matrixops.errors import Refusal, UnchosenColumns
from matrixops.ingest import Needs, ids, ingest, input_modes, mode_names
from matrixops.ingest.legends import headings_of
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
from pipelines.models.flexifact import FlexiFaCTModel
from pipelines.summary import Modes

log = logging.getLogger("factorflow")

COUPLED = f"{BLOCKS}/coupled"
SUMMED = f"{BLOCKS}/coupled-summed"


def prepare(model: FlexiFaCTModel, runner: Runner, setup: Setup) -> FlexiFaCTSolver:
    matrix = setup.ingest(runner, model)
    if matrix.minimum == matrix.maximum:
        raise Refusal(
            f"Every value of --data is {matrix.minimum:g}, and to FlexiFaCT the other cells are missing, "
            "so there is nothing to learn.\nUse CP, to which absent cells are zeros."
        )
    side, side_folder = _side(model, runner, setup, matrix) if model.coupled is not None else (None, "")
    if not (problem := Problem.open(runner.store)):
        problem = pose(runner, model, matrix, side, setup.limits.memory)
        problem.save(runner.store)
    log.info("Blocks in each mode: %d. Jobs in each epoch: %d.", problem.d, _jobs(problem))
    matrices = [matrix, *([side.matrix] if side else [])]
    runner.run([*(blocking_job(problem, *data) for data in enumerate(matrices)), rates_job(problem)])

    # The side data comes last, since it also has the ids that only it mentions.
    modes: Modes = {}
    for data, folder in zip(problem.data_sets, (DATA, side_folder), strict=False):
        modes |= {name: (f"{folder}/matrix", mode) for mode, name in enumerate(data.factors)}
    modes |= {bias_name(name): modes[name] for name, factor in problem.factors.items() if factor.biased}
    return FlexiFaCTSolver(model, matrix, problem, modes, setup)


def _side(model: FlexiFaCTModel, runner: Runner, setup: Setup, main: Matrix) -> tuple[SideData, str]:
    """The side data, with the shared mode's ids in the main data's order, and its folder."""
    store, reading = runner.store, model.reading_of("coupled", setup.reading)
    if store.has(f"{COUPLED}/matrix"):  # the file may be gone
        names = mode_names(Matrix.open(store, f"{COUPLED}/matrix"))
    else:
        try:
            names = input_modes(model.coupled, reading)
        except UnchosenColumns:  # whose own hints are for --data
            raise Refusal(
                "--coupled is no list of two ids and a value. Choose those with --coupled-columns, or if it "
                "is a pivoted table, list its entries first, as with coupled.stack().dropna().reset_index()."
            ) from None
    main_mode, mode = shared_modes(mode_names(main), names, model.coupled_mode)

    def read(needs: Needs, folder: str) -> Matrix:
        known: dict[int, Any] = {}
        if not store.has(f"{folder}/matrix"):
            known[mode] = ids(store, main, main_mode), "extend"
        return ingest(
            runner,
            model.coupled,
            reading,
            needs,
            setup.layout(model),
            folder,
            known,
            confirm=lambda: setup.confirm("coupled"),
        )

    matrix, folder = read(model.named_needs, COUPLED), COUPLED
    shared, name = matrix.details["shared"][mode], headings_of(mode_names(main))[main_mode]
    if not shared:
        raise Refusal(
            f"--coupled shares no id with {name} of --data. Check --coupled-columns and --coupled-mode."
        )
    log.info("Coupled on %s, with %s ids in both.", name, f"{shared:,}")
    zeros = matrix.minimum == matrix.maximum
    if zeros and matrix.details["repeats"]:
        matrix, folder = read(replace(model.named_needs, absent="zero"), SUMMED), SUMMED
    return SideData(matrix, main_mode, mode, zeros), folder


def _jobs(problem: Problem) -> int:
    return problem.subepochs + 2 * any(factor.simplex == "columns" for factor in problem.factors.values())
