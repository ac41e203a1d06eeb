"""The manual's pictures: those of a release of 30,000 simulated candidates."""

from unittest import mock

import hetdex_cnn
from benchmarks import inputs
from benchmarks.harness import REPOSITORY, WORK
from benchmarks.probabilities import ROWS_A_SEED, SEEDS
from hetdex_cnn.core.drawing import DPI, Picture

IMAGES = REPOSITORY / "docs/images"
FROM_THE_REPORT = ("purity", "trade_off", "redshifts_by_score", "contamination", "weights")


def main():
    root, save = inputs.simulation(SEEDS[0], cutouts=ROWS_A_SEED), Picture.savefig
    catalog, scores = root / "source_catalog.fits", hetdex_cnn.score(root / "cutouts.h5")

    def also_as_png(figure, target, **options):
        if (name := getattr(target, "stem", None)) in FROM_THE_REPORT:
            save(figure, IMAGES / f"{name}.png", dpi=DPI)
        save(figure, target, **options)

    with mock.patch.object(Picture, "savefig", also_as_png):
        hetdex_cnn.make_release(catalog, WORK / "pure", scores=scores, purity=0.9, overwrite=True)
