"""hetdex_api's get_spectra on a simulated release. Runs in .venv-upstream, from an empty folder.

Arguments: the release's folder, and a text file of ra and dec. It writes spectra.npz, with the seconds
that the call took. The look-up of flags, whose files a simulated survey lacks, is left out.
"""

import importlib
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
from astropy.coordinates import SkyCoord
from astropy.table import Table

release, survey = Path(sys.argv[1]).resolve(), Path("hdr2.1/survey")
survey.mkdir(parents=True)
Path("hdr2.1/reduction").symlink_to(release / "reduction")
(survey / "survey_hdr2.1.h5").symlink_to(next(release.glob("survey/survey_*.h5")))
shots = [path.stem for path in release.glob("reduction/data/*.h5")]
(survey / "flux_limits_all.txt").write_text("".join(f"{shot} 1.0 1.0\n" for shot in shots))

importlib.import_module("oracle")
importlib.import_module("hetdex_api.extract").get_2pt1_extinction_fix = lambda: np.ones_like
with mock.patch.object(Table, "read"):
    get_spec = importlib.import_module("hetdex_tools.get_spec")  # which reads the masks
get_spec.FiberIndex = lambda survey: mock.Mock(get_fiber_flags=lambda **where: None)
get_spec.Survey.remove_shots = lambda survey: np.ones(len(survey.shotid), bool)

coords = SkyCoord(*np.loadtxt(sys.argv[2], unpack=True), unit="deg")
start = time.perf_counter()
spectra = get_spec.get_spectra(coords, multiprocess=False, survey="hdr2.1", tpmin=0, loglevel="ERROR")
seconds = time.perf_counter() - start
np.savez(
    "spectra.npz", row=spectra["ID"] - 1, shotid=spectra["shotid"], flux=spectra["spec"], seconds=seconds
)
