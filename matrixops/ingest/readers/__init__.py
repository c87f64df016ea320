"""One thin reader for each format. Each is imported when needed, and its library with it."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from matrixops.errors import Refusal
from matrixops.ingest.folders import Ingested, is_ingested
from matrixops.ingest.legends import Legend, headings_of
from matrixops.ingest.options import Reading
from matrixops.ingest.readers import arrays, cells, paths
from matrixops.ingest.readers.lines import Text
from matrixops.ingest.readers.names import Names
from matrixops.ingest.source import OpenedInput
from matrixops.storage.paths import location

IN_MEMORY = "The data"
STARTS = {
    "parquet": rb"PAR1\x15",
    "h5ad": rb"\x89HDF",
    "mtx": rb"(?is).{0,50}%%matrixmarket",
    "jsonl": rb'\{\s*"[^\t\n]*(\}\s*\n|$)',
    "svmlight": rb"(#.*\n)*[-+\d.,]* (qid:\d+ )?\d+:[-+\d.e]+( \d+:|\s*\n[-+\d.,]* \d+:|\s*$)",
}


def path_of(source: Any) -> str | None:
    return (os.fspath(source).rstrip("/") or "/") if isinstance(source, str | os.PathLike) else None


def is_frame(source: Any) -> bool:
    return hasattr(source, "iloc") or hasattr(source, "__arrow_c_stream__")


def as_array(source: Any) -> Any:
    if np.ma.isMaskedArray(source):
        return np.ma.filled(source.astype(np.float64), np.nan)
    return source if arrays.is_sparse(source) else np.asarray(source)


def source_of(given: Any) -> Any:
    """What a caller passed, as a path, a frame or an array."""
    return location(given) if path_of(given) else given if is_frame(given) else as_array(given)


def open_source(
    source: Any, reading: Reading, modes: list[str] | None = None, base: int | None = None
) -> OpenedInput:
    """Reads no more than the top of a file that can be streamed. Given a fit's `modes`, needs no values."""
    try:
        opened = (
            _open_path(path, reading, modes) if (path := path_of(source)) else _open(source, reading, modes)
        )
        for mode, names in _name_files(opened, reading):
            if size := opened.shape[1 - mode if opened.turned else mode]:
                opened.axes[mode] = names.legend(opened.axes.get(mode, Legend()), size)[0]
            else:
                opened.unsized[mode] = names.legend
    except (FileNotFoundError, NotADirectoryError) as error:
        raise Refusal(f"{error.filename or error} does not exist.") from None
    except (PermissionError, IsADirectoryError) as error:
        raise Refusal(f"{error.filename or source} cannot be read: {error.strerror}.") from None
    if reading.columns and not {"entries", "table"} & set(opened.setup or ()) and modes is None:
        raise Refusal(
            f"--columns is for delimited text, Parquet and JSON lines, and {opened.name} is none of them."
        )
    if (reading.word_pairs or reading.stop_words) and opened.stop_words is None:
        raise Refusal(
            "--stop-words and --word-pairs are for raw text: --columns id,body:words or --format text"
        )
    return replace(opened, base=base) if opened.base is None else opened


def _name_files(opened: OpenedInput, reading: Reading) -> Iterator[tuple[int, Names]]:
    """A file of --names is for the mode that stands before it, or else for the one that its header names."""
    for mode, path in enumerate((reading.row_names, reading.column_names)):
        if path:
            yield mode, Names.read(path, reading.encoding)
    headings = headings_of(opened.modes or [""] * len(opened.shape))
    modes = {key: mode for mode, name in enumerate(headings) for key in (str(mode + 1), name.casefold())}
    for given, path in reading.name_files:
        names = Names.read(path, reading.encoding)
        if (key := (given or names.lines[0][0]).casefold()) not in modes or (key.isdecimal() and not given):
            raise Refusal(
                f"Say which of {', '.join(headings)} {path} is for, as in --names {headings[-1]}={path}"
            )
        yield modes[key], names


