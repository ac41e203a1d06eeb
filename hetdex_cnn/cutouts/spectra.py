"""The 1D spectra of some targets, and the seeing of their shots."""

from __future__ import annotations

import contextlib

import numpy as np

from hetdex_cnn.aliases import Array, Progress, no_progress
from hetdex_cnn.cutouts.places import is_known
from hetdex_cnn.cutouts.targets import Targets
from hetdex_cnn.errors import InputError
from hetdex_cnn.hdf5.ranges import RangeFile
from hetdex_cnn.survey.constants import SPECTRUM_WAVE
from hetdex_cnn.survey.paths import find_shot, shot_folders
from hetdex_cnn.survey.spectra import BINS, Spectra, has_spectra
from hetdex_cnn.util.arrays import groups, match


class TargetSpectra:
    """The spectra that are stored with the targets' cutouts, or else those of their detection files."""

    def __init__(self, targets: Targets) -> None:
        self._targets = targets
        places = targets.places
        #: Each table of spectra, the positions of its targets, and the row that each probably has there.
        self._tables: list[tuple[Spectra, Array, Array]] = []
        if places.stored is not None:
            for path, positions, rows in places.stored.files_of(targets.rows_in(places.stored)):
                self._add(places.stack.enter_context(RangeFile(path)), positions, rows)
        if not self._tables:
            for file, positions in targets.describing_files():
                self._add(file, positions, targets.rows_in(file)[positions])

    def _add(self, file: RangeFile, positions: Array, rows: Array) -> None:
        if has_spectra(file):
            self._tables.append((Spectra(file), positions, rows))

    def __bool__(self) -> bool:
        """Whether there are any."""
        return bool(self._tables)

    @property
    def uncorrected(self) -> list[str]:
        """The detection files whose spectra lack hetdex_api's flux correction, for want of its table."""
        return [str(table.path) for table, _, _ in self._tables if table.lacks_correction]

    @property
    def kind(self) -> str:
        """The name of their table, ``"Spectra"`` or ``"Spec1D"``. None at all, or both, are refused."""
        kinds = {table.kind for table, _, _ in self._tables}
        if not kinds:
            if self._targets.places.stored is None:
                self._targets.require_in_files()
            raise InputError(
                "There are no 1D spectra: they come from a detection file's /Spectra, or from /Spec1D of "
                "stored cutouts."
            )
        if len(kinds) > 1:
            raise InputError(
                "Some files have /Spectra and some /Spec1D. Their units differ, so they cannot be mixed."
            )
        return kinds.pop()

    def _rows(self, among: Array) -> list[tuple[Spectra, Array, Array]]:
        """Each table, with the indices into ``among`` that it serves, and their rows in it."""
        served = []
        for table, positions, guess in self._tables:
            at = match(among, positions)
            here = np.flatnonzero(at >= 0)
            served.append((table, here, table.rows_of(self._targets.detectid[among[here]], guess[at[here]])))
        return served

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
    seeing = targets.columns("seeing")["seeing"]
    if is_known(seeing).all():
        return seeing
    for file, positions in targets.describing_files():
        folders, positions = (
            shot_folders(file.path, targets.places.shots),
            positions[~is_known(seeing[positions])],
        )
        for shot in groups(targets.shotid[positions]):
            path = find_shot(folders, int(targets.shotid[positions[shot[0]]]))
            with contextlib.suppress(InputError, IndexError), RangeFile(path) as opened:
                table = opened.table("/Shot", ["fwhm_virus"])
                seeing[positions[shot]] = table.read(np.arange(table.nrows), "fwhm_virus")["fwhm_virus"][0]
    return seeing
