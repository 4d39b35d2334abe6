"""How a search for copies reads a file: to a digest of all its pixels, and small views of its first page."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash
from PIL import Image

from gpuret.decode.pixels import Encoding
from gpuret.decode.ranges import ValueRanges
from gpuret.decode.raster import STRIP_PIXELS, Raster, to_numpy
from gpuret.decode.shrinking import shrink
from gpuret.pipeline.tiling import Grid, Piece, without_gaps

BACKGROUNDS = (255.0, 0.0)
"""A picture with transparency is seen on each of these, as its flattened copies are."""
_LONGEST_SIDE = 512
_LEAST_RANGE = 64


def pixel_digest(pixels: np.ndarray, opaque: float | None = None, seed: int = 0) -> int:
    """A positive int64 for pixels (H, W, C) that follow those whose digest is `seed`.

    If `opaque` is given, the last band is opacity, and is left out if it hides nothing. So are green and blue
    where both equal red.
    """
    if opaque and pixels[..., -1].min() >= opaque:
        pixels = pixels[..., :-1]
    parts = pixels[len(pixels) // 2, :64], pixels  # a few pixels show that most pictures have colour
    if pixels.shape[2] == 3 and all((x == x[..., :1]).all() for x in parts):
        pixels = pixels[..., :1]
    pixels = np.ascontiguousarray(pixels, pixels.dtype.newbyteorder("="))
    seed = xxhash.xxh3_64_intdigest(f"{pixels.shape}{pixels.dtype.str}".encode(), seed)
    return xxhash.xxh3_64_intdigest(pixels.reshape(-1).view(np.uint8).data, seed) >> 1 or 1


def page_digest(page: Raster, seed: int) -> int:
    """`pixel_digest` of every band of a page, taken a strip at a time."""
    opaque = None
    if page.alpha and page.kind == "fixed":
        opaque = page.white or 255
    for strip in _strips(page):
        seed = pixel_digest(strip, opaque, seed)
    return seed


def views(page: Raster, ranges: ValueRanges) -> Iterator[Piece | None]:
    """A page at up to 512 pixels a side: once, or on each of the BACKGROUNDS. None if it is mostly missing."""
    raster, encoding = ranges.interpret(page)
    size = raster.pixels.shape[-3:-1]
    height, width = (min(side, _LONGEST_SIDE) for side in size)
    is_plain = encoding == Encoding() and not raster.no_data
    if is_plain and (gray := _quick_luminance(raster.pixels, height, width)) is not None:
        yield Piece(gray[None, None, ..., None], encoding, Grid(height, width))
        return
    is_clear = encoding.opaque and any(strip[..., -1].min() < encoding.opaque for strip in _strips(raster))
    for background in BACKGROUNDS if is_clear else (encoding.background,):
        small, how = raster, encoding._replace(background=background)
        if (height, width) != size:
            small, how = shrink(raster, how, height, width), Encoding()
        piece = Piece(small.region(slice(None), slice(None))[:, None], how, Grid(height, width))
        yield from without_gaps(piece, small.no_data) if raster.may_have_gaps else (piece,)


def _quick_luminance(pixels: Any, height: int, width: int) -> np.ndarray | None:
    """That of an 8-bit RGB array, at a size. None for other pixels, and for those too faint to be rounded."""
    if not (isinstance(pixels, np.ndarray) and pixels.dtype == np.uint8 and pixels.shape[2:] == (3,)):
        return None
    gray = np.asarray(
        Image.fromarray(pixels).convert("L").resize((width, height), Image.Resampling.BILINEAR, reducing_gap=2)
    )
    return gray if np.ptp(gray) >= _LEAST_RANGE else None


def _strips(page: Raster) -> Iterator[np.ndarray]:
    height, width = page.pixels.shape[-3:-1]
    step = max(1, STRIP_PIXELS // width)
    return (to_numpy(page.region(slice(top, top + step), slice(None))[0]) for top in range(0, height, step))
