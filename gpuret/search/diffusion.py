"""Re-ranking by diffusion over the neighbour graph.

A query's score spreads along edges between rows that count each other among their nearest. Only the
query's nearest REACH rows take part, so memory is linear in N and a query's cost does not grow with it.
"""

import torch
from torch import Tensor

from gpuret.runtime.memory import working_elements
from gpuret.runtime.tensors import as_slice, spans
from gpuret.search.codes import encode

DEGREE = 12
REACH = 1000
ALPHA = 0.97
ONE_WAY = 0.01  # the weight of an edge that is not mutual
STEPS = 32
SHARPNESS = 3.0  # how fast the seed falls off over a query's nearest rows


def _affinity(distances: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    return (-(distances / scale_a) * (distances / scale_b)).exp()


class Diffusion:
    """The symmetrically normalised graph S = A + A^T, with A stored as (N, DEGREE) lists.

    It is made from every row's nearest other rows: `distances` and `neighbours`, both (N, DEGREE).
    """

    def __init__(self, distances: Tensor, neighbours: Tensor) -> None:
        self.neighbours = neighbours
        # Affinities need distances from 0 up, so negative scores are counted from the least.
        self.origin = distances.min().clamp_max(0) if distances.numel() else 0.0
        distances = distances - self.origin
        self.scale = _local_scale(distances)
        weights = _affinity(distances, self.scale[:, None], self.scale[neighbours])
        for span in spans(len(neighbours), 1 << 16):
            own = torch.arange(span.start, span.stop, device=neighbours.device)[:, None, None]
            mutual = (neighbours[neighbours[as_slice(span)]] == own).any(2)
            weights[as_slice(span)] *= torch.where(mutual, 0.5, ONE_WAY)  # a mutual edge is in both lists
        degree = weights.sum(1).index_add_(0, neighbours.flatten(), weights.flatten())
        root = degree.clamp_min_(1e-12).rsqrt_()
        self.weights = weights * root[:, None] * root[neighbours]

    def rerank(self, distances: Tensor, columns: Tensor) -> Tensor:
        """Sorted neighbour lists (Q, L) -> the codes of the same columns at new distances, which are yet to be sorted.

        These run from 0, the best, to 1. Rows that nothing reaches get 1 + their old distance.
        """
        distances = distances - distances[:, :1].clamp_max(self.origin)
        out = distances + 1
        reach = min(REACH, columns.shape[1])
        for span in map(as_slice, spans(len(columns), working_elements(columns.device) // (DEGREE * max(1, reach)))):
            if reach > 1:
                score = self._spread(distances[span, :reach], columns[span, :reach]).clamp_min_(0)
                share = score / score.amax(1, keepdim=True).clamp_min(1e-30)
                # Scores fall off exponentially, so a root keeps them apart; the faintest are rounding noise.
                out[span, :reach] = torch.where(share > 1e-6, 1 - share**0.125, out[span, :reach])
        return encode(out, columns)

    def _spread(self, distances: Tensor, columns: Tensor) -> Tensor:
        """Solve (I - ALPHA S) f = seed on each query's own rows, by conjugate gradients."""
        ordered, position = columns.sort(1)
        targets = self.neighbours[columns].flatten(1)
        at = torch.searchsorted(ordered, targets).clamp_max_(columns.shape[1] - 1)
        weights = (self.weights[columns].flatten(1) * (ordered.gather(1, at) == targets) * ALPHA).view(
            *columns.shape, -1
        )
        local = position.gather(1, at)

        def system(f: Tensor) -> Tensor:
            pulled = (f.gather(1, local).view_as(weights) * weights).sum(2)
            return f - pulled.scatter_add_(1, local, (weights * f[..., None]).flatten(1))

        near = distances[:, : DEGREE + 1]
        residual = torch.zeros_like(distances)
        scale = _local_scale(near[:, 1:])[:, None]
        residual[:, : DEGREE + 1] = (
            (-SHARPNESS * (near * near - near[:, :1] ** 2) / (scale * scale)).exp().nan_to_num_(1)
        )
        f, direction, size = torch.zeros_like(residual), residual, (residual * residual).sum(1, True)
        for _ in range(STEPS):
            image = system(direction)
            step = size / (direction * image).sum(1, True).clamp_min(1e-30)
            f, residual = f.addcmul_(step, direction), residual - step * image
            size, before = (residual * residual).sum(1, True), size
            direction = residual + size / before.clamp_min(1e-30) * direction
        return f


def _local_scale(distances: Tensor) -> Tensor:
    return distances.mean(1).nan_to_num_(1).clamp_min_(1e-12)
