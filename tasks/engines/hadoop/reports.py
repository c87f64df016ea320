"""How a worker tells the driver what went wrong: Hadoop's client shows only an exit status."""

import json
import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from matrixops.errors import DamagedBlock, Failure, Refusal
from matrixops.storage.hdfs import connect

VERDICT = "verdict"  # the report of the first failure that no retry can cure


@dataclass(frozen=True)
class Reports:
    """A folder that the driver makes for one Hadoop job. Once it is gone, nobody waits for that job."""

    folder: str

    def is_open(self) -> bool:
        return _exists(self.folder)

    def add(self, attempt: str, error: Exception) -> None:
        report = {
            "type": next((t.__name__ for t in (DamagedBlock, Refusal) if isinstance(error, t)), "Failure"),
            "message": error.path if isinstance(error, DamagedBlock) else str(error),
            "traceback": "".join(traceback.format_exception(error)),
            "transient": isinstance(error, OSError | MemoryError),
        }
        files, draft = connect(self.folder), f"{self.folder}/.{attempt}"
        with files.create(draft) as file:
            file.write(json.dumps(report).encode())
        with suppress(FileExistsError):
            files.rename(draft, f"{self.folder}/{VERDICT if isinstance(error, Failure) else attempt}")

    def verdict(self) -> Failure | None:
        if not _exists(f"{self.folder}/{VERDICT}"):
            return None
        report = self._read(VERDICT)
        kind = {"DamagedBlock": DamagedBlock, "Refusal": Refusal}.get(report["type"], Failure)
        return kind(report["message"])

    def crash(self, task: str | None) -> dict[str, Any] | None:
        """The last report of that task. Those of other tasks may be of faults that a retry cured."""
        prefix = (task or "task").replace("task", "attempt")
        names = [name for name in connect(self.folder).names(self.folder) if name.startswith(prefix)]
        return self._read(names[-1]) if names else None

    def _read(self, name: str) -> dict[str, Any]:
        return json.loads(bytes(connect(self.folder).read(f"{self.folder}/{name}")))


def _exists(path: str) -> bool:
    """Uses status(), because exists() would make each worker import snakebite."""
    try:
        connect(path).status(path)
    except FileNotFoundError:
        return False
    return True
