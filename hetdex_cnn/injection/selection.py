"""A release's cut or weights, applied to planted lines."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hetdex_cnn.calibration.probability import calibration_for
from hetdex_cnn.calibration.purity import SLICES, redshift_bin
from hetdex_cnn.calibration.sample import COLUMNS
from hetdex_cnn.calibration.stored import calibration_of
from hetdex_cnn.core.aliases import Array, PathLike
from hetdex_cnn.core.arrays import match
from hetdex_cnn.core.errors import InputError, ModelError
from hetdex_cnn.core.files import require_file, user_path
from hetdex_cnn.core.notes import tell, warn
from hetdex_cnn.core.provenance import UNKNOWN, fit_behind
from hetdex_cnn.core.status import PROBABILITY, SCORE, Summary
from hetdex_cnn.cutouts.inputs import Selection, select
from hetdex_cnn.cutouts.stored_hdf5 import CUTOUT_INFO
from hetdex_cnn.cutouts.stream import RunOptions
from hetdex_cnn.hdf5.ranges import RangeFile
from hetdex_cnn.injection.function import Completeness, SmoothShare
from hetdex_cnn.injection.stored import Injections
from hetdex_cnn.instrument.limits import flux_limit
from hetdex_cnn.model.ensemble import Model
from hetdex_cnn.scoring.run import score_targets
from hetdex_cnn.survey.constants import SN_LIMIT, redshift

#: The fewest detected lines that give a function, and the number that gives it to about two points.
FEWEST_LINES, ADVISED_LINES = 200, 3000


@dataclass(frozen=True)
class Rule:
    """What a detected line counts for: 1 or 0 by a threshold on ``column``, or else that column's value."""

    column: str
    threshold: float | None = None
    #: A threshold for each of the release's slices of redshift, in place of the one.
    slice_thresholds: Mapping[str, float] = field(default_factory=dict)
    #: The release's cuts that the calibration's sample went through.
    cuts: Sequence[str] = ()

    @classmethod
    def of(
        cls,
        model: Model,
        threshold: float | None,
        release: PathLike | None,
        weights: bool,
    ) -> Rule:
        """The rule that `completeness`'s arguments ask for."""
        if threshold is not None:
            if release is not None or weights:
                raise InputError("`threshold=` has no use with `release=` or `weights=True`.")
            if not 0 <= threshold <= 1:
                raise InputError(f"`threshold=` must be 0 to 1, not {threshold}.")
            return cls(SCORE, threshold)
        summary = None if release is None else _read_release(release, model)
        if summary is not None and not weights and summary.get("cut_on") != PROBABILITY:
            return cls(SCORE, *_thresholds(summary))
        if not model.card.get("calibration"):
            raise ModelError(
                f"The model {model.name} has no calibration, so it gives no weights. Give `threshold=`, or "
                "calibrate it."
            )
        if summary is None:
            return cls(PROBABILITY)
        fit = fit_behind(summary)
        if "version" not in fit or fit["calibration"] != calibration_of(model).sha256[:16]:
            raise InputError(
                f"The cnn_prob of {release} is not that of {model.name}, but of another calibration or of "
                "hetdex_cnn before 0.3. Name its model with `model=`, or make the release again."
            )
        return (
            cls(PROBABILITY, cuts=fit["cuts"])
            if weights
            else cls(PROBABILITY, *_thresholds(summary), fit["cuts"])
        )

    @property
    def is_cut(self) -> bool:
        """Whether rows pass or fail a threshold, and are not only weighted."""
        return self.threshold is not None or bool(self.slice_thresholds)

    def __str__(self) -> str:
        if not self.is_cut:
            return f"the mean of {self.column}"
        limits = [f"{value:.4g} at {name}" for name, value in self.slice_thresholds.items()]
        return f"the share with {self.column} of at least {', '.join(limits) or f'{self.threshold:.4g}'}"

    def apply(self, values: Array, wave: Array) -> Array:
        """What lines with these ``values`` of the column count for. One with no value counts for nothing."""
        if not self.is_cut:
            return np.nan_to_num(values)
        lowest = np.full(len(values), np.inf if self.threshold is None else self.threshold, np.float32)
        bins = redshift_bin(redshift(wave))
        for name, threshold in self.slice_thresholds.items():
            lowest[(bins >= SLICES[name].start) & (bins < SLICES[name].stop)] = threshold
        return (values >= lowest).astype(np.float32)


