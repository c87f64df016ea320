"""The one way in which work reaches a folder: claim it, check it, repair it, and do what is missing."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from matrixops.errors import DamagedBlock, Failure, Refusal, WorkLost
from matrixops.runs.checkpoints import Checkpoints
from matrixops.runs.folder import LOCK, Workspace
from matrixops.runs.identity import Identity
from matrixops.runs.log import RunLog
from matrixops.storage.files import STAGING
from matrixops.store import FileStore
from tasks.engines.session import Session

log = logging.getLogger("factorflow")

MOST_LOSSES = 10


class Goal(Protocol):
    """What a command or an estimator is to bring about."""

    def workspace(self) -> Workspace: ...

    def identity(self) -> Identity:
        """Checks the options, too. It runs before anything is written."""

    def is_done(self, store: FileStore) -> bool: ...

    def work(self, session: Session, identity: Identity, memory: int) -> None:
        """Do what is missing, with plans made for `memory`, the budget that the work began with."""


def drive(
    goal: Goal,
    open_session: Callable[[FileStore], AbstractContextManager[Session]],
    show: Callable[[str], None] = lambda message: None,
) -> None:
    identity, place, waits = goal.identity(), goal.workspace(), []

    def on_wait() -> None:
        waits.append(place)
        log.info(message := f"Waiting for the other run in {place.path}")
        show(message)

    if not place.holds(identity):
        place.admit(identity)
    opening = open_session(place.store)  # which checks the engine's settings, and starts nothing
    place.files.mkdir(place.path)
    with place.files.lock(place.store.path(LOCK), on_wait):
        identity = goal.identity() if waits else identity  # the inputs may have changed meanwhile
        for name in place.store.names(STAGING):  # the folder stays, as a sign that work has not ended
            place.files.remove(place.store.path(f"{STAGING}/{name}"))
        try:
            with place.log(identity) or nullcontext() as kept, opening as session:
                memory = place.begin(identity, session.memory)
                has_worked = _reach(goal, place, session, identity, memory, kept)
        except Refusal:
            place.abandon()
            raise
        place.conclude(has_worked)
        place.files.remove(place.store.path(STAGING))


def _reach(
    goal: Goal, place: Workspace, session: Session, identity: Identity, memory: int, kept: RunLog | None
) -> bool:
    """Whether there was work to do. Each damaged block gets one chance to be made again."""
    seen: set[str] = set()
    losses: Counter[int] = Counter()  # by the newest checkpoint, since only those without progress count
    while True:
        try:
            if goal.is_done(place.store):
                return False
            if kept:
                kept.start()
            goal.work(session, identity, memory)
            return True
        except DamagedBlock as damage:
            if damage.path in seen or not damage.path.startswith(f"{place.path}/"):
                raise
            seen.add(damage.path)
            place.forget(damage, identity)
            log.warning("%s Recomputing it.", damage)
        except WorkLost as loss:
            losses[step := max(Checkpoints(place.store).steps(), default=-1)] += 1
            if losses[step] >= MOST_LOSSES:
                raise Failure(
                    f"{loss} That makes {MOST_LOSSES} losses with no progress between them."
                ) from None
            log.warning("%s Going on from what was saved.", loss)
