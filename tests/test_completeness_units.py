"""A selection function converts every argument that declares a unit."""

import numpy as np
import pytest
from astropy import units
from astropy.table import Column, MaskedColumn

import hetdex_cnn
from hetdex_cnn.injection.function import Completeness, SmoothShare

PLAIN = {"flux": 8e-17, "f50": 11e-17, "wave": 4500, "linewidth": 4, "seeing": 1.5}
DECLARED = {
    "flux": (8000, "1e-20 erg / (s cm2)"),
    "f50": (11e-20, "W / m2"),
    "wave": (450, "nm"),
    "linewidth": (0.4, "nm"),
    "seeing": (0.025, "arcmin"),
}


@pytest.fixture(scope="module")
def kept():
    """It depends on all four variables."""
    rng = np.random.default_rng(0)
    ranges = {"brightness": (0.3, 3), "wave": (3500, 5500), "linewidth": (1, 6), "seeing": (1, 3)}
    lines = {name: rng.uniform(*limits, 400) for name, limits in ranges.items()}
    share = SmoothShare.fit(lines, np.mean([lines[name] / ranges[name][1] for name in ranges], axis=0))
    return Completeness(share, share, "a cut", 4.8, 1.8)


@pytest.mark.parametrize("kind", [Column, MaskedColumn, units.Quantity])
@pytest.mark.parametrize("names", [*([name] for name in DECLARED), list(DECLARED)], ids="+".join)
def test_a_declared_unit_is_converted(kept, kind, names):
    given = PLAIN | {name: kind([DECLARED[name][0]], unit=DECLARED[name][1]) for name in names}
    for call in (kept, kept.error, kept.detected):
        np.testing.assert_allclose(call(**given), [call(**PLAIN)], rtol=1e-9)


def test_the_flux_limit_keeps_the_unit_of_the_noise(kept):
    noise = Column([2.0], unit="1e-17 erg / (s cm2)")
    limit = kept.f50(noise, Column([450], unit="nm"), Column([0.4], unit="nm"))
    np.testing.assert_allclose(limit.to_value("erg / (s cm2)"), [kept.f50(2e-17, 4500, 4)], rtol=1e-9)


def test_a_masked_value_gives_nan_and_a_wrong_unit_is_named(kept):
    wave = MaskedColumn([450, 450], mask=[False, True], unit="nm")
    assert np.isnan(kept(1, 1, wave)).tolist() == [False, True]
    with pytest.raises(hetdex_cnn.InputError, match="linewidth is in km / s"):
        kept(1, 1, 4500, Column([3], unit="km / s"))
