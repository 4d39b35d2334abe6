"""The statistics behind `signature`, each taken on a whole picture and on its four quadrants.

Maps are (B, windows, d, h, w). Statistics are (B, 5, D), with the whole picture first.
"""

import torch
from torch import Tensor

from gpuret.kernels.maps import COLOUR_GAIN, COLOUR_OFFSET, joint_maps, log_colours, square_means
from gpuret.kernels.matrices import log_triangle
from gpuret.kernels.quadrants import NOISE, detail_means, quadrant_moments, quadrant_samples
from gpuret.transforms.dtcwt import dtcwt_log_magnitudes

_LEVELS = (1, 2, 3)
_POLARITY_SCALES = 4


def _with_whole(quadrants: Tensor) -> Tensor:
    return torch.cat([quadrants.mean(1, keepdim=True), quadrants], 1)


def _gaussian(maps: Tensor, ridge: float) -> list[Tensor]:
    """The mean, and the matrix logarithm of the covariance, in which covariances compare as vectors."""
    quadrant_means, within = quadrant_moments(maps)
    means = _with_whole(quadrant_means)
    offsets = quadrant_means - means[:, :1]
    whole = torch.addcmul(within, offsets[..., None], offsets[..., None, :]).mean(1, keepdim=True)
    covariances = torch.cat([whole, within], 1)
    return [means, log_triangle(covariances.flatten(0, 1), ridge).unflatten(0, (-1, 5))]


def _gaussian_length(maps: int) -> int:
    return maps + maps * (maps + 1) // 2


def _polarity(gray: Tensor) -> Tensor:
    """Whether details are bright on dark or dark on bright, which magnitudes cannot tell, at four scales."""
    scales = [gray]
    while len(scales) < _POLARITY_SCALES:
        scales.append(square_means(scales[-1], 2))
    means = _with_whole(torch.stack([detail_means(scale) for scale in scales], 2))  # (B, 5, scales, 5)
    sign, signed_power, power, size, log_size = means.unbind(3)
    return torch.stack([sign, signed_power / (power + 0.1), size.log(), log_size], 3).flatten(2)


def _palette(pixels: Tensor) -> Tensor:
    """Square roots of a soft colour histogram: 4 x 4 x 4 bins, or 8 of gray."""
    bins = 4 if pixels.shape[2] == 3 else 8
    x = quadrant_samples(pixels).clamp_(0, 255).mul_((bins - 1) / 255)
    centres = torch.arange(bins, dtype=x.dtype, device=x.device)[:, None]
    shares = (1 - (x[..., None, :] - centres).abs_()).clamp_min_(0).unbind(2)
    if len(shares) == 1:
        return (_with_whole(shares[0].mean(-1)) + 1e-3).sqrt()
    joint = (shares[0][:, :, :, None] * shares[1][:, :, None]).flatten(2, 3) @ shares[2].mT
    return (_with_whole(joint.flatten(2)) / x.shape[-1] + 1e-3).sqrt()


def statistics(pixels: Tensor) -> Tensor:
    """Pixels (B, windows, C, H, W) -> (B, 5, D), where D is 908 for colour and 316 for gray."""
    centred = pixels - pixels.mean((1, 3, 4), keepdim=True).round()
    fine, middle, coarse = (dtcwt_log_magnitudes(centred, level, add=NOISE) for level in _LEVELS)
    colours = log_colours(pixels)
    parts = [part for level in (fine, middle, coarse) for part in _gaussian(level.flatten(2, 3), 2e-2)]
    parts += _gaussian(colours, 1e-3)
    parts += _gaussian(joint_maps(fine, middle, coarse, colours), 1e-3)
    parts += [_polarity(centred.mean(2, keepdim=True)), _palette(square_means(pixels, 4))]
    return torch.cat(parts, -1)


def contrasts(statistics: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Statistics (N, D) -> the typical magnitudes of the finest and of the coarsest details, and the brightness.

    Each is (N,) in gray levels. The magnitudes include NOISE.
    """
    channels = 3 if statistics.shape[1] > len(_LEVELS) * _gaussian_length(18) else 1  # gray has fewer in all
    subbands = 6 * channels
    level = _gaussian_length(subbands)
    fine, coarse = (statistics[:, start : start + subbands].mean(1).exp() for start in (0, 2 * level))
    log_colour = statistics[:, 3 * level : 3 * level + channels].mean(1)
    return fine, coarse, (log_colour / COLOUR_GAIN).exp() - COLOUR_OFFSET
