"""A model: the folds of one network, and what is known about them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from hetdex_cnn.core.aliases import Array, PathLike
from hetdex_cnn.core.errors import InputError, ModelError
from hetdex_cnn.core.provenance import UNKNOWN
from hetdex_cnn.core.status import HIGHEST_SCORE, Status, flag, usable
from hetdex_cnn.core.threads import in_threads
from hetdex_cnn.cutouts.batch import WIDTH, Cutouts, Request
from hetdex_cnn.model.inference import Derived, FastFolds
from hetdex_cnn.model.inputs import READINGS, Inputs, require_size, unfamiliar

if TYPE_CHECKING:
    from hetdex_cnn.model.networks import Network, PlainFolds


@dataclass(frozen=True, eq=False, repr=False)
class StoredNetworks(Sequence["Network"]):
    """The folds in some checkpoints, as a read-only sequence. Counting them does not import torch."""

    derived: Derived
    #: Each file's path and bytes, as it may be gone or replaced by the time that the modules are wanted.
    checkpoints: Sequence[tuple[Path, bytes]] = ()

    def read(self) -> list[Network]:
        """New modules, with the weights that were stored."""
        from hetdex_cnn.model.networks import read_checkpoint

        return [read_checkpoint(*file, self.derived.arch, self.derived.shape) for file in self.checkpoints]

    @functools.cached_property
    def _modules(self) -> list[Network]:
        return self.read()

    def __len__(self) -> int:
        return len(self.derived.folds)

    def __getitem__(self, which: Any) -> Any:
        return self._modules[which]


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """An ensemble of folds, as `load_model` returns it. No call changes it.

    Attributes
    ----------
    name : str
    networks : sequence of torch.nn.Module
        The folds. Using one imports torch, which scoring on the CPU does not. A calibration of finished
        scores has none. To score with changed ones, make a new `Model` of them.
    card : dict
        The folder's ``model.json``: data, recipe, split, curves, metrics and calibration. Empty for
        bare checkpoints.
    folder : Path or None
    device : str
    """

    name: str
    networks: Sequence[Network]
    card: dict[str, Any] = field(default_factory=dict)
    folder: Path | None = None
    device: str = "cpu"
    #: Set by `load_model`: the model is what its checkpoints hold, whatever is done to `networks`.
    _as_stored: bool = field(default=False, kw_only=True)

    def __repr__(self) -> str:
        return f"<Model {self.name}: {len(self.networks)} folds, SHA-256 {self.sha256[:12]}>"

    @property
    def derived(self) -> Derived:
        """The folds as plain arrays."""
        if not self.networks:
            raise ModelError(
                f"{self.name} is a calibration of finished scores. It has no weights, so it cannot score."
            )
        return self._stored.derived if self._stored else self._derived_from_modules

    @property
    def _stored(self) -> StoredNetworks | None:
        return self.networks if self._as_stored and isinstance(self.networks, StoredNetworks) else None

    def modules(self) -> Sequence[Network]:
        """The torch modules whose weights `sha256` names."""
        return self._stored.read() if self._stored else self.networks

    @functools.cached_property
    def _derived_from_modules(self) -> Derived:
        from hetdex_cnn.model.networks import derive

        return derive(self.networks)

    @property
    def sha256(self) -> str:
        """The SHA-256 of the weights themselves, however they were saved."""
        return self.derived.sha256 if self.networks else self.card.get("model_sha256", UNKNOWN)

    @property
    def facts(self) -> dict[str, Any]:
        """The model's part of an output's provenance."""
        return {"model": self.name, "model_sha256": self.sha256}

    @property
    def is_collaborations(self) -> bool:
        """Whether its weights came as bare checkpoints, as the collaboration's do, and not from `train`."""
        return self.folder is not None and "recipe" not in self.card

    @property
    def request(self) -> Request:
        """What the model needs in a batch."""
        return READINGS[self.derived.arch].request

    def on(self, device: str | None) -> Model:
        """The same model, run on a torch device such as ``"cuda"``."""
        if device is None or device == self.device:
            return self
        from hetdex_cnn.model.networks import torch_device

        return dataclasses.replace(self, device=str(torch_device(device)))

    def for_workers(self) -> Model:
        """A copy that only predicts, on the CPU. It is small, and is unpickled without torch."""
        card = {"familiar": self.card.get("familiar")}
        return Model(self.name, StoredNetworks(self.derived), card, _as_stored=True)

    @functools.cached_property
    def _on_device(self) -> PlainFolds:
        from hetdex_cnn.model.networks import PlainFolds, torch_device

        return PlainFolds(self.modules(), torch_device(self.device))

    @property
    def _folds(self) -> FastFolds | PlainFolds:
        return self.derived.runnable if self.device == "cpu" else self._on_device

    def prepare(self, cutouts: Cutouts) -> Inputs:
        """What the network reads of a batch."""
        require_size(*cutouts.images.shape[1:])
        if self.request.needs_fibers and (cutouts.fibers is None or cutouts.weights is None):
            raise InputError(
                f"The model {self.name} needs single fibres and their weights, and these cutouts hold only "
                "their sum. Pass the result of get_cutouts(..., fibers=True)."
            )
        return READINGS[self.derived.arch].prepare(cutouts)

    def scores(self, inputs: Inputs) -> Array:
        """The mean of the folds' sigmoids, computed in this thread."""
        with np.errstate(over="ignore"):
            return np.minimum((1 / (1 + np.exp(-self._folds(inputs)))).mean(axis=0), HIGHEST_SCORE)

    def predict(self, cutouts: Cutouts, jobs: int | None = None) -> tuple[Array, Array]:
        """``cnn_score`` (float32, NaN where there is none) and ``cnn_status`` (int32) of a batch."""
        score = np.full(len(cutouts), np.nan, np.float32)
        status = cutouts.status.copy()
        rows = np.flatnonzero(usable(status))
        limits = self.card.get("familiar")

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


#: A `Model`, a registered name, or a model's folder.
ModelLike: TypeAlias = Model | PathLike
