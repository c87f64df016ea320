"""Runs factorflow beside its peers: `python -m benchmarks [SUITE ...]`. Run nothing else meanwhile."""

import argparse
import os
import pkgutil
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import plots
from benchmarks.measuring import ROOT, THREADS, Row, Unavailable

PAGE = ROOT / "docs" / "performance.md"
SUITES = {
    "iterations": "iterations:iterations",
    "estimators": "fits:estimators",
    "divergences": "fits:divergences",
    "consensus": "fits:consensus",
    "commands": "fits:commands",
    "ratings": "ratings:against_peers",
    "movielens": "ratings:movielens",
    "serving": "serving:serving",
    "implicit": "lists:iterations",
    "latency": "lists:latency",
    "ingest": "ingesting:against_mmread",
    "topics": "topics:against_a_script",
    "tenfold": "scale:tenfold",
    "largest": "scale:largest",
    "matrix-sweeps": "sweeps:matrices",
    "tensor-sweeps": "sweeps:tensors",
    "averaging": "averaging:averaging",
    "resident-iterations": "resident:iterations",
    "resident-commands": "resident:commands",
    "rounds": "resident:rounds",
    "table-3": "hadoop:table_3",
    "hadoop-models": "hadoop:models",
    "reducers": "hadoop:reducers",
}


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")
    return f"{value:,}" if isinstance(value, int) else str(value)


def line(cells: list[object]) -> str:
    return f"| {' | '.join(map(cell, cells))} |"


def table(rows: list[Row]) -> str:
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    lines = [line([row.get(heading, "") for heading in headings]) for row in rows]
    return "\n".join([line(headings), "|---" * len(headings) + "|", *lines])


def record(suite: str, rows: list[Row]) -> None:
    """Replace what stands between the suite's two marks on the page."""
    if suite in plots.AXES:
        plots.draw(suite, rows, PAGE.with_name(f"{suite}.png"))
    shown = f"![{suite}]({suite}.png)" if suite in plots.AXES else table(rows)
    marked = re.compile(f"(?<=<!-- {suite} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    PAGE.write_text(marked.sub(lambda _: f"{shown}\n", PAGE.read_text(), count=1))


def measure(suite: str, size: float) -> list[Row]:
    print(f"\n## {suite}\n", flush=True)
    rows = []
    with tempfile.TemporaryDirectory(prefix="factorflow-benchmark-") as folder:
        for row in pkgutil.resolve_name(f"benchmarks.{SUITES[suite]}")(Path(folder), size):
            print("; ".join(f"{heading}: {cell(value)}" for heading, value in row.items()), flush=True)
            rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; default: all")
    parser.add_argument("--size", type=float, default=1.0, help="of generated inputs, as a share of the full")
    parser.add_argument("--docs", action="store_true", help="write the tables and plots into the docs")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - SUITES.keys():
        parser.error(f"there is no suite {unknown.pop()}")
    if arguments.docs and arguments.size != 1:
        parser.error("the docs hold figures of the full size only")
    os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(THREADS))
    os.environ["PYTHONPATH"] = str(ROOT)

    for suite in arguments.suites or SUITES:
        needs_cluster = suite.startswith("resident") or SUITES[suite].startswith("hadoop:")
        if needs_cluster and "HADOOP_CONF_DIR" not in os.environ:
            again = [sys.executable, "-m", "benchmarks", suite, f"--size={arguments.size}"]
            subprocess.run(
                [ROOT / "scripts" / "with-hadoop", *again, *["--docs"] * arguments.docs], check=True
            )
            continue
        try:
            rows = measure(suite, arguments.size)
        except Unavailable as reason:
            print(f"Stopped: {reason}")
        else:
            if arguments.docs:
                record(suite, rows)


main()
