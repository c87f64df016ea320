"""A store whose blocks are in the workers, and the jobs that run on it."""

import threading
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Protocol

from matrixops.budget import Budget
from matrixops.job import Job
from matrixops.storage import blocks
from matrixops.storage.blocks import Block
from matrixops.storage.stores import Stored, Write, write_block
from matrixops.store import FileStore
from tasks.engines.code import as_shipped, user_code
from tasks.engines.dask.copies import Copies, aligned
from tasks.engines.dask.host import share_of
from tasks.engines.dask.messages import SMALL, Address, Order, Peer
from tasks.engines.dask.roster import Roster


class Workers(Protocol):
    """The engine, as far as a store needs it."""

    roster: Roster | None

    @property
    def memory(self) -> int: ...

    def workers(self, job: Job | None, store: FileStore) -> Roster: ...


class ClusterStore(Copies):
    """The driver's view of the blocks that the workers hold. Reads of other folders go to the run's files."""

    def __init__(self, engine: Workers, files: FileStore) -> None:
        super().__init__(Budget(engine.memory).resident, files)
        self.engine, self.files, self.name = engine, files, uuid.uuid4().hex
        self.owners: dict[str, dict[Address, Peer | Block]] = {}  # a small block of the driver's has no owner
        self.removed: dict[Peer, list[str]] = {}  # folders that each worker has yet to hear are gone
        self._user_code: dict[tuple[str, str], bytes | None] = {}
        self._publishing = threading.Lock()

    def __exit__(self, *_: object) -> None:
        if self.engine.roster:
            self.engine.roster.free(self.name)
        super().__exit__()

    def run(self, job: Job, staged: str | None = None) -> int:
        roster = self.engine.workers(job, self.files)
        peers = list(roster.actors)
        order = self._order(job, staged, peers)

        def busy(indices: int) -> dict[Peer, int]:
            return {peer: n for n, peer in enumerate(peers) if share_of(indices, n, len(peers))}

        reducers = busy(job.keys if job.reducer else 0)
        calls = {peer: (order, n, self._news(peer)) for peer, n in (busy(job.maps) | reducers).items()}
        receipts = list(zip(calls, roster.call("map", calls, self.name), strict=True))
        reducing = {peer: (self.name, n) for peer, n in reducers.items()}
        receipts += zip(reducing, roster.call("reduce", reducing, self.name), strict=True)

        self.owners[job.folder] = {address: peer for peer, each in receipts for address in each.written}
        for _, receipt in receipts:
            for (name, index), block in receipt.written.items():
                if block is not None:
                    self.put(job.folder, name, index, block)
        return sum(receipt.fetched for _, receipt in receipts)

    def _order(self, job: Job | None, staged: str | None, peers: list[Peer]) -> Order:
        if not job:
            return Order("", self.name, self.files.root, None, peers, {}, None)
        owners = {folder: self.owners[folder] for folder in job.inputs.values() if folder in self.owners}
        if (key := (job.kind, job.label)) not in self._user_code:  # the same job comes in every iteration
            self._user_code[key] = user_code(job)
        code = self._user_code[key]
        return Order(as_shipped(job), self.name, self.files.root, staged, peers, owners, code)

    def _news(self, peer: Peer) -> list[str]:
        news, self.removed[peer] = self.removed.get(peer, []), []
        return news

    def holds(self, folder: str) -> bool:
        return folder in self.owners

    def read(self, folder: str, name: str, index: int = 0) -> Block:
        return (
            super().read(folder, name, index) if self.holds(folder) else self.files.read(folder, name, index)
        )

    def fetch(self, folder: str, name: str, index: int) -> Block:
        if not self.holds(folder):
            return self.files.read(folder, name, index)
        if isinstance(owner := self.owners[folder][name, index], dict):
            return owner
        assert self.engine.roster
        return aligned(self.engine.roster.block(owner, self.name, folder, name, index))

    @contextmanager
    def publish(self, folder: str) -> Iterator[Write]:
        owners: dict[Address, Peer | Block] = {}

        def write(name: str, index: int, block: Block) -> None:
            if blocks.size(block) <= SMALL:
                owners[name, index] = dict(block)
                return
            with self._publishing:
                roster = self.engine.workers(None, self.files)
                peers = list(roster.actors)
                owners[name, index] = peer = peers[index % len(peers)]
                given = self._order(None, None, peers), self._news(peer), folder, name, index, block
                roster.call("put", {peer: given}, self.name)

        yield write
        self.owners[folder] = owners

    def write_out(self, values: Mapping[str, Stored], path: str) -> None:
        """Each worker writes its own blocks, and the driver those that are small."""
        wanted: dict[Peer, list[tuple[str, tuple[str, str, int]]]] = defaultdict(list)
        for name, stored in values.items():
            for index in range(stored.blocks):
                owner, address = self.owners[stored.folder][stored.name, index], (*stored.address, index)
                if isinstance(owner, dict) or self.contains(*address):
                    write_block(path, name, index, self.read(*address))
                else:
                    wanted[owner].append((name, address))
        if wanted and (roster := self.engine.roster):
            roster.call(
                "write_out", {peer: (self.name, path, own) for peer, own in wanted.items()}, self.name
            )

    def remove(self, folder: str) -> None:
        super().remove(folder)
        self.owners = {
            name: held for name, held in self.owners.items() if not f"{name}/".startswith(f"{folder}/")
        }
        for news in self.removed.values():
            news.append(folder)

    def keep_only(self, folders: set[str]) -> None:
        for folder in self.owners.keys() - folders:
            self.remove(folder)
