"""The blocks that one process holds of a store that is spread over the workers."""

import asyncio
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, ExitStack
from tempfile import TemporaryDirectory
from typing import Any

from distributed.protocol import to_serialize

from matrixops import arrays
from matrixops.budget import Budget
from matrixops.errors import WorkLost
from matrixops.storage import blocks
from matrixops.storage.blocks import Block
from matrixops.storage.scratch import Mapped, ScratchStore
from matrixops.storage.stores import write_block
from matrixops.store import FileStore
from tasks.engines.dask.messages import SMALL, Order, Peer, Receipt


class Copies(ScratchStore):
    """Some blocks of many folders: those made here, and a copy of each that had to be fetched."""

    def fetch(self, folder: str, name: str, index: int) -> Block:
        raise NotImplementedError

    def read(self, folder: str, name: str, index: int = 0) -> Block:
        if not self.contains(folder, name, index):
            self.put(folder, name, index, self.fetch(folder, name, index))
        return self._read_held(folder, name, index)

    def take(self, folder: str, name: str, index: int = 0) -> Block:
        if self.contains(folder, name, index):
            return self._take_held(folder, name, index)
        return aligned(self.fetch(folder, name, index))

    def _cached(self, block: Mapped) -> Mapped:
        """None is kept: YARN and Dask count a process's mapped pages against its limit."""
        return block


def aligned(block: Block) -> Block:
    return {key: arrays.copy(array) for key, array in block.items()}


class WorkerStore(Copies):
    def __init__(self, worker: Any, budget: Budget, order: Order) -> None:
        super().__init__(budget.held_input + budget.resident)
        self.worker, self.order, self.receipt = worker, order, Receipt()
        self.running = ExitStack()  # closes the shuffle of the last job
        self.asked: set[Future[Any]] = set()
        self.is_closed = False

    def read(self, folder: str, name: str, index: int = 0) -> Block:
        return self.fetch(folder, name, index) if self.order.staged else super().read(folder, name, index)

    def fetch(self, folder: str, name: str, index: int) -> Block:
        if folder not in self.order.owners:
            return FileStore(self.order.root).read(folder, name, index)
        if isinstance(owner := self.order.owners[folder][name, index], dict):
            return owner
        block = aligned(self.ask(owner, "block", self.order.store, folder, name, index))
        self.receipt.fetched += blocks.size(block)
        return block

    def write(self, folder: str, name: str, index: int, block: Block) -> None:
        if self.order.staged:
            return write_block(self.order.staged, name, index, block)
        self.receipt.written[name, index] = aligned(block) if blocks.size(block) <= SMALL else None
        self.put(folder, name, index, block)

    def ask(self, peer: Peer, method: str, *arguments: Any) -> Any:
        """Over the worker's own connections. An actor's handle would open a client on every worker."""

        async def call() -> Any:
            rpc, sent = self.worker.rpc(peer[0]), list(map(to_serialize, arguments))
            return await rpc.actor_execute(actor=peer[1], function=method, args=sent)

        self.asked.add(asked := asyncio.run_coroutine_threadsafe(call(), self.worker.loop.asyncio_loop))
        try:
            if self.is_closed:
                asked.cancel()
            reply = asked.result()
        except (OSError, CancelledError):
            raise WorkLost(f"The worker at {peer[0]} does not answer.") from None
        finally:
            self.asked.discard(asked)
        if reply["status"] != "OK":
            raise reply["exception"]
        return reply["result"]

    def spill_folder(self) -> AbstractContextManager[str]:
        return TemporaryDirectory(dir=self.worker.local_directory)

    def close(self) -> None:
        self.is_closed = True
        for asked in self.asked.copy():
            asked.cancel()
        self.running.close()
        self.__exit__()
