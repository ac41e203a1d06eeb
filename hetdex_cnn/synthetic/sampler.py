"""The quick sampler: candidates in stamps of pixels, without the sky around them.

A noise peak turns up once in a million tries. So the noise along the search's template is drawn from
its tail, jointly with the strength of whatever is really there, and the rest of it is ordinary.

The fibre spectra are then calibrated, searched and fitted as those of a whole frame are. The pipeline
decides: a site that passes gets its pixels, and one that fails is drawn again. For a shot file, `pack` and
`paste` put the stamps into whole frames, far more densely than the sky has them.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.instrument.detector import noise_of
from hetdex_cnn.instrument.extraction import Patches, bins_about, fill_masks
from hetdex_cnn.instrument.fit import FIT_REACH, SEARCH_WIDTH, SIGNAL_SHARE, in_catalog, unit_line
from hetdex_cnn.instrument.psf import PipelinePSF
from hetdex_cnn.instrument.search import COARSE, PEAK_SN, measure
from hetdex_cnn.instrument.stamp import CENTRE, STAMP_ROWS, line_electrons, sum_rows
from hetdex_cnn.survey.constants import SPECTRUM_WAVE
from hetdex_cnn.survey.sky import distance
from hetdex_cnn.synthetic import virus
from hetdex_cnn.synthetic.artifacts import ARTIFACTS, STRENGTH, Scene, background_faults, is_visible
from hetdex_cnn.synthetic.frames import (
    WORST_CHI2FIB,
    Extractor,
    Frames,
    ProfileFit,
    calibrate,
    candidate_rows,
    fiber_chi2,
    fit_profile,
)
from hetdex_cnn.synthetic.ifu import OWN_ROWS, Ifu
from hetdex_cnn.synthetic.sources import IS_REAL, NAMES, NOISE, POPULATIONS, Population, choose

#: The columns that the search and the fit see: 50 Å on each side of a peak, which may move a little.
WINDOW = slice(CENTRE - 29, CENTRE + 30)
#: A lattice of templates stands for the search: its coarse raster, at these Å from the site.
_SHIFTS = np.array([-3.0, -1.5, 0.0, 1.5, 3.0], np.float32)
_MIDDLE_POSITION, _MIDDLE_SHIFT = len(COARSE) // 2, len(_SHIFTS) // 2
#: 98% of the noise peaks in a catalog, and 99% of the lines, exceed this somewhere on the lattice.
_PEAK = 4.55
#: And over 99% of the lines exceed this at their own place. Noise beside a faint one may do the rest.
_LINE_TAIL = 3.3
#: Artifacts have no sky to agree with, so theirs begins where more of the tries succeed.
_ARTIFACT_TAIL = 4.7
_TRIES = 6


class Columns(NamedTuple):
    """What a scene puts in the fibres' extracted columns: (site, fibre, `WINDOW`), electrons."""

    light: Array
    pattern: Array
    #: The true variance without the pattern, and what a pattern of unit amplitude adds to it.
    variance: Array
    pattern_variance: Array


class Lattice:
    """The search's S/N on a lattice about each site. It is linear in the fibres' columns.

    ``gain`` (electrons for unit flux) and ``noise`` (electrons, as assumed) are (site, fibre, `WINDOW`).
    """

    def __init__(self, scene: Scene, psf: PipelinePSF, gain: Array, noise: Array) -> None:
        usable = ~scene.rejected[..., WINDOW]
        from_centre = scene.from_site[:, :, None, WINDOW] - _SHIFTS[:, None]
        line = unit_line(from_centre, SEARCH_WIDTH).astype(np.float32)
        precision = np.square(gain / noise)
        weight = (precision * (np.abs(scene.from_site[..., WINDOW]) < FIT_REACH))[:, :, None]
        # The fit has a free constant, so only the part of the line that a constant cannot mimic counts.
        line -= (weight * line).sum(axis=-1, keepdims=True) / weight.sum(axis=-1, keepdims=True)
        to_flux = weight * line / (weight * line * line).sum(axis=-1, keepdims=True)
        #: (site, fibre, shift, column): from electrons to the line's flux in the fibre.
        self._to_flux = to_flux * (usable / gain)[:, :, None]

        offset = scene.sites.offset[:, None] - COARSE[:, None]
        of_flux, of_variance = (c[..., 0] for c in psf.coefficients(offset, scene.sites.wave[:, None, None]))
        middle = weight.shape[-1] // 2
        under_line = 6 * (1 / precision[..., middle - 3 : middle + 4]).mean(axis=-1) * usable.any(axis=-1)
        #: (site, position, fibre): from the fibres' fluxes to the S/N.
        self._to_sn = SIGNAL_SHARE * of_flux / np.sqrt(of_variance @ under_line[..., None] + 1e-30)
        #: (site, fibre, column): from electrons to the S/N at the site itself.
        self.template = self._to_sn[:, _MIDDLE_POSITION, :, None] * self._to_flux[:, :, _MIDDLE_SHIFT]

    def at_site(self, electrons: Array) -> Array:
        """The S/N (site,) of ``electrons`` (site, fibre, column) at the site itself."""
        return np.einsum("nkc,nkc->n", self.template, electrons)

    def everywhere(self, electrons: Array) -> Array:
        """The S/N (site, try, position, shift) of ``electrons`` (site, fibre, try, column)."""
        flux = electrons @ self._to_flux.swapaxes(-1, -2)
        sn = self._to_sn @ flux.reshape(*flux.shape[:2], -1)
        return sn.reshape(len(sn), len(COARSE), -1, len(_SHIFTS)).swapaxes(1, 2)


