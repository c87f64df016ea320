"""Tells inputs apart by their contents."""

import posixpath
from functools import lru_cache
from typing import Any

import numpy as np
import xxhash

from matrixops.ingest.folders import INGESTED, is_ingested
from matrixops.ingest.options import Reading
from matrixops.ingest.readers import arrays, as_array, files_of, is_frame, path_of, paths, samples_of
from matrixops.storage import blocks
from matrixops.storage.paths import files_at

PIECE = 2**22


def fingerprint(source: Any, reading: Reading) -> str:
    """The same for a copy or a touch, and another after an edit. A missing file raises FileNotFoundError."""
    digests = _of_path(path, reading) if (path := path_of(source)) else [_of_memory(source)]
    names = [_of_file(file) if file else "" for file in (reading.row_names, reading.column_names)]
    names += [_of_file(file) for _, file in reading.name_files]
    names += [_of_file(reading.stop_words_file)] if reading.stop_words_file else []
    return xxhash.xxh3_128_hexdigest(" ".join([*digests, *names]).encode())


def _of_path(source: str, reading: Reading) -> list[str]:
    path, *others = paths.roots(source)
    if others or not (paths.is_folder(path) and is_ingested(path)):
        found = files_of(source, reading)
        are_samples = len(samples_of(source)) > 1 or (len(found) > 1 and paths.format_of(found[0]) == "h5ad")
        if are_samples or reading.format == "text":  # their names end up in ids, as partitions' keys may
            start = posixpath.commonprefix(found).rfind("/")
            return [_of_file(file) + file[start:] for file in found]
        return [_of_file(file) + str(paths.keys_of(source, file) or "") for file in found]
    files, root = files_at(path), f"{path}/{INGESTED}"
    folders = [f"{root}/{name}" for name in ("matrix", "blocks", "ids", "weights")]
    return [_checksum(f"{folder}/{name}") for folder in folders for name in files.names(folder)]


def _checksum(block: str) -> str:
    with files_at(block).open(block) as file:
        file.seek(max(files_at(block).status(block).size - blocks.CHECKSUM_BYTES, 0))
        return file.read().hex()


def _of_file(path: str) -> str:
    return _hashed(path, files_at(path).status(path))


@lru_cache(4096)
def _hashed(path: str, _: object) -> str:
    digest = xxhash.xxh3_128()
    with files_at(path).open(path) as file:
        while piece := file.read(PIECE):
            digest.update(piece)
    return digest.hexdigest()


def _of_memory(source: Any) -> str:
    digest = xxhash.xxh3_128()
    if isinstance(source, arrays.Labelled):
        digest.update(repr((_of_memory(source.values), source.labels)).encode())
    elif is_frame(source):
        from matrixops.ingest.readers.columnar import as_table

        table = as_table(source)
        for name, column in zip(table.column_names, table.columns, strict=True):
            digest.update(repr(name).encode())
            _add(digest, column.to_numpy())
    elif arrays.is_sparse(source := as_array(source)):
        compressed = source.format in ("csr", "csc")
        source = source if compressed else source.tocoo()
        digest.update(repr((source.format, source.shape)).encode())
        for array in (*((source.indptr, source.indices) if compressed else source.coords), source.data):
            _add(digest, array)
    else:
        _add(digest, source)
    return digest.hexdigest()


def _add(digest: Any, array: np.ndarray) -> None:
    digest.update(repr((array.dtype.str, array.shape)).encode())
    array = np.atleast_1d(array)
    step = max(PIECE // max(array[:1].nbytes, 1), 1)
    for start in range(0, len(array), step):
        piece = array[start : start + step]
        digest.update(repr(piece.tolist()).encode() if piece.dtype.hasobject else piece.tobytes())
