"""Injections as a calibration's classes, and the checks that they suit a catalog."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.column_names import SCORE
from hetdex_cnn.errors import InputError
from hetdex_cnn.injection import mix, population
from hetdex_cnn.injection.stored import Injections
from hetdex_cnn.instrument.limits import flux_limit
from hetdex_cnn.summary import Note
from hetdex_cnn.survey.constants import SN_LIMIT
from hetdex_cnn.util.arrays import first_few, match

#: The real class comes first.
CLASSES = ("line", "negative", "artifact")
_NAMES = {"line": "injected lines", "negative": "negative peaks", "artifact": "simulated artifacts"}
#: For each class: the fewest that are accepted, and the number that gives a purity to about two points.
FEWEST = {"line": 1000, "negative": 200, "artifact": 50}
ADVISED = {"line": 3000, "negative": 1000, "artifact": 300}
#: Nobody knows the real artifacts' mix. Each alternative keeps only some of the families.
_ARTIFACT_SETS = {
    "only detector faults": ("cosmic", "cosmic_masked", "hot_pixel", "hot_column", "charge_trap"),
    "only light from the sky": ("sky_residual", "meteor", "continuum"),
}
#: Nor is the number of faint lines known well. These alternatives multiply the fitted knee.
_KNEE_FACTORS = {"more faint lines": 1 / 1.5, "fewer faint lines": 1.5}
#: Fewer of a catalog's rows cannot tell its proportions.
_FEWEST_ROWS = 200
#: This share of a catalog's rows must lie in the shots for which the injections were made.
_LEAST_COVERED = 0.9


@dataclass(frozen=True)
class Templates:
    """A calibration's sample. A trial may have several entries, or none."""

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


def make_templates(trials: Mapping[str, Array], score: Array, catalog: Mapping[str, Array]) -> Templates:
    """Templates, in a catalog's proportions, from `suitable_trials` and their scores.

    ``catalog`` holds the score and `mix.COLUMNS` of some of its rows.
    """
    catalog = _usable_rows(catalog)
    made_of = ", ".join(f"{count:,} {_NAMES[kind]}" for kind, count in _counts(trials).items())
    # A negative peak stands for the positive one that has the same pixels, and so has that one's S/N.
    sn = np.where(np.isnan(trials["mirrored_sn"]), trials["sn"], trials["mirrored_sn"])
    is_usable = (sn >= np.float32(SN_LIMIT)) & np.isfinite(score) & (trials["true_flux"] != 0)
    trials = {name: values[is_usable] for name, values in {**trials, "sn": sn, SCORE: score}.items()}
    member = match(trials["kind"], np.array(CLASSES, trials["kind"].dtype))

    by_flux, by_other_knees = _flux_weights(trials, member == 0, catalog)
    # Residuals of sky lines are counted by their wavelengths, and other artifacts cannot be.
    group = np.where(trials["family"] == b"sky_residual", len(CLASSES), member)
    weights = mix.fit_mix(trials, group, by_flux, catalog)
    entries = np.repeat(np.arange(len(member)), population.copies(weights * _scale(weights, member)))

    chances = {name: chance[entries] for name, chance in by_other_knees.items()}
    for name, families in _ARTIFACT_SETS.items():
        in_set = np.isin(trials["family"][entries], np.array(families, trials["family"].dtype))
        chances[name] = in_set | (member[entries] != CLASSES.index("artifact"))
    variants = {name: _in_proportion(chance, member[entries]) for name, chance in chances.items()}
    columns = {name: trials[name][entries] for name in mix.COLUMNS}
    return Templates(trials[SCORE][entries], member[entries], columns, variants, made_of)


def _usable_rows(catalog: Mapping[str, Array]) -> dict[str, Array]:
    is_usable = np.isfinite(catalog[SCORE]) & np.all([catalog[name] > 0 for name in mix.COLUMNS], axis=0)
    is_usable &= catalog["sn"] >= np.float32(SN_LIMIT)
    if is_usable.sum() < _FEWEST_ROWS:
        raise InputError(
            f"A calibration by injections is fitted to the catalog, and needs {_FEWEST_ROWS} of its rows "
            f"with a score, wave, linewidth and an sn of {SN_LIMIT} or more. There are {is_usable.sum()}."
        )
    return {name: values[is_usable] for name, values in catalog.items()}


def _flux_weights(
    trials: Mapping[str, Array], is_line: Array, catalog: Mapping[str, Array]
) -> tuple[Array, dict[str, Array]]:
    """Weights that give the lines the sky's fluxes; and for each other knee, each trial's chance to stay."""
    lines = {name: values[is_line] for name, values in trials.items()}
    brightness = lines["true_flux"] / flux_limit(lines["noise"], lines["true_wave"], lines["true_linewidth"])
    knee = population.fit_knee(brightness, lines["sn"], lines[SCORE], catalog["sn"], catalog[SCORE])
    weights = np.ones(len(is_line))
    weights[is_line] = population.sky_weights(brightness, lines["sn"], knee)
    chances = {}
    for name, factor in _KNEE_FACTORS.items():
        change = population.sky_weights(brightness, lines["sn"], knee * factor) / weights[is_line]
        chances[name] = np.ones(len(is_line))
        chances[name][is_line] = np.minimum(change / np.quantile(change, 0.9), 1)
    return weights, chances


def _in_proportion(chance: Array, member: Array) -> Array:
    """A mask that follows each entry's ``chance`` to stay, and thins the other classes as much as its own.

    It never keeps under a third of them, so a set of few artifacts stands for fewer artifacts too.
    """
    staying = np.bincount(member, chance) / np.maximum(np.bincount(member), 1)
    thinning = np.minimum(max(staying.min(), 1 / 3) / np.maximum(staying, 1e-9), 1)
    return population.copies(chance * thinning[member]) > 0


def _scale(weights: Array, member: Array) -> float:
    """The largest factor on the weights with which no class that matters has more entries than trials."""
    wanted, at_hand = np.bincount(member, weights), np.bincount(member)
    matters = wanted > 0.2 * wanted.sum()
    return float(np.min(at_hand[matters] / wanted[matters]))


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
