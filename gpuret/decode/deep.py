"""JPEG 2000, AVIF and HEIC, at the full depth that Pillow would cut to 8 bits a colour."""

import struct
from typing import BinaryIO, NamedTuple

import imagecodecs
import numpy as np

from gpuret.decode.base import TRUNCATED, Page, boxes, read_at, stated_white
from gpuret.decode.colour import from_inks, from_premultiplied
from gpuret.decode.raster import Raster, upright
from gpuret.runtime.errors import ImageError

# JPEG 2000's enumerated colour spaces, and types of channel.
_CMYK, _SYCC = 12, 18
_OPACITY, _PREMULTIPLIED = 1, 2


class Jpeg2000Header(NamedTuple):
    """What a JPEG 2000 file says of its decoded pixels."""

    height: int
    width: int
    bands: int
    bits: int
    signed: bool
    inks: bool
    from_ycbcr: bool
    """Whether the codec takes the bands for YCbCr and turns them into RGB."""
    channel_types: dict[int, int]
    """By band, where the file states them."""


def jpeg2000_header(file: BinaryIO, start: int = 0) -> Jpeg2000Header:
    """The header of the JP2 file or codestream that begins at `start`, as ITU-T T.800 lays it out."""
    found: dict[bytes, bytes] = {}
    if read_at(file, start, 2) != b"\xff\x4f":
        for kind, first, stop in boxes(file, *_find_box(file, b"jp2h", start)):
            found.setdefault(kind, read_at(file, first, stop - first))
        start = _find_box(file, b"jp2c", start)[0]
    right, bottom, left, top, bands = struct.unpack(">8x4I16xH", read_at(file, start, 42))
    components = read_at(file, start + 42, 3 * bands)  # each has a depth, and its steps across and down
    subsampled = bands == 3 and components[1] == components[2] and components[4] != 1
    depth = components[0]
    if palette := found.get(b"pclr"):
        bands, depth = palette[2:4]
    colour = found.get(b"colr", b"")
    space = int.from_bytes(colour[3:7]) if colour[:1] == b"\1" else None
    inks = space == _CMYK or (space is None and colour[19:23] == b"CMYK")  # else from an ICC profile's header
    types = {band: kind for band, kind, _ in struct.iter_unpack(">3H", found.get(b"cdef", b"")[2:])}
    bits, signed = (depth & 0x7F) + 1, depth > 0x7F
    return Jpeg2000Header(bottom - top, right - left, bands, bits, signed, inks, subsampled or space == _SYCC, types)


def _find_box(file: BinaryIO, kind: bytes, start: int) -> tuple[int, int]:
    for found, first, stop in boxes(file, start):
        if found == kind:
            return first, stop
    raise ImageError(f"{TRUNCATED} or damaged: it has no {kind.decode()} box")


def open_jpeg2000(file: BinaryIO) -> Page:
    """Read a JPEG 2000 file's header."""
    header = jpeg2000_header(file)
    top = 2**header.bits - 1

    def decode() -> Raster:
        pixels = np.atleast_3d(imagecodecs.jpeg2k_decode(read_at(file, 0), planar=False))
        if header.inks and pixels.shape[2] >= 4:
            pixels = from_inks(pixels, top)
        alpha = pixels.shape[2] in (2, 4) and _ends_in_alpha(pixels, header.channel_types, top)
        if alpha and _PREMULTIPLIED in header.channel_types.values():
            pixels = from_premultiplied(pixels, top)
        return Raster(pixels, alpha, None if header.signed else stated_white(header.bits))

    pixel_bytes = header.bands * (1 if header.bits <= 8 else 2 if header.bits <= 16 else 4)
    return Page(header.height, header.width, max(8, pixel_bytes), decode, header.bits > 8 or header.signed)


def _ends_in_alpha(pixels: np.ndarray, channel_types: dict[int, int], top: int) -> bool:
    """A band that the file does not declare, such as near infrared, is opacity only if it is plainly a mask."""
    if channel_types:
        return not {_OPACITY, _PREMULTIPLIED}.isdisjoint(channel_types.values())
    opaque, clear = (np.mean(pixels[..., -1] == value) for value in (top, 0))
    return bool(opaque > 0.01 and opaque + clear > 0.9)


def open_avif(file: BinaryIO) -> Page:
    """Read an AVIF file's header. Of an animation, the picture is the first frame, at 8 bits."""
    from PIL.AvifImagePlugin import AvifImageFile

    from gpuret.decode.pillow import from_pillow, stated_orientation, without_warnings

    with without_warnings():
        image = AvifImageFile(file)

    def decode() -> Raster:
        if image.is_animated:  # imagecodecs 2026.3.6 aborts the process when asked for one frame of several
            return from_pillow(image)
        data = read_at(file, 0)
        pixels = np.atleast_3d(imagecodecs.avif_decode(data, numthreads=1))
        # Neither library tells 10 bits from 12. The flag is in the third byte of the AV1 configuration.
        bits = 8 if pixels.itemsize == 1 else 12 if data[data.index(b"av1C") + 6] & 0x20 else 10
        orientation = stated_orientation({"exif": image.info.get("exif")})  # Pillow puts the container's turns there
        return Raster(upright(pixels, orientation), pixels.shape[2] in (2, 4), stated_white(bits))

    return Page(image.height, image.width, 8, decode, False)


def open_heic(file: BinaryIO) -> Page:
    """Read the header of a HEIC file's primary picture. The library applies its crop and turns."""
    try:
        from pillow_heif import open_heif
    except ImportError:
        raise ImageError(
            'a HEIC file, which needs pillow-heif; install it, or gpuret with pip install ".[heic]"'
        ) from None
    container = open_heif(file, convert_hdr_to_8bit=False, hdr_to_16bit=False)
    image = container[container.primary_index]
    (width, height), bits = image.size, image.info["bit_depth"]

    def decode() -> Raster:
        pixels = np.atleast_3d(np.array(image))  # a copy, since the library frees its own with the image
        pixels = pixels[:, : image.size[0]]  # rows may be padded
        if image.premultiplied_alpha:
            pixels = from_premultiplied(pixels, 2**bits - 1)
        return Raster(pixels, image.has_alpha, stated_white(bits))

    return Page(height, width, 4 * -(-bits // 8), decode, bits > 12)
