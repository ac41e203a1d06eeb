"""The lines of an input, and where their 1D spectra are."""

from __future__ import annotations

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from hetdex_cnn.aliases import Array, Progress, no_progress
from hetdex_cnn.cutouts.batch import Request
from hetdex_cnn.cutouts.catalogs import CatalogSource, ListSource
from hetdex_cnn.cutouts.gather import gather
from hetdex_cnn.cutouts.inputs import open_source
from hetdex_cnn.cutouts.selection import Selection
from hetdex_cnn.cutouts.stored_hdf5 import Hdf5Cutouts
from hetdex_cnn.errors import InputError
from hetdex_cnn.hdf5.ranges import RangeFile
from hetdex_cnn.survey.spectra import BINS, Spectra
from hetdex_cnn.util.arrays import match, take

log = logging.getLogger(__name__)


@dataclass
class Lines:
    detectid: Array
    sn: Array
    wave: Array
    #: For each line, an index into ``stores`` or -1, and the row that it probably has there.
    store: Array
    row: Array
    stores: list[Spectra]
    simulated: bool

    def spectra(self, at: Array, progress: Progress = no_progress) -> Array:
        out, done = np.full((len(at), BINS), np.nan, np.float32), [0]

        def step(n: int) -> None:
            done[0] += n
            progress(done[0], len(at))

        for number, store in enumerate(self.stores):
            here = self.store[at] == number
            rows = store.rows_of(self.detectid[at[here]], self.row[at[here]])
            out[here] = store.around(rows, self.wave[at[here]], step)
        return out


def open_lines(source: Any, selection: Selection, stack: ExitStack) -> Lines:
    opened = open_source(source)
    if isinstance(opened, Hdf5Cutouts):
        found = opened.select(selection, stack)
        ids, sn, store, row, files = (
            found.detectid,
            found.sn,
            np.where(found.rows < 0, -1, 0),
            found.rows,
            [source],
        )
        wave = gather(found, Request(1, 1, wave=True)).wave
        if wave is None or (len(sn) and np.isnan(sn).all()):
            raise InputError(
                f"{opened.name} records no S/N or wavelength. Give a catalog, with this as --cutouts."
            )
        wave = wave[:, 0]
    elif isinstance(opened, ListSource):
        listing = opened.listing(selection, stack)
        ids, wave = listing.detectid, np.full(len(listing.detectid), np.nan, np.float32)
        if (
            isinstance(opened, CatalogSource)
            and (own := opened.table.optional("wave", unit="Angstrom")) is not None
        ):
            wave = take(own, match(ids, opened.table.ids()))
        if isinstance(opened, CatalogSource) and opened.table.find("source_type"):
            others = opened.table.ids()[opened.table.text("source_type", lower=True) != b"lae"]
            if count := np.count_nonzero(np.isin(ids, others)):
                log.warning("%s rows are not LAE candidates; the paper maps only those: use --where", count)
        store, row, files = np.zeros(len(ids), int), np.full(len(ids), -1), [selection.cutouts]
        if selection.cutouts is None or np.isnan(wave).all() or np.isnan(listing.sn).all():
            located = listing.look_up(stack)
            wave = np.where(np.isnan(wave), located.read(wave=np.float32(np.nan))["wave"], wave)
            if selection.cutouts is None:
                store, row, files = located.file, located.row, [file.h5 for file in located.files]
        sn = listing.sn
    else:
        raise InputError("`dee` needs 1D spectra: give a detection file, a catalog, or cutouts with /Spec1D.")
    opened_files = [stack.enter_context(RangeFile(file)) for file in files]
    used = np.unique(store[store >= 0]).tolist() or [0]
    stores = [Spectra(opened_files[number]) for number in used]
    if len({one.kind for one in stores}) > 1:
        raise InputError(
            "Some files have /Spectra and some /Spec1D. Their units differ, so one map cannot mix them."
        )
    simulated = all(opened_files[number].simulated for number in used)
    return Lines(ids, sn, wave, match(store, np.array(used)), row, stores, simulated)
