"""AnnData files: cells by genes, read a slice at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from matrixops.errors import Refusal
from matrixops.ingest import rows
from matrixops.ingest.legends import Legend
from matrixops.ingest.options import Reading
from matrixops.ingest.readers.arrays import check_compressed, check_numbers, choose, dense_chunks, loading
from matrixops.ingest.source import Chunk, OpenedInput


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    try:
        import h5py
    except ImportError:
        raise Refusal("Reading .h5ad files needs an extra: pip install 'factorflow[h5ad]'") from None
    with loading(path, "AnnData") as file, h5py.File(file) as root:
        yield root


def open_h5ad(path: str, reading: Reading) -> OpenedInput:
    with _opened(path) as root:
        places = {"X": "X", "raw": "raw/X"} | {name: f"layers/{name}" for name in root.get("layers", ())}
        places = {name: place for name, place in places.items() if place in root}
        place = places[choose(path, reading.variable or "X", list(places), list(places))]
        matrix, genes = root[place], root["raw/var" if place == "raw/X" else "var"]
        dense = hasattr(matrix, "dtype")
        check_numbers(path, (matrix if dense else matrix["data"]).dtype)
        shape = list(map(int, matrix.shape if dense else matrix.attrs["shape"]))
        turned = not dense and matrix.attrs["encoding-type"] == "csc_matrix"
        shape = shape[::-1] if turned else shape
        entries = matrix.size if dense else len(matrix["data"])
        axes = {0: Legend.of(_index(root["obs"])), 1: _genes(genes)}
    chunks = partial(_chunks, path, place, shape[-1])
    return OpenedInput(path, "rows", [*shape], entries, chunks, axes=axes, complete=dense, turned=turned)


def _strings(column: Any) -> list[str]:
    if hasattr(column, "dtype"):
        return (column.asstr() if column.dtype.kind in "OS" else column)[:].astype(str).tolist()
    if "categories" in column:
        return np.array([*_strings(column["categories"]), ""], object)[column["codes"][:]].tolist()
    return _strings(column["values"])


def _index(frame: Any) -> list[str]:
    return _strings(frame[frame.attrs["_index"]])


def _genes(frame: Any) -> Legend:
    """Scanpy indexes genes by symbol and keeps their ids in a column, or the other way round."""
    ids = _strings(frame["gene_ids"]) if "gene_ids" in frame else _index(frame)
    symbols = [name for name in ("gene_symbols", "feature_name") if name in frame]
    return Legend.of(ids, _strings(frame[symbols[0]]) if symbols else _index(frame))


def _chunks(path: str, place: str, width: int, size: int) -> Iterator[Chunk]:
    with _opened(path) as root:
        if hasattr(matrix := root[place], "dtype"):
            yield from dense_chunks(matrix, size)
            return
        block = {"indptr": matrix["indptr"][:], "indices": matrix["indices"], "values": matrix["data"]}
        for part in rows.slices(block, size):
            check_compressed(path, part["indptr"], part["indices"], width)
            if not part["indptr"][-1] == len(part["indices"]) == len(part["values"]):
                raise ValueError("its arrays differ in length")
            yield Chunk(part | {"indices": part["indices"].astype(np.int32)})
