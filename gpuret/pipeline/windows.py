"""A picture that is too large to describe whole -> windows that cover it or sample it, and shrunk overviews."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuret.decode.missing import with_gaps
from gpuret.decode.pixels import Encoding
from gpuret.decode.raster import Array, Raster, array_module, to_numpy
from gpuret.decode.rules import WHOLE_AREA, WINDOW
from gpuret.decode.shrinking import shrink

_SLAB_AREA = 1 << 25  # the pixels that are held at once, so that windows from all over them can share a part
_LEAST_WINDOW = 64
_MULTIPLE = 8  # of a window's sides, so that three wavelet levels leave none of its pixels over
_SCATTER = 0.7548776662, 0.5698402910  # the R2 sequence: row and column times these, modulo 1, has no pattern of lines


class Part(NamedTuple):
    """Some windows of each of B pictures, which a method describes together."""

    pixels: Array
    """(B, windows, h, w, C), in the order of the method's framings."""
    encoding: Encoding
    weight: int = 1
    """How much it counts beside the picture's other parts."""


def as_parts(
    raster: Raster, encoding: Encoding, max_area: int | None, min_side: int, framings: tuple[str, ...]
) -> Iterator[Part]:
    """A picture as it is or, if it is large, in its `framings`.

    Windows cover it, in several parts that each have the overviews too. With `max_area` they sample it, in one part.
    """
    height, width = raster.pixels.shape[-3:-1]
    if height * width <= (max_area or WHOLE_AREA):
        yield Part(raster.region(slice(None), slice(None))[:, None], encoding)
        return
    if max_area:
        size = min(height, WINDOW), min(width, WINDOW)
    else:
        tallest = min(WINDOW, max(_LEAST_WINDOW, _SLAB_AREA // width))
        size = _even_side(height, tallest, min_side), _even_side(width, WINDOW, min_side)
    is_plain = encoding == Encoding() and not raster.may_have_gaps
    overviews = {
        one: _overview(raster, encoding, size, one == "centre", is_plain) for one in framings if one != "windows"
    }
    if "windows" not in framings:
        yield Part(np.concatenate(list(overviews.values()), 1), Encoding())
        return
    for group in [_sample(raster, *size, max_area)] if max_area else _cover(raster, *size):
        windows = array_module(group[0]).stack(group, 1)
        if not overviews:
            yield Part(windows, encoding, len(group))
            continue
        windows = to_numpy(windows)
        if not is_plain:  # an overview is in gray levels, so these must be too
            windows = np.moveaxis(with_gaps(np.moveaxis(windows, -1, -3), encoding, raster.no_data), -3, -1)
        yield Part(np.concatenate([overviews.get(one, windows) for one in framings], 1), Encoding(), len(group))


def _even_side(length: int, most: int, least: int) -> int:
    """The side of the fewest windows of about `most` that cover an axis with little overlap."""
    side = max(least, -(-length // -(-length // most)))
    return min(length, -(-side // _MULTIPLE) * _MULTIPLE)


def _cover(raster: Raster, h: int, w: int) -> Iterator[list[Array]]:
    """Windows (B, h, w, C) that hold every pixel, in groups of up to WHOLE_AREA pixels. Rows are read from the top.

    Each group is scattered over a slab of the picture. Its statistics are then nearly those of the slab, and so the
    mean of the groups' features is nearly what one fit to all the windows would give.
    """
    tops, lefts = (
        [min(start, length - side) for start in range(0, length, side)]
        for length, side in zip(raster.pixels.shape[-3:-1], (h, w))
    )
    for slab in _evenly(np.array(tops), _SLAB_AREA // (h * raster.pixels.shape[-2])):
        strips = [raster.region(slice(top, top + h), slice(None)) for top in slab.tolist()]
        cells = np.array(list(np.ndindex(len(slab), len(lefts))))
        for group in _evenly(cells[np.argsort((cells * _SCATTER).sum(1) % 1)], WHOLE_AREA // (h * w)):
            yield [strips[row][:, :, lefts[column] : lefts[column] + w] for row, column in group.tolist()]
        del strips  # before the next slab is read


def _evenly(items: np.ndarray, most: int) -> list[np.ndarray]:
    """The fewest runs of nearly one length, which is at least 1 and otherwise at most `most`."""
    return np.array_split(items, -(-len(items) // max(1, most)))


def _sample(raster: Raster, h: int, w: int, max_area: int) -> list[Array]:
    """One window (B, h, w, C) in each cell of a grid, with up to `max_area` pixels in all."""
    height, width = raster.pixels.shape[-3:-1]
    count = max_area // (h * w)
    down = min(max(1, round((count * height * w / (width * h)) ** 0.5)), height // h, count)
    across = min(count // down, width // w)
    tops = [(2 * i + 1) * height // (2 * down) - h // 2 for i in range(down)]
    lefts = [(2 * i + 1) * width // (2 * across) - w // 2 for i in range(across)]
    return [raster.region(slice(y, y + h), slice(x, x + w)) for y in tops for x in lefts]


def _overview(raster: Raster, encoding: Encoding, size: tuple[int, int], centre: bool, is_plain: bool) -> np.ndarray:
    """The picture, or its `centre`, shrunk to one window (B, 1, h, w, C) of gray levels: 8-bit ones if `is_plain`."""
    height, width = raster.pixels.shape[-3:-1]
    scale = min(height / size[0], width / size[1])
    rows, columns = (
        _middle(whole, side, scale) if centre else range(whole) for whole, side in zip((height, width), size)
    )
    part = replace(raster, pixels=_Region(raster, rows, columns))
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


class _Region:
    """Some rows and columns of a raster as a raster's pixels, read only a region at a time."""

    def __init__(self, raster: Raster, rows: range, columns: range) -> None:
        self._pixels, self._rows, self._columns = raster.pixels, rows, columns
        *batch, _, _, bands = raster.pixels.shape
        self.shape, self.dtype = (*batch, len(rows), len(columns), bands), raster.pixels.dtype

    def __getitem__(self, region: tuple[slice, ...]) -> Array:
        rows, columns = self._rows[region[-2]], self._columns[region[-1]]
        return self._pixels[*region[:-2], rows.start : rows.stop, columns.start : columns.stop]
