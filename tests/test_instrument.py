"""The pipeline's recipe, against loops written from its description, closed forms, scipy and astropy."""

import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.cosmology import Planck18
from astropy.stats import biweight_location, biweight_scale
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, optimize

from hetdex_cnn.instrument import detector, stamp
from hetdex_cnn.instrument.extraction import ExtractedSpectra, Patches, extract, fill_masks
from hetdex_cnn.instrument.fit import fit_line, in_catalog
from hetdex_cnn.instrument.psf import PipelinePSF, TruePSF, refraction
from hetdex_cnn.instrument.search import FINE, Peaks, measure, measure_at, merge, refine, search
from hetdex_cnn.survey import sky

WAVE = 3470.0 + 2 * np.arange(1036)
SEEING, AZIMUTH = 1.6, 63.0
#: Three dithers of a hexagonal grid, 15 arcsec across.
FIBERS = np.array(
    [
        (2.542 * (i + row % 2 / 2) + east, 2.203 * row + north)
        for row in range(-3, 4)
        for i in range(-3, 3)
        for east, north in [(0, 0), (1.27, -0.73), (1.27, 0.73)]
    ]
)


@pytest.fixture(scope="module")
def psf():
    return PipelinePSF(SEEING, AZIMUTH)


def moffat(radius, fwhm, beta=3.9):
    alpha = fwhm / 2 / np.sqrt(2 ** (1 / beta) - 1)
    return (beta - 1) / (np.pi * alpha**2) * (1 + (radius / alpha) ** 2) ** -beta


def gaussian(x, constant, flux, centre, sigma):
    return constant + 2 * flux * np.exp(-0.5 * ((x - centre) / sigma) ** 2) / np.sqrt(2 * np.pi) / sigma


def share_by_loop(fiber, fwhm, shift=0.0):
    move = shift * np.array([np.sin(np.radians(AZIMUTH)), np.cos(np.radians(AZIMUTH))])
    points = [
        np.array([x, y]) + move for x in np.linspace(-0.75, 0.75, 10) for y in np.linspace(-0.75, 0.75, 10)
    ]
    inside = np.array([point for point in points if np.hypot(*point) < 0.75])
    return np.pi * 0.75**2 * moffat(np.hypot(*(fiber + inside).T), fwhm).mean()


def sky_with(lines, seed, noise=0.3):
    """Every fibre's flux and error, with unrefracted lines of (east, north, wave, flux, sigma)."""
    error = np.broadcast_to(noise * (1 + 0.3 * np.sin(WAVE / 7)), (len(FIBERS), len(WAVE))).astype("f4")
    flux = error * np.random.default_rng(seed).standard_normal(error.shape, "f4")
    for east, north, wave, strength, sigma in lines:
        shares = TruePSF(SEEING, 0).shares(FIBERS - (east, north - refraction(wave)), wave)
        flux += shares[:, None] * gaussian(WAVE, 0, strength, wave, sigma)
    return flux, error


def test_offsets_agree_with_astropy_across_the_origin_of_ra():
    east, north = SkyCoord(359.9995, 51, unit="deg").spherical_offsets_to(
        SkyCoord(0.001, 51.0004, unit="deg")
    )
    offset = sky.offsets(0.001, 51.0004, 359.9995, 51)
    assert_allclose(offset, [east.arcsec, north.arcsec], atol=1e-3)
    assert_allclose(sky.moved(359.9995, 51, offset), [0.001, 51.0004], atol=1e-9)


@pytest.mark.parametrize(
    ("wave", "fiber", "beta"), [(3600, (0.3, -0.2), 3.9), (5300, (-1.5, 1.0), 3.9), (4550, (3.0, 0.5), 2.5)]
)
def test_true_shares_are_the_integral_over_a_refracted_fibre(wave, fiber, beta):
    away = np.hypot(fiber[0] - refraction(wave), fiber[1])  # a position angle of 90° is east
    fwhm = 1.3 * (wave / 4550) ** -0.2
    expected, _ = integrate.dblquad(
        lambda r, angle: r * moffat(abs(away - r * np.exp(1j * angle)), fwhm, beta), 0, 2 * np.pi, 0, 0.75
    )
    assert TruePSF(1.3, 90, beta).shares(np.array(fiber), wave) == pytest.approx(expected, rel=2e-3)
    assert_allclose(refraction(np.arange(3500, 5501, 500)), [-0.74, -0.4, -0.08, 0.08, 0.2], atol=0.025)


