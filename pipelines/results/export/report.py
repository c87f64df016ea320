"""report.html: one page about a fit, which needs no other file."""

from html import escape

import numpy as np

from matrixops.budget import format_size
from pipelines.results.export import plots
from pipelines.results.export.components import Survey, by_mode
from pipelines.results.export.factors import Factor
from pipelines.results.export.page import (
    bar,
    data_name,
    data_size,
    page,
    panels,
    section,
    settings_section,
    table,
)
from pipelines.summary import Summary, shortcoming

MOST_COMPONENTS = 48
BARS = 8
FURTHER_NAMES = 4
STEEP = 30  # a fall by this factor would flatten the rest of a linear plot
MOST_JOBS = 6
JOB_LABEL = 44  # characters


def report(summary: Summary, surveys: list[Survey], cores: list[Factor]) -> str:
    """`cores` are the factors that link components to components, such as S."""
    shown = by_mode(surveys)
    if cores:  # each mode has clusters of its own
        cards = "".join(_components(f"Clusters by {found.mode.name}", [found], None) for found in shown)
    else:
        cards = _components("Components", shown, _weights(shown, summary)) if shown else ""
    pictures = [
        _convergence(summary),
        *([_held_out(summary["held_out"])] if summary.get("held_out") else []),
        *(_core(core, surveys) for core in cores),
        *(
            _sizes(found, sizes, found if cores else shown[0])
            for found in surveys
            if (sizes := summary["clusters"].get(found.factor.name))
        ),
    ]
    details = [settings_section(summary["settings"] | {"tol": summary["tol"]}), _jobs(summary["costs"])]
    title = f"{summary['model']} of {data_name(summary)}"
    return page(
        title,
        ". ".join(filter(None, [data_size(summary), shortcoming(summary)])),
        _figures(summary),
        cards + panels(pictures) + panels(details),
    )


def _figures(summary: Summary) -> dict[str, str]:
    ending = "Iterations to converge" if summary["converged"] else "Iterations, not converged"
    figures = {"Rank": str(summary["settings"]["rank"]), ending: f"{summary['iterations']:,}"}
    figures["Relative error"] = f"{summary['relative_error']:.4g}"
    return figures | ({"Held-out RMSE": f"{summary['held_out'][-1]:.4g}"} if summary.get("held_out") else {})


def _weights(surveys: list[Survey], summary: Summary) -> np.ndarray:
    """The norm of each component's term in the approximation of the main data."""
    main = [s.lengths for s in surveys if s.factor.name in summary.get("main_factors", [s.factor.name])]
    return np.prod(main, axis=0)


def _components(title: str, surveys: list[Survey], weights: np.ndarray | None) -> str:
    count = min(len(found.top) for found in surveys)
    cards = []
    for k in range(min(count, MOST_COMPONENTS)):
        weight = "" if weights is None else f"weight {_rounded(weights[k])}"
        heading = f"<h3>{'Cluster' if weights is None else 'Component'} {k}<small>{weight}</small></h3>"
        lists = "".join(_names(found, k, leads=found is surveys[0]) for found in surveys)
        cards.append(f'<article class="{plots.hue(k)}">{heading}{lists}</article>')
    note = "The names that set each one apart from the others. A longer bar is more distinctive."
    if any(found.profile is not None for found in surveys):
        note = "Each one's profile along each mode, and the names that set it apart from the others."
    if count > MOST_COMPONENTS:
        note += f" These are the first {MOST_COMPONENTS} of {count:,}; top.csv has them all."
    return section(title, note, f'<div class="cards{" few" * (count < 4)}">{"".join(cards)}</div>')


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= value < 1e7 else f"{value:.3g}"


def _names(found: Survey, k: int, leads: bool) -> str:
    names, scores = found.names(k), found.top[k].scores.tolist()
    heading = f"<h4>{escape(found.mode.name)} ({escape(found.factor.name)})</h4>"
    if found.profile is not None:
        low, high = found.profile[:, :, k]
        heading += plots.profile(low, high, f"Component {k} along {found.mode.name}")
    elif leads and names:
        bars = (bar(name, score / scores[0]) for name, score in zip(names[:BARS], scores, strict=False))
        return f"{heading}<ol>{''.join(bars)}</ol>"
    listed = ", ".join(f"<bdi>{escape(name)}</bdi>" for name in names[:FURTHER_NAMES])
    return f"{heading}<p>{listed or '<small>Nothing stands out.</small>'}</p>"


def _convergence(summary: Summary) -> str:
    history = summary["history"]
    steep = 0 < STEEP * min(history) < max(history)
    plot = plots.line(range(1, len(history) + 1), history, "iteration", "objective", logarithmic=steep)
    note = f"The objective after each iteration{', on a logarithmic scale' if steep else ''}."
    return section("Convergence", note, plot)


def _held_out(errors: list[float]) -> str:
    plot = plots.line(range(1, len(errors) + 1), errors, "epoch", "RMSE")
    return section("Held-out error", "The RMSE on entries that the fit had not yet seen.", plot)


def _core(core: Factor, surveys: list[Survey]) -> str:
    values = core.stored.array(core.store)[:MOST_COMPONENTS, :MOST_COMPONENTS]
    rows, columns = (f"{found.mode.name} cluster" for found in (surveys[0], surveys[-1]))
    note = f"How strongly each pair of clusters goes together, from 0 (faint) to {np.abs(values).max():.4g}."
    return section(f"Blocks ({core.name})", note, plots.heat_map(values, rows, columns))


def _sizes(found: Survey, sizes: list[int], captions: Survey) -> str:
    bars = "".join(
        bar(f"{k}: {', '.join(captions.names(k)[:3])}", size / max(*sizes, 1), f"{size:,}", plots.hue(k))
        for k, size in enumerate(sizes[:MOST_COMPONENTS])
    )
    note = f"Each {found.mode.name} counts for its largest component in {found.factor.name}."
    if unlabelled := found.mode.size - sum(sizes):
        note += f" Without any: {unlabelled:,}."
    return section(f"Cluster sizes by {found.mode.name}", note, f'<ol class="sizes">{bars}</ol>')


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
