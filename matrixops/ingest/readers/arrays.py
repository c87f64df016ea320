"""Arrays in memory, and the files that a library loads as arrays."""

import math
import mmap
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from matrixops.errors import NO_ROOM, Refusal
from matrixops.ingest import rows
from matrixops.ingest.options import Reading
from matrixops.ingest.source import Chunk, OpenedInput, check_shape
from matrixops.storage.npy import read_header
from matrixops.storage.paths import files_at


class Labelled(NamedTuple):
    """An array, and the labels of the modes that have them."""

    values: Any
    labels: dict[int, list[str]]


def is_sparse(data: Any) -> bool:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(data)


def check_numbers(name: str, dtype: np.dtype) -> None:
    if dtype.kind not in "biuf":
        kind = "complex numbers" if dtype.kind == "c" else f"values of type {dtype}"
        raise Refusal(f"{name} holds {kind}. Only real numbers can be factorized.")


def from_array(name: str, array: Any, transpose: bool) -> OpenedInput:
    """Turning an array is nearly free, so it is done here and not by a shuffle."""
    check_numbers(name, array.dtype)
    check_shape(name, list(array.shape))
    turned = transpose and array.ndim == 2
    array = array.T if turned else array
    shape = list(map(int, array.shape))
    if not is_sparse(array):
        chunks = partial(dense_chunks, array)
        return OpenedInput(name, "rows", [*shape], math.prod(shape), chunks, complete=True, turned=turned)
    if array.format not in ("csr", "csc"):
        return OpenedInput(
            name, "positions", [*shape], array.nnz, partial(_entry_chunks, array.tocoo()), turned=turned
        )
    check_compressed(name, array.indptr, array.indices[: array.nnz], shape[array.format == "csr"])
    by_columns = partial(_sparse_chunks, array.T) if array.format == "csc" else None
    return OpenedInput(
        name, "rows", [*shape], array.nnz, partial(_sparse_chunks, array), by_columns, turned=turned
    )


def check_compressed(name: str, indptr: np.ndarray, indices: np.ndarray, size: int) -> None:
    """SciPy does not, and the kernels check no bounds."""
    if (indptr[1:] < indptr[:-1]).any() or (len(indices) and not 0 <= indices.min() <= indices.max() < size):
        raise Refusal(f"{name} is damaged: it has indices outside its shape.")


def dense_chunks(array: Any, size: int) -> Iterator[Chunk]:
    step = max(size // 16 // math.prod(array.shape[1:]), 1)
    for start in range(0, len(array), step):
        yield Chunk({"values": np.ascontiguousarray(array[start : start + step])})


def _sparse_chunks(array: Any, size: int) -> Iterator[Chunk]:
    array = array.tocsr()  # which keeps duplicates, coming from CSC
    for part in rows.slices({"indptr": array.indptr, "indices": array.indices, "values": array.data}, size):
        yield Chunk(part | {"indices": part["indices"].astype(np.int32, copy=False)})


def _entry_chunks(array: Any, size: int) -> Iterator[Chunk]:
    for start in range(0, max(array.nnz, 1), size // 16):
        span = slice(start, start + size // 16)
        yield Chunk(rows.entries([index[span].astype(np.int32) for index in array.coords], array.data[span]))


@contextmanager
def loading(path: str, kind: str) -> Iterator[Any]:
    """The open file. What a library raises about its contents becomes a Refusal."""
    with files_at(path).open(path) as file:
        if not files_at(path).status(path).size:
            raise Refusal(f"{path} is empty.")
        try:
            yield file
        except Refusal:
            raise
        except (
            ValueError,
            KeyError,
            TypeError,
            IndexError,
            EOFError,
            OSError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            if getattr(error, "errno", None) in NO_ROOM:
                raise
            raise Refusal(f"{path} is damaged, or is no {kind} file ({error}).") from None
        except MemoryError:
            raise Refusal(
                f"{path} claims more data than memory holds, and {kind} files are loaded whole."
            ) from None


def _npy(path: str, file: Any, buffer: Any) -> np.ndarray:
    """A view of `buffer`, which holds what `file` does."""
    shape, fortran, dtype = read_header(file)
    check_numbers(path, dtype)
    if file.tell() + math.prod(shape) * dtype.itemsize > len(buffer):
        check_shape(path, list(shape))
        raise Refusal(f"{path} claims the shape {shape}, which it is too short to hold.")
    return np.ndarray(shape, dtype, buffer, file.tell(), order="F" if fortran else "C")


def open_npy(path: str, reading: Reading) -> OpenedInput:
    with loading(path, ".npy") as file:
        array = _npy(path, file, files_at(path).read(path) if files_at(path).maps else _mapped(file))
    return from_array(path, array, reading.transpose)


def _mapped(file: Any) -> mmap.mmap:
    """A temporary copy, which takes no private memory."""
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file, copy, 2**20)
        copy.flush()
        file.seek(0)
        return mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)


def open_npz(path: str, reading: Reading) -> OpenedInput:
    with loading(path, ".npz") as file, np.load(file, allow_pickle=False) as archive:

        def member(name: str) -> np.ndarray:
            with archive.zip.open(f"{name}.npy") as packed:
                return _npy(path, packed, _mapped(packed))

        if {"format", "shape", "data"} <= set(archive):
            import scipy.sparse

            check_shape(path, shape := archive["shape"].tolist())
            format, shape = archive["format"].astype(str).item(), tuple(shape)
            if format in ("csr", "csc"):
                parts = member("data"), member("indices"), member("indptr")
                array = getattr(scipy.sparse, f"{format}_array")(parts, shape)
            elif format == "coo":
                coords = member("coords") if "coords" in archive else (member("row"), member("col"))
                array = scipy.sparse.coo_array((member("data"), coords), shape)
            else:
                file.seek(0)
                array = scipy.sparse.load_npz(file)
        else:
            array = member(choose(path, reading.variable, list(archive), list(archive)))
    return from_array(path, array, reading.transpose)


def open_mat(path: str, reading: Reading) -> OpenedInput:
    import scipy.io

    with loading(path, "MATLAB") as file:
        if file.read(10) == b"MATLAB 7.3":
            raise Refusal(f"{path} is in MATLAB's 7.3 format. Save it with -v7, or as Matrix Market.")
        file.seek(0)
        try:
            found = scipy.io.whosmat(file)
        except scipy.io.matlab.MatReadError as error:
            raise ValueError(error) from None
        numeric = [
            (name, shape) for name, shape, kind in found if kind not in ("cell", "struct", "char", "object")
        ]
        matrices = [name for name, shape in numeric if sum(size > 1 for size in shape) > 1]
        name = choose(path, reading.variable, matrices, [name for name, _ in numeric])
        file.seek(0)
        array = scipy.io.loadmat(file, variable_names=[name])[name]
    return from_array(path, array, reading.transpose)


def choose(path: str, variable: str, likely: list[str], possible: list[str]) -> str:
    if variable in possible or (not variable and len(likely) == 1):
        return variable or likely[0]
    problem = f"no matrix {variable!r}" if variable else "several matrices" if likely else "no matrix"
    remedy = f" Choose with --variable: {', '.join(likely or possible)}." if possible else ""
    raise Refusal(f"{path} holds {problem}.{remedy}")
