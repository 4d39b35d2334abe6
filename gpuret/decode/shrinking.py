"""Resampling a picture to a smaller size, with only a strip at a time held as floats."""

import numpy as np

from gpuret.decode.missing import might_be_missing, with_gaps
from gpuret.decode.pixels import Encoding, to_float_pixels
from gpuret.decode.raster import STRIP_PIXELS, Array, Raster, array_module, to_numpy

_MOST_ON_DEVICE = 64  # times smaller; CUDA refuses a filter whose taps do not fit its shared memory


def _resized(planes: Array, height: int, width: int) -> Array:
    """Float32 (B, C, h, w) -> (B, C, height, width), by the triangle filter that Pillow and torch share."""
    if not isinstance(planes, np.ndarray):
        fits = planes.shape[2] <= _MOST_ON_DEVICE * height and planes.shape[3] <= _MOST_ON_DEVICE * width
        interpolate = array_module(planes).nn.functional.interpolate
        small = interpolate(planes if fits else planes.cpu(), (height, width), mode="bilinear", antialias=True)
        return small.to(planes.device)
    from PIL import Image

    images = map(Image.fromarray, planes.reshape(-1, *planes.shape[2:]))
    resized = [np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)) for image in images]
    return np.stack(resized).reshape(*planes.shape[:2], height, width)


def shrink(raster: Raster, encoding: Encoding, height: int, width: int) -> Raster:
    """A batch (B, height, width, 1 or 3) of gray levels. A pixel made mostly of missing ones is NaN."""
    old_height, old_width = raster.pixels.shape[-3:-1]
    step = max(1, STRIP_PIXELS // old_width)
    strips, weights = [], {}
    for top in range(0, old_height, step):
        stored = raster.region(slice(top, top + step), slice(None))
        xp = array_module(stored)
        stored = xp.moveaxis(stored, -1, 1)
        if raster.may_have_gaps and might_be_missing(stored, encoding, raster.no_data):
            gray = with_gaps(to_numpy(stored), encoding, raster.no_data)
            present = ~np.isnan(gray[:, :1])
            weights[top] = _resized(present.astype(np.float32), gray.shape[2], width)
            gray = np.nan_to_num(gray)
        else:
            gray = to_float_pixels(stored, encoding)
        strips.append(_resized(gray, gray.shape[2], width))
    if not weights:
        return Raster(xp.moveaxis(_resized(xp.concatenate(strips, 2), height, width), 1, -1))
    narrow = np.concatenate([to_numpy(strip) for strip in strips], 2)
    weight = np.ones_like(narrow[:, :1])
    for top, part in weights.items():
        weight[:, :, top : top + step] = part
    weight = _resized(weight, height, width)
    small = _resized(narrow, height, width) / np.where(weight > 0.5, weight, np.float32("nan"))
    return Raster(np.moveaxis(small, 1, -1))
