"""A cut's selection function: a smooth function of only what a random catalog has."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import blocks
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.instrument.limits import flux_limit

#: ``brightness`` is the true flux over the local flux limit. The fainter a detected line is, the
#: more it owes to the noise and the less to its flux, so that scale flattens out below the limit.
_SCALES: dict[str, Callable[[Any], Array]] = {
    "brightness": lambda ratio: np.log(np.hypot(ratio, 0.6)),
    "wave": np.asarray,
    "linewidth": np.log,
    "seeing": np.asarray,
}
VARIABLES = tuple(_SCALES)
#: The terms of the log odds: for each, its variables with their numbers of functions, and the expected
#: size of a coefficient. With `_SCALES` and `_functions`, they are the format of ``completeness.fits``.
_TERMS: list[tuple[dict[str, int], float]] = [
    ({}, 5),
    ({"brightness": 6}, 3),
    ({"wave": 8}, 0.5),
    ({"linewidth": 4}, 1),
    ({"seeing": 2}, 0.5),
    ({"brightness": 3, "wave": 3}, 0.3),
    ({"brightness": 3, "linewidth": 3}, 0.5),
    ({"brightness": 2, "seeing": 1}, 0.3),
    ({"wave": 2, "linewidth": 2}, 0.2),
]
_SIZES = [int(np.prod(list(functions.values()))) for functions, _ in _TERMS]
#: hetdex_api's flux limit where a position is masked.
_MASKED_LIMIT = 999
_ROWS_AT_ONCE = 1 << 14


def _functions(position: Array, count: int) -> Array:
    """A slope and then ever finer and fainter cosines, of a position from 0 to 1: (n, ``count``)."""
    order = np.arange(1, count)
    return np.column_stack([2 * position - 1, np.cos(np.pi * np.outer(position, order)) / (order + 1) ** 1.5])


def _design(values: Mapping[str, Array], ranges: Mapping[str, Any]) -> Array:
    """Every term at every row. A value beyond the trials' range counts as at its end."""
    position = {}
    for name in VARIABLES:
        scale = _SCALES[name]
        low, high = scale(ranges[name])
        position[name] = (scale(np.clip(values[name], *ranges[name])) - low) / max(high - low, 1e-6)
    n = len(position["wave"])
    columns = []
    for functions, _ in _TERMS:
        products = np.ones((n, 1))
        for name, count in functions.items():
            products = (products[:, :, None] * _functions(position[name], count)[:, None]).reshape(n, -1)
        columns.append(products)
    return np.hstack(columns)


def _fit_logistic(design: Array, share: Array, worth: float) -> tuple[Array, Array]:
    """Coefficients and their covariance, by Newton's method. A row is ``worth`` so many tosses of a coin.

    After each step, each term's prior moves towards the width of the highest evidence (MacKay 1992). The
    expected width counts there as one more coefficient, so that few data leave it alone.
    """
    term = np.repeat(np.arange(len(_TERMS)), _SIZES)
    width = np.array([expected for _, expected in _TERMS], float)[term]
    coefficients, precision = np.zeros(len(term)), width**-2
    for _ in range(200):
        mean = 1 / (1 + np.exp(-np.clip(design @ coefficients, -30, 30)))
        covariance = np.linalg.inv(worth * (design.T * (mean * (1 - mean))) @ design + np.diag(precision))
        step = covariance @ (worth * (share - mean) @ design - precision * coefficients)
        change = np.abs(design @ step).max()
        coefficients += step / max(1, change / 4)  # far from the answer, a whole step overshoots
        if change < 0.003:
            return coefficients, covariance
        determined = np.bincount(term, 1 - precision * np.diag(covariance))[term]
        precision = (1 + np.maximum(determined, 0)) / (width**2 + np.bincount(term, coefficients**2)[term])
    raise InputError("The fit of the selection function does not settle. Inject more lines.")


def in_gaps(wave: Array, gaps: Sequence[tuple[float, float]]) -> Array:
    """The mask of the wavelengths that lie in one of the ranges ``gaps``."""
    inside = np.zeros(np.shape(wave), bool)
    for low, high in gaps:
        inside |= (wave >= low) & (wave < high)
    return inside


