"""Recommend: each row's best unseen items."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from matrixops.arrow import to_arrow
from matrixops.errors import Refusal
from matrixops.ingest import locate
from matrixops.job import Runner
from matrixops.matrix import Matrix
from matrixops.runs.checkpoints import BLOCKS
from matrixops.scoring.ranking import Request, ranking_jobs
from matrixops.storage.blocks import Block
from pipelines.model import check_range
from pipelines.serving.output import Output
from pipelines.serving.task import ServingTask, Table
from pipelines.serving.trained import Run, Trained
from tasks.jobs import TaskSession
from tasks.parameters import Location, Text, Whole

log = logging.getLogger("factorflow")


class Recommend(ServingTask):
    """Write the --top items that --model scores highest for each row, among those that it has not seen."""

    needs_data = False

    data = Location(description="further entries that count as seen, besides those of the fit")
    top = Whole(10, description="the most items for each row; default 10")
    at = Text(description="for a tensor, an id for each mode that is not ranked, such as month=2024-03")
    unseen = Text("ever", description="for a tensor: ever (default), or at for items unseen in that slice")

    def settings(self) -> dict[str, Any]:
        return {"top": self.top, "at": self.at, "unseen": self.unseen}

    def table(self, runner: TaskSession, run: Run, output: Output) -> Table:
        at = [item.partition("=")[::2] for item in (self.at or "").split(",") if item]
        ranking = Ranking.of(run.trained, run.ids, self.top, at, self.unseen)
        seen = [run.trained.matrix]
        if self.data:
            # An item is seen even if that was in a month, say, that came after the fit.
            policies = ("extend" if mode in ranking.fixed else "drop" for mode in range(len(run.ids)))
            known: Any = dict(enumerate(zip(run.ids, policies, strict=True)))
            seen.append(run.trained.ingest(runner, self.data, self.reading_for(run), known))
            self.check_shared(run, seen[-1], (0, ranking.item_mode))
        lists = ranking.run(runner, seen)
        return ranking.headings, _batches(lists, run.ids[0], run.ids[ranking.item_mode], output)


@dataclass(frozen=True)
class Ranking:
    """What the task and the estimators ask of a model."""

    trained: Trained
    top: int
    item_mode: int
    fixed: dict[int, int]  # an index in each further mode
    unseen: str

    @classmethod
    def of(
        cls, trained: Trained, ids: list[np.ndarray], top: int, at: Iterable[tuple[str, str]], unseen: str
    ) -> Self:
        check_range("top", top, 1)
        if unseen not in ("ever", "at"):
            raise Refusal(f"--unseen is ever or at, not {unseen}.")
        fixed = _fixed(trained, ids, list(at))
        (item_mode,) = set(range(1, len(ids))) - fixed.keys()
        return cls(trained, min(top, len(ids[item_mode])), item_mode, fixed, unseen)

    @property
    def headings(self) -> list[str]:
        return [self.trained.headings[0], self.trained.headings[self.item_mode], "rank", "score"]

    def run(self, runner: Runner, seen: list[Matrix]) -> Iterator[Block]:
        """Runs the jobs at once, and reads their `best` blocks as they are asked for."""
        sides = self.trained.sides(runner, self.trained.form.sides(), f"{BLOCKS}/sides")
        weights = np.ones(sides[0].width)
        for mode, index in self.fixed.items():
            weights *= sides[mode].rows(runner.store, index, index + 1)[0]
        request = Request(
            users=sides[0],
            items=sides[self.item_mode],
            weights=weights.tolist(),
            top=self.top,
            seen=[(matrix.folder, matrix.cuts[0]) for matrix in seen],
            item_mode=self.item_mode,
            only_at=list(self.fixed.items()) if self.unseen == "at" else [],
        )
        runner.run(jobs := ranking_jobs(request, f"{BLOCKS}/best", runner.memory))
        return (runner.store.read(job.folder, "best", index) for job in jobs for index in range(job.maps))


def _fixed(trained: Trained, ids: list[np.ndarray], at: list[tuple[str, str]]) -> dict[int, int]:
    modes = [_mode(trained, name.strip()) for name, _ in at]
    if len(at) != len(ids) - 2 or len(set(modes) - {0}) < len(at):
        raise _misplaced(trained.headings, ids)
    fixed = {}
    for mode, (name, label) in zip(modes, at, strict=True):
        fixed[mode] = int(locate(ids[mode], np.array([label.strip()], object))[0])
        if fixed[mode] < 0:
            first, last = ids[mode][[0, -1]]
            raise Refusal(f"The fit has no {name} {label!r}. Its ids run from {first} to {last}.")
    return fixed


def _mode(trained: Trained, name: str) -> int:
    """By its heading, its number from 1, or the month in --columns time:month. 0 if there is none."""
    from matrixops.ingest.readers.columns import tokens

    count = len(trained.headings)
    units = [unit for _, unit in tokens(trained.read_as.get("columns", ""))][:count]
    for names in ([heading.casefold() for heading in trained.headings], units, list("12345678"[:count])):
        if name and name.casefold() in names:
            return names.index(name.casefold())
    return 0


def _misplaced(headings: list[str], ids: list[np.ndarray]) -> Refusal:
    if len(ids) == 2:
        return Refusal("--at is for tensors, and this model is of a matrix.")
    example = ",".join(f"{name}={labels[-1]}" for name, labels in zip(headings[2:], ids[2:], strict=True))
    return Refusal(
        f"For each {headings[0]}, Recommend ranks one of {', '.join(headings[1:])}. "
        f"Give the rest an id each, as in --at {example}"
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
