"""The maps (B, windows, d, h, w) of colours and of wavelet levels whose statistics `signature` takes."""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate

from gpuret.kernels import twinned

COLOUR_OFFSET, COLOUR_GAIN = 8.0, 3.0


def square_means(maps: Tensor, side: int) -> Tensor:
    """Means over squares whose `side` is 2, 4, 8 and so on: (B, windows, d, h // side, w // side)."""
    if not maps.is_cpu:
        return avg_pool2d(maps.flatten(0, 1), side).unflatten(0, maps.shape[:2])
    for _ in range(side.bit_length() - 1):  # on a CPU, two vectorised sums beat the general pooling kernel
        h, w = maps.shape[-2] // 2 * 2, maps.shape[-1] // 2 * 2
        rows = maps[..., 0:h:2, :] + maps[..., 1:h:2, :]
        maps = rows[..., 0:w:2] + rows[..., 1:w:2]
    return maps.div_(side * side)


@twinned
def log_colours(pixels: Tensor) -> Tensor:
    """COLOUR_GAIN * log(pixel + COLOUR_OFFSET), in the shape of the pixels.

    Below 0, where values beyond the range may fall, the logarithm is continued as a straight line.
    """
    logs = pixels.clamp_min(0).add_(COLOUR_OFFSET).log_()
    return logs.add_(pixels.clamp_max(0), alpha=1 / COLOUR_OFFSET).mul_(COLOUR_GAIN)


def joint_size(fine: Tensor, middle: Tensor, coarse: Tensor, colours: Tensor) -> tuple[int, int]:
    """The height and width of what `joint_maps` returns: the part of the grid that all four inputs cover."""
    h, w = (min(fine.shape[i] // 2, middle.shape[i], coarse.shape[i] * 2, colours.shape[i] // 4) for i in (-2, -1))
    return h, w


@twinned
def joint_maps(fine: Tensor, middle: Tensor, coarse: Tensor, colours: Tensor) -> Tensor:
    """Three wavelet levels and the colours on the middle level's grid: (B, windows, 18 + C, h, w).

    The levels are (B, windows, C, 6, ...) at 1/2, 1/4 and 1/8 of the resolution of the colours (B, windows, C, H, W).
    Each is averaged over C. Finer maps are averaged over squares, and the coarse one is interpolated bilinearly.
    """
    h, w = joint_size(fine, middle, coarse, colours)
    doubled = interpolate(coarse.mean(2).flatten(0, 1), scale_factor=2, mode="bilinear").unflatten(0, coarse.shape[:2])
    grids = [square_means(fine.mean(2), 2), middle.mean(2), doubled, square_means(colours, 4)]
    return torch.cat([grid[..., :h, :w] for grid in grids], 2)