def test_extraction_follows_the_recipe_fibre_by_fibre(psf):
    site = np.array([0.37, -0.21])
    flux, error = sky_with([], seed=0)
    used = np.hypot(*(FIBERS - site).T) < 3.5
    nodes, shifts = [3500, 4000, 4500, 5000, 5500], [-0.74, -0.4, 0, 0.08, 0.2]
    g = np.array([share_by_loop(fiber, SEEING) for fiber in FIBERS[used] - site])
    h = np.array(
        [
            [share_by_loop(fiber, SEEING * (w / 4550) ** -0.2, s) for w, s in zip(nodes, shifts, strict=True)]
            for fiber in FIBERS[used] - site
        ]
    )
    r = np.array([np.interp(WAVE, nodes, row / row[2]) for row in h])
    w = g[:, None] / r / (g @ r)
    apcor = np.interp(WAVE, nodes, h.sum(axis=0))

    spectra = extract(psf, Patches((FIBERS - site)[None], flux[None], error[None], WAVE[None]))
    assert_allclose(psf.shares(FIBERS - site)[used], g, rtol=2e-3)
    assert not psf.shares(FIBERS - site)[~used].any()
    assert_allclose(spectra.apcor[0], apcor, rtol=1e-3)
    assert_allclose(spectra.flux[0], (w * flux[used]).sum(0) / (w**2).sum(0) / apcor, atol=3e-3)
    assert_allclose(
        spectra.error[0], np.sqrt((w * error[used] ** 2).sum(0) / (w**2).sum(0)) / apcor, rtol=1e-3
    )
    assert spectra.noise(np.array([4000.6])) == pytest.approx(np.linalg.norm(spectra.error[0, 262:269]))


def test_masks_are_filled_from_the_nearest_good_bin():
    rng = np.random.default_rng(1)
    flux, error = rng.normal(size=(40, 30)), rng.uniform(1, 2, (40, 30))
    flux[rng.random(flux.shape) < 0.3] = 0
    error[rng.random(flux.shape) < 0.1] = 0
    flux[7] = 0
    expected_flux, expected_error = flux.copy(), error.copy()
    expected_error[7] = 0
    for fiber, masked in np.argwhere(flux * error == 0):
        good = np.flatnonzero(flux[fiber] * error[fiber])
        if len(good):
            nearest = good[np.abs(good - masked).argmin()]
            around = flux[fiber, max(nearest - 5, 0) : nearest + 6]
            expected_flux[fiber, masked] = around[around != 0].mean()
            expected_error[fiber, masked] = 4 * error[fiber, nearest]
    flux[7, 3] = np.nan
    assert_allclose(fill_masks(flux, error), [expected_flux, expected_error], atol=1e-5)
    assert_array_equal(fill_masks(np.ones((2, 5)), np.ones((2, 5))), 1)


