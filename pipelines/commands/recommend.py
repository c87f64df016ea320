"""Recommend: each row's best unseen items."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from matrixops.arrow import to_arrow
from matrixops.errors import Refusal
from matrixops.storage.blocks import Block
from pipelines.commands.serving import ServingTask, Table
from pipelines.results.fitted import Fitted
from pipelines.serving.lists import Ranking
from pipelines.serving.output import Output
from tasks.engines.session import Session
from tasks.parameters import Location, Text, Whole

log = logging.getLogger("factorflow")


class Recommend(ServingTask):
    """Write the --top items that --model scores highest for each row, among those that it has not seen."""

    needs_data = False
    settings = ("top", "at", "unseen")

    data = Location(description="further entries that count as seen, besides those of the fit")
    top = Whole(10, description="the most items for each row; default 10")
    at = Text(description="for a tensor, an id for each mode that is not ranked, such as month=2024-03")
    unseen = Text("ever", description="for a tensor: ever (default), or at for items unseen in that slice")

    def table(self, runner: Session, fitted: Fitted, output: Output) -> Table:
        at = [item.partition("=")[::2] for item in (self.at or "").split(",") if item]
        ranking = Ranking.of(fitted, self.top, at, self.unseen)
        seen = [fitted.matrix]
        if self.data:
            # An item is seen even if that was in a month, say, that came after the fit.
            policies = ("extend" if mode in ranking.fixed else "drop" for mode in range(len(fitted.mode_ids)))
            known: Any = dict(enumerate(zip(fitted.mode_ids, policies, strict=True)))
            seen.append(fitted.ingest(runner, self.data_path, self.reading_for(fitted), known))
            # New users of known items are usual, and so is the reverse. Both at once is a file misread.
            if all(faults := [self.unshared(fitted, seen[-1], mode) for mode in (0, ranking.item_mode)]):
                raise Refusal(faults[0])
        lists = ranking.run(runner, seen)
        return ranking.headings, _batches(
            lists, fitted.mode_ids[0], fitted.mode_ids[ranking.item_mode], output
        )


def _batches(
    lists: Iterable[Block], rows: np.ndarray, items: np.ndarray, output: Output
) -> Iterator[list[Any]]:
    ids, served = {"rows": output.texts(rows), "items": output.texts(items)}, 0
    for best in lists:
        served += int(np.count_nonzero(best["ranks"] == 1))
        named = (labels.take(to_arrow(best[name])) for name, labels in ids.items())
        yield [*named, to_arrow(best["ranks"]), to_arrow(best["scores"])]
    if served < len(rows):
        log.warning(f"{len(rows) - served:,} of {len(rows):,} rows have seen every item, and get no lines.")
