"""A comparison of ranks, as a page and for the terminal."""

from typing import Any, NotRequired, TypedDict

from matrixops.runs.folder import RANKS, RESULT
from pipelines.results.export import plots
from pipelines.results.export.page import data_name, data_size, page, panels, section, settings_section, table
from pipelines.summary import Summary


class Score(TypedDict):
    rank: int
    iterations: int
    converged: bool
    held_out_error: float
    held_out_rmse: NotRequired[float]
    stability: NotRequired[float]  # the mean cosine of the components of fits from different starts
    score: NotRequired[float]  # the one of Evaluate that the settings name, and its baseline's
    baseline: NotRequired[float]


class RanksSummary(Summary):
    ranks: list[int]
    scores: list[Score]
    suggested_rank: int


def rank_report(summary: RanksSummary) -> str:
    ranks, suggested = summary["ranks"], summary["suggested_rank"]
    errors, chosen = [s.get("score", s["held_out_error"]) for s in summary["scores"]], ranks.index(suggested)
    name = summary["settings"].get("score", "error")
    plot = plots.choices(ranks, errors, "rank", f"held-out {name}", chosen)
    note = "Relative, on cells that no fit saw." if name == "error" else "As Evaluate scores it."
    fits = table(*_table(summary), links=[f"../{RANKS}/{rank}/{RESULT}/report.html" for rank in ranks])
    parts = [
        section(f"Held-out {name}", f"{note} The ring marks the suggestion.", plot),
        section("Fits", " ".join([*_cautions(summary), "Each rank leads to its own report."]), fits),
        settings_section(summary["settings"] | {"iterations": summary["iterations"], "tol": summary["tol"]}),
    ]
    figures = {"Suggested rank": str(suggested), f"Its held-out {name}": f"{errors[chosen]:.4g}"}
    title = f"Ranks for {summary['settings']['task']} of {data_name(summary)}"
    return page(title, data_size(summary), figures, panels(parts))


def rank_lines(summary: RanksSummary) -> list[str]:
    headings, rows = _table(summary)
    lines = ["  ".join(map(str.rjust, row, map(len, headings))) for row in [headings, *rows]]
    return [*lines, *_cautions(summary), f"Suggested rank: {summary['suggested_rank']}"]


def _table(summary: RanksSummary) -> tuple[list[str], list[list[str]]]:
    headings = {"rank": "Rank", "held_out_error": "Held-out error", "held_out_rmse": "Held-out RMSE"}
    if name := summary["settings"].get("score"):
        headings = {"rank": "Rank", "score": f"Held-out {name}", "baseline": "Its baseline"}
    headings |= {"stability": "Stability", "iterations": "Iterations", "converged": "Converged"}
    shown = [key for key in headings if key in summary["scores"][0]]
    return [headings[key] for key in shown], [
        [_cell(dict(score)[key]) for key in shown] for score in summary["scores"]
    ]


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return str(value) if isinstance(value, int) else f"{value:#.5g}"


def _cautions(summary: RanksSummary) -> list[str]:
    if name := summary["settings"].get("score"):
        sign = -1 if name == "rmse" else 1
        if all(sign * score["score"] <= sign * score["baseline"] for score in summary["scores"]):
            return ["No rank beats the baseline."]
    elif min(score["held_out_error"] for score in summary["scores"]) >= 1:
        return ["No rank predicts the held-out cells better than a constant does."]
    if summary["suggested_rank"] == summary["ranks"][-1]:
        return ["The error is still falling at the largest rank. Add larger ones to --ranks."]
    if summary["suggested_rank"] == summary["ranks"][0] > 1:
        return ["The smallest rank is the best here. Add smaller ones to --ranks."]
    return []
