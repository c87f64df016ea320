"""Records as Hadoop Streaming's raw bytes: a length and a key, then a length and a value.

Hadoop partitions by a key's first field and sorts by all of them, so a reducer meets its keys in turn, and
each key's records in order of map index and emission. A record is a block, cut into pieces because the JVM
holds several copies of each value.
"""

import io
import itertools
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from matrixops import arrays
from matrixops.storage import blocks
from matrixops.storage.blocks import Block

PIECE_BYTES = 2**21
ROUTE_BYTES = 4
KEY = struct.Struct(f">{ROUTE_BYTES}sIIIQQ")
LENGTH = struct.Struct(">i")


class Key(NamedTuple):
    route: bytes
    key: int
    map_index: int
    number: int
    size: int  # of the whole record
    offset: int


def route(reducer: int, reducers: int) -> bytes:
    """Bytes that Hadoop sends to this reducer. Its hash reads them in base 31, after a leading 1."""
    number = (reducer - 31**ROUTE_BYTES) % reducers
    return bytes(number // 31**place % 31 for place in reversed(range(ROUTE_BYTES)))


def send(stream: BinaryIO, reducers: int, key: int, index: int, number: int, record: Block) -> None:
    whole = io.BytesIO()
    blocks.dump(record, whole.write)
    content = whole.getbuffer()
    for offset in range(0, len(content), PIECE_BYTES):
        piece = content[offset : offset + PIECE_BYTES]
        label = KEY.pack(route(key % reducers, reducers), key, index, number, len(content), offset)
        stream.write(LENGTH.pack(KEY.size) + label + LENGTH.pack(len(piece)))
        stream.write(piece)


def receive(stream: BinaryIO, keys: range) -> Iterator[tuple[int, Iterator[Block]]]:
    """Each of the keys with its records, if any. Records that are left unread are skipped."""
    groups = itertools.groupby(_records(stream), lambda keyed: keyed[0])
    arrived, group = next(groups, (None, iter(())))
    for key in keys:
        if key != arrived:
            yield key, iter(())
            continue
        yield key, (record for _, record in group)
        arrived, group = next(groups, (None, iter(())))
    if arrived is not None:
        raise RuntimeError(f"Key {arrived} reached the reducer of {keys}. Was the partitioner replaced?")


def _records(stream: BinaryIO) -> Iterator[tuple[int, Block]]:
    while stream.read(LENGTH.size):
        label = Key(*KEY.unpack(stream.read(KEY.size)))
        if label.offset == 0:
            content = arrays.empty((label.size,), np.uint8)
        stop = label.offset + LENGTH.unpack(stream.read(LENGTH.size))[0]
        content[label.offset : stop] = np.frombuffer(stream.read(stop - label.offset), np.uint8)
        if stop == label.size:
            yield label.key, blocks.load(arrays.frozen(content).data)
