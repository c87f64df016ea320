"""What summary.json says about a fit."""

from typing import Any, TypedDict

Modes = dict[str, tuple[str, int]]  # for each factor, whose ids its rows have: a matrix's folder, and a mode

SCORES = "scores"  # written beside the factors, by a model that scores every column
CANCELLING = -0.85  # the congruence at which two of CP's terms count as degenerate


class Summary(TypedDict, total=False):
    """The solver gives the errors, the loop adds how the fit went, and the export adds what it wrote."""

    factorflow: int  # the format's version
    model: str
    data: str
    origin: str  # the input that `data` came from, if that is the folder of an earlier task
    shape: list[int]
    entries: int
    settings: dict[str, Any]

    iterations: int
    iteration_limit: int
    converged: bool
    tol: float
    history: list[float]
    relative_error: float
    baseline_error: float  # the relative error of predicting the mean
    beats_baseline: bool
    held_out: list[float]  # the RMSE on a validation sample after each iteration
    held_out_baseline: float  # the RMSE of predicting the mean there
    scales: dict[str, list[float]]  # see Rule.scales
    label_weights: list[float]  # by which memberships are multiplied before the largest is taken
    stability: list[float]  # of each component of a consensus
    lowest_congruence: list[float]  # the cosine of each of CP's terms with the most opposed other one
    main_factors: list[str]  # of --data, where side data has others
    costs: dict[str, dict[str, float]]

    modes: Modes
    newest_checkpoint: int
    top: dict[str, list[list[str]]]
    clusters: dict[str, list[int]]
    labels: dict[str, Any]  # the scores against --labels, and what identifies those
    checksums: dict[str, str]  # of each factor's .npy
    files: dict[str, str | None]  # the checksum of each file of the result


def answers(summary: Summary, iterations: int, tol: float) -> bool:
    """Whether a fit with this limit and tolerance would end at that result."""
    stopped = summary["converged"] and summary["tol"] <= tol and summary["iterations"] < iterations
    return stopped or summary["iterations"] == iterations


def shortcoming(summary: Summary) -> str:
    """What every account of the fit must say, if anything."""
    if summary.get("beats_baseline", True):
        return _cancellation(summary)
    where = " on held-out entries" if "held_out_baseline" in summary else ""
    return f"This fit is no better{where} than predicting the mean. Check the data, or try another rank."


def _cancellation(summary: Summary) -> str:
    found = [str(k) for k, cosine in enumerate(summary.get("lowest_congruence", ())) if cosine < CANCELLING]
    if not found:
        return ""
    return (
        f"Components {', '.join(found[:-1])} and {found[-1]} largely cancel each other, so they mean little "
        "alone. Add --l2 or --nonnegative, or lower --rank."
    )
