"""The block format: named arrays in one versioned, checksummed, mappable file.

    8 bytes   FFBLOCK\\n
    4 bytes   format version
    4 bytes   length of the header
    header    JSON: [name, dtype, shape] for each array
    arrays    C order, each starting on a multiple of 64 bytes
    8 bytes   XXH3-64 of everything before it, big-endian

Integers are little-endian.
"""

import json
import math
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import xxhash

from matrixops.arrays import CACHE_LINE
from matrixops.errors import DamagedBlock, Refusal

Block = dict[str, np.ndarray]

VERSION = 1
MAGIC = b"FFBLOCK\n"
PREFIX = struct.Struct("<8sII")
CHECKSUM_BYTES = 8


def dump(block: Block, write: Callable[[Any], object]) -> None:
    checksum = xxhash.xxh3_64()
    for piece in _pieces(block):
        checksum.update(piece)
        write(piece)
    write(checksum.digest())


def _pieces(block: Block) -> Iterator[Any]:
    header = json.dumps([[name, array.dtype.str, array.shape] for name, array in block.items()]).encode()
    yield PREFIX.pack(MAGIC, VERSION, len(header)) + header
    offset = PREFIX.size + len(header)
    for array in block.values():
        yield bytes(-offset % CACHE_LINE)
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        offset += -offset % CACHE_LINE + array.nbytes


def verify(buffer: Any, path: str) -> None:
    view = memoryview(buffer)
    if view[:8] != MAGIC or xxhash.xxh3_64_digest(view[:-CHECKSUM_BYTES]) != view[-CHECKSUM_BYTES:]:
        raise DamagedBlock(path)
    check_version(path, PREFIX.unpack_from(view)[1])


def check_version(path: str, version: int) -> None:
    if version > VERSION:
        raise Refusal(
            f"{path} has format version {version}, and this factorflow reads up to {VERSION}. "
            "Upgrade factorflow."
        )


def load(buffer: Any) -> Block:
    """The arrays of a block, as views of `buffer`."""
    offset = PREFIX.size + PREFIX.unpack_from(buffer)[2]
    block = {}
    for name, dtype, shape in json.loads(bytes(buffer[PREFIX.size : offset])):
        offset += -offset % CACHE_LINE
        block[name] = np.frombuffer(buffer, dtype, math.prod(shape), offset).reshape(shape)
        offset += block[name].nbytes
    return block


def size(block: Block) -> int:
    return sum(array.nbytes for array in block.values())


def from_json(value: Any) -> Block:
    """Plain data as a block, which gives it a version and a checksum."""
    return {"json": np.frombuffer(json.dumps(value).encode(), np.uint8)}


def to_json(block: Block) -> Any:
    return json.loads(block["json"].tobytes())
