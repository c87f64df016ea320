"""A comparison of ranks, as a page and for the terminal."""

from typing import Any, NotRequired, TypedDict

from pipelines.results.export import plots
from pipelines.results.export.page import data_name, data_size, page, panels, section, settings_section, table
from pipelines.summary import Summary


class Score(TypedDict):
    rank: int
    iterations: int
    converged: bool
    held_out_error: float
    held_out_rmse: NotRequired[float]


class RanksSummary(Summary):
    ranks: list[int]
    scores: list[Score]
    suggested_rank: int


def rank_report(summary: RanksSummary) -> str:
    ranks, suggested = summary["ranks"], summary["suggested_rank"]
    errors, chosen = [score["held_out_error"] for score in summary["scores"]], ranks.index(suggested)
    plot = plots.line(ranks, errors, "rank", "held-out error", chosen)
    parts = [
        section("Held-out error", "Relative, on cells that no fit saw. The ring marks the suggestion.", plot),
        section(
            "Fits", " ".join(_cautions(summary)) or "Each has a report in ranks/.", table(*_table(summary))
        ),
        settings_section(summary["settings"] | {"iterations": summary["iterations"], "tol": summary["tol"]}),
    ]
    figures = {"Suggested rank": str(suggested), "Its held-out error": f"{errors[chosen]:.4g}"}
    title = f"Ranks for {summary['settings']['task']} of {data_name(summary)}"
    return page(title, data_size(summary), figures, panels(parts))


def rank_lines(summary: RanksSummary) -> list[str]:
    headings, rows = _table(summary)
    lines = ["  ".join(map(str.rjust, row, map(len, headings))) for row in [headings, *rows]]
    return [*lines, *_cautions(summary), f"Suggested rank: {summary['suggested_rank']}"]


def _table(summary: RanksSummary) -> tuple[list[str], list[list[str]]]:
    headings = {"rank": "Rank", "held_out_error": "Held-out error", "held_out_rmse": "Held-out RMSE"}
    headings |= {"iterations": "Iterations", "converged": "Converged"}
    shown = [key for key in headings if key in summary["scores"][0]]
    return [headings[key] for key in shown], [
        [_cell(dict(score)[key]) for key in shown] for score in summary["scores"]
    ]


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return str(value) if isinstance(value, int) else f"{value:#.5g}"


def _cautions(summary: RanksSummary) -> list[str]:
    if min(score["held_out_error"] for score in summary["scores"]) >= 1:
        return ["No rank predicts the held-out cells better than zeros do."]
    if summary["suggested_rank"] == summary["ranks"][-1]:
        return ["The error is still falling at the largest rank. Add larger ones to --ranks."]
    return []
