"""The manual's pictures, from the demo survey."""

import shutil
from unittest import mock

from matplotlib.figure import Figure

import hetdex_cnn
from benchmarks.harness import REPOSITORY, WORK

IMAGES = REPOSITORY / "docs/images"


def main():
    root, keep = WORK / "demo", Figure.savefig
    hetdex_cnn.demo(root, overwrite=True)
    catalog = root / "source_catalog.fits"
    scores = hetdex_cnn.score(catalog, root=root)

    def also_as_png(figure, target, **options):
        if (name := getattr(target, "stem", None)) in ("scores", "purity", "redshifts_by_score"):
            keep(figure, IMAGES / f"{name}.png", dpi=90)
        keep(figure, target, **options)

    with mock.patch.object(Figure, "savefig", also_as_png):
        hetdex_cnn.make_release(catalog, root / "pure", scores=scores, purity=0.9, overwrite=True)
    hetdex_cnn.calibrate(catalog, root / "truth.fits", root / "calibrated", root=root, overwrite=True)
    hetdex_cnn.plot(catalog, 3000000007, root=root).savefig(IMAGES / "card.png", dpi=90)
    for path in (root / "candidates.png", root / "calibrated/reliability.png"):
        shutil.copy(path, IMAGES)
