"""An output file, and the hidden folder beside it that holds its work in progress and says what made it."""

import logging
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, BinaryIO

import numpy as np

from matrixops.arrow import to_arrow
from matrixops.errors import DamagedBlock, Refusal, flag
from matrixops.ingest import Reading, fingerprint
from matrixops.ingest.readers.paths import extension
from matrixops.runs.checkpoints import BLOCKS
from matrixops.runs.folder import LOCK, RunFolder
from matrixops.runs.identity import Identity
from matrixops.spreadsheets import as_text
from matrixops.storage import blocks
from matrixops.storage.files import STAGING
from matrixops.storage.paths import files_at
from pipelines.export.replacing import durable

log = logging.getLogger("factorflow")

REQUEST = "request"  # what the work in the folder is for
RECEIPT = "receipt"  # the fingerprint of the file, written just before the file appears


class Output:
    def __init__(self, path: str) -> None:
        if extension(path) not in ("csv", "parquet"):
            raise Refusal(f"--out names a file that ends in .csv or .parquet, not {path}.")
        self.path, self.files = path, files_at(path)
        parent, name = posixpath.split(path)
        self.folder = RunFolder(posixpath.join(parent, f".{name}.factorflow"))
        self.store = self.folder.store

    def is_made(self, identity: Identity) -> bool:
        """False if there is no file. Refuses one that this request did not make."""
        if not self.files.exists(self.path):
            return False
        if self.files.status(self.path).is_folder:
            raise Refusal(f"--out {self.path} is a folder. Name a file.")
        remedy = "Choose another --out, or delete that file."
        request = self._read(REQUEST)
        if not request or self._read(RECEIPT) != fingerprint(self.path, Reading()):
            raise Refusal(f"{self.path} exists, and is not as factorflow wrote it. {remedy}")
        if differences := identity.differences(request):
            raise Refusal(f"{self.path} came from another command: {'; '.join(differences)}.\n{remedy}")
        return True

    @contextmanager
    def claim(self, identity: Identity) -> Iterator[None]:
        """Be the only writer. Work that was left for another request, or for a deleted file, is dropped."""
        for name, source in identity.sources.items():
            if source.fingerprint is None:
                raise Refusal(f"{flag(name)} {source.path} does not exist.")
        self.files.mkdir(self.folder.path)
        with self.files.lock(
            self.store.path(LOCK), lambda: log.info("Waiting for the other run on %s", self.path)
        ):
            if not self.is_made(identity):
                self._prepare(identity)
            try:
                yield
            except Refusal:
                self._clear(BLOCKS)
                if not self.files.exists(self.path):
                    self.files.remove(self.folder.path)
                raise
            self._clear(BLOCKS)

    def _prepare(self, identity: Identity) -> None:
        self._clear(RECEIPT)
        request = self._read(REQUEST)
        if not request or identity.differences(request):
            self._clear(BLOCKS, REQUEST)
            sources = {name: vars(source) for name, source in identity.sources.items()}
            self._write(REQUEST, vars(identity) | {"sources": sources})

    @property
    def is_csv(self) -> bool:
        return extension(self.path) == "csv"

    def texts(self, column: np.ndarray) -> Any:
        """Ids as an Arrow array. In a CSV file they stay text when a spreadsheet opens it."""
        return to_arrow(as_text(column) if self.is_csv and column.dtype.hasobject else column)

    def write(
        self, headings: Sequence[str], batches: Iterable[Sequence[Any]], check: Callable[[], None]
    ) -> None:
        """Each batch has an Arrow array for each heading. `check` may still call the file off."""
        import pyarrow as pa
        import pyarrow.csv
        import pyarrow.parquet

        names = self.texts(np.array(headings, object)).to_pylist()
        records = (pa.RecordBatch.from_arrays(list(batch), names) for batch in batches)
        first = next(records)
        writer = pyarrow.csv.CSVWriter if self.is_csv else pyarrow.parquet.ParquetWriter
        with self._create() as file:
            with writer(file, first.schema) as table:
                for record in chain([first], records):
                    table.write_batch(record)
            check()

    @contextmanager
    def _create(self) -> Iterator[BinaryIO]:
        """The file appears, whole, when the context ends without an error."""
        with self.store.staging() as staged:
            with durable(draft := f"{staged}/draft") as file:
                yield file
            self._write(RECEIPT, fingerprint(draft, Reading()))
            try:
                self.files.rename(draft, self.path)
            except FileExistsError:
                raise Refusal(f"Something else has written {self.path}. Choose another --out.") from None

    def _clear(self, *folders: str) -> None:
        for folder in filter(self.store.has, folders):
            self.store.remove(folder)
        self.files.remove(self.store.path(STAGING))

    def _read(self, name: str) -> Any:
        try:
            return blocks.to_json(self.store.read(name, name))
        except DamagedBlock:  # or missing
            return None

    def _write(self, name: str, value: Any) -> None:
        with self.store.publish(name) as write:
            write(name, 0, blocks.from_json(value))
        self.store.sync(name)
