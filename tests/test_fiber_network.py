"""What the fibre network is told of a cutout's spectrum."""

import dataclasses

import numpy as np

import hetdex_cnn
from hetdex_cnn.model.inputs import spectrum_measures

TRACE = np.exp2(-(((np.arange(9) - 2.9) / 2.7) ** 4))[:, None]
TRACE /= np.linalg.norm(TRACE)
FROM_LINE = np.abs(np.arange(100) - 50)


def test_the_baseline_and_the_noise_are_measured_in_their_own_stretches():
    noise = np.random.default_rng(0).standard_normal((2000, 9, 100), np.float32)
    beside = (FROM_LINE >= 4) & (FROM_LINE <= 10)
    # Half a deviation in each of 14 columns, and a fifth more noise there.
    lowered = spectrum_measures(7 * (noise - 0.5 * TRACE * beside).astype(np.float32))
    baseline = 4 * np.arctanh(lowered[:, 4:7] / 3)
    np.testing.assert_allclose(baseline.mean(axis=0), [-0.5 * np.sqrt(14), 0, 0], atol=0.12)
    np.testing.assert_allclose(baseline.std(axis=0), 1, atol=0.1)
    variance = np.exp(np.arctanh(spectrum_measures(noise * np.where(beside, 1.2, 1))[:, 7:11] / 3)).mean(
        axis=0
    )
    np.testing.assert_allclose(variance / variance[-1], [1, 1.44, 1, 1], rtol=0.04)


def test_a_low_baseline_counts_against_a_faint_line(batch, truth):
    faint = batch[(truth["label"] == 1) & (truth["sn"] < 5.5)]
    # Only outside the 40 columns that the convolutions see, and with the cutout's mean kept.
    dip = TRACE * (1.0 * ((FROM_LINE > 20) & (FROM_LINE <= 25)) - 10 / 49 * (FROM_LINE > 25))
    lowered = dataclasses.replace(faint, images=(faint.images - 3 * dip).astype(np.float32))
    before, after = (hetdex_cnn.score_cutouts(one, "synthetic-fibers") for one in (faint, lowered))
    assert np.mean(after < before) > 0.8 and after.mean() < before.mean() - 0.05
