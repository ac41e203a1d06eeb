"""A release's cuts and weights, applied to planted lines."""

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
from hetdex_cnn.injection.function import Completeness, SmoothShare, in_gaps
from hetdex_cnn.injection.stored import Injections
from hetdex_cnn.instrument.limits import flux_limit
from hetdex_cnn.model.ensemble import Model
from hetdex_cnn.scoring.run import score_targets
from hetdex_cnn.survey.catalog import FIELDS, read_catalog
from hetdex_cnn.survey.constants import SN_LIMIT, redshift
from hetdex_cnn.survey.selection import CUT_COLUMNS, paper_cuts
from hetdex_cnn.tableio.where import Condition

#: The fewest detected lines that give a function, and the number that gives it to about two points.
FEWEST_LINES, ADVISED_LINES = 200, 3000
#: The catalog's columns that tell where a line lies, and not what it is like.
_OF_THE_PLACE = ("shotid", "ra", "dec", "flux_noise_1sigma")
#: All the catalog's columns that a planted line has. Its continuum is only the sky's, so that is not one.
_PLANTED_COLUMNS = ("sn", "chi2", "wave", "z_hetdex", "linewidth", "flux", *_OF_THE_PLACE)
#: Each name that a condition may have for one of those, and our own.
_SPELLINGS = {name: name for name in _PLANTED_COLUMNS} | {
    alias: name for name in ("wave", "linewidth", "ra", "dec") for alias in FIELDS[name].aliases
}
#: The default cuts of earlier versions' releases, by the names that those recorded.
_EARLIER_CUTS = {"1.9 < z < 3.5": "(z_hetdex > 1.9) & (z_hetdex < 3.5)"}
#: Gaps in wavelength are looked for in every Å of this range, with so many lines.
_SEARCHED_WAVES, _PROBING_LINES = (3000, 6000), 200


@dataclass(frozen=True)
class CatalogCuts:
    """The cuts that chose a release's rows, before any score. Without a release there are none."""

    #: The names of the default cuts that the release made.
    defaults: Sequence[str] = ()
    where: str | None = None
    #: For columns of ``where``, the size of the catalog's unit in ours.
    scales: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, summary: Mapping[str, Any]) -> CatalogCuts:
        """Those of a ``release.json``. A ``where`` that a planted line cannot meet is refused."""
        where = json.loads(summary["options"]).get("where")
        # The first entry counts the input's rows, and the last its distinct ids.
        made = [cut["cut"] for cut in summary["cuts"][1:-1] if cut["applied"]]
        if where is None:
            return cls(made)
        try:
            names = Condition(where, _SPELLINGS).names
        except InputError as error:
            raise InputError(
                f"The release was cut by {where!r}, which cannot be applied to planted lines: they have only "
                f"{', '.join(_PLANTED_COLUMNS)}. Make a release without the other columns' cuts, and allow "
                "for those in the random catalog."
            ) from error
        if of_the_place := [name for name in names if _SPELLINGS[name] in _OF_THE_PLACE]:
            warn(
                f"the release is cut on {', '.join(of_the_place)}, which the function does not depend on. "
                "Trials that fail count as lost, so let the random catalog cover all that the trials do"
            )
        return cls(made[:-1], where, summary.get("where_scales", {}))

    def masks(self, trials: Mapping[str, Array]) -> dict[str, Array]:
        """Which detected trials pass each of the cuts that a planted line can meet, by the cut's name."""
        ours = {**trials, "z_hetdex": redshift(trials["wave"]), "flux_noise_1sigma": trials["noise"]}
        catalog = read_catalog({name: ours[name] for name in ("detectid", *_PLANTED_COLUMNS)}, CUT_COLUMNS)
        passes = {cut.name: cut.passes for cut in paper_cuts(catalog) if cut.passes is not None}
        passes |= {name: catalog.table.meets(where) for name, where in _EARLIER_CUTS.items()}
        masks = {name: passes[name] for name in self.defaults if name in passes}
        if self.where is not None:
            condition = Condition(self.where, _SPELLINGS)
            masks[self.where] = condition(lambda name: ours[_SPELLINGS[name]] / self.scales.get(name, 1))
        return masks

    def passes(self, trials: Mapping[str, Array]) -> Array:
        """Which detected trials pass all the `masks`."""
        return np.logical_and.reduce([np.ones(len(trials["wave"]), bool), *self.masks(trials).values()])

    def gaps(self, passing: Mapping[str, Array]) -> list[tuple[float, float]]:
        """The ranges of wavelength where no line can pass. No smooth curve could follow their edges.

        They are found by moving some of the ``passing`` trials to every wavelength.
        """
        edges = np.arange(_SEARCHED_WAVES[0], _SEARCHED_WAVES[1] + 1.0)
        centres = (edges[:-1] + 0.5).astype(np.float32)
        some = np.linspace(0, len(passing["wave"]) - 1, _PROBING_LINES).astype(int)
        moved = {name: np.repeat(values[some], len(centres)) for name, values in passing.items()}
        moved["wave"] = np.tile(centres, len(some))
        closed = ~self.passes(moved).reshape(len(some), -1).any(axis=0)
        steps = edges[np.diff(closed, prepend=False, append=False)].tolist()
        return list(zip(steps[::2], steps[1::2], strict=True))


