"""Bytes -> Raster, at full depth. The content decides the format.

Opening reads a header only, so a picture's size is known before any memory is taken for it.
"""

import re
import struct
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from gpuret.ingest.decoders import tiff
from gpuret.ingest.raster import STRIP_PIXELS, Raster, upright
from gpuret.runtime.errors import ImageError

SIGNATURES = {
    "Png": rb"\x89PNG\r\n\x1a\n",
    "Jpeg": rb"\xff\xd8\xff",
    "Tiff": rb"II[*+]\0|MM\0[*+]",
    "WebP": rb"RIFF....WEBP",
    "Gif": rb"GIF8[79]a",
    "Bmp": rb"BM....\0\0\0\0....[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "Ppm": rb"P[1-6f]\s+[\d#]",
    "Jpeg2K": rb"\0\0\0\x0cjP  \r\n|\xff\x4f\xff\x51",
}
# Camera raw files are TIFF containers whose first page is only a preview.
RAW_SUFFIXES = (".dng", ".nef", ".cr2", ".cr3", ".arw", ".orf", ".rw2", ".raf", ".pef")
_NAMES = "png jpg jpeg jpe jfif tif tiff webp gif bmp ppm pgm pbm pnm pfm jp2 j2k heic avif jxl"
PICTURE_SUFFIXES = (*(f".{name}" for name in _NAMES.split()), *RAW_SUFFIXES)
HEAD_BYTES = 32
_DEEP_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")


class Opened(NamedTuple):
    height: int
    width: int
    pixel_bytes: int
    decode: Callable[[], Raster]
    deep: bool = True
    """Whether its value range may have to be found."""
    streamed: bool = False
    """Whether it is decoded a band of rows at a time, and so needs little memory whatever its size."""


def sniff(head: bytes) -> str | None:
    return next((name for name, magic in SIGNATURES.items() if re.match(magic, head, re.DOTALL)), None)


def open_image(file: BinaryIO, max_pixels: int, all_pages: bool = False) -> list[Opened]:
    """The pages of a file: all, or the one that indexes without pages hold. They need the file to stay open."""
    head = file.read(HEAD_BYTES)
    file.seek(0)
    kind = sniff(head)
    if kind is None:
        formats = "PNG, JPEG, TIFF, WebP, GIF, BMP, PPM or JPEG 2000"
        raise ImageError(f"not a {formats} file" if head else "the file is empty")
    opened = _OPENERS.get(kind, _open_plain)(file, kind)
    # Up to four 32-bit bands count as one pixel.
    if opened.height * opened.width * max(1, opened.pixel_bytes / 16) > max_pixels:
        size = f"{opened.width}x{opened.height}"
        raise ImageError(f"claims {size} pixels, over the limit of {max_pixels:,}; raise it with --max-pixels")
    return [opened]


def _pillow(file: BinaryIO, kind: str) -> Any:
    # Image.open would apply Pillow's process-wide pixel limit instead of the index's own.
    file.seek(0)
    return getattr(import_module(f"PIL.{kind}ImagePlugin"), f"{kind}ImageFile")(file)


def _open_plain(file: BinaryIO, kind: str) -> Opened:
    image = _pillow(file, kind)
    return Opened(image.height, image.width, 4, lambda: from_pillow(image), image.mode in _DEEP_MODES)


def _deep(image: Any, decode: Callable[[], np.ndarray], white: float | None = None) -> Opened:
    """Pillow has read the header, but would drop the low bits."""

    def load() -> Raster:
        pixels = np.atleast_3d(decode())
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)  # this one decodes nothing
        return Raster(upright(pixels, orientation), pixels.shape[2] in (2, 4), white)

    return Opened(image.height, image.width, 8, load)


def _codec(name: str, file: BinaryIO) -> np.ndarray:
    file.seek(0)
    return getattr(import_module("imagecodecs"), f"{name}_decode")(file.read())


def _open_png(file: BinaryIO, kind: str) -> Opened:
    depth = file.read(25)[24:]
    return _deep(_pillow(file, kind), lambda: _codec("png", file)) if depth == b"\x10" else _open_plain(file, kind)


def _open_jpeg2k(file: BinaryIO, kind: str) -> Opened:
    return _deep(_pillow(file, kind), lambda: _codec("jpeg2k", file))


