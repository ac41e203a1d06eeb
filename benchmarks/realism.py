"""The simulator beside the real cutouts of ../shared/real. The sheet stays out of the repository."""

import numpy as np
from astropy.table import Table

import hetdex_cnn
from benchmarks import inputs
from benchmarks.harness import REPOSITORY, WORK, table
from hetdex_cnn.report.cutouts import sheet
from tests.pictures import as_pictures, geometry, real_pictures


def main():
    folder = REPOSITORY.parent / "shared/real"
    if not folder.exists():
        print(f"realism needs {folder}")
        return
    root, real = inputs.simulation(2002, cutouts=15_000), real_pictures(folder)
    truth, made = (
        Table.read(root / "truth.fits"),
        as_pictures(hetdex_cnn.get_cutouts(root / "cutouts.h5", width=40).images),
    )
    like = made[(truth["label"] == 1) & (truth["sn"] > 5.5) & (truth["sn"] < 20)]
    ours, rows = geometry(like), []
    for name, (value, tolerance) in geometry(real).items():
        texts = [" ".join(f"{x:.2f}" for x in np.atleast_1d(v)) for v in (value, ours[name][0], tolerance)]
        rows.append([name, *texts])
    table("realism", ["Measure", "Real", "Simulated", "Tolerance"], rows)
    groups = {"real data": real, "lines, S/N > 5.5": like}
    groups |= {name: made[truth["family"] == name] for name in sorted(set(truth["family"]))}
    tiles = [
        (name, [(x, "", {"cmap": "gray_r", "vmin": -3, "vmax": 3}) for x in some[:7]])
        for name, some in groups.items()
    ]
    sheet(tiles, 7).savefig(WORK / "real_and_simulated.png", dpi=130)
    print(f"Open {WORK / 'real_and_simulated.png'}")
