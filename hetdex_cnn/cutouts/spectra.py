"""The 1D spectra of some targets, and the seeing of their shots."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hetdex_cnn.core.aliases import Array, Progress, no_progress
from hetdex_cnn.core.arrays import groups, match
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.cutouts.targets import Targets, described, require_in_files
from hetdex_cnn.hdf5.ranges import RangeFile
from hetdex_cnn.survey.catalog import is_known
from hetdex_cnn.survey.constants import SPECTRUM_WAVE
from hetdex_cnn.survey.paths import find_shot, shot_folders
from hetdex_cnn.survey.spectra import BINS, Spectra, has_spectra

#: A folder of stored cutouts may have more files than a process can hold open. The rest are opened anew
#: for each read.
_MOST_KEPT_OPEN = 32


class _Holder(NamedTuple):
    """A table of spectra, and the targets that it serves."""

    table: Spectra
    #: What to open if the table's file has been closed; else None.
    reopen: Any
    positions: Array
    #: The row that each of those targets probably has in it.
    likely_rows: Array


class TargetSpectra:
    """The spectra that are stored with the targets' cutouts, or else those of their detection files."""

    def __init__(self, targets: Targets) -> None:
        self._targets = targets
        self._holders: list[_Holder] = []
        stored = targets.sources.stored
        for source, positions, rows in [] if stored is None else stored.files_of(targets.stored_row):
            with contextlib.ExitStack() as stack:
                file = stack.enter_context(RangeFile(source))
                stays_open = len(self._holders) < _MOST_KEPT_OPEN
                if self._add(file, None if stays_open else source, positions, rows) and stays_open:
                    targets.sources.stack.push(stack.pop_all())
        if not self._holders:
            for file, positions in targets.by_file:
                self._add(file, None, positions, targets.file_row[positions])

    def _add(self, file: RangeFile, reopen: Any, positions: Array, rows: Array) -> bool:
        """Take a file's spectra, and say whether it has any."""
        if not has_spectra(file):
            return False
        self._holders.append(_Holder(Spectra(file), reopen, positions, rows))
        return True

    def __bool__(self) -> bool:
        """Whether there are any to store. Readers take ``/Spec1D`` as corrected, so all must be."""
        return bool(self._holders) and not self.uncorrected

    @property
    def uncorrected(self) -> list[str]:
        """The detection files whose spectra lack hetdex_api's flux correction, for want of its table."""
        tables = [holder.table for holder in self._holders if holder.reopen is None]
        return [str(table.path) for table in tables if table.lacks_correction]

    @property
    def kind(self) -> str:
        """The name of their table, ``"Spectra"`` or ``"Spec1D"``. None at all, or both, are refused."""
        kinds = {holder.table.kind for holder in self._holders}
        if not kinds:
            if self._targets.sources.stored is None:
                require_in_files(self._targets)
            raise InputError(
                "There are no 1D spectra: they come from a detection file's /Spectra, or from /Spec1D of "
                "stored cutouts."
            )
        if len(kinds) > 1:
            raise InputError(
                "Some files have /Spectra and some /Spec1D. Their units differ, so they cannot be mixed."
            )
        return kinds.pop()

    def _rows(self, among: Array) -> Iterator[tuple[Spectra, Array, Array]]:
        """Each table that serves some of ``among``, with their indices into that, and their rows in it."""
        for table, reopen, positions, likely_rows in self._holders:
            at = match(among, positions)
            here = np.flatnonzero(at >= 0)
            if len(here):
                with contextlib.ExitStack() as stack:
                    if reopen is not None:
                        table = Spectra(stack.enter_context(RangeFile(reopen)))
                    yield (
                        table,
                        here,
                        table.rows_of(self._targets.detectid[among[here]], likely_rows[at[here]]),
                    )

    def whole(self, among: Array | None = None) -> tuple[Array, Array]:
        """Fluxes and errors, each (n, 1036), in 1e-17 erg/s/cm²/Å as hetdex_api gives them; NaN if none.

        ``among`` are the positions of the wanted targets. The default is all.
        """
        among = np.arange(len(self._targets)) if among is None else among
        flux, error = np.full((2, len(among), len(SPECTRUM_WAVE)), np.nan, np.float32)
        for table, here, rows in self._rows(among):
            flux[here[rows >= 0]], error[here[rows >= 0]] = table.calibrated(rows[rows >= 0])
        return flux, error

    def around_lines(self, wave: Array, among: Array, progress: Progress = no_progress) -> Array:
        """(n, 50): the stored bins about each line, as `Spectra.around` gives them, of targets ``among``."""
        bins, done = np.full((len(among), BINS), np.nan, np.float32), 0

        def advance(count: int) -> None:
            nonlocal done
            done += count
            progress(done, len(among))

        for table, here, rows in self._rows(among):
            bins[here] = table.around(rows, wave[among[here]], advance)
        return bins


def seeing_of(targets: Targets) -> Array:
    """The FWHM in arcsec: the input's own, else that in each target's shot file, else NaN."""
    seeing = described(targets, ["seeing"]).columns["seeing"].copy()
    if is_known(seeing).all():
        return seeing
    for file, positions in targets.by_file:
        folders = shot_folders(file.path, targets.sources.shots)
        positions = positions[~is_known(seeing[positions])]
        for shot in groups(targets.shotid[positions]):
            path = find_shot(folders, int(targets.shotid[positions[shot[0]]]))
            with contextlib.suppress(InputError, IndexError), RangeFile(path) as opened:
                table = opened.table("/Shot", ["fwhm_virus"])
                seeing[positions[shot]] = table.read(np.arange(table.nrows), "fwhm_virus")["fwhm_virus"][0]
    return seeing
