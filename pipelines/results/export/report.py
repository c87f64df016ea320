"""report.html: one page about a fit, which needs no other file."""

from collections.abc import Iterator
from html import escape
from typing import Any, cast

import numpy as np

from matrixops.budget import format_size
from pipelines.results.export import findings, plots, structure
from pipelines.results.export.components import MOST_COMPONENTS, Survey, Top, by_mode
from pipelines.results.export.factors import Factor
from pipelines.results.export.page import (
    bar,
    data_name,
    data_size,
    name_tag,
    page,
    panels,
    section,
    settings_section,
    table,
)
from pipelines.results.export.sampling import Sample
from pipelines.results.labels import Labelled
from pipelines.summary import SCORES, Summary

BARS = 8
FURTHER_NAMES = 4
STEEP = 30  # a fall by this factor would flatten the rest of a linear plot
MOST_JOBS = 6
JOB_LABEL = 44  # characters


def report(
    summary: Summary, surveys: list[Survey], factors: list[Factor], sample: Sample, labelled: Labelled | None
) -> str:
    shown = sorted(by_mode(surveys), key=lambda found: _place(found, summary))
    cores = [factor for factor in factors if not factor.mode]  # they link components to components, as S does
    if cores:  # each mode has clusters of its own
        cards = "".join(_components(f"Clusters by {found.mode.name}", [found], None) for found in shown)
    else:
        cards = _components("Components", shown, summary) if shown else ""
    clustered = [found for found in surveys if found.factor.name in summary["clusters"]]
    pictures = [
        *([structure.cross_table(labelled, summary["labels"])] if labelled else []),
        *(
            structure.core(core.name, np.concatenate(list(core.pieces())), surveys[0], surveys[-1])
            for core in cores
        ),
        *(
            structure.cluster_sizes(
                found, summary["clusters"][found.factor.name], found if cores else shown[0]
            )
            for found in clustered
        ),
        *_curves(summary),
    ]
    plotted = [found for found in clustered if not labelled or found.factor.name == labelled.factor][:1]
    wide = [structure.structure(found, labelled, summary) for found in plotted]
    wide += [structure.names_by_component(found) for found in shown if found.profile is None][:1]
    limits = {"iterations": summary.get("iteration_limit", summary["iterations"]), "tol": summary["tol"]}
    details = [settings_section(summary["settings"] | limits), _jobs(summary["costs"])]
    cautions = "".join(f"<li>{escape(each)}</li>" for each in findings.cautions(summary, surveys, sample))
    lead = f'<div class="verdict"><p>{escape(findings.verdict(summary))}</p><ul>{cautions}</ul></div>'
    return page(
        f"{summary['model']} of {data_name(summary)}",
        data_size(summary),
        _figures(summary),
        lead + cards + "".join(panels([each]) for each in wide) + panels(pictures) + panels(details),
    )


def _place(found: Survey, summary: Summary) -> int:
    """Side data says most about a component, and the rows least, unless they are one of a tensor's equals."""
    if "main_factors" in summary:
        return {None: 0, 0: 2}.get(found.mode.number, 1)
    return 0 if found.mode.of_tensor else (found.factor.name == SCORES) + 2 * (found.mode.number == 0)


def _figures(summary: Summary) -> dict[str, str]:
    """The fit's own loss comes first."""
    settings, more, figures = summary["settings"], cast(dict[str, Any], summary), {}
    if summary.get("held_out"):
        figures["Held-out RMSE"] = f"{summary['held_out'][-1]:.4g}"
        if "held_out_baseline" in summary:
            figures["The mean's"] = f"{summary['held_out_baseline']:.4g}"
    if more.get("validation"):
        figures["Held-out NDCG"] = f"{max(trial['ndcg'] for trial in more['validation']):.4g}"
    if settings.get("loss") == "kl":
        penalised = " and penalties" * bool(settings.get("l1") or settings.get("l2"))
        figures[f"KL divergence{penalised}"] = f"{summary['history'][-1]:,.7g}"
    else:
        figures["Relative error"] = f"{summary['relative_error']:.4g}"
        if "baseline_error" in summary:
            figures.setdefault("The mean's", f"{summary['baseline_error']:.4g}")
    if "labels" in summary:
        figures |= {name.upper(): f"{summary['labels'][name]:.3f}" for name in ("nmi", "ari")}
    ending = "Iterations to converge" if summary["converged"] else "Iterations, not converged"
    return figures | {"Rank": str(settings["rank"]), ending: f"{summary['iterations']:,}"}


