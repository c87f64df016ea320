"""One thin reader for each format. Each is imported when needed, and its library with it."""

import os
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
        raise Refusal(f"--columns is for delimited text and Parquet, and {opened.name} is neither.")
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


def _open_path(path: str, reading: Reading, modes: list[str] | None) -> OpenedInput:
    if paths.is_folder(path) and is_ingested(path):
        return Ingested.open(path).source()
    if files := paths.tenx_files(path):
        return cells.open_tenx(path, files, reading)
    files = paths.part_files(path)
    format = paths.format_of(files[0]) if reading.format in ("", "entries", "table") else reading.format
    if format == "text":
        format = _by_contents(files[0])
    if format in ("mtx", "tns"):
        from matrixops.ingest.readers.coordinates import open_coordinates

        return open_coordinates(path, files, reading, format)
    if format == "text":
        from matrixops.ingest.readers.delimited import open_entries, open_table

        return (
            open_table(path, files, reading)
            if reading.format == "table"
            else open_entries(path, files, reading, modes)
        )
    if format == "parquet":
        from matrixops.ingest.readers.columnar import open_parquet

        return open_parquet(path, files, reading, modes)
    if len(files) > 1 and format in ("h5ad", "h5"):
        return cells.stack(path, [cells.open_hdf5(file, reading) for file in files])
    if len(files) > 1 or paths.compression(files[0]):
        raise Refusal(f"A .{format} input is one uncompressed file, and {path} is not.")
    readers = {"npy": arrays.open_npy, "npz": arrays.open_npz, "mat": arrays.open_mat}
    return readers.get(format, cells.open_hdf5)(files[0], reading)


def _by_contents(path: str) -> str:
    """Hadoop's part files have no extension."""
    with Text(path).open() as file:
        top = file.read(64)
    if top.startswith(b"PAR1\x15"):
        return "parquet"
    return "mtx" if b"%%matrixmarket" in top.lower() else "text"