@dataclass(frozen=True)
class Rule:
    """What a detected line counts for: 1 or 0 by a threshold on ``column``, or else that column's value.

    One that fails the ``catalog_cuts`` counts for nothing.
    """

    column: str
    threshold: float | None = None
    #: A threshold for each of the release's slices of redshift, in place of the one.
    slice_thresholds: Mapping[str, float] = field(default_factory=dict)
    #: The release's cuts that the calibration's sample went through.
    cuts: Sequence[str] = ()
    catalog_cuts: CatalogCuts = CatalogCuts()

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
        catalog_cuts = CatalogCuts() if summary is None else CatalogCuts.of(summary)
        if summary is not None and not weights and summary.get("cut_on") != PROBABILITY:
            return cls(SCORE, *_thresholds(summary), catalog_cuts=catalog_cuts)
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
        if weights:
            return cls(PROBABILITY, cuts=fit["cuts"], catalog_cuts=catalog_cuts)
        return cls(PROBABILITY, *_thresholds(summary), fit["cuts"], catalog_cuts)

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
            f"{folder} was scored by {summary.get('model')}, and {model.name} has other weights. Give "
            "the release's model in `model=`."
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
    found = {name: values[detected] for name, values in trials.items()}
    passes = rule.catalog_cuts.passes(found)
    if not passes.any():
        raise InputError(
            f"None of the {count:,} detected lines of {injections.path} passes the release's cuts, so there "
            "is no function to fit. Inject more lines, in the release's own shots."
        )
    gaps = rule.catalog_cuts.gaps({name: values[passes] for name, values in found.items()})
    fitted = ~in_gaps(found["true_wave"], gaps)
    if fitted.sum() < FEWEST_LINES:
        raise InputError(
            f"{injections.path} has too few detected lines at the wavelengths that the release keeps: "
            f"{fitted.sum():,}, where {FEWEST_LINES} are needed. Inject more lines."
        )
    applied = list(rule.catalog_cuts.masks(found))
    left_out = [name for name in rule.catalog_cuts.defaults if name not in applied]
    if left_out:
        warn(f"the function leaves out these cuts, which no planted line can meet: {', '.join(left_out)}")

    with select(injections.path, Selection(found["detectid"]), COLUMNS) as targets:
        values = score_targets(targets, model, [], options, Summary())[SCORE]
        if rule.column == PROBABILITY:
            columns = dict(targets.columns) | _fiber_columns(injections, targets.detectid)
            calibration = calibration_for(model, model.facts | targets.origin)
            probabilities = calibration.probabilities(values, columns, rule.cuts)
            values = probabilities.values
            for note in probabilities.notes:
                tell(note)
    kept = rule.apply(values, found["wave"]) * passes

    lines = {
        "wave": trials["true_wave"],
        "linewidth": trials["true_linewidth"],
        "seeing": trials["seeing"],
        "noise": trials["noise"],
    }
    lines["brightness"] = trials["true_flux"] / flux_limit(
        lines["noise"], lines["wave"], lines["linewidth"], sn_cut
    )
    kept_curve = SmoothShare.fit(
        {name: column[detected][fitted] for name, column in lines.items()}, kept[fitted]
    )
    function = Completeness(
        kept_curve,
        SmoothShare.fit(lines, detected),
        f"{rule} after the release's cuts" if applied else str(rule),
        sn_cut,
        float(np.median(lines["seeing"])),
        applied=applied,
        left_out=left_out,
        gaps=gaps,
    )
    if count < ADVISED_LINES:
        warn(
            f"only {count:,} trial lines were detected, so the errors are wide; {ADVISED_LINES:,} are advised"
        )
    return MeasuredSelection(function, lines, detected, kept, rule.is_cut)
