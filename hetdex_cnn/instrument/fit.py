"""The survey's line fit: a Gaussian and a constant, by Levenberg-Marquardt, on many spectra at once."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.instrument.extraction import BIN, ExtractedSpectra
from hetdex_cnn.survey.constants import SN_LIMIT

#: The fit uses the bins under this many Å from its start.
FIT_REACH = 50.0
#: The Gaussian's sigma during the search, and at the start of the fit, Å.
SEARCH_WIDTH = 3.0
#: The share of a line's flux that the pipeline counts as signal.
SIGNAL_SHARE = 0.95
#: The pipeline discards a fit whose chi-square per bin is higher.
WORST_CHI2 = 5.0
#: The catalog's cuts besides S/N: the highest ``chi2``, and the range of ``linewidth``.
CATALOG_CHI2, CATALOG_WIDTHS = 2.5, (1.6, 14.0)

_MOST_STEPS = 500


@dataclass(frozen=True)
class LineFit:
    """One value for each spectrum, named as in the catalog; NaN where there was nothing to fit."""

    wave: Array
    flux: Array  #: 1e-17 erg/s/cm²
    linewidth: Array  #: the Gaussian's sigma, Å
    continuum: Array  #: per 2 Å bin
    sn: Array
    chi2: Array
    wave_err: Array
    flux_err: Array
    linewidth_err: Array
    continuum_err: Array
    accepted: Array  #: False where the pipeline would discard the fit

    def __getitem__(self, rows: Array | slice) -> LineFit:
        return LineFit(*(values[rows] for values in vars(self).values()))


def unit_line(from_centre: Array, sigma: Array | float) -> Array:
    """The flux in a bin ``from_centre`` Å from a Gaussian line of unit flux, sampled at the bin's centre."""
    return (
        BIN / np.sqrt(2 * np.pi) / np.abs(sigma) * np.exp(-0.5 * np.minimum((from_centre / sigma) ** 2, 80))
    )


def fit_line(spectra: ExtractedSpectra, wavein: Array) -> LineFit:
    """Fit each spectrum from a start at ``wavein``, and stop where the pipeline stops."""
    x = spectra.wave - np.asarray(wavein, np.float64)[:, None]
    used = (np.abs(x) < FIT_REACH) & (spectra.error > 0) & (spectra.flux != 0)
    y, error = (np.where(used, values, 0).astype(np.float64) for values in (spectra.flux, spectra.error))
    n_used = used.sum(axis=1)
    with np.errstate(all="ignore"):
        inverse_error = np.where(used, 1 / error, 0)
        parameters = _start(y, used)
        curvature, chi_square = _descend(parameters, x, y, inverse_error)
        continuum, flux, shift, sigma = parameters.T
        sigma = np.abs(sigma)
        from_centre = x - shift[:, None]

        under_line = np.abs(from_centre) <= np.maximum(2 * sigma, 3)[:, None]
        sn = SIGNAL_SHARE * flux / np.sqrt((error**2 * under_line).sum(axis=1))
        residual = y - continuum[:, None] - flux[:, None] * unit_line(from_centre, sigma[:, None])
        scatter = np.sqrt((residual**2 * used).sum(axis=1) / n_used) / (error.sum(axis=1) / n_used)
        scatter = np.where(scatter > 0.2, scatter, 1)
        # The catalog's errors come from simulations with the errors scaled to the residuals.
        errors = scatter[:, None] * np.sqrt(np.diagonal(_inverse(curvature), axis1=1, axis2=2))

    covered = ((from_centre <= -6) & used).any(axis=1) & ((from_centre >= 6) & used).any(axis=1)
    return LineFit(
        wave=wavein + shift,
        flux=flux,
        linewidth=sigma,
        continuum=continuum,
        sn=np.where(np.isfinite(sn), sn, np.nan),
        chi2=chi_square / np.maximum(n_used, 1) / np.minimum(scatter, 1) ** 2,
        wave_err=errors[:, 2],
        flux_err=errors[:, 1],
        linewidth_err=errors[:, 3],
        continuum_err=errors[:, 0],
        accepted=(flux > 0)
        & (sigma <= 50)
        & (chi_square <= WORST_CHI2 * n_used)
        & (abs(shift) <= 20)
        & covered,
    )


class FixedFit(NamedTuple):
    """One value for each spectrum.

    ``sn`` is defined as in the catalog, and is not quite the flux over its error.
    """

    flux: Array
    flux_err: Array
    continuum: Array
    sn: Array


