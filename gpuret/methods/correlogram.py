"""Autocorrelograms of quantised wavelet subbands (Moghaddam and Saadatmand-Tarzjan)."""

import json
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from functools import cache
from importlib.resources import files
from itertools import pairwise
from typing import Annotated, Any, ClassVar

import torch
from msgspec import Meta
from torch import Tensor
from torch.nn.functional import pad

from gpuret.distances.base import Distance
from gpuret.distances.weighted_l1 import WeightedL1
from gpuret.kernels.correlogram import BINS, TIE, Geometry, Offset, bin_counts
from gpuret.methods.base import Method
from gpuret.runtime.errors import require
from gpuret.runtime.tensors import Features
from gpuret.transforms.dwt import dwt, wavelet_filters
from gpuret.transforms.gabor import GaborBank

Distances = tuple[Annotated[int, Meta(ge=1, le=1024)], ...]
Subband = tuple[int, Tensor, Geometry]
"""A scale, the response (B, H, W), and the directions in which it is counted."""


@cache
def _shipped(name: str) -> dict[str, Any]:
    path = files(__package__).joinpath("tuned", f"{name}.json")
    return json.loads(path.read_bytes())["options"] if path.is_file() else {}


def frequencies(counts: Tensor) -> Tensor:
    """(..., 1 + partners, BINS) -> how often a pixel's partner is in its bin too, (..., BINS, partners).

    The papers add the matches at +k and at -k and halve the sum; both are the same pairs.
    """
    return (counts[..., 1:, :].double() / counts[..., :1, :].clamp_min(1)).mT.float()


@dataclass(frozen=True)
class Correlogram(Method):
    """The chance that a pixel's partner at some distance falls in the same bin: `correlogram`, (N, D)."""

    gray = True
    convolves = False
    relative: ClassVar[bool] = True
    """Whether the distance is the weighted relative d1, rather than plain L1."""
    plain_thresholds: ClassVar[tuple[float, ...]]

    scales: Annotated[int, Meta(ge=1, le=8)] = 3
    distances: Distances = (1, 2, 3, 4)
    thresholds: tuple[Annotated[float, Meta(gt=0, lt=1e6)], ...] | None = None
    """Four rising values for each scale, or four for all. By default the tuned ones."""
    weights: tuple[Annotated[float, Meta(ge=0, lt=1e6)], ...] | None = None
    """One for each feature, or one for all. By default the tuned ones."""

    @property
    @abstractmethod
    def directions(self) -> int:
        """The number of subbands in a scale."""

    @abstractmethod
    def subbands(self, x: Tensor) -> Iterator[Subband]:
        """The subbands of gray pictures (B, H, W), in the order of the features."""

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The axes that the feature vector flattens."""
        return self.scales, self.directions, BINS, len(self.distances)

    def validate(self) -> None:
        require(1 <= len(self.distances) <= 16, "distances must list between 1 and 16 values")
        tuned, mine = _shipped(self.name), json.loads(json.dumps(asdict(self)))
        # The tuned numbers suit only the filters that they were tuned for.
        if any(mine[f.name] != tuned.get(f.name) for f in fields(self) if f.name not in ("thresholds", "weights")):
            tuned = {}
        thresholds = self.thresholds or tuple(tuned.get("thresholds", self.plain_thresholds))
        thresholds *= self.scales if len(thresholds) == BINS else 1
        require(len(thresholds) == BINS * self.scales, f"thresholds needs {BINS} or {BINS * self.scales} values")
        rising = all(a < b for i, (a, b) in enumerate(pairwise(thresholds), 1) if i % BINS)
        require(rising, "thresholds must rise within each scale")
        size = math.prod(self.shape)
        weights = self.weights or tuple(tuned.get("weights", (1.0,)))
        require(len(weights) in (1, size) and any(weights), f"weights needs 1 or {size} values, not all 0")
        object.__setattr__(self, "thresholds", thresholds)
        object.__setattr__(self, "weights", weights * (size // len(weights)))

    def extract(self, pixels: Tensor) -> Features:
        """Gray pixels (B, windows, 1, H, W) -> `correlogram` (B, D)."""
        return self._count(self.subbands(flat_centred(pixels)), pixels.shape[1])

    def _count(self, subbands: Iterable[Subband], windows: int) -> Features:
        assert self.thresholds
        counts = [
            bin_counts(response, self.thresholds[BINS * scale : BINS * (scale + 1)], geometry)
            for scale, response, geometry in subbands
        ]
        pooled = torch.stack(counts, 1).unflatten(0, (-1, windows)).sum(1)
        return {"correlogram": frequencies(pooled).flatten(1)}

    @property
    def distance(self) -> Distance:
        assert self.weights
        return WeightedL1(self.weights, self.relative)


def flat_centred(pixels: Tensor) -> Tensor:
    """(B, windows, 1, H, W) -> (B * windows, H, W), about zero, which keeps rounding noise low."""
    x = pixels.flatten(0, 2)
    return x - x.mean((1, 2), keepdim=True).round()


def _offset(length: float, angle: float) -> Offset:
    return round(length * math.sin(angle)), round(length * math.cos(angle))


@dataclass(frozen=True)
class GWC(Correlogram):
    """The Gabor wavelet correlogram: (N, 192) by default, compared by weighted d1."""

    name = "gwc"
    cpu_batch_pixels = 1 << 19
    least_contrast = 30
    plain_thresholds = (0.16, 0.71, 2.6, 9.5)

    distances: Distances = (1, 3, 5, 7)
    """Multiplied by 2^scale."""
    orientations: Annotated[int, Meta(ge=2, le=16)] = 4
    low: Annotated[float, Meta(ge=0.005)] = 0.05
    """The coarsest filter's frequency in cycles a pixel."""
    high: Annotated[float, Meta(le=0.5)] = 0.49

    def validate(self) -> None:
        GaborBank(self.scales, self.orientations, self.low, self.high)  # which checks its options
        super().validate()

    @property
    def bank(self) -> GaborBank:
        """The filters that these options describe."""
        return GaborBank(self.scales, self.orientations, self.low, self.high)

    @property
    def directions(self) -> int:
        return self.orientations

    @property
    def min_side(self) -> int:
        return max(32, (max(self.distances) + 1) << (self.scales - 1))

    def subbands(self, x: Tensor) -> Iterator[Subband]:
        for scale in range(self.scales):
            for angle, response in zip(self.bank.angles, self.bank.responses(x, scale).unbind(1)):
                along_ridge = tuple(_offset(k << scale, angle + math.pi / 2) for k in self.distances)
                yield scale, response, Geometry(_offset(1, angle), along_ridge)


