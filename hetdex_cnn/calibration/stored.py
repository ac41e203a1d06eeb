"""A calibration in a model's folder, in each version of that format."""

from __future__ import annotations

import functools
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import BadZipFile

import numpy as np

from hetdex_cnn.calibration.curve import chance
from hetdex_cnn.calibration.sample import Calibration, digest
from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.errors import ModelError
from hetdex_cnn.core.provenance import settings_of

if TYPE_CHECKING:
    from hetdex_cnn.model.ensemble import Model

FILE = "calibration.npz"
#: Versions 1 and 2 did not record a simulated sample's settings. They are taken to be the defaults of then.
_OLD_DEFAULTS = {
    "sparse": False,
    "real_fraction": 0.5,
    "artifact_fraction": 0.25,
    "artifact_tilt": 0.0,
    "seeing": 1.8,
    "sky": 1.0,
    "noise_excess": 1.04,
    "density": 1.0,
    "source_size": 1.0,
    "psf_beta": 3.9,
    "red_wing": 0.0,
}
#: The centres of version 1's bins of score, in log odds.
_OLD_BINS = np.linspace(-12, 12, 241)


def save_calibration(calibration: Calibration, folder: Path) -> dict[str, Any]:
    """Write the sample into a model's folder, and return the description that its card must hold."""
    curve = calibration.fit(("score", *calibration.measured)).curve
    np.savez_compressed(folder / FILE, **calibration.arrays(), guess=curve.coefficients)  # type: ignore[arg-type]
    is_repeats = calibration.kind == "repeats"
    shares = (
        curve(calibration.variables(calibration.score, calibration.measured))
        if is_repeats
        else calibration.label
    )
    real = round(float(np.nanmean(shares, dtype=float) * len(shares)))
    return {
        "version": 3,
        "made_of": calibration.made_of,
        "kind": calibration.kind,
        "simulated": bool(calibration.simulations),
        "simulations": list(calibration.simulations),
        "soft_labels": not is_repeats and bool(np.any(calibration.label % 1)),
        "rows": len(calibration.score),
        "classes": {"real": real, "false": len(calibration.score) - real},
        "shots": None if calibration.shot is None else int(calibration.shot.max()) + 1,
        "measurements": list(calibration.measured),
        "cuts": list(calibration.cuts),
        "sha256": calibration.sha256,
    }


def calibration_of(model: Model) -> Calibration:
    """A model's calibration, in whichever version it was stored."""
    description = model.card.get("calibration")
    if not description or ("version" in description and model.folder is None):
        raise ModelError(
            f"The model {model.name} has no calibration, so it gives no probabilities. Run `hetdex-cnn "
            "calibrate` on a random sample of the catalog, with its labels, its votes, or the table of "
            "`hetdex-cnn remeasure`."
        )
    if "version" not in description:
        return _from_histograms(
            description, bool(model.card.get("calibrated_on", model.card).get("simulated"))
        )
    if description["kind"] == "templates":
        raise ModelError(
            f"The model {model.name} was calibrated on injections, which give no probabilities: for a goal "
            f"of 80%, such purities were 49 to 94%. Run `hetdex-cnn calibrate` on it again, with `labels=`."
        )
    return _load(model.folder, json.dumps(description))


@functools.lru_cache(maxsize=4)
def _load(folder: Path, described: str) -> Calibration:
    """It is kept, so that a script that asks in a loop fits the curve only once."""
    description = json.loads(described)
    try:
        with np.load(folder / FILE) as stored:
            arrays = dict(stored)
    except (OSError, ValueError, EOFError, BadZipFile, zlib.error) as error:
        raise ModelError(f"{folder / FILE} is missing or damaged: {error}") from error
    guess = arrays.pop("guess", None)
    if digest(arrays) != description["sha256"]:
        raise ModelError(f"{folder / FILE} is not the calibration that the model's card describes.")
    measured = {name: arrays[name] for name in description["measurements"]}
    cuts = dict(zip(description["cuts"], arrays["cuts"], strict=True))
    if description["version"] == 2:
        return _migrated(arrays["score"], arrays["membership"][0], measured, cuts, description)
    rows = (arrays["score"], arrays["label"], arrays["weight"], arrays.get("shot"), measured, cuts)
    return Calibration(
        *rows,
        description["kind"],
        description["made_of"],
        description["simulations"],
        guess,
        arrays.get("doubt"),
    )


def _migrated(
    score: Array, label: Array, measured: dict[str, Array], cuts: dict[str, Array], old: Mapping[str, Any]
) -> Calibration:
    """A sample of version 1 or 2. Those called any column ``label`` the truth, and kept no shots."""
    kind = "labels" if old["kind"] == "truth" and not old["simulated"] else old["kind"]
    defaults = settings_of({"options": json.dumps(_OLD_DEFAULTS)})
    simulations = [defaults, None] if old["simulated"] else []
    weight = np.ones(len(score), np.float32)
    return Calibration(score, label, weight, None, measured, cuts, kind, old["made_of"], simulations)


def _from_histograms(stored: Mapping[str, Any], simulated: bool) -> Calibration:
    """Version 1 has histograms of the real and the false rows' scores, for each regime of S/N."""
    parts = []
    for regime, name in enumerate(("low", "high"), start=1):
        if name in stored:
            real, false = np.array(stored[name]["real"]), np.array(stored[name]["false"])
            classes = [(real, 1.0), (false, 0.0)]
            if stored["soft_labels"]:
                classes = [(real + false, real / np.maximum(real + false, 1e-9))]
            for counts, label in classes:
                bins = np.array(np.broadcast_arrays(chance(_OLD_BINS), label, regime), np.float32)
                parts.append(np.repeat(bins, np.rint(counts).astype(int), axis=1))
    score, label, regimes = np.hstack(parts)
    kind, labels = ("votes", "soft labels") if stored["soft_labels"] else ("truth", "labels")
    made_of = f"{len(score):,} {'simulated ' if simulated else ''}rows with {labels}, in format version 1"
    return _migrated(
        score, label, {"sn_regime": regimes}, {}, {"kind": kind, "simulated": simulated, "made_of": made_of}
    )
