"""The batch that every input becomes and every model reads."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.status import Status, flag, usable

#: The size of get_spec2D's stored cutouts, which is the window that the models read.
HEIGHT, WIDTH = 9, 100
TOP_FIBERS = 4
DETECTOR_SIZE = 1032


@dataclass(frozen=True)
class Request:
    """What a batch is to hold besides ``detectid``, ``images`` and ``status``."""

    height: int = HEIGHT
    width: int = WIDTH
    wave: bool = False
    #: Columns kept of each of the brightest fibres; 0 for no single fibres.
    fiber_width: int = 0
    #: Refuse a source that cannot give the fibres and their weights; else take what it has.
    needs_fibers: bool = False

    def __post_init__(self) -> None:
        for name, size in (("height", self.height), ("width", self.width)):
            if not isinstance(size, int | np.integer) or not 1 <= size <= DETECTOR_SIZE:
                raise InputError(
                    f"The {name} must be 1 to {DETECTOR_SIZE} pixels (the detector), not {size}."
                )


@dataclass
class Cutouts:
    """Cutouts of ``n`` detections. The line is at ``[height // 2, width // 2]`` in each.

    Attributes
    ----------
    detectid : (n,) int64
    images : (n, height, width) float32
        get_spec2D's ``im_sum``: the weighted sum of all fibres. Zero where it could not be made.
    status : (n,) int32
        The bits of ``cnn_status``.
    sn : (n,) float32 or None
    wave : (n, width) float32 or None
        ``im_wave``, in Å.
    fibers : (n, 4, height, width) float32 or None
        ``im_array``: the four fibres of highest weight, unweighted.
    weights : (n, 4) float32 or None
        Those fibres' shares of the sum.
    simulated : bool
    simulation : str or None
        The simulator's settings, as JSON, if they are known.
    """

    detectid: Array
    images: Array
    status: Array
    sn: Array | None = None
    wave: Array | None = None
    fibers: Array | None = None
    weights: Array | None = None
    simulated: bool = False
    simulation: str | None = None

    @classmethod
    def empty(cls, detectid: Array, request: Request, status: int = 0) -> Cutouts:
        n = len(detectid)
        fibers = (n, TOP_FIBERS, request.height, request.fiber_width)
        return cls(
            detectid,
            np.zeros((n, request.height, request.width), np.float32),
            np.full(n, int(status), np.int32),
            wave=np.zeros((n, request.width), np.float32) if request.wave else None,
            fibers=np.zeros(fibers, np.float32) if request.fiber_width else None,
            weights=np.zeros(fibers[:2], np.float32) if request.fiber_width else None,
        )

    @classmethod
    def of(cls, arrays: Mapping[str, Any], **others: Any) -> Cutouts:
        """The inverse of `arrays`. ``others`` are further attributes."""
        return cls(**{**arrays, **others})

    def arrays(self) -> dict[str, Array]:
        """Those of its arrays that it has, by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def __len__(self) -> int:
        return len(self.detectid)

    def __getitem__(self, rows: Any) -> Cutouts:
        """Some of the detections, by slice, mask or row numbers."""
        rows = [rows] if isinstance(rows, int | np.integer) else rows
        picked: dict[str, Any] = {name: values[rows] for name, values in self.arrays().items()}
        return dataclasses.replace(self, **picked)

    def mark_blanks(self) -> None:
        """Flag the cutouts that are all one value, as upstream's failures are, or are not finite."""
        low, high = self.images.min(axis=(1, 2)), self.images.max(axis=(1, 2))
        flag(
            self.status,
            usable(self.status) & ~((low < high) & np.isfinite(low) & np.isfinite(high)),
            Status.BLANK,
        )


def centre(pixels: Array, height: int | None, width: int) -> Array:
    """A view of at most ``height`` by ``width`` pixels that keeps the centre pixel at the centre."""

    def middle(have: int, want: int) -> slice:
        return slice(have // 2 - want // 2, have // 2 - want // 2 + want) if have > want else slice(None)

    pixels = pixels[..., middle(pixels.shape[-1], width)]
    return pixels if height is None else pixels[..., middle(pixels.shape[-2], height), :]
