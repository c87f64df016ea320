"""Recommend: each row's best unseen items."""

import logging
from typing import Any

from matrixops.errors import Refusal
from pipelines.commands.serving import TableTask
from pipelines.results.fitted import Fitted
from pipelines.serving.lists import Ranking, list_table
from pipelines.serving.output import Output, Table
from pipelines.serving.reading import reading_for, unshared
from tasks.engines.session import Session
from tasks.parameters import Parts, Text, Whole

log = logging.getLogger("factorflow")


class Recommend(TableTask):
    """Write the --top items that --model scores highest for each row, among those that it has not seen."""

    needs_data = False
    settings = ("top", "at", "unseen")

    data = Parts(description="further entries that count as seen, besides those of the fit")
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
            reading = reading_for(fitted, self.data_path, self.reading())
            seen.append(fitted.ingest(runner, self.data_path, reading, known))
            # New users of known items are usual, and so is the reverse. Both at once is a file misread.
            if all(faults := [unshared(fitted, self.data_path, seen[-1], m) for m in (0, ranking.item_mode)]):
                raise Refusal(faults[0])
        if fitted.model.predicts_values:
            log.warning(
                f"These lists rank by {fitted.model.name}'s predicted value, not by the chance of a choice.\n"
                "For that, fit ImplicitALS. Evaluate compares either with the most popular items."
            )
        modes = {"rows": (ranking.headings[0], 0), "items": (ranking.headings[1], ranking.item_mode)}
        return list_table(ranking.run(runner, seen), fitted, modes, output)
