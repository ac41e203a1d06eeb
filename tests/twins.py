"""The simulator's own lines beside twins that `inject` plants: same place, flux and width."""

import numpy as np

from hetdex_cnn.cutouts.batch import Request
from hetdex_cnn.forced.footprint import Footprint
from hetdex_cnn.forced.sites import ShotSky, filled
from hetdex_cnn.injection.lines import draw_electrons
from hetdex_cnn.instrument.search import measure_at
from hetdex_cnn.survey.fibers import ShotFibers


def _light(from_line, values, error):
    """The line's S/N-like sum within 8 Å, over the level between 20 and 50 Å."""
    line, beside = np.abs(from_line) < 8, (np.abs(from_line) > 20) & (np.abs(from_line) < 50)
    level = (values * beside).sum(axis=1) / beside.sum(axis=1)
    return ((values - level[:, None]) * line).sum(axis=1) / error


def twin_light(path, planted):
    """(the sky's, the twins') by (in the spectrum, in the cutout) by lines.

    Every line counts, detected or not, so the noise averages out. Each is weighted by its expected S/N.
    """
    lines = planted[(planted["family"] == "lae") & (np.abs(planted["wave"] - 4500) < 900)]
    with ShotFibers(path) as file:
        view = ShotSky(file)
        sites = view.sites(*(np.array(lines[name], float) for name in ("ra", "dec", "wave")), 5.0)
        lines, sites = lines[sites.covered], sites[sites.covered]
        flux, width = np.array(lines["flux"]), np.array(lines["linewidth"])
        raw = view.raw_patches(sites)
        footprint = Footprint.read(file, sites, raw)
        stamps = draw_electrons(view, sites, footprint, flux, width, np.random.default_rng(0))
        twins = footprint.spectra_with(stamps), footprint.adding(stamps, np.arange(len(sites)))
        sums = []
        for patches, alter in ((raw, None), twins):
            measured = measure_at(view.psf, filled(patches), sites.wave)
            if alter is None:
                noise = measured.spectra.noise(sites.wave)
            spectra, images = measured.spectra, view.cutouts(sites, measured, Request(), alter).images
            in_spectrum = _light(spectra.wave - sites.wave[:, None], spectra.flux, noise)
            in_cutout = _light(
                np.tile(2.0 * np.arange(-50, 50), (len(sites), 1)), images[:, :7].sum(axis=1), 1
            )
            sums.append(np.array([in_spectrum, in_cutout]) * flux / noise)
    return np.array([sums[0], sums[1] - sums[0]])