@dataclass(frozen=True)
class EWC(Correlogram):
    """The enhanced wavelet correlogram of DWT details: (N, 96) by default, compared by weighted d1."""

    name = "ewc"
    least_contrast = 10
    plain_thresholds = (0.5, 2.0, 6.0, 18.0)

    wavelet: str = "db2"

    def validate(self) -> None:
        wavelet_filters(self.wavelet)
        super().validate()

    @property
    def directions(self) -> int:
        return 2

    @property
    def min_side(self) -> int:
        return max(32, max(self.distances) << self.scales)

    def subbands(self, x: Tensor) -> Iterator[Subband]:
        for scale in range(self.scales):
            # Whole-number pixels often land exactly on a round threshold; rounding must not decide those.
            magnitudes = dwt(x, self.wavelet, scale + 1).abs_().div_(2**scale).sub_(TIE)
            yield scale, magnitudes[:, 0], Geometry(None, tuple((0, k) for k in self.distances))
            yield scale, magnitudes[:, 1], Geometry(None, tuple((k, 0) for k in self.distances))

    def extract_mixed(self, stacks: Sequence[Tensor]) -> Features:
        """Count all sizes at once: a subband padded with zeros has the same counts."""
        windows, height, width = (max(pixels.shape[axis] for pixels in stacks) for axis in (1, 3, 4))
        wasteful = sum(map(len, stacks)) * height * width > 4 * sum(pixels.numel() for pixels in stacks)
        if len(stacks) == 1 or windows > 1 or wasteful:
            return super().extract_mixed(stacks)
        return self._count(map(_padded, zip(*(self.subbands(flat_centred(pixels)) for pixels in stacks))), 1)


def _padded(subbands: Sequence[Subband]) -> Subband:
    scale, _, geometry = subbands[0]
    height, width = (max(x.shape[axis] for _, x, _ in subbands) for axis in (1, 2))
    return scale, torch.cat([pad(x, (0, width - x.shape[2], 0, height - x.shape[1])) for _, x, _ in subbands]), geometry


@dataclass(frozen=True)
class WC(EWC):
    """The plain wavelet correlogram: `EWC` with untuned thresholds, compared by L1."""

    name = "wc"
    least_contrast = 5
    relative = False
