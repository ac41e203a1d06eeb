"""hetdex_api's own extraction: ``extract_spectra.py SHOTID FWHM POSITIONS.npy OUT.npy``.

Run it from a folder that holds hdr2.1/. It saves a spectrum and its error, per Å, for each (ra, dec).
"""

import importlib
import sys

import numpy as np
import oracle  # noqa: F401
from astropy.coordinates import SkyCoord

extract = importlib.import_module("hetdex_api.extract")
extract.get_2pt1_extinction_fix = lambda: np.ones_like

shotid, fwhm, positions, output = sys.argv[1:]
extraction = extract.Extract()
extraction.load_shot(int(shotid), survey="hdr2.1")
psf, spectra = extraction.moffat_psf(float(fwhm), 10.5, 0.25), []
for ra, dec in np.load(positions):
    x, y, x0, y0, _, _, flux, error, mask = extraction.get_fiberinfo_for_coord(SkyCoord(ra, dec, unit="deg"))
    weights = extraction.build_weights(x0, y0, x, y, psf)
    total = weights.sum(axis=0)
    spectra.append(
        extraction.get_spectrum(flux, error, mask, weights / total, remove_low_weights=False) / total
    )
np.save(output, spectra)
