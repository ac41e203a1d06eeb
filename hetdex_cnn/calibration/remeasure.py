"""`remeasure`: what the survey's own second nights say of its candidates."""

from __future__ import annotations

import contextlib
from typing import Any, Unpack

import numpy as np
from astropy.table import Table

from hetdex_cnn.calibration.purity import FEWEST_FOR_A_RATE, interval_of_share
from hetdex_cnn.calibration.repeats import FEWEST_REPEATS, UNSEEN, RepeatFit, floor
from hetdex_cnn.core.aliases import Columns, Ids, Input, PathLike, Progress, no_progress
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.notes import tell, warn
from hetdex_cnn.core.provenance import provenance
from hetdex_cnn.core.resume import FinishedWork
from hetdex_cnn.cutouts.inputs import Rows, Selection, select
from hetdex_cnn.cutouts.stream import RunOptions
from hetdex_cnn.cutouts.targets import Targets
from hetdex_cnn.forced.closure import is_free_of_refraction
from hetdex_cnn.forced.positions import Positions, fixed_widths
from hetdex_cnn.forced.repeats import combined, measure_repeats, visit_groups
from hetdex_cnn.labels.tables import REPEAT_DEPTH, REPEAT_SN
from hetdex_cnn.survey.paths import release_files, root_above, shot_folders
from hetdex_cnn.survey.pointings import Archive
from hetdex_cnn.tableio.overwrite import check_table_output
from hetdex_cnn.tableio.write import write_table

_NEEDED = ("shotid", "ra", "dec", "wave", "flux", "sn")
#: Pairs on the same IFU are left out if they seem more often real than the others by this many errors.
_REPEATING_FAULTS = 2.0
#: That comparison takes this many rows of each kind.
_FEWEST_OF_A_KIND = 100
#: The repeated rows are unlike the catalog if their share below its median misses a half by this much.
_UNLIKE = 0.1


def remeasure(
    source: Input,
    output: PathLike | None = None,
    *,
    detectid: Ids = None,
    overwrite: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress = no_progress,
    **rows: Unpack[Rows],
) -> Table:
    """Measure candidates again wherever a shot of another night covers them. The result serves as labels.

    A false line has no flux on another night, whatever made it. The survey's files are only read. With an
    ``output``, a killed run resumes.

    Parameters
    ----------
    source
        A catalog, a detection file or a list of ids, as for `score`. It should not be cut on a score.
    output
        The table to write, in the format of its extension.
    detectid, **rows
        Which rows to take, and where their files lie: see `Selection`. Every shot is searched for repeats.
    overwrite
        Replace ``output`` if it exists.
    jobs, scheduler
        As for `score`.
    progress
        Called with the shots done and the total.

    Returns
    -------
    Table
        A row for each candidate that another night covers. Its ``meta`` has ``missing``, the files that
        could not be used; and, given enough rows, ``floor``, ``real_share`` and ``real_share_interval``.

    Examples
    --------
    >>> made = hetdex_cnn.simulate("twice", sparse=True, visits=2, shots=2, density=25)
    >>> hetdex_cnn.remeasure("twice/source_catalog.fits", root="twice").colnames[:4]
    ['detectid', 'shotid', 'repeat_sn', 'repeat_depth']
    """
    selection = Selection.of(detectid, rows)
    path = None if output is None else check_table_output(output, overwrite, [source, selection])
    saved = None if path is None else FinishedWork(path)
    with select(source, selection, (*_NEEDED, "linewidth", "chi2")) as targets:
        if targets.sources.stored is not None:
            raise InputError(
                f"{targets.sources.stored.name} holds cutouts, and repeats are measured in whole shots. "
                f"Give a detection file or a catalog."
            )
        archive, origin, targets = _archive(targets), targets.origin, _measurable(targets)
    columns = targets.columns
    ra, dec, wave = (columns[name].astype(float) for name in ("ra", "dec", "wave"))
    positions = Positions(ra, dec, wave, np.zeros(len(ra), np.int64), fixed_widths(columns["linewidth"]))
    is_free = is_free_of_refraction(targets.detectid, origin["simulated"])
    try:
        pairs, unusable = measure_repeats(
            positions, targets.shotid, is_free, archive, RunOptions(None, jobs, scheduler, progress, saved)
        )
    except InputError:
        if saved is not None:
            saved.discard(everything=False)
        raise
    repeated, table = _table(targets, pairs)
    if _faults_repeat(repeated, table):
        repeated, table = _table(
            targets, {name: values[~pairs["same_ifu"]] for name, values in pairs.items()}
        )
    marked = ", in simulated data" if origin["simulated"] else ""
    tell(f"{len(repeated):,} of {len(targets):,} candidates were measured again on other nights{marked}")
    figures = _real_share(repeated, table)
    _compare_with_catalog(repeated, targets)
    record = provenance({"source": source, **vars(selection)}, **origin)
    if path is not None and saved is not None:
        write_table(table, path, record)
        saved.discard()
    return Table(table, meta=record | figures | {"missing": list(unusable)})


