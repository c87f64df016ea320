"""Each row's best unseen items: which mode is ranked, and where the others are fixed."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from matrixops.errors import Refusal
from matrixops.ingest import locate
from matrixops.job import Runner
from matrixops.matrix import Matrix
from matrixops.runs.checkpoints import BLOCKS
from matrixops.scoring.ranking import Request, ranking_jobs
from matrixops.storage.blocks import Block
from pipelines.models.options import check_range
from pipelines.results.fitted import Fitted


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

    def run(self, runner: Runner, seen: list[Matrix]) -> Iterator[Block]:
        """Runs the jobs at once, and reads their `best` blocks as they are asked for."""
        sides = self.fitted.mode_matrices(runner)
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


def _fixed(fitted: Fitted, ids: list[np.ndarray], at: list[tuple[str, str]]) -> dict[int, int]:
    modes = [_mode(fitted, name.strip()) for name, _ in at]
    if len(at) != len(ids) - 2 or len(set(modes) - {0}) < len(at):
        raise _misplaced(fitted.headings, ids)
    fixed = {}
    for mode, (name, label) in zip(modes, at, strict=True):
        fixed[mode] = int(locate(ids[mode], np.array([label.strip()], object))[0])
        if fixed[mode] < 0:
            first, last = ids[mode][[0, -1]]
            raise Refusal(f"The fit has no {name} {label!r}. Its ids run from {first} to {last}.")
    return fixed


def _mode(fitted: Fitted, name: str) -> int:
    """By its heading, its number from 1, or the month in --columns time:month. 0 if there is none."""
    from matrixops.ingest.readers.columns import tokens

    count = len(fitted.headings)
    units = [unit for _, unit in tokens(fitted.read_as.get("columns", ""))][:count]
    for names in ([heading.casefold() for heading in fitted.headings], units, list("12345678"[:count])):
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