def fit_fixed_line(spectra: ExtractedSpectra, wave: Array, width: Array) -> FixedFit:
    """A line of sigma ``width`` at exactly ``wave``, over a constant. It is linear, and of either sign."""
    x, width = (spectra.wave - wave[:, None]).astype(np.float32), width[:, None].astype(np.float32)
    line = unit_line(x, width).astype(np.float32)
    with np.errstate(all="ignore"):
        weight = np.where((np.abs(x) < FIT_REACH) & (spectra.error > 0), 1 / spectra.error**2, 0)
        mean_line, mean_flux = ((weight * y).sum(axis=1) / weight.sum(axis=1) for y in (line, spectra.flux))
        line -= mean_line[:, None]
        information = (weight * line**2).sum(axis=1)
        flux = (weight * line * spectra.flux).sum(axis=1) / information
        noise = np.sqrt((spectra.error**2 * (np.abs(x) <= np.maximum(2 * width, 3))).sum(axis=1))
        return FixedFit(flux, information**-0.5, mean_flux - flux * mean_line, SIGNAL_SHARE * flux / noise)


def in_catalog(fit: LineFit, sn_limit: float = SN_LIMIT) -> Array:
    """Which fits pass the catalog's cuts on S/N, ``chi2`` and width."""
    narrowest, widest = CATALOG_WIDTHS
    return (
        fit.accepted
        & (fit.sn >= sn_limit)
        & (fit.chi2 < CATALOG_CHI2)
        & (fit.linewidth >= narrowest)
        & (fit.linewidth <= widest)
    )


def _start(y: Array, used: Array) -> Array:
    """The first constant, flux, shift and sigma, (n, 4); NaN for a spectrum of under twelve bins."""
    constant = np.sort(np.where(used, y, np.nan), axis=1)[:, :12].mean(axis=1)
    flux = 1.75 * (np.where(used, y, -np.inf).max(axis=1) - constant)
    return np.column_stack([constant, flux, 0 * constant, SEARCH_WIDTH + 0 * constant])


def _linearise(parameters: Array, x: Array, y: Array, inverse_error: Array) -> tuple[Array, Array, Array]:
    """At these parameters: the curvature (n, 4, 4), the downhill slope (n, 4) and chi-square."""
    constant, flux, shift, sigma = parameters.T[..., None]
    z = (x - shift) / sigma
    line = unit_line(x - shift, sigma) * inverse_error
    slope = flux / sigma * line
    residual = (y - constant) * inverse_error - flux * line
    terms = np.stack([inverse_error, line, slope * z, slope * (z**2 - 1), residual], axis=1)
    products = terms @ terms.swapaxes(1, 2)
    return products[:, :4, :4], products[:, :4, 4], products[:, 4, 4]


def _inverse(matrices: Array) -> Array:
    """The inverse of each matrix, NaN for a singular one."""
    regular = np.abs(np.linalg.det(matrices)) > 1e-200
    inverse = np.full_like(matrices, np.nan)
    inverse[regular] = np.linalg.inv(matrices[regular])
    return inverse


def _descend(parameters: Array, x: Array, y: Array, inverse_error: Array) -> tuple[Array, Array]:
    """Improve ``parameters`` in place. Returns the final curvature and chi-square.

    A fit ends at its first successful step, after step one, that gains under 0.1% of chi-square. That is
    short of the minimum, and going further would move a tenth of the catalog's rows by over 1% in S/N.
    """
    curvature, slope, chi_square = _linearise(parameters, x, y, inverse_error)
    damping = np.full(len(x), 1e-3)
    active = np.flatnonzero(np.isfinite(chi_square))
    for step in range(_MOST_STEPS):
        if not len(active):
            break
        damped = curvature[active] * (1 + damping[active, None, None] * np.eye(4))
        trial = parameters[active] + (_inverse(damped) @ slope[active, :, None])[..., 0]
        new_curvature, new_slope, new_chi_square = _linearise(
            trial, x[active], y[active], inverse_error[active]
        )
        gain = chi_square[active] - new_chi_square
        success = gain > 0
        improved = active[success]
        parameters[improved] = trial[success]
        curvature[improved] = new_curvature[success]
        slope[improved] = new_slope[success]
        chi_square[improved] = new_chi_square[success]
        damping[active] *= np.where(success, 0.1, 10)
        settled = success & (gain < 1e-3 * new_chi_square) & (step > 0)
        active = active[~settled & (damping[active] <= 1e9)]
    return curvature, chi_square
