"""From scores to probabilities.

A calibration is a sample of scored rows whose classes are known, with their measurements. A catalog is
taken to be a mixture of the same classes, in shares of its own. The sample itself is what is stored, so
that its curves can be fitted for whichever measurements a catalog has, and for its own selection.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import BadZipFile

import numpy as np

from hetdex_cnn.aliases import Array
from hetdex_cnn.errors import InputError, ModelError
from hetdex_cnn.stats.curves import Curve, fit_curve
from hetdex_cnn.stats.estimate import FEWEST_TO_FIT, OWN_SHARES, Estimate, Pin
from hetdex_cnn.stats.estimation import estimate
from hetdex_cnn.stats.measurements import measurements_from, well_known
from hetdex_cnn.survey.constants import SN_LIMIT, regimes
from hetdex_cnn.util.threads import one_blas_thread

if TYPE_CHECKING:
    from hetdex_cnn.model.ensemble import Model
    from hetdex_cnn.stats.calibration_v1 import HistogramCalibration

FILE = "calibration.npz"
#: An S/N regime is calibrated if it has this many real rows, and this many false ones.
FEWEST = 20
#: For each kind of calibration: what its real rows are, and the word for their share of a selection.
#: Only a share of real lines is a purity.
KINDS = {
    "truth": ("real", "purity"),
    "templates": ("real", "purity"),
    "votes": ("kept by a volunteer", "agreement with volunteers"),
    "rules": ("labelled real", "agreement with the labels"),
    "team": ("called real by the team", "agreement with the team"),
}
#: With fewer rows than this, a false class of its own would only widen the errors.
_FEWEST_IN_A_PART = 500
#: More rows than this would only slow the fits, so a random part is kept.
_MOST_ROWS = 200_000


@dataclass(frozen=True, eq=False)
class Calibration:
    """Make one with `from_labels` or `from_templates`; apply it with `estimate`."""

    score: Array
    #: (classes, rows), adding up to 1 in each row. The first class is the real one.
    membership: Array
    #: Those of `measurements.MEASUREMENTS` that the sample has.
    measured: dict[str, Array]
    classes: tuple[str, ...]
    #: One of `KINDS`, and a phrase that tells users what the sample was.
    kind: str
    made_of: str
    simulated: bool
    #: The rows that pass each of a release's cuts, as far as the sample's catalog showed it.
    cuts: dict[str, Array] = field(default_factory=dict)
    #: The rows of each alternative set of templates.
    variants: dict[str, Array] = field(default_factory=dict)
    #: For templates, which have no shares of their own: the record of a fit that stands in for them.
    own_fit: dict[str, Any] | None = None

    @classmethod
    def from_labels(
        cls,
        score: Array,
        label: Array,
        columns: Mapping[str, Array],
        *,
        made_of: str,
        kind: str = "truth",
        simulated: bool = False,
        cuts: Mapping[str, Array] | None = None,
        is_noise: Array | None = None,
    ) -> Calibration:
        """From labels between 0 (false) and 1 (real), and `measurements.COLUMNS`.

        ``is_noise`` marks the false rows that are noise peaks. If there are enough of them and of the others,
        the artifacts, these become two classes, so that a catalog may have another mix of the two.
        """
        classes = {"real": label, "false": 1 - label}
        if is_noise is not None:
            parts = {"noise": (1 - label) * is_noise, "artifact": (1 - label) * ~is_noise}
            if min(part[np.isfinite(score)].sum() for part in parts.values()) >= _FEWEST_IN_A_PART:
                classes = {"real": label, **parts}
        membership, measured = np.array(list(classes.values()), np.float32), measurements_from(columns)
        return cls(
            score, membership, measured, tuple(classes), kind, made_of, simulated, dict(cuts or {})
        )._checked()

    @classmethod
    def from_templates(
        cls,
        score: Array,
        member: Array,
        columns: Mapping[str, Array],
        *,
        classes: Sequence[str],
        made_of: str,
        simulated: bool = False,
        variants: Mapping[str, Array] | None = None,
    ) -> Calibration:
        """Any number of classes, each a sample of its own. ``member`` indexes ``classes``; 0 is real.

        The classes must come in about the catalog's proportions, and spread in S/N, wavelength and width.
        Each of the ``variants`` masks the rows of one alternative calibration, for a range of purity.
        """
        present = [number for number in range(len(classes)) if number == 0 or np.any(member == number)]
        membership = (member == np.array(present)[:, None]).astype(np.float32)
        names, measured = tuple(classes[number] for number in present), measurements_from(columns)
        templates = cls(score, membership, measured, names, "templates", made_of, simulated)
        return dataclasses.replace(templates, variants=dict(variants or {}))._checked()

    def _checked(self) -> Calibration:
        """Without the rows and the measurements that cannot be used."""
        rows = np.flatnonzero(np.isfinite(self.score) & (self.measured["sn"] >= np.float32(SN_LIMIT)))
        if len(rows) > _MOST_ROWS:
            rows = np.sort(np.random.default_rng(0).choice(rows, _MOST_ROWS, replace=False))
        sample = self.subset(rows)
        if not len(rows) or not sample.regimes:
            raise InputError(
                f"Of {len(self.score):,} rows, no S/N regime has {FEWEST} real and {FEWEST} false ones. Each "
                f"row needs a score, and an sn of {SN_LIMIT} or more."
            )
        known = well_known(sample.measured)
        return dataclasses.replace(sample, measured={k: v for k, v in sample.measured.items() if k in known})

    def subset(self, rows: Array) -> Calibration:
        """The calibration from some of the rows, given as a mask or as indices."""
        measured, cuts, variants = (
            {name: values[rows] for name, values in columns.items()}
            for columns in (self.measured, self.cuts, self.variants)
        )
        score, membership = np.asarray(self.score, np.float32)[rows], self.membership[:, rows]
        return dataclasses.replace(
            self, score=score, membership=membership, measured=measured, cuts=cuts, variants=variants
        )

    def alternatives(self) -> dict[str, Calibration]:
        """The calibration from each alternative set of templates."""
        return {name: self.subset(rows) for name, rows in self.variants.items()}

    @property
    def regimes(self) -> list[str]:
        """The S/N regimes that have enough real and false rows."""
        masks, real = regimes(self.measured["sn"]), self.membership[0]
        fewest = {
            name: min(real[masks[name]].sum(), (1 - real[masks[name]]).sum()) for name in ("low", "high")
        }
        return [name for name, count in fewest.items() if count >= FEWEST]

    def curve(self, names: Sequence[str]) -> Curve:
        """The odds of the classes, given the score and the named measurements."""
        return _fitted_curve(self, tuple(names))

    def own_probabilities(self) -> Array:
        """The probabilities of the sample's own rows, at its own shares."""
        return 1 - self.curve(list(self.measured)).chance.sum(axis=0)

    def require_usable(self, shares: Pin | None) -> None:
        """Refuse a pin that this calibration cannot take."""
        if isinstance(shares, dict):
            if shares.get("calibration") != self.sha256[:16] or "shift" not in shares:
                raise InputError(
                    f"The fit in `shares=` belongs to another calibration, of {shares.get('made_of')}."
                )
        elif shares is not None and self.kind == "templates" and (shares != OWN_SHARES or not self.own_fit):
            raise ModelError(
                f"A calibration of {self.made_of} needs {FEWEST_TO_FIT} rows or more to fit their shares, "
                "or the fit of a whole catalog in `shares=FILE`."
            )

    def estimate(
        self, score: Array, columns: Mapping[str, Array], shares: Pin | None = None, cuts: Sequence[str] = ()
    ) -> Estimate:
        """Probabilities for a catalog with these scores and `measurements.COLUMNS`, NaN where unknown.

        Its shares are fitted, unless ``shares`` pins them. ``cuts`` names those of a release's cuts that
        the rows have been through; the sample then goes through them too.
        """
        self.require_usable(shares)
        with one_blas_thread():  # on a busy node, the many small products would only wait for threads
            return estimate(self, np.asarray(score, np.float32), measurements_from(columns), shares, cuts)

    def _arrays(self) -> dict[str, Array]:
        masks = {"cuts": self.cuts, "variants": self.variants}
        stacked = {name: np.array(list(rows.values()), bool) for name, rows in masks.items()}
        return {"score": self.score, "membership": self.membership, **self.measured, **stacked}

    @functools.cached_property
    def sha256(self) -> str:
        """The SHA-256 of the sample's numbers."""
        return hashlib.sha256(b"".join(values.tobytes() for values in self._arrays().values())).hexdigest()

    def __hash__(self) -> int:
        return hash(self.sha256)

    def __eq__(self, other: object) -> bool:
        """Calibrations with the same numbers give the same curves."""
        return isinstance(other, Calibration) and other.sha256 == self.sha256

    def save(self, folder: Path) -> dict[str, Any]:
        """Write the sample into a model's folder, and return the description that its card must hold."""
        np.savez_compressed(folder / FILE, **self._arrays())  # type: ignore[arg-type]
        counts = self.membership.sum(axis=1, dtype=float).round().astype(int).tolist()
        return {
            "version": 2,
            "made_of": self.made_of,
            "kind": self.kind,
            "simulated": self.simulated,
            "soft_labels": bool(np.any((self.membership > 0) & (self.membership < 1))),
            "rows": len(self.score),
            "classes": dict(zip(self.classes, counts, strict=True)),
            "measurements": list(self.measured),
            "regimes": self.regimes,
            "cuts": list(self.cuts),
            "variants": list(self.variants),
            "own_fit": self.own_fit,
            "sha256": self.sha256,
        }

    @classmethod
    def load(cls, folder: Path, description: Mapping[str, Any]) -> Calibration:
        """What `save` wrote."""
        try:
            with np.load(folder / FILE) as arrays:
                calibration = cls(
                    arrays["score"],
                    arrays["membership"],
                    {name: arrays[name] for name in description["measurements"]},
                    tuple(description["classes"]),
                    description["kind"],
                    description["made_of"],
                    description["simulated"],
                    dict(zip(description["cuts"], arrays["cuts"], strict=True)),
                    dict(zip(description["variants"], arrays["variants"], strict=True)),
                    description["own_fit"],
                )
        except (OSError, ValueError, KeyError, EOFError, BadZipFile, zlib.error) as error:
            raise ModelError(f"{folder / FILE} is missing or damaged: {error}") from error
        if calibration.sha256 != description["sha256"]:
            raise ModelError(f"{folder / FILE} is not the calibration that the model's card describes.")
        return calibration


@functools.lru_cache(maxsize=2)
def _fitted_curve(sample: Calibration, names: tuple[str, ...]) -> Curve:
    """A script that asks for probabilities in a loop fits the curve only once."""
    with one_blas_thread():
        return fit_curve(sample.score, {name: sample.measured[name] for name in names}, sample.membership)


def calibration_of(model: Model) -> Calibration | HistogramCalibration:
    """A model's calibration, in whichever version it was stored."""
    description = model.card.get("calibration")
    if not description or ("version" in description and model.folder is None):
        raise ModelError(
            f"The model {model.name} has no calibration, so it gives no probabilities. Run `hetdex-cnn "
            "calibrate` on a sample that was not chosen by eye: a follow-up sample, injected sources, or all "
            "voted sources with their dee_prob."
        )
    if model.folder is not None and "version" in description:
        return Calibration.load(model.folder, description)
    from hetdex_cnn.stats.calibration_v1 import HistogramCalibration

    return HistogramCalibration.from_card(model.card)
