"""Tell HETDEX's faint Lyman-alpha emitters from noise.

Each name is imported when it is first used, so that ``import hetdex_cnn`` loads neither torch nor
matplotlib.
"""

from __future__ import annotations

import importlib
from typing import Any

from hetdex_cnn.common import VERSION
from hetdex_cnn.errors import FileInUseError, HetdexCnnError, InputError, ModelError, OutputError

__version__ = VERSION

_HOMES = {
    "status": ["Status"],
    "survey.votes": ["count_votes"],
    "cutouts.batch": ["Cutouts"],
    "cutouts.dropin": ["get_2Dimage"],
    "cutouts.gather": ["Summary", "get_cutouts", "write_cutouts"],
    "cutouts.source": ["Selection"],
    "cutouts.stored": ["StoredCutouts"],
    "model.ensemble": ["Model"],
    "model.fetch": ["fetch_model"],
    "model.locate": ["load_model"],
    "synthetic.shot": ["Conditions"],
    "synthetic.survey": ["Simulation", "simulate"],
    "analysis.gradcam": ["Explanation"],
    "dee.statistic": ["dee_mean"],
    "scoring.annotate": ["annotate"],
    "scoring.columns": ["CatalogColumn", "CutoutColumn"],
    "scoring.score": ["score", "score_cutouts", "write_scores"],
    "training.labelling": ["make_labels"],
    "training.recipe": ["Recipe"],
    "training.train": ["train"],
    "workflows.calibrate": ["calibrate"],
    "workflows.dee": ["dee_table"],
    "workflows.demo": ["demo"],
    "workflows.evaluate": ["evaluate"],
    "workflows.explain": ["explain", "plot"],
    "workflows.info": ["info"],
    "workflows.release": ["make_release"],
}
_HOME_OF = {name: module for module, names in _HOMES.items() for name in names}

__all__ = ["FileInUseError", "HetdexCnnError", "InputError", "ModelError", "OutputError", *_HOME_OF]


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'hetdex_cnn' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(f"hetdex_cnn.{_HOME_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