def _weights(surveys: list[Survey]) -> np.ndarray:
    """The norm of each component's term in the approximation of the main data."""
    main = [s.lengths for s in surveys if s.mode.number is not None]
    return np.prod(main, axis=0)


def _components(title: str, surveys: list[Survey], summary: Summary | None) -> str:
    """Without a summary, they are the clusters of one mode."""
    count, cards = min(len(found.top) for found in surveys), []
    weights = _weights(surveys) if summary else None
    stability = (summary or {}).get("stability")
    for k in range(min(count, MOST_COMPONENTS)):
        facts = "" if weights is None else f"weight {_rounded(weights[k])}"
        facts += f", stability {stability[k]:.2f}" if stability else ""
        heading = f"<h3>{'Component' if summary else 'Cluster'} {k}<small>{facts}</small></h3>"
        lists = "".join(_mode(found, k, leads=found is surveys[0]) for found in surveys)
        cards.append(f'<article style="{plots.hue(k)}">{heading}{lists}</article>')
    note = "The names that set each one apart from the others. A longer bar is more distinctive."
    if any(found.bottom for found in surveys):
        note = "Each runs from the names at + to those at −. Like signs in two modes raise a prediction."
    if count > MOST_COMPONENTS:
        note += f" These are the first {MOST_COMPONENTS} of {count:,}; top.csv has them all."
    return section(title, note, f'<div class="cards">{"".join(cards)}</div>')


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= value < 1e7 else f"{value:.3g}"


def _mode(found: Survey, k: int, leads: bool) -> str:
    heading = f"<h4>{escape(found.mode.name)} ({escape(found.factor.name)})</h4>"
    if found.profile is not None:
        (low, high), edges = found.profile[:, :, k], found.mode.names_at(np.array([0, found.mode.size - 1]))
        heading += plots.profile(low, high, edges[0], edges[1], f"Component {k} along {found.mode.name}")
        leads = False
    ends = [end[k] for end in (found.top, found.bottom) if end and len(end[k].rows)]
    if not ends:
        return f"{heading}<p><small>Nothing stands out.</small></p>"
    count = (BARS if leads else FURTHER_NAMES + 2 * bool(found.bottom)) // (2 if found.bottom else 1)
    best = ends[0].scores[0] if leads else None
    signs = ["−+"[bool(end.values[0] > 0)] * bool(found.bottom) for end in ends]
    return heading + "".join(
        f'<div class="end"><i>{sign}</i>{_names(found, end, count, best)}</div>'
        for sign, end in zip(signs, ends, strict=True)
    )


def _names(found: Survey, top: Top, count: int, best: float | None) -> str:
    """As bars beside the `best` score, or else in a line."""
    names = found.mode.names_at(top.rows[:count])
    if best:
        return f"<ol>{''.join(map(bar, names, top.scores / best))}</ol>"
    return f"<p>{' · '.join(map(name_tag, names))}</p>"


def _curves(summary: Summary) -> Iterator[str]:
    history, note = summary["history"], "The objective after each iteration"
    if "closing_epochs" in summary and len(history) > 1:  # its last value is that of the finished model
        history, note = (
            history[:-1],
            "The objective as each epoch met it, before the last and the closing ones",
        )
    steep = 0 < STEEP * min(history) < max(history)
    note += f"{', on a logarithmic scale' * steep}."
    yield section("Convergence", note, plots.line(history, "iteration", "objective", steep))
    if errors := summary.get("held_out"):
        note = "The RMSE on entries that the fit had not yet seen."
        yield section("Held-out error", note, plots.line(errors, "epoch", "RMSE"))


def _jobs(costs: dict[str, dict[str, float]]) -> str:
    ranked = sorted(costs.items(), key=lambda item: -item[1]["seconds"])
    others: dict[str, dict[str, float]] = {}
    for label, cost in ranked[MOST_JOBS:]:
        total = others.setdefault(f"{label.partition(':')[0]}: others", dict.fromkeys(cost, 0))
        total.update({name: total[name] + amount for name, amount in cost.items()})
    rows = [
        (_shortened(label), f"{cost['jobs']:,}", f"{cost['seconds']:,.3f}", format_size(cost["shuffled"]))
        for label, cost in [*ranked[:MOST_JOBS], *others.items()]
    ]
    content = table(("Job", "Runs", "Seconds", "Shuffled"), rows)
    return section("Jobs", "Where the time went, and what passed from maps to reduces.", content)


def _shortened(label: str) -> str:
    return label if len(label) <= JOB_LABEL else f"{label[: JOB_LABEL - 1]}…"
