"""What a file or a model holds."""

from __future__ import annotations

import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from hetdex_cnn import plugins
from hetdex_cnn.aliases import Array, PathLike
from hetdex_cnn.cutouts.inputs import open_source
from hetdex_cnn.cutouts.stored import StoredCutouts
from hetdex_cnn.hdf5.files import is_hdf5, open_hdf5
from hetdex_cnn.provenance import RECORD
from hetdex_cnn.scores.tables import model_columns
from hetdex_cnn.status import MEANINGS, count_bits, usable
from hetdex_cnn.survey.detections import DetectionFile
from hetdex_cnn.tableio.read import read_table


def _status(status: Array) -> dict[str, Any]:
    counts = {f"{bit.value} ({MEANINGS[bit]})": n for bit, n in count_bits(status).items()}
    return {
        "scored": int(usable(status).sum()),
        "status": {"0 (good)": int(np.count_nonzero(status == 0)), **counts},
    }


def _model(path: PathLike) -> dict[str, Any]:
    from hetdex_cnn.model.locate import load_model

    model = load_model(path)
    card = {
        key: value
        for key, value in model.card.items()
        if key not in ("curves", "split", "familiar", "files", "intervals")
    }
    card["calibration"] = [
        name for name in ("low", "high") if name in (card.get("calibration") or ())
    ] or None
    return {"kind": "model", **model.facts, "folds": len(model.networks), **card}


def _hdf5(path: PathLike) -> dict[str, Any] | None:
    with open_hdf5(path) as h5:
        tables = {node._v_pathname: int(node.nrows) for node in h5.walk_nodes("/", "Table")}
        made = json.loads(getattr(h5.root._v_attrs, RECORD, "{}"))
        if "/Detections" not in tables:
            kind = "shot file" if "/Data" in h5 else None
            return {"kind": kind, "tables": tables, "provenance": made} if kind or made else None
        file = DetectionFile(h5)
        out = {
            "kind": "detection file",
            "rows": len(file),
            "simulated": file.simulated,
            "tables": tables,
            "columns": file.columns,
        }
        if "cnn_status" in file.record:
            out |= _status(file.read(["cnn_status"])["cnn_status"])
        return {**out, "provenance": file.record}


def _archive(path: PathLike) -> dict[str, Any] | None:
    """A saved map, or Grad-CAM++ maps."""
    import zipfile

    if not zipfile.is_zipfile(path):
        return None
    with np.load(path) as stored:
        for key, kind in (("dee_map", "t-SNE map"), ("provenance", "Grad-CAM++ maps")):
            if key in stored:
                return {
                    "kind": kind,
                    "rows": len(stored["detectid"]),
                    "provenance": json.loads(str(stored[key])),
                }
    return None


def info(path: PathLike) -> dict[str, Any]:
    """Describe a detection file, shot file, stored cutouts, table, saved map or model."""
    named = os.fspath(path) in plugins.registered(plugins.MODELS) and not os.path.exists(path)
    if named or any(Path(path).glob("*.pth")):
        return _model(path)
    out = (_hdf5(path) if is_hdf5(path) else _archive(path)) or {}
    if out.get("kind"):
        return out
    if isinstance(stored := open_source(path), StoredCutouts):
        with ExitStack() as stack:
            stored.open(stack)
            facts = {
                "rows": len(stored.detectid),
                "shape": list(stored.shape),
                "holds": ["images", *sorted(stored.holds)],
            }
        return {**out, "kind": "stored cutouts", **facts, "simulated": stored.simulated}
    table = read_table(path)
    scores = model_columns(table)
    counts = _status(scores["cnn_status"]) if scores else {}
    made = table.meta if "package_version" in table.meta else {}
    return {"kind": "table", "rows": len(table.ids()), "columns": table.names, **counts, "provenance": made}
