"""What is known of each network without torch: its settings, what it reads, and what is familiar to it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.cutouts.batch import HEIGHT, WIDTH, Cutouts, Request, centre
from hetdex_cnn.instrument.detector import fiber_profile

#: The networks see this many columns, about 40 Å on each side of the line.
CROP = 40
NARROWEST = 24
#: Columns at least this far from the centre are taken to be free of the line.
OFF_LINE = 8
#: The trace lies this far up a cutout, about a row below the centre.
TRACE_ROW = 2.9
_CORE = slice(CROP // 2 - 3, CROP // 2 + 4)
#: Upstream adds this to the deviation. Pixels that vary by little more would standardise to nothing.
_EPSILON, _FAINTEST = np.float32(1e-8), 1e-6


def require_size(height: int, width: int) -> None:
    if height < HEIGHT or width < NARROWEST:
        raise InputError(
            f"The cutouts are {height} rows by {width} columns. The model reads {HEIGHT} by {WIDTH}, and "
            f"needs at least {HEIGHT} by {NARROWEST}, with wavelength along the last axis."
        )


def off_line(width: int) -> Array:
    """The columns, of a cutout this wide, that hold only background."""
    return np.flatnonzero(np.abs(np.arange(width) - width // 2) >= OFF_LINE)


def window(pixels: Array, width: int = WIDTH) -> Array:
    """The central nine rows and ``width`` columns.

    A narrower cutout is continued on each side with its own off-line columns, so that the window has
    about the mean and deviation that the full one would have had.
    """
    pixels = centre(pixels, HEIGHT, width)
    have = pixels.shape[-1]
    if have == width:
        return pixels
    spare, before = off_line(have), width // 2 - have // 2
    left, right = spare[spare < have // 2], spare[spare > have // 2][::-1]
    return pixels[..., np.r_[np.resize(left, before)[::-1], :have, np.resize(right, width - have - before)]]


def standardise(images: Array) -> tuple[Array, Array]:
    """The collaboration's preprocessing: standardise all 9 by 100 pixels, and only then keep 40 columns.

    Returns the crops and each window's deviation. Both are NaN where float32 cannot standardise it.
    """
    full = window(images)
    with np.errstate(all="ignore"):
        full = full - full.mean(axis=(1, 2), keepdims=True)
        sigma = np.sqrt(np.einsum("nij,nij->n", full, full) / (HEIGHT * WIDTH))
        sigma[~((sigma > _FAINTEST) & np.isfinite(sigma))] = np.nan
        return centre(full, None, CROP) / (sigma + _EPSILON)[:, None, None], sigma


def _line_template() -> Array:
    """A faint line on a fibre's trace, over the `_CORE` columns, flattened and of unit length."""
    rows, columns = np.arange(HEIGHT)[:, None] - TRACE_ROW, np.arange(CROP)[_CORE] - CROP // 2
    template = np.exp(-0.5 * (columns / 1.6) ** 2 - np.log(2) * (rows / 2.7) ** 4).ravel()
    return (template / np.linalg.norm(template)).astype(np.float32)


_TEMPLATE = _line_template()


def fiber_residuals(fibers: Array, weights: Array) -> Array:
    """(n, 16): how far each of four fibres departs from what a point source would put in it.

    ``fibers`` is (n, 4, rows, columns). A source's share of the sum is taken out of each fibre. Of what
    is left at the line, in units of the noise, come its match to a line, its largest pixel and its
    scatter. The fourth number is the fibre's share of the four weights, since formats differ in what
    they normalise weights to. All are shifted and scaled to lie about zero for pure noise.
    """
    with np.errstate(all="ignore"):
        shares = weights / weights.sum(axis=1, keepdims=True)
        unit = shares / np.linalg.norm(shares, axis=1, keepdims=True)
        pixels = window(fibers, CROP).reshape(*unit.shape, -1)
        left = (np.eye(unit.shape[1], dtype=np.float32) - unit[:, :, None] * unit[:, None]) @ pixels
        noise = np.sqrt(np.einsum("nkp,nkp->n", left, left) / left[0].size)[:, None, None] + _EPSILON
        core = left.reshape(*unit.shape, HEIGHT, CROP)[..., _CORE].reshape(*unit.shape, -1) / noise
        return np.hstack(
            [4 * shares - 1, core @ _TEMPLATE / 3, (np.abs(core).max(axis=2) - 2.5) / 3, core.std(axis=2) - 1]
        )


