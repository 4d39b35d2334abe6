"""Pictures whose detail is finer than a gray level, such as dim ones among bright ones of 16 bits."""

import math

import torch
from torch import Tensor

_ENOUGH = 8.0  # gray levels of mean absolute deviation, from which a picture is not faint
_EQUAL = 1e-4  # gray levels: the rounding errors of float32
_POWER = 0.75  # at 1, a normalised model of equal channels would lose its only trace of the contrast
_LEAST_SCALE = 1 / 256  # a step of 16 bits against one of 8
_EVERY = 8  # one row in this many is looked at, which costs little beside any method


def finest_step(pixels: Tensor) -> Tensor:
    """Pixels (B, windows, C, H, W) -> the smallest difference (B,) between unequal neighbours, in gray levels.

    It is at least 1 for a picture of 8 bits, in whatever type it was saved, and infinite for a flat one.
    """
    steps = pixels[..., ::_EVERY, :].diff().abs_()
    return torch.threshold_(steps, _EQUAL, math.inf).amin((1, 2, 3, 4))


def dither_scale(pixels: Tensor) -> Tensor | None:
    """Pixels (B, windows, C, H, W) -> factors (B, 1, 1, 1, 1) of up to 1 on the dither, or None if all are 1.

    A factor falls with the picture's contrast, so that the dither does not drown it. It stops at the picture's
    finest step, where the dither is as large as the noise of rounding.
    """
    step = finest_step(pixels)
    if pixels.is_cpu and step.min() >= 1:  # on a GPU, asking would cost more than it saves
        return None
    rows = pixels[..., ::_EVERY, :]
    contrast = (rows - rows.mean((1, 3, 4), keepdim=True)).abs_().mean((1, 2, 3, 4))
    return torch.maximum((contrast / _ENOUGH).pow_(_POWER), step).clamp_(_LEAST_SCALE, 1).view(-1, 1, 1, 1, 1)
