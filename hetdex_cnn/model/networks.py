"""All that needs torch: the networks, their checkpoints, and deriving what runs without it."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.arrays import first_few
from hetdex_cnn.core.errors import ModelError
from hetdex_cnn.core.threads import allowed_cores
from hetdex_cnn.cutouts.batch import HEIGHT, TOP_FIBERS
from hetdex_cnn.model.inference import Derived, FastFolds, FoldWeights
from hetdex_cnn.model.inputs import CROP, SPECTRUM_MEASURES, Inputs, Shape

#: Four numbers for each fibre, and the noise level.
_FIBER_EXTRAS = 4 * TOP_FIBERS + 1


def _block(planes: int, kernel: int, shape: Shape) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(planes, shape.channels, kernel, padding=kernel // 2, bias=False),
        nn.BatchNorm2d(shape.channels),
        nn.LeakyReLU(shape.slope),
        nn.Dropout2d(shape.dropout),
    )


class Network(nn.Module):
    """The network of Mukae et al. 2026, with the parameter names of the collaboration's checkpoints."""

    arch: ClassVar[str] = "paper"
    pools, extras = 1, 0
    #: (pools, 9, 40): the weights with which positions are averaged.
    pooling: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.block1 = _block(1, shape.kernel1, shape)
        self.block2 = _block(shape.channels, shape.kernel2, shape)
        self.classifier = nn.Sequential(
            nn.Linear(self.pools * shape.channels + self.extras, shape.hidden),
            nn.LeakyReLU(shape.slope),
            nn.Linear(shape.hidden, 1),
        )
        self._make_pooling()

    def _make_pooling(self) -> None:
        self.register_buffer("pooling", torch.full((1, HEIGHT, CROP), 1 / (HEIGHT * CROP)), persistent=False)

    def head(self, features: Tensor, extras: Tensor) -> Tensor:
        """Logits (n,) from the second block's activations."""
        pooled = torch.einsum("nchw,phw->npc", features, self.pooling).flatten(1)
        return self.classifier(torch.cat([pooled, extras], dim=1))[:, 0]

    def forward(self, pixels: Tensor, extras: Tensor) -> Tensor:
        return self.head(self.block2(self.block1(pixels)), extras)


class FiberNetwork(Network):
    """The same two blocks, given back what the paper's network throws away.

    It pools with learnt weights, so it knows where the line is. Its classifier is told the noise level,
    how each of the four brightest fibres departs from its weight's share of the sum, and the line,
    baseline and local noise of the cutout's spectrum.
    """

    arch = "fibers"
    pools, extras = 4, _FIBER_EXTRAS + SPECTRUM_MEASURES

    def _make_pooling(self) -> None:
        """Start from Gaussians about the line, from its core to the whole crop."""
        rows, columns = torch.arange(HEIGHT)[:, None] - 3.0, torch.arange(CROP) - CROP / 2
        widths = torch.tensor([1.0, 2.5, 6.0, 40.0])[:, None, None]
        weights = torch.exp(-0.5 * ((rows**2 + columns**2) / widths**2).clamp(max=30))
        self.register_buffer("_start", weights / weights.sum(dim=(1, 2), keepdim=True), persistent=False)
        self.log_gain = nn.Parameter(torch.zeros(self.pools, HEIGHT, CROP))

    @property
    def pooling(self) -> Tensor:  # type: ignore[override]
        """The learnt weight of each pixel of the crop in each of the pools, (pools, rows, columns)."""
        return self.get_buffer("_start") * self.log_gain.exp()


class FirstFiberNetwork(FiberNetwork):
    """The fibre network of model folders in format version 1, which is not told of the spectrum."""

    arch = "fibers-v1"
    extras = _FIBER_EXTRAS


ARCHITECTURES = {network.arch: network for network in (Network, FiberNetwork, FirstFiberNetwork)}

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


def torch_device(name: str) -> torch.device:
    """The named device, once it is known to work in float64, which Apple's ``mps`` does not."""
    try:
        device = torch.device(name)
        torch.zeros(1, dtype=torch.float64, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        cause = str(error).splitlines()[0][:200]
        raise ModelError(f'`device="{name}"` cannot be used here, but the CPU can: {cause}') from error
    return device


def pooling_matrix(network: Network) -> Tensor:
    """(pools, positions), in the fast layout's order of positions."""
    return network.pooling.transpose(1, 2).flatten(1)


def _array(tensor: Tensor) -> Array:
    return tensor.detach().cpu().numpy().astype(np.float32)


def _folded(block: Any) -> tuple[Array, Array]:
    """The weight and bias of a block's convolution, with its batch normalisation folded in."""
    conv, norm = block[:2]
    statistics = norm.running_mean, norm.running_var, norm.eps
    weight, bias = fuse_conv_bn_weights(conv.weight, None, *statistics, norm.weight, norm.bias)
    return _array(weight), _array(bias)


def fold_weights(network: Network) -> FoldWeights:
    """One network's weights as plain arrays, with batch normalisation folded in."""
    weight, bias = _folded(network.block1)
    return FoldWeights(
        np.column_stack([weight.reshape(len(weight), -1), bias]),
        *_folded(network.block2),
        _array(pooling_matrix(network)),
        *(_array(values) for values in network.classifier.parameters()),
    )


def derive(networks: Sequence[Network]) -> Derived:
    """All that scoring on the CPU needs of some folds."""
    digest = hashlib.sha256(repr(float(networks[0].shape.slope)).encode())
    for network in networks:
        for name, tensor in sorted(network.state_dict().items()):
            digest.update(name.encode() + tensor.cpu().numpy().tobytes())
    folds = [fold_weights(network) for network in networks]
    return Derived(digest.hexdigest(), networks[0].arch, networks[0].shape, folds)


class PlainFolds:
    """Logits (folds, n) from the modules themselves, in float64: a GPU's float32 convolutions may round
    to ten bits, and the switch for that belongs to the caller.
    """

    rows_at_once = 4096

    def __init__(self, networks: Sequence[Network], device: torch.device) -> None:
        self._device = device
        self._networks = [copy.deepcopy(network).to(device, torch.float64).eval() for network in networks]

    def __call__(self, inputs: Inputs) -> Array:
        with torch.inference_mode():
            tensors = [torch.tensor(values, device=self._device).double() for values in inputs]
            return _array(torch.stack([network(*tensors) for network in self._networks]))


def runnable(networks: Sequence[Network], device: torch.device) -> FastFolds | PlainFolds:
    """The quickest way to the logits of some folds on that device."""
    if device.type == "cpu":
        return FastFolds([fold_weights(network) for network in networks], networks[0].shape)
    return PlainFolds(networks, device)


@contextlib.contextmanager
def torch_threads(jobs: int | None) -> Iterator[None]:
    """torch on the allowed cores, and afterwards on the threads that it had."""
    before = torch.get_num_threads()
    torch.set_num_threads(allowed_cores(jobs))
    try:
        yield
    finally:
        torch.set_num_threads(before)
