"""Small operations on the planes of pictures, each with any leading axes.

A warp is an affine map (..., 3, 3) on the host, between coordinates (x, y, 1) that run from -1 to 1 across a picture.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad

from gpuret.decode.pixels import with_channels

CORNERS = np.array([[-1, -1, 1, 1], [-1, 1, -1, 1], [1, 1, 1, 1]])

Size = tuple[int, int]
"""Height and width."""


def on_device(values: object, device: torch.device) -> Tensor:
    """Numbers from the host, as float32."""
    return torch.from_numpy(np.asarray(values, np.float32)).to(device)


@lru_cache(maxsize=256)
def centres(count: int, device: torch.device) -> Tensor:
    """The coordinates (count,) of a row's or a column's pixels."""
    return on_device((2 * np.arange(count) + 1) / count - 1, device)


def grid(warp: np.ndarray, size: Size, device: torch.device) -> Tensor:
    """(..., 2, h, w): the x and y to which a warp maps each pixel."""
    of_x, of_y, offset = on_device(np.moveaxis(warp[..., :2, :], -1, 0)[..., None, None], device)
    return of_x * centres(size[1], device) + torch.addcmul(offset, of_y, centres(size[0], device)[:, None])


def beyond_edges(warp: np.ndarray, size: Size, device: torch.device) -> Tensor:
    """(..., h, w): by how many of a grid's pixels each lies outside the picture that `warp` maps it into."""
    pixel = np.linalg.norm(warp[..., :2, :2] * 2 / size[::-1], axis=-1)
    return grid(warp, size, device).abs_().sub_(1).div_(on_device(pixel[..., None, None], device)).amax(-3)


def resampled(planes: Tensor, places: Tensor, mode: str = "bilinear") -> Tensor:
    """Planes ([B,] C, H, W) at the places of a `grid`. Beyond its edges a picture repeats its last pixels."""
    if planes.ndim == 3:
        return resampled(planes[None], places[None], mode)[0]
    return grid_sample(planes, places.permute(0, 2, 3, 1), mode, "border", align_corners=False)


def luminance(planes: Tensor) -> Tensor:
    """(..., 1 or 3, H, W) -> (..., H, W)."""
    return with_channels(planes, gray=True)[..., 0, :, :]


def chroma(planes: Tensor) -> Tensor:
    """(..., 1 or 3, H, W) -> half of red and of blue less the luminance, (..., 2, H, W)."""
    return (with_channels(planes, gray=False)[..., ::2, :, :] - with_channels(planes, gray=True)).mul_(0.5)


def from_the_edges(masks: Tensor) -> Tensor:
    """The pixels of masks (..., H, W) that an unbroken row or column of them joins to an edge."""
    gaps = (~masks).float()
    down, across = gaps.cumsum(-2), gaps.cumsum(-1)
    before = torch.minimum(down, across)
    after = torch.minimum(down[..., -1:, :] - down, across[..., -1:] - across)
    return torch.minimum(before, after).add_(gaps) == 0


def widened(values: Tensor, reach: int = 2) -> Tensor:
    """(C, H, W) -> floats, each the largest value within 1 or 2 rows and columns. On a CPU, pooling is much slower."""
    values = pad(values.float(), (reach,) * 4, "replicate")
    for shift in (1, 1) if reach == 1 else (1, 1, 2):
        values = torch.maximum(values[:, shift:], values[:, :-shift])
        values = torch.maximum(values[..., shift:], values[..., :-shift])
    return values
