"""New data for a fitted model: read as the fit's was, and checked for the usual mix-ups."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from matrixops.errors import Refusal
from matrixops.ingest import Reading, locate, mode_names
from matrixops.ingest.folders import Ingested, is_ingested
from matrixops.ingest.legends import legend_of
from matrixops.ingest.readers import IN_MEMORY, format_of, path_of, paths
from matrixops.job import Runner
from matrixops.matrix import Matrix
from pipelines.results.fitted import Fitted

log = logging.getLogger("factorflow")

FEWEST_SHARED = 0.05  # of the ids of the model or of the data, whichever has fewer
# By the format of the new data, the fit's options that apply to it.
INHERITED: dict[str, tuple[str, ...]] = dict.fromkeys(
    ("delimited", "parquet", "jsonl", "frame"), ("columns", "format", "index")
)
INHERITED |= dict.fromkeys(("mat", "npz", "h5ad"), ("variable",))


def reading_for(fitted: Fitted, source: Any, given: Reading) -> Reading:
    """The options given, and for those left out the fit's, where they say what the data means.

    Options about one file's spelling, such as --skip-lines, would silently harm a file spelt otherwise.
    """
    read_as = fitted.read_as
    if read_as.get("format") == "text" and path_of(source) and not (given.format or given.columns):
        given = given if _holds_records(source) else replace(given, format="text")
    format = format_of(source, given)
    shared = INHERITED.get(format, ())
    if given.format and (given.format == "table") != (read_as.get("format") == "table"):
        shared = ("variable",) if "variable" in shared else ()
    inherited = {name: read_as[name] for name in shared if read_as.get(name) and not getattr(given, name)}
    if inherited.get("format") not in ("table", "entries" if format == "delimited" else "table"):
        inherited.pop("format", None)
    if format == "text" or ":words" in inherited.get("columns", given.columns):
        inherited |= {
            name: read_as[name] for name in ("stop_words", "word_pairs") if read_as.get(name) is not None
        }
    transpose = _turned(fitted, source, format) if given.transpose is None else given.transpose
    return replace(given, **inherited, transpose=transpose)


def _holds_records(source: Any) -> bool:
    """Whether a name says that it is no document."""
    first = paths.roots(str(source))[0]
    if paths.is_folder(first):
        return is_ingested(first)
    return paths.plain_extension(first) in ("csv", "tsv", *paths.FORMATS)


def _turned(fitted: Fitted, source: Any, format: str) -> bool:
    """As the fit turned its data, unless that was a 10x folder, or Ingest has already turned this."""
    if format == "ingested" and Ingested.open(paths.roots(str(source))[0]).matrix.details["transposed"]:
        return False
    matrix = fitted.matrix
    by_option = matrix.details["transposed"] and mode_names(matrix) != ["cell", "gene"]
    return fitted.summary["settings"].get("transpose") or by_option


def unshared(fitted: Fitted, source: Any, new: Matrix, mode: int) -> str:
    """What to tell if the data has almost none of the model's ids in that mode."""
    known, shared = fitted.mode_ids[mode], new.details["shared"][mode]
    unknown = new.details["dropped"][mode] + new.shape[mode] - len(known)
    if not unknown or shared >= FEWEST_SHARED * min(len(known), shared + unknown):
        return ""
    return (
        f"{path_of(source) or IN_MEMORY} shares only {shared:,} of its {shared + unknown:,} "
        f"{fitted.headings[mode]} ids with the model, whose own are like {', '.join(map(str, known[:3]))}.\n"
        "Check --columns and --transpose."
    )


def new_rows(fitted: Fitted, runner: Runner, source: Any, given: Reading) -> Matrix:
    """Rows to fold in, with the model's ids in every other mode."""
    fitted.model.bases(
        fitted.solution
    )  # which refuses a model that cannot take rows, before any data is read
    known: Any = {mode: (ids, "drop") for mode, ids in enumerate(fitted.mode_ids) if mode}
    new = fitted.ingest(runner, source, reading_for(fitted, source, given), known, fitted.weighting)
    if fault := next(filter(None, (unshared(fitted, source, new, mode) for mode in known)), None):
        raise Refusal(fault)
    if given.transpose is None:
        _check_not_turned(legend_of(runner.store, new, 0).ids, new.details["shared"][1], fitted)
    if empty := new.details["empty"][0]:
        log.warning("%s of %s rows have no entry that the model knows.", f"{empty:,}", f"{new.shape[0]:,}")
    return new


def _check_not_turned(rows: np.ndarray | None, shared: int, fitted: Fitted) -> None:
    """A short file that is the wrong way round can pass unshared() with one id that matches by chance."""
    if rows is None or not (rows.dtype.hasobject and len(fitted.mode_ids) == 2):
        return
    among_columns = (locate(fitted.mode_ids[1], rows) >= 0).sum()
    if (
        among_columns > max(shared, len(rows) / 2)
        and (locate(fitted.mode_ids[1], fitted.mode_ids[0]) < 0).mean() > 0.5
    ):
        raise Refusal(
            f"The rows of --data, such as {rows[0]}, are mostly the model's columns. "
            "Say which way to read it: --transpose true or --transpose false."
        )