class Drawn(NamedTuple):
    """The sites at which a peak was drawn, and for each of them what it is."""

    site: Array
    amplitude: Array  #: of the scene's pattern
    electrons: Array  #: (site, fibre, `WINDOW`)
    #: The lattice's highest point: arcsec and Å from the site.
    position: Array
    shift: Array

    def take(self, which: Array) -> Drawn:
        return Drawn(*(values[which] for values in self))


def draw_peaks(
    lattice: Lattice, columns: Columns, prior: Array, family: Array, rng: np.random.Generator
) -> Drawn:
    """Try each site a few times, and keep its first peak.

    ``prior`` (site, len(`STRENGTH`)) is how common each strength of the pattern is: all zero for noise.
    """
    is_noise = ~prior.any(axis=1, keepdims=True)
    tail = np.select([IS_REAL[family], family == NOISE], [_LINE_TAIL, _PEAK], _ARTIFACT_TAIL)
    amplitude, electrons = _draw_tails(lattice, columns, prior, tail, rng)
    sn = lattice.everywhere(electrons).reshape(len(prior), _TRIES, -1)
    position, shift = np.divmod(sn.argmax(axis=-1), len(_SHIFTS))
    # A noise peak may exceed the limit at several points, and would be drawn from each of them. It
    # belongs to its highest. A source has one place, wherever its peak lies.
    is_highest = (position == _MIDDLE_POSITION) & (shift == _MIDDLE_SHIFT)
    is_peak = (sn.max(axis=-1) > _PEAK) & (is_highest | ~is_noise)
    site = np.flatnonzero(is_peak.any(axis=1))
    first = is_peak.argmax(axis=1)[site]
    return Drawn(
        site,
        amplitude[site, first],
        electrons[site, :, first],
        COARSE[position[site, first]],
        _SHIFTS[shift[site, first]],
    )


