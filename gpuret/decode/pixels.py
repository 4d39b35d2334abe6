"""Stored values -> the gray levels that methods see, for NumPy arrays in a worker and tensors on a device alike."""

from typing import Any, NamedTuple

import numpy as np

from gpuret.decode.raster import Array, array_module

LUMINANCE = (0.299, 0.587, 0.114)  # the weights of red, green and blue in BT.601
BACKGROUND = 127.5  # under transparent pixels: both black and white strokes stay visible on it


class Encoding(NamedTuple):
    """How stored values become gray levels. By default they are gray levels already."""

    black: float = 0.0
    white: float = 255.0
    opaque: float | None = None
    """The value of an opaque pixel in the last band, if that band is alpha."""
    background: float = BACKGROUND


def _converted(x: Array, dtype: Any) -> Array:
    if isinstance(x, np.ndarray):
        return np.ascontiguousarray(x, dtype)
    return x.to(dtype, memory_format=array_module(x).contiguous_format).contiguous()


def to_float_pixels(stored: Array, encoding: Encoding) -> Array:
    """(..., C, H, W) as stored -> float32 (..., 1 or 3, H, W), from 0 to 255 but never clipped.

    `stored` is left alone, and is itself the result if nothing needs to be done.
    """
    xp = array_module(stored)
    needs_double = stored.itemsize > 2 and stored.dtype != xp.float32
    x = _converted(stored, xp.float64 if needs_double else xp.float32)
    colour = x[..., :-1, :, :] if encoding.opaque else x
    if (encoding.black, encoding.white) != (0, 255):
        colour = colour - encoding.black
        colour /= (encoding.white - encoding.black) / 255
    if encoding.opaque:
        cover = (x[..., -1:, :, :] / encoding.opaque).clip(0, 1)
        colour = xp.where(cover == 0, encoding.background, colour * cover + encoding.background * (1 - cover))
    return _converted(colour, xp.float32)


def with_channels(x: Array, gray: bool) -> Array:
    """A tensor (..., 1 or 3, H, W) -> its luminance if `gray`, and otherwise three channels."""
    if not gray:
        return x.expand(*x.shape[:-3], 3, -1, -1)
    if x.shape[-3] == 1:
        return x
    red, green, blue = x.split(1, -3)
    # Written around green, so that equal channels give exactly their own value.
    return (red - green).mul_(LUMINANCE[0]).add_(blue - green, alpha=LUMINANCE[2]).add_(green)
