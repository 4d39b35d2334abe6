"""TIFF pages at full depth. A large page is decoded a band of rows at a time, as it is asked for."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuret.ingest.raster import Raster, upright
from gpuret.runtime.errors import ImageError

WHOLE_BYTES = 64 << 20
_PLAIN_ROWS = 64


def is_supported(page: Any) -> bool:
    """Pillow converts the other colour spaces, which have 8 bits in practice."""
    model = getattr(page.photometric, "name", "")
    as_jpeg = model == "YCBCR" and page.compression == 7  # which tifffile turns into RGB
    return as_jpeg or model in ("MINISWHITE", "MINISBLACK", "RGB", "SEPARATED", "PALETTE")


def spread_bands(file: Any) -> tuple[tuple[int, ...], Callable[[], Raster]] | None:
    """(H, W, bands) and a decoder, if the file's metadata says that one picture's bands span several pages."""
    if not (file.is_imagej or file.is_ome or file.is_shaped) or file.pages.first.samplesperpixel > 1:
        return None
    series = file.series[0]
    axes, shape = series.axes, series.shape
    if "C" in axes and axes.endswith("YX") and not series.is_multifile:  # those of the first plane and time
        at = axes.index("C")
        keys = [channel * math.prod(shape[at + 1 : -2]) for channel in range(shape[at])]
        return (*shape[-2:], len(keys)), lambda: Raster(np.moveaxis(file.asarray(keys, series=0), 0, -1))
    if len(shape) == 3 and shape[2] < 16 <= shape[0]:  # tifffile writes an (H, W, bands) array as H narrow pages
        return shape, lambda: Raster(series.asarray())
    return None


def is_streamed(page: Any) -> bool:
    return bool(page.nbytes > WHOLE_BYTES and page.imagedepth == 1 and page.tags.valueof("Orientation", 1) == 1)


def decode(page: Any) -> Raster:
    if max(start + size for start, size in zip(page.dataoffsets, page.databytecounts)) > page.parent.filehandle.size:
        raise ImageError("the file is truncated")
    if is_streamed(page):
        height = _PLAIN_ROWS if page.is_final else page.tilelength or min(page.rowsperstrip, page.imagelength)
        rows = _Bands(lambda number: _resolved(page, _band(page, number, height)), height, page.imagelength)
        return Raster(rows, rows.last.alpha, rows.last.white)
    # Axes are (separate samples, depth, height, width, interleaved samples).
    raster = _resolved(page, page.asarray(squeeze=False, maxworkers=1)[:, 0])
    raster.pixels = upright(raster.pixels, page.tags.valueof("Orientation"))
    return raster


def _band(page: Any, number: int, height: int) -> np.ndarray:
    """Full rows, as (separate samples, rows, width, interleaved samples)."""
    planes, _, length, width, samples = page.shaped
    file, top = page.parent.filehandle, number * height
    out = np.zeros((planes, min(height, length - top), width, samples), page.dtype)
    if page.is_final:  # stored as it lies in memory, perhaps as a single strip
        for plane, rows in enumerate(out):
            file.seek(page.dataoffsets[0] + (plane * length + top) * rows[0].nbytes)
            rows[:] = file.read_array(page.parent.byteorder + page.dtype.char, rows.size).reshape(rows.shape)
        return out
    down, across = -(-length // height), -(-width // (page.tilewidth or width))
    for plane, column in np.ndindex(planes, across):
        index = (plane * down + number) * across + column
        if page.databytecounts[index]:
            file.seek(page.dataoffsets[index])
            segment, position, _ = page.decode(file.read(page.databytecounts[index]), index, jpegtables=page.jpegtables)
            target = out[plane, :, position[3] : position[3] + segment.shape[2]]
            target[:] = segment[0, : target.shape[0], : target.shape[1]]
    return out


class _Bands:
    """An array that holds only the band of rows last read."""

    def __init__(self, read: Callable[[int], Raster], band_height: int, height: int) -> None:
        self.read, self.band_height, self.number, self.last = read, band_height, 0, read(0)
        self.shape, self.dtype = (height, *self.last.pixels.shape[1:]), self.last.pixels.dtype

    def __getitem__(self, region: tuple[slice, slice]) -> np.ndarray:
        numbers, rows = np.divmod(np.arange(*region[0].indices(self.shape[0])), self.band_height)
        parts = []
        for number in np.unique(numbers).tolist():
            if number != self.number:
                try:
                    self.number, self.last = number, self.read(number)
                except (OSError, ValueError, RuntimeError) as error:  # codecs raise RuntimeError
                    raise ImageError(f"cannot be decoded from row {number * self.band_height}: {error}") from None
            parts.append(self.last.pixels[rows[numbers == number], region[1]])
        return np.concatenate(parts) if len(parts) > 1 else parts[0]


def _resolved(page: Any, planes: np.ndarray) -> Raster:
    """Interleave the samples, and resolve palettes, inks and premultiplied alpha."""
    pixels = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
    pixels, model = pixels.view(np.uint8) if pixels.dtype == bool else pixels, page.photometric.name
    if model == "PALETTE":
        return Raster((page.colormap.T >> 8 * (page.colormap.max() > 255)).astype(np.uint8)[pixels[..., 0]])
    bits = page.bitspersample if isinstance(page.bitspersample, int) else 8 * pixels.itemsize
    top = 1.0 if pixels.dtype.kind == "f" else 2**bits - 1
    premultiplied, straight = (tuple(page.extrasamples) == (kind,) for kind in (1, 2))
    alpha = premultiplied or straight
    if model == "MINISWHITE":
        pixels[..., 0] = top - pixels[..., 0]
    elif model == "SEPARATED" and pixels.shape[2] - alpha == 4:
        light = (top - pixels[..., :3]) * (1 - pixels[..., 3:4] / np.float32(top))
        pixels = np.dstack([(light + 0.5 * (top > 1)).astype(pixels.dtype), pixels[..., 4:]])
    elif premultiplied:
        cover = np.maximum(pixels[..., -1:] / np.float32(top), 1e-6)
        pixels[..., :-1] = np.minimum(pixels[..., :-1] / cover + 0.5 * (top > 1), top)
    return Raster(pixels, alpha, top if bits % 8 else None)
