"""The sections of a report that show how components divide the rows and the names between them."""

import numpy as np

from pipelines.results.export import plots
from pipelines.results.export.components import MOST_COMPONENTS, Survey
from pipelines.results.export.page import bar, heat_table, name_tag, section
from pipelines.results.export.sampling import spread
from pipelines.results.labels import Labelled
from pipelines.summary import Summary

HEAT_COMPONENTS = 24
HEAT_NAMES = 40  # about
BARS = 300  # of a structure plot
MOST_LABELS = 24


def names_by_component(found: Survey) -> str:
    count = min(len(found.top), HEAT_COMPONENTS)
    each = min(max(HEAT_NAMES // count, 2), 5) // (2 if found.bottom else 1)
    ends = [found.top, *filter(None, [found.bottom])]
    chosen = (row for k in range(count) for end in ends for row in end[k].rows[:each].tolist())
    if count < 2 or not len(rows := np.array(list(dict.fromkeys(chosen)), np.int64)):
        return ""
    values = (found.factor.take(rows) / np.where(found.lengths > 0, found.lengths, 1))[:, :count]
    strengths = values / abs(values).max(axis=1, keepdims=True)
    note = "Each name's weight in each component, beside its largest." + " Orange is negative." * bool(
        found.bottom
    )
    table = heat_table(strengths, found.mode.names_at(rows), list(map(str, range(count))))
    return section(f"Top names by component ({found.factor.name})", note, table)


def core(name: str, values: np.ndarray, rows: Survey, columns: Survey) -> str:
    values = values[:MOST_COMPONENTS, :MOST_COMPONENTS]
    largest = abs(values).max()
    note = (
        f"How strongly each cluster by {rows.mode.name} goes with each by {columns.mode.name}, "
        f"from 0 (faint) to {largest:.4g}."
    )
    headings = [f"{k}: {', '.join(rows.names(k)[:2])}" for k in range(len(values))]
    table = heat_table(values / (largest or 1), headings, list(map(str, range(values.shape[1]))))
    return section(f"Blocks ({name})", note, table)


def cluster_sizes(found: Survey, sizes: list[int], captions: Survey) -> str:
    bars = "".join(
        bar(f"{k}: {', '.join(captions.names(k)[:3])}", size / max(*sizes, 1), f"{size:,}", plots.hue(k))
        for k, size in enumerate(sizes[:MOST_COMPONENTS])
    )
    note = f"Each {found.mode.name} counts for its largest component in {found.factor.name}."
    if unlabelled := found.mode.size - sum(sizes):
        note += f" Without any: {unlabelled:,}."
    return section(f"Cluster sizes by {found.mode.name}", note, f'<ol class="sizes">{bars}</ol>')


def structure(found: Survey, labelled: Labelled | None, summary: Summary) -> str:
    groups = {"": spread(found.mode.size, BARS)}
    if labelled:
        own = {label: labelled.rows[labelled.labels == label] for label in _largest(labelled)}
        groups = {label: rows[spread(len(rows), BARS // 4)] for label, rows in own.items()}
    shares = found.shares(np.concatenate(list(groups.values())), summary.get("label_weights", 1))
    strips = []
    for label, part in zip(
        groups, np.split(shares, np.cumsum(list(map(len, groups.values())))), strict=False
    ):
        part = part[np.lexsort((-part.max(axis=1), part.argmax(axis=1))), :MOST_COMPONENTS]
        heading = f"<h4>{name_tag(label)}</h4>" * bool(labelled)
        strips.append(f"<div>{heading}{plots.structure(part, label or 'All rows')}</div>")
    count = min(found.factor.shape[1], MOST_COMPONENTS)
    key = "".join(f'<b style="{plots.hue(k)}">{k}</b>' for k in range(count))
    note = f"A thin bar for each {found.mode.name} of a sample, split by its row of {found.factor.name}."
    content = f'<div class="strips">{"".join(strips)}</div><p class="key">{key}</p>'
    return section("Structure by label" if labelled else "Structure", note, content)


def cross_table(labelled: Labelled, scores: dict[str, float]) -> str:
    labels = _largest(labelled)
    present, sizes = np.unique(labelled.clusters, return_counts=True)
    shown = np.sort(present[np.argsort(-sizes, kind="stable")[:HEAT_COMPONENTS]])
    counts = np.array([(labelled.clusters[labelled.labels == each, None] == shown).sum(0) for each in labels])
    note = (
        f"How many rows of each label are in each cluster. Over {len(labelled.rows):,} labelled rows, NMI is "
        f"{scores['nmi']:.3f} and ARI {scores['ari']:.3f}; 1 is full agreement, and an ARI of 0 is chance."
    )
    if counts.sum() < len(labelled.rows):
        note += " The table has only the largest labels and clusters."
    headings = ["none" if k < 0 else str(k) for k in shown.tolist()]
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    return section("Labels by cluster", note, heat_table(shares, labels, headings, counts))


def _largest(labelled: Labelled) -> list[str]:
    labels, sizes = np.unique(labelled.labels, return_counts=True)
    return labels[np.sort(np.argsort(-sizes, kind="stable")[:MOST_LABELS])].tolist()
