"""The checkpoints of a run. Step N works below iterations/N, and ends by publishing a checkpoint there."""

import logging
from dataclasses import replace
from typing import Any

from matrixops.errors import DamagedBlock
from matrixops.runs.state import State
from matrixops.storage import blocks
from matrixops.storage.stores import Store, Stored, write_block
from matrixops.store import FileStore

log = logging.getLogger("factorflow")

BLOCKS = "blocks"  # a folder below it for each input, and one for what is computed from them once
ITERATIONS = "iterations"
KEPT = 2


def stage(step: int, root: str = ITERATIONS) -> str:
    return f"{root}/{step:06d}"


def checkpoint(step: int, root: str = ITERATIONS) -> str:
    return f"{stage(step, root)}/checkpoint"


def finishing(step: int) -> str:
    """Where a fit that ends at this step works on its result."""
    return f"{stage(step)}/finish"


class Checkpoints:
    def __init__(self, store: FileStore, root: str = ITERATIONS, kept: int = KEPT) -> None:
        """Steps that are no part of the run's own series have another `root`."""
        self.store, self.root, self.kept = store, root, kept
        # The folders of each checkpoint. Its state grows with the history, so it is read only once.
        self._needs: dict[int, set[str]] = {}
        self._unsynced = [BLOCKS]  # written before the first step, and needed by every checkpoint

    def _stages(self) -> list[int]:
        return sorted(int(name) for name in self.store.names(self.root) if name.isdecimal())

    def steps(self) -> list[int]:
        return [step for step in self._stages() if self.store.has(checkpoint(step, self.root))]

    def read(self, step: int) -> tuple[State, dict[str, Any]]:
        """The state, and what the jobs up to it cost."""
        saved = blocks.to_json(self.store.read(checkpoint(step, self.root), "state"))
        return State.from_json(saved["state"]), saved["costs"]

    def newest_whole(self) -> State | None:
        """After forgetting the checkpoints that need a folder which a repair has removed."""
        for folder in set().union(*map(self._folders, self._readable())):
            if not self.store.has(folder):
                self.forget(folder)
        return self.read(steps[-1])[0] if (steps := self.steps()) else None

    def verify(self, step: int) -> State:
        state = self.read(step)[0]
        for stored in state.values:
            for index in range(stored.blocks):
                self.store.read(stored.folder, stored.name, index)
        return state

    def save(self, state: State, source: Store, costs: dict[str, Any]) -> None:
        """Publish a checkpoint, with a copy of what `source` holds only in memory."""
        folder = checkpoint(state.step, self.root)
        if not self.store.has(folder):
            held = {
                name: at for name, at in (state.factors | state.carried).items() if source.holds(at.folder)
            }

            def moved(values: dict[str, Stored]) -> dict[str, Stored]:
                return {
                    name: Stored(folder, name, at.blocks) if name in held else at
                    for name, at in values.items()
                }

            saved = replace(state, factors=moved(state.factors), carried=moved(state.carried))
            with self.store.staging() as staged:
                source.write_out(held, staged)
                write_block(staged, "state", 0, blocks.from_json({"state": saved.to_json(), "costs": costs}))
                self.store.commit(staged, folder)
            self._needs[state.step] = {folder, *saved.folders}
        self.secure(state.step)

    def secure(self, step: int) -> None:
        """Make a checkpoint durable with all that it needs, and only then remove what came before it."""
        self.store.sync(*self._folders(step), *self._unsynced)
        self._unsynced = []
        self.prune(step)

    def _folders(self, step: int) -> set[str]:
        if step not in self._needs:
            self._needs[step] = {checkpoint(step, self.root), *self.read(step)[0].folders}
        return self._needs[step]

    def _readable(self) -> list[int]:
        """The steps of the checkpoints, after removing any whose list of folders is damaged."""
        steps = []
        for step in self.steps():
            try:
                self._folders(step)
                steps.append(step)
            except DamagedBlock as error:
                log.warning("%s Dropping that checkpoint.", error)
                self.store.remove(checkpoint(step, self.root))
        return steps

    def prune(self, reached: int) -> None:
        """Remove what the newest checkpoints do not need, from the stages up to `reached`."""
        steps = self._readable()
        for step in steps[: -self.kept]:  # first, so that no checkpoint outlives its blocks
            self.store.remove(checkpoint(step, self.root))
        self._needs = {step: self._needs[step] for step in steps[-self.kept :]}
        used = {finishing(reached)}.union(*self._needs.values())
        for step in self._stages():
            if step > reached:
                continue
            folders = {
                f"{stage(step, self.root)}/{name}" for name in self.store.names(stage(step, self.root))
            }
            kept = {folder for folder in folders if any(f"{path}/".startswith(f"{folder}/") for path in used)}
            for unused in folders - kept if kept else [stage(step, self.root)]:
                self.store.remove(unused)

    def forget(self, folder: str) -> None:
        """Remove a damaged folder, and each checkpoint that needs it."""
        self.store.remove(folder)
        for step in self._readable():
            if folder in self._folders(step):
                self.store.remove(checkpoint(step, self.root))