def _draw_tails(
    lattice: Lattice, columns: Columns, prior: Array, tail: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Amplitudes (site, try) and electrons (site, fibre, try, column), given an S/N over ``tail``."""
    template = lattice.template
    lacking = (tail - lattice.at_site(columns.light))[:, None]
    scatter = np.sqrt(lattice.at_site(template * columns.variance))[:, None] + 1e-9
    odds = prior * ndtr((STRENGTH - lacking) / scatter)
    strength = STRENGTH[choose(odds, rng, _TRIES)] * odds.any(axis=1, keepdims=True)
    amplitude = (strength / np.maximum(lattice.at_site(columns.pattern), 1e-30)[:, None]).astype(np.float32)
    in_tail = (1 - rng.random(strength.shape)) * ndtr((strength - lacking) / scatter)
    deviations = -ndtri(in_tail.clip(1e-300, 1 - 1e-12))

    def of_try(values: Array) -> Array:
        return values.astype(np.float32)[:, None, :, None]

    variance = columns.variance[:, :, None] + of_try(amplitude) * columns.pattern_variance[:, :, None]
    noise = rng.standard_normal(variance.shape, np.float32) * np.sqrt(variance)
    # Replace the noise's part along the template with the one from the tail.
    direction = variance * template[:, :, None]
    along_variance = np.einsum("nktc,nkc->nt", direction, template) + 1e-18
    along = np.einsum("nktc,nkc->nt", noise, template)
    noise += direction * of_try((deviations * np.sqrt(along_variance) - along) / along_variance)
    return amplitude, noise + columns.light[:, :, None] + of_try(amplitude) * columns.pattern[:, :, None]


#: What to draw: a family's number, where, and for a real line its true Gaussian sigma.
ORDER = np.dtype([("family", "i4"), ("position", "f8", 2), ("wave", "f8"), ("width", "f8")])
_MOST_TRIES, _SITES_AT_ONCE = 32, 64
#: The search refines the peaks of its coarse raster that pass `PEAK_SN`. Refining adds about this factor.
_REFINED_GAIN = 1.008
#: The bins that are calibrated: the fit's 50 Å on each side, and a little for the peak to move.
_BINS = 54
#: Only so many of the nearest fibres get enough of a line to raise their errors.
_LIT_FIBERS = 12
#: A cutout lies within its stamp if it is centred within this many Å of it.
_FARTHEST_CUTOUT = 5.5
#: The columns under the line.
_CORE = slice(CENTRE - 4, CENTRE + 5)


class Sampled(NamedTuple):
    """Candidates, with the number of the order that each fills."""

    order: Array
    rows: Array  #: of `CANDIDATE`
    stamps: Array  #: (n, k, 9, 108): clean pixels, centred on the order's wavelength
    #: (n, 3, bins): the extracted spectrum about the line, as wavelength, flux and error.
    spectra: Array

    def take(self, which: Array) -> Sampled:
        return Sampled(*(values[which] for values in self))


def joined(samples: list[Sampled]) -> Sampled:
    return Sampled(*(np.concatenate(parts) for parts in zip(*samples, strict=True)))


def sample(ifu: Ifu, orders: Array, rng: np.random.Generator) -> Sampled:
    """A candidate for each of the ``orders``, in their order. A few, as on dead fibres, yield none."""
    samples = []
    tries, filled = np.zeros(len(orders), int), np.zeros(len(orders), bool)
    while len(waiting := np.flatnonzero(~filled & (tries < _MOST_TRIES))):
        # The last few are tried several times in a batch, since a small batch costs as much as a large.
        batch = np.tile(waiting, np.clip(_SITES_AT_ONCE // 2 // len(waiting), 1, 8))[:_SITES_AT_ONCE]
        np.add.at(tries, batch, 1)
        drawn = _Attempt(ifu, orders[batch], rng).observe()
        order, first = np.unique(batch[drawn.order], return_index=True)
        samples.append(drawn.take(first)._replace(order=order))
        filled[order] = True
    everything = joined(samples)
    return everything.take(np.argsort(everything.order))


class _Attempt:
    """One try at each of a batch of orders."""

    def __init__(self, ifu: Ifu, orders: Array, rng: np.random.Generator) -> None:
        shot = ifu.shot
        self.ifu = ifu
        self.orders = orders
        self.rng = rng
        self.exposed = ifu.nearest(orders["position"])
        sites = ifu.sites(orders["position"], orders["wave"], self.exposed)
        self.scene = scene = Scene(sites, shot.seeing, rng, shot.trace_offset, shot.conditions.psf_beta)
        exposed = self.exposed[..., None]
        self.gain = ifu.gain(exposed, scene.wave)
        self.sky = ifu.sky(exposed, scene.wave)
        self.column_noise = virus.column_noise(self.sky[..., WINDOW], ifu.read_noise[exposed])

        scene.rejected |= ifu.dead[exposed]
        background_faults(scene)
        for number in np.unique(orders["family"]):
            name, at = NAMES[number], np.flatnonzero(orders["family"] == number)
            if name in POPULATIONS:
                self._draw_line(POPULATIONS[name], at)
            elif name in ARTIFACTS:
                ARTIFACTS[name].draw(scene, at)

        sky_pixels = (scene.own + scene.above)[..., None] * self.sky[:, :, None]
        #: The variance of the pixels that the reduction assumes.
        self.assumed = sky_pixels + np.square(ifu.read_noise[exposed, None])
        self.excess = shot.excess(scene.wave)
        self.excess_squared = np.square(self.excess)[:, :, None]
        #: The true one, without the pattern's photons.
        self.variance = self.assumed * np.square(scene.boost) + np.maximum(scene.light, 0)
        self.variance *= self.excess_squared
        scene.light += sky_pixels * ifu.sky_error[exposed, None]
        self.extraction = scene.extraction()

    def _draw_line(self, population: Population, at: Array) -> None:
        """The pattern is a line of 1e-17 erg/s/cm², so that its amplitude will be its flux."""
        scene, shot = self.scene, self.ifu.shot
        source = scene.source(at, fwhm=population.fwhm(shot))
        width = self.orders["width"][at, None, None, None].astype(np.float32)
        scene.pattern[at] = line_electrons(
            source, scene.from_site[at, :, None], width, self.gain[at, :, None], shot.conditions.red_wing
        )
        continuum = population.draw_continuum(len(at), self.rng).astype(np.float32)
        scene.light[at] += source * continuum[:, None, None, None]

    def observe(self) -> Sampled:
        """Those that the pipeline detects. ``order`` counts within the batch."""
        drawn = self._draw_peaks()
        rows, spectra, passed = self._measure(drawn)
        drawn = drawn.take(passed)
        rows, spectra = rows[passed], spectra[passed]

        stamps, extracted = self._reduce(drawn.site, self._pixels(drawn))
        first = np.rint(self.scene.sites.column[drawn.site]) - CENTRE
        rows["chi2fib"] = fiber_chi2(self.ifu, rows, extracted.chi2, first)
        # The pixels may show that the reduction would have masked what made the peak.
        is_masked = (extracted.rejected & ~self.scene.rejected[drawn.site])[..., _CORE].any(axis=(1, 2))
        return Sampled(drawn.site, rows, stamps, spectra).take(~is_masked & (rows["chi2fib"] < WORST_CHI2FIB))

    def _measure(self, drawn: Drawn) -> tuple[Array, Array, Array]:
        """The pipeline's rows and spectra for the drawn peaks, and which of them it would list."""
        orders, exposed = self.orders[drawn.site], self.exposed[drawn.site]
        sites = self.scene.sites[drawn.site]
        counts = drawn.electrons * ~self.scene.rejected[drawn.site, :, WINDOW]
        first = np.rint(sites.column)[..., None] - CENTRE + WINDOW.start
        wave = SPECTRUM_WAVE[bins_about(sites.wave, _BINS)]
        calibrated = calibrate(self.ifu, exposed[..., None], counts, first, wave[:, None], _LIT_FIBERS)
        patches = Patches(sites.offset.astype(np.float32), *fill_masks(*calibrated), wave)
        measured = measure(
            self.ifu.shot.pipeline_psf, patches.seen_from(drawn.position), sites.wave + drawn.shift
        )

        rows = candidate_rows(orders["position"] + drawn.position, exposed, measured)
        rows["family"] = orders["family"]
        rows["true_flux"] = drawn.amplitude * IS_REAL[orders["family"]]
        is_found = measured.search_sn > PEAK_SN * _REFINED_GAIN
        fits_stamp = np.abs(measured.wavein - sites.wave) < _FARTHEST_CUTOUT
        spectra = np.stack([wave, measured.spectra.flux, measured.spectra.error], axis=1)
        return rows, spectra, in_catalog(measured.fit) & is_found & fits_stamp

    def _draw_peaks(self) -> Drawn:
        scene = self.scene
        squares = np.square(self.extraction)
        photons = np.maximum(scene.pattern[..., WINDOW], 0) * self.excess_squared[..., WINDOW]
        columns = Columns(
            light=sum_rows(self.extraction, scene.light[..., WINDOW]),
            pattern=sum_rows(self.extraction, scene.pattern[..., WINDOW]),
            variance=sum_rows(squares, self.variance[..., WINDOW]),
            pattern_variance=sum_rows(squares, photons),
        )
        # The pipeline's errors grow with a neighbour's continuum.
        sky, continuum = self.sky[..., WINDOW], np.maximum(columns.light.mean(axis=-1, keepdims=True), 0)
        noise = self.column_noise * noise_of(sky + continuum) / noise_of(sky)
        lattice = Lattice(scene, self.ifu.shot.pipeline_psf, self.gain[..., WINDOW], noise)
        sn = lattice.at_site(columns.pattern)
        visible = is_visible(scene, sn)
        for name, population in POPULATIONS.items():
            at = (self.orders["family"] == NAMES.index(name)) & visible
            scene.prior[at] = population.planted_counts(scene.sites.wave[at, None], STRENGTH / sn[at, None])
        drawn = draw_peaks(lattice, columns, scene.prior * visible[:, None], self.orders["family"], self.rng)
        # A pattern that cannot be seen would leave a noise peak under its family's name.
        hidden = columns.pattern.any(axis=(1, 2)) & ~(visible & scene.prior.any(axis=1))
        return drawn.take(~hidden[drawn.site])

    def _pixels(self, drawn: Drawn) -> Array:
        """Noisy stamps of detector pixels which, once extracted, give the fibre spectra that were drawn."""
        at = drawn.site
        signal = self.scene.pattern[at] * drawn.amplitude[:, None, None, None]
        variance = self.variance[at] + np.maximum(signal, 0) * self.excess_squared[at]
        expected = self.scene.light[at] + signal
        rows = self.extraction[at]
        # A column that came out high holds more photons, which scatter more among its rows. Without
        # this, noise peaks would be smoother than lines of the same S/N.
        surplus = drawn.electrons - sum_rows(rows, expected[..., WINDOW])
        surplus *= (self.sky[at, :, WINDOW] / np.square(self.column_noise[at])) * self.excess[at, :, WINDOW]
        variance[..., WINDOW] += self.scene.own[at, ..., None] * surplus[:, :, None]
        pixels = expected + self.rng.standard_normal(variance.shape, np.float32) * np.sqrt(np.abs(variance))
        # Gaussian noise, given a weighted sum of it: each pixel takes its share of what the sum lacks.
        direction = rows[..., None] * variance[..., WINDOW]
        lacking = drawn.electrons - sum_rows(rows, pixels[..., WINDOW])
        pixels[..., WINDOW] += direction * (lacking / sum_rows(rows, direction))[:, :, None]
        return pixels

    def _reduce(self, at: Array, pixels: Array) -> tuple[Array, ProfileFit]:
        """The clean stamps, with zeros where the reduction leaves them, and their extracted columns."""
        scene, own = self.scene, slice(OWN_ROWS)
        extracted = fit_profile(
            pixels[:, :, own], scene.own[at, :, own, None], self.assumed[at, :, own], scene.rejected[at]
        )
        sites = scene.sites[at]
        pixels[:, :, : OWN_ROWS + 1] *= ~extracted.rejected[:, :, None]
        pixels[:, :, OWN_ROWS + 1 :] *= sites.on_detector
        pixels[:, :, OWN_ROWS][np.rint(sites.next_trace) - np.rint(sites.trace) < STAMP_ROWS] = 0
        return pixels, extracted


#: A candidate's pixels are pasted this many columns to each side: all that its fit sees.
_REACH = 28
#: It has to itself the fibres within this many arcsec. The farther ones weigh little.
_CLAIMED = 3.2
_POSITIONS_TO_TRY = 1500


def pack(ifu: Ifu, wave: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Positions for lines at ``wave``, so that no two share the pixels that their fits see.

    Returns the positions, and which of the lines found room.
    """
    options = ifu.random_positions(_POSITIONS_TO_TRY, rng)
    exposed = ifu.nearest(options)
    # The nearest fibre stands in for those that are not claimed.
    claimed = np.where(distance(ifu.position[exposed] - options[:, None]) < _CLAIMED, exposed, exposed[:, :1])
    margin = 4 * _REACH
    taken = np.zeros((virus.DETECTOR + 2 * margin, len(ifu)), bool)
    chosen = np.full(len(wave), -1)
    for line, column in enumerate(np.rint(virus.column_of(wave)).astype(int) + margin):
        free = np.flatnonzero(~taken[column][claimed].any(axis=1))
        if len(free):
            chosen[line] = rng.choice(free)
            taken[column - 2 * _REACH - 1 : column + 2 * _REACH + 2, claimed[chosen[line]]] = True
    return options[chosen], chosen >= 0


def paste(ifu: Ifu, orders: Array, sampled: Sampled, rng: np.random.Generator) -> tuple[Extractor, Array]:
    """Blank frames with the ``sampled`` stamps pasted in, and the candidates as measured in those frames.

    Measuring them again makes the catalog agree with the stored spectra. A few then fail its cuts.
    """
    frames = Frames(ifu)
    frames.expose(rng)
    orders, exposed = orders[sampled.order], sampled.rows["exposed"]
    pasted = np.s_[:, :, : OWN_ROWS + 1, CENTRE - _REACH : CENTRE + _REACH + 1]
    index, on_detector = ifu.sites(orders["position"], orders["wave"], exposed).in_frames()
    index, on_detector, stamps = index[pasted], on_detector[pasted], sampled.stamps[pasted]
    # Where two stamps meet in a fibre, the candidate that is nearer to it prevails.
    for fiber in reversed(range(exposed.shape[1])):
        frames.pixels.put(index[:, fiber][on_detector[:, fiber]], stamps[:, fiber][on_detector[:, fiber]])
    extractor = Extractor(frames.reduce())
    rows, passed = extractor.measure(sampled.rows["position"], sampled.rows["wavein"])
    for name in ("family", "true_flux"):
        rows[name] = sampled.rows[name]
    return extractor, rows[passed]
