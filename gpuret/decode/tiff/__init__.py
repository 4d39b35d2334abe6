"""One picture of a TIFF at full depth. A large one is decoded a band of rows at a time, as it is asked for."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, BinaryIO

import numpy as np
from tifffile import TiffFile

from gpuret.decode.base import TRUNCATED, Page, read_at
from gpuret.decode.raster import Raster, upright
from gpuret.decode.tiff import values
from gpuret.runtime.errors import ImageError

WHOLE_BYTES = 64 << 20
MAX_PAGES = 100_000
_PLAIN_ROWS = 64


def open_tiff(file: BinaryIO) -> Page:
    """The picture that an index without pages holds: the first page, or the first plane if its bands span pages."""
    tiff = TiffFile(file, name="picture")
    first = tiff.pages.first
    if (tiff.is_imagej or tiff.is_ome or tiff.is_shaped) and first.samplesperpixel == 1:
        series = tiff.series[0]
        axes, shape = series.axes, series.shape
        if "C" in axes and axes.endswith("YX") and not series.is_multifile:
            step = math.prod(shape[axes.index("C") + 1 : -2])
            return open_channels([page_of(series, step * channel) for channel in range(shape[axes.index("C")])])
        if len(shape) == 3 and is_narrow(shape):
            return open_narrow(series, 0)
    return open_page(first)[0]


def page_of(series: Any, number: int) -> Any:
    """A series' page with all its tags, though it may have no directory of its own. None if the file lacks it."""
    first = series.keyframe
    page = copy.copy(first)
    if len(series) == 1 and first.is_final:  # as in ImageJ files over 4 GiB, the planes follow the first
        page.dataoffsets = tuple(offset + number * first.nbytes for offset in first.dataoffsets)
        return page
    frame = series[number] if number < len(series) else None
    if frame is None or not frame.is_frame:
        return frame
    if values.needs_libtiff(first):  # which goes by the page's number
        return frame.aspage()
    page.dataoffsets, page.databytecounts, page.jpegtables = frame.dataoffsets, frame.databytecounts, frame.jpegtables
    return page


def is_narrow(shape: Sequence[int]) -> bool:
    """Whether this is an array (..., H, W, bands), which tifffile writes as pages of (W, bands)."""
    return len(shape) >= 3 and shape[-1] < 16 <= shape[-3]


def open_narrow(series: Any, number: int) -> Page:
    """One of the pictures (H, W, bands) of a series whose pages are their rows."""
    height, width, bands = series.shape[-3:]

    def decode() -> Raster:
        if len(series.shape) == 3:
            pixels = series.asarray()
        else:
            pixels = np.stack([_planes(page_of(series, number * height + row)) for row in range(height)])
        return Raster(pixels.reshape(height, width, bands), no_data=values.no_data(series.keyframe))

    return Page(height, width, bands * series.dtype.itemsize, decode)


def open_channels(pages: list[Any]) -> Page:
    """The picture whose bands are these gray pages. Their values count, whatever colours display them."""
    present = [page for page in pages if page is not None]
    if not present:
        raise ImageError("the plane is missing from the file")
    first = present[0]
    values.prepare(first)

    def stacked(read: Callable[[Any], np.ndarray]) -> Raster:
        planes = [None if page is None else read(page)[0, ..., 0] for page in pages]
        blank = np.zeros_like(next(plane for plane in planes if plane is not None))  # a channel not taken here
        pixels = np.stack([blank if plane is None else plane for plane in planes])
        return Raster(np.moveaxis(pixels, 0, -1), no_data=values.no_data(first))

    streamed = len(pages) * first.nbytes > WHOLE_BYTES and first.imagedepth == 1

    def decode() -> Raster:
        if streamed:
            return _streamed(present, lambda number: stacked(lambda page: _band(page, number)))
        return stacked(lambda page: _planes(page)[:, 0])

    return Page(first.imagelength, first.imagewidth, len(pages) * first.dtype.itemsize, decode, True, streamed)


def open_page(page: Any) -> list[Page]:
    """The picture of a page, or of each plane of a page that is a volume."""
    values.prepare(page)
    orientation = page.tags.valueof("Orientation", 1)
    by_libtiff = values.needs_libtiff(page)
    streamed = bool(page.nbytes > WHOLE_BYTES and page.imagedepth == 1 and orientation == 1 and not by_libtiff)

    def opened(depth: int) -> Page:
        def decode() -> Raster:
            if streamed:
                return _streamed([page], lambda number: values.resolved(page, _band(page, number)))
            if by_libtiff:
                _check_whole(page)
                raster = values.from_libtiff(page)
            else:
                planes = _planes(page)[:, 0] if page.imagedepth == 1 else volume()[:, depth].copy()
                raster = values.resolved(page, planes)
            return replace(raster, pixels=upright(raster.pixels, orientation))

        pixel_bytes = page.imagedepth * page.samplesperpixel * page.dtype.itemsize
        return Page(page.imagelength, page.imagewidth, pixel_bytes, decode, page.dtype != np.uint8, streamed)

    volume = lru_cache(1)(lambda: _planes(page))
    return [opened(depth) for depth in range(min(page.imagedepth, MAX_PAGES + 1))]


def _check_whole(page: Any) -> None:
    if max(start + size for start, size in zip(page.dataoffsets, page.databytecounts)) > page.parent.filehandle.size:
        raise ImageError(TRUNCATED)


def _planes(page: Any) -> np.ndarray:
    """A page's samples, as (separate samples, depth, height, width, interleaved samples)."""
    _check_whole(page)
    return page.asarray(squeeze=False, maxworkers=1)


def _band_height(page: Any) -> int:
    return _PLAIN_ROWS if page.is_final else page.tilelength or min(page.rowsperstrip, page.imagelength)


def _streamed(pages: list[Any], read: Callable[[int], Raster]) -> Raster:
    for page in pages:
        _check_whole(page)
    rows = _Bands(read, _band_height(pages[0]), pages[0].imagelength)
    return replace(rows.last, pixels=rows)


def _band(page: Any, number: int) -> np.ndarray:
    """Full rows, as (separate samples, rows, width, interleaved samples)."""
    planes, _, length, width, samples = page.shaped
    file, height = page.parent.filehandle, _band_height(page)
    top = number * height
    out = np.full((planes, min(height, length - top), width, samples), page.nodata, page.dtype)
    if page.is_final:  # stored as it lies in memory, perhaps as a single strip
        for plane, rows in enumerate(out):
            file.seek(page.dataoffsets[0] + (plane * length + top) * rows[0].nbytes)
            rows[:] = file.read_array(page.parent.byteorder + page.dtype.char, rows.size).reshape(rows.shape)
        return out
    down, across = -(-length // height), -(-width // (page.tilewidth or width))
    for plane, column in np.ndindex(planes, across):
        index = (plane * down + number) * across + column
        if page.databytecounts[index]:
            data = read_at(file, page.dataoffsets[index], page.databytecounts[index])
            segment, position, _ = page.decode(data, index, jpegtables=page.jpegtables)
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
