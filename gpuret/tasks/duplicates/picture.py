"""A picture at its real resolution on the device, and what it shows on another's pixels."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gpuret.decode.pixels import Encoding, to_float_pixels, with_channels
from gpuret.decode.raster import Raster
from gpuret.decode.shrinking import shrink
from gpuret.tasks.duplicates.planes import CORNERS, Size, grid, resampled

_LEAST_STEP, _MOST_STEP = 1.15, 2.5  # between these, a picture is sampled twice for each pixel of a coarser grid


class Window(NamedTuple):
    """Some rows and columns of a picture."""

    rows: slice
    columns: slice

    @property
    def size(self) -> Size:
        """Its height and width."""
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start

    def warp(self, size: Size) -> np.ndarray:
        """From the window to a picture of that size."""
        (top, bottom), (left, right) = ((part.start / side, part.stop / side) for part, side in zip(self, size))
        return np.array([[right - left, 0, left + right - 1], [0, bottom - top, top + bottom - 1], [0, 0, 1]])


class Picture:
    """Pixels (H, W, C) as an Inventory has them, seen on a `background` if they have transparency."""

    def __init__(self, pixels: Tensor, background: float) -> None:
        self.pixels, self.size = pixels, (pixels.shape[0], pixels.shape[1])
        self._encoding = Encoding(opaque=255.0 if pixels.shape[2] in (2, 4) else None, background=background)
        self.whole = Window(slice(0, self.size[0]), slice(0, self.size[1]))

    def planes(self, window: Window, size: Size) -> Tensor:
        """A window of it at a size, as float32 (1 or 3, h, w)."""
        part = self.pixels[window]
        if size == window.size:
            return to_float_pixels(part.permute(2, 0, 1), self._encoding)
        return shrink(Raster(part, white=255), self._encoding, *size).pixels[0].permute(2, 0, 1)

    def corners(self) -> Tensor:
        """Its corner pixels, as float32 (1 or 3, 2, 2)."""
        corners = self.pixels[:: max(1, self.size[0] - 1), :: max(1, self.size[1] - 1)].permute(2, 0, 1)
        return to_float_pixels(corners, self._encoding).expand(-1, 2, 2)

    def under(self, warp: np.ndarray, size: Size, gray: bool, mode: str) -> Tensor:
        """What it shows under a grid of that size, which `warp` maps into it, (1 or 3, h, w).

        `mode` interpolates where the grid is about as fine as the picture, or finer.
        """
        parts, shrunk, steps = [], [], []
        for ends, side, wanted in zip((warp[:2] @ CORNERS)[::-1], self.size, matching_size(warp, size)):
            steps.append(step := max(1.0, side / wanted))  # its pixels to one of the grid's
            start = min(max(0, math.floor((ends.min() + 1) / 2 * side - 3 * step)), side - 1)
            stop = max(min(side, math.ceil((ends.max() + 1) / 2 * side + 3 * step)), start + 1)
            parts.append(slice(start, stop))
            shrunk.append(max(1, round((stop - start) * min(1, _MOST_STEP / step))))
        window = Window(*parts)
        planes = self.planes(window, (shrunk[0], shrunk[1]))
        planes = with_channels(planes, gray=True) if gray else planes
        warp = np.linalg.inv(window.warp(self.size)) @ warp
        if max(steps) < _LEAST_STEP:
            return resampled(planes, grid(warp, size, planes.device), mode)
        # Sampling a coarser grid would turn fine print into false patterns. So one of twice the size is sampled,
        # with a pixel more all round, and is halved by the triangle filter that resizing programs use.
        rim = np.diag([1 + 1 / size[1], 1 + 1 / size[0], 1])
        planes = resampled(planes, grid(warp @ rim, (2 * size[0] + 2, 2 * size[1] + 2), planes.device))
        for _ in range(2):
            planes = (planes[:, :-3:2] + planes[:, 3::2]).add_(planes[:, 1:-2:2] + planes[:, 2:-1:2], alpha=3).mT
        return planes.contiguous().div_(64)


def matching_size(warp: np.ndarray, size: Size) -> tuple[float, float]:
    """The height and width at which a picture's pixels match those of a grid that `warp` maps into it."""
    across, down = (1 / math.hypot(x / size[1], y / size[0]) for x, y in warp[:2, :2].tolist())
    return down, across
