"""Turns data as users have it into a blocked matrix or tensor. The steps are in pipeline.py."""

from matrixops.ingest.fingerprints import fingerprint
from matrixops.ingest.legends import ids, locate, mode_names
from matrixops.ingest.options import Needs, Reading
from matrixops.ingest.pipeline import ingest
from matrixops.ingest.preview import id_batches, input_modes
from matrixops.ingest.weighting import Weighting, weighting_of, whole_of

__all__ = [
    "Needs",
    "Reading",
    "Weighting",
    "fingerprint",
    "id_batches",
    "ids",
    "ingest",
    "input_modes",
    "locate",
    "mode_names",
    "weighting_of",
    "whole_of",
]