def _archive(targets: Targets) -> Archive:
    """The shots of the targets' own releases, and of those beside them."""
    sources = targets.sources
    files = [file.path for file in sources.files]
    if not files:
        return Archive.find(sources.root, sources.shots)
    with contextlib.suppress(InputError):
        files += release_files(sources.root or root_above(files[0]))
    return Archive(
        files, list(dict.fromkeys(one for file in files for one in shot_folders(file, sources.shots)))
    )


def _measurable(targets: Targets) -> Targets:
    """The first row of each id, if it has all that a repeat is compared with."""
    lacking = {name: ~(targets.columns[name] > (-91 if name in ("ra", "dec") else 0)) for name in _NEEDED}
    is_usable = ~np.logical_or.reduce(list(lacking.values()))
    names = ", ".join(name for name, rows in lacking.items() if rows.any())
    if not is_usable.any():
        raise InputError(
            f"No selected row of {targets.sources.listing.name} has all of {', '.join(_NEEDED)}."
        )
    if not is_usable.all():
        tell(f"{np.count_nonzero(~is_usable):,} rows are left out, as they lack one of {names}")
    rows = np.flatnonzero(is_usable)
    return targets[rows[np.unique(targets.detectid[rows], return_index=True)[1]]]


def _table(targets: Targets, pairs: Columns) -> tuple[Targets, Columns]:
    """The repeated targets, and their table."""
    together = combined(pairs)
    repeated = targets[together["row"]]
    first = repeated.columns
    return repeated, {
        "detectid": repeated.detectid,
        "shotid": repeated.shotid,
        REPEAT_SN: together["sn"].astype(np.float32),
        REPEAT_DEPTH: (first["flux"] / first["sn"] / together["error"]).astype(np.float32),
        "n_repeats": together["n_repeats"],
        "same_ifu": together["same_ifu"],
        "visit_group": visit_groups(first["ra"], first["dec"], first["wave"]),
    }


def _faults_repeat(repeated: Targets, table: Columns) -> bool:
    """Whether rows that one IFU saw twice seem more often real than like rows on two IFUs. It says so."""
    same = int(table["same_ifu"].sum())
    others = len(repeated) - same
    if not same:
        return False
    if len(repeated) < FEWEST_REPEATS or min(same, others) < _FEWEST_OF_A_KIND:
        (warn if same > others else tell)(
            f"{same:,} rows were seen again through the same IFU, and {others:,} only through others: too "
            f"few to tell whether the detectors' faults repeat, and so count as real"
        )
        return False
    columns = {**repeated.columns, "same_ifu": table["same_ifu"]}
    excess = RepeatFit.of(table[REPEAT_SN], table[REPEAT_DEPTH], columns).significance["same_ifu"]
    if excess > _REPEATING_FAULTS:
        warn(
            f"the {same:,} rows seen again through the same IFU seem more often real than the others, by "
            f"{excess:.1f} standard errors. Faults of the detectors repeat, so those pairs are left out"
        )
    else:
        tell(
            f"the {same:,} rows seen again through the same IFU seem no more often real than the others "
            f"({excess:+.1f} standard errors)"
        )
    return excess > _REPEATING_FAULTS


def _real_share(repeated: Targets, table: Columns) -> dict[str, Any]:
    """Say and return what can be said of the repeated rows' real share."""
    figures: dict[str, Any] = {}
    if len(repeated) >= FEWEST_REPEATS:
        share, error = RepeatFit.of(table[REPEAT_SN], table[REPEAT_DEPTH], repeated.columns).real_share
        low, high = interval_of_share(share, error)
        high = min(1.0, high * (1 + UNSEEN))
        figures |= {"real_share": share, "real_share_interval": [low, high]}
        tell(
            f"at least {low:.1%} of them are real: the estimate is {share:.1%}, and it may be up to "
            f"{high:.1%}"
        )
    else:
        tell(f"an estimate of their real share, or a calibration, takes {FEWEST_REPEATS} rows")
    if len(repeated) >= FEWEST_FOR_A_RATE:
        figures["floor"], error = floor(table[REPEAT_SN])
        tell(
            f"with no model, their real share is above {figures['floor']:.1%} ± {error:.1%} (one standard "
            f"error)"
        )
    return figures


def _compare_with_catalog(repeated: Targets, targets: Targets) -> None:
    for name in ("sn", "wave", "flux"):
        below = np.mean(repeated.columns[name] < np.median(targets.columns[name]))
        if abs(below - 0.5) > _UNLIKE + 1.5 / np.sqrt(len(repeated)):
            warn(
                f"{below:.0%} of the repeated rows lie below the catalog's median {name}, so their real "
                f"share is not the catalog's. `hetdex-cnn calibrate` allows for that"
            )
