"""DINOv2's embedding beside the signature. Each finds what the other misses."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Self

import torch
from msgspec import Meta
from torch import Tensor

from gpuret.distances.base import Distance
from gpuret.distances.euclidean import Euclidean
from gpuret.methods.base import Calibrated, Framing, pick_framings
from gpuret.methods.dinov2 import DINOv2, Precision, Side
from gpuret.methods.signature import Dims, Signature
from gpuret.runtime.tensors import Features


@dataclass(frozen=True)
class Hybrid(Calibrated):
    """`vector` (N, D + dims): the vector of its `network`, then `balance` times that of its `signature`.

    It has the options of both, and is calibrated as the signature is. It needs the `networks` extra.
    """

    name = "hybrid"
    cpu_batch_pixels = DINOv2.cpu_batch_pixels
    calibration_rows = Signature.calibration_rows
    calibration_version = Signature.calibration_version
    earlier_options: ClassVar[dict[str, Any]] = Signature.earlier_options

    model: str = field(default=DINOv2.model, compare=False)
    weights: str | None = DINOv2.weights
    crop: bool = DINOv2.crop
    side: Side = DINOv2.side
    precision: Precision = DINOv2.precision
    dims: Dims = Signature.dims
    any_angle: bool = Signature.any_angle
    balance: Annotated[float, Meta(gt=0, le=100)] = 0.55
    faint: bool = field(default=Signature.faint, kw_only=True)

    @property
    def network(self) -> DINOv2:
        """The method that gives the first D values."""
        return DINOv2(self.model, self.weights, self.crop, self.side, self.precision)

    @property
    def signature(self) -> Signature:
        """The method that gives the last `dims` values."""
        return Signature(self.dims, self.any_angle, faint=self.faint)

    @property
    def min_side(self) -> int:
        return max(self.network.min_side, self.signature.min_side)

    @property
    def framings(self) -> tuple[Framing, ...]:
        return self.signature.framings + self.network.framings

    @property
    def convolves(self) -> bool:
        return self.network.convolves or self.signature.convolves

    def pinned(self) -> Self:
        network = self.network.pinned()
        return replace(self, model=network.model, weights=network.weights)

    def extract(self, pixels: Tensor) -> Features:
        """The signature's features, and the network's `embedding` (B, D)."""
        return self.extract_mixed([pixels])

    def extract_mixed(self, stacks: Sequence[Tensor]) -> Features:
        statistics, embedding = (
            method.extract_mixed([pick_framings(pixels, self.framings, method.framings) for pixels in stacks])
            for method in (self.signature, self.network)
        )
        return statistics | {"embedding": embedding["vector"]}

    def calibrate(self, sample: Iterable[Features]) -> Features:
        return self.signature.calibrate(sample)

    def project(self, statistics: Features, calibration: Features) -> Features:
        signature = self.signature.project(statistics, calibration)["vector"]
        return {"vector": torch.cat([statistics["embedding"], self.balance * signature], 1)}

    @property
    def distance(self) -> Distance:
        return Euclidean()
