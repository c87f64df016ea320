"""New data that was measured on only some of a model's columns."""

import logging

import numpy as np

from matrixops.errors import Refusal
from matrixops.expressions import Expr, elementwise
from matrixops.ingest.weighting import Weighting
from pipelines.models.base import Model, Solution

log = logging.getLogger("factorflow")

LEAST_COVERAGE = 0.1


def coverage(model: Model, fit: Solution, measured: Expr) -> Expr:
    """The share of a component's weight that lies in the measured columns, averaged over the components."""
    weights = abs(model.bases(fit)[0])
    totals = weights.sum(0)
    return ((weights * measured).sum(0) / totals).sum() / (totals > 0).sum()


def as_part(X: Expr, measured: np.ndarray, share: float, weighting: Weighting | None) -> Expr:
    """X as that part of whole rows. A weighting has scaled each row as if the part were all of it."""
    found = f"The data has {measured.sum():,} of the model's {len(measured):,} columns"
    found += f", which hold {share:.1%} of its weight."
    if share < LEAST_COVERAGE:
        raise Refusal(f"{found}\nThat is too little to place its rows. Fit a model to the shared columns.")
    log.warning("%s The others count as not measured.", found)
    if weighting and weighting.name == "lognorm":
        return elementwise("log1p", "log1p({})", elementwise("expm1", "expm1({})", X) * share)
    return X * share**0.5 if weighting and weighting.name == "tfidf" else X
