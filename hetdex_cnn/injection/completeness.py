"""The selection function of a cut or of weights, from injections."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

import numpy as np

from hetdex_cnn.core.aliases import PathLike, Progress, no_progress
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.files import is_path, user_path
from hetdex_cnn.core.notes import collecting
from hetdex_cnn.core.provenance import provenance
from hetdex_cnn.injection.function import Completeness
from hetdex_cnn.survey.constants import SN_LIMIT
from hetdex_cnn.tableio.overwrite import OutputFolder
from hetdex_cnn.tableio.read import read_table
from hetdex_cnn.tableio.write import write_table

if TYPE_CHECKING:
    from hetdex_cnn.model.ensemble import ModelLike


FILE = "completeness.fits"
#: The FITS keywords of the function's description and of the closure test's result.
_DESCRIPTION, _CLOSURE = "FUNCTION", "CLOSURE"


def completeness(
    injected: PathLike,
    output: PathLike,
    model: ModelLike | None = None,
    *,
    threshold: float | None = None,
    release: PathLike | None = None,
    weights: bool = False,
    sn_cut: float = SN_LIMIT,
    device: str | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
    progress: Progress = no_progress,
) -> Completeness:
    """Measure what share of the detected lines a cut keeps, or their mean weight, and write a report.

    Parameters
    ----------
    injected
        A file from `inject`.
    output
        A folder for ``completeness.fits`` and ``report.html``.
    model
        A registered name, a model's folder or a `Model`. `load_model` says which is the default.
    threshold
        The cut keeps a ``cnn_score`` of this or more.
    release
        A folder from `make_release`, whose threshold is taken instead, with its default cuts and its
        ``where``. The default cuts that no planted line can meet are named, and such a ``where`` is refused.
    weights
        Give the mean of ``cnn_prob``, for a catalog that is weighted by it. It needs a calibrated model, and
        is the default if there is no cut.
    sn_cut
        Count only lines of this S/N or more as detected, as hetdex_api's ``sncut`` does.
    device
        A torch device, such as ``"cuda"``. The default is the CPU.
    overwrite
        Replace an earlier result in ``output``.
    jobs
        The cores to use. The default is all that the allocation allows.
    progress
        Called with the trials scored and the total.

    Returns
    -------
    Completeness
        The function, as `load_completeness` would return it.

    Examples
    --------
    >>> _ = hetdex_cnn.inject("demo/hdr5/detect/detect_hdr5.h5", "lines.h5", n=600, jobs=1)
    >>> kept = hetdex_cnn.completeness("lines.h5", "half_cut", threshold=0.5)
    >>> bool(0 < kept(flux=1.5e-16, f50=1.1e-16, wave=4500) <= 1)
    True
    """
    from hetdex_cnn.cutouts.stream import RunOptions
    from hetdex_cnn.injection.report import write_completeness_report
    from hetdex_cnn.injection.selection import Rule, measure_selection
    from hetdex_cnn.injection.stored import Injections
    from hetdex_cnn.model.locate import load_model

    folder = OutputFolder(output, overwrite, [FILE], inputs=[injected, release, model])
    injections = Injections.read(injected)
    if model is None and release is not None and (user_path(release) / "model").is_dir():
        model = user_path(release) / "model"  # it was calibrated on the spot
    chosen = load_model(model, device=device, simulated=injections.simulated)
    rule = Rule.of(chosen, threshold, release, weights)
    with collecting() as notes:
        measured = measure_selection(
            injections, chosen, rule, sn_cut, RunOptions(device, jobs, None, progress)
        )
    options = {
        "injected": injected,
        "threshold": threshold,
        "release": release,
        "weights": weights,
        "sn_cut": sn_cut,
    }
    record = provenance(options, simulated=injections.simulated, stored_as="table", **chosen.facts)
    columns, description = measured.function.to_table()
    with folder.writing() as partial:
        write_table(
            columns,
            partial / FILE,
            record | {_DESCRIPTION: description, _CLOSURE: json.dumps(injections.closures)},
        )
        write_completeness_report(partial, measured, injections.closures, record, notes)
    return load_completeness(folder.path)


def load_completeness(path: PathLike) -> Completeness:
    """Load the function that `completeness` wrote.

    Parameters
    ----------
    path
        Its folder, or its ``completeness.fits``.

    Returns
    -------
    Completeness
        Call it with ``flux``, ``f50``, ``wave`` and perhaps ``linewidth`` and ``seeing``.

    Examples
    --------
    With the folder that the example of `completeness` wrote:

    >>> kept = hetdex_cnn.load_completeness("half_cut")
    >>> kept(flux=1.5e-16, f50=1.1e-16, wave=[3700, 4500, 5300]).shape
    (3,)
    """
    if not is_path(path):
        raise InputError(f"`load_completeness` takes a path, not {type(path).__name__}.")
    file = user_path(path) / FILE if user_path(path).is_dir() else user_path(path)
    table = read_table(file, ["kept", "detectid"])
    meta = dict(table.meta)
    if _DESCRIPTION not in meta:
        raise InputError(f"{file} was not written by `completeness`.")
    meta["closure"] = json.loads(meta.pop(_CLOSURE))
    columns = {name: np.array(table.raw(name), float) for name in table.names}
    return Completeness.from_table(columns, meta.pop(_DESCRIPTION), meta)
