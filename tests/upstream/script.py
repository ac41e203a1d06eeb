"""A script in the collaboration's style, with the real hetdex-api on numpy 1.26."""

import inspect
import types

import matplotlib
import numpy as np
import torch
from oracle import Detections, Fibers, detections, spec2d

import hetdex_cnn

assert np.__version__.startswith("1.26")
matplotlib.use("pdf")
torch.set_num_threads(3)
# The dust maps and the survey table are private, and only add columns that are of no use here.
detections.SFDQuery = lambda: lambda coordinates: np.zeros(len(coordinates))
detections.get_2pt1_extinction_fix = lambda: np.ones_like
detections.Survey = lambda survey: types.SimpleNamespace(shotid=[], close=lambda: None)

detects = Detections("hdr2.1", loadtable=True)
assert np.isfinite(detects.cnn_score).all() and detects.cnn_status.dtype == np.int32
chosen = detects[(detects.sn > 5.5) & (detects.cnn_score > 0.5)]
scores = hetdex_cnn.score(chosen)
np.testing.assert_array_equal(scores["detectid"], chosen.detectid)
np.testing.assert_allclose(scores["cnn_score"], chosen.cnn_score, atol=1e-5)

shotid = int(detects.shotid[0])
fibers, ids = Fibers(shotid, survey="hdr2.1"), detects.detectid[detects.shotid == shotid]
for number, detectid in enumerate(ids[:8]):
    for width, height in [(100, 9), (33, 50)][: 1 + (number < 5)]:
        theirs = spec2d.get_2Dimage(detectid, detects, fibers, width=width, height=height)
        ours = hetdex_cnn.get_2Dimage(detectid, detects, fibers, width=width, height=height)
        assert ours.dtype == theirs.dtype and theirs.any()
        np.testing.assert_allclose(ours, theirs, atol=2e-6 * np.abs(theirs).max())


def arguments(function):
    return [(name, one.default) for name, one in inspect.signature(function).parameters.items()]


for name in ("get_2Dimage_array", "get_2Dimage_wave"):
    assert arguments(getattr(hetdex_cnn, name)) == arguments(getattr(spec2d, name))
past_the_red_end, absent = ids[1], 42
for detectid, size in [*((one, (33, 8)) for one in [*ids[:6], absent]), (ids[0], ()), (ids[2], ())]:
    given = (detectid, detects, fibers, *size)
    images, table = hetdex_cnn.get_2Dimage_array(*given)
    their_images, their_table = spec2d.get_2Dimage_array(*given)
    assert their_images.any() == (detectid != absent) and type(table) is type(their_table)
    np.testing.assert_array_equal(images, their_images, strict=True)
    np.testing.assert_array_equal(table.as_array(), their_table.as_array(), strict=True)
    if detectid in (past_the_red_end, absent):
        np.testing.assert_raises((IndexError, ValueError), spec2d.get_2Dimage_wave, *given)
        np.testing.assert_raises(hetdex_cnn.InputError, hetdex_cnn.get_2Dimage_wave, *given)
    else:
        wave = hetdex_cnn.get_2Dimage_wave(*given)
        np.testing.assert_array_equal(wave, spec2d.get_2Dimage_wave(*given), strict=True)

batch = hetdex_cnn.get_cutouts(detects, ids[[0, 2, 6]], wave=True, fibers=True)
assert batch.status.tolist() == [16, 16, 0]
for detectid, wave, singles in zip(batch.detectid, batch.wave, batch.fibers, strict=True):
    np.testing.assert_array_equal(wave, spec2d.get_2Dimage_wave(detectid, detects, fibers, 100, 9))
    np.testing.assert_array_equal(singles, spec2d.get_2Dimage_array(detectid, detects, fibers, 100, 9)[0])
np.testing.assert_allclose(hetdex_cnn.score_cutouts(theirs, "synthetic"), detects.cnn_score[7], atol=1e-5)
hetdex_cnn.plot(detects, ids[6]).savefig("card.png")

unloaded = Detections("hdr2.1", loadtable=False)
del unloaded.detectid  # after 0.8.7, hetdex_api loads no ids
assert len(hetdex_cnn.score(unloaded, detectid=ids[:3])) == 3
try:
    hetdex_cnn.score(unloaded)
except hetdex_cnn.InputError as error:
    print(error)
assert detects.hdfile.isopen and fibers.hdfile.isopen
assert matplotlib.get_backend() == "pdf" and torch.get_num_threads() == 3
for opened in (fibers, detects, unloaded):
    opened.hdfile.close()