def _open(source: Any, reading: Reading, modes: list[str] | None) -> OpenedInput:
    if isinstance(source, arrays.Labelled):
        axes = {mode: Legend.of(labels) for mode, labels in source.labels.items()}
        return replace(_open(source.values, reading, modes), axes=axes)
    if not is_frame(source):
        return arrays.from_array(IN_MEMORY, as_array(source), reading.transpose)
    from matrixops.ingest.readers.columnar import open_frame

    return open_frame(IN_MEMORY, source, reading, modes)


def format_of(source: Any, reading: Reading) -> str:
    """One of --format's kinds of file, or "delimited", "ingested", "10x", "frame" or "array"."""
    if not (path := path_of(source)):
        return "frame" if is_frame(source) else "array"
    if reading.format == "text":
        return "text"
    folders = list(filter(paths.is_folder, paths.roots(path)))
    if any(map(is_ingested, folders)):
        return "ingested"
    if any(map(paths.tenx_samples, folders)):
        return "10x"
    if reading.format not in ("", "entries", "table"):
        return paths.FORMATS[reading.format]
    files = paths.part_files(path, reading.partitions)
    if (format := paths.format_of(files[0])) != "delimited":
        return format
    return next(filter(None, map(_by_contents, files)), "delimited")


def files_of(path: str, reading: Reading) -> list[str]:
    """All that are read, of any input but an ingested one."""
    if reading.format == "text":
        return paths.part_files(path, reading.partitions, documents=True)
    if samples := samples_of(path):
        return [file for files in samples.values() for file in files]
    return paths.part_files(path, reading.partitions)


def samples_of(path: str) -> dict[str, list[str]]:
    """Nothing unless one of the paths is a 10x folder."""
    found = {root: paths.tenx_samples(root) for root in paths.roots(path)}
    if not any(found.values()):
        return {}
    return {name: files for root, each in found.items() for name, files in (each or {root: [root]}).items()}


def _open_path(path: str, reading: Reading, modes: list[str] | None) -> OpenedInput:
    if (format := format_of(path, reading)) == "ingested":
        if len(folders := paths.roots(path)) > 1 or reading.partitions:
            raise Refusal("The --out of Ingest is read whole and alone. Give the original files instead.")
        return Ingested.open(folders[0]).source()
    files = files_of(path, reading)
    if format in ("10x", "h5ad"):
        samples = [
            cells.open_tenx(name, each, reading) if len(each) > 1 else cells.open_hdf5(name, reading)
            for name, each in (samples_of(path) or {file: [file] for file in files}).items()
        ]
        return cells.stack(path, samples) if len(samples) > 1 else samples[0]
    if format in ("text", "svmlight"):
        from matrixops.ingest.readers.documents import open_documents, open_svmlight

        return (open_documents if format == "text" else open_svmlight)(path, files, reading)
    if format == "jsonl":
        from matrixops.ingest.readers.jsonlines import open_json

        return open_json(path, files, reading, modes)
    if format in ("mtx", "tns"):
        from matrixops.ingest.readers.coordinates import open_coordinates

        return open_coordinates(path, files, reading, format)
    if format == "delimited":
        from matrixops.ingest.readers.delimited import open_entries, open_table

        return (
            open_table(path, files, reading)
            if reading.format == "table"
            else open_entries(path, files, reading, modes)
        )
    if format == "parquet":
        from matrixops.ingest.readers.columnar import open_parquet

        return open_parquet(path, files, reading, modes)
    if len(files) > 1 or paths.compression(files[0]):
        raise Refusal(f"A .{format} input is one uncompressed file, and {path} is not.")
    readers = {"npy": arrays.open_npy, "npz": arrays.open_npz, "mat": arrays.open_mat}
    return readers[format](files[0], reading)


def _by_contents(path: str) -> str:
    """Hadoop's part files have no extension. Nothing for an empty file."""
    with Text(path).open() as file:
        top = file.read(2**12)
    return next((format for format, start in STARTS.items() if re.match(start, top)), top and "delimited")
