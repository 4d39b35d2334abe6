"""A short vector of wavelet and colour statistics, calibrated on the collection without labels."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

import torch
from msgspec import Meta
from torch import Tensor
from torch.nn.functional import grid_sample

from gpuret.distances.base import Distance
from gpuret.distances.euclidean import Euclidean
from gpuret.methods import signature_calibration
from gpuret.methods.base import Calibrated
from gpuret.methods.faint import finest_step
from gpuret.methods.signature_statistics import statistics
from gpuret.runtime.tensors import Features

ANGLES = 6  # over half a turn, which is all that the statistics can tell apart

Dims = Annotated[int, Meta(ge=2, le=128)]


def _contrasts(four: Tensor) -> Tensor:
    """(B, 4, D) -> (B, 3, D): the same scatter about their own mean, in one row fewer."""
    a, b, c, d = four.unbind(1)
    return torch.stack([a + b - c - d, a - b + c - d, a - b - c + d], 1) / 2


def rotated(pixels: Tensor, angle: float) -> Tensor:
    """(..., C, H, W) turned about its centre, with the corners filled by reflection."""
    height, width = pixels.shape[-2:]
    y, x = (torch.arange(n, dtype=pixels.dtype, device=pixels.device) * 2 + 1 - n for n in (height, width))
    cos, sin = math.cos(angle), math.sin(angle)
    grid = torch.stack([(x * cos - y[:, None] * sin) / width, (x * sin + y[:, None] * cos) / height], -1)
    flat = pixels.flatten(0, -4)
    return grid_sample(flat, grid.expand(len(flat), -1, -1, -1), "bicubic", "reflection", False).view(pixels.shape)


@dataclass(frozen=True)
class Signature(Calibrated):
    """A calibrated vector of wavelet and colour statistics: `vector` (N, dims), compared by Euclidean distance."""

    name = "signature"
    calibration_rows = 8192
    earlier_options: ClassVar[dict[str, Any]] = {"faint": False}

    dims: Dims = 64
    any_angle: bool = False
    """Average the statistics over rotations, for collections whose pictures have no upright."""
    faint: bool = field(default=True, kw_only=True)
    """Tell dim textures whose detail is finer than a gray level from blank pictures, when calibrating."""

    @property
    def min_side(self) -> int:
        return 32

    @property
    def convolves(self) -> bool:
        return False

    def extract(self, pixels: Tensor) -> Features:
        """`statistics` (B, D), float16 `deviations` between quadrants, and with `faint` the `finest_step` (B,).

        The deviations are (B, 3, D), or (B, 9, D) with `any_angle`.
        """
        upright = statistics(pixels)
        whole, deviations = upright[:, 0], _contrasts(upright[:, 1:])
        if self.any_angle:
            turns = [statistics(rotated(pixels, i * math.pi / ANGLES))[:, 0] for i in range(1, ANGLES)]
            views = torch.stack([whole, *turns], 1)
            whole = views.mean(1)
            # Turned and unturned views differ by resampling too, which the calibration learns to ignore.
            deviations = torch.cat([deviations, views - whole[:, None]], 1)
        features = {"statistics": whole.contiguous(), "deviations": deviations.clamp(-6e4, 6e4).half()}
        return features | {"finest_step": finest_step(pixels).clamp_max_(1)} if self.faint else features

    def calibrate(self, sample: Iterable[Features]) -> Features:
        return signature_calibration.learn(sample, self.dims)

    def project(self, statistics: Features, calibration: Features) -> Features:
        return {"vector": signature_calibration.vectors(statistics["statistics"], calibration)}

    @property
    def distance(self) -> Distance:
        return Euclidean()