def _open_ppm(file: BinaryIO, kind: str) -> Opened:
    image = _pillow(file, kind)
    codec, _, offset, arguments = image.tile[0]
    top = arguments[-1] if codec in ("ppm", "ppm_plain") and image.mode != "1" else 255
    if top <= 255:
        return _open_plain(file, kind)

    def decode() -> np.ndarray:
        file.seek(offset)
        count = image.height * image.width * len(image.getbands())
        if codec == "ppm":
            values = np.frombuffer(file.read(2 * count), ">u2")
        else:
            values = np.array(re.sub(rb"#.*", b"", file.read()).split()[:count]).astype(np.uint16)
        if len(values) < count:
            raise ImageError("the file is truncated")
        return values.reshape(image.height, image.width, -1)

    return _deep(image, decode, top if top < 65535 else None)


def _open_jpeg(file: BinaryIO, kind: str) -> Opened:
    """Gray and colour JPEGs go to imagecodecs, which reads 12 bits and holds the GIL a third as long as Pillow."""
    exif, frame = Image.Exif(), None
    file.seek(2)
    while len(start := file.read(4)) == 4 and start[0] == 0xFF and start[1] not in (0xDA, 0xFF):
        segment = file.read(max(0, int.from_bytes(start[2:]) - 2))
        if start[1] in (0xC0, 0xC1, 0xC2, 0xC3, 0xC9, 0xCA) and len(segment) >= 6:
            frame = struct.unpack_from(">BHHB", segment)
        elif start[1] == 0xE1 and segment.startswith(b"Exif\0\0") and not exif:
            with suppress(SyntaxError, struct.error):  # damaged metadata leaves the picture as it is stored
                exif.load(segment)
    if frame is None or frame[3] not in (1, 3):
        return _open_plain(file, kind)
    depth, height, width, bands = frame
    first_scan = file.tell()

    def decode() -> Raster:
        file.seek(0)
        data = file.read()
        if data.find(b"\xff\xd9", first_scan) < 0:  # the decoder would fill in the rest without a word
            raise ImageError("the file is truncated")
        pixels = np.atleast_3d(import_module("imagecodecs").jpeg8_decode(data))
        return Raster(upright(pixels, exif.get(ExifTags.Base.Orientation)), white=2**depth - 1)

    return Opened(height, width, bands * -(-depth // 8), decode, False)


def _open_tiff(file: BinaryIO, kind: str) -> Opened:
    import tifffile

    whole = tifffile.TiffFile(file, name="picture")
    page = whole.pages.first
    if not tiff.is_supported(page):
        return _open_plain(file, kind)
    if page.dtype is None or page.dtype.kind == "c":
        raise ImageError("its samples are complex or of an unknown type; save real values")
    if spread := tiff.spread_bands(whole):
        (height, width, bands), decode = spread
        return Opened(height, width, bands * page.dtype.itemsize, decode)
    pixel_bytes = page.imagedepth * page.samplesperpixel * page.dtype.itemsize
    return Opened(page.imagelength, page.imagewidth, pixel_bytes, lambda: tiff.decode(page), page.dtype != np.uint8)


_OPENERS = {"Png": _open_png, "Jpeg": _open_jpeg, "Tiff": _open_tiff, "Ppm": _open_ppm, "Jpeg2K": _open_jpeg2k}


class _Regions:
    """An 8-bit Pillow image as an upright array that is converted a region at a time."""

    dtype = np.dtype(np.uint8)

    def __init__(self, image: Image.Image, mode: str, orientation: int | None) -> None:
        self.image, self.mode, self.orientation = image, mode, orientation
        rows, columns = np.broadcast_arrays(np.arange(image.height)[:, None], np.arange(image.width))
        self.rows, self.columns = upright(rows, orientation), upright(columns, orientation)
        self.shape = (*self.rows.shape, len(mode))

    def __getitem__(self, region: tuple[slice, slice]) -> np.ndarray:
        rows, columns = (sorted(map(int, (at[region][0, 0], at[region][-1, -1]))) for at in (self.rows, self.columns))
        box = (columns[0], rows[0], columns[1] + 1, rows[1] + 1)
        return _as_array(self.image.crop(box), self.mode, self.orientation)


def _as_array(image: Image.Image, mode: str, orientation: int | None) -> np.ndarray:
    return upright(np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode))), orientation)


def from_pillow(image: Image.Image) -> Raster:
    image.load()
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    if image.mode in _DEEP_MODES:
        return Raster(_as_array(image, image.mode, orientation))
    alpha = image.has_transparency_data
    mode = ("L" if image.mode in ("1", "L", "LA", "La") else "RGB") + "A" * alpha
    large = image.height * image.width > 4 * STRIP_PIXELS
    return Raster((_Regions if large else _as_array)(image, mode, orientation), alpha)
