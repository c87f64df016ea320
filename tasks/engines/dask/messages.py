"""What the driver and the workers send each other."""

from dataclasses import dataclass, field

from matrixops.storage.blocks import Block
from tasks.engines.shuffle import Share

SMALL = 2**12  # bytes of a block that travels with the messages, which saves asking for it

Address = tuple[str, int]  # a block's name and index
Peer = tuple[str, str]  # a worker's address, and its actor's key


@dataclass
class Order:
    """A job, as every worker gets it."""

    job: str  # JSON
    store: str  # an id, under which each worker keeps its blocks of that store
    root: str
    staged: str | None  # where the output is written, unless it stays on the workers
    peers: list[Peer]
    owners: dict[str, dict[Address, Peer | Block]]  # for the folders that the job reads and the workers hold
    user_code: bytes | None


@dataclass
class Receipt:
    written: dict[Address, Block | None] = field(default_factory=dict)  # the block itself if it is small
    fetched: int = 0  # bytes from other workers


@dataclass
class Raised:
    """A job's error is returned, so that any error which Dask raises is one of transport."""

    error: Exception | None  # None for a bug, whose class may be one that only the worker knows
    traceback: str


@dataclass
class Batch:
    shares: list[Share]
    has_more: bool
