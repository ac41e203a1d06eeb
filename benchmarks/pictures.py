"""The manual's pictures: of the demo survey, and of a release of 30,000 simulated candidates."""

import shutil
from unittest import mock

import hetdex_cnn
from benchmarks import inputs
from benchmarks.harness import REPOSITORY, WORK
from benchmarks.probabilities import ROWS_A_SEED, SEEDS
from hetdex_cnn.core.drawing import Picture

IMAGES = REPOSITORY / "docs/images"
FROM_THE_REPORT = ("purity", "trade_off", "redshifts_by_score", "contamination", "weights")


def _demo():
    root = WORK / "demo"
    hetdex_cnn.demo(root, overwrite=True)
    shutil.copy(root / "candidates.png", IMAGES)


def _release():
    root, save = inputs.simulation(SEEDS[0], cutouts=ROWS_A_SEED), Picture.savefig
    catalog, scores = root / "source_catalog.fits", hetdex_cnn.score(root / "cutouts.h5")

    def also_as_png(figure, target, **options):
        if (name := getattr(target, "stem", None)) in FROM_THE_REPORT:
            save(figure, IMAGES / f"{name}.png", dpi=90)
        save(figure, target, **options)

    with mock.patch.object(Picture, "savefig", also_as_png):
        hetdex_cnn.make_release(catalog, WORK / "pure", scores=scores, purity=0.9, overwrite=True)
    hetdex_cnn.calibrate(catalog, root / "truth.fits", WORK / "calibration", scores=scores, overwrite=True)
    shutil.copy(WORK / "calibration/reliability.png", IMAGES)


def main():
    _demo()
    _release()
