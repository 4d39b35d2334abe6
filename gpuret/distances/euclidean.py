"""The Euclidean distance between vectors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpuret.distances.base import Distance
from gpuret.runtime.memory import working_elements
from gpuret.runtime.tensors import Features, as_slice, spans

_SLACK = 4e-6  # above the float32 error of a squared distance between vectors no longer than 1


@dataclass(frozen=True)
class Euclidean(Distance):
    """Compares `vector` (N, dims)."""

    resolution = 0.05
    block_side = 2048

    dims: int

    def prepare(self, features: Features) -> Features:
        x = features["vector"]
        squared = (x * x).sum(1, keepdim=True)
        return {"padded": torch.cat([x, squared, torch.ones_like(squared)], 1)}

    def _squares(self, a: Features, b: Features, slack: float) -> Tensor:
        x, squared, one = a["padded"].split([self.dims, 1, 1], 1)
        return torch.cat([-2 * x, one, squared - slack], 1) @ b["padded"].T

    def screen(self, a: Features, b: Features) -> Tensor:
        return self._squares(a, b, _SLACK)

    def score(self, a: Features, b: Features) -> Tensor:
        return self._squares(a, b, 0).clamp_min_(0).sqrt_()

    def score_pairs(self, a: Features, b: Features, rows: Tensor, columns: Tensor) -> Tensor:
        left, right = a["padded"], b["padded"]
        out = left.new_empty(len(rows))
        for span in map(as_slice, spans(len(rows), working_elements(out.device) // self.dims)):
            difference = left.index_select(0, rows[span]).sub_(right.index_select(0, columns[span]))
            out[span] = torch.linalg.vector_norm(difference[:, : self.dims], dim=1)
        return out
