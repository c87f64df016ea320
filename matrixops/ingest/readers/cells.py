"""Single-cell counts: 10x folders, Cell Ranger's and AnnData's HDF5 files, and several samples of them."""

import posixpath
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from matrixops.errors import Refusal
from matrixops.ingest import rows
from matrixops.ingest.legends import SAMPLE_MARK, Legend, locate
from matrixops.ingest.options import Reading
from matrixops.ingest.readers import paths
from matrixops.ingest.readers.arrays import check_compressed, check_numbers, choose, dense_chunks, loading
from matrixops.ingest.readers.names import Names
from matrixops.ingest.source import Chunk, OpenedInput, check_promise

GENES = "Gene Expression"


def _as_cells(source: OpenedInput, types: list[str], wanted: str) -> OpenedInput:
    """Cell Ranger puts the genes in the rows."""
    source.samples_in_columns, source.modes = True, ["gene", "cell"]
    source.notes.append(f"{source.name} is from 10x, so its cells become the rows.")
    return _of_type(source, 0, types, wanted)


def _of_type(source: OpenedInput, mode: int, types: list[str], wanted: str) -> OpenedInput:
    """Counts of antibodies and guides dwarf those of genes."""
    source.declares, counts = True, Counter(types)
    if wanted != "all" and (GENES in counts or (wanted and any(counts))):
        wanted = choose(source.name, wanted or GENES, [*counts, "all"], list(counts))
        if others := ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if kind != wanted):
            source.extras[mode] = (
                np.array(types, object) != wanted,
                f"features that are not {wanted}: {others}",
            )
    return source


def open_tenx(path: str, files: list[str], reading: Reading) -> OpenedInput:
    from matrixops.ingest.readers.coordinates import open_coordinates

    source = open_coordinates(path, files[:1], replace(reading, transpose=False), "mtx")
    genes, cells = (
        Names.read(file, reading.encoding).of_size(size)
        for file, size in zip(files[1:], source.shape, strict=False)
    )
    source.axes = {0: genes.in_order(), 1: cells.in_order()}
    return _as_cells(source, genes.column(2), reading.variable)


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    try:
        import h5py
    except ImportError:
        raise Refusal("Reading .h5 and .h5ad files needs an extra: pip install 'factorflow[h5ad]'") from None
    with (
        loading(path, "AnnData" if paths.extension(path) == "h5ad" else "HDF5") as file,
        h5py.File(file) as root,
    ):
        yield root


def open_hdf5(path: str, reading: Reading) -> OpenedInput:
    with _opened(path) as root:
        if "obs" in root:
            return _open_anndata(path, root, reading)
        places = [
            name for name in root if hasattr(root[name], "keys") and {"barcodes", "indptr"} <= {*root[name]}
        ]
        if not places:
            raise Refusal(f"{path} is HDF5, but holds neither Cell Ranger's matrix nor AnnData.")
        group = root["matrix" if "matrix" in places else choose(path, reading.variable, places, places)]
        source = _open_matrix(path, group, list(map(int, group["shape"][:][::-1])), turned=True)
        if "features" in group:
            features = group["features"]
            ids = _strings(features, "id")
            names, types = (_strings(features, n) if n in features else [] for n in ("name", "feature_type"))
        else:  # before Cell Ranger 3
            ids, names, types = _strings(group, "genes"), _strings(group, "gene_names"), []
        source.axes = {0: Legend.of(ids, names or None), 1: Legend.of(_strings(group, "barcodes"))}
    return _as_cells(source, types, reading.variable)


def _open_anndata(path: str, root: Any, reading: Reading) -> OpenedInput:
    raw = "raw." if "raw.X" in root else "raw/"  # before and since AnnData 0.7
    places = {"X": "X", "raw": f"{raw}X"} | {name: f"layers/{name}" for name in root.get("layers", ())}
    places = {name: place for name, place in places.items() if place in root}
    genes = root[f"{raw}var" if reading.variable == "raw" and "raw" in places else "var"]
    types = next((_strings(genes, name) for name in ("feature_types",) if name in _headings(genes)), [])
    wanted = reading.variable if reading.variable in {*types, "all"} - places.keys() else ""
    matrix = root[
        places[choose(path, "X" if wanted else reading.variable or "X", list(places), list(places))]
    ]
    attributes = {name.removeprefix("h5sparse_"): value for name, value in matrix.attrs.items()}
    shape = list(map(int, matrix.shape if hasattr(matrix, "dtype") else attributes["shape"]))
    turned = "csc" in str(attributes.get("encoding-type", attributes.get("format")))
    source = _open_matrix(path, matrix, shape[::-1] if turned else shape, turned)
    source.axes = {0: Legend.of(_index(root["obs"])), 1: _genes(genes)}
    return _of_type(source, 1, types, wanted)


def _open_matrix(path: str, matrix: Any, shape: list[int], turned: bool) -> OpenedInput:
    values = matrix if (dense := hasattr(matrix, "dtype")) else matrix["data"]
    check_numbers(path, values.dtype)
    chunks = partial(_chunks, path, matrix.name, shape[-1])
    return OpenedInput(path, "rows", [*shape], int(values.size), chunks, complete=dense, turned=turned)


