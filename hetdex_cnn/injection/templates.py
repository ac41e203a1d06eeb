"""Injections as a calibration's classes, and the checks that they suit a catalog."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.errors import InputError
from hetdex_cnn.injection.stored import Injections
from hetdex_cnn.summary import Note
from hetdex_cnn.survey.constants import SN_LIMIT
from hetdex_cnn.util.arrays import first_few, match

#: The real class comes first.
CLASSES = ("line", "negative", "artifact")
_NAMES = {"line": "injected lines", "negative": "negative peaks", "artifact": "simulated artifacts"}
#: For each class: the fewest that are accepted, and the number that gives a purity to about two points.
FEWEST = {"line": 1000, "negative": 250, "artifact": 50}
ADVISED = {"line": 3000, "negative": 1000, "artifact": 300}
#: Nobody knows the real artifacts' mix. Each alternative keeps only some of the families.
ALTERNATIVES = {
    "detector faults": ("cosmic", "cosmic_masked", "hot_pixel", "hot_column", "charge_trap"),
    "light from the sky": ("sky_residual", "meteor", "continuum"),
}
#: This share of a catalog's rows must lie in the shots for which the injections were made.
_LEAST_COVERED = 0.9


@dataclass(frozen=True)
class Templates:
    """The detected trials that serve a catalog."""

    detectid: Array
    #: Each one's index in `CLASSES`.
    member: Array
    #: ``sn``, ``wave`` and ``linewidth``. The continuum is left out, since no trial lies on any.
    columns: dict[str, Array]
    #: For each of `ALTERNATIVES` that has enough artifacts, the mask of the trials that it keeps.
    variants: dict[str, Array]
    made_of: str
    notes: list[Note]


def choose_templates(injections: Injections, detectid: Array, shotid: Array, wave: Array) -> Templates:
    """The trials in the shots of a catalog with these columns. Refuses other shots' trials, and too few."""
    _require_same_shots(injections, detectid, shotid, wave)
    trials = injections.trials
    # A negative peak stands for the positive one that has the same pixels, and so for that one's S/N.
    sn = np.where(np.isnan(trials["mirrored_sn"]), trials["sn"], trials["mirrored_sn"])
    in_shots = (trials["detected"] == 1) & np.isin(trials["shotid"], shotid)
    member = match(trials["kind"], np.array(CLASSES, trials["kind"].dtype))
    counts = {kind: int(np.count_nonzero(in_shots & (member == i))) for i, kind in enumerate(CLASSES)}
    notes = _require_enough(injections, counts)

    rows = np.flatnonzero(in_shots & (sn >= SN_LIMIT))
    is_artifact = member[rows] == CLASSES.index("artifact")
    variants = {}
    for name, families in ALTERNATIVES.items():
        in_set = np.isin(trials["family"][rows], np.array(families, trials["family"].dtype))
        if np.count_nonzero(in_set) >= FEWEST["artifact"] / 2:
            variants[name] = in_set | ~is_artifact
    columns = {"sn": sn[rows], "wave": trials["wave"][rows], "linewidth": trials["linewidth"][rows]}
    made_of = ", ".join(f"{count:,} {_NAMES[kind]}" for kind, count in counts.items())
    return Templates(trials["detectid"][rows], member[rows], columns, variants, made_of, notes)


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
