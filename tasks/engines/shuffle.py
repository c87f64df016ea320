"""The records of some maps, kept in one process until their reducers ask for them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from matrixops.storage import blocks
from matrixops.storage.blocks import Block
from matrixops.storage.scratch import ScratchStore
from matrixops.storage.stores import Store


class Share(NamedTuple):
    """A record, and the consecutive maps that it stands for."""

    first: int
    maps: int
    record: Block


class Shuffle(ScratchStore):
    def __init__(self, budget: int, parent: Store) -> None:
        super().__init__(budget, parent)
        self._sent: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
        self.sizes: list[int] = []

    def send(self, key: int, share: Share, number: int = 0) -> None:
        """`number` orders the records of one map."""
        self.put(f"{key} {share.maps}", str(share.first), number, share.record)
        self._sent[key].append((share.first, number, share.maps))
        self.sizes.append(blocks.size(share.record))

    def shares(self, key: int) -> Iterator[Share]:
        """In order, and only once."""
        for first, number, maps in sorted(self._sent.pop(key, ())):
            yield Share(first, maps, self.read(f"{key} {maps}", str(first), number))
            self.discard(f"{key} {maps}", str(first), number)


def combined(shares: Iterable[Share], combine: Callable[[Block, Block], Block]) -> list[Share]:
    """Adds maps 0 and 1, 2 and 3, then those pairs, and so on, as far as the given shares allow.

    The tree is the same however the maps are spread over workers, and so are the bits of the sums.
    """
    stack: list[Share] = []
    for share in shares:
        while stack and stack[-1].maps == share.maps and stack[-1].first % (2 * share.maps) == 0:
            left = stack.pop()
            share = Share(left.first, 2 * share.maps, combine(left.record, share.record))
        stack.append(share)
    return stack
