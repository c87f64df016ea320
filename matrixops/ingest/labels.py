"""Merges the labels that each chunk has found into one sorted list of ids."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from matrixops.ingest.legends import INTEGER, id_bytes, respelt

Coded = Callable[[int, np.ndarray], None]  # hears a chunk's number, and a code for each of its labels

SAMPLED = 64  # one id in so many is counted for an estimate
NOTHING = r"^(NA|N/A|#N/A|<NA>|na|n/a|NaN|nan|null|NULL|None)$"


def absent_ids(labels: Any) -> np.ndarray:
    """Which Arrow strings stand for no id. NA does so only among integers: it is Namibia too."""
    import pyarrow as pa
    import pyarrow.compute as pc

    def are(pattern: str) -> np.ndarray:
        return np.from_dlpack(pc.match_substring_regex(labels, pattern).cast(pa.uint8())) > 0

    if not (marked := are(rf"^(\\N)?$|{NOTHING}")).any():
        return marked
    is_among_integers = not marked.all() and (marked | are(r"^-?\d+(\.0+)?$")).all()
    return marked if is_among_integers else are(r"^(\\N)?$")


def estimated_bytes(chunks: Iterable[Any], is_text: bool) -> int:
    """Of the distinct ones among Arrow strings that are too many to merge."""
    labels = (label.encode() for chunk in chunks for label in chunk.to_pylist())
    sample = {label for label in labels if xxhash.xxh3_64_intdigest(label) % SAMPLED == 0}
    return SAMPLED * id_bytes(len(sample), sum(map(len, sample)) if is_text else None)


@dataclass
class Room:
    """Keeps count of what the ids of all modes take."""

    limit: int
    check: Callable[[int], None]
    taken: int = 0

    def batches(self, chunks: Iterable[Any], known: Callable[[], Any]) -> Iterator[dict[int, Any]]:
        """Each round goes over the known ids again, so a batch must outweigh them to keep the time linear."""
        batch, count, size = {}, 0, 0
        for number, labels in enumerate(chunks):
            batch[number], count, size = labels, count + len(labels), size + _bytes_of(labels)
            if count > max(3 * len(known()), 2**18) or size > self.limit // 2:
                yield batch
                self.check(self.taken + _bytes_of(known()))
                batch, count, size = {}, 0, 0
        yield batch
        self.taken += _bytes_of(known())
        self.check(self.taken)


def _bytes_of(labels: Any) -> int:
    return id_bytes(len(labels), None if isinstance(labels, np.ndarray) else labels.nbytes - 8 * len(labels))


def merge_integers(
    chunks: Callable[[], Iterable[np.ndarray]], coded: Coded, room: Room
) -> tuple[np.ndarray, np.ndarray]:
    """The ids, and the place among them of each code."""
    ids = np.empty(0, np.int64)
    for batch in room.batches(chunks(), lambda: ids):  # noqa: B023
        ids = np.concatenate([ids, *batch.values()])
        ids.sort()
        ids = ids[np.concatenate([[True], ids[1:] != ids[:-1]])[: len(ids)]]
    for number, labels in enumerate(chunks()):
        coded(number, np.searchsorted(ids, labels).astype(np.int32))
    return ids, np.arange(len(ids), dtype=np.int32)


def merge_strings(chunks: Iterable[Any], coded: Coded, room: Room) -> tuple[np.ndarray, np.ndarray]:
    """The ids, and the place among them of each code."""
    import pyarrow as pa
    import pyarrow.compute as pc

    distinct = pa.nulls(0, pa.large_string())
    for batch in room.batches(chunks, lambda: distinct):  # noqa: B023
        encoded = pa.concat_arrays([distinct, *batch.values()]).dictionary_encode()
        start, distinct, codes = len(distinct), encoded.dictionary, np.from_dlpack(encoded.indices)
        for number, labels in batch.items():
            coded(number, codes[start : (start := start + len(labels))])
    same = None  # for each code its new one, if some ids are spelt in two ways
    if (plain := respelt(distinct)) is not distinct and len(
        (encoded := plain.dictionary_encode()).dictionary
    ) < len(plain):
        distinct, same = encoded.dictionary, np.from_dlpack(encoded.indices).view(np.int32)
    if pc.all(pc.match_substring_regex(distinct, f"^({INTEGER})$")).as_py():
        with suppress(pa.ArrowInvalid):  # past 64 bits
            distinct = distinct.cast(pa.int64())
    order = pc.sort_indices(distinct)
    places = np.empty(len(order), np.int32)
    places[np.from_dlpack(order).view(np.int64)] = np.arange(len(order))
    distinct, places = distinct.take(order), places if same is None else places[same]
    if distinct.type == pa.int64():
        return np.from_dlpack(distinct).copy(), places
    del batch, encoded, codes, order, plain
    pa.default_memory_pool().release_unused()
    return np.array(distinct.to_pylist(), object), places
