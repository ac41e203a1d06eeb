"""All that is known of one candidate, and the words in which it is shown."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.status import Status
from hetdex_cnn.instrument.fit import SEARCH_WIDTH
from hetdex_cnn.survey.constants import SN_LIMIT, is_continuum_id, redshift
from hetdex_cnn.vetting.panels import CatalogLine, Panels, plots, tile_rows

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ELIXER_REPORTS = "https://web.corral.tacc.utexas.edu/hetdex/HETDEX/pdr/pdr1/detect/elixer"
#: An upper limit lies this many errors above the flux.
LIMIT_SIGMAS = 3
_FLUX_UNIT = "x 10^-17 erg/s/cm^2"


@dataclass(frozen=True, eq=False)
class Card:
    """One candidate, as `check` returns it. A number that the input lacks is NaN, and an array is None.

    ``card.answer()`` says in words whether it is real and how bright. ``str(card)`` is its line in the
    terminal, and ``card.figure()`` its picture, which a notebook shows by itself.

    Attributes
    ----------
    detectid : int or None
        None for a position at which the catalog has no line.
    shotid : int or None
    ra, dec : float
        Degrees.
    wave, linewidth : float
        The line's centre and Gaussian sigma, Å.
    flux, flux_err : float
        The line's flux and its 1σ error, 1e-17 erg/s/cm².
    flux_limit : float
        For a position with no line of the catalog's S/N: the 3σ upper limit on the flux of a point source
        exactly there, in the same unit.
    sn, chi2 : float
    seeing : float
        The shot's FWHM, arcseconds.
    cnn_score : float
        The score that ``model`` gives it now.
    model : str or None
    stored_score, stored_prob : float
        The input's own ``cnn_score`` and ``cnn_prob``.
    cnn_prob : float
        The probability that ``model`` gives it now, if its calibration serves this line; else the input's
        own.
    calibration : str or None
        What that new probability means, and the sample that it rests on.
    real_means : str
        What the new probability is of: "real", or such as "kept by a volunteer".
    published_score : float
        The input's ``p_cnn`` or ``CNN_Score_2D_Spectra``.
    cnn_status : int
        The bits of `Status`.
    status : str
        In words, why it has no score or why its score needs care. Empty if all is well.
    image : (9, 40) or None
        The weighted sum of all fibres about the line.
    fibers : (fibres, 9, 40) or None
        Up to four fibres of highest weight, unweighted.
    weights : (fibres,) or None
    spectrum, spectrum_err : (1036,) or None
        1e-17 erg/s/cm²/Å, at 3470 + 2i Å.
    maps : (2, 9, 40) or None
        Grad-CAM++ of the two convolutional layers, 0 to 1.
    simulated : bool
    from_table : bool
        Whether the input table gave the whole answer, since there was no survey in which to find pixels.
    """

    detectid: int | None
    shotid: int | None = None
    ra: float = math.nan
    dec: float = math.nan
    wave: float = math.nan
    linewidth: float = math.nan
    flux: float = math.nan
    sn: float = math.nan
    chi2: float = math.nan
    seeing: float = math.nan
    cnn_score: float = math.nan
    model: str | None = None
    stored_score: float = math.nan
    cnn_prob: float = math.nan
    published_score: float = math.nan
    cnn_status: int = 0
    status: str = ""
    image: Array | None = field(default=None, repr=False)
    fibers: Array | None = field(default=None, repr=False)
    weights: Array | None = field(default=None, repr=False)
    spectrum: Array | None = field(default=None, repr=False)
    spectrum_err: Array | None = field(default=None, repr=False)
    maps: Array | None = field(default=None, repr=False)
    simulated: bool = False
    calibration: str | None = None
    stored_prob: float = math.nan
    from_table: bool = False
    flux_err: float = math.nan
    flux_limit: float = math.nan
    real_means: str = "real"

    @property
    def name(self) -> str:
        """Its id; for a position without one, "position"."""
        return "position" if self.detectid is None else str(self.detectid)

    @property
    def is_not_a_line(self) -> bool:
        """Whether it is a continuum source, which has no line to score."""
        return bool(self.cnn_status & Status.MISSING and is_continuum_id(np.asarray(self.detectid or 0)))

    @property
    def z(self) -> float:
        """The redshift, if the line is Lyman-alpha."""
        return float(redshift(np.asarray(self.wave)))

    @property
    def shot(self) -> str | None:
        """The shot as the survey's files name it, such as ``20190208v035``."""
        return None if self.shotid is None else f"{self.shotid // 1000}v{self.shotid % 1000:03d}"

    @property
    def report_url(self) -> str | None:
        """Where the public release keeps ELiXer's report on this id."""
        return f"{_ELIXER_REPORTS}/{self.name[:5]}/{self.name}.jpg" if len(self.name) == 10 else None

    def measurements(self) -> list[tuple[str, str]]:
        """The name and the text of each measurement that is known."""
        texts = _known(
            ("wavelength", self.wave, "{:.1f} Å"),
            ("z(Lyα)", self.z, "{:.3f}"),
            ("S/N", self.sn, "{:.2f}"),
            ("width σ", self.linewidth, "{:.1f} Å"),
            ("χ²", self.chi2, "{:.2f}"),
            ("RA", self.ra, "{:.5f}°"),
            ("Dec", self.dec, "{:+.5f}°"),
            ("seeing", self.seeing, "{:.1f}″"),
        )
        return texts if self.shot is None else [*texts, ("shot", self.shot)]

    def scores(self) -> list[tuple[str, str]]:
        """The name and the text of each score that is known."""
        return _known(
            ("score", self.cnn_score, "{:.3f}"),
            ("probability", self.cnn_prob if self.calibration else math.nan, "{:.3f}"),
            ("stored score", self.stored_score, "{:.3f}"),
            ("published score", self.published_score, "{:.3f}"),
            ("stored probability", self.stored_prob, "{:.3f}"),
        )

    def status_in_words(self) -> str:
        """`status`, or else that there is nothing to report; and the model, if it gave a score."""
        words = self.status or "scored, with no warning"
        return words if math.isnan(self.cnn_score) else f"{words} (model {self.model})"

    def answer(self) -> str:
        """Its probability, and its flux or the limit on it, as sentences in ASCII that can be quoted."""
        if math.isfinite(self.flux_limit):
            sentences = [self._limit_in_words()]
        elif self.is_not_a_line or not (self.scores() or math.isfinite(self.flux)):
            return f"No probability or flux can be given ({self.status})."
        else:
            sentences = [self._probability_in_words(), self._flux_in_words()]
        if self.cnn_status & Status.UNFAMILIAR and math.isnan(self.flux_limit):
            sentences.append("The cutout is unlike those that the model knows, so look before you trust it.")
        if self.simulated:
            sentences.append("The data are simulated.")
        return " ".join(sentences)

    def _probability_in_words(self) -> str:
        line = f"the line at {self.wave:.1f} Angstrom" if math.isfinite(self.wave) else "this line"
        if self.calibration:
            return f"The probability that {line} is {self.real_means} is {_percent(self.cnn_prob)}."
        if math.isfinite(self.stored_prob):
            return f"The input's own calibration gives {line} a probability of {_percent(self.stored_prob)}."
        if not self.scores():
            return f"There is no score for {line}, and so no probability."
        name, score = self.scores()[0]
        return (
            f"There is no calibrated probability for {line}. Its {name} is {score}, "
            "which only ranks lines, from 0 (looks false) to 1 (looks real)."
        )

    def _flux_in_words(self) -> str:
        if not math.isfinite(self.flux):
            return "The input gives no flux."
        if not 0 < self.flux_err < math.inf:
            return f"Its flux is {self.flux:.1f} {_FLUX_UNIT}; the input gives no error."
        decimals = max(1 - math.floor(math.log10(self.flux_err)), 0)  # two digits of the error
        flux = f"({self.flux:.{decimals}f} +/- {self.flux_err:.{decimals}f})"
        return f"Its flux is {flux} {_FLUX_UNIT}, where +/- is the fit's 1-sigma error."

    def _limit_in_words(self) -> str:
        return (
            f"No line here reaches the catalog's S/N of {SN_LIMIT} in shot {self.shot}. The flux at the "
            f"given position and wavelength is below {self.flux_limit:.1f} {_FLUX_UNIT} "
            f"({LIMIT_SIGMAS}-sigma upper limit, for a point source whose line has a Gaussian sigma of "
            f"{SEARCH_WIDTH:g} Angstrom)."
        )

    def __str__(self) -> str:
        """One line, in ASCII so that any terminal can print it."""
        measured = _known(
            ("S/N", self.sn, "{:.2f}"),
            ("wave", self.wave, "{:.1f}"),
            ("z", self.z, "{:.3f}"),
            ("RA", self.ra, "{:.5f}"),
            ("Dec", self.dec, "{:+.5f}"),
        )
        parts = [self.name, *(f"{name} {text}" for name, text in self.scores() + measured)]
        if self.shot:
            parts.append(f"shot {self.shot}")
        if self.status:
            parts.append(f"({self.status})")
        return "  ".join(parts)

    def figure(self) -> Figure:
        """The card as a matplotlib figure."""
        from hetdex_cnn.vetting.figure import draw_card

        return draw_card(panels_of(self))

    def _repr_png_(self) -> bytes:
        from hetdex_cnn.vetting.figure import draw_card

        return draw_card(panels_of(self))._repr_png_()


def panels_of(card: Card) -> Panels:
    """What the figure and the vetting page show of a card."""
    return Panels(
        name=card.name,
        answer=card.answer(),
        scores=card.scores(),
        measurements=card.measurements(),
        status=card.status_in_words(),
        needs_care=bool(card.status),
        simulated=card.simulated,
        tiles=tile_rows(card.image, card.fibers, card.weights, card.maps),
        plots=plots(card.spectrum, card.spectrum_err, CatalogLine(card.wave, card.flux, card.linewidth)),
    )


def _percent(probability: float) -> str:
    """No calibration can tell certainty from 99%."""
    if probability > 0.99:
        return "over 99%"
    return "under 1%" if probability < 0.01 else f"{probability:.0%}"


def _known(*entries: tuple[str, float, str]) -> list[tuple[str, str]]:
    """Of (name, value, format), the name and the formatted value wherever the value is a number."""
    return [(name, form.format(value)) for name, value, form in entries if math.isfinite(value)]
