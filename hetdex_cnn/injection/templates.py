"""Injections as a calibration's classes, and the checks that they suit a catalog."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.errors import InputError
from hetdex_cnn.injection import population
from hetdex_cnn.injection.stored import Injections
from hetdex_cnn.instrument.limits import flux_limit
from hetdex_cnn.summary import Note
from hetdex_cnn.util.arrays import first_few, match

#: The real class comes first.
CLASSES = ("line", "negative", "artifact")
#: The columns in which the lines are matched to the catalog.
MATCHED = ("sn", "wave", "linewidth")
_NAMES = {"line": "injected lines", "negative": "negative peaks", "artifact": "simulated artifacts"}
#: For each class: the fewest that are accepted, and the number that gives a purity to about two points.
FEWEST = {"line": 1000, "negative": 250, "artifact": 50}
ADVISED = {"line": 3000, "negative": 1000, "artifact": 300}
#: Nobody knows the real artifacts' mix. Each alternative keeps only some of the families.
_ARTIFACT_SETS = {
    "only detector faults": ("cosmic", "cosmic_masked", "hot_pixel", "hot_column", "charge_trap"),
    "only light from the sky": ("sky_residual", "meteor", "continuum"),
}
#: Nor is the number of faint lines known well. These alternatives multiply the fitted knee.
_KNEE_FACTORS = {"more faint lines": 1 / 1.5, "fewer faint lines": 1.5}
#: The continuum is evidence only if the closure test gives the catalog's to this share of its error.
_MOST_CONTINUUM_MISMATCH = 0.3
#: This share of a catalog's rows must lie in the shots for which the injections were made.
_LEAST_COVERED = 0.9


@dataclass(frozen=True)
class Templates:
    """A calibration's sample. A faint line may have several entries, and a bright one none."""

    score: Array
    #: Each entry's index in `CLASSES`.
    member: Array
    columns: dict[str, Array]
    #: For each alternative set of templates, the mask of its entries.
    variants: dict[str, Array]
    made_of: str


def suitable_trials(
    injections: Injections, detectid: Array, shotid: Array, wave: Array
) -> tuple[dict[str, Array], list[Note]]:
    """The detected trials in the shots of a catalog that has these columns, and notes on their number.

    Refuses the trials of other shots, and too few.
    """
    _require_same_shots(injections, detectid, shotid, wave)
    in_shots = (injections.trials["detected"] == 1) & np.isin(injections.trials["shotid"], shotid)
    trials = {name: values[in_shots] for name, values in injections.trials.items()}
    return trials, _require_enough(injections, _counts(trials))


def _counts(trials: Mapping[str, Array]) -> dict[str, int]:
    return {kind: int(np.count_nonzero(trials["kind"] == kind.encode())) for kind in CLASSES}


def make_templates(
    injections: Injections,
    trials: Mapping[str, Array],
    score: Array,
    catalog: Mapping[str, Array],
    catalog_score: Array,
) -> Templates:
    """Templates from `suitable_trials` with their scores, for a catalog with these columns and scores."""
    member = match(trials["kind"], np.array(CLASSES, trials["kind"].dtype))
    lines = np.flatnonzero((member == 0) & (trials["true_flux"] > 0))
    noise, flux, wave, width, line_sn = (
        trials[name][lines] for name in ("noise", "true_flux", "true_wave", "true_linewidth", "sn")
    )
    brightness = flux / flux_limit(noise, wave, width)
    knee = population.fit_knee(brightness, line_sn, score[lines], catalog["sn"], catalog_score)
    weights = population.sky_weights(brightness, line_sn, knee)
    fitted = {name: trials[name][lines] for name in MATCHED}
    copies = population.copies(population.like_catalog(weights, fitted, catalog, catalog_score))
    line_entries = np.repeat(np.arange(len(lines)), copies)
    entries = np.r_[lines[line_entries], np.flatnonzero(member > 0)]

    variants = {}
    for name, factor in _KNEE_FACTORS.items():
        change = (population.sky_weights(brightness, line_sn, knee * factor) / weights)[line_entries]
        variants[name] = np.ones(len(entries), bool)
        variants[name][: len(line_entries)] = population.copies(
            np.minimum(change / np.quantile(change, 0.9), 1)
        )
    for name, families in _ARTIFACT_SETS.items():
        in_set = np.isin(trials["family"][entries], np.array(families, trials["family"].dtype))
        if np.count_nonzero(in_set) >= FEWEST["artifact"] / 2:
            variants[name] = in_set | (member[entries] != CLASSES.index("artifact"))

    names = ["wave", "linewidth", *(["continuum", "continuum_err"] if _continuum_closes(injections) else [])]
    columns = {name: trials[name][entries] for name in names}
    # A negative peak stands for the positive one that has the same pixels, and so has that one's S/N.
    columns["sn"] = np.where(np.isnan(trials["mirrored_sn"]), trials["sn"], trials["mirrored_sn"])[entries]
    made_of = ", ".join(f"{count:,} {_NAMES[kind]}" for kind, count in _counts(trials).items())
    return Templates(score[entries], member[entries], columns, variants, made_of)


def _continuum_closes(injections: Injections) -> bool:
    mismatches = [closure["continuum_mismatch"] for closure in injections.closures]
    return all(value is not None and value < _MOST_CONTINUUM_MISMATCH for value in mismatches)


def _require_same_shots(injections: Injections, detectid: Array, shotid: Array, wave: Array) -> None:
    """Scores follow a night's seeing and noise, so other shots' trials would misstate the purity."""
    advice = "Other nights' conditions would misstate the purity. Run `hetdex-cnn inject` on this catalog."
    if not shotid.any():
        raise InputError(
            "The catalog records no shots, so it cannot be shown to suit the injections. Give its shotid, "
            "or `root=`."
        )
    sample = injections.sample
    is_covered = np.isin(shotid, sample["shotid"])
    if is_covered.mean() < _LEAST_COVERED:
        raise InputError(
            f"{1 - is_covered.mean():.0%} of the catalog's rows lie in shots for which {injections.path} "
            f"was not made: {first_few(np.unique(shotid[~is_covered]))}. {advice}"
        )
    row = match(sample["detectid"], detectid)
    shared = row >= 0
    # hetdex_api corrects some wavelengths by up to an Ångström.
    differs = (shotid[row[shared]] != sample["shotid"][shared]) | (
        np.abs(wave[row[shared]] - sample["wave"][shared]) > 4
    )
    if differs.sum() > 0.2 * shared.sum():
        raise InputError(
            f"{injections.path} was made in other shots of the same names: its detections are not this "
            f"catalog's. {advice}"
        )


def _require_enough(injections: Injections, counts: dict[str, int]) -> list[Note]:
    if lacking := [f"{counts[kind]:,} {_NAMES[kind]}" for kind in CLASSES if counts[kind] < FEWEST[kind]]:
        needed = ", ".join(f"{FEWEST[kind]:,} {_NAMES[kind]}" for kind in CLASSES)
        raise InputError(
            f"{injections.path} has too few detected trials in the catalog's shots: "
            f"{' and '.join(lacking)}. A calibration needs {needed}. Inject again, with `n=10000` and "
            "`negatives=1000` or more."
        )
    return [
        Note.warning(
            f"only {counts[kind]:,} {_NAMES[kind]} widen the purity's interval; {ADVISED[kind]:,} are advised"
        )
        for kind in CLASSES
        if counts[kind] < ADVISED[kind]
    ]
