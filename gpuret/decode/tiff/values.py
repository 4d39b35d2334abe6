"""What a TIFF page's samples mean: its colour model, alpha and missing values."""

import math
from typing import Any

import numpy as np

from gpuret.decode.base import read_at, stated_white
from gpuret.decode.colour import from_inks, from_premultiplied, from_ycbcr
from gpuret.decode.pixels import LUMINANCE
from gpuret.decode.raster import Raster, upright
from gpuret.runtime.errors import ImageError

_MODELS = ("MINISWHITE", "MINISBLACK", "RGB", "SEPARATED", "PALETTE", "YCBCR", "CIELAB")
_NO_DATA_TAG = 42113  # GDAL_NODATA
# Compression schemes.
_JPEG = (7, 33007, 34892)
_APERIO_YCBCR = 33003
_JPEG_2000 = (_APERIO_YCBCR, 33004, 33005, 34712)


def _model(page: Any) -> str:
    return getattr(page.photometric, "name", str(page.photometric))


def prepare(page: Any) -> None:
    """Raise ImageError for a page that holds no picture, and tell tifffile what it would get wrong."""
    if page.dtype is None or page.dtype.kind == "c":
        raise ImageError("its samples are complex or of an unknown type; save real values")
    model = _model(page)
    if model not in _MODELS or (model == "CIELAB" and (page.bitspersample, page.samplesperpixel) != (8, 3)):
        raise ImageError(f"its colour model, {model} of {page.bitspersample} bits, is not supported; save it as RGB")
    if page.compression in _JPEG_2000:
        page.subsampling = (1, 1)  # the codec gives whole bands
    page.nodata = next(iter(no_data(page)), page.nodata)  # the value of absent tiles


def no_data(page: Any) -> tuple[float, ...]:
    """The stored values that stand for a missing pixel. NaN always does, so it is not listed."""
    try:
        value = float(page.tags.valueof(_NO_DATA_TAG, "").strip("\0 ").replace(",", "."))
    except (ValueError, AttributeError):
        return ()
    if page.dtype.kind in "iu":
        limits = np.iinfo(page.dtype)
        return (int(value),) if value.is_integer() and limits.min <= value <= limits.max else ()
    if page.dtype.kind != "f" or math.isnan(value):
        return ()
    if math.isinf(value):
        return (value,)
    largest = float(np.finfo(page.dtype).max)
    rounded = float(page.dtype.type(min(max(value, -largest), largest)))
    # Writers print the type's extreme with as few as six digits: -3.40282e+38.
    extreme = math.copysign(largest, value)
    return (extreme, rounded) if rounded != extreme and math.isclose(rounded, extreme, rel_tol=1e-5) else (rounded,)


def needs_libtiff(page: Any) -> bool:
    """Whether the page is 8-bit YCbCr outside a JPEG stream, whose subsampled layouts tifffile cannot read."""
    plain = page.compression not in _JPEG + _JPEG_2000
    return _model(page) == "YCBCR" and plain and (page.bitspersample, page.samplesperpixel) == (8, 3)


def from_libtiff(page: Any) -> Raster:
    """The RGB pixels, as stored, of a page that `needs_libtiff`."""
    from imagecodecs import tiff_decode

    tiff = page.parent
    if not hasattr(tiff, "whole_file"):  # read once for all its pages
        tiff.whole_file = read_at(tiff.filehandle, 0, tiff.filehandle.size)
    pixels = tiff_decode(tiff.whole_file, index=page.index, asrgb=True)[..., :3]
    # libtiff applies an orientation's flips, but never transposes. Flipping again undoes that.
    return Raster(upright(pixels, (page.tags.valueof("Orientation", 1) - 1) % 4 + 1), no_data=no_data(page))


def resolved(page: Any, planes: np.ndarray) -> Raster:
    """Gray or RGB and any further bands, from samples (separate samples, rows, width, interleaved samples)."""
    pixels = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
    pixels, model, missing = pixels.view(np.uint8) if pixels.dtype == bool else pixels, _model(page), no_data(page)
    if model == "PALETTE":
        return _from_palette(pixels[..., 0], page.colormap, missing)
    if model == "CIELAB":
        from gpuret.decode.pillow import from_cielab

        return Raster(from_cielab(pixels))
    bits = page.bitspersample if isinstance(page.bitspersample, int) else 8 * pixels.itemsize
    top = 1.0 if pixels.dtype.kind == "f" else 2**bits - 1
    premultiplied, straight = (tuple(page.extrasamples) == (kind,) for kind in (1, 2))
    alpha = premultiplied or straight
    if model == "MINISWHITE":
        pixels[..., 0] = _inverted(pixels[..., 0], top)
        missing = tuple(_inverted(np.array(missing, pixels.dtype), top).tolist())
    elif model == "SEPARATED" and pixels.shape[2] - alpha == 4:
        pixels, missing = from_inks(pixels, top), ()
    elif pixels.shape[2] >= 3 and _is_still_ycbcr(page):
        pixels = from_ycbcr(pixels, top, _fractions(page, 529) or LUMINANCE, _fractions(page, 532))
    elif premultiplied:
        pixels = from_premultiplied(pixels, top)
    return Raster(pixels, alpha, stated_white(bits), missing)


def _inverted(values: np.ndarray, top: float) -> np.ndarray:
    return ~values if values.dtype.kind == "i" else top - values


def _from_palette(numbers: np.ndarray, colormap: np.ndarray, missing: tuple[float, ...]) -> Raster:
    colours = (colormap.T >> 8 * (colormap.max() > 255)).astype(np.uint8)
    if not missing or not 0 <= missing[0] < len(colours):
        return Raster(colours[numbers])
    colours = colours.astype(np.int16)  # other entries may have the missing entry's colour
    colours[int(missing[0])] = -1
    return Raster(colours[numbers], white=255, no_data=(-1,))


def _fractions(page: Any, tag: int) -> tuple[float, ...]:
    values = page.tags.valueof(tag, ())
    return tuple(numerator / denominator for numerator, denominator in zip(values[::2], values[1::2]))


def _is_still_ycbcr(page: Any) -> bool:
    """Whether the decoded samples are YCbCr. Aperio's 33003 says so by itself, in pages that are tagged RGB."""
    if _model(page) != "YCBCR" and page.compression != _APERIO_YCBCR:
        return False
    if page.planarconfig != 1:
        return True
    if page.compression in _JPEG_2000:
        from gpuret.decode.deep import jpeg2000_header

        start = next(offset for offset, size in zip(page.dataoffsets, page.databytecounts) if size)
        return not jpeg2000_header(page.parent.filehandle, start).from_ycbcr
    return page.compression not in _JPEG
