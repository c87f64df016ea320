"""The actor in each Dask worker. It keeps blocks from one job to the next, and runs its share of each.

Dask runs an actor's plain methods on a thread of their own, and its coroutines on the worker's event loop. So
peers can fetch blocks and records while a job is running.
"""

import asyncio
import io
import json
import sys
import tarfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import xxhash
from distributed import get_worker

from matrixops.errors import Refusal, explain
from matrixops.job import Context, Job, resolve
from matrixops.storage import blocks
from matrixops.storage.blocks import Block
from matrixops.storage.paths import files_at
from matrixops.storage.stores import write_block
from tasks.engines.code import our_code
from tasks.engines.dask.copies import WorkerStore, aligned
from tasks.engines.dask.messages import Batch, Order, Raised, Receipt
from tasks.engines.local import LocalEngine
from tasks.engines.shuffle import Share, Shuffle, combined

BATCH = 2**22  # bytes of records in one message
WATCH_SECONDS = 1


def share_of(count: int, place: int, workers: int) -> range:
    """Jobs over the same blocks give each worker the same indices, so those blocks stay where they are."""
    return range(-(-count * place // workers), -(-count * (place + 1) // workers))


def code_digest() -> str:
    return xxhash.xxh3_64_hexdigest(our_code())


class Host:
    """Dask deletes it when the driver's client goes, however that ends. Its blocks and files go with it."""

    def __init__(self, digest: str, root: str, memory: int) -> None:
        self.worker = get_worker()
        if digest != code_digest():
            raise Refusal(
                f"The worker at {self.worker.address} has another factorflow. Install this one there."
            )
        try:
            files_at(root).status(root)
        except FileNotFoundError:
            raise Refusal(
                f"The worker at {self.worker.address} cannot see {root}. Put --out on HDFS or a shared disk."
            ) from None
        self.engine = LocalEngine(self.worker.state.nthreads, memory)
        self.stores: dict[str, WorkerStore] = {}
        self.imported: dict[bytes, str] = {}
        self.closing = ExitStack()
        self.worker.loop.add_callback(self._outlast, self.worker.get_current_task())

    async def _outlast(self, key: str) -> None:
        """Clears up after a killed driver. A finalizer might not, since a traceback can keep us alive."""
        while key in self.worker.state.tasks:
            await asyncio.sleep(WATCH_SECONDS)
        self._clear()  # which ends any wait for a peer
        self.worker.executors["actor"].submit(self._clear)  # and again, once a running call has ended

    def _clear(self) -> None:
        for store in list(self.stores.values()):
            store.close()
        self.closing.close()

    def attempt(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self, method)(*arguments)
        except Exception as error:
            return Raised(error if explain(error) else None, traceback.format_exc())

    def map(self, order: Order, place: int, removed: list[str]) -> Receipt:
        store, job = self._store(order, removed), Job(**json.loads(order.job))
        store.running.close()
        self._import(order.user_code)
        self.shuffle: Shuffle = store.running.enter_context(self.engine.shuffle_for(job, store))
        self.context = Context(job, store, partial(store.write, job.folder))
        self.sending: dict[int, Iterator[Share]] = {}
        self.engine.map(self.context, share_of(job.maps, place, len(order.peers)), self.shuffle)
        for key in range(job.keys if job.combiner else 0):
            for share in combined(self.shuffle.shares(key), resolve(job.combiner)):
                self.shuffle.send(key, share)
        return self._receipt(store)

    def reduce(self, name: str, place: int) -> Receipt:
        store, job = self.stores[name], self.context.job
        peers = store.order.peers

        def sent(key: int) -> Iterator[Share]:
            for other, peer in enumerate(peers):
                if other == place:
                    yield from self.shuffle.shares(key)
                    continue
                has_more = bool(share_of(job.maps, other, len(peers)))
                while has_more:
                    batch = store.ask(peer, "records", key)
                    store.receipt.fetched += sum(blocks.size(share.record) for share in batch.shares)
                    yield from batch.shares
                    has_more = batch.has_more

        shares: Callable[[int], Any] = (
            (lambda key: combined(sent(key), resolve(job.combiner))) if job.combiner else sent
        )
        self.engine.reduce(self.context, share_of(job.keys, place, len(peers)), shares)
        return self._receipt(store)

    def put(self, order: Order, removed: list[str], folder: str, name: str, index: int, block: Block) -> None:
        self._store(order, removed).put(folder, name, index, aligned(block))

    def write_out(self, name: str, path: str, wanted: list[tuple[str, tuple[str, str, int]]]) -> None:
        for new_name, address in wanted:
            write_block(path, new_name, address[2], self.stores[name].read(*address))
        files_at(path).sync(path)

    async def block(self, name: str, folder: str, block_name: str, index: int) -> Block:
        return self.stores[name].read(folder, block_name, index)

    async def records(self, key: int) -> Batch:
        batch, size = Batch([], False), 0
        for share in self.sending.setdefault(key, self.shuffle.shares(key)):
            batch.shares.append(share)
            if (size := size + blocks.size(share.record)) > BATCH:
                return Batch(batch.shares, True)
        return batch

    async def close(self, name: str) -> None:
        """Frees a store, and ends any wait of its job for a peer that may be gone."""
        if store := self.stores.pop(name, None):
            store.close()

    async def leave(self) -> None:
        """At once, where Dask would get to it later: the next command may bring other code."""
        self.closing.close()

    def _store(self, order: Order, removed: list[str]) -> WorkerStore:
        store = self.stores.setdefault(order.store, WorkerStore(self.worker, self.engine.budget, order))
        store.order = order
        for folder in removed:
            store.remove(folder)
        return store

    def _receipt(self, store: WorkerStore) -> Receipt:
        if store.order.staged:
            files_at(store.order.staged).sync(store.order.staged)
        receipt, store.receipt = store.receipt, Receipt()
        return receipt

    def _import(self, archive: bytes | None) -> None:
        if archive and archive not in self.imported:
            folder = self.closing.enter_context(TemporaryDirectory(dir=self.worker.local_directory))
            with tarfile.open(fileobj=io.BytesIO(archive)) as packed:
                packed.extractall(folder, filter="data")
            sys.path.insert(0, folder)
            self.imported[archive] = folder
            self.closing.callback(_forget_modules, folder)


def _forget_modules(folder: str) -> None:
    """The worker may be the user's, and the next fit may bring other code under the same names."""
    sys.path.remove(folder)
    for name, module in sys.modules.copy().items():
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(folder):
            del sys.modules[name]
    resolve.cache_clear()
