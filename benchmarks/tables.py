"""Reading users' text tables beside astropy and pandas, and the public release's spectra."""

import sys

import numpy as np
from astropy.io import fits
from astropy.table import Table

from benchmarks.harness import WORK, process, table
from hetdex_cnn.tableio.write import write_table

_READERS = {
    "ours": "from hetdex_cnn.tableio.read import read_table; read_table({!r}).numbers('cnn_score')",
    "astropy": "from astropy.table import Table; Table.read({!r})",
    "pandas": "import pandas; pandas.read_csv({!r})",
}
#: The sizes of the public release: its detections, its sources, and the LAEs among those.
_DETECTIONS, _SOURCES, _LAES = 3_300_000, 1_107_763, 426_654
_READ_SPECTRA = """
import sys
from hetdex_cnn import Selection
from hetdex_cnn.dee.inputs import read_public_lines
selection = Selection(where="source_type == 'lae'")
print(len(read_public_lines(*sys.argv[1:], selection, lambda *_: None).spectra))
"""


def _text_rows(n):
    rng = np.random.default_rng(n)
    columns = {"detectid": 3 * 10**9 + np.arange(n), "cnn_score": rng.random(n, "f4")}
    columns["cnn_status"] = np.zeros(n, "i4")
    csv, ecsv = WORK / "read.csv", WORK / "read.ecsv"
    write_table(columns, csv)
    Table(columns)[:0].write(ecsv, delimiter=",", overwrite=True)
    with open(ecsv, "a") as file:
        file.write(csv.read_text().partition("\n")[2])
    for path in (csv, ecsv):
        costs = {
            name: process(sys.executable, "-c", code.format(str(path)))
            for name, code in _READERS.items()
            if path == csv or name != "pandas"
        }
        cells = [f"{cost.seconds:.2f} s, {cost.megabytes:,.0f} MB" for cost in costs.values()]
        yield [path.suffix[1:].upper(), n, path.stat().st_size / 2**20, *cells, None][:6]
        path.unlink()


def _public_files():
    """A table of detections, and a spectra file whose images are holes: it takes no room or disk time."""
    rng, catalog, spectra = np.random.default_rng(0), WORK / "detinfo.fits", WORK / "spec.fits"
    ids = 3 * 10**9 + rng.permutation(_DETECTIONS)
    is_lae = (np.arange(_DETECTIONS) < _LAES) | (np.arange(_DETECTIONS) > 2_100_000)
    columns = {"detectid": ids, "wave": np.float32(rng.uniform(3500, 5500, _DETECTIONS))}
    columns |= {"sn": np.full(_DETECTIONS, 6, "f4"), "source_type": np.where(is_lae, b"lae", b"oii")}
    write_table(columns, catalog)
    sources = fits.BinTableHDU(Table({"detectid": rng.permutation(ids[:_SOURCES])}), name="INFO")
    fits.HDUList([fits.PrimaryHDU(), sources]).writeto(spectra, overwrite=True)
    with open(spectra, "r+b") as file:
        file.seek(0, 2)
        for name in ("SPEC", "SPEC_ERR"):
            header = fits.ImageHDU(np.zeros((1036, 1), "f4"), name=name).header
            header["NAXIS1"] = _SOURCES
            file.write(header.tostring().encode())
            file.seek(-(-1036 * 4 * _SOURCES // 2880) * 2880, 1)
        grid = fits.ImageHDU(np.arange(3470, 5541, 2, dtype=">f4"), name="WAVELENGTH")
        file.write(grid.header.tostring().encode() + grid.data.tobytes().ljust(2 * 2880, b"\0"))
    return catalog, spectra


def main():
    rows = [row for n in (1000, 2_000_000) for row in _text_rows(n)]
    table("text", ["Format", "Rows", "MB", "Ours", "astropy", "pandas"], rows)
    catalog, spectra = _public_files()
    cost = process(sys.executable, "-c", _READ_SPECTRA, catalog, spectra)
    row = [spectra.stat().st_size / 1e9, _DETECTIONS, int(cost.output), cost.seconds, cost.megabytes]
    table("spectra", ["File, GB", "Catalog rows", "Spectra read", "Seconds", "Peak MB"], [row])
    catalog.unlink()
    spectra.unlink()