def test_the_fit_stops_close_to_scipys_minimum():
    rng = np.random.default_rng(2)
    x = np.tile(WAVE[500:560], (60, 1))
    error = rng.uniform(0.8, 1.2, x.shape)
    y = gaussian(x, 0.5, 40, 4530.7, rng.uniform(2.3, 6, (60, 1))) + 0.8 * error * rng.normal(size=x.shape)
    fit = fit_line(ExtractedSpectra(x, y, error, x * 0 + 1), np.full(60, 4530.1))
    assert in_catalog(fit).all()
    for i in range(60):
        used = np.abs(x[i] - 4530.1) < 50
        xs, ys, errors = x[i, used], y[i, used], error[i, used]
        best, covariance = optimize.curve_fit(gaussian, xs, ys, (0, 40, 4530, 3), errors, absolute_sigma=True)
        ours = np.array([fit.continuum[i], fit.flux[i], fit.wave[i], fit.linewidth[i]])
        assert (np.abs(ours - best) < 0.2 * np.sqrt(np.diag(covariance))).all()
        under = np.abs(xs - ours[2]) <= 2 * ours[3]
        assert fit.sn[i] == pytest.approx(0.95 * ours[1] / np.linalg.norm(errors[under]))
        residual = ys - gaussian(xs, *ours)
        scatter = np.sqrt(np.mean(residual**2)) / errors.mean()
        assert fit.chi2[i] == pytest.approx(np.mean((residual / errors) ** 2) / min(scatter, 1) ** 2)
        assert fit.flux_err[i] == pytest.approx(scatter * np.sqrt(covariance[1, 1]), rel=0.05)


def test_the_fit_discards_absorption_and_nothing():
    x = np.tile(WAVE[500:560], (3, 1))
    y = np.stack([gaussian(x[0], 5, -400, 4530, 3), 0 * x[0], gaussian(x[0], 0.1, 30, 4530, 3)])
    fit = fit_line(ExtractedSpectra(x, y, np.ones_like(x), np.ones_like(x)), np.full(3, 4530.5))
    assert fit.accepted.tolist() == [False, False, True]
    assert np.isnan(fit.sn[1])
    assert_allclose([fit.flux[2], fit.wave[2], fit.linewidth[2]], [30, 4530, 3], rtol=1e-5)


@pytest.mark.parametrize("wave", [3505.0, 3803.3, 5460.0])
def test_refinement_takes_the_position_where_scipy_finds_the_highest_sn(psf, wave):
    flux, error = sky_with([(0.2, -0.1, wave, 20, 3)], seed=3)
    patches = Patches.around(FIBERS, flux, error, np.zeros((1, 2)), np.array([wave + 1.5]), 4.0)
    peak = refine(psf, patches, np.array([wave + 1.5]))
    fits = []
    for position in FINE:
        spectra = extract(psf, patches.seen_from(position[None]))
        used = np.abs(spectra.wave[0] - wave) < 50
        x, y, e = (values[0, used] for values in (spectra.wave, spectra.flux, spectra.error))
        (_, strength, centre), _ = optimize.curve_fit(
            lambda x, *p: gaussian(x, *p, 3), x, y, (0, 20, wave), e
        )
        fits.append((0.95 * strength / np.linalg.norm(e[np.abs(x - centre) <= 6]), centre))
    sn, centre = np.array(fits).T
    chosen = sky.distance(FINE - peak.position).argmin()
    assert sn[chosen] > 0.995 * sn.max()
    assert peak.sn[0] == pytest.approx(sn[chosen], rel=0.015)
    assert peak.wave[0] == pytest.approx(centre[chosen], abs=0.1)


def test_the_blind_search_finds_each_line_where_a_local_search_does(psf):
    lines = np.array([(0.4, 0.9, 3725.0, 22, 2.5), (-3, 2, 4493.3, 22, 4), (2.2, -2.9, 5401.9, 22, 3)])
    flux, error = sky_with(lines, seed=4)
    peaks = search(psf, FIBERS, flux, error)
    peaks = peaks[np.argsort(peaks.wave)]
    assert_allclose(peaks.wave, lines[:, 2], atol=1)
    assert_allclose(peaks.position, lines[:, :2], atol=0.45)
    blind = measure_at(psf, Patches.around(FIBERS, flux, error, peaks.position, peaks.wave, 3.5), peaks.wave)
    local = measure(
        psf, Patches.around(FIBERS, flux, error, lines[:, :2], lines[:, 2], 5.5), lines[:, 2], 1.5
    )
    assert_allclose(local.position + lines[:, :2], peaks.position, atol=1e-4)
    assert_allclose(local.fit.sn, blind.fit.sn, rtol=1e-3)
    assert_allclose(blind.fit.flux, 22, rtol=0.25)
    assert not len(search(psf, FIBERS, -sky_with([], seed=4)[0], error))