#: The Gaussian sigmas, in columns, at which the line's strength is measured. The line spread is 1.2.
_LINE_WIDTHS = np.array([1.0, 1.6, 2.6, 4.5])
#: Stretches of a cutout, by their distance in columns from the line: under it, beside it, the rest of
#: what the survey's fit sees, and beyond that.
_STRETCHES = ((0, 3), (4, 10), (11, 25), (26, 50))
SPECTRUM_MEASURES = len(_LINE_WIDTHS) + 2 * len(_STRETCHES)


def _spectrum_filters() -> tuple[Array, Array, Array]:
    """The trace's profile (rows,), lines less their mean (columns, widths), and `_STRETCHES` as masks."""
    profile = fiber_profile(np.arange(HEIGHT) - TRACE_ROW)
    from_line = np.abs(np.arange(WIDTH) - WIDTH // 2)[:, None]
    fitted = from_line <= _STRETCHES[2][1]
    lines = np.exp(-0.5 * (from_line / _LINE_WIDTHS) ** 2) * fitted
    lines = (lines - lines.sum(axis=0) / fitted.sum()) * fitted
    nearest, farthest = np.transpose(_STRETCHES)
    return (
        (profile / np.linalg.norm(profile)).astype(np.float32),
        (lines / np.linalg.norm(lines, axis=0)).astype(np.float32),
        ((from_line >= nearest) & (from_line <= farthest)).astype(np.float32),
    )


_PROFILE, _LINES, _IN_STRETCH = _spectrum_filters()


def spectrum_measures(images: Array) -> Array:
    """(n, 12): the line, the baseline and the noise in the spectrum of each summed image.

    The survey's fit has a free constant, so noise passes for a line most easily where the baseline
    around it happens to be low. The crop and the standardisation hide that from the convolutions.

    The numbers are the line's significance at four widths; the baseline in the three stretches beside
    it, in standard errors; the noise in all four stretches, over that of the whole; and the scatter of
    the spectrum over what that noise explains. The noise is what the trace's profile leaves of each
    column, which a source does not change. All are squeezed to lie within a few units of zero.
    """
    pixels = window(images)
    with np.errstate(all="ignore"):
        spectrum = _PROFILE @ pixels
        # Weighting by the profile leaves out the quiet rows between traces.
        misfit = _PROFILE @ np.square(pixels - _PROFILE[:, None] * spectrum[:, None])
        variance = misfit / (_PROFILE @ (1 - _PROFILE**2))
        whole = variance.mean(axis=1, keepdims=True) + _EPSILON**2
        spectrum = spectrum / np.sqrt(whole)
        columns = _IN_STRETCH.sum(axis=0)
        line = np.log(np.maximum(spectrum @ _LINES, 1) / 5)
        baseline = (spectrum @ _IN_STRETCH / np.sqrt(columns))[:, 1:]
        noise = np.log(np.maximum(variance @ _IN_STRETCH / (columns * whole), 0.1))
        scatter = np.log(np.maximum(spectrum[:, off_line(WIDTH)].std(axis=1, keepdims=True), 0.1))
        return np.hstack(
            [4 * np.tanh(line), 3 * np.tanh(baseline / 4), 3 * np.tanh(noise), 3 * np.tanh(2 * scatter)]
        )


#: Each trait, and the least by which its limits are widened.
TRAITS = {"core": 0.0, "stripes": 0.0, "contrast": 0.0, "flat": 4.0, "ties": 2.0}
#: The share of the known cutouts that lies beyond each limit, before the limits are widened by this
#: share of their distance from the median.
_TAIL, _MARGIN = 0.002, 0.1
#: A line of about S/N 17 has this ``core``. Brighter ones are too rare for a sample to show their range, and
#: their own light raises the first three traits, so those have no upper limit for them.
_BRIGHT = 3.0
#: Ordinary data have under 1% of their rows marked. Above this share, the whole input has drifted.
DRIFT_SHARE = 0.05

Limits = dict[str, list[float]]


def traits(crops: Array) -> Array:
    """(n, traits) of standardised crops.

    They are the light at the line; the variance on the trace over that in the gap above it; the crop's
    share of the window's variance; how many pixels equal their neighbour; and how many share the
    highest value.
    """
    flat = crops.reshape(len(crops), -1)
    power = np.einsum("nij,nij->ni", crops, crops)
    scatter = np.maximum(power - np.einsum("nij->ni", crops) ** 2 / CROP, 1e-6)  # blind to a continuum
    out = np.empty((len(crops), len(TRAITS)), np.float32)
    out[:, 0] = np.einsum("nij->n", crops[:, 1:6, CROP // 2 - 2 : CROP // 2 + 3]) / 25
    out[:, 1] = np.log(scatter[:, 1:5].sum(axis=1) / scatter[:, 7:].sum(axis=1))
    out[:, 2] = power.sum(axis=1) / flat.shape[1]
    out[:, 3] = (flat[:, 1:] == flat[:, :-1]).sum(axis=1, dtype=np.uint16)
    out[:, 4] = (flat == flat.max(axis=1, keepdims=True)).sum(axis=1, dtype=np.uint16)
    return out


def fit_limits(crops: Array) -> Limits:
    """For each of the `traits`, the range outside which a cutout is unlike these training cutouts."""
    low, middle, high = np.quantile(traits(crops), [_TAIL, 0.5, 1 - _TAIL], axis=0)
    # A small sample has not seen its own tails.
    margin, least = _MARGIN + 30 / len(crops), list(TRAITS.values())
    low, high = (
        low - np.maximum(margin * (middle - low), least),
        high + np.maximum(margin * (high - middle), least),
    )
    return {name: [float(a), float(b)] for name, a, b in zip(TRAITS, low, high, strict=True)}


def unfamiliar(crops: Array, limits: Limits) -> Array:
    """True for each cutout that has one of its `traits` outside the limits."""
    values, (low, high) = traits(crops), np.array([limits[name] for name in TRAITS], np.float32).T
    above = values > high
    above[values[:, 0] > _BRIGHT, :3] = False
    return ((values < low) | above).any(axis=1)


class Inputs(NamedTuple):
    #: (n, 1, 9, 40): the standardised sum of the fibres.
    pixels: Array
    #: (n, extras): numbers that go straight to the classifier.
    extras: Array


@dataclass(frozen=True)
class Shape:
    """A network's settings. The defaults are Table 4 of Mukae et al."""

    channels: int = 16
    kernel1: int = 3
    kernel2: int = 7
    hidden: int = 32
    slope: float = 0.1
    dropout: float = 0.2

    def __post_init__(self) -> None:
        if not (1 <= self.channels <= 128 and 1 <= self.hidden <= 1024):
            raise InputError("A network has 1 to 128 channels and 1 to 1024 hidden units.")
        if not {self.kernel1, self.kernel2} <= {1, 3, 5, 7, 9}:
            raise InputError("kernel1 and kernel2 must be 1, 3, 5, 7 or 9.")
        if not (0 <= self.slope < 1 and 0 <= self.dropout < 1):
            raise InputError("slope and dropout must be at least 0 and less than 1.")


class Reading(NamedTuple):
    """What a network needs in a batch, and how the batch becomes its `Inputs`."""

    request: Request
    prepare: Callable[[Cutouts], Inputs]


def _summed_image(cutouts: Cutouts) -> Inputs:
    return Inputs(standardise(cutouts.images)[0][:, None], np.empty((len(cutouts), 0), np.float32))


def _image_and_fibers(cutouts: Cutouts) -> Inputs:
    assert cutouts.fibers is not None and cutouts.weights is not None
    crops, sigma = standardise(cutouts.images)
    noise = np.log(sigma / 2)  # about zero in a typical shot
    extras = np.column_stack([fiber_residuals(cutouts.fibers, cutouts.weights), noise])
    return Inputs(crops[:, None], extras.astype(np.float32))


def _image_fibers_and_spectrum(cutouts: Cutouts) -> Inputs:
    pixels, extras = _image_and_fibers(cutouts)
    return Inputs(pixels, np.hstack([extras, spectrum_measures(cutouts.images)], dtype=np.float32))


_WITH_FIBERS = Request(fiber_width=CROP, needs_fibers=True)
#: By the architecture's name, as in `networks.ARCHITECTURES`.
READINGS = {
    "paper": Reading(Request(), _summed_image),
    "fibers": Reading(_WITH_FIBERS, _image_fibers_and_spectrum),
    "fibers-v1": Reading(_WITH_FIBERS, _image_and_fibers),
}


def stored_architecture(card: Mapping[str, Any]) -> str:
    """The architecture of a model folder. Format version 1's fibre network reads no spectrum."""
    if card["arch"] == "fibers" and card.get("format_version", 1) == 1:
        return "fibers-v1"
    return str(card["arch"])
