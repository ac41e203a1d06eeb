"""Model folders, and folders of the collaboration's bare checkpoints."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hetdex_cnn.aliases import Array
from hetdex_cnn.cutouts.batch import Cutouts, centre
from hetdex_cnn.errors import ModelError
from hetdex_cnn.model.ensemble import Model
from hetdex_cnn.model.networks import ARCHITECTURES, Network, Shape
from hetdex_cnn.provenance import require_known_format
from hetdex_cnn.util.arrays import first_few, match, take

CARD, SPLIT, SEEDS, SCATTER = "model.json", "split.npz", "seeds", "seed_scatter.fits"
RELIABILITY, _EACH_SEED = "reliability.png", f"{SEEDS}/seed{'[0-9]' * 4}"
#: Everything that we put in a model folder.
CONTENTS = (CARD, SPLIT, _EACH_SEED, SCATTER, RELIABILITY, "fold[0-9].pth")
COLLABORATION_FILES = [f"best_model_14.0.1_d0.2_fold{k}.pth" for k in (1, 2, 3)]
#: Ours are 60 kB.
LARGEST_CHECKPOINT = 64 << 20


def build(arch: str, shape: Shape, weights: Mapping[str, Any] | None = None, seed: int = 0) -> Network:
    """A network in evaluation mode. The caller's random numbers are left alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = ARCHITECTURES[arch](shape).float()
    if weights is not None:
        network.load_state_dict({name: torch.as_tensor(value) for name, value in weights.items()})
    return network.eval()


def read_checkpoint(path: Path, arch: str = "paper", shape: Shape | None = None) -> Network:
    if not path.is_file() or path.stat().st_size > LARGEST_CHECKPOINT:
        raise ModelError(f"{path} is missing, or is over the limit of {LARGEST_CHECKPOINT >> 20} MB.")
    try:
        weights = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch and pickle raise many types
        raise ModelError(f"{path} is damaged, or is not a checkpoint of plain weights.") from error
    if not isinstance(weights, Mapping):
        raise ModelError(f"{path} holds a {type(weights).__name__}, not a state dict.")
    network = build(arch, shape or Shape())
    expected = network.state_dict()
    if missing := [name for name in expected if name not in weights]:
        raise ModelError(f"{path} lacks the layer {first_few(missing, 3)}.")
    for name, value in weights.items():
        if name not in expected or getattr(value, "shape", None) != expected[name].shape:
            raise ModelError(f"{path}: {name} does not fit the {arch} network.")
        if not value.isfinite().all() or (name.endswith("running_var") and (value < 0).any()):
            raise ModelError(f"{path}: {name} holds values that no training gives.")
    network.load_state_dict(weights)
    return network


def _read_folds(folder: Path, card: Mapping[str, Any]) -> list[Network]:
    return [read_checkpoint(folder / name, card["arch"], Shape(**card["network"])) for name in card["files"]]


def read_model(folder: Path, name: str) -> Model:
    if not (folder / CARD).is_file():
        paths = [folder / file for file in COLLABORATION_FILES]
        paths = paths if all(path.is_file() for path in paths) else sorted(folder.glob("[!.]*.pth"))
        if len(paths) != len(COLLABORATION_FILES):
            raise ModelError(f"{folder} has no {CARD}, and {len(paths)} .pth files where three are needed.")
        return Model(name, [read_checkpoint(path) for path in paths], folder=folder)
    try:
        card = json.loads((folder / CARD).read_bytes())
        require_known_format(card, folder)
        model = Model(name, _read_folds(folder, card), card, folder)
        if model.sha256 != card["model_sha256"]:
            raise ModelError(f"The weights in {folder} are not those that its {CARD} describes.")
    except (OSError, json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{folder / CARD} is not a model's description: {error!r}") from error
    return model


def other_seeds(model: Model) -> list[Model]:
    """The ensembles that ``train --seeds`` made besides the model itself."""
    folders = sorted(model.folder.glob(_EACH_SEED)) if model.folder and model.card else []
    return [Model(model.name, _read_folds(folder, model.card), device=model.device) for folder in folders]


def write_folds(folder: Path, networks: list[Network]) -> dict[str, str]:
    """Bare state dicts, as ELiXer loads them. Returns each file's SHA-256."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"fold{k + 1}.pth" for k in range(len(networks))]
    for path, network in zip(paths, networks, strict=True):
        with open(path, "wb") as file:
            torch.save(network.state_dict(), file)
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


def write_model(folder: Path, model: Model) -> None:
    first = model.networks[0]
    card = {
        **model.card,
        "model_sha256": model.sha256,
        "arch": next(name for name, kind in ARCHITECTURES.items() if type(first) is kind),
        "network": dataclasses.asdict(first.shape),
        "files": write_folds(folder, model.networks),
    }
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


def trained_on(model: Model, cutouts: Cutouts) -> Array | None:
    """Which of the cutouts were used to train or to stop the model; None if that is not known."""
    split = _read_split(model)
    if split is None:
        return None
    at = match(split["detectid"], cutouts.detectid)
    used = (split["fold"] != 0) & (at >= 0)
    if model.card.get("simulated") or cutouts.simulated:
        used &= np.isclose(split["signature"], take(_signature(cutouts), at), rtol=1e-5)
    return np.isin(cutouts.detectid, split["detectid"][used])
