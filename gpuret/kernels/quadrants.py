"""Statistics of each quadrant of a picture, pooled over its windows.

Maps are (B, windows, d, h, w). The quadrants come row by row; an odd last row or column belongs to none.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpuret.kernels import twinned

NOISE = 0.25  # gray levels added before a logarithm or a division: about the noise of 8-bit rounding


def _halved(maps: Tensor) -> Tensor:
    """A view (B, windows, d, 2, h // 2, 2, w // 2)."""
    h, w = maps.shape[-2] // 2, maps.shape[-1] // 2
    return maps[..., : 2 * h, : 2 * w].unflatten(4, (2, w)).unflatten(3, (2, h))


def quadrant_samples(maps: Tensor) -> Tensor:
    """A copy of the maps as (B, 4, d, n)."""
    by_quadrant = _halved(maps).permute(0, 3, 5, 2, 1, 4, 6)
    return by_quadrant.clone(memory_format=torch.contiguous_format).flatten(4).flatten(1, 2)


@twinned
def quadrant_moments(maps: Tensor) -> tuple[Tensor, Tensor]:
    """The means (B, 4, d) and covariances (B, 4, d, d) of the maps."""
    x = quadrant_samples(maps)
    means = x.mean(-1)
    x -= means[..., None]
    return means, (x @ x.mT).div_(x.shape[-1])


@twinned
def detail_means(gray: Tensor) -> Tensor:
    """Five means (B, 4, 5) of the detail e of gray maps (B, windows, 1, h, w): each pixel less its 3 x 3 mean.

    With s = |e| + NOISE, they are those of e / s, e |e|, e^2, s and log s.
    """
    framed = pad(gray[:, :, 0], (1, 1, 1, 1), "replicate")[:, :, None]
    rows = (framed[..., :-2, :] + framed[..., 1:-1, :]).add_(framed[..., 2:, :])
    box = (rows[..., :-2] + rows[..., 1:-1]).add_(rows[..., 2:])
    detail = _halved(torch.sub(gray, box.div_(9), out=box))
    size = detail.abs()
    soft_size = size + NOISE
    column_sums = [(detail / soft_size).sum(4), (detail * size).sum(4), size.mul_(size).sum(4), soft_size.sum(4)]
    column_sums.append(soft_size.log_().sum(4))
    return torch.cat(column_sums, 2).mean((1, 5)).div_(detail.shape[4]).flatten(2).mT
