"""The names of the columns that we write."""

from __future__ import annotations

SCORE, STATUS, DEE_MEAN = "cnn_score", "cnn_status", "dee_mean"
PROBABILITY, SCATTER = "cnn_prob", "cnn_score_err"
UPSTREAM_SCORE = "CNN_Score_2D_Spectra"


def from_model(name: str) -> bool:
    """Whether a column comes from the CNN, and so stands or falls with ``cnn_score``."""
    return name.startswith("cnn_")


#: The key, in provenance, of the fit behind ``cnn_prob``, as JSON.
PROBABILITY_FIT = "cnn_prob_fit"
