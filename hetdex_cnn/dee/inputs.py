"""The selected lines of an input, with the stretch of 1D spectrum about each."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hetdex_cnn.core.aliases import Array, Input, PathLike, Progress
from hetdex_cnn.core.arrays import drop_by_reason, match, take
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.notes import warn
from hetdex_cnn.cutouts.inputs import Selection, select
from hetdex_cnn.cutouts.spectra import TargetSpectra
from hetdex_cnn.cutouts.targets import Targets
from hetdex_cnn.dee.statistic import NO_SN, sn_bin
from hetdex_cnn.survey.spectra import EXTENSION, PublicSpectra


@dataclass
class Lines:
    """The selected lines, in the input's order, and the spectra of those that may be mapped."""

    detectid: Array
    sn: Array
    #: In Å.
    wave: Array
    #: The mask of those to which the input's own ``dee_prob`` gives votes.
    has_votes: Array
    #: The rows whose spectra were read, one for each id; and those spectra, (len(rows), 50).
    rows: Array
    spectra: Array
    #: The number of the other ids, by cause.
    without: dict[str, int]
    #: Where the spectra come from: "Spectra", "Spec1D" or "SPEC". Each has its own unit and corrections.
    kind: str
    simulated: bool


def read_lines(source: Input, selection: Selection, progress: Progress) -> Lines:
    """Lines with the spectra of their detection files, or of their stored cutouts."""
    with select(source, selection, ["wave"], spectra=True) as targets:
        stored = TargetSpectra(targets)
        kind = stored.kind
        sn, wave = _measurements(targets, "Give a catalog, with this as `cutouts=`")
        rows, without = _rows_to_read(targets, {NO_SN: sn_bin(sn) == 0})
        spectra = stored.around_lines(wave, rows, progress)
        has_votes = _has_votes(targets)
        return Lines(targets.detectid, sn, wave, has_votes, rows, spectra, without, kind, targets.simulated)


def read_public_lines(source: Input, path: PathLike, selection: Selection, progress: Progress) -> Lines:
    """Lines with the spectra of the public release's file."""
    if selection.cutouts is not None:
        raise InputError("Give the spectra either as `spectra=` or as `cutouts=`.")
    public = PublicSpectra(path)
    with select(source, selection, ["wave"]) as targets:
        ids = targets.detectid
        sn, wave = _measurements(targets, "Of the public tables, give hetdex_sc2_detinfo")
        is_absent = match(ids, public.detectid) < 0
        if len(ids) and is_absent.all():
            raise InputError(f"None of the {len(ids):,} ids (the first is {ids[0]}) is in {public.path}.")
        reasons = {NO_SN: sn_bin(sn) == 0, f"no spectrum in {public.path.name}": is_absent}
        rows, without = _rows_to_read(targets, reasons)
        has_votes = _has_votes(targets)
        simulated = public.simulated or targets.sources.listing.simulated
    spectra = public.around(ids[rows], wave[rows], progress)
    return Lines(ids, sn, wave, has_votes, rows, spectra, without, EXTENSION, simulated)


def _measurements(targets: Targets, advice: str) -> tuple[Array, Array]:
    """Each line's S/N and wavelength."""
    columns = {name: targets.columns[name] for name in ("sn", "wave")}
    for name, values in columns.items():
        if len(values) and np.isnan(values).all():
            raise InputError(f"{targets.sources.listing.name} records no {name}. {advice}.")
    return columns["sn"], columns["wave"]


def _has_votes(targets: Targets) -> Array:
    catalog = targets.sources.catalog
    if catalog is None or (dee_prob := catalog.read("dee_prob")) is None:
        return np.zeros(len(targets.detectid), bool)
    return take(dee_prob, targets.row) >= 0


def _rows_to_read(targets: Targets, reasons: dict[str, Array]) -> tuple[Array, dict[str, int]]:
    """The first row of each id, by rising id, unless one of ``reasons`` drops it; and the counts of those."""
    first = np.unique(targets.detectid, return_index=True)[1]
    wanted, without = drop_by_reason({reason: drops[first] for reason, drops in reasons.items()})
    _warn_of_other_types(targets[first[wanted]])
    return first[wanted], without


def _warn_of_other_types(targets: Targets) -> None:
    catalog = targets.sources.catalog
    if catalog is not None and (kinds := catalog.read("source_type")) is not None:
        n = np.count_nonzero(kinds[targets.row[targets.row >= 0]] != b"lae")
        if n:
            warn(f"{n:,} rows are not LAE candidates; the paper maps only those: use `where=`")
