"""Store the simulated examples of the vetting page's guide: python -m benchmarks.vetting_examples

The rows were chosen for how clearly they show their kind. If the simulator changes, choose them again.
"""

import tempfile

import numpy as np
from astropy.table import Table

import hetdex_cnn
from hetdex_cnn.survey.constants import SPECTRUM_WAVE
from hetdex_cnn.vetting.examples import ARRAYS, EXAMPLES, FILE, NUMBERS

SIMULATION = {"seed": 1, "cutouts": 1500, "real_fraction": 0.15, "artifact_fraction": 0.85}
#: The simulation's row for each of the `EXAMPLES`.
ROWS = [1288, 677, 443, 1007, 934, 1087, 430, 580, 236, 79, 863, 1340, 1105, 810, 1047, 703]
#: A spectrum is kept this many Å to each side of its line, which is all that the guide plots.
REACH = 52


def store():
    with tempfile.TemporaryDirectory() as folder:
        root = hetdex_cnn.simulate(folder, **SIMULATION).root
        truth = Table.read(root / "truth.fits")[ROWS]
        cards = hetdex_cnn.check(root / "cutouts.h5", detectid=truth["detectid"])
    families = np.array(truth["family"], str)
    if families.tolist() != [example.family for example in EXAMPLES]:
        raise SystemExit(f"The simulator has changed, and the rows are now {families}. Choose them again.")
    stored = {name: np.float32([getattr(card, name) for card in cards]) for name in (*ARRAYS, *NUMBERS)}
    far = np.abs(SPECTRUM_WAVE - stored["wave"][:, None]) > REACH
    stored["spectrum"][far] = stored["spectrum_err"][far] = np.nan
    np.savez_compressed(FILE, family=families, **stored)


if __name__ == "__main__":
    store()
