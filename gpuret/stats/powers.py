"""Sums of powers of samples, on which the Weibull and generalised Gaussian likelihoods both rest."""

import math

import torch
from torch import Tensor

from gpuret.runtime.tensors import padded


class Powers:
    """Batches of log samples y, (B, p, n), whose n may differ. Results are (B, p, 1) in float64."""

    def __init__(self, *batches: Tensor) -> None:
        tops = [y.amax(-1, keepdim=True) for y in batches]
        self.top = torch.cat(tops).double()
        self.below = [y - top for y, top in zip(batches, tops)]
        """y less its maximum, so that no power overflows."""
        self._all, counts = padded(self.below, -1e4)  # the padding's powers are 0
        self._counts, self._scratch = counts[:, None, None], torch.empty_like(self._all)

    def mean(self, shape: Tensor) -> Tensor:
        """Of exp(shape * below)."""
        torch.mul(self._all, (shape / math.log(2)).to(self._all.dtype), out=self._scratch)
        return self._scratch.exp2_().sum(-1, keepdim=True) / self._counts

    def moments(self, shape: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """That mean; and the mean and variance of `below` when weighted by its terms."""
        mean = self.mean(shape)
        first, second = (self._scratch.mul_(self._all).sum(-1, keepdim=True) / (mean * self._counts) for _ in range(2))
        return mean, first, (second - first * first).clamp_min(0)
