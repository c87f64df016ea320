"""One folder, one run: which work a folder holds, and what is cleared before and after it."""

import json
import posixpath
import re
from contextlib import suppress

from matrixops.errors import DamagedBlock, Failure, Refusal, flag
from matrixops.runs.checkpoints import BLOCKS, ITERATIONS, Checkpoints
from matrixops.runs.identity import Identity, Record
from matrixops.runs.log import RunLog, find_log
from matrixops.storage.blocks import VERSION, check_version
from matrixops.storage.files import STAGING
from matrixops.storage.paths import files_at
from matrixops.store import FileStore

RECORD = "run.json"
LOCK = ".lock"
RESULT = "result"
RANKS = "ranks"  # SelectRank's fits
DATA = f"{BLOCKS}/data"
OUR_NAME = re.compile(r"[0-9a-f]{32}(\.\d+)?|free")  # of whatever is staged, and of a lock's holder on HDFS


class Workspace:
    """A folder in which one command at a time works. The driver calls these methods in this order."""

    def __init__(self, path: str) -> None:
        self.path, self.files, self.store = path, files_at(path), FileStore(path)

    def holds(self, identity: Identity) -> bool:
        """False if it holds no work. Refuses to take the place of other work."""
        raise NotImplementedError

    def admit(self, identity: Identity) -> None:
        """Refuse what cannot be begun here, before anything is written."""
        identity.require_inputs()

    def log(self, identity: Identity) -> RunLog | None:
        """Only a run keeps one."""
        return None

    def begin(self, identity: Identity, memory: int) -> int:
        """Record the work if it is new. Returns the budget to plan for."""
        raise NotImplementedError

    def forget(self, damage: DamagedBlock, identity: Identity) -> None:
        """Remove a damaged block, and what depends on it, so that the next try makes it again."""
        folder = posixpath.dirname(damage.path).removeprefix(f"{self.path}/")
        if folder.startswith(f"{BLOCKS}/"):
            self.store.remove("/".join(folder.split("/")[:2]))
        else:
            Checkpoints(self.store).forget(folder)

    def conclude(self, has_worked: bool) -> None:
        """After the goal is reached, by this command or by an earlier one."""
        raise NotImplementedError

    def abandon(self) -> None:
        """After a refusal, so that the corrected command can use the same place."""
        raise NotImplementedError

    @property
    def is_tidy(self) -> bool:
        """Whether its last writer got to the end of its clean-up."""
        return not self.store.has(STAGING)


class RunFolder(Workspace):
    def __init__(self, path: str, further: tuple[str, ...] = ()) -> None:
        """`further` names the folders that this kind of run makes, besides those of every run."""
        super().__init__(path)
        self._ours = (BLOCKS, ITERATIONS, RESULT, *further)
        self._is_new = False
        self._made: list[str] = []  # the paths that only this command's work has brought about

    def record(self) -> Record | None:
        path = self.store.path(RECORD)
        if not self.files.exists(path):
            return None
        with suppress(json.JSONDecodeError, UnicodeError, KeyError, TypeError):
            record = json.loads(bytes(self.files.read(path)))
            check_version(path, record["factorflow"])
            if record.keys() >= {"task", "settings", "sources", "memory"}:
                return record
        raise Refusal(f"{path} is damaged, or is not factorflow's. Choose another folder.")

    def holds(self, identity: Identity) -> bool:
        if (record := self.record()) is None:
            return False
        if differences := identity.differences(record):
            raise Refusal(
                f"{self.path} holds another run: {'; '.join(differences)}.\n"
                "Choose another --out, or delete that folder."
            )
        return True

    def admit(self, identity: Identity) -> None:
        super().admit(identity)
        if self.files.exists(self.path) and not self.files.status(self.path).is_folder:
            raise Refusal(f"--out {self.path} is a file. Name a folder.")
        for name, given in identity.inputs.items():
            if given.path == self.path and name != "init":
                raise Refusal(
                    f"--out and {flag(name)} are both {self.path}. Give the run a folder of its own."
                )
        names = self.files.names(self.path)
        taken = [
            name for name in names if name in self._ours or name in (LOCK, STAGING) and self._is_users(name)
        ]
        if taken and RECORD not in names:
            raise Refusal(
                f"{self.path} already has a {taken[0]} that is not factorflow's. Choose another --out."
            )
        self._made = [path for path in (self.store.path(LOCK), self.path) if not self.files.exists(path)]

    def _is_users(self, name: str) -> bool:
        """A command that died before it wrote its record leaves only an empty lock and what it had staged."""
        with suppress(FileNotFoundError):
            if not (found := self.files.status(self.store.path(name))).is_folder:
                return name == STAGING or found.size > 0
            return not (self.store.has(LOCK) and all(map(OUR_NAME.fullmatch, self.store.names(name))))
        return False

    def log(self, identity: Identity) -> RunLog:
        return RunLog(self.store, identity.task)

    def begin(self, identity: Identity, memory: int) -> int:
        if self.holds(identity) and (stored := self.record()):
            return stored["memory"]
        self._is_new = True
        identity.require_inputs()
        record = {"factorflow": VERSION, **identity.record(), "memory": memory}
        with self.store.staging() as staged:
            with self.files.create(f"{staged}/{RECORD}") as file:
                file.write(json.dumps(record, indent=2).encode())
            self.files.sync(f"{staged}/{RECORD}")
            self.files.rename(f"{staged}/{RECORD}", self.store.path(RECORD))
        return memory

    def forget(self, damage: DamagedBlock, identity: Identity) -> None:
        """Without the input that they came from, its other blocks and its ids are the only copy."""
        name = re.split("[/-]", damage.path.removeprefix(f"{self.path}/{BLOCKS}/"))[0]
        name = "data" if name == "ingested" else name
        if name in identity.inputs and (record := self.record()):
            given = identity.inputs[name].now()
            if given.fingerprint != record["sources"][name]["fingerprint"]:
                fate = "has changed" if given.fingerprint else "no longer exists"
                raise Failure(
                    f"{damage} It came from {flag(name)} {given.path}, which {fate}.\n"
                    "Put that input back, and the same command rebuilds the block."
                )
        super().forget(damage, identity)

    def conclude(self, has_worked: bool) -> None:
        checkpoints = Checkpoints(self.store)
        if not (steps := checkpoints.steps()):  # saving a checkpoint syncs the blocks too
            self.store.sync(BLOCKS)
        elif not (has_worked or self.is_tidy):  # the last command was killed between its output and its end
            checkpoints.secure(steps[-1])
            checkpoints.prune(steps[-1] + 1)

    def abandon(self) -> None:
        if not self._is_new or self.store.has(RESULT) or any(Checkpoints(self.store).steps()):
            return
        for name in (*self._ours, STAGING, find_log(self.store)[0], RECORD):
            self.files.remove(self.store.path(name))
        for path in self._made:
            if path != self.path or not self.files.names(path):
                self.files.remove(path)
