"""Model folders, and folders of the collaboration's bare checkpoints."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import match, take
from hetdex_cnn.core.errors import ModelError
from hetdex_cnn.core.provenance import require_known_format
from hetdex_cnn.cutouts.batch import Cutouts, centre
from hetdex_cnn.model.ensemble import Model, StoredNetworks
from hetdex_cnn.model.inference import add_to_cache, cached_path, key_of, read_derived, write_derived
from hetdex_cnn.model.inputs import Shape, stored_architecture

if TYPE_CHECKING:
    from hetdex_cnn.model.networks import Network

CARD = "model.json"
DERIVED = "derived.npz"
SPLIT = "split.npz"
SEEDS = "seeds"
SCATTER = "seed_scatter.fits"
RELIABILITY = "reliability.png"
_EACH_SEED = f"{SEEDS}/seed{'[0-9]' * 4}"
#: Everything that we put in a model folder.
CONTENTS = (
    CARD,
    DERIVED,
    "calibration.npz",
    SPLIT,
    SCATTER,
    RELIABILITY,
    "fold[0-9].pth",
    f"{_EACH_SEED}/{DERIVED}",
    f"{_EACH_SEED}/fold[0-9].pth",
)
COLLABORATION_FILES = [f"best_model_14.0.1_d0.2_fold{k}.pth" for k in (1, 2, 3)]
NOT_IN_SPLIT = -2
#: Ours are 60 kB.
LARGEST_CHECKPOINT = 64 << 20


def _read_folds(paths: list[Path], arch: str, shape: Shape) -> StoredNetworks:
    """The folds in some checkpoints. torch is imported only if nothing has been derived from them yet."""
    for path in paths:
        if not path.is_file() or path.stat().st_size > LARGEST_CHECKPOINT:
            raise ModelError(f"{path} is missing, or is over the limit of {LARGEST_CHECKPOINT >> 20} MB.")
    checkpoints = [(path, path.read_bytes()) for path in paths]
    key = key_of([content for _, content in checkpoints], arch)
    derived = read_derived(paths[0].with_name(DERIVED), key, shape)
    derived = derived or read_derived(cached_path(key), key, shape)
    if derived is None:
        from hetdex_cnn.model.networks import derive, read_checkpoint

        derived = derive([read_checkpoint(*file, arch, shape) for file in checkpoints])
        add_to_cache(derived, key)
    return StoredNetworks(derived, checkpoints)


def _described_folds(folder: Path, card: dict) -> Sequence[Network]:
    """The folds that a card lists. A calibration of finished scores has none."""
    if not card["files"]:
        return []
    return _read_folds(
        [folder / name for name in card["files"]], stored_architecture(card), Shape(**card["network"])
    )


def _read_bare_checkpoints(folder: Path, name: str) -> Model:
    paths = [folder / file for file in COLLABORATION_FILES]
    if not all(path.is_file() for path in paths):
        paths = sorted(folder.glob("[!.]*.pth"))
    if len(paths) != len(COLLABORATION_FILES):
        raise ModelError(f"{folder} has no {CARD}, and {len(paths)} .pth files where three are needed.")
    return Model(name, _read_folds(paths, "paper", Shape()), folder=folder, _as_stored=True)


def read_model(folder: Path, name: str) -> Model:
    """The model in one of our folders, or in a folder of three checkpoints of the paper's network."""
    if not (folder / CARD).is_file():
        return _read_bare_checkpoints(folder, name)
    try:
        card = json.loads((folder / CARD).read_bytes())
        require_known_format(card, folder, "model")
        model = Model(name, _described_folds(folder, card), card, folder, _as_stored=True)
        if model.sha256 != card["model_sha256"]:
            raise ModelError(f"The weights in {folder} are not those that its {CARD} describes.")
    except (OSError, json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{folder / CARD} is not a model's description: {error!r}") from error
    return model


def other_seeds(model: Model) -> list[Model]:
    """The ensembles that training with several seeds made besides the model itself."""
    firsts = sorted(model.folder.glob(f"{_EACH_SEED}/fold1.pth")) if model.folder and model.card else []
    return [
        Model(model.name, _described_folds(one.parent, model.card), device=model.device, _as_stored=True)
        for one in firsts
    ]


def write_folds(folder: Path, networks: Sequence[Network]) -> dict[str, str]:
    """Write each fold's checkpoint, and what is derived from them. Returns each checkpoint's SHA-256."""
    from hetdex_cnn.model.networks import derive, write_checkpoint

    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"fold{k + 1}.pth" for k in range(len(networks))]
    for path, network in zip(paths, networks, strict=True):
        write_checkpoint(path, network)
    contents = {path.name: path.read_bytes() for path in paths}
    write_derived(folder / DERIVED, derive(networks), key_of(contents.values(), networks[0].arch))
    return {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}


def write_model(folder: Path, model: Model) -> None:
    """Write a model's card and, unless it is a calibration alone, its weights."""
    card = {**model.card, "model_sha256": model.sha256, "files": {}}
    if model.networks:
        card["arch"] = model.derived.arch
        card["network"] = dataclasses.asdict(model.derived.shape)
        card["files"] = write_folds(folder, model.modules())
    lines = [f" {json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in card.items()]
    (folder / CARD).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _signature(cutouts: Cutouts) -> Array:
    """Tells apart simulated detections that share an id, as those of two seeds do."""
    return np.abs(centre(cutouts.images, 3, 3)).sum(axis=(1, 2))


def _read_split(model: Model) -> dict[str, Array] | None:
    if model.folder is None or not (model.folder / SPLIT).is_file():
        return None
    with np.load(model.folder / SPLIT) as split:
        return dict(split)


def write_split(folder: Path, cutouts: Cutouts, fold: Array, start: Model | None) -> None:
    """``fold`` is, for each row, the fold (from 1) that it validated, or 0 for the test set.

    Rows that the ``start`` weights were trained on follow, with fold -1.
    """
    split = {"detectid": cutouts.detectid, "fold": fold.astype(np.int8), "signature": _signature(cutouts)}
    if start and (earlier := _read_split(start)):
        used = earlier["fold"] != 0
        earlier["fold"][:] = -1
        split = {name: np.r_[values, earlier[name][used]] for name, values in split.items()}
    np.savez_compressed(folder / SPLIT, **split)  # type: ignore[arg-type]


def folds_of(model: Model, cutouts: Cutouts) -> Array | None:
    """Each cutout's ``fold``, as `write_split` has it, or `NOT_IN_SPLIT`; None if the split is not known."""
    split = _read_split(model)
    if split is None:
        return None
    at = match(split["detectid"], cutouts.detectid)
    is_here = at >= 0
    if model.card.get("simulated") or cutouts.simulated:
        is_here &= np.isclose(split["signature"], take(_signature(cutouts), at), rtol=1e-5)
    return take(split["fold"][is_here], match(cutouts.detectid, split["detectid"][is_here]), NOT_IN_SPLIT)


def trained_on(model: Model, cutouts: Cutouts) -> Array | None:
    """Which of the cutouts were used to train or to stop the model; None if that is not known."""
    fold = folds_of(model, cutouts)
    return None if fold is None else (fold != 0) & (fold != NOT_IN_SPLIT)
