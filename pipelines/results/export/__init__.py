"""Writes the result folder: arrays, tables with the user's ids, a summary and a report."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from matrixops.matrix import Matrix
from matrixops.runs.state import State
from matrixops.storage.blocks import VERSION
from matrixops.storage.stores import Store
from matrixops.store import FileStore
from pipelines.models.base import Model
from pipelines.results.export.components import Survey, survey, topic_lines, topics
from pipelines.results.export.factors import MAIN, Factor, Mode, open_factors, write_npy
from pipelines.results.export.replacing import durable, is_whole, replace_file, replace_result, with_inventory
from pipelines.results.export.report import report
from pipelines.results.export.sampling import Sample
from pipelines.results.export.tables import write_labels, write_top, write_values
from pipelines.results.fitted import Fitted
from pipelines.results.labels import Labelled
from pipelines.results.reading import SUMMARY
from pipelines.summary import Summary

__all__ = ["REPORT", "export", "is_whole", "publish", "show_labels", "topic_lines"]

log = logging.getLogger("factorflow")

REPORT = "report.html"
WRITERS = 4  # they wait for the disk, mostly, and each holds one block


def export(store: FileStore, source: Store, state: State, summary: Summary, model: Model) -> None:
    """Publish the finished `state`, whose blocks are in `source`."""
    import pyarrow  # noqa: F401  Threads that import its submodules at once can find it half loaded.

    pieces: Any = {name: partial(stored.pieces, source) for name, stored in state.factors.items()}
    factors, sample = open_factors(source, pieces, summary), Sample(store, Matrix.open(store, MAIN))
    with store.staging() as staged:
        with ThreadPoolExecutor(WRITERS, "export") as pool:
            labels = {
                f.name: pool.submit(write_labels, staged, f, summary)
                for f in factors
                if f.name in model.memberships
            }
            tables = [pool.submit(write_values, staged, factor) for factor in factors]
            arrays = {factor.name: pool.submit(write_npy, staged, factor) for factor in factors}
            surveys = _surveys(factors, sample, model)
            if dead := max(np.count_nonzero(found.lengths == 0) for found in surveys):
                log.warning("Components that are all zeros: %d. Lower any --l1, or --rank.", dead)
            tables.append(pool.submit(write_top, staged, surveys))
            clusters = {name: sizes.result().tolist() for name, sizes in labels.items()}
            summary = summary | {"top": topics(surveys), "clusters": clusters}
            page = report(summary, surveys, factors, sample, None)
            with durable(f"{staged}/{REPORT}") as file:
                file.write(page.encode())
            for table in tables:
                table.result()
            checksums = {name: array.result() for name, array in arrays.items()}
        publish(store, staged, summary | {"checksums": checksums})


def show_labels(store: FileStore, fitted: Fitted, labelled: Labelled, facts: dict[str, Any]) -> None:
    """Write a result's report again, with known labels. Their scores and these `facts` join its summary."""
    summary = fitted.summary | {"labels": facts | labelled.scores()}
    factors = open_factors(store, {name: partial(fitted.pieces, name) for name in fitted.factors}, summary)
    sample = Sample(store, Matrix.open(store, MAIN))
    page = report(summary, _surveys(factors, sample, fitted.model), factors, sample, labelled)
    replace_file(store, REPORT, page.encode(), summary)


def _surveys(factors: list[Factor], sample: Sample, model: Model) -> list[Survey]:
    """Where absent cells are missing, nothing holds down the factors of an id with few entries."""

    def support(mode: Mode | None) -> np.ndarray | None:
        is_needed = model.named_needs.absent == "missing"
        return (
            sample.support(mode.number, mode.size) if is_needed and mode and mode.number is not None else None
        )

    return [survey(factor, support(factor.mode)) for factor in factors if factor.has_components]


def publish(store: FileStore, staged: str, summary: Summary) -> None:
    """Add the summary to a staged folder of durable files, and make that the run's result."""
    summary = {"factorflow": VERSION, **summary}
    with durable(f"{staged}/{SUMMARY}") as file:
        file.write(json.dumps(with_inventory(staged, summary), indent=1).encode())
    replace_result(store, staged)
