"""A calibration: scored rows of which something is known, and the probabilities that they give to others.

The sample itself is what a model's folder stores. The curve is fitted when it is needed, for whichever
measurements a row has.
"""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hetdex_cnn.calibration.curve import REFITS, Curve, chance, loss
from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import groups
from hetdex_cnn.core.errors import InputError, ModelError
from hetdex_cnn.core.notes import Note
from hetdex_cnn.core.threads import one_blas_thread
from hetdex_cnn.survey.constants import SN_LIMIT, SN_SPLIT

#: The catalog columns from which the measurements come. None of them is required.
COLUMNS = (
    *("sn", "wave", "linewidth", "continuum", "continuum_err"),
    *("weight", "apcor", "flux_noise_1sigma", "chi2"),
)
#: A sample needs this many real rows, and this many false ones.
FEWEST = 20
#: A measurement is kept if this share of the sample has it.
_LEAST_KNOWN = 0.9
#: More rows than this would only slow the fits, so a random part is kept.
_MOST_ROWS = 200_000


class Kind(NamedTuple):
    #: What the probability is of: "that a line is ...".
    real_means: str
    #: The word for the mean probability of some rows. Only a share of real lines is a purity.
    measures: str


KINDS = {
    "truth": Kind("real", "purity"),
    "follow-up": Kind("real", "purity"),
    "repeats": Kind("real", "purity"),
    "labels": Kind("labelled real", "agreement with the labels"),
    "rules": Kind("labelled real", "agreement with the labels"),
    "votes": Kind("kept by a volunteer", "agreement with volunteers"),
    "team": Kind("called real by the team", "agreement with the team"),
}

#: The scale on which each measurement enters the curve. It gives most room to where candidates are common.
_SCALES: dict[str, Any] = {
    "sn": lambda sn: -((SN_LIMIT / sn) ** 2),
    "wave": np.asarray,
    "linewidth": np.log,
    "continuum_sn": lambda ratio: np.arctan(ratio / 4),
    "fiber_share": np.log,
    "noise": np.log,
    "chi2": np.log,
    "sn_regime": np.asarray,
}


def measurements(columns: Mapping[str, Array]) -> dict[str, Array]:
    """What `COLUMNS` say of each row, as float32, with NaN where they say nothing.

    The fibre share, the top fibre's part of a point source's light, follows the seeing.
    """

    def positive(name: str) -> Array:
        values = np.asarray(columns[name], np.float32)
        return np.where(values > 0, values, np.float32(np.nan)) if np.any(values <= 0) else values

    measured = {name: positive(name) for name in ("sn", "wave", "linewidth", "chi2") if name in columns}
    if "continuum" in columns and "continuum_err" in columns:
        measured["continuum_sn"] = np.asarray(columns["continuum"], np.float32) / positive("continuum_err")
    if "weight" in columns and "apcor" in columns:
        measured["fiber_share"] = positive("weight") / positive("apcor")
    if "flux_noise_1sigma" in columns and "wave" in columns:
        measured["noise"] = np.where(measured["wave"] > 0, positive("flux_noise_1sigma"), np.float32(np.nan))
    return measured


