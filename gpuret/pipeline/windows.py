"""A picture that is too large to describe whole -> a few windows that stand for it."""

from dataclasses import replace

import numpy as np

from gpuret.decode.missing import with_gaps
from gpuret.decode.pixels import Encoding
from gpuret.decode.raster import Array, Raster, array_module, to_numpy
from gpuret.decode.rules import WINDOW
from gpuret.decode.shrinking import shrink


def as_windows(raster: Raster, encoding: Encoding, max_area: int, framings: tuple[str, ...]) -> tuple[Array, Encoding]:
    """A picture as (B, windows, h, w, C), with their encoding: itself or, if it is over `max_area`, its `framings`."""
    height, width = raster.pixels.shape[-3:-1]
    if height * width <= max_area:
        return raster.region(slice(None), slice(None))[:, None], encoding
    size = min(height, WINDOW), min(width, WINDOW)
    if framings == ("windows",):
        return _spread(raster, *size, max_area), encoding
    is_plain = encoding == Encoding() and not raster.may_have_gaps
    parts = []
    for framing in framings:
        if framing != "windows":
            parts.append(_overview(raster, encoding, size, framing == "centre", is_plain))
        elif is_plain:
            parts.append(to_numpy(_spread(raster, *size, max_area)))
        else:  # an overview is in gray levels, so these must be too
            planes = np.moveaxis(to_numpy(_spread(raster, *size, max_area)), -1, -3)
            parts.append(np.moveaxis(with_gaps(planes, encoding, raster.no_data), -3, -1))
    return np.concatenate(parts, 1), Encoding()


def _spread(raster: Raster, h: int, w: int, max_area: int) -> Array:
    """One window of h x w in each cell of a grid, (B, windows, h, w, C)."""
    height, width = raster.pixels.shape[-3:-1]
    count = max_area // (h * w)
    down = min(max(1, round((count * height * w / (width * h)) ** 0.5)), height // h, count)
    across = min(count // down, width // w)
    tops = [(2 * i + 1) * height // (2 * down) - h // 2 for i in range(down)]
    lefts = [(2 * i + 1) * width // (2 * across) - w // 2 for i in range(across)]
    windows = [raster.region(slice(y, y + h), slice(x, x + w)) for y in tops for x in lefts]
    return array_module(windows[0]).stack(windows, 1)


def _overview(raster: Raster, encoding: Encoding, size: tuple[int, int], centre: bool, is_plain: bool) -> np.ndarray:
    """The picture, or its `centre`, shrunk to one window (B, 1, h, w, C) of gray levels: 8-bit ones if `is_plain`."""
    height, width = raster.pixels.shape[-3:-1]
    scale = min(height / size[0], width / size[1])
    rows, columns = (
        _middle(whole, side, scale) if centre else range(whole) for whole, side in zip((height, width), size)
    )
    part = replace(raster, pixels=_Part(raster, rows, columns))
    if is_plain and isinstance(raster.pixels, np.ndarray) and raster.pixels.dtype == np.uint8:
        return np.stack([_shrunk_bytes(one, size) for one in part.region(slice(None), slice(None))])[:, None]
    small = to_numpy(shrink(part, encoding, *size).pixels)[:, None]
    return small.round().astype(np.uint8) if is_plain else small


def _middle(length: int, side: int, scale: float) -> range:
    """The central `side * scale` of an axis.

    It is placed as image processors place their crop, on whole pixels of the picture shrunk to half a window.
    """
    shrunk, kept = max(1, int(length / scale / 2 + 1e-9)), max(1, side // 2)
    start = (shrunk - kept) // 2
    return range(round(start * length / shrunk), round((start + kept) * length / shrunk))


def _shrunk_bytes(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """(H, W, 1 or 3) in 8 bits, which Pillow shrinks several times as quickly as it does floats."""
    from PIL import Image

    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    return np.atleast_3d(np.asarray(image.resize(size[::-1], Image.Resampling.BICUBIC, reducing_gap=2)))


class _Part:
    """Some rows and columns of a raster as a raster's pixels, read only a region at a time."""

    def __init__(self, raster: Raster, rows: range, columns: range) -> None:
        self._pixels, self._rows, self._columns = raster.pixels, rows, columns
        *batch, _, _, bands = raster.pixels.shape
        self.shape, self.dtype = (*batch, len(rows), len(columns), bands), raster.pixels.dtype

    def __getitem__(self, region: tuple[slice, ...]) -> Array:
        rows, columns = self._rows[region[-2]], self._columns[region[-1]]
        return self._pixels[*region[:-2], rows.start : rows.stop, columns.start : columns.stop]
