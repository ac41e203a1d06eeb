"""Which model: by name, by path, or by default; and fetching the collaboration's."""

from __future__ import annotations

import copy
import dataclasses
import errno
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hetdex_cnn.core import plugins
from hetdex_cnn.core.errors import HetdexCnnError, ModelError
from hetdex_cnn.core.files import user_path
from hetdex_cnn.core.outputs import new_folder
from hetdex_cnn.core.provenance import UNKNOWN
from hetdex_cnn.core.resume import file_stamp
from hetdex_cnn.model.ensemble import Model, ModelLike
from hetdex_cnn.model.folder import COLLABORATION_FILES, read_model
from hetdex_cnn.model.inference import cache_folder
from hetdex_cnn.model.inputs import Shape
from hetdex_cnn.survey.paths import package_folders

COLLABORATION, SYNTHETIC = "mukae2026", "synthetic"
_BUNDLED = Path(__file__).parent / "bundled"


def bundled_synthetic() -> Path:
    return _BUNDLED / SYNTHETIC


def bundled_synthetic_fibers() -> Path:
    return _BUNDLED / "synthetic-fibers"


def fetched_folder() -> Path:
    """Where `fetch_model` keeps the collaboration's weights."""
    return cache_folder() / COLLABORATION


def collaboration_weights() -> Path:
    """Their folder: inside an installed ELiXer, or else in the cache."""
    in_elixer = [home / "cnn" / "model" for home in package_folders("elixer")]
    for folder in [*in_elixer, fetched_folder()]:
        if any(folder.glob("*.pth")):
            return folder
    raise ModelError(
        "No model was found for real data. Run `hetdex-cnn fetch-model` for the collaboration's weights, "
        "or name a model with `model=`. The bundled `model=synthetic` knows only simulations."
    )


@functools.lru_cache(maxsize=8)
def _read(folder: Path, name: str, stamps: tuple) -> Model:
    """``stamps`` is there so that a folder which has changed is read again."""
    return read_model(folder, name)


def _from_folder(given: Any, name: str | None = None) -> Model:
    folder = user_path(given).absolute()
    if not folder.is_dir():
        cause = "is a file; name the folder that holds it" if folder.exists() else "does not exist"
        raise ModelError(
            f"The model {given} {cause}. Known names: {', '.join(plugins.registered(plugins.MODELS))}."
        )
    stamps = tuple((entry.name, file_stamp(entry)) for entry in os.scandir(folder))
    model = _read(folder, name or folder.resolve().name, stamps)
    # Each caller gets modules of its own, so that changing them cannot reach a later call.
    return dataclasses.replace(model, networks=copy.copy(model.networks))


def _from_name(name: str) -> Model:
    entry, maker = plugins.registered(plugins.MODELS)[name], plugins.load(plugins.MODELS, name)
    if any(Path(name).glob("*.pth")):
        raise ModelError(
            f"{name} is both a registered model and a folder here. Write ./{name} for the folder."
        )
    try:
        made = maker()
        return dataclasses.replace(made, name=name) if isinstance(made, Model) else _from_folder(made, name)
    except Exception as error:
        if isinstance(error, HetdexCnnError) or plugins.is_built_in(entry):
            raise
        raise ModelError(
            f"The plugin behind the model {name} ({entry.value}) is broken: {error!r}"
        ) from error


def load_model(
    name_or_path: ModelLike | None = None, *, device: str | None = None, simulated: bool = False
) -> Model:
    """Load a model.

    Parameters
    ----------
    name_or_path
        A registered name, a model's folder, a folder of the collaboration's three ``.pth`` files, or a
        `Model`. The default is ``HETDEX_CNN_MODEL``; else the weights inside an installed ELiXer; else
        those that `fetch_model` cached.
    device
        A torch device, such as ``"cuda"``. The default is the CPU.
    simulated
        Whether the data to be scored are simulated. The default is then the bundled ``synthetic``.

    Returns
    -------
    Model

    Examples
    --------
    >>> len(hetdex_cnn.load_model("synthetic").networks)
    3
    """
    if name_or_path is None:
        name_or_path = SYNTHETIC if simulated else os.environ.get("HETDEX_CNN_MODEL") or COLLABORATION
    if isinstance(name_or_path, Model):
        return name_or_path.on(device)
    if not isinstance(name_or_path, str | os.PathLike):
        raise ModelError(f"A model is a name, a folder or a Model, not {type(name_or_path).__name__}.")
    if isinstance(name_or_path, str) and name_or_path in plugins.registered(plugins.MODELS):
        return _from_name(name_or_path).on(device)
    return _from_folder(name_or_path).on(device)


def model_behind(record: Mapping[str, Any], name: ModelLike | None, simulated: bool) -> Model:
    """The model that made scores with this provenance; ``name`` is the one that the user gave, if any.

    Calibrated copies share their weights, so the default serves only if its name agrees too.
    """
    made_by, weights = record["model"], record["model_sha256"]
    if name is None and weights == UNKNOWN:
        raise ModelError(
            "These scores do not record their model, so no calibration is known for them. `hetdex-cnn "
            "calibrate` makes one of `scores=`; name its folder with `model=`."
        )
    registered = name is None and made_by in plugins.registered(plugins.MODELS)
    try:
        model = load_model(made_by if registered else name, simulated=simulated)
    except ModelError:
        if name is not None:
            raise
        model = None
    source = f"The scores come from the model {made_by} ({weights[:8]})"
    if name is not None and model is not None and weights not in (model.sha256, UNKNOWN):
        raise ModelError(
            f"{source}, and {model.name} has other weights ({model.sha256[:8]}). Give the model that made "
            f"them, or a calibration of it; or score again with this one."
        )
    if model is None or (name is None and (weights, made_by) != (model.sha256, model.name)):
        raise ModelError(f"{source}, which is not at hand. Name its folder with `model=`.")
    return model


#: A commit, not a branch, so that the weights cannot change under the same name.
URL = "https://raw.githubusercontent.com/HETDEX/elixer/29eab971379c9618be20e4f05638e0912f7039a1/elixer/cnn/model"


def fetch_model(url: str | None = None, *, overwrite: bool = False) -> Path:
    """Download the three folds of Mukae et al. 2026 into the cache, all or none.

    The cache is ``HETDEX_CNN_CACHE``, or else the user's own cache folder.

    Parameters
    ----------
    url
        A mirror of the folder that holds the three checkpoints.
    overwrite
        Download them even if they are there.

    Returns
    -------
    pathlib.Path
        Their folder.

    Examples
    --------
    >>> hetdex_cnn.fetch_model().name
    'mukae2026'
    """
    import pooch

    from hetdex_cnn.model.networks import read_checkpoint

    folder = fetched_folder()
    if not overwrite and all((folder / name).is_file() for name in COLLABORATION_FILES):
        return folder
    with new_folder(folder) as partial:
        for name in COLLABORATION_FILES:
            address = f"{(url or URL).rstrip('/')}/{name}"
            try:
                pooch.HTTPDownloader(timeout=30)(address, str(partial / name), None)
                read_checkpoint(partial / name, (partial / name).read_bytes(), "paper", Shape())
            except ModelError as error:
                raise ModelError(f"{address} did not give the collaboration's checkpoint.") from error
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise  # the write failed, and not the download
                raise ModelError(
                    f"{address} could not be downloaded ({type(error).__name__}: {error!s:.120}). Copy "
                    "the three files by hand, and name their folder with `model=`."
                ) from error
    load_model(folder)  # which caches what later runs need to start without torch
    return folder
