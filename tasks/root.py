"""A task that owns the run folder named by --out."""

from matrixops.errors import Failure
from matrixops.runs.checkpoints import BLOCKS, Checkpoints
from matrixops.runs.folder import RunFolder
from matrixops.runs.identity import Identity
from matrixops.storage.paths import check_location, location
from matrixops.store import FileStore
from tasks.base import CommandTask, displayed
from tasks.jobs import TaskSession


class RootTask(CommandTask):
    is_base = True

    def identity(self) -> Identity:
        """Checks the options, too. It runs before anything is written."""
        raise NotImplementedError

    def is_done(self, store: FileStore) -> bool:
        raise NotImplementedError

    def work(self, runner: TaskSession, cut_for: int) -> None:
        """Continue the run. `cut_for` is the memory budget that it began with, which fixes its blocks."""
        raise NotImplementedError

    def complete(self) -> bool:
        try:
            folder = RunFolder(check_location("out", self.out))
            if folder.record() is None or (self.is_command and not folder.is_tidy):
                return False
            return folder.holds(self.identity()) and self.is_done(folder.store)
        except (Failure, OSError):
            return False  # run() meets the same trouble, and tells it better than Luigi would here

    @displayed
    def run(self) -> None:
        identity = self.identity()
        folder = RunFolder(check_location("out", self.out))
        runner = self.runner(folder.store)
        with folder.claim(identity, runner.memory) as cut_for:
            folder.repairing(lambda: self._continue(folder, runner, cut_for), self.identity)

    def _continue(self, folder: RunFolder, runner: TaskSession, cut_for: int) -> None:
        checkpoints, is_done = Checkpoints(folder.store), self.is_done(folder.store)
        if is_done and folder.is_tidy:
            return
        if is_done and (steps := checkpoints.steps()):  # it was killed between its output and its end
            checkpoints.secure(steps[-1])
            return checkpoints.prune(steps[-1] + 1)
        self.work(runner, cut_for)
        if not checkpoints.steps():  # a checkpoint has seen to this
            folder.store.sync(BLOCKS)

    def data_path(self, given: str | None) -> str:
        """--data, or else the output of the one task that a subclass requires."""
        path = given or getattr(self.input(), "path", None)
        return check_location("data", location(path) if path else None)