@dataclass(frozen=True, eq=False)
class SmoothShare:
    """A share from 0 to 1, whose log odds are smooth in `VARIABLES`."""

    coefficients: Array
    covariance: Array
    #: The lowest and highest of each variable among the trials.
    ranges: dict[str, tuple[float, float]]

    @classmethod
    def fit(cls, values: Mapping[str, Array], share: Array) -> SmoothShare:
        """Fit each trial's ``share``: 0 or 1 for a cut, or a weight between them."""
        ranges = {name: (float(values[name].min()), float(values[name].max())) for name in VARIABLES}
        design = _design(values, ranges)
        coefficients, covariance = _fit_logistic(design, share, 1)
        if np.any((share > 0) & (share < 1)):
            # Weights scatter less than tosses of a coin do, so each is worth several.
            mean = 1 / (1 + np.exp(-design @ coefficients))
            worth = np.sum(mean * (1 - mean)) / max(np.sum((share - mean) ** 2), 1e-3)
            coefficients, covariance = _fit_logistic(design, share, float(np.clip(worth, 1, 100)))
        return cls(coefficients, covariance, ranges)

    def at(self, values: Mapping[str, Array], error: bool = False) -> Array:
        """The share at 1D ``values`` or, with ``error``, its standard error."""
        result = np.empty(len(values["wave"]))
        for part in blocks(len(result), _ROWS_AT_ONCE):
            design = _design({name: values[name][part] for name in VARIABLES}, self.ranges)
            share = 1 / (1 + np.exp(-np.clip(design @ self.coefficients, -40, 40)))
            if error:
                share *= (1 - share) * np.sqrt(((design @ self.covariance) * design).sum(axis=1))
            result[part] = share
        return result


@dataclass(frozen=True, eq=False, repr=False)
class Completeness:
    """The share of detected lines that a cut keeps, or their mean weight. `load_completeness` returns one.

    Call it, and multiply the result into hetdex_api's ``return_completeness``. It holds for one model, one
    cut and one ``sncut``. Beyond the trials' range of a variable, it keeps its value at the range's end.

    Attributes
    ----------
    cut : str
        In words, what is kept or weighted.
    sn_cut : float
        The ``sncut`` to give hetdex_api.
    seeing : float
        The trials' median seeing, which is used if none is given.
    meta : dict
        The provenance, with the closure test's result.
    applied, left_out : list of str
        The release's cuts on the catalog's columns that the function includes, and those that it does not.
    gaps : list of (float, float)
        The ranges of wavelength, in Å, that the release cuts out. The function is 0 there.
    """

    kept_curve: SmoothShare
    detected_curve: SmoothShare
    cut: str
    sn_cut: float
    seeing: float
    meta: dict[str, Any] = field(default_factory=dict)
    applied: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    gaps: list[tuple[float, float]] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"<Completeness: {self.cut}, among lines of S/N {self.sn_cut:g} or more>"

    @property
    def answer(self) -> str:
        """The function in a sentence."""
        faint, bright = self(np.array([1, 2]), 1, 4500)
        return (
            f"Among detected lines at 4500 Å with a sigma of 3 Å, {self.cut} is {faint:.0%} at the flux "
            f"limit, and {bright:.0%} at twice the limit."
        )

    def __call__(self, flux: Any, f50: Any, wave: Any, linewidth: Any = 3.0, seeing: Any = None) -> Array:
        """The share kept, or the mean weight, of the detected lines. The arguments broadcast.

        A Quantity, or a table's column that declares a unit, is converted. A masked value gives NaN.

        Parameters
        ----------
        flux, f50
            The line's true flux, and the local limit for its width, from hetdex_api's ``get_f50``. Both are
            in erg/s/cm², or in any one unit. For a larger source, give the noise-free flux that a point
            source's profile would measure.
        wave, linewidth
            Its wavelength and true Gaussian sigma, in Å.
        seeing
            The shot's ``fwhm_virus``, in arcsec.
        """
        return self._evaluate(self.kept_curve, flux, f50, wave, linewidth, seeing, gaps=self.gaps)

    def error(self, flux: Any, f50: Any, wave: Any, linewidth: Any = 3.0, seeing: Any = None) -> Array:
        """The standard error of a call with the same arguments, from the number of trials."""
        return self._evaluate(self.kept_curve, flux, f50, wave, linewidth, seeing, gaps=self.gaps, error=True)

    def detected(self, flux: Any, f50: Any, wave: Any, linewidth: Any = 3.0, seeing: Any = None) -> Array:
        """The share of all lines that is detected: the trials' own measure of ``return_completeness``.

        It is 0 below the faintest trial, which has 0.3 times the flux limit.
        """
        return self._evaluate(self.detected_curve, flux, f50, wave, linewidth, seeing, faintest_is_zero=True)

    def f50(self, noise: Any, wave: Any, linewidth: Any = 3.0) -> Array:
        """The flux limit that hetdex_api's ``get_f50`` gives for a local ``noise``, in that one's unit.

        If ``noise`` declares its unit, the result does too.
        """
        wave, linewidth = _numbers(wave, "AA", "wave"), _numbers(linewidth, "AA", "linewidth")
        unit = _unit_of(noise)
        limit = flux_limit(_numbers(noise, unit, "noise"), wave, linewidth, self.sn_cut)
        return limit if unit is None else limit * unit

    def _evaluate(
        self,
        curve: SmoothShare,
        flux: Any,
        f50: Any,
        wave: Any,
        linewidth: Any,
        seeing: Any,
        *,
        gaps: Sequence[tuple[float, float]] = (),
        error: bool = False,
        faintest_is_zero: bool = False,
    ) -> Array:
        given = (
            _brightness(flux, f50),
            _in_unit(wave, "AA", "wave", 3000, 6000),
            _in_unit(linewidth, "AA", "linewidth", 0.1, 50),
            _in_unit(self.seeing if seeing is None else seeing, "arcsec", "seeing", 0.3, 10),
        )
        arrays = np.broadcast_arrays(*given)
        values = {name: array.ravel() for name, array in zip(VARIABLES, arrays, strict=True)}
        result = curve.at(values, error) * ~in_gaps(values["wave"], gaps)
        if faintest_is_zero:
            result[values["brightness"] < curve.ranges["brightness"][0]] = 0
        return result.reshape(arrays[0].shape)[()]

    def to_table(self) -> tuple[dict[str, Array], str]:
        """The columns of ``completeness.fits``, and the JSON text that goes with them."""
        curves = {"kept": self.kept_curve, "detected": self.detected_curve}
        columns: dict[str, Array] = {}
        for name, curve in curves.items():
            columns |= {name: curve.coefficients, f"{name}_covariance": curve.covariance}
        description = {"version": 2, "cut": self.cut, "sn_cut": self.sn_cut, "seeing": self.seeing}
        description |= {"applied": self.applied, "left_out": self.left_out, "gaps": self.gaps}
        return columns, json.dumps(description | {name: curve.ranges for name, curve in curves.items()})

    @classmethod
    def from_table(cls, columns: Mapping[str, Array], text: str, meta: Mapping[str, Any]) -> Completeness:
        """The inverse of `to_table`. Version 1 knows none of a release's cuts on the catalog's columns."""
        description = json.loads(text)
        if description["version"] not in (1, 2):
            raise InputError(
                f"This completeness has format version {description['version']}. Upgrade hetdex_cnn."
            )
        kept, detected = (
            SmoothShare(columns[name], columns[f"{name}_covariance"], description[name])
            for name in ("kept", "detected")
        )
        return cls(
            kept,
            detected,
            description["cut"],
            description["sn_cut"],
            description["seeing"],
            dict(meta),
            applied=description.get("applied", []),
            left_out=description.get("left_out", []),
            gaps=[(low, high) for low, high in description.get("gaps", [])],
        )


