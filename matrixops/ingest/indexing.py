"""Second step, on the driver: settle the shape, give every id its index, and plan the sort."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from matrixops.arrow import to_arrow
from matrixops.budget import Budget
from matrixops.errors import Refusal, UnchosenColumns, flag
from matrixops.ingest.labels import Room, absent_ids, estimated_bytes, merge_integers, merge_strings
from matrixops.ingest.legends import Legend, publish_legends
from matrixops.ingest.matching import Known, KnownMode, align
from matrixops.ingest.options import PATTERNS, Reading
from matrixops.ingest.parsing import SAMPLES, labels_as_strings
from matrixops.ingest.source import OpenedInput, check_promise, check_shape, log, make_room_to_index
from matrixops.storage import blocks
from matrixops.storage.blocks import Block
from matrixops.storage.scratch import make_room
from matrixops.storage.stores import Store, Write

# The counts of reads that belong to no gene, which HTSeq and STAR list among the genes.
COUNTERS = re.compile(
    "__(no_feature|ambiguous|too_low_aQual|not_aligned|alignment_not_unique)"
    "|N_(unmapped|multimapping|noFeature|ambiguous)"
)


@dataclass
class Indexing:
    """`mapped`, `base` and `chunks` speak of the chunks' modes, and the rest of the result's."""

    shape: list[int]
    axes: list[list[str]]  # the blocks that each mode has in the folder of ids
    dropped: list[int]  # unknown ids
    swapped: bool
    labelled: bool
    base: int
    mapped: list[int]  # the modes that have a block of `positions`
    chunks: list[dict[str, int]]  # part, index, first row, entries
    shuffled: bool
    buckets: list[int]  # row cuts
    shared: list[int]  # known ids that the input has too
    heaviest: int = 0  # the entries of the largest bucket, as a sample has it
    thinned: bool = False  # some indices are left out by their names
    unmeasured: list[int] = field(default_factory=list)  # see Details


@dataclass
class Indexer:
    store: Store
    source: OpenedInput
    notes: list[dict[str, Any]]
    parsed: str
    memory: int

    def __post_init__(self) -> None:
        self._room = Room(Budget(self.memory).limit, self._check_room)

    def index(self, write: Write, ids_folder: str, reading: Reading, known: Known) -> Indexing:
        """Writes `positions` for modes and `codes` for chunks, and publishes the ids."""
        source = self.source
        swapped = (reading.transpose or source.samples_in_columns) != source.turned
        self._check_lines()
        base, sizes = self._extent()
        axes, positions = self._axes(write, sizes)
        check_shape(source.name, list(sizes))
        if (
            source.could_be_table
            and not known
            and sizes[0] >= max(0.98 * sum(n["lines"] for n in self.notes), 3)
        ):
            raise UnchosenColumns(
                f"Each line of {source.name} has an id of its own and two numbers. "
                "If it is a dense table, add --format table\nIf its lines are entries, add --columns 1,2,3"
            )
        order = [1, 0] if swapped else list(range(len(sizes)))
        dropped, shared = [0] * len(sizes), [0] * len(sizes)
        thinned, unmeasured = False, []
        for final, mode in enumerate(order):
            if final in known:
                count = len((wanted := KnownMode(*known[final])).ids)
                shared[final] = min(sizes[mode], count)  # if they are matched by position
                moved, axes[mode], sizes[mode] = align(
                    axes[mode], sizes[mode], bool(source.shape[mode]), wanted
                )
                if moved is not None:
                    dropped[final] = int((moved < 0).sum())
                    shared[final] = int(((moved >= 0) & (moved < count)).sum())
                if final == 1 and (source.complete or source.declares):
                    measured = np.arange(shared[final]) if moved is None else moved
                    unmeasured = np.setdiff1d(np.arange(count), measured).tolist()
            elif (kept := self._kept(axes[mode], mode, final, reading)).all():
                continue
            else:
                moved, thinned = np.where(kept, np.cumsum(kept) - 1, -1), True
                axes[mode], sizes[mode] = axes[mode].take(np.flatnonzero(kept)), int(kept.sum())
            if moved is not None:
                positions[mode] = moved[positions[mode]] if mode in positions else moved
        shape = [sizes[mode] for mode in order]
        make_room_to_index(self.store, self.memory, source.name, shape)
        for mode, moved in positions.items():
            write("positions", mode, {"values": moved.astype(np.int32)})
        present = publish_legends(self.store, ids_folder, [axes[mode] for mode in order])
        starts = np.cumsum([0, *(notes.get("rows", 0) for notes in self.notes)]).tolist()
        chunks = [
            {"part": notes["part"], "index": notes["index"], "start": start, "entries": notes["entries"]}
            for notes, start in zip(self.notes, starts, strict=False)
        ]
        shuffled = source.kind != "rows" or swapped or bool(positions) or starts[-1] != shape[0]
        shuffled |= source.complete and shape[1:] != source.shape[1:]
        buckets, heaviest = starts, max(chunk["entries"] for chunk in chunks)
        if shuffled:
            buckets, heaviest = self._buckets(order[0], base, starts, positions, shape[0])
        labelled = source.kind == "labels"
        return Indexing(
            shape, present, dropped, swapped, labelled, base, list(positions), chunks, shuffled, buckets,
            shared, heaviest, thinned, unmeasured,
        )  # fmt: skip

    def _kept(self, legend: Legend, mode: int, final: int, reading: Reading) -> np.ndarray:
        """A mask of the indices that are data, and that no pattern drops."""
        source, kept = self.source, np.ones(len(legend), bool)
        reasons = [extra] if (extra := source.extras.get(1 - mode if source.turned else mode)) else []
        if "table" in (source.setup or ()) and legend.labels.dtype.hasobject:
            reasons.append((_matching(legend, COUNTERS.fullmatch), "counters of reads that are in no gene"))
        if final < 2 and (pattern := getattr(reading, option := PATTERNS[final])):
            if not len(legend):
                raise Refusal(f"{flag(option)} needs names, and {source.name} has none for that mode.")
            reasons.append(
                (found := _matching(legend, re.compile(pattern).search), f"names that match {pattern}")
            )
            if not found.any():
                log.warning(f"No name matches {flag(option)} {pattern}.")
        for mask, what in reasons:
            if mask.any():
                log.info(f"Left out {mask.sum():,} {what}.")
                kept &= ~mask
        if len(kept) and not kept.any():
            raise Refusal(f"Nothing is left of {source.name} without the {reasons[-1][1]}.")
        return kept

    def _check_lines(self) -> None:
        source, lines = self.source, sum(notes["lines"] for notes in self.notes)
        check_promise(source, lines)
        if not (self.notes and (all(source.shape) or any(notes["entries"] for notes in self.notes))):
            raise Refusal(f"{source.name} is empty: it holds no entries.")
        if unlisted := sum(notes["unlisted"] for notes in self.notes):
            log.info(f"{unlisted:,} lines of {source.name} have no item or word, and so give no entry.")

    def _extent(self) -> tuple[int, list[int]]:
        """The base of the positions, and the size of each mode, but for labels."""
        source, sizes = self.source, [size or 0 for size in self.source.shape]
        if source.kind == "rows":
            return 0, [sum(notes["rows"] for notes in self.notes), *sizes[1:]]
        if not (seen := [notes for notes in self.notes if "low" in notes]):
            return 0, sizes
        base = min(1, *(min(notes["low"]) for notes in seen)) if source.base is None else source.base
        needed = (np.max([notes["high"] for notes in seen], axis=0) + 1 - base).tolist()
        if any(0 < size < need for size, need in zip(sizes, needed, strict=True)):
            raise Refusal(f"{source.name} has both an index 0 and an index equal to its size. Use one base.")
        return base, [size or need for size, need in zip(sizes, needed, strict=True)]

    def _axes(self, write: Write, sizes: list[int]) -> tuple[list[Legend], dict[int, np.ndarray]]:
        """Fills in the sizes of labelled modes."""
        source, axes, positions = self.source, [], {}
        for mode in range(len(sizes)):
            own = Legend()
            if source.kind == "labels":
                ids, positions[mode] = self._merge(write, mode)
                own, sizes[mode] = Legend(ids), len(ids)
            elif mode == 0 and self.notes[0]["strings"]:
                own = Legend.of([label for labels in self._strings(0) for label in labels.to_pylist()])
            in_file = 1 - mode if source.turned else mode
            legend = source.axes.get(in_file, own)
            if name := source.unsized.get(in_file):
                legend, moved = name(legend, sizes[mode], source.kind)
                sizes[mode] = len(legend)  # the last indices may have names but no entries
                if moved is not None:
                    positions[mode] = moved[positions[mode]]
            axes.append(legend)
            if len(axes[-1]) not in (0, sizes[mode]):
                raise Refusal(f"{source.name} has {len(axes[-1]):,} names for {sizes[mode]:,} indices.")
            if source.kind == "rows" and "table" in (source.setup or ()):
                self._check_no_total(axes[-1], mode)
        return axes, positions

    def _check_no_total(self, legend: Legend, mode: int) -> None:
        """Spreadsheets add one. The name alone proves nothing, since "total" is also a term."""
        if (
            legend.ids is None
            or len(legend) < 3
            or not re.search("(?i)total|^sum|^all$", str(legend.ids[-1]))
        ):
            return
        sums, lasts = [], []
        for notes in (notes for notes in self.notes if notes["rows"]):
            table = self.store.read(self.parsed, f"chunk-{notes['part']}", notes["index"])["values"]
            sums.append(np.nansum(table, axis=mode))
            lasts.append(table.take(-1, axis=mode))
        whole, last = (np.concatenate(sums), np.concatenate(lasts)) if mode else (sum(sums), lasts[-1])
        if np.allclose(whole, 2 * last, rtol=1e-3, atol=0):
            what = "column" if mode else "row"
            raise Refusal(
                f"The last {what} of {self.source.name}, {legend.ids[-1]}, adds up the others. Remove it."
            )

    def _labels(self) -> Iterator[Block]:
        lines = 0
        for notes in self.notes:
            block = self.store.read(self.parsed, f"labels-{notes['part']}", notes["index"])
            yield block | {"numbers-0": block["numbers-0"] + lines} if self.source.numbered else block
            lines += len(block.get("numbers-0", ()))

    def _strings(self, mode: int) -> Iterator[Any]:
        return (labels_as_strings(block, mode) for block in self._labels())

    def _merge(self, write: Write, mode: int) -> tuple[np.ndarray, np.ndarray]:
        def coded(number: int, codes: np.ndarray) -> None:
            write(f"codes-{mode}", number, {"values": codes})
            if mode < 2:
                self.notes[number]["sample"][mode] = codes[self.notes[number]["sample"][mode]]

        if self._is_text(mode):
            ids, places = merge_strings(self._strings(mode), coded, self._room)
            # Each chunk has looked for itself, but one may have held nothing else.
            if ids.dtype.hasobject and len(ids) and ids[0][0].isdecimal() and absent_ids(to_arrow(ids)).any():
                raise Refusal(f"{self.source.name} has {ids[-1]} among integer ids, so an id is missing.")
            return ids, places
        return merge_integers(
            lambda: (block[f"numbers-{mode}"] for block in self._labels()), coded, self._room
        )

    def _check_room(self, size: int) -> None:
        """Hears what the ids so far take. Only a refusal has to know what all of them would."""
        budget, what = Budget(self.memory), f"Holding the ids of {self.source.name}"
        if size > budget.limit:
            modes = range(len(self.source.shape))
            size = max(size, sum(estimated_bytes(self._strings(m), self._is_text(m)) for m in modes))
        make_room(self.store, budget, size, what)

    def _is_text(self, mode: int) -> bool:
        return any(mode in notes["strings"] for notes in self.notes)

    def _buckets(
        self, mode: int, base: int, starts: list[int], positions: dict[int, np.ndarray], rows: int
    ) -> tuple[list[int], int]:
        """Cuts for the sort, and the most entries between two. A sample will do for both."""
        found = [
            np.asarray(notes["sample"][mode], np.int64) - base + (0 if mode else start)
            for notes, start in zip(self.notes, starts, strict=False)
        ]
        weights = np.repeat([notes["entries"] / SAMPLES for notes in self.notes], list(map(len, found)))
        sample = positions[mode][np.concatenate(found)] if mode in positions else np.concatenate(found)
        order, total = np.argsort(sample), weights.sum()
        count = int(total // bucket_entries(self.memory, int(total))) + 1
        inner = np.searchsorted(np.cumsum(weights[order]), np.arange(1, count) * total / count)
        cuts = sorted({0, *sample[order][inner].clip(0).tolist(), rows})
        return cuts, int(np.histogram(sample, cuts, weights=weights)[0].max())


def _matching(legend: Legend, test: Callable[[str], Any]) -> np.ndarray:
    lists = (each.tolist() for each in (legend.ids, legend.names) if each is not None)
    return np.any([[bool(test(str(label))) for label in labels] for labels in lists], axis=0)


def bucket_entries(memory: int, total: int) -> int:
    """Small buckets sort in cache, but every map sends to every bucket."""
    return min(Budget(memory).bucket // 128, max(total // 32, 2**18))


def read_indexing(store: Store, folder: str) -> Indexing:
    return Indexing(**blocks.to_json(store.read(folder, "plan")))