def _read_release(folder: PathLike, model: Model) -> dict[str, Any]:
    path = user_path(folder)
    path = require_file(path / "release.json" if path.is_dir() else path)
    try:
        summary = json.loads(path.read_text())
        weights, options = summary["model_sha256"], json.loads(summary["options"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a release's summary: {error!r}") from error
    if weights not in (model.sha256, UNKNOWN):
        raise ModelError(
            f"{folder} was scored by {summary.get('model')}, not by {model.name}. Name that model with "
            "`model=`."
        )
    if others := [name for name in ("min_dee_mean", "min_p_conf") if options.get(name) is not None]:
        raise InputError(
            f"{folder} also cuts on {others[0].removeprefix('min_')}, which planted lines do not have. For "
            "the part of its selection that the score makes, give its threshold in `threshold=`."
        )
    return summary


def _thresholds(summary: Mapping[str, Any]) -> tuple[float | None, Mapping[str, float]]:
    return summary["threshold"], summary.get("slice_thresholds") or {}


@dataclass(frozen=True)
class MeasuredSelection:
    """The fitted function, and the trial lines behind it."""

    function: Completeness
    #: For every trial line: the function's `VARIABLES`, and the local ``noise``.
    lines: dict[str, Array]
    detected: Array
    #: What each of the detected lines counts for.
    kept: Array
    is_cut: bool


def _fiber_columns(injections: Injections, detectid: Array) -> dict[str, Array]:
    """``weight`` and ``apcor`` of detected trials, in the ratio that a catalog would give them."""
    with RangeFile(injections.path) as file:
        table = file.table(f"/{CUTOUT_INFO}", ["detectid", "weights"])
        stored = table.read(np.arange(table.nrows), "detectid", "weights")
    # A cutout's weights are already shares of their sum, the heaviest first.
    top_share = stored["weights"][match(detectid, stored["detectid"]), 0]
    return {"weight": top_share, "apcor": np.ones_like(top_share)}


def measure_selection(
    injections: Injections, model: Model, rule: Rule, sn_cut: float, options: RunOptions
) -> MeasuredSelection:
    """Score the detected trial lines, apply the rule, and fit the share that is kept."""
    if not SN_LIMIT <= sn_cut <= 10:
        raise InputError(f"`sn_cut=` must be {SN_LIMIT} to 10, not {sn_cut}.")
    # Where every fibre is masked there is no flux limit, and hetdex_api's completeness is 0.
    is_line = (injections.trials["kind"] == b"line") & (injections.trials["noise"] > 0)
    trials = {name: values[is_line] for name, values in injections.trials.items()}
    detected = (trials["detected"] == 1) & (trials["sn"] >= np.float32(sn_cut))
    count = np.count_nonzero(detected)
    if count < FEWEST_LINES:
        raise InputError(
            f"{injections.path} has too few detected lines: {count:,}, where {FEWEST_LINES} are needed and "
            f"{ADVISED_LINES:,} advised. Inject again, with `n=10000`."
        )
    with select(injections.path, Selection(trials["detectid"][detected]), COLUMNS) as targets:
        values = score_targets(targets, model, [], options, Summary())[SCORE]
        if rule.column == PROBABILITY:
            columns = dict(targets.columns) | _fiber_columns(injections, targets.detectid)
            calibration = calibration_for(model, model.facts | targets.origin)
            probabilities = calibration.probabilities(values, columns, rule.cuts)
            values = probabilities.values
            for note in probabilities.notes:
                tell(note)
    kept = rule.apply(values, trials["wave"][detected])

    lines = {
        "wave": trials["true_wave"],
        "linewidth": trials["true_linewidth"],
        "seeing": trials["seeing"],
        "noise": trials["noise"],
    }
    lines["brightness"] = trials["true_flux"] / flux_limit(
        lines["noise"], lines["wave"], lines["linewidth"], sn_cut
    )
    kept_curve = SmoothShare.fit({name: column[detected] for name, column in lines.items()}, kept)
    function = Completeness(
        kept_curve, SmoothShare.fit(lines, detected), str(rule), sn_cut, float(np.median(lines["seeing"]))
    )
    if count < ADVISED_LINES:
        warn(
            f"only {count:,} trial lines were detected, so the errors are wide; {ADVISED_LINES:,} are advised"
        )
    return MeasuredSelection(function, lines, detected, kept, rule.is_cut)