def test_merging_keeps_a_peak_whose_neighbour_was_itself_absorbed():
    peaks = Peaks(
        np.array([[0, 0], [2.5, 0], [5, 0], [0, 0]]),
        np.array([4000, 4001, 4002, 4005.0]),
        np.array([9, 8, 7, 6.0]),
    )
    assert merge(peaks, 3, 4).sn.tolist() == [9, 7, 6]


def test_errors_follow_astropys_biweights():
    source = np.random.default_rng(5).normal(3, 12, (2, 60)) + gaussian(np.arange(60) * 2, 0, 400, 60, 2.5)
    source[0, 10:13] = 0
    expected = np.empty_like(source)
    for fiber, i in np.ndindex(source.shape):
        narrow, wide = (source[fiber, max(i - half, 0) : i + half + 1] for half in (1, 5))
        narrow, wide = narrow[narrow != 0], wide[wide != 0]
        line, level = biweight_location(narrow) if len(narrow) else 0, biweight_location(wide)
        total = 150 + max(0, line if line > level + 1.2 * biweight_scale(wide) else level)
        expected[fiber, i] = np.sqrt(total + 27 + (0.03 * total) ** 2)
    assert_allclose(detector.count_errors(np.full_like(source, 150), source), expected, rtol=1e-4)


def test_resampling_units_and_the_profile():
    wavelength = np.array([3480.3 + 1.95 * np.arange(1032)])
    values = 5 + np.sin(wavelength / 9)
    columns = detector.bin_columns(wavelength)
    assert_allclose(
        detector.resample(values, columns)[0], np.interp(WAVE, wavelength[0], values[0], 0, 0), atol=1e-4
    )
    assert_array_equal(
        detector.resample(np.array([[3.0, 0, 0, 7]]), np.array([[0.9, 1.5, 2.1]])), [[3, 0, 7]]
    )
    assert 10 * detector.counts_per_flux(4540, 0.135) == pytest.approx(555, abs=1)
    assert detector.fiber_profile(2.7) / detector.fiber_profile(0) == pytest.approx(0.5)


@pytest.mark.parametrize("red_wing", [0, 0.3])
def test_a_planted_line_lies_below_the_trace_and_is_extracted_whole(red_wing):
    stamps = stamp.Stamps(column=np.array([[500.0]]), trace=np.array([[100.3]]))
    profiles = stamps.profiles(np.array([[[100.3, 109.0]]]))
    rows, columns = (pixels.ravel() for pixels in stamps.pixels())

    def planted(own, neighbour):
        light = stamp.in_rows(np.array([[[own, neighbour]]]), profiles)
        return stamp.line_electrons(light, 2.0 * (columns - 500), 3.0, 5.0, red_wing)

    electrons = planted(40.0, 0.0)
    assert electrons.sum() == pytest.approx(200, rel=0.01)
    assert np.average(rows, weights=electrons.sum(axis=-1).ravel()) == pytest.approx(99.2, abs=0.03)
    spectrum = stamp.sum_rows(stamp.row_weights(profiles[:, :, 0]), electrons).ravel()
    assert spectrum.sum() == pytest.approx(200, rel=1e-4)
    assert np.average(columns, weights=spectrum) == pytest.approx(500 + 3 * red_wing, abs=1e-3)
    assert list(rows[planted(0.0, 40.0).sum(axis=-1).ravel() > 0.1]) == [104]


def test_luminosity_is_astropy_s_and_unknown_off_the_spectrum():
    wave = np.linspace(3470, 5540, 30)
    area = 4 * np.pi * Planck18.luminosity_distance(wave / 1215.67 - 1).to_value("cm") ** 2
    assert_allclose(sky.luminosity(wave, 12.0), area * 12e-17, rtol=1e-4)
    assert np.isnan(sky.log_luminosity(np.array([-999.0, 9000, 4500]), np.array([1.0, 1, -1]))).all()
