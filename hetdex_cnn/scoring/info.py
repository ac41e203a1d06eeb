"""What a file or a model holds."""

from __future__ import annotations

import json
import os
import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn.core import plugins
from hetdex_cnn.core.aliases import Array, PathLike
from hetdex_cnn.core.files import user_path
from hetdex_cnn.core.provenance import RECORD
from hetdex_cnn.core.status import MEANINGS, NOT_LINES, STATUS, Status, count_bits, usable
from hetdex_cnn.cutouts.inputs import stored_cutouts
from hetdex_cnn.cutouts.stored import StoredCutouts
from hetdex_cnn.hdf5.column_writer import SOURCE_CATALOG
from hetdex_cnn.hdf5.files import is_hdf5, open_hdf5
from hetdex_cnn.hdf5.ranges import RangeFile
from hetdex_cnn.model.folder import CARD
from hetdex_cnn.model.locate import load_model
from hetdex_cnn.scoring.tables import model_columns
from hetdex_cnn.survey.constants import is_continuum_id
from hetdex_cnn.survey.detections import DetectionFile, catalog_record
from hetdex_cnn.tableio.read import read_table

Description = dict[str, Any]

#: The parts of a model's card that are too long to read.
_BULKY = ("curves", "split", "familiar", "files", "intervals")


def _status_counts(status: Array, is_continuum: Array | bool = False) -> Description:
    not_lines = is_continuum & (status == Status.MISSING)
    counts = {f"{bit.value} ({MEANINGS[bit]})": n for bit, n in count_bits(status[~not_lines]).items()}
    if not_lines.any():
        counts[f"{Status.MISSING.value} ({NOT_LINES})"] = int(not_lines.sum())
    return {
        "scored": int(usable(status).sum()),
        "status": {"0 (good)": int(np.count_nonzero(status == 0)), **counts},
    }


def _model(name: PathLike) -> Description:
    model = load_model(name)
    card = {key: value for key, value in model.card.items() if key not in _BULKY}
    calibration = card.get("calibration")
    if calibration and "version" not in calibration:  # version 1 holds whole histograms
        calibration = [regime for regime in ("low", "high") if regime in calibration]
    return {"kind": "model", **model.facts, "folds": len(model.networks), **card, "calibration": calibration}


def _hdf5(path: Path) -> Description:
    """With a ``kind`` if it is one of the survey's files; empty if it is not ours either."""
    with open_hdf5(path) as h5:
        tables = {node._v_pathname: int(node.nrows) for node in h5.walk_nodes("/", "Table")}
        is_shot = "/Data" in h5
    if DetectionFile.where in tables:
        return _detection_file(path, tables)
    with RangeFile(path) as file:
        record = json.loads(file.attribute("/", RECORD) or "{}")
    if is_shot:
        return {"kind": "shot file", "tables": tables, "provenance": record}
    return {"tables": tables, "provenance": record} if record else {}


def _detection_file(path: Path, tables: dict[str, int]) -> Description:
    with DetectionFile(path) as file:
        counts = _status_counts(file.read([STATUS])[STATUS]) if STATUS in file.record else {}
        return {
            "kind": "detection file",
            "rows": len(file),
            "simulated": file.simulated,
            "tables": tables,
            "columns": file.columns,
            **counts,
            "provenance": file.record,
        }


def _archive(path: Path) -> Description:
    """A saved map, or Grad-CAM++ maps; empty for any other file."""
    if zipfile.is_zipfile(path):
        with np.load(path) as stored:
            for key, kind in (("dee_map", "t-SNE map"), ("provenance", "Grad-CAM++ maps")):
                if key in stored:
                    record = json.loads(str(stored[key]))
                    return {"kind": kind, "rows": len(stored["detectid"]), "provenance": record}
    return {}


def _cutouts(stored: StoredCutouts) -> Description:
    with ExitStack() as stack:
        stored.open(stack)
        return {
            "kind": "stored cutouts",
            "rows": len(stored.detectid),
            "shape": list(stored.shape),
            "holds": ["images", *sorted(stored.holds)],
            "simulated": stored.simulated,
        }


def _table(path: Path) -> Description:
    table = read_table(path, prefer=[SOURCE_CATALOG])
    scores = model_columns(table, on_record=False)
    counts = _status_counts(scores[STATUS], is_continuum_id(table.ids())) if scores else {}
    record = catalog_record(table, path) or (table.meta if "package_version" in table.meta else {})
    return {"kind": "table", "rows": len(table.ids()), "columns": table.names, **counts, "provenance": record}


def info(path: PathLike) -> dict[str, Any]:
    """Describe a file or a model.

    Parameters
    ----------
    path
        A detection file, shot file, stored cutouts, table, saved map, or a model's name or folder.

    Returns
    -------
    dict
        Its ``kind`` and, as far as they apply, its ``rows``, ``columns``, counts of ``status``, and
        ``provenance``.

    Examples
    --------
    >>> hetdex_cnn.info("demo/hdr3/detect/detect_hdr3.h5")["kind"]
    'detection file'
    """
    if os.fspath(path) in plugins.registered(plugins.MODELS) and not os.path.exists(path):
        return _model(path)
    path = user_path(path)
    if (path / CARD).is_file() or any(path.glob("*.pth")):
        return _model(path)
    description = _hdf5(path) if is_hdf5(path) else _archive(path)
    if "kind" in description:
        return description
    stored = stored_cutouts(path)
    return _table(path) if stored is None else _cutouts(stored) | description
