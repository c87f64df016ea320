"""A model's factors in the user's own tools: as data frames, and inside an AnnData."""

import warnings
from typing import Any

import numpy as np

from matrixops.errors import Refusal
from matrixops.ingest.legends import SAMPLE_MARK, Legend, locate
from matrixops.ingest.matching import KnownMode, align
from pipelines.results.fitted import Fitted
from pipelines.results.labels import clusters


def frame_of(fitted: Fitted, factor: str) -> Any:
    import pandas as pd

    if factor not in fitted.factors:
        raise Refusal(f"The model has the factors {', '.join(fitted.factors)}, and no {factor!r}.")
    values, ids = np.array(fitted.factors[factor]), fitted.ids[factor]
    headings = ["bias"] if factor.endswith("_bias") else [f"component_{k}" for k in range(values.shape[1])]
    frame = pd.DataFrame(values, pd.Index(ids, name="id"), headings)
    mode = next((mode for mode, own in enumerate(fitted.mode_ids) if own is ids), None)
    if mode == 0 and (samples := fitted.matrix.details.get("samples")):
        found = [
            max((each for each in samples if cell.startswith(each + SAMPLE_MARK)), key=len) for cell in ids
        ]
        frame.insert(0, "sample", pd.Categorical(found, samples))
    if mode is not None and fitted.display_names[mode] is not None:
        frame.insert(0, "name", fitted.display_names[mode])
    return frame


def annotate(fitted: Fitted, programs: np.ndarray, adata: Any, key: str, sample: str | None) -> None:
    """`programs` has a row for each column of the fit."""
    import pandas as pd

    cells = _places(fitted, 0, Legend.of(_cell_ids(fitted, adata.obs, sample)), "cells")
    ids = adata.var.get("gene_ids", adata.var.index)
    genes = _places(fitted, 1, Legend.of(list(map(str, ids)), list(map(str, adata.var.index))), "genes")
    of_rows = [name for name, own in fitted.ids.items() if own is fitted.mode_ids[0]]
    loadings = np.asarray(fitted.factors[(fitted.model.memberships or of_rows)[0]])[cells]
    if fitted.model.memberships:
        labels = np.where(cells < 0, -1, clusters(loadings, fitted.summary).filled(-1))
        adata.obs[f"{key}_cluster"] = pd.Categorical.from_codes(
            labels, list(map(str, range(loadings.shape[1])))
        )
    loadings[cells < 0] = np.nan
    adata.obsm[f"X_{key}"] = loadings
    adata.varm[key] = np.where(genes[:, None] < 0, 0, programs[genes, : loadings.shape[1]])
    adata.var[f"{key}_fitted"] = genes >= 0
    if absent := np.count_nonzero(cells < 0):
        message = (
            f"{absent:,} of {len(cells):,} cells were not in the fit, and get NaN. transform() places them."
        )
        warnings.warn(message, stacklevel=3)


def _cell_ids(fitted: Fitted, obs: Any, sample: str | None) -> list[str]:
    """As a fit of several samples spells them. AnnData's concat() may put the sample after the barcode."""
    barcodes, sample = list(map(str, obs.index)), sample or "sample"
    if (
        not (samples := fitted.matrix.details.get("samples"))
        or (locate(fitted.mode_ids[0], np.array(barcodes, object)) >= 0).any()
    ):
        return barcodes
    if sample not in obs and sample not in samples:
        raise Refusal(
            f"The fit has the samples {', '.join(samples)}. Give sample= one, or the column that has them."
        )
    own, found = set(fitted.mode_ids[0]), []
    for name, barcode in zip(
        map(str, obs[sample] if sample in obs else [sample] * len(obs)), barcodes, strict=True
    ):
        cell = f"{name}{SAMPLE_MARK}{barcode}"
        found.append(cell if cell in own else cell.removesuffix(f"-{name}").removesuffix(f"_{name}"))
    return found


def _places(fitted: Fitted, mode: int, legend: Legend, what: str) -> np.ndarray:
    """Each one's index in the model, or -1. A fit to an array without names has only positions to go by."""
    before = dict(enumerate(fitted.matrix.details.get("positions", ()))).get(mode, 0)
    known = KnownMode(fitted.mode_ids[mode], "drop", fitted.display_names[mode], before)
    is_unnamed = before or (known.is_numbered and known.names is None)
    places = align(Legend() if is_unnamed else legend, len(legend), True, known)[0]
    if places is not None and places.max(initial=-1) < 0:
        raise Refusal(
            f"None of these {what}, such as {legend.labels[0]}, is among the fit's, such as {known.ids[0]}."
        )
    return np.arange(len(legend)) if places is None else places
