"""A copy of a model that can give probabilities."""

from __future__ import annotations

import dataclasses
import logging
import shutil
from typing import Any

import numpy as np

from hetdex_cnn.aliases import PathLike, Progress, no_progress
from hetdex_cnn.cutouts.selection import Selection
from hetdex_cnn.errors import InputError
from hetdex_cnn.labels.tables import read_labels
from hetdex_cnn.model import folder as stored
from hetdex_cnn.model.ensemble import Model
from hetdex_cnn.model.familiarity import fit_limits
from hetdex_cnn.model.inputs import standardise
from hetdex_cnn.model.locate import load_model
from hetdex_cnn.provenance import provenance
from hetdex_cnn.report.classification import reliability_figure
from hetdex_cnn.report.drawing import save
from hetdex_cnn.stats.calibration import FEWEST, REGIMES, calibration_of, fit_calibration, probabilities
from hetdex_cnn.training.sample import labelled_candidates, load_sample
from hetdex_cnn.util.outputs import new_folder
from hetdex_cnn.workflows.outputs import check_output

log = logging.getLogger(__name__)


def calibrate(
    source: Any,
    labels: Any,
    output: PathLike,
    model: Any = None,
    *,
    device: str | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
    progress: Progress = no_progress,
    **selection: Any,
) -> Model:
    """Write a copy of ``model`` that is calibrated on a labelled sample, and return it.

    The sample must not have been chosen by how its cutouts look. ``labels`` has ``label``, or the
    volunteers' ``dee_prob`` as a soft label; the probability is then that of a vote to keep. Rows that
    the model trained on are left out. Status bit 32 then marks cutouts unlike this sample.
    """
    path, known = (
        check_output(output, overwrite, folder=True, inputs=[source]),
        read_labels(labels, soft=True),
    )
    if known.by_eye:
        raise InputError(
            f"{known.table.origin} comes from `label`, which drops the doubtful sources, so it would promise "
            "more purity than there is. Calibrate on a follow-up sample, on injected sources, or on all "
            "voted sources with their dee_prob."
        )
    with labelled_candidates(source, known, Selection(**selection)) as candidates:
        chosen = load_model(model, device=device, simulated=candidates.simulated)
        sample = load_sample(candidates, known, chosen.request, jobs, progress)
    seen = stored.trained_on(chosen, sample.cutouts)
    if seen is None:
        log.warning(
            "the rows that %s trained on are unknown: make sure that none is in this sample", chosen.name
        )
    elif seen.any():
        log.info("%s rows that the model trained on are left out", f"{seen.sum():,}")
        sample = sample[~seen]
    score = chosen.predict(sample.cutouts, jobs)[0]
    calibration = fit_calibration(score, sample.label, sample.sn, sample.redshift)
    if calibration is None:
        raise InputError(
            f"Of {len(score):,} rows that the model never trained on, no S/N regime has {FEWEST} real and "
            f"{FEWEST} false ones. Each row needs an sn of 4.8 or more."
        )
    for regime in set(REGIMES) - set(calibration):
        log.warning("too few rows of a class at %s S/N, which stays uncalibrated", regime)
    made = provenance({"source": source, "labels": labels, **selection}, simulated=sample.cutouts.simulated)
    card = {
        **(chosen.card or {**made, "simulated": False}),
        "calibration": calibration,
        "calibrated_on": {**made, "rows": len(score), "model": chosen.name},
        "familiar": fit_limits(standardise(sample.cutouts.images[np.isfinite(score)])[0]),
    }
    with new_folder(path, stored.CONTENTS) as partial:
        stored.write_model(partial, dataclasses.replace(chosen, card=card))
        chance = probabilities(calibration_of(card, path.name), score, sample.sn)[0]
        save(
            reliability_figure(chance, sample.label, sample.sn),
            partial / stored.RELIABILITY,
            sample.cutouts.simulated,
        )
        for name in (stored.SPLIT, stored.SCATTER, stored.SEEDS):
            if chosen.folder and (original := chosen.folder / name).exists():
                (shutil.copytree if original.is_dir() else shutil.copyfile)(original, partial / name)
    return load_model(path)
