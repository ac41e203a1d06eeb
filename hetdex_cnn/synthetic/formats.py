"""The row types of the survey's tables, in stored order."""

from __future__ import annotations

import numpy as np


def _row(text: str) -> np.dtype:
    """``"a b:f4 c:S3 d:f4*3*2"``: each type applies to the names since the last one."""
    fields: list[tuple] = []
    names: list[str] = []
    for word in text.split():
        name, _, kind = word.partition(":")
        names.append(name)
        if kind:
            code, *shape = kind.split("*")
            fields += [(name, code, tuple(map(int, shape))) for name in names]
            names = []
    return np.dtype(fields)


DETECTIONS = _row(
    """detectid shotid:i8 ra dec:f4 date obsid:i4 wave wave_err flux flux_err linewidth linewidth_err
    continuum continuum_err sn sn_err chi2 chi2_err:f4 multiframe:S20 fibnum x_raw y_raw:i4 amp:S2 apcor
    chi2fib:f4 expnum:i4 fiber_id:S38 flux_noise_1sigma:f4 ifuid ifuslot:S3 inputid:S40 noise_ratio
    sn_3fib sn_3fib_cen sn_cen:f4 specid:S3 weight x_ifu y_ifu:f4"""
)
FIBERS = _row(
    """detectid:i8 ra dec:f4 multiframe:S20 fiber_id:S38 x_ifu y_ifu:f4 date obsid expnum:i4 distance:f4
    timestamp:S17 wavein:f4 flag:i4 weight:f4 ADC:f4*5 amp:S2 fibnum:i4 ifuid ifuslot specid:S3
    x_raw y_raw:i4"""
)
SPECTRA = _row(
    """detectid:i8 wave1d spec1d spec1d_err counts1d counts1d_err apsum_counts apsum_counts_err apcor flag_pix
    spec1d_ffsky spec1d_nc spec1d_nc_err:f4*1036"""
)
IMAGES = _row(
    """multiframe:S20 amp:S2 clean_image:f4*1032*1032 contid:S8 error:f4*1032*1032 expnum:i4 ifuid ifuslot:S3
    image:f4*1032*1032 obsind:i4 specid:S3"""
)
FIBER_INDEX = _row("multiframe:S20 ra dec:f4 fiber_id:S38 expnum fibidx fibnum:i4 fpx fpy ifux ifuy:f4")
SHOT_FIBERS = _row(
    """multiframe:S20 ra dec:f4 fiber_id:S38 amp:S2 calfib calfib_counts calfib_ffsky calfibe
    calfibe_counts:f4*1036 chi2:f4*1032 contid:S8 error1D:f4*1032 expnum:i4 fiber_to_fiber:f4*1032 fibidx
    fibnum:i4 fpx fpy:f4 ifuid ifuslot:S3 ifux ifuy:f4 obsind:i4 rms sky_spectrum sky_subtracted:f4*1032
    specid:S3 spectrum trace wavelength:f4*1032"""
)
SHOT = _row(
    """shotid:i8 field:S12 objid:S18 date obsid:i4 ra dec pa:f8 n_ifu:i4 fwhm_virus fwhm_virus_err
    response_4540:f4 relflux_virus:f4*3 ambtemp:f4 darktime:f4*3 datevobs:S12 dewpoint:f4 expnum:i4*3
    exptime:f4*3 humidity:f4 mjd:f4*3 nstars_fit:i4*3 nstars_fit_fwhm obsind:i4 pressure structaz:f4 time:S7
    trajcdec trajcpa trajcra:f4 xditherpos xoffset xrms yditherpos yoffset yrms:f4*3"""
)
THROUGHPUT = _row("wavelength throughput:f4")


def rows_of(dtype: np.dtype, n: int, values: dict) -> np.ndarray:
    """``n`` rows with those of ``values`` that the type has a column for, and zeros elsewhere."""
    rows = np.zeros(n, dtype)
    for name in dtype.names or ():
        if name in values:
            rows[name] = values[name]
    return rows
