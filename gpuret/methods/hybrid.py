"""DINOv2's embedding beside the signature. Each finds what the other misses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor

from gpuret.methods.base import Framing, pick_framings
from gpuret.methods.dinov2 import DINOv2
from gpuret.methods.signature import Signature
from gpuret.runtime.tensors import Features, join


@dataclass(frozen=True)
class Hybrid(Signature, DINOv2):
    """`vector` (N, D + dims): the vector of `dinov2`, then `balance` times that of `signature`.

    It has the options of both, and is calibrated as the signature is. It needs the `networks` extra.
    """

    name = "hybrid"

    balance: Annotated[float, Meta(gt=0, le=100)] = 0.55

    @property
    def framings(self) -> tuple[Framing, ...]:
        return ("windows", *super().framings)

    @property
    def convolves(self) -> bool:
        return super(Signature, self).convolves  # the network's

    def extract(self, pixels: Tensor) -> Features:
        """The signature's `statistics` and `deviations`, and the network's `embedding` (B, D)."""
        return self.extract_mixed([pixels])

    def extract_mixed(self, stacks: Sequence[Tensor]) -> Features:
        windows, overviews = (
            [pick_framings(x, self.framings, (framing,)) for x in stacks] for framing in self.framings
        )
        statistics = join([Signature.extract(self, pixels) for pixels in windows])
        return statistics | {"embedding": DINOv2.extract_mixed(self, overviews)["vector"]}

    def project(self, statistics: Features, calibration: Features) -> Features:
        signature = super().project(statistics, calibration)["vector"]
        return {"vector": torch.cat([statistics["embedding"], self.balance * signature], 1)}
