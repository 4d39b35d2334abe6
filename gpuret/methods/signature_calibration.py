"""The map from the signature's statistics to its vector, learned from a collection without labels.

Quadrants of one picture show how a single texture varies. Whitening by that variation, and keeping the
principal axes, leaves the directions in which the collection's textures differ from each other.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from gpuret.kernels.quadrants import NOISE
from gpuret.methods.signature_statistics import contrasts
from gpuret.runtime.tensors import Features, join

BLANK_CONTRAST = 2.5  # gray levels: sensor noise of 3 gray levels stays below it, and nearly every texture is above
_DIM_CONTRAST = BLANK_CONTRAST / 128  # of the brightness: a dim texture has more, a bright background less
_DEEP_STEP = 0.5  # gray levels: a picture with finer steps has more than 8 bits
_STRUCTURE = 1.5  # coarse details over fine ones: sensor noise has 1, and nearly every texture has over 2
_BLANK_SHARE, _BLANK_ROWS = 0.02, 4  # blank rows together count as this share of the others, or as this many
_NOISE_LENGTH = 4.0  # nearer to the mean than this, a whitened vector's direction is noise
_MEAN_DOUBT = 1400.0  # divided by the rows: how far the mean of so few may be from that of all textures
_ORDINARY_SPREAD = 2.5  # ordinary lengths end this many steps above the median; the upper quartile is one step
_SCATTER_ROWS = 1024


def _is_blank(rows: Features) -> Tensor:
    """(N,): whether a row has hardly any contrast, and is not a texture in a dim picture of more than 8 bits."""
    fine, coarse, brightness = contrasts(rows["statistics"].double())
    is_blank = coarse < BLANK_CONTRAST
    if "finest_step" not in rows:
        return is_blank
    is_texture = coarse - NOISE > torch.maximum(_STRUCTURE * (fine - NOISE), _DIM_CONTRAST * brightness.abs())
    return is_blank & ~(is_texture & (rows["finest_step"] < _DEEP_STEP))


def _weights(is_blank: Tensor) -> Tensor:
    """(N,): 1 for each row, except that the blank background of slides and scans must not outvote the textures."""
    blank = int(is_blank.sum())
    textured = len(is_blank) - blank
    weight = min(1, max(_BLANK_ROWS, _BLANK_SHARE * textured) / blank) if blank and textured else 1
    return torch.ones_like(is_blank, dtype=torch.float64).masked_fill_(is_blank, weight)


def _within_factor(deviations: Tensor, weights: Tensor) -> Tensor:
    """The Cholesky factor (D, D) of how one texture varies, from deviations (N, views, D)."""
    size, count = deviations.shape[2], float(weights.sum()) * deviations.shape[1]
    scatter = weights.new_zeros((size, size))
    for part, weight in zip(deviations.split(_SCATTER_ROWS), weights.split(_SCATTER_ROWS)):
        weighted = part.double().mul_(weight.sqrt()[:, None, None]).flatten(0, 1)
        scatter.addmm_(weighted.T, weighted)
    within = scatter / count
    variances = within.diagonal()
    # Few pictures say little about correlations, so lean on the diagonal the more.
    shrinkage = max(0.005, size / (size + 40 * count))
    diagonal = torch.diag(shrinkage * variances + 1e-4 * variances.mean() + 1e-8)
    return torch.linalg.cholesky((1 - shrinkage) * within + diagonal)


def _principal_axes(columns: Tensor, count: int) -> Tensor:
    """(D, n) -> the `count` directions in which its columns are largest, (D, count)."""
    if 2 * columns.shape[1] < len(columns):  # the same axes, without decomposing a matrix that is mostly null
        axes = torch.linalg.svd(columns, full_matrices=False).U[:, :count]
    else:
        axes = torch.linalg.eigh(columns @ columns.T).eigenvectors[:, -count:].flip(1)
    return axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()


def learn(sample: Iterable[Features], axes: int) -> Features:
    """Batches of what `Signature` extracts -> `mean` (D,), `projection` (D, axes), `softness` and `reach`."""
    rows = join(list(sample))
    x = rows["statistics"].double()
    weights = _weights(_is_blank(rows))
    count = weights.sum()
    lower, mean = _within_factor(rows["deviations"], weights), weights @ x / count
    white = torch.linalg.solve_triangular(lower, (x - mean).T, upper=False)
    # With fewer pictures than axes, faint fixed directions take the rest, so that new queries stay apart.
    spare = torch.from_numpy(np.random.RandomState(0).standard_normal((len(mean), axes))) * 1e-5
    directions = _principal_axes(torch.cat([white * (weights / count).sqrt(), spare], 1), axes)
    softness = _NOISE_LENGTH**2 + (_MEAN_DOUBT / count) ** 2
    lengths, order = (directions.T @ white).square().sum(0).add_(softness).sqrt_().sort()
    median, quartile = lengths[torch.searchsorted(weights[order].cumsum(0), count * x.new_tensor([0.5, 0.75]))]
    reach = median * (quartile / median) ** _ORDINARY_SPREAD
    projection = torch.linalg.solve_triangular(lower.T, directions, upper=True).contiguous()
    return {"mean": mean, "projection": projection, "softness": softness, "reach": reach}


def vectors(statistics: Tensor, calibration: Features) -> Tensor:
    """(N, D) -> float32 (N, axes).

    Ordinary pictures get about unit length, which retrieves best. A picture whose whitened length is beyond
    `reach` keeps the excess, so that strangers stand out.
    """
    y = (statistics - calibration["mean"]) @ calibration["projection"]
    length = ((y * y).sum(1, keepdim=True) + calibration["softness"]).sqrt()
    vector = y / length.clamp_max(calibration["reach"])
    # Float32's step near 1, on every axis: copies then agree to the bit even where a value is all noise.
    return vector.mul_(2**24).round_().div_(2**24).float()
