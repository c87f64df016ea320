import os
import struct

import numpy as np
import pytest
import xxhash

from matrixops.errors import DamagedBlock, Refusal
from matrixops.matrix import Layout
from matrixops.storage.scratch import ScratchStore
from matrixops.store import FileStore

BLOCK = {
    "values": np.arange(12.0).reshape(4, 3),
    "none": np.empty((0, 2), np.int32),
    "odd": np.ones(3, np.uint8),
}


@pytest.fixture
def published(tmp_path):
    with FileStore(str(tmp_path)).publish("a/b") as write:
        write("F", 0, BLOCK)
    return tmp_path / "a/b/F-00000.block"


def test_a_block_comes_back_aligned_and_equal(tmp_path, published):
    block = FileStore(str(tmp_path)).read("a/b", "F")
    for name, array in BLOCK.items():
        np.testing.assert_array_equal(block[name], array, strict=True)
    assert block["odd"].ctypes.data % 64 == 0


def test_every_flipped_byte_and_every_truncation_is_noticed(tmp_path, published):
    good = published.read_bytes()
    flipped = [good[:i] + bytes([good[i] ^ 1]) + good[i + 1 :] for i in range(len(good))]
    for content in flipped + [good[:length] for length in range(len(good))]:
        published.write_bytes(content)
        with pytest.raises(DamagedBlock, match=r"F-00000\.block"):
            FileStore(str(tmp_path)).read("a/b", "F")


def test_a_newer_version_is_refused_by_name(tmp_path, published):
    content = bytearray(published.read_bytes()[:-8])
    struct.pack_into("<I", content, 8, 99)
    published.write_bytes(content + xxhash.xxh3_64_digest(content))
    with pytest.raises(Refusal, match="version 99"):
        FileStore(str(tmp_path)).read("a/b", "F")


def test_a_failed_writer_leaves_nothing(tmp_path):
    store = FileStore(str(tmp_path))
    with pytest.raises(RuntimeError), store.publish("a") as write:
        write("F", 0, BLOCK)
        raise RuntimeError
    assert not store.has("a")
    assert not list(tmp_path.rglob("*.block"))


def test_the_first_of_two_writers_wins(tmp_path, published):
    store = FileStore(str(tmp_path))
    with store.publish("a/b") as write:
        write("G", 0, BLOCK)
    assert os.listdir(published.parent) == [published.name]


@pytest.mark.parametrize("budget", [0, 2**20])
def test_scratch_changes_a_block_in_place_and_cleans_up(tmp_path, budget):
    with ScratchStore(budget, FileStore(str(tmp_path))) as scratch:
        with scratch.publish("old") as write:
            write("F", 0, {"values": np.zeros(4)})
        block = scratch.take("old", "F")
        block["values"] += 1
        with scratch.publish("new") as write:
            write("F", 0, block)
        scratch.keep_only({"new"})
        assert scratch.read("new", "F")["values"].tolist() == [1, 1, 1, 1]
        assert sum(path.is_file() for path in tmp_path.rglob("*")) == (budget == 0)
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


def test_cuts_hold_past_two_to_the_31():
    indptr = np.arange(2**20 + 1, dtype=np.int64) * 5000
    layout = Layout(2**30, 8, "float64")
    rows, columns = layout.cuts((2**20, 2**31 - 1), indptr)
    assert (rows[-1], columns[-1]) == (2**20, 2**31 - 1)
    assert np.diff(indptr[list(rows)]).max() <= layout.block_entries + 5000
    assert np.diff(columns).max() <= layout.block_rows