@dataclass(frozen=True, eq=False)
class Calibration:
    """Make one with `of`, and apply it with `probabilities`. Its arrays have one value for each row."""

    score: Array
    #: 1 for a real line and 0 for a false one; or, between them, the share of the votes that call it real.
    #: For repeats it is the evidence.
    label: Array
    #: For how many rows it stands.
    weight: Array
    #: The number of its shot. None if the shots are unknown.
    shot: Array | None
    measured: dict[str, Array]
    #: Whether it passes each of a release's cuts, as far as the sample's catalog showed that.
    cuts: dict[str, Array]
    #: One of `KINDS`, and a phrase that tells users what the sample is.
    kind: str
    made_of: str
    #: For a simulated sample, the settings of the simulations that it serves. None stands for unknown ones.
    simulations: Sequence[str | None] = ()
    #: The coefficients of the curve in all the variables, as they were found before. They only save time.
    guess: Array | None = None
    #: For repeats, `RepeatFit.doubt`.
    doubt: Array | None = None
    _fits: dict[tuple, Fit] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(
        cls,
        score: Array,
        label: Array,
        columns: Mapping[str, Array],
        *,
        kind: str,
        source: str,
        weight: Array | None = None,
        cuts: Mapping[str, Array] | None = None,
        simulations: Sequence[str | None] = (),
        doubt: Array | None = None,
    ) -> Calibration:
        """From those rows that have a score and a weight.

        ``columns`` are `COLUMNS`, and perhaps ``shotid``.
        """
        weight = np.ones(len(score)) if weight is None else weight
        rows = np.flatnonzero(np.isfinite(score) & (weight > 0))
        if len(rows) > _MOST_ROWS:
            rows = np.sort(np.random.default_rng(0).choice(rows, _MOST_ROWS, replace=False))
        score, label, weight = (np.asarray(values, np.float32)[rows] for values in (score, label, weight))
        _require_both_classes(label, "The sample")
        shotid = np.asarray(columns["shotid"])[rows] if "shotid" in columns else np.zeros(1)
        has_shots = np.all(shotid > 0) and np.ptp(shotid) > 0
        measured = {name: values[rows] for name, values in measurements(columns).items()}
        return cls(
            score,
            label,
            weight * (weight.sum() / (weight @ weight)),  # so that they add up to the rows' true worth
            np.unique(shotid, return_inverse=True)[1].astype(np.int32) if has_shots else None,
            {name: values for name, values in measured.items() if np.isfinite(values).mean() >= _LEAST_KNOWN},
            {name: passes[rows] for name, passes in (cuts or {}).items()},
            kind,
            f"{len(rows):,} {'simulated ' if simulations else ''}rows of {source}",
            simulations,
            doubt=None if doubt is None else doubt[rows],
        )

    def arrays(self) -> dict[str, Array]:
        """All its numbers, by name."""
        optional = {"shot": self.shot, "doubt": self.doubt}
        cuts = np.array(list(self.cuts.values()), bool)
        return {
            "score": self.score,
            "label": self.label,
            "weight": self.weight,
            **{name: values for name, values in optional.items() if values is not None},
            **self.measured,
            "cuts": cuts,
        }

    @functools.cached_property
    def sha256(self) -> str:
        return digest(self.arrays())

    def require_serves(self, simulated: bool, simulation: str | None) -> None:
        """Refuse rows of another origin. Their scores could not show that they are of another population."""
        if not self.simulations or (simulated and simulation in self.simulations):
            return
        rows = "are not marked as simulated"
        if simulated:
            ours, theirs = (json.loads(one or "{}") for one in (self.simulations[0], simulation))
            other = [f"{name} {value}" for name, value in theirs.items() if ours.get(name, value) != value]
            rows = (
                f"were simulated with "
                f"{', '.join(other) or 'settings that they, or the sample, do not record'}"
            )
        raise ModelError(
            f"A simulated calibration ({self.made_of}) serves only simulations with its own settings, and "
            f"these rows {rows}. Run `hetdex-cnn calibrate` on a sample of their own survey."
        )

    @functools.cached_property
    def typical_noise(self) -> Any:
        """The sample's usual log noise, as a polynomial of the wavelength."""
        known = np.isfinite(self.measured["noise"])
        wave, noise = (self.measured[name][known] for name in ("wave", "noise"))
        return np.polynomial.Polynomial.fit(wave, np.log(noise), min(4, len(np.unique(wave)) - 1))

    def variables(self, score: Array, measured: Mapping[str, Array]) -> dict[str, Array]:
        """The score, and the measurements that both the sample and these rows have, on the curve's scales."""
        score = np.clip(np.asarray(score, np.float32), 1e-7, 1 - 1e-7)
        if "sn_regime" in self.measured and "sn" in measured:  # all that a folder of version 1 knows of S/N
            regime = np.digitize(measured["sn"], np.array([SN_LIMIT, SN_SPLIT + 1e-6], "f4")).astype("f4")
            measured = {"sn_regime": np.where(measured["sn"] > 0, regime, np.float32(np.nan))}
        variables = {"score": np.log(score / (1 - score))}
        variables |= {name: _SCALES[name](measured[name]) for name in self.measured if name in measured}
        if "noise" in variables:
            variables["noise"] -= self.typical_noise(measured["wave"])
        return variables

    def fit(self, names: tuple[str, ...], cuts: tuple[str, ...] = ()) -> Fit:
        """The curve in some of the `variables`, from the rows that pass some of the `cuts`."""
        if (names, cuts) not in self._fits:
            own = self.variables(self.score, self.measured)
            usable = [np.isfinite(own[name]) for name in names] + [self.cuts[name] for name in cuts]
            rows = np.flatnonzero(np.logical_and.reduce(usable))
            _require_both_classes(self.label[rows], f"After the release's cuts, the sample of {self.made_of}")
            evidence, weight = self.label[rows], self.weight[rows]
            if self.doubt is None:  # a share of votes is a sure yes and a sure no, weighted
                weight = np.r_[weight * evidence, weight * (1 - evidence)]
                evidence = np.repeat(np.array([1, 0], np.float32), len(rows))[weight > 0]
                rows, weight = np.r_[rows, rows][weight > 0], weight[weight > 0]
            self._fits[names, cuts] = Fit(
                {name: own[name][rows] for name in names},
                evidence,
                weight,
                rows if self.shot is None else self.shot[rows],
                self.guess if len(names) == len(own) else None,
                None if self.doubt is None else self.doubt[rows],
            )
        return self._fits[names, cuts]

    def probabilities(
        self, score: Array, columns: Mapping[str, Array], cuts: Sequence[str] = ()
    ) -> Probabilities:
        """For rows with these scores and `COLUMNS`, which have passed a release's ``cuts``."""
        followed = tuple(name for name in self.cuts if name in cuts)
        return Probabilities(self, self.variables(score, measurements(columns)), followed)


