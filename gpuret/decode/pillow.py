"""Pillow's images and the formats that it reads for us, whatever the host program has set in Pillow's modules.

Its plugins are called directly, because `Image.open` would apply Pillow's own limit on pixels.
"""

import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.PpmImagePlugin import PpmImageFile

from gpuret.decode.base import TRUNCATED, Page, read_at
from gpuret.decode.raster import STRIP_PIXELS, Raster, upright
from gpuret.runtime.errors import ImageError

_DEEP_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_WARNING_FILTERS = threading.Lock()


class _FirstFrame(GifImageFile):
    """A GIF that is never told how to clear its first frame. Pillow would take the memory for that on opening."""

    disposal_method: Any = property(lambda self: 0, lambda self, method: None)


def open_gif(file: BinaryIO) -> Page:
    """Read a GIF up to its first frame's pixels."""
    return _page_of(_FirstFrame(file), file)


def open_bmp(file: BinaryIO) -> Page:
    """Read a BMP's header."""
    return _page_of(BmpImageFile(file), file)


def open_ppm(file: BinaryIO) -> Page:
    """Read the header of a PBM, PGM, PPM or PFM file. Pillow's decoder would drop the low bits of a deep one."""
    image: Any = PpmImageFile(file)
    codec, _, offset, arguments = image.tile[0]
    top = arguments[-1] if codec in ("ppm", "ppm_plain") and image.mode != "1" else 255
    if top <= 255:
        return _page_of(image, file)

    def decode() -> Raster:
        count = image.height * image.width * len(image.getbands())
        if codec == "ppm":
            values = np.frombuffer(read_at(file, offset, 2 * count), ">u2").astype(np.uint16)
        else:
            values = np.array(re.sub(rb"#.*", b"", read_at(file, offset)).split()[:count]).astype(np.uint16)
        if len(values) < count:
            raise ImageError(TRUNCATED)
        return Raster(values.reshape(image.height, image.width, -1), white=top if top < 65535 else None)

    return Page(image.height, image.width, 8, decode)


def _page_of(image: Any, file: BinaryIO) -> Page:
    def read(size: int) -> bytes:
        if data := file.read(size):
            return data
        raise ImageError(TRUNCATED)  # before Pillow can consult LOAD_TRUNCATED_IMAGES

    image.load_read = read
    return Page(image.height, image.width, 4, lambda: _raster(image), image.mode in _DEEP_MODES)


def from_pillow(image: Image.Image) -> Raster:
    """The upright pixels of an image: gray or RGB, perhaps with alpha. The image must not change while in use."""
    image.load()
    return _raster(image, _orientation(image))


def _raster(image: Image.Image, orientation: int | None = None) -> Raster:
    image.load()
    if image.mode in _DEEP_MODES:
        return Raster(_as_array(image, image.mode, orientation))
    alpha = image.has_transparency_data
    mode = ("L" if image.mode in ("1", "L", "LA", "La") else "RGB") + "A" * alpha
    large = image.height * image.width > 4 * STRIP_PIXELS
    return Raster((_Regions if large else _as_array)(image, mode, orientation), alpha)


def from_inverted_inks(pixels: np.ndarray) -> Raster:
    """RGB from uint8 CMYK (H, W, 4) in which 0 is full ink, as JPEG stores it."""
    size = pixels.shape[1], pixels.shape[0]
    return _raster(Image.frombytes("CMYK", size, np.ascontiguousarray(pixels).data, "raw", "CMYK;I"))


def from_cielab(pixels: np.ndarray) -> np.ndarray:
    """RGB (H, W, 3) from 8-bit CIELAB (H, W, 3) as TIFF stores it, with signed a and b."""
    return np.asarray(Image.frombytes("LAB", (pixels.shape[1], pixels.shape[0]), pixels.tobytes()).convert("RGB"))


def stated_orientation(info: dict[Any, Any]) -> int | None:
    """The EXIF orientation, 1 to 8, in metadata whose keys are those of Pillow's `Image.info`."""
    image = Image.Image()
    image.info = info
    return _orientation(image)


def _orientation(image: Image.Image) -> int | None:
    with without_warnings(), suppress(Exception):  # damaged metadata leaves the picture as it is stored
        return image.getexif().get(ExifTags.Base.Orientation)
    return None


@contextmanager
def without_warnings() -> Iterator[None]:
    """Silence Pillow's warnings of damaged metadata. Threads take turns, since they share the filters."""
    with _WARNING_FILTERS, warnings.catch_warnings(action="ignore", category=UserWarning):
        yield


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
