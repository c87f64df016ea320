"""Writes the result folder: arrays, tables with the user's ids, a summary and a report."""

import json
import logging
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from matrixops.matrix import Matrix
from matrixops.runs.state import State
from matrixops.storage.blocks import VERSION
from matrixops.storage.stores import Store
from matrixops.store import FileStore
from pipelines.export.components import survey, topic_lines, topics
from pipelines.export.factors import open_factors, write_npy
from pipelines.export.replacing import durable, inventory, is_half_replaced, replace_result
from pipelines.export.report import report
from pipelines.export.tables import write_labels, write_top, write_values
from pipelines.loading import SUMMARY
from pipelines.model import Model, Setup

__all__ = ["REPORT", "describe", "export", "is_half_replaced", "publish", "topic_lines"]

log = logging.getLogger("factorflow")

REPORT = "report.html"
WRITERS = 4  # they wait for the disk, mostly, and each holds one block


def describe(model: Model, setup: Setup, matrix: Matrix) -> dict[str, Any]:
    """What a summary says about the data and the settings."""
    return {
        "data": _plain(setup.source),
        "shape": list(matrix.shape),
        "entries": matrix.entries,
        "settings": {name: _plain(value) for name, value in (vars(model) | vars(setup.reading)).items()},
    }


def _plain(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, str | int | float | None) else "data in memory"


def export(
    store: FileStore, source: Store, state: State, summary: dict[str, Any], memberships: Collection[str]
) -> None:
    """Publish the finished `state`, whose blocks are in `source`."""
    import pyarrow  # noqa: F401  Threads that import its submodules at once can find it half loaded.

    factors = open_factors(source, state)
    with store.staging() as staged:
        with ThreadPoolExecutor(WRITERS, "export") as pool:
            labels = {f.name: pool.submit(write_labels, staged, f) for f in factors if f.name in memberships}
            tables = [pool.submit(write_values, staged, factor) for factor in factors]
            arrays = {factor.name: pool.submit(write_npy, staged, factor) for factor in factors}
            surveys = [survey(factor) for factor in factors if factor.has_components]
            if dead := max(np.count_nonzero(found.lengths == 0) for found in surveys):
                log.warning("Components that are all zeros: %d. Lower any --l1, or --rank.", dead)
            tables.append(pool.submit(write_top, staged, surveys))
            clusters = {name: sizes.result().tolist() for name, sizes in labels.items()}
            summary = summary | {"top": topics(surveys), "clusters": clusters}
            page = report(summary, surveys, [factor for factor in factors if not factor.mode])
            with durable(f"{staged}/{REPORT}") as file:
                file.write(page.encode())
            for table in tables:
                table.result()
            checksums = {name: array.result() for name, array in arrays.items()}
        publish(store, staged, summary | {"modes": state.modes, "checksums": checksums})


def publish(store: FileStore, staged: str, summary: dict[str, Any]) -> None:
    """Add the summary to a staged folder of durable files, and make that the run's result."""
    files = inventory(staged) | {SUMMARY: None}
    with durable(f"{staged}/{SUMMARY}") as file:
        file.write(json.dumps({"factorflow": VERSION} | summary | {"files": files}, indent=1).encode())
    replace_result(store, staged)
