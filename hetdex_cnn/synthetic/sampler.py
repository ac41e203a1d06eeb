"""The quick sampler: candidates in stamps of pixels, without the sky around them.

`peaks` draws fibre spectra with a peak. Here they are calibrated, searched and fitted as those of a
whole frame are. The pipeline decides: a site that passes gets its pixels, and one that fails is drawn again.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.instrument.detector import noise_of
from hetdex_cnn.instrument.extraction import Patches, bins_about, fill_masks
from hetdex_cnn.instrument.fit import in_catalog
from hetdex_cnn.instrument.search import PEAK_SN, measure
from hetdex_cnn.survey.constants import SPECTRUM_WAVE
from hetdex_cnn.synthetic import reduction, virus
from hetdex_cnn.synthetic.artifacts import background_faults
from hetdex_cnn.synthetic.candidates import WORST_CHI2FIB, candidate_rows, fiber_chi2
from hetdex_cnn.synthetic.families import ARTIFACTS, IS_REAL, NAMES, is_visible
from hetdex_cnn.synthetic.ifu import Ifu
from hetdex_cnn.synthetic.peaks import WINDOW, Columns, Drawn, Lattice, draw_peaks
from hetdex_cnn.synthetic.scene import CENTRE, OWN_ROWS, ROWS, STRENGTH, Scene, sum_rows
from hetdex_cnn.synthetic.sources import POPULATIONS, Population, line_profile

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


class Sample(NamedTuple):
    """Candidates, with the number of the order that each fills."""

    order: Array
    rows: Array  #: of `CANDIDATE`
    stamps: Array  #: (n, k, 9, 108): clean pixels, centred on the order's wavelength
    #: (n, 3, bins): the extracted spectrum about the line, as wavelength, flux and error.
    spectra: Array

    def take(self, which: Array) -> Sample:
        return Sample(*(values[which] for values in self))


def joined(samples: list[Sample]) -> Sample:
    return Sample(*(np.concatenate(parts) for parts in zip(*samples, strict=True)))


def sample(ifu: Ifu, orders: Array, rng: np.random.Generator) -> Sample:
    """A candidate for each of the ``orders``, in their order. A few, as on dead fibres, yield none."""
    samples = []
    tries, filled = np.zeros(len(orders), int), np.zeros(len(orders), bool)
    while len(waiting := np.flatnonzero(~filled & (tries < _MOST_TRIES))):
        # The last few are tried several times in a batch, since a small batch costs as much as a large.
        batch = np.tile(waiting, np.clip(_SITES_AT_ONCE // 2 // len(waiting), 1, 8))[:_SITES_AT_ONCE]
        np.add.at(tries, batch, 1)
        drawn = _Stamps(ifu, orders[batch], rng).observe()
        order, first = np.unique(batch[drawn.order], return_index=True)
        samples.append(drawn.take(first)._replace(order=order))
        filled[order] = True
    everything = joined(samples)
    return everything.take(np.argsort(everything.order))


class _Stamps:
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
        width = self.orders["width"][at, None, None].astype(np.float32)
        profile = line_profile(scene.from_site[at], width, shot.conditions.red_wing).astype(np.float32)
        scene.pattern[at] = source * (profile * self.gain[at])[:, :, None]
        continuum = population.draw_continuum(len(at), self.rng).astype(np.float32)
        scene.light[at] += source * continuum[:, None, None, None]

    def observe(self) -> Sample:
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
        return Sample(drawn.site, rows, stamps, spectra).take(~is_masked & (rows["chi2fib"] < WORST_CHI2FIB))

    def _measure(self, drawn: Drawn) -> tuple[Array, Array, Array]:
        """The pipeline's rows and spectra for the drawn peaks, and which of them it would list."""
        orders, exposed = self.orders[drawn.site], self.exposed[drawn.site]
        sites = self.scene.sites[drawn.site]
        counts = drawn.electrons * ~self.scene.rejected[drawn.site, :, WINDOW]
        first = np.rint(sites.column)[..., None] - CENTRE + WINDOW.start
        wave = SPECTRUM_WAVE[bins_about(sites.wave, _BINS)]
        calibrated = reduction.calibrate(
            self.ifu, exposed[..., None], counts, first, wave[:, None], _LIT_FIBERS
        )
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

    def _reduce(self, at: Array, pixels: Array) -> tuple[Array, reduction.Extracted]:
        """The clean stamps, with zeros where the reduction leaves them, and their extracted columns."""
        scene, own = self.scene, slice(OWN_ROWS)
        extracted = reduction.extract(
            pixels[:, :, own], scene.own[at, :, own, None], self.assumed[at, :, own], scene.rejected[at]
        )
        sites = scene.sites[at]
        columns = sites.pixels()[1]
        pixels[:, :, : OWN_ROWS + 1] *= ~extracted.rejected[:, :, None]
        pixels[:, :, OWN_ROWS + 1 :] *= (columns >= 0) & (columns < virus.DETECTOR)
        pixels[:, :, OWN_ROWS][np.rint(sites.next_trace) - np.rint(sites.trace) < ROWS] = 0
        return pixels, extracted
