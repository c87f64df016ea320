"""The workers that take part in a command, and calls to their actors."""

import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar

from distributed import Actor, Client

from matrixops.errors import Failure, WorkLost
from tasks.engines.dask.host import Host, code_digest
from tasks.engines.dask.messages import Peer, Raised

log = logging.getLogger("factorflow")
T = TypeVar("T")

POLL_SECONDS = 0.5  # between questions to the scheduler about who is there


class Roster:
    def __init__(self, client: Client, root: str, memory: int) -> None:
        self.client, self.greeting = client, (code_digest(), root, memory)
        self.actors: dict[Peer, Actor] = {}
        self._checked = 0.0

    def present(self) -> set[str]:
        return set(self.client.nthreads())

    def refresh(self) -> list[Peer]:
        """Takes in workers that have come, and raises WorkLost for any that has gone."""
        if not self.actors or time.monotonic() > self._checked + POLL_SECONDS:
            present = self.present()
            self._require(present, *self.actors)
            new = sorted(present - {address for address, _ in self.actors})
            hosts = [self.client.submit(Host, *self.greeting, actor=True, workers=[each]) for each in new]
            for address, future in zip(new, hosts, strict=True):
                self._await(future, peer := (address, future.key))
                with self.client.as_current():  # and not a client of the user's own
                    self.actors[peer] = Actor(Host, *peer)
            self._checked = time.monotonic()
        return list(self.actors)

    def call(self, method: str, arguments: Mapping[Peer, tuple[Any, ...]], store: str) -> list[Any]:
        """On those workers at once. After an error, the store is freed and all calls have ended."""
        calls = {peer: self._start(peer, "attempt", method, *each) for peer, each in arguments.items()}
        results, errors = [], []
        for peer, call in calls.items():
            try:
                results.append(self.result(call, peer))
            except Exception as error:
                errors.append(error)
                self.free(store)
        if errors:
            raise errors[0]
        return results

    def block(self, peer: Peer, *address: Any) -> Any:
        return self.result(self._start(peer, "block", *address), peer)

    def free(self, store: str) -> None:
        self._tell("close", store)

    def close(self) -> None:
        self._tell("leave")

    def _tell(self, method: str, *arguments: Any) -> None:
        """Every worker that is still there."""
        calls = {}
        for peer in list(self.actors):
            with suppress(WorkLost):
                calls[peer] = self._start(peer, method, *arguments)
        for peer, call in calls.items():
            with suppress(WorkLost):
                self.result(call, peer)

    def result(self, call: Any, peer: Peer) -> Any:
        try:
            found = self._await(call, peer, *self.actors)
        except (OSError, KeyError) as error:  # a worker that was restarted has no such actor
            self.actors.pop(peer, None)
            raise WorkLost(f"The worker at {peer[0]} does not answer ({error}).") from None
        if not isinstance(found, Raised):
            return found
        if found.error:
            raise found.error
        raise Failure(f"The worker at {peer[0]} failed:\n{found.traceback.rstrip()}")

    def _start(self, peer: Peer, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self.actors[peer], method)(*arguments)
        except (KeyError, RuntimeError):  # Dask's way to say that it knows of the loss
            self.actors.pop(peer, None)
            raise WorkLost(f"The worker at {peer[0]} is gone.") from None

    def _await(self, call: Any, *needed: Peer) -> Any:
        """A call to a machine that has died may never end, but the scheduler notices."""
        while True:
            with suppress(TimeoutError):
                return call.result(POLL_SECONDS)
            self._require(self.present(), *needed)

    def _require(self, present: set[str], *peers: Peer) -> None:
        if gone := [peer for peer in peers if peer[0] not in present]:
            self.actors = {peer: actor for peer, actor in self.actors.items() if peer not in gone}
            raise WorkLost(f"The worker at {gone[0][0]} is gone.")
