"""Writes the result folder: arrays, tables with the user's ids, a summary and a report."""

import json
import logging
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from matrixops.runs.state import State
from matrixops.storage.blocks import VERSION
from matrixops.storage.stores import Store
from matrixops.store import FileStore
from pipelines.results.export.components import survey, topic_lines, topics
from pipelines.results.export.factors import open_factors, write_npy
from pipelines.results.export.replacing import durable, is_whole, replace_result, with_inventory
from pipelines.results.export.report import report
from pipelines.results.export.tables import write_labels, write_top, write_values
from pipelines.results.reading import SUMMARY
from pipelines.summary import Summary

__all__ = ["REPORT", "export", "is_whole", "publish", "topic_lines"]

log = logging.getLogger("factorflow")

REPORT = "report.html"
WRITERS = 4  # they wait for the disk, mostly, and each holds one block


def export(
    store: FileStore, source: Store, state: State, summary: Summary, memberships: Collection[str]
) -> None:
    """Publish the finished `state`, whose blocks are in `source`."""
    import pyarrow  # noqa: F401  Threads that import its submodules at once can find it half loaded.

    factors = open_factors(source, state)
    with store.staging() as staged:
        with ThreadPoolExecutor(WRITERS, "export") as pool:
            labels = {
                f.name: pool.submit(write_labels, staged, f, summary)
                for f in factors
                if f.name in memberships
            }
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
        publish(store, staged, summary | {"checksums": checksums})


def publish(store: FileStore, staged: str, summary: Summary) -> None:
    """Add the summary to a staged folder of durable files, and make that the run's result."""
    summary = {"factorflow": VERSION, **summary}
    with durable(f"{staged}/{SUMMARY}") as file:
        file.write(json.dumps(with_inventory(staged, summary), indent=1).encode())
    replace_result(store, staged)
