"""The introduction's picture: from an IFU on the sky to a cutout, in one simulated shot."""

import numpy as np
import tables
from astropy.table import Table
from matplotlib.collections import EllipseCollection
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Rectangle

import hetdex_cnn
from benchmarks.harness import REPOSITORY, WORK
from hetdex_cnn.synthetic.virus import DITHERS, FIBERS

FIBER_DIAMETER, APERTURE = 1.5, 3.5  # arcsec
COLOURS = ("#0072b2", "#e69f00", "#009e73")
MARK = "#d5261b"
SOURCE = np.array([8.3, 6.1])


def _fibers(axes, dithers):
    for number in range(dithers):
        size = [FIBER_DIAMETER] * len(FIBERS)
        centres = {"offsets": FIBERS + DITHERS[number], "offset_transform": axes.transData}
        axes.add_collection(EllipseCollection(size, size, 0, units="xy", color=COLOURS[number], **centres))
    axes.set(aspect="equal", xlabel="arcsec")


def _sky(whole, close):
    _fibers(whole, 1)
    whole.add_patch(Rectangle(SOURCE - 5, 10, 10, fill=False, color=MARK, lw=2))
    whole.set(xlim=(-27, 27), ylim=(-27, 27), title="1. One IFU: 448 fibres on the sky")
    _fibers(close, len(DITHERS))
    close.add_patch(Circle(SOURCE, APERTURE, fill=False, color=MARK, lw=2))
    close.plot(*SOURCE, "*", color="white", markeredgecolor="black", markersize=18)
    close.set(xlim=SOURCE[0] + [-5, 5], ylim=SOURCE[1] + [-5, 5])
    close.set_title("2. A shot's three dithers, by colour, and\nthe fibres that count for one source")


def _amplifier(axes, root, line):
    """The image that holds a line's brightest fibre, about that line."""
    with tables.open_file(root / "hdr3/detect/detect_hdr3.h5") as file:
        fibers = file.root.Fibers.read_where(f"detectid == {line['detectid']}")
    fiber = fibers[np.argmax(fibers["weight"])]
    with tables.open_file(next((root / "hdr3/reduction/data").glob("*.h5"))) as file:
        images = file.root.Data.Images
        is_its = (images.col("multiframe") == fiber["multiframe"]) & (images.col("expnum") == fiber["expnum"])
        image = images[np.flatnonzero(is_its)[0]]["image"]
    column, row = fiber["x_raw"], fiber["y_raw"]
    axes.imshow(image, cmap="gray_r", origin="lower", vmin=0, vmax=np.percentile(image, 99))
    axes.add_patch(Rectangle((column - 50.5, row - 5), 100, 9, fill=False, color=MARK, lw=1.5))
    axes.set(xlim=(column - 60, column + 60), ylim=(row - 60, row + 60), xlabel="column (wavelength →)")
    axes.set_title("3. Part of one amplifier's image: each\nstripe is one fibre's spectrum of the sky")


def _cutout(axes, root, line, title):
    (image,) = hetdex_cnn.get_cutouts([line["detectid"]], root=root).images
    axes.imshow(image, cmap="gray_r", origin="lower", vmin=-2 * image.std(), vmax=4 * image.std())
    axes.set(xticks=[], yticks=[])
    axes.set_title(f"{title}, S/N {line['sn']:.1f}", loc="left")


def main():
    root = hetdex_cnn.simulate(WORK / "introduction", shots=1, overwrite=True).root
    truth = Table.read(root / "truth.fits")
    truth = truth[(truth["wave"] > 4000) & (truth["wave"] < 5200)]

    def nearest(family, sn):
        rows = truth[truth["family"] == family]
        return rows[np.argmin(np.abs(rows["sn"] - sn))]

    figure = Figure(figsize=(11, 7.6), layout="constrained")
    axes = figure.subplot_mosaic("abc;ddd;eee;fff", height_ratios=[3.4, 1, 1, 1])
    bright = nearest("lae", 12)
    _sky(axes["a"], axes["b"])
    _amplifier(axes["c"], root, bright)
    _cutout(axes["d"], root, bright, "4. A cutout: those fibres' pixels, less the sky, summed. A bright LAE")
    _cutout(axes["e"], root, nearest("lae", 5.2), "A faint LAE")
    _cutout(axes["f"], root, nearest("noise", 5.2), "A noise peak")
    figure.supxlabel("Simulated. Dark pixels hold more light", x=0.99, ha="right", color="gray", fontsize=10)
    figure.savefig(REPOSITORY / "docs/images/introduction.png", dpi=90)
