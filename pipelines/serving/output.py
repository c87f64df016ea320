"""An output file, and the hidden folder beside it that holds its work in progress and says what made it."""

import json
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from matrixops.arrow import to_arrow
from matrixops.errors import DamagedBlock, Refusal
from matrixops.ingest import Reading, fingerprint
from matrixops.ingest.readers.paths import extension
from matrixops.runs.checkpoints import BLOCKS
from matrixops.runs.folder import Workspace
from matrixops.runs.identity import Identity
from matrixops.storage import blocks
from pipelines.results.export.replacing import durable
from pipelines.results.export.tables import as_text, write_table

REQUEST = "request"  # what the work in the folder is for
RECEIPT = "receipt"  # the fingerprint of the file, written just before the file appears

Table = tuple[Sequence[str], Iterable[Sequence[Any]]]  # headings, and batches of Arrow arrays


class Output(Workspace):
    def __init__(self, file: str, endings: Sequence[str]) -> None:
        if extension(file) not in endings:
            raise Refusal(f"--out names a file that ends in .{' or .'.join(endings)}, not {file}.")
        parent, name = posixpath.split(file)
        super().__init__(posixpath.join(parent, f".{name}.factorflow"))
        self.file = file

    def holds(self, identity: Identity) -> bool:
        """False if there is no file. Refuses one that this request did not make."""
        if not self.files.exists(self.file):
            return False
        if self.files.status(self.file).is_folder:
            raise Refusal(f"--out {self.file} is a folder. Name a file.")
        remedy = "Choose another --out, or delete that file."
        request = self._read(REQUEST)
        if not request or self._read(RECEIPT) != fingerprint(self.file, Reading()):
            raise Refusal(f"{self.file} exists, and is not as factorflow wrote it. {remedy}")
        if differences := identity.differences(request):
            raise Refusal(f"{self.file} came from another command: {'; '.join(differences)}.\n{remedy}")
        return True

    def begin(self, identity: Identity, memory: int) -> int:
        """Work that was left for another request is dropped."""
        if not self.holds(identity):
            self._clear(RECEIPT)
            if not (request := self._read(REQUEST)) or identity.differences(request):
                self._clear(BLOCKS, REQUEST)
                self._write(REQUEST, identity.record())
        return memory

    def conclude(self, has_worked: bool) -> None:
        self._clear(BLOCKS)

    def abandon(self) -> None:
        self._clear(BLOCKS)
        if not self.files.exists(self.file):
            self.files.remove(self.path)

    def texts(self, column: np.ndarray) -> Any:
        """Ids as an Arrow array. In a CSV file they stay text when a spreadsheet opens it."""
        return to_arrow(
            as_text(column) if extension(self.file) == "csv" and column.dtype.hasobject else column
        )

    def write(
        self, headings: Sequence[str], batches: Iterable[Sequence[Any]], check: Callable[[], None]
    ) -> None:
        """Each batch has an Arrow array for each heading. The file appears whole, unless `check` raises."""
        names = self.texts(np.array(headings, object)).to_pylist()
        with self._draft(check) as draft:
            write_table(draft, ((names, batch) for batch in batches))

    def write_json(self, value: Any, check: Callable[[], None]) -> None:
        with self._draft(check) as draft, durable(draft) as file:
            file.write(json.dumps(value, indent=1).encode())

    @contextmanager
    def _draft(self, check: Callable[[], None]) -> Iterator[str]:
        with self.store.staging() as staged:
            yield (draft := f"{staged}/draft.{extension(self.file)}")
            check()
            self._write(RECEIPT, fingerprint(draft, Reading()))
            try:
                self.files.rename(draft, self.file)
            except FileExistsError:
                raise Refusal(f"Something else has written {self.file}. Choose another --out.") from None

    def _clear(self, *folders: str) -> None:
        for folder in filter(self.store.has, folders):
            self.store.remove(folder)

    def _read(self, name: str) -> Any:
        try:
            return blocks.to_json(self.store.read(name, name))
        except DamagedBlock:  # or missing
            return None

    def _write(self, name: str, value: Any) -> None:
        with self.store.publish(name) as write:
            write(name, 0, blocks.from_json(value))
        self.store.sync(name)
