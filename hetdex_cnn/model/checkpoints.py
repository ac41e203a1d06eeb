"""Making networks, and reading their weights from ``.pth`` files."""

from __future__ import annotations

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from hetdex_cnn.errors import ModelError
from hetdex_cnn.model.architectures import Shape
from hetdex_cnn.model.networks import ARCHITECTURES, Network
from hetdex_cnn.util.arrays import first_few

#: What DataParallel and torch.compile put into the names of the parameters that they wrap.
_WRAPPERS = ("module", "_orig_mod")
_FIRST_LAYER = "block1.0.weight"


def build(arch: str, shape: Shape, weights: Mapping[str, Any] | None = None, seed: int = 0) -> Network:
    """A float32 network on the CPU, in evaluation mode. The caller's random numbers are left alone."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.inference_mode(False):
        torch.default_generator.manual_seed(seed)
        network = ARCHITECTURES[arch](shape).float()
        if weights is not None:
            network.load_state_dict({name: torch.as_tensor(value) for name, value in weights.items()})
    return network.eval()


def _state_dicts(saved: Any) -> list[dict[str, Any]]:
    """The network's state dicts in a checkpoint, without what wrappers and training loops add."""
    if not isinstance(saved, Mapping):
        return []
    bare = {
        ".".join(part for part in str(name).split(".") if part not in _WRAPPERS): value
        for name, value in saved.items()
        if name != "n_averaged"  # AveragedModel's own counter
    }
    prefixes = [name.removesuffix(_FIRST_LAYER) for name in bare if name.endswith(_FIRST_LAYER)]
    own = [
        {name.removeprefix(prefix): value for name, value in bare.items() if name.startswith(prefix)}
        for prefix in prefixes
    ]
    return own + [nested for value in saved.values() for nested in _state_dicts(value)]


def read_checkpoint(path: Path, content: bytes, arch: str, shape: Shape) -> Network:
    """One fold, from the ``content`` of the file at ``path``. No code in it is run."""
    try:
        saved = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:  # torch and pickle raise many types
        raise ModelError(f"{path} is damaged, or is not a checkpoint of plain weights.") from error
    states = _state_dicts(saved)
    if len(states) != 1:
        raise ModelError(f"{path} holds {len(states)} state dicts with a layer {_FIRST_LAYER}, not one.")
    (weights,) = states
    expected = build(arch, shape).state_dict()
    if missing := [name for name in expected if name not in weights]:
        raise ModelError(f"{path} lacks the layer {first_few(missing, 3)}.")
    for name, value in weights.items():
        if name not in expected or getattr(value, "shape", None) != expected[name].shape:
            raise ModelError(f"{path}: {name} does not fit the {arch} network.")
        if not value.isfinite().all() or (name.endswith("running_var") and (value < 0).any()):
            raise ModelError(f"{path}: {name} holds values that no training gives.")
    return build(arch, shape, weights)


def write_checkpoint(path: Path, network: Network) -> None:
    """A bare state dict, as ELiXer loads it."""
    with open(path, "wb") as file:
        torch.save(network.state_dict(), file)
