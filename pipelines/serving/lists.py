"""Each row's best unseen items: which mode is ranked, and where the others are fixed."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from matrixops.arrow import to_arrow
from matrixops.errors import Refusal
from matrixops.expressions import Expr, sqrt
from matrixops.ingest import locate
from matrixops.job import Runner
from matrixops.matrix import Matrix
from matrixops.runs.checkpoints import BLOCKS
from matrixops.scoring.ranking import Request, ranking_jobs
from matrixops.storage.blocks import Block
from pipelines.models.options import check_range
from pipelines.results.fitted import Fitted
from pipelines.serving.output import Output, Table

log = logging.getLogger("factorflow")


@dataclass(frozen=True)
class Ranking:
    """What the task and the estimators ask of a model."""

    fitted: Fitted
    top: int
    item_mode: int
    fixed: dict[int, int]  # an index in each further mode
    unseen: str

    @classmethod
    def of(cls, fitted: Fitted, top: int, at: Iterable[tuple[str, str]], unseen: str) -> Self:
        ids = fitted.mode_ids
        check_range("top", top, 1)
        if unseen not in ("ever", "at"):
            raise Refusal(f"--unseen is ever or at, not {unseen}.")
        fixed = _fixed(fitted, ids, list(at))
        (item_mode,) = set(range(1, len(ids))) - fixed.keys()
        return cls(fitted, min(top, len(ids[item_mode])), item_mode, fixed, unseen)

    @property
    def headings(self) -> list[str]:
        return [self.fitted.headings[0], self.fitted.headings[self.item_mode], "rank", "score"]

    @property
    def only_at(self) -> list[tuple[int, int]]:
        """The mode and the index that an entry must have to count as seen."""
        return list(self.fixed.items()) if self.unseen == "at" else []

    def weights(self, row: Callable[[int, int], np.ndarray]) -> Any:
        """Of each column of the factors, given a way to get the row at a mode and an index."""
        return math.prod(row(mode, index) for mode, index in self.fixed.items())

    def request(self, runner: Runner, seen: list[Matrix]) -> Request:
        factors = self.fitted.mode_matrices(runner)
        weights = self.weights(lambda mode, index: factors[mode].rows(runner.store, index, index + 1)[0])
        return Request(
            users=factors[0],
            items=factors[self.item_mode],
            weights=(np.ones(factors[0].width) * weights).tolist(),
            top=self.top,
            seen=[(matrix.folder, matrix.cuts[0]) for matrix in seen],
            item_mode=self.item_mode,
            only_at=self.only_at,
        )

    def run(self, runner: Runner, seen: list[Matrix]) -> Iterator[Block]:
        return _run(runner, self.request(runner, seen))


def _run(runner: Runner, request: Request) -> Iterator[Block]:
    """Runs the jobs at once, and reads their `best` blocks as they are asked for."""
    runner.run(jobs := ranking_jobs(request, f"{BLOCKS}/best", runner.memory))
    return (runner.store.read(job.folder, "best", index) for job in jobs for index in range(job.maps))


def directions(fitted: Fitted, mode: int) -> Expr:
    """That mode's rows at length 1, so that their products are cosines."""
    rows = fitted.model.profiles(fitted.solution, mode)
    return rows / sqrt((rows * rows).sum(1))


def neighbours(fitted: Fitted, runner: Runner, mode: int, top: int) -> Iterator[Block]:
    check_range("top", top, 1)
    (rows,) = fitted.stored_factors(runner, [directions(fitted, mode)], f"{BLOCKS}/directions")
    return _run(runner, Request(rows, rows, [1.0], min(top, rows.cuts[-1]), [], mode, [], same_ids=True))


def list_table(
    lists: Iterable[Block], fitted: Fitted, modes: dict[str, tuple[str, int]], output: Output
) -> Table:
    """`modes` has the heading and the mode of the "rows" and of the "items". Their names come last."""
    ids = [(part, heading, fitted.mode_ids[mode]) for part, (heading, mode) in modes.items()]
    names = [(part, f"{heading}_name", fitted.display_names[mode]) for part, (heading, mode) in modes.items()]
    named = [(part, heading, output.texts(each)) for part, heading, each in ids + names if each is not None]
    count = len(ids[0][2])

    def batches() -> Iterator[list[Any]]:
        served = 0
        for best in lists:
            served += int(np.count_nonzero(best["ranks"] == 1))
            columns = [labels.take(to_arrow(best[part])) for part, _, labels in named]
            yield [*columns[:2], to_arrow(best["ranks"]), to_arrow(best["scores"]), *columns[2:]]
        if served < count:
            reason = "are like no other" if modes["rows"][1] == modes["items"][1] else "have seen every item"
            log.warning(f"{count - served:,} of {count:,} rows {reason}, and get no lines.")

    headings = [heading for _, heading, _ in named]
    return [*headings[:2], "rank", "score", *headings[2:]], batches()


def mode_named(fitted: Fitted, name: str) -> int:
    if (mode := _mode(fitted, name)) < 0:
        raise Refusal(f"--mode is {' or '.join(fitted.headings)}, or a number from 1, not {name}.")
    return mode


def _fixed(fitted: Fitted, ids: list[np.ndarray], at: list[tuple[str, str]]) -> dict[int, int]:
    modes = [_mode(fitted, name.strip()) for name, _ in at]
    if len(at) != len(ids) - 2 or len(set(modes) - {0, -1}) < len(at):
        raise _misplaced(fitted.headings, ids)
    fixed = {}
    for mode, (name, label) in zip(modes, at, strict=True):
        fixed[mode] = int(locate(ids[mode], np.array([label.strip()], object))[0])
        if fixed[mode] < 0:
            first, last = ids[mode][[0, -1]]
            raise Refusal(f"The fit has no {name} {label!r}. Its ids run from {first} to {last}.")
    return fixed


def _mode(fitted: Fitted, name: str) -> int:
    """By its heading, its number from 1, or the month in --columns time:month. -1 if there is none."""
    from matrixops.ingest.readers.columns import tokens

    count = len(fitted.headings)
    units = [unit for _, unit in tokens(fitted.read_as.get("columns", ""))][:count]
    for names in ([heading.casefold() for heading in fitted.headings], units, list("12345678"[:count])):
        if name and name.casefold() in names:
            return names.index(name.casefold())
    return -1


def _misplaced(headings: list[str], ids: list[np.ndarray]) -> Refusal:
    if len(ids) == 2:
        return Refusal("--at is for tensors, and this model is of a matrix.")
    example = ",".join(f"{name}={labels[-1]}" for name, labels in zip(headings[2:], ids[2:], strict=True))
    return Refusal(
        f"For each {headings[0]}, Recommend ranks one of {', '.join(headings[1:])}. "
        f"Give the rest an id each, as in --at {example}"
    )
