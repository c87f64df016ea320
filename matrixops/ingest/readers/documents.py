"""A folder with a document in each file, and svmlight's format, with one on each line."""

import io
import posixpath
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from matrixops.arrow import to_arrow
from matrixops.errors import Refusal
from matrixops.ingest import rows
from matrixops.ingest.options import Reading
from matrixops.ingest.readers.columns import Selection
from matrixops.ingest.readers.lines import Text, estimated_entries, not_text
from matrixops.ingest.readers.words import stop_words
from matrixops.ingest.source import Chunk, OpenedInput
from matrixops.job import reference
from matrixops.storage.paths import files_at

PART_BYTES = 2**24
FILE_BYTES = 2**13  # what opening a file is worth


def open_documents(name: str, paths: list[str], reading: Reading) -> OpenedInput:
    """A document's id is its path within the folder."""
    root = f"{name}/" if paths[0].startswith(f"{name}/") else posixpath.commonprefix(paths)
    source = OpenedInput(
        name, "labels", [None, None], estimated_entries(paths, 8), modes=["document", "word"]
    )
    source.reader, source.stop_words = reference(read_part), stop_words(reading)
    source.setup = {"root": root.rfind("/") + 1, "encoding": reading.encoding or "utf-8"}
    source.setup |= {"stop_words": source.stop_words, "pairs": bool(reading.word_pairs)}
    places = np.cumsum([files_at(path).status(path).size + FILE_BYTES for path in paths]) // PART_BYTES
    source.parts = [
        part.tolist() for part in np.split(np.array(paths, object), np.flatnonzero(np.diff(places)) + 1)
    ]
    return source


def read_part(setup: dict[str, Any], paths: list[str], size: int) -> Iterator[Chunk]:
    selection = Selection([0, 1], ["", "words"], None, stop_words=setup["stop_words"], pairs=setup["pairs"])
    batch, held = [], 0
    for path in paths:
        with Text(path, setup["encoding"]).open() as file:
            while text := file.read(size):  # a long document goes in pieces, whose counts are added up
                if "\0" in text:
                    raise not_text(path, setup["encoding"])
                batch.append((path[setup["root"] :], text + file.readline(size)))
                if (held := held + len(text)) >= size:
                    yield _chunk(selection, batch)
                    batch, held = [], 0
        batch.append((path[setup["root"] :], ""))  # so that an empty one has its row too
    yield _chunk(selection, batch)


def _chunk(selection: Selection, batch: list[tuple[str, str]]) -> Chunk:
    return selection.chunk({n: to_arrow(column) for n, column in enumerate(np.array(batch, object).T)}, "")


def open_svmlight(name: str, paths: list[str], reading: Reading) -> OpenedInput:
    """Rows count from 0, and columns keep the file's numbers. The label that starts a line is left out."""
    chunks = partial(_svmlight_chunks, [Text(path, reading.encoding, reading.skip_lines) for path in paths])
    return OpenedInput(name, "labels", [None, None], estimated_entries(paths, 4), chunks, numbered=True)


def _svmlight_chunks(texts: list[Text], size: int) -> Iterator[Chunk]:
    from sklearn.datasets import load_svmlight_file

    for text in texts:
        for piece in text.pieces(size):
            try:
                found = load_svmlight_file(io.BytesIO(piece), zero_based=True, multilabel=True)[0].tocoo()
            except (ValueError, OverflowError) as error:
                raise Refusal(
                    f"{text.path} is not in svmlight's format, LABEL INDEX:VALUE ... ({error})"
                ) from None
            first = int(found.col.min(initial=1))
            labels = {0: np.arange(found.shape[0]), 1: np.arange(first, found.shape[1])}
            indices = [found.row.astype(np.int32), (found.col - first).astype(np.int32)]
            yield Chunk(rows.entries(indices, found.data), labels, found.shape[0])
