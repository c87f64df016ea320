"""One folder, one run: what identifies a run, and who may write to its folder."""

import json
import logging
import posixpath
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from matrixops.errors import DamagedBlock, Failure, Refusal, flag
from matrixops.runs.checkpoints import BLOCKS, ITERATIONS, Checkpoints
from matrixops.runs.identity import Identity
from matrixops.storage.blocks import VERSION, check_version
from matrixops.storage.files import STAGING
from matrixops.storage.paths import files_at
from matrixops.store import FileStore

log = logging.getLogger("factorflow")
T = TypeVar("T")

RECORD = "run.json"
LOCK = ".lock"
RESULT = "result"
OURS = (BLOCKS, ITERATIONS, RESULT, STAGING)


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.files = files_at(path)
        self.store = FileStore(path)
        self._claimed: Identity | None = None

    def record(self) -> dict[str, Any] | None:
        path = self.store.path(RECORD)
        if not self.files.exists(path):
            return None
        try:
            record = json.loads(bytes(self.files.read(path)))
            version = int(record["factorflow"])
        except (ValueError, KeyError, TypeError):
            record, version = {}, VERSION
        check_version(path, version)
        if not record.keys() >= {"task", "settings", "sources", "memory"}:
            raise Refusal(f"{path} is damaged, or is not factorflow's. Choose another folder.")
        return record

    def holds(self, identity: Identity) -> bool:
        """False for a folder with no run. Refuses one that holds another."""
        if (record := self.record()) is None:
            return False
        if differences := identity.differences(record):
            raise Refusal(
                f"{self.path} holds another run: {'; '.join(differences)}.\n"
                "Choose another --out, or delete that folder."
            )
        return True

    @contextmanager
    def claim(self, identity: Identity, memory: int) -> Iterator[int]:
        """Be the folder's only writer. Gives the memory budget that the run's blocks were cut for."""
        existed = self.files.exists(self.path)
        if not self.holds(identity):
            self._check_free(identity, existed)
        self.files.mkdir(self.path)
        with self.files.lock(
            self.store.path(LOCK), lambda: log.info("Waiting for the other run in %s", self.path)
        ):
            is_new = not self.holds(identity)
            self._claimed = identity
            for name in self.store.names(STAGING):
                self.files.remove(self.store.path(f"{STAGING}/{name}"))
            if is_new:
                self._write_record(identity, memory)
            try:
                yield (self.record() or {})["memory"]
            except Refusal:
                if is_new and not self.store.has(RESULT) and not any(Checkpoints(self.store).steps()):
                    self._release(existed)  # so that the corrected command can use the same folder
                raise
            self.files.remove(self.store.path(STAGING))

    @property
    def is_tidy(self) -> bool:
        """Whether its last writer got to the end of its clean-up."""
        return not self.store.has(STAGING)

    def _check_free(self, identity: Identity, existed: bool) -> None:
        for name, source in identity.sources.items():
            if source.fingerprint is None:
                raise Refusal(f"{flag(name)} {source.path} does not exist.")
        if existed and not self.files.status(self.path).is_folder:
            raise Refusal(f"--out {self.path} is a file. Name a folder.")
        names = self.files.names(self.path)
        taken = [name for name in OURS if name in names and (name != STAGING or LOCK not in names)]
        if taken and RECORD not in names:
            raise Refusal(
                f"{self.path} already has a {taken[0]} that is not factorflow's. Choose another --out."
            )

    def _write_record(self, identity: Identity, memory: int) -> None:
        sources = {name: vars(source) for name, source in identity.sources.items()}
        record = {"factorflow": VERSION} | vars(identity) | {"sources": sources, "memory": memory}
        with self.store.staging() as staged:
            with self.files.create(f"{staged}/{RECORD}") as file:
                file.write(json.dumps(record, indent=2).encode())
            self.files.sync(f"{staged}/{RECORD}")
            self.files.rename(f"{staged}/{RECORD}", self.store.path(RECORD))

    def _release(self, existed: bool) -> None:
        for name in (*OURS, RECORD, LOCK):
            self.files.remove(self.store.path(name))
        if not existed and not self.files.names(self.path):
            self.files.remove(self.path)

    def repairing(self, work: Callable[[], T], identify: Callable[[], Identity] | None = None) -> T:
        """Run `work`. Where it meets a damaged block, remove that, so that the next try rebuilds it.

        `identify` looks at the inputs afresh, since they may have changed during a long run.
        """
        seen: set[str] = set()
        while True:
            try:
                return work()
            except DamagedBlock as error:
                if error.path in seen or not error.path.startswith(f"{self.path}/"):
                    raise
                seen.add(error.path)
                self._forget(error, identify() if identify else self._claimed)

    def _forget(self, damage: DamagedBlock, identity: Identity | None) -> None:
        folder = posixpath.dirname(damage.path).removeprefix(f"{self.path}/")
        if folder.startswith(f"{BLOCKS}/"):
            name = folder.split("/")[1]
            if identity:
                self._check_input(damage, identity, "data" if name == "ingested" else name.partition("-")[0])
            self.store.remove(f"{BLOCKS}/{name}")
        else:
            Checkpoints(self.store).forget(folder)
        log.warning("%s Recomputing it.", damage)

    def _check_input(self, damage: DamagedBlock, identity: Identity, name: str) -> None:
        """Without the input of that name, its other blocks and its ids are the only copy."""
        if name not in identity.sources or not (record := self.record()):
            return
        source = identity.sources[name]
        if source.fingerprint != record["sources"][name]["fingerprint"]:
            fate = "has changed" if source.fingerprint else "no longer exists"
            raise Failure(
                f"{damage} It came from {flag(name)} {source.path}, which {fate}.\n"
                "Put that input back, and the same command rebuilds the block."
            )
