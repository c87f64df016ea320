"""What a reader should know before trusting a fit, in sentences."""

import math
from collections.abc import Iterator

import numpy as np

from matrixops.ingest.legends import SAMPLE_MARK
from pipelines.results.export.components import Survey
from pipelines.results.export.sampling import ROWS, Sample, spread
from pipelines.summary import Summary, shortcoming

FOLLOWS = 0.7  # a rank correlation
FOLLOWS_SAMPLE = 0.7  # the share of a component's variance that lies between the samples
FEWEST_ROWS = 30  # with fewer, chance alone correlates
SPARSE = 0.1  # of the cells
LITTLE = 0.25
STABLE = 0.9
MOST_LISTED = 12


def verdict(summary: Summary) -> str:
    """The fit beside the plainest model."""
    if summary.get("held_out") and summary.get("held_out_baseline"):
        ratio, where = summary["held_out"][-1] / summary["held_out_baseline"], "entries that it had not seen"
    elif summary.get("baseline_error") and summary["settings"].get("loss") != "kl":
        ratio, where = summary["relative_error"] / summary["baseline_error"], "the data that it was fitted to"
    else:
        return "To compare it with a constant on cells that it has not seen, run SelectRank."
    share = max(1 - ratio**2, 0)
    said = f"On {where}, the fit explains {share:.1%} of the variation around the mean."
    is_sparse = "held_out" not in summary and summary["entries"] < SPARSE * math.prod(summary["shape"])
    if is_sparse and 0 < share < LITTLE:
        said += " Little is usual for sparse data, whose single cells are mostly chance."
    return said


def cautions(summary: Summary, surveys: list[Survey], sample: Sample) -> Iterator[str]:
    if shortcoming(summary):
        yield shortcoming(summary)
    if not summary["converged"]:
        yield "It has not converged, so its components may still change. Ask for more --iterations."
    if empty := sorted({k for found in surveys for k in np.flatnonzero(found.lengths == 0).tolist()}):
        yield f"{_subject(empty, 'is', 'are')} empty. Lower any --l1, or --rank."
    if loose := [k for k, cosine in enumerate(summary.get("stability", ())) if cosine < STABLE]:
        yield f"{_subject(loose, 'differs', 'differ')} between restarts, and may not be real."
    of_rows = [found for found in surveys if found.mode.number == 0]
    if of_rows and of_rows[-1].factor.shape[1] > 1 and of_rows[-1].mode.size >= FEWEST_ROWS:
        yield from _follows_size(of_rows[-1], sample, "held_out" in summary)
        if len(sample.matrix.details.get("samples", ())) > 1:
            yield from _follows_sample(of_rows[-1])


def _subject(components: list[int], one: str, several: str) -> str:
    if len(components) == 1:
        return f"Component {components[0]} {one}"
    more = len(components) - MOST_LISTED
    *first, last = [*map(str, components[:MOST_LISTED]), *[f"{more:,} more"] * (more > 0)]
    return f"Components {', '.join(first)} and {last} {several}"


def _follows_size(found: Survey, sample: Sample, lists_observations: bool) -> Iterator[str]:
    """A weighting has evened out the totals, but the number of entries still shows how large a row was."""
    by_entries = lists_observations or bool(sample.matrix.details.get("weighting"))
    rows, sizes = sample.row_sizes(by_entries or sample.matrix.minimum < 0)
    rows, sizes = rows[sizes > 0], sizes[sizes > 0]
    if len(rows) < FEWEST_ROWS:
        return
    ranks = np.column_stack([_ranks(each) for each in (sizes, *found.shares(rows).T)])
    lengths = np.linalg.norm(ranks, axis=0)
    correlations = ranks[:, 0] @ ranks[:, 1:] / np.maximum(lengths[0] * lengths[1:], 1e-300)
    if components := np.flatnonzero(abs(correlations) > FOLLOWS).tolist():
        what = "number of entries" if by_entries else "total"
        yield (
            f"{_subject(components, 'follows', 'follow')} each {found.mode.name}'s {what} (rank correlation "
            f"{abs(correlations).max():.2f}), and may show size rather than kind."
        )


def _ranks(values: np.ndarray) -> np.ndarray:
    """Centred. Ties share their mean rank."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[places] - len(values) / 2


def _follows_sample(found: Survey) -> Iterator[str]:
    rows = spread(found.mode.size, ROWS)
    names = [str(each).partition(SAMPLE_MARK)[0] for each in found.mode.ids_at(rows)]
    groups, shares = np.unique(names, return_inverse=True)[1], found.shares(rows)
    shares = shares - shares.mean(axis=0)
    between = sum(
        shares[groups == group].sum(axis=0) ** 2 / size for group, size in enumerate(np.bincount(groups))
    )
    if components := np.flatnonzero(between > FOLLOWS_SAMPLE * (shares**2).sum(axis=0)).tolist():
        yield f"{_subject(components, 'follows', 'follow')} the sample, and may be a batch effect."