def _unit_of(values: Any) -> Any:
    """The unit that a Quantity or a table's column declares, or None."""
    unit = getattr(values, "unit", None)
    return None if unit is None or unit == "" else unit


def _numbers(values: Any, unit: Any, name: str) -> Array:
    """Plain numbers, NaN where masked. Values that declare a unit are converted to ``unit``."""
    numbers, declared = np.where(np.ma.getmask(values), np.nan, np.asarray(values, float)), _unit_of(values)
    if declared is None or declared == unit:
        return numbers
    try:
        return np.asarray(declared.to(unit, numbers))
    except ValueError as error:
        raise InputError(f"{name} is in {declared}, which cannot be converted to {unit}.") from error


def _in_unit(values: Any, unit: str, name: str, low: float, high: float) -> Array:
    """As `_numbers`, but refused if none lies from ``low`` to ``high``: they are then in another unit."""
    values = _numbers(values, unit, name)
    known = values[np.isfinite(values)]
    if len(known) and not np.any((known >= low) & (known <= high)):
        raise InputError(f"{name} must be in {unit.replace('AA', 'Å')}, and the first is {known[0]:g}.")
    return values


def _brightness(flux: Any, f50: Any) -> Array:
    shared = _unit_of(flux) is not None and _unit_of(flux) == _unit_of(f50)
    unit = _unit_of(flux) if shared else "erg / (s cm2)"
    flux, f50 = np.broadcast_arrays(_numbers(flux, unit, "flux"), _numbers(f50, unit, "f50"))
    with np.errstate(all="ignore"):
        ratio = flux / f50
    telling = ratio[(ratio > 0) & np.isfinite(ratio) & (f50 != _MASKED_LIMIT)]
    if len(telling) and not np.any((telling > 1e-8) & (telling < 1e8)):
        raise InputError(
            f"flux is {telling[0]:.1e} times f50, so their units differ. hetdex_api's limits are in "
            "erg/s/cm², and the catalog's fluxes in 1e-17 of that."
        )
    return ratio