def digest(arrays: Mapping[str, Array]) -> str:
    return hashlib.sha256(b"".join(values.tobytes() for values in arrays.values())).hexdigest()


def _require_both_classes(label: Array, sample: str) -> None:
    real, false = label.sum(), (1 - label).sum()
    if min(real, false) < FEWEST:
        raise InputError(
            f"{sample} has {real:,.0f} real and {false:,.0f} false rows with a score. It needs {FEWEST} of "
            f"each."
        )


class Fit:
    """One curve, and how far its sample leaves it in doubt."""

    def __init__(
        self,
        variables: dict[str, Array],
        evidence: Array,
        weight: Array,
        group: Array,
        guess: Array | None,
        doubt: Array | None,
    ) -> None:
        self._rows, self._doubt = (variables, evidence, weight), doubt
        self._group = np.unique(group, return_inverse=True)[1]
        #: How many shots, or rows, the bootstrap draws from.
        self.groups = int(self._group.max()) + 1
        with one_blas_thread():
            self.curve = Curve.fit(*self._rows, guess)

    @functools.cached_property
    def _refits(self) -> Array:
        variables, evidence, weight = self._rows
        evidence = evidence[:, None]
        if self._doubt is not None:  # each refit has its own draw of the evidence's errors
            draws = np.random.default_rng(1).standard_normal((self._doubt.shape[1], REFITS), np.float32)
            if_real = evidence * np.exp(np.clip(self._doubt @ draws, -10, 10))
            evidence = if_real / (if_real + (1 - evidence))
        return self.curve.bootstrap(variables, evidence, weight, self._group).astype(np.float32)

    def redrawn(self, variables: Mapping[str, Array]) -> Array:
        """Some rows' probabilities (rows, `REFITS`) under each of the bootstrap's refits."""
        with one_blas_thread():
            return chance(self.curve.terms.matrix(variables) @ self._refits)

    @functools.cached_property
    def shot_variance(self) -> float:
        """The variance of a shift in log odds that a shot's rows share, and that the curve cannot see.

        Such a shift makes the residuals of any two rows of one shot agree. This is its moment estimate.
        """
        variables, evidence, weight = self._rows
        residual = weight * loss(self.curve.terms.log_odds(variables, self.curve.coefficients), evidence)[1]

        def over_pairs(values: Array) -> float:
            return float(np.sum(np.bincount(self._group, values) ** 2) - np.sum(values**2, dtype=float))

        return max(0.0, over_pairs(residual) / max(over_pairs(residual**2 / weight), 1e-9))


