"""A model: the folds of one network, and what is known about them."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hetdex_cnn.aliases import Array
from hetdex_cnn.cutouts.batch import WIDTH, Cutouts, Request
from hetdex_cnn.errors import InputError
from hetdex_cnn.model.familiarity import unfamiliar
from hetdex_cnn.model.inference import FastFolds, PlainFolds, in_threads, runnable, torch_device
from hetdex_cnn.model.inputs import require_size
from hetdex_cnn.model.networks import Inputs, Network
from hetdex_cnn.status import HIGHEST_SCORE, Status, flag, usable


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """An ensemble of folds, as `load_model` returns it. No call changes it.

    Attributes
    ----------
    name : str
    networks : list of torch.nn.Module
    card : dict
        The folder's ``model.json``: data, recipe, split, curves, metrics and calibration. Empty for
        bare checkpoints.
    folder : Path or None
    device : str
    """

    name: str
    networks: list[Network]
    card: dict[str, Any] = field(default_factory=dict)
    folder: Path | None = None
    device: str = "cpu"

    def __repr__(self) -> str:
        return f"<Model {self.name}: {len(self.networks)} folds, SHA-256 {self.sha256[:12]}>"

    @functools.cached_property
    def sha256(self) -> str:
        """The SHA-256 of the weights themselves, however they were saved."""
        digest = hashlib.sha256(repr(float(self.networks[0].shape.slope)).encode())
        for network in self.networks:
            for name, tensor in sorted(network.state_dict().items()):
                digest.update(name.encode() + tensor.numpy().tobytes())
        return digest.hexdigest()

    @property
    def facts(self) -> dict[str, str]:
        """The model's part of an output's provenance."""
        return {"model": self.name, "model_sha256": self.sha256}

    @property
    def request(self) -> Request:
        """What the model needs in a batch."""
        return self.networks[0].request

    def on(self, device: str | None) -> Model:
        """The same model, run on a torch device such as ``"cuda"``."""
        return (
            self
            if device in (None, self.device)
            else dataclasses.replace(self, device=str(torch_device(device)))
        )

    @functools.cached_property
    def _folds(self) -> FastFolds | PlainFolds:
        return runnable(self.networks, torch.device(self.device))

    def prepare(self, cutouts: Cutouts) -> Inputs:
        require_size(*cutouts.images.shape[1:])
        if self.request.needs_fibers and (cutouts.fibers is None or cutouts.weights is None):
            raise InputError(
                f"The model {self.name} needs single fibres and their weights, and these cutouts hold only "
                "their sum. Pass the result of get_cutouts(..., fibers=True)."
            )
        return self.networks[0].prepare(cutouts)

    def scores(self, inputs: Inputs) -> Array:
        """The mean of the folds' sigmoids, in this thread."""
        with np.errstate(over="ignore"):
            return np.minimum((1 / (1 + np.exp(-self._folds(inputs)))).mean(axis=0), HIGHEST_SCORE)

    def predict(self, cutouts: Cutouts, jobs: int | None = None) -> tuple[Array, Array]:
        """``cnn_score`` and ``cnn_status`` of a batch."""
        score, status = np.full(len(cutouts), np.nan, np.float32), cutouts.status.copy()
        rows, limits = np.flatnonzero(usable(status)), self.card.get("familiar")

        def work(part: slice) -> None:
            at = rows[part]
            inputs = self.prepare(cutouts[part if len(rows) == len(cutouts) else at])
            score[at] = self.scores(inputs)
            if limits:
                flag(status, at[unfamiliar(inputs.pixels[:, 0], limits)], Status.UNFAMILIAR)

        in_threads(work, len(rows), self._folds.rows_at_once, jobs)
        if cutouts.images.shape[-1] < WIDTH:
            flag(status, rows, Status.NARROW)
        status[rows[np.isnan(score[rows])]] = Status.BLANK
        return score, status
