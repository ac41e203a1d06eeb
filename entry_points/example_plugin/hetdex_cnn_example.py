"""An example plugin, with one entry point in each of hetdex_cnn's three groups."""

from __future__ import annotations

from typing import Any

import numpy as np

import hetdex_cnn


class Cube(hetdex_cnn.StoredCutouts):
    """A FITS file with a stack of cutouts in its primary HDU, and their ids in the next."""

    def __init__(self, path: str) -> None:
        from astropy.io import fits

        self.name, self._images = path, fits.getdata(path, 0)
        self.detectid = fits.getdata(path, 1)["detectid"].astype(np.int64)
        self.shape = self._images.shape[1:]

    def read(self, rows: np.ndarray, wanted: frozenset[str]) -> dict[str, np.ndarray]:
        return {"images": self._images[rows]}


def open_cube(source: Any) -> Cube | None:
    """A source is shown every input, and returns None for those that are not its own."""
    return Cube(str(source)) if str(source).endswith(".cube.fits") else None


def first_fold() -> hetdex_cnn.Model:
    """A model is a function that returns a `Model`, or the path of a model's folder."""
    return hetdex_cnn.Model("first-fold", hetdex_cnn.load_model("synthetic").networks[:1])


class Peak(hetdex_cnn.CutoutColumn):
    """``--add peak``: the brightest pixel of each cutout."""

    name = "cnn_peak"

    def compute(self, model: hetdex_cnn.Model, cutouts: hetdex_cnn.Cutouts, jobs: int | None) -> np.ndarray:
        return cutouts.images.max(axis=(1, 2))
