"""Weighted absolute differences between correlograms."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from gpuret.distances.base import Distance
from gpuret.kernels.weighted_l1 import weighted_l1
from gpuret.runtime.tensors import Features


@lru_cache(maxsize=16)
def _on(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device)


@dataclass(frozen=True)
class WeightedL1(Distance):
    """Compares `correlogram` (N, D) by sum(w |a - b|), or if `relative` by d1 = sum(w |a - b| / (1 + a + b))."""

    non_negative = True

    weights: tuple[float, ...]
    relative: bool

    def score(self, a: Features, b: Features) -> Tensor:
        weights = _on(self.weights, a["correlogram"].device)
        return weighted_l1(a["correlogram"], b["correlogram"], weights, self.relative)
