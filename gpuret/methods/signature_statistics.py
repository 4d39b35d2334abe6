"""The statistics behind `signature`, each taken on a whole picture and on its four quadrants.

Maps are (B, windows, d, h, w). Statistics are (B, 5, D), with the whole picture first.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from gpuret.transforms.dtcwt import dtcwt_power

LEVELS = (1, 2, 3)
FLOOR = 0.25  # gray levels added before a logarithm: about the noise of 8-bit rounding


def _quadrants(maps: Tensor) -> Tensor:
    """-> (B, 4, d, n)."""
    h, w = maps.shape[-2] // 2, maps.shape[-1] // 2
    halved = maps[..., : 2 * h, : 2 * w].unflatten(4, (2, w)).unflatten(3, (2, h))
    return halved.permute(0, 3, 5, 2, 1, 4, 6).flatten(4).flatten(1, 2)


def _with_whole(parts: Tensor) -> Tensor:
    return torch.cat([parts.mean(1, keepdim=True), parts], 1)


def _means(maps: Tensor) -> Tensor:
    return _with_whole(_quadrants(maps).mean(-1))


def _gaussian(maps: Tensor, ridge: float) -> Tensor:
    """The mean, and the matrix logarithm of the covariance, in which covariances compare as vectors."""
    x = _quadrants(maps)
    centres = x.mean(-1, keepdim=True)
    x = x - centres
    within, centres = (x @ x.mT).double() / x.shape[-1], centres.double()
    offsets = centres - centres.mean(1, keepdim=True)
    covariance = torch.cat([(within + offsets @ offsets.mT).mean(1, keepdim=True), within], 1)
    values, vectors = torch.linalg.eigh(covariance + ridge * torch.eye(x.shape[2], device=x.device))
    logarithm = (vectors * values.clamp_min(ridge).log()[..., None, :]) @ vectors.mT
    i, j = torch.triu_indices(x.shape[2], x.shape[2], device=x.device)
    triangle = logarithm[..., i, j] * torch.where(i == j, 1, math.sqrt(2))
    return torch.cat([_with_whole(centres[..., 0]), triangle], -1).float()


def _pooled(maps: Tensor, factor: int) -> Tensor:
    """Means over squares, by halving: two vectorised sums beat a general pooling kernel on a CPU."""
    for _ in range(factor.bit_length() - 1):
        h, w = maps.shape[-2] // 2 * 2, maps.shape[-1] // 2 * 2
        rows = maps[..., 0:h:2, :] + maps[..., 1:h:2, :]
        maps = (rows[..., 0:w:2] + rows[..., 1:w:2]).mul_(0.25)
    return maps


def _polarity(gray: Tensor) -> list[Tensor]:
    """Whether details are bright on dark or dark on bright, which magnitudes cannot tell, at four scales."""
    out = []
    for _ in range(4):
        framed = pad(gray[:, :, 0], (1, 1, 1, 1), "replicate")[:, :, None]
        rows = framed[..., :-2, :] + framed[..., 1:-1, :] + framed[..., 2:, :]
        detail = gray - (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]) / 9
        size = detail.abs()
        maps = [detail / (size + FLOOR), detail * size, size * size, size + FLOOR, (size + FLOOR).log_()]
        sign, signed_power, power, mean, mean_log = map(_means, maps)
        out += [sign, signed_power / (power + 0.1), mean.log(), mean_log]
        gray = _pooled(gray, 2)
    return out


def _palette(pixels: Tensor) -> Tensor:
    """Square roots of a soft colour histogram: 4 x 4 x 4 bins, or 8 of gray."""
    bins = 4 if pixels.shape[2] == 3 else 8
    x = _quadrants(pixels).clamp(0, 255) * ((bins - 1) / 255)
    nodes = torch.arange(bins, device=x.device)[:, None]
    shares = (1 - (x[..., None, :] - nodes).abs_()).clamp_min_(0).unbind(2)
    if len(shares) == 1:
        return (_with_whole(shares[0].mean(-1)) + 1e-3).sqrt()
    joint = (shares[0][:, :, :, None] * shares[1][:, :, None]).flatten(2, 3) @ shares[2].mT
    return (_with_whole(joint.flatten(2)) / x.shape[-1] + 1e-3).sqrt()


def statistics(pixels: Tensor) -> Tensor:
    centred = pixels - pixels.mean((1, 3, 4), keepdim=True).round()
    logs = [dtcwt_power(centred, level).sqrt_().add_(FLOOR).log_() for level in LEVELS]
    # The logarithm is continued as a straight line below 0, where values beyond the range may fall.
    colours = (pixels.clamp_min(0) + 8).log_().add_(pixels.clamp_max(0), alpha=1 / 8).mul_(3)
    fine, middle, coarse = (level.mean(2) for level in logs)
    grids = [_pooled(fine, 2), middle, _doubled(coarse), _pooled(colours, 4)]
    h, w = (min(grid.shape[axis] for grid in grids) for axis in (-2, -1))
    return torch.cat(
        [
            *(_gaussian(level.flatten(2, 3), 2e-2) for level in logs),
            _gaussian(colours, 1e-3),
            _gaussian(torch.cat([grid[..., :h, :w] for grid in grids], 2), 1e-3),
            *_polarity(centred.mean(2, keepdim=True)),
            _palette(_pooled(pixels, 4)),
        ],
        -1,
    )


def _doubled(maps: Tensor) -> Tensor:
    return interpolate(maps.flatten(0, 1), scale_factor=2, mode="bilinear").unflatten(0, maps.shape[:2])