class Probabilities:
    """What a calibration says of some rows. A row that lacks a measurement gets the curve without it."""

    def __init__(self, calibration: Calibration, variables: dict[str, Array], cuts: tuple[str, ...]) -> None:
        self.calibration, self.variables, self.cuts = calibration, variables, cuts
        #: One bit for each variable that a row has; the lowest is the score's.
        self._known = np.zeros(len(variables["score"]), np.uint8)
        for bit, values in enumerate(variables.values()):
            self._known |= np.isfinite(values).view(np.uint8) << bit
        #: float32, and NaN for an unscored row and beyond the sample's range.
        self.values = np.full(len(self._known), np.nan, np.float32)
        #: The fits that were used, with the number of rows of each.
        self.fits: dict[Fit, int] = {}
        for part in np.array_split(np.arange(len(self._known)), 1 + len(self._known) // 100_000):
            for fit, at, some in self._by_fit(part):
                self.values[part[at]] = fit.curve(some)
                self.fits[fit] = self.fits.get(fit, 0) + len(at)

    def _by_fit(self, rows: Array) -> Iterator[tuple[Fit, Array, dict[str, Array]]]:
        """Each fit that serves some of ``rows``, with their places among those and their variables."""
        for at in groups(self._known[rows]):
            names = tuple(
                name for bit, name in enumerate(self.variables) if self._known[rows[at[0]]] >> bit & 1
            )
            if "score" in names:
                some = {name: self.variables[name][rows[at]] for name in names}
                yield self.calibration.fit(names, self.cuts), at, some

    def changes(self, rows: Array) -> Array:
        """How each of the bootstrap's refits changes some rows' probabilities: (rows, `REFITS`)."""
        redrawn = np.empty((len(rows), REFITS), np.float32)
        for fit, at, some in self._by_fit(rows):
            redrawn[at] = fit.redrawn(some)
        return redrawn - self.values[rows, None]

    @property
    def record(self) -> str:
        """What they came from, for provenance. Probabilities may be joined only if this is the same."""
        sample = self.calibration
        described = {"version": 3, "calibration": sample.sha256[:16], "kind": sample.kind}
        return json.dumps({**described, "made_of": sample.made_of, "cuts": self.cuts})

    @property
    def notes(self) -> list[Note]:
        """What they mean, and what they had to do without."""
        sample, scored = self.calibration, sum(self.fits.values())
        means = KINDS[sample.kind].real_means
        notes = [
            Note(f"cnn_prob is the probability that a line is {means}, by a calibration of {sample.made_of}")
        ]
        lacking = {
            name: sum(n for fit, n in self.fits.items() if name not in fit.curve.terms.axes)
            for name in sample.measured
        }
        if names := [name for name, n in lacking.items() if n]:
            notes.append(
                Note(
                    f"up to {max(lacking.values()):,} rows lack {', '.join(names)}. Their cnn_prob is fitted "
                    "without, and so holds only on average over rows that were not selected by those"
                )
            )
        if outside := scored - np.count_nonzero(np.isfinite(self.values)):
            text = (
                f"{outside:,} scored rows lie beyond the range of the calibration's sample, and have no "
                f"cnn_prob"
            )
            notes.append(Note.warning(text))
        return notes
