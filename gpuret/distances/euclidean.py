"""The Euclidean distance between vectors."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from gpuret.distances.base import VectorDistance
from gpuret.kernels.vectors import UNDERFLOW, centre_of, squared_distances
from gpuret.runtime.memory import working_elements
from gpuret.runtime.tensors import Features, as_slice, spans


@dataclass(frozen=True)
class Euclidean(VectorDistance):
    """Compares `vector` (N, D) in float32, of any length and scale. The rows are read where they lie."""

    non_negative = True
    resolution = 0.05  # of a row's distance from the centre of its block

    dims: int | None = field(default=None, repr=False, compare=False)
    """D, if the method knows it. Nothing depends on it."""

    def vectors(self, a: Features, b: Features) -> tuple[Tensor, Tensor]:
        return a["vector"], b["vector"]

    def score(self, a: Features, b: Features) -> Tensor:
        return squared_distances(*self.vectors(a, b), lower_bounds=False).clamp_min_(0).sqrt_()

    def resolution_of(self, a: Features) -> Tensor:
        lengths = torch.linalg.vector_norm(a["vector"] - centre_of(a["vector"]), dim=1, keepdim=True)
        return lengths.mul_(self.resolution).add_(1000 * UNDERFLOW**0.5)

    def score_pairs(self, a: Features, b: Features, rows: Tensor, columns: Tensor) -> Tensor:
        """The listed pairs, (P,), from their differences in float64."""
        x, y = self.vectors(a, b)
        out = x.new_empty(len(rows), dtype=torch.float64)
        for span in map(as_slice, spans(len(rows), working_elements(x.device) // (2 * x.shape[1]))):
            difference = x.index_select(0, rows[span]).double().sub_(y.index_select(0, columns[span]))
            torch.linalg.vector_norm(difference, dim=1, out=out[span])
        return out
