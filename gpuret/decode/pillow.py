"""Pillow images -> Raster, whatever the host program has set in Pillow's modules."""

from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image

from gpuret.decode.base import TRUNCATED, Opened
from gpuret.decode.orientation import exif_from_text, stated_orientation
from gpuret.decode.raster import STRIP_PIXELS, Raster, upright
from gpuret.runtime.errors import ImageError

_DEEP_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")


def open_with(image: Any, file: BinaryIO) -> Opened:
    """A file whose header a Pillow plugin has read. `Image.open` would apply Pillow's own limit on pixels."""

    def read(size: int) -> bytes:
        if data := file.read(size):
            return data
        raise ImageError(TRUNCATED)  # before Pillow can consult LOAD_TRUNCATED_IMAGES

    image.load_read = read
    return Opened(image.height, image.width, 4, lambda: from_pillow(image), image.mode in _DEEP_MODES)


def from_pillow(image: Image.Image) -> Raster:
    """The upright pixels of an image: gray or RGB, perhaps with alpha. The image must not change while in use."""
    image.load()
    orientation = _orientation(image)
    if image.mode in _DEEP_MODES:
        return Raster(_as_array(image, image.mode, orientation))
    alpha = image.has_transparency_data
    mode = ("L" if image.mode in ("1", "L", "LA", "La") else "RGB") + "A" * alpha
    large = image.height * image.width > 4 * STRIP_PIXELS
    return Raster((_Regions if large else _as_array)(image, mode, orientation), alpha)


def from_inverted_inks(pixels: np.ndarray) -> Raster:
    """RGB from uint8 CMYK (H, W, 4) in which 0 is full ink, as JPEG stores it."""
    size = pixels.shape[1], pixels.shape[0]
    return from_pillow(Image.frombytes("CMYK", size, np.ascontiguousarray(pixels).data, "raw", "CMYK;I"))


def from_cielab(pixels: np.ndarray) -> np.ndarray:
    """RGB (H, W, 3) from 8-bit CIELAB (H, W, 3) as TIFF stores it, with signed a and b."""
    return np.asarray(Image.frombytes("LAB", (pixels.shape[1], pixels.shape[0]), pixels.tobytes()).convert("RGB"))


def _orientation(image: Image.Image) -> int | None:
    if edited := getattr(image, "_exif", None):  # the caller has used getexif(), and may have changed its result
        return edited.get(ExifTags.Base.Orientation)
    exif = image.info.get("exif") or exif_from_text(image.info.get("Raw profile type exif", ""))
    exif = exif.tobytes() if isinstance(exif, Image.Exif) else exif
    xmp = image.info.get("xmp") or image.info.get("XML:com.adobe.xmp", b"")
    return stated_orientation(*(text.encode() if isinstance(text, str) else bytes(text) for text in (exif, xmp)))


def _as_array(image: Image.Image, mode: str, orientation: int | None) -> np.ndarray:
    return upright(np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode))), orientation)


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
        size = columns[1] + 1 - columns[0], rows[1] + 1 - rows[0]
        # A shift copies the same pixels as `crop`, which would apply Pillow's limit on pixels.
        part = self.image.transform(size, Image.Transform.AFFINE, (1, 0, columns[0], 0, 1, rows[0]))
        return _as_array(part, self.mode, self.orientation)
