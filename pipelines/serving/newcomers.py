"""Folds ids that only new side data has into a FlexiFaCT model, which is otherwise left as it is."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from matrixops.algorithms.quadratic import solve_rows
from matrixops.errors import Refusal
from matrixops.ingest import Reading, ids, ingest, rows
from matrixops.job import Runner
from matrixops.matrix import Layout
from matrixops.runs.checkpoints import BLOCKS
from matrixops.sgd.problem import bias_name
from pipelines.models.flexifact import FlexiFaCTModel
from pipelines.results.fitted import Fitted, padded

log = logging.getLogger("factorflow")

Array = np.ndarray


class Evidence(NamedTuple):
    """One side data set's entries of the new ids."""

    rows: Array  # rising, and counted from the first new id
    design: Array  # for each entry, the product of the other modes' rows
    values: Array
    weight: float
    gram: Array | None  # of all cells, if the absent ones are zeros


def with_newcomers(fitted: Fitted, runner: Runner, sources: Sequence[Any]) -> Fitted:
    """`sources` are in the order of the fit's side data, with None for any that is not given."""
    model = fitted.model
    if not (isinstance(model, FlexiFaCTModel) and model.sides):
        raise Refusal("--coupled folds ids into a FlexiFaCT fit with side data, and this fit had none.")
    if len(sources) != len(model.sides):
        raise Refusal(
            f"The fit had {len(model.sides)} side data sets. Give a --coupled for each, in its order, "
            "and '' for any that you lack."
        )
    known = sum(map(len, fitted.mode_ids))
    for mode, name in enumerate(fitted.solution.summary["main_factors"]):
        labels, evidence = fitted.mode_ids[mode], []
        for side, source in zip(model.sides, sources, strict=True):
            if source is not None and name in dict(fitted.summary)[f"{side.name}_factors"]:  # type: ignore[operator]
                labels, found = _read(fitted, runner, side.name, source, name, labels)
                evidence.append(found)
        if count := len(labels) - len(fitted.mode_ids[mode]):
            log.info(f"Folded in {count:,} new {fitted.headings[mode]} ids from their side data.")
            fitted = _extended(fitted, mode, labels, np.array(list(_solve(fitted, name, evidence, count))))
    if sum(map(len, fitted.mode_ids)) == known:
        log.warning("The fit has every id of --coupled already, so there is nothing to fold in.")
    return fitted


def _read(
    fitted: Fitted, runner: Runner, side: str, source: Any, name: str, labels: Array
) -> tuple[Array, Evidence]:
    """The ids of the factor `name` with the new ones after them, and the entries of those."""
    model, summary = fitted.model, dict[str, Any](fitted.summary)
    names, zeros, first = summary[f"{side}_factors"], summary[f"{side}_zeros"], len(fitted.ids[name])
    mode = names.index(name)
    known: Any = {n: (fitted.ids[each], "drop") for n, each in enumerate(names)} | {mode: (labels, "extend")}
    needs = replace(model.named_needs, absent="zero" if zeros else "missing")
    reading, layout = model.further_inputs(Reading())[side][1], Layout(runner.memory, model.rank, model.dtype)
    new = ingest(runner, source, reading, needs, layout, f"{BLOCKS}/new_{side}", known)
    if len(new.shape) != len(names) or not new.entries:
        raise Refusal("--coupled is not like the fit's side data. Give files with its columns, in its order.")
    pieces = []
    for index, top in enumerate(new.cuts[0][:-1]):
        (within, *further), values = rows.unpack(runner.store.read(new.folder, "X", index), not zeros)
        cells = [within + top, *further]
        pieces.append({key: each[cells[mode] >= first] for key, each in rows.entries(cells, values).items()})
    cells, values = rows.unpack(rows.join(pieces))
    order = np.argsort(cells[mode], kind="stable")
    others = {
        n: fitted.factors[each][0 : len(fitted.ids[each])].astype(float)
        for n, each in enumerate(names)
        if n != mode
    }
    design: Any = math.prod(factor[cells[n][order]] for n, factor in others.items())
    gram: Any = math.prod(factor.T @ factor for factor in others.values()) if zeros else None
    found = Evidence(cells[mode][order] - first, design, values[order], summary[f"{side}_weight"], gram)
    return ids(runner.store, new, mode), found


def _solve(fitted: Fitted, name: str, evidence: list[Evidence], count: int) -> Iterator[Array]:
    """Each new row minimises the terms that it would have in the fit's objective."""
    model, summary = fitted.model, dict[str, Any](fitted.summary)
    assert isinstance(model, FlexiFaCTModel)
    if name in model.simplex_by_factor():
        raise Refusal(f"New ids cannot be folded into {name}, which is on a simplex. Use a warm start.")
    l2, centre = np.full(model.rank, summary["l2"][name]), np.zeros(model.rank)
    centre += model.biases and name in summary["main_factors"][2:]
    if "level_l2" in summary:
        l2[0], centre[0] = summary["level_l2"][name], summary["levels"][name]
    bounds = [np.searchsorted(side.rows, np.arange(count + 1)) for side in evidence]
    for row in range(count):
        H, b = np.zeros((model.rank, model.rank)), np.zeros(model.rank)
        for side, starts in zip(evidence, bounds, strict=True):
            A, y = (each[starts[row] : starts[row + 1]] for each in (side.design, side.values))
            H += side.weight * (A.T @ A if side.gram is None else side.gram) + len(y) * np.diag(l2)
            b += side.weight * (y @ A) + len(y) * l2 * centre
        yield solve_rows(b[None], H, l1=model.l1 / 2, l2=0, nonnegative=model.nonnegative)[0]


def _extended(fitted: Fitted, mode: int, labels: Array, new: Array) -> Fitted:
    """A new id's offset is 0, since only the main data has offsets."""
    name, factors = fitted.summary["main_factors"][mode], fitted.factors
    added = {
        key: each for key, each in {name: new, bias_name(name): 0 * new[:, :1]}.items() if key in factors
    }
    mode_ids, names = list(fitted.mode_ids), list(fitted.display_names)
    mode_ids[mode], names[mode] = labels, padded(names[mode], labels)
    return replace(
        fitted,
        factors=factors
        | {key: _stack(factors[key], each.astype(factors[key].dtype)) for key, each in added.items()},
        ids=fitted.ids | dict.fromkeys(added, labels),
        cuts=fitted.cuts | {key: (*fitted.cuts[key], len(labels)) for key in added},
        mode_ids=mode_ids,
        display_names=names,
    )


def _stack(old: Any, new: Array) -> Any:
    return np.concatenate([old, new]) if isinstance(old, np.ndarray) else Stacked(old, new)


@dataclass(frozen=True)
class Stacked:
    """A factor in a file, with further rows. They are a block of their own, so no slice has both."""

    old: Any
    new: Array

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.new.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.new.dtype

    def __len__(self) -> int:
        return len(self.old) + len(self.new)

    def __getitem__(self, block: slice) -> Array:
        return self.old[block] if block.start < len(self.old) else self.new
