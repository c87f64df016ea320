"""What is asked of an ingest, and what follows from that before any job runs."""

import math
from dataclasses import dataclass

import numpy as np

from matrixops.errors import Refusal, flag
from matrixops.ingest.indexing import Indexing
from matrixops.ingest.legends import headings_of, read_legend
from matrixops.ingest.matching import Known
from matrixops.ingest.options import LIMITS, PATTERNS, Needs, Reading
from matrixops.ingest.sorting import ValuePolicy
from matrixops.ingest.source import OpenedInput, check_shape, make_room_to_index
from matrixops.ingest.weighting import (
    Weighting,
)
from matrixops.job import Runner
from matrixops.matrix import Details, Layout
from matrixops.storage.stores import Store

MEANINGS = ("columns", "format", "index", "variable")  # the options that say more than how a file is spelt
LARGEST = 1e150  # so that a sum of squares stays finite


@dataclass
class Request:
    source: OpenedInput
    reading: Reading
    needs: Needs
    layout: Layout
    folder: str
    known: Known
    weighting: Weighting | None

    @property
    def transpose(self) -> bool:
        return self.reading.transpose or self.source.samples_in_columns

    @property
    def chooses(self) -> bool:
        """Whether only some of the columns are kept."""
        return bool(self.reading.keep_columns or (self.weighting and self.weighting.kept is not None))

    @property
    def ids_folder(self) -> str:
        """Of the ids before any are left out by their entries."""
        return f"{self.folder}/work/ids" if self.chooses or self.reading.has_limits else f"{self.folder}/ids"

    @property
    def policy(self) -> ValuePolicy:
        weighting = self.reading.weighting
        highest = LARGEST if weighting else min(float(np.finfo(self.layout.dtype).max), LARGEST)
        lowest = (
            0 if self.needs.nonnegative or weighting == "lognorm" or self.reading.keep_columns else -highest
        )
        absent = "zero" if weighting or self.chooses else self.needs.absent
        return ValuePolicy(
            absent,
            self.source.complete,
            weighting,
            lowest,
            highest,
            self.chooses,
            self.needs.blanks_are_zeros,
        )

    def given(self, *options: str) -> str:
        """The first of these options that is given."""
        return next((flag(option) for option in options if getattr(self.reading, option)), "")

    def check(self, runner: Runner) -> None:
        source, model = self.source, self.needs.model or "This model"
        check_shape(source.name, source.shape)
        if (modes := len(source.shape)) > 2:
            if not self.needs.tensors:
                raise Refusal(
                    f"{source.name} has {modes} modes, and {model} takes a matrix. Use CP or FlexiFaCT."
                )
            if option := self.given("transpose", "weighting", "keep_columns", *LIMITS):
                raise Refusal(f"{option} is for matrices, and {source.name} has {modes} modes.")
        if (option := self.given("weighting", "keep_columns")) and self.needs.absent == "missing":
            raise Refusal(
                f"{option} counts absent cells as zeros, but to {model} they are missing. Leave it out."
            )
        if (option := self.given("keep_columns", *LIMITS, *PATTERNS)) and self.known:
            raise Refusal(f"{option} is for the data of a fit. To filter other data, Ingest it first.")
        if self.known and max(self.known) >= modes:
            raise Refusal(
                f"{source.name} has {modes} modes, and at least {max(self.known) + 1} are expected."
            )
        shape = [size or 0 for size in source.shape][:: -1 if self.transpose != source.turned else 1]
        if all(shape):
            make_room_to_index(runner.store, runner.memory, source.name, shape)
        self.layout.check(shape, source.entries)

    def details(self, indexing: Indexing, duplicates: int) -> Details:
        modes = self.source.modes or [""] * len(indexing.shape)
        return {
            "modes": modes[::-1] if self.transpose else modes,
            "axes": indexing.axes,
            "transposed": self.transpose,
            "weighting": self.reading.weighting,
            "samples": self.source.samples,
            "duplicates": duplicates,
            "repeats": self.policy.absent != "zero" and duplicates > 0,
            "dropped": indexing.dropped,
            "shared": indexing.shared,
            "unmeasured": indexing.unmeasured,
            "read_as": {name: getattr(self.reading, name) for name in MEANINGS}
            | {"stop_words": self.source.stop_words, "word_pairs": bool(self.reading.word_pairs)}
            | {"base": indexing.base if self.source.base is None else None},
        }

    def fault(self, store: Store, indexing: Indexing, cell: list[int], value: float) -> Refusal:
        places, counted = [], ""
        for mode, index in enumerate(cell):
            ids = read_legend(store, self.ids_folder, mode, indexing.axes[mode]).ids
            places.append(str(index + indexing.base if ids is None else ids[index]))
            counted = f", counting from {indexing.base}" if ids is None else counted
        modes = headings_of(self.source.modes or [""] * len(cell))
        places = places[::-1] if self.transpose else places  # as the file has them
        where = ", ".join(map(" ".join, zip(modes, places, strict=True)))
        if math.isnan(value):
            choices = "Fill it in, give NMF or CP --absent zero or --absent missing, or use FlexiFaCT."
            remedy = choices if self.source.complete else "Fill it in or leave it out."
        elif math.isinf(value):
            remedy = "It is infinite: correct it or leave it out."
        elif value < 0 == self.policy.lowest:
            option = self.given("keep_columns") or "--weighting lognorm"
            model = (self.needs.model or "This model") if self.needs.nonnegative else option
            remedy = f"{model} takes no negative values; ConvexNMF, FlexiFaCT and CP do."
        else:
            remedy = f"That is too large for {self.layout.dtype}. Scale the data down."
        shown = "NaN" if math.isnan(value) else f"{value:g}"
        return Refusal(f"{self.source.name} holds {shown} at {where}{counted}. {remedy}")
