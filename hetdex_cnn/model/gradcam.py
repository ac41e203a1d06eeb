"""Grad-CAM++, by equations 1 to 3 of Mukae et al.

The activations A are each block's output, after its leaky ReLU. The output Y is exp(logit), the odds,
as in the method's own paper. The network is piecewise linear in A, so with g = d(logit)/dA the n-th
derivative of Y is Y gⁿ, and equation 3 becomes 1 / (2 + g ΣA). Y cancels when the map is scaled, so a
saturated score costs no precision.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hetdex_cnn.aliases import Array, Progress, no_progress
from hetdex_cnn.cutouts.batch import HEIGHT, Cutouts
from hetdex_cnn.model.ensemble import Model
from hetdex_cnn.model.inputs import CROP, standardise
from hetdex_cnn.model.networks import Network
from hetdex_cnn.model.on_torch import torch_threads
from hetdex_cnn.status import usable
from hetdex_cnn.util.arrays import blocks

_BATCH = 64


@dataclass
class Explanation:
    """Grad-CAM++ maps of ``n`` detections.

    Attributes
    ----------
    detectid, cnn_score, cnn_status, sn : (n,)
    images : (n, 9, 40)
        The standardised crops that the network saw.
    conv1, conv2 : (n, 9, 40)
        Each fold's map, scaled to 0..1, averaged over the folds.
    empty : (n, 2) bool
        For each layer, whether there is no map. Such a map is all zeros.
    """

    detectid: Array
    cnn_score: Array
    cnn_status: Array
    sn: Array
    images: Array
    conv1: Array
    conv2: Array
    empty: Array


def _scaled_map(activation: Tensor, gradient: Tensor) -> Tensor:
    rising = gradient.clamp(min=0)
    terms = rising / (2 + rising * activation.sum(dim=(2, 3), keepdim=True))
    weights = terms.nan_to_num(0, 0, 0).sum(dim=(2, 3), keepdim=True)
    heat = (weights * activation).sum(dim=1)
    heat = heat - heat.amin(dim=(1, 2), keepdim=True)
    return (heat / heat.amax(dim=(1, 2), keepdim=True)).nan_to_num(0, 0, 0)


def _maps(network: Network, pixels: Tensor, facts: Tensor) -> Tensor:
    first = network.block1(pixels).requires_grad_()
    second = network.block2(first)
    gradients = torch.autograd.grad(network.head(second, facts).sum(), [first, second])
    return torch.stack(
        [_scaled_map(a.detach(), g) for a, g in zip((first, second), gradients, strict=True)], dim=1
    )


def grad_cam(
    model: Model, cutouts: Cutouts, jobs: int | None = None, progress: Progress = no_progress
) -> Explanation:
    score, status = model.predict(cutouts, jobs)
    rows, n = np.flatnonzero(usable(status)), len(cutouts)
    maps, images = np.zeros((n, 2, HEIGHT, CROP), np.float32), np.zeros((n, HEIGHT, CROP), np.float32)
    with torch_threads(jobs), torch.inference_mode(False), torch.enable_grad():
        kind = torch.float32 if model.device == "cpu" else torch.float64
        networks = [copy.deepcopy(net).to(model.device, kind).requires_grad_(False) for net in model.networks]
        for part in blocks(len(rows), _BATCH):
            batch = cutouts[rows[part]]
            tensors = [
                torch.tensor(values, dtype=kind, device=model.device) for values in model.prepare(batch)
            ]
            maps[rows[part]] = (
                torch.stack([_maps(net, *tensors) for net in networks]).mean(dim=0).cpu().numpy()
            )
            images[rows[part]] = standardise(batch.images)[0]
            progress(part.stop, len(rows))
    sn = np.full(n, np.nan, np.float32) if cutouts.sn is None else cutouts.sn
    empty = maps.max(axis=(2, 3)) == 0
    return Explanation(cutouts.detectid, score, status, sn, images, maps[:, 0], maps[:, 1], empty)