def _headings(frame: Any) -> list[str]:
    """Before AnnData 0.7 a frame was one array of records."""
    return list(frame.dtype.names if hasattr(frame, "dtype") else frame)


def _strings(frame: Any, name: str) -> list[str]:
    """Each version of AnnData keeps the categories of a column in another place."""
    column, categories = frame[name], None
    if isinstance(column, np.ndarray):
        categories = frame.file.get(f"uns/{name}_categories") if column.dtype.kind == "i" else None
    elif "categories" in column.attrs:
        categories = frame.file[column.attrs["categories"]]
    elif not hasattr(column, "dtype"):
        if "categories" not in column:
            return _strings(column, "values")
        return np.array([*_strings(column, "categories"), ""], object)[column["codes"][:]].tolist()
    if categories is not None:
        return np.array([*_decoded(categories), ""], object)[column[:]].tolist()
    return _decoded(column)


def _decoded(values: Any) -> list[str]:
    return [value.decode() if isinstance(value, bytes) else str(value) for value in values[:].tolist()]


def _index(frame: Any) -> list[str]:
    return _strings(frame, _headings(frame)[0] if hasattr(frame, "dtype") else frame.attrs["_index"])


def _genes(frame: Any) -> Legend:
    """Scanpy indexes genes by symbol and keeps their ids in a column, or the other way round."""
    ids = _strings(frame, "gene_ids") if "gene_ids" in _headings(frame) else _index(frame)
    symbols = [name for name in ("gene_symbols", "feature_name") if name in _headings(frame)]
    return Legend.of(ids, _strings(frame, symbols[0]) if symbols else _index(frame))


def _chunks(path: str, place: str, width: int, size: int) -> Iterator[Chunk]:
    with _opened(path) as root:
        if hasattr(matrix := root[place], "dtype"):
            yield from dense_chunks(matrix, size)
            return
        indptr = matrix["indptr"][:].astype(np.int64)
        for part in rows.slices(
            {"indptr": indptr, "indices": matrix["indices"], "values": matrix["data"]}, size
        ):
            check_compressed(path, part["indptr"], part["indices"], width)
            if not part["indptr"][-1] == len(part["indices"]) == len(part["values"]):
                raise ValueError("its arrays differ in length")
            yield Chunk(part | {"indices": part["indices"].astype(np.int32)})


def stack(name: str, samples: list[OpenedInput]) -> OpenedInput:
    """The cells of every sample, with the genes that all of them have. A cell's id starts with its sample."""
    labels = _sample_names([sample.name for sample in samples])
    cells, genes = ([s.axes[int(s.samples_in_columns) ^ mode] for s in samples] for mode in (0, 1))
    if any(legend.ids is None for legend in genes):
        raise Refusal(f"Some genes of {name} have the same id, so the samples cannot be joined.")
    ids: list[Any] = [legend.ids for legend in genes]
    shared = reduce(np.logical_and, (locate(other, ids[0]) >= 0 for other in ids))
    if not shared.any():
        raise Refusal(f"The samples {', '.join(labels)} have no gene id in common.")
    names = [
        f"{label}{SAMPLE_MARK}{cell}"
        for label, each in zip(labels, cells, strict=True)
        for cell in each.labels
    ]
    columns = [locate(ids[0][shared], each) for each in ids]
    chunks = partial(_stacked_chunks, samples, np.cumsum([0, *map(len, cells)]).tolist(), columns)
    source = OpenedInput(
        name, "positions", [int(shared.sum()), len(names)], sum(s.entries for s in samples), chunks
    )
    source.axes = {0: genes[0].take(np.flatnonzero(shared)), 1: Legend.of(names)}
    source.samples_in_columns, source.modes, source.samples = True, ["gene", "cell"], labels
    source.declares = True
    for mask, what in samples[0].extras.values():
        source.extras[0] = mask[shared], what
    sizes = ", ".join(f"{label} ({len(each):,} cells)" for label, each in zip(labels, cells, strict=True))
    source.notes.append(f"Joined the samples {sizes}, on the {shared.sum():,} features that all have.")
    return source


def _sample_names(files: list[str]) -> list[str]:
    """The parts of their paths in which they differ."""
    parts = [
        (posixpath.splitext(file)[0] if paths.format_of(file) == "h5ad" else file).split("/")
        for file in files
    ]
    common = set.intersection(*map(set, parts))
    names = ["/".join(part for part in each if part not in common) for each in parts]
    return names if all(names) and len(set(names)) == len(names) else files


def _stacked_chunks(
    samples: list[OpenedInput], starts: list[int], columns: list[np.ndarray], size: int
) -> Iterator[Chunk]:
    for sample, start, positions in zip(samples, starts, columns, strict=False):
        lines = row = 0
        for chunk in sample.read(size):
            (first, second), values = rows.unpack(chunk.block, keep_zeros=False)
            first, second = first + row - (sample.base or 0), second - (sample.base or 0)
            row += 0 if rows.is_entries(chunk.block) else rows.height(chunk.block)
            lines += chunk.lines
            cells, genes = (second, first) if sample.samples_in_columns != sample.turned else (first, second)
            kept = (genes := positions.take(genes)) >= 0
            yield Chunk(rows.entries([genes[kept], cells[kept] + start], values[kept]))
        check_promise(sample, lines)
